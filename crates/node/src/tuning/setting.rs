//! Between the controller's settings and those of the journal and the record.

use gpupower_accounting::{self as record, TunedSetting, TuningResult};
use gpupower_autotune::{Interval, Setting, SettingRange, SignalQuality, TuningSummary};
use gpupower_base::{Capabilities, ClockRange, GpuSettings, Megahertz, Milliwatts};
use gpupower_control::TuningOverride;
use jiff::Timestamp;

/// For a board that accepts a lock but lists no clocks.
const ASSUMED_CLOCK_STEP_MHZ: usize = 15;

/// What the controller may choose on a board whose settings without it are `baseline`.
pub(super) fn compute_range(capabilities: &Capabilities, baseline: &GpuSettings) -> SettingRange {
    let mut ceilings_mhz: Vec<u32> = capabilities
        .gpu_clocks
        .iter()
        .map(|clock| clock.0)
        .collect();
    if let Some(Megahertz(max)) = capabilities
        .max_gpu_clock
        .filter(|_| ceilings_mhz.is_empty())
    {
        ceilings_mhz.extend((max / 4..=max).rev().step_by(ASSUMED_CLOCK_STEP_MHZ));
    }
    // A floor that the profile or the site has set stays.
    ceilings_mhz.retain(|mhz| {
        baseline
            .gpu_clock
            .is_none_or(|lock| (lock.min.0..lock.max.0).contains(mhz))
    });
    let caps = capabilities.power_range.zip(baseline.limit);
    let caps_w =
        caps.map(|(range, limit)| range.min.0.div_ceil(1000) as u32..=(limit.0 / 1000) as u32);
    SettingRange {
        ceilings_mhz,
        caps_w,
    }
}

pub(super) fn create_override(
    setting: Setting,
    capabilities: &Capabilities,
    expires_at: Timestamp,
) -> TuningOverride {
    let mut tuning = TuningOverride {
        limit: None,
        gpu_clock: None,
        max_baseline_limit: None,
        expires_at,
    };
    match setting {
        Setting::Baseline => {}
        Setting::PowerCap { watts } => tuning.limit = Some(Milliwatts::from_watts(watts.into())),
        Setting::ClockCeiling { mhz } => {
            let min = capabilities
                .gpu_clocks
                .first()
                .copied()
                .unwrap_or(Megahertz(0));
            tuning.gpu_clock = Some(ClockRange {
                min,
                max: Megahertz(mhz),
            });
        }
    }
    tuning
}

pub(crate) fn convert_summary(summary: TuningSummary) -> TuningResult {
    let to_array = |interval: Interval| [interval.value, interval.low, interval.high];
    let setting = match summary.setting {
        Setting::Baseline => TunedSetting::Baseline,
        Setting::ClockCeiling { mhz } => TunedSetting::ClockCeiling(Megahertz(mhz)),
        Setting::PowerCap { watts } => TunedSetting::PowerCap(Milliwatts::from_watts(watts.into())),
    };
    let signal = match summary.signal {
        SignalQuality::Measured => record::SignalQuality::Measured,
        SignalQuality::Weak => record::SignalQuality::Weak,
        SignalQuality::Unavailable => record::SignalQuality::Unavailable,
    };
    TuningResult::from_estimates(
        to_array(summary.saved_j),
        to_array(summary.slowdown_pct),
        summary.max_slowdown_pct,
        setting,
        signal,
    )
}
