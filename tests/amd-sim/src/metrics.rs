//! `gpu_metrics` in each layout. The fields that are not simulated read as not provided.

use nix::time::{ClockId, clock_gettime};
use nvml_sim::Gpu;
use std::time::Duration;

use crate::attribute::Role;

/// The firmware's ticks, one for each millisecond, wrap this long after the host's boot.
const TICK_OFFSET: u64 = (1 << 32) - 1000;

pub fn encode_metrics(gpu: &mut Gpu, role: &Role) -> Vec<u8> {
    let revision = gpu.amd_mut().metrics_revision;
    let uptime = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME).expect("the uptime"));
    let energy = if gpu.energy_unsupported {
        u64::MAX
    } else {
        // Rounded up, so that it converts back to the same millijoules.
        (role.sum_dies(gpu, |die| die.energy_mj + die.cpu_energy_mj) << 16).div_ceil(1000)
    };
    let power_w = (role.sum_dies(gpu, |die| die.power_mw().into()) / 1000) as u16;
    let (uptime_ns, ticks) = (
        uptime.as_nanos() as u64,
        uptime.as_millis() as u64 + TICK_OFFSET,
    );
    // PROCHOT, power, and the temperatures of the socket, the regulators and the memory.
    let residencies =
        [gpu.brake_ns, gpu.power_cap_ns, gpu.thermal_ns, 0, 0].map(|ns| ns / 1_000_000);
    let mut table = vec![0, 0, 1, revision];
    if revision == 9 {
        let (power, counters) = (power_w.to_ne_bytes(), [energy, uptime_ns, ticks]);
        let counters = counters
            .into_iter()
            .chain(residencies)
            .map(u64::to_ne_bytes);
        // An ID, a type and a number of values, then the values.
        let mut attributes = vec![(0, 2, 1, vec![0xff; 2]), (3, 2, 1, power.to_vec())];
        attributes.extend(
            (7..)
                .zip(counters)
                .map(|(id, value)| (id, 6, 1, value.to_vec())),
        );
        table.extend((attributes.len() as i32).to_ne_bytes());
        for (id, value_type, count, values) in attributes {
            table.extend(u64::to_ne_bytes(count | id << 10 | value_type << 20));
            table.extend(values);
        }
    } else {
        let (size, power_offset, energy_offset, ticks_offset) = match revision {
            3 => (120, 22, 24, None),
            4 => (288, 10, 24, None),
            5 => (360, 10, 88, None),
            6 => (1664, 10, 16, Some(32)),
            7 => (2208, 10, 24, Some(40)),
            _ => (3872, 10, 24, Some(40)),
        };
        table.resize(size, 0xff);
        let mut put =
            |offset: usize, bytes: &[u8]| table[offset..][..bytes.len()].copy_from_slice(bytes);
        put(power_offset, &power_w.to_ne_bytes());
        put(energy_offset, &energy.to_ne_bytes());
        put(energy_offset + 8, &uptime_ns.to_ne_bytes());
        if let Some(offset) = ticks_offset {
            for (index, counter) in [ticks].into_iter().chain(residencies).enumerate() {
                put(offset + 4 * index, &(counter as u32).to_ne_bytes());
            }
        }
        if revision == 3 {
            let is_capped = gpu.load.is_some_and(|load| load.power_capped);
            put(
                112,
                &(u64::from(is_capped) | u64::from(gpu.hot) << 32).to_ne_bytes(),
            );
        }
    }
    let size = (table.len() as u16).to_ne_bytes();
    table[..2].copy_from_slice(&size);
    table
}
