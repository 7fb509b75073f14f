//! Measuring one GPU over the windows of the wall clock. It only reads.

use std::time::Duration;

use gpupower_autotune::{Activity, SETTLE_SECONDS, Sample, WINDOW_SECONDS};
use gpupower_device::{Device, TelemetryFields};
use jiff::{SignedDuration, Timestamp};

/// A reading that is later than this no longer describes its window.
const MAX_LATENESS: SignedDuration = SignedDuration::from_secs(1);

/// The number of the window that contains `time`. All nodes agree on it, as far as their clocks do.
pub fn get_window(time: Timestamp) -> u64 {
    time.as_second().unsigned_abs() / u64::from(WINDOW_SECONDS)
}

pub(super) fn get_window_start(window: u64) -> Timestamp {
    Timestamp::from_second((window * u64::from(WINDOW_SECONDS)) as i64).unwrap_or(Timestamp::MAX)
}

/// Returns whether it woke in time. It sleeps for two windows at most, as the clock can be set back.
pub(super) fn sleep_until(time: Timestamp) -> bool {
    let remaining = Duration::try_from(time.duration_since(Timestamp::now())).unwrap_or_default();
    std::thread::sleep(remaining.min(2 * Duration::from_secs(WINDOW_SECONDS.into())));
    Timestamp::now().duration_since(time).abs() <= MAX_LATENESS
}

/// Blocks until the end of `window`. `None` if a reading failed or was late.
///
/// The energy counter is not used, since one read takes up to 6 ms of CPU time. The power is the
/// driver's mean over the last second.
pub fn sample_window(device: &dyn Device, window: u64) -> Option<Sample> {
    let get_time =
        |second: u32| get_window_start(window) + SignedDuration::from_secs(second.into());
    let is_started =
        sleep_until(get_time(SETTLE_SECONDS)) && device.start_activity_interval().is_ok();
    let read_second = |second| {
        let is_on_time = sleep_until(get_time(second));
        let telemetry = device.read_telemetry(TelemetryFields::POWER | TelemetryFields::CLOCK);
        let (clock, power) = telemetry
            .clock
            .zip(telemetry.power)
            .filter(|_| is_on_time)?;
        Some((f64::from(clock.0), power.0 as f64 / 1000.0))
    };
    let readings: Vec<_> = (SETTLE_SECONDS + 1..=WINDOW_SECONDS)
        .map(read_second)
        .collect();
    let readings: Vec<_> = readings
        .into_iter()
        .collect::<Option<_>>()
        .filter(|_| is_started)?;
    let activity = device.read_activity().ok()?;
    let count = readings.len() as f64;
    Some(Sample {
        clock_mhz: readings.iter().map(|reading| reading.0).sum::<f64>() / count,
        power_w: readings.iter().map(|reading| reading.1).sum::<f64>() / count,
        busy_share: activity.busy_share,
        activity: activity.counters.map(|counters| Activity {
            memory: counters.memory_share,
            compute: counters.compute_share,
        }),
    })
}
