//! `Telemetry` and the scope of the energy counter, from NVML.

use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use gpupower_base::{Megahertz, Millijoules, Milliwatts};
use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{Clock, TemperatureSensor};
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id;

use super::error::NvmlResultExt;
use super::raw::{self, PowerScope};
use crate::device::EnergyScope;
use crate::error::DeviceError;
use crate::telemetry::{Telemetry, TelemetryFields as Fields, ThrottleReasons};

/// The energy counter advances every 100 ms, so this interval measures power to within 15%.
const SCOPE_MEASUREMENT: Duration = Duration::from_millis(700);

pub(super) fn read_telemetry(device: &Device, fields: Fields) -> Telemetry {
    fn read_if<T>(is_selected: bool, read: impl FnOnce() -> Option<T>) -> Option<T> {
        is_selected.then(read).flatten()
    }
    let has = |field| fields.contains(field);
    let to_milliwatts = |value: u32| Milliwatts(value.into());
    Telemetry {
        error: None,
        throttle_residency: None,
        energy: read_if(has(Fields::ENERGY), || {
            let energy = device
                .total_energy_consumption()
                .allow_unsupported("read the energy counter");
            energy
                .inspect_err(|error| log::warn!("{error}"))
                .ok()?
                .map(Millijoules)
        }),
        driver_instance: read_if(has(Fields::DRIVER_INSTANCE), || {
            Some(std::fs::metadata("/sys/module/nvidia").ok()?.ino())
        }),
        power: read_if(has(Fields::POWER), || {
            device.power_usage().ok().map(to_milliwatts)
        }),
        throttled_ns: read_if(has(Fields::THROTTLE_COUNTERS), || {
            read_throttle_counters(device)
        })
        .unwrap_or_default(),
        celsius: read_if(has(Fields::TEMPERATURE), || {
            device.temperature(TemperatureSensor::Gpu).ok()
        }),
        clock: read_if(has(Fields::CLOCK), || {
            device.clock_info(Clock::Graphics).ok().map(Megahertz)
        }),
        // The lowest eight bits of NVML's mask have the order of `ThrottleReasons`.
        throttle_reasons: read_if(has(Fields::THROTTLE_REASONS), || {
            Some(ThrottleReasons::from_bits_truncate(
                device.current_throttle_reasons().ok()?.bits() as u8,
            ))
        }),
        utilization_pct: read_if(has(Fields::UTILIZATION), || {
            Some(device.utilization_rates().ok()?.gpu)
        }),
        enforced_limit: read_if(has(Fields::ENFORCED_LIMIT), || {
            device.enforced_power_limit().ok().map(to_milliwatts)
        }),
        bus_id: read_if(has(Fields::BUS_ID), || Some(device.pci_info().ok()?.bus_id)),
    }
}

fn read_throttle_counters(device: &Device) -> Option<[Option<u64>; 3]> {
    let ids = [
        field_id::NVML_FI_DEV_PERF_POLICY_POWER,
        field_id::NVML_FI_DEV_PERF_POLICY_THERMAL,
        field_id::NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
    ];
    // Before R575 the power brake's field ID has another meaning.
    let version = device.nvml().sys_driver_version().unwrap_or_default();
    let branch = version
        .split('.')
        .next()
        .and_then(|branch| branch.parse::<u32>().ok());
    let count = if branch >= Some(575) { 3 } else { 2 };
    let samples = device.field_values_for(&ids.map(FieldId)[..count]).ok()?;
    Some(std::array::from_fn(|index| {
        match samples.get(index)?.as_ref().ok()?.value.as_ref().ok()? {
            SampleValue::U64(nanoseconds) => Some(*nanoseconds),
            _ => None,
        }
    }))
}

/// A GH200's counter covers its module. Other Grace modules have two GPUs and are undocumented, so
/// the counter's rate is compared with the GPU's power and with the module's.
pub(super) fn read_energy_scope(device: &Device, name: &str) -> Result<EnergyScope, DeviceError> {
    if name.contains("GH200") {
        return Ok(EnergyScope::Module);
    }
    let read_power = |scope| {
        raw::read_scoped_power(device, scope)
            .ok()
            .filter(|&milliwatts| milliwatts > 0)
    };
    let Some(module_mw) = read_power(PowerScope::Module) else {
        return Ok(EnergyScope::Gpu);
    };
    let read_energy = || {
        device
            .total_energy_consumption()
            .describe_failure("read the energy counter")
    };
    let (first, started) = (read_energy()?, Instant::now());
    std::thread::sleep(SCOPE_MEASUREMENT);
    let counter_mw = read_energy()?.saturating_sub(first) as f64 / started.elapsed().as_secs_f64();
    let gpu_mw = read_power(PowerScope::Gpu).unwrap_or(0);
    let is_module =
        (counter_mw - f64::from(module_mw)).abs() < (counter_mw - f64::from(gpu_mw)).abs();
    Ok(if is_module {
        EnergyScope::SharedModule
    } else {
        EnergyScope::Gpu
    })
}
