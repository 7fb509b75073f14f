//! Counter readings, and whether the difference between two is valid.

use gpupower_base::time::get_uptime_ms;
use gpupower_base::{Millijoules, Milliwatts, SettingKind, SettingValue, Status};
use gpupower_device::{Device, TelemetryFields as Fields, ThrottleResidency};
use serde::{Deserialize, Serialize};

/// The counter advances every 100 ms. It has stalled if it stands still this long under load...
const STALL_UNDER_LOAD_MS: u64 = 1000;
/// ...or this long at an unknown power.
const STALL_MS: u64 = 10_000;

/// An AMD board's firmware counts about one tick in a millisecond, and no more than this.
const MAX_TICKS_PER_MS: u64 = 2;

/// Stands in for a board's maximum power limit where that is unknown.
const MAX_BOARD_WATTS: u64 = 2500;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    energy: Option<Millijoules>,
    power: Option<Milliwatts>,
    throttled_ns: [Option<u64>; 3],
    #[serde(default, skip_serializing_if = "Option::is_none")]
    throttle_residency: Option<ThrottleResidency>,
    pub uptime_ms: u64,
    #[serde(rename = "driver_load")]
    driver_instance: Option<u64>,
    #[serde(rename = "persistent")]
    is_persistent: bool,
}

/// What a GPU used between two readings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Measurement {
    pub duration_ms: u64,
    /// `None` where `status` says why.
    pub energy: Option<Millijoules>,
    /// Milliseconds throttled by the power cap, by temperature and by the power brake.
    pub throttled_ms: [Option<u64>; 3],
    pub is_idle: bool,
    pub status: Status,
}

impl Reading {
    /// Leaves out the throttle counters, which are slow; see `read_throttle_counters`.
    pub fn read(device: &dyn Device) -> Self {
        Self::read_with_energy(device, None)
    }

    /// Uses `energy` if the caller has just read the counter, which takes the driver 3 ms.
    pub fn read_with_energy(device: &dyn Device, energy: Option<Millijoules>) -> Self {
        let mut fields = Fields::POWER | Fields::DRIVER_INSTANCE;
        fields.set(Fields::ENERGY, energy.is_none());
        let telemetry = device.read_telemetry(fields);
        Self {
            energy: energy.or(telemetry.energy),
            uptime_ms: get_uptime_ms(),
            power: telemetry.power,
            throttled_ns: [None; 3],
            throttle_residency: None,
            driver_instance: telemetry.driver_instance,
            is_persistent: device.read_setting(SettingKind::Persistence)
                != Ok(Some(SettingValue::Persistence(false))),
        }
    }

    /// Completes the reading, unless it has these counters already.
    pub fn read_throttle_counters(&mut self, device: &dyn Device) {
        if self.throttled_ns == [None; 3] && self.throttle_residency.is_none() {
            let telemetry = device.read_telemetry(Fields::THROTTLE_COUNTERS);
            self.throttled_ns = telemetry.throttled_ns;
            self.throttle_residency = telemetry.throttle_residency;
        }
    }
}

/// `max_limit` is the board's maximum power limit.
pub fn compute_measurement(
    start: &Reading,
    end: &Reading,
    max_limit: Option<Milliwatts>,
) -> Measurement {
    let duration_ms = end.uptime_ms.saturating_sub(start.uptime_ms).max(1);
    let energy = compute_energy(start, end, duration_ms, max_limit);
    let status = energy.err().unwrap_or_default();
    let are_counters_valid = !status.intersects(Status::COUNTER_RESET | Status::NO_PERSISTENCE);
    let throttled_ms = compute_throttled_ms(start, end, duration_ms)
        .map(|throttled_ms| throttled_ms.filter(|_| are_counters_valid));
    // Idle is drawing no more than before the job, and no more than boards do at rest.
    let mean_watts = energy
        .ok()
        .and_then(|energy| energy.mean_watts(duration_ms));
    let is_idle = duration_ms >= 2000
        && mean_watts
            .zip(start.power)
            .zip(max_limit)
            .is_some_and(|((watts, before), max)| {
                watts * 100 <= before.watts() * 115 && watts * 100 <= max.watts() * 22
            });
    Measurement {
        duration_ms,
        energy: energy.ok(),
        throttled_ms,
        is_idle,
        status,
    }
}

fn compute_throttled_ms(start: &Reading, end: &Reading, duration_ms: u64) -> [Option<u64>; 3] {
    if let Some((first, last)) = start.throttle_residency.zip(end.throttle_residency) {
        let shares = last.compute_shares(&first);
        return shares.map(|share| Some((share? * duration_ms as f64).round() as u64));
    }
    std::array::from_fn(|index| {
        let nanoseconds = end.throttled_ns[index]?.checked_sub(start.throttled_ns[index]?)?;
        Some((nanoseconds / 1_000_000).min(duration_ms))
    })
}

/// Whether the ticks have decreased, and a wrap within `duration_ms` cannot explain that.
fn have_ticks_restarted(start: &Reading, end: &Reading, duration_ms: u64) -> bool {
    let residencies = start.throttle_residency.zip(end.throttle_residency);
    residencies.is_some_and(|(first, last)| {
        let tick_count = u64::from(last.ticks.wrapping_sub(first.ticks));
        last.ticks < first.ticks && tick_count > MAX_TICKS_PER_MS * (duration_ms + 5000)
    })
}

fn compute_energy(
    start: &Reading,
    end: &Reading,
    duration_ms: u64,
    max_limit: Option<Milliwatts>,
) -> Result<Millijoules, Status> {
    let (first, last) = start.energy.zip(end.energy).ok_or(Status::UNAVAILABLE)?;
    // Without persistence the driver may have stopped in between, and the counter with it.
    if !start.is_persistent {
        return Err(Status::NO_PERSISTENCE);
    }
    // After a reset the energy counter may pass its old value while another counter has not.
    let mut counters = start.throttled_ns.iter().zip(&end.throttled_ns);
    let any_decreased = counters
        .any(|pair| matches!(pair, (Some(first), Some(last)) if last < first))
        || have_ticks_restarted(start, end, duration_ms);
    if last < first || any_decreased || start.driver_instance != end.driver_instance {
        return Err(Status::COUNTER_RESET);
    }
    let stall_ms = match start.power.max(end.power) {
        Some(Milliwatts(0)) => u64::MAX,
        Some(_) => STALL_UNDER_LOAD_MS,
        None => STALL_MS,
    };
    if last == first && duration_ms >= stall_ms {
        return Err(Status::COUNTER_STALLED);
    }
    let energy = Millijoules(last.0 - first.0);
    if energy.0 > 2 * max_limit.map_or(MAX_BOARD_WATTS, Milliwatts::watts) * (duration_ms + 5000) {
        return Err(Status::IMPOSSIBLE);
    }
    Ok(energy)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn measure(
        seconds: u64,
        joules: u64,
        edit_end: fn(&mut Reading),
    ) -> (Option<u64>, String, bool) {
        let start = Reading {
            energy: Some(Millijoules(5000)),
            power: Some(Milliwatts(145_000)),
            throttled_ns: [Some(9); 3],
            is_persistent: true,
            ..Reading::default()
        };
        let mut end = Reading {
            energy: Some(Millijoules(5000 + joules * 1000)),
            uptime_ms: seconds * 1000,
            ..start
        };
        edit_end(&mut end);
        let result = compute_measurement(&start, &end, Some(Milliwatts::from_watts(700)));
        (
            result.energy.map(Millijoules::joules),
            result.status.to_string(),
            result.is_idle,
        )
    }

    #[test]
    fn valid_energy_is_the_counter_difference() {
        assert_eq!(measure(10, 6000, |_| {}), (Some(6000), "ok".into(), false));
        assert_eq!(measure(10, 1400, |_| {}), (Some(1400), "ok".into(), true));
    }

    #[test]
    fn counter_without_power_has_not_stalled() {
        let start = Reading {
            energy: Some(Millijoules(5000)),
            power: Some(Milliwatts(0)),
            is_persistent: true,
            ..Reading::default()
        };
        let end = Reading {
            uptime_ms: 60_000,
            ..start
        };
        assert_eq!(compute_measurement(&start, &end, None).status, Status::OK);
    }

    #[test]
    fn residency_gives_throttle_time_across_a_wrap_and_shows_a_reset() {
        let build_reading = |uptime_ms, ticks, power_cap, memory_thermal| Reading {
            energy: Some(Millijoules(uptime_ms)),
            throttle_residency: Some(ThrottleResidency {
                ticks,
                power_cap: Some(power_cap),
                thermal: [Some(0), None, Some(memory_thermal)],
                power_brake: None,
            }),
            uptime_ms,
            is_persistent: true,
            ..Reading::default()
        };
        let end = build_reading(10_000, 9000, 2000, 1000);
        let before_wrap = build_reading(0, u32::MAX - 999, u32::MAX - 499, 0);
        assert_eq!(
            compute_measurement(&before_wrap, &end, None).throttled_ms,
            [Some(2500), Some(1000), None]
        );
        let result = compute_measurement(&build_reading(0, 50_000, 0, 0), &end, None);
        assert_eq!(
            (result.status, result.throttled_ms),
            (Status::COUNTER_RESET, [None; 3])
        );
    }

    #[test]
    fn invalid_energy_is_flagged_and_withheld() {
        let flagged = |name: &str| (None, name.to_owned(), false);
        assert_eq!(measure(8, 0, |_| {}), flagged("counter-stalled"));
        assert_eq!(measure(10, 1_000_000, |_| {}), flagged("impossible"));
        assert_eq!(
            measure(10, 10, |end| end.energy = None),
            flagged("unavailable")
        );
        assert_eq!(
            measure(10, 10, |end| end.energy = Some(Millijoules(1))),
            flagged("counter-reset")
        );
        assert_eq!(
            measure(10, 10, |end| end.throttled_ns[1] = Some(1)),
            flagged("counter-reset")
        );
        assert_eq!(
            measure(10, 10, |end| end.driver_instance = Some(2)),
            flagged("counter-reset")
        );
    }
}
