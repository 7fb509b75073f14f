//! The settings that the controller chooses between.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// A restriction on top of the job's own settings. Greater is less restrictive, within a kind.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Setting {
    PowerCap {
        watts: u32,
    },
    ClockCeiling {
        mhz: u32,
    },
    /// The job's own settings, with no restriction added.
    #[default]
    Baseline,
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerCap { watts } => write!(f, "power_limit={watts}W"),
            Self::ClockCeiling { mhz } => write!(f, "max_gpu_clock={mhz}MHz"),
            Self::Baseline => f.write_str("baseline"),
        }
    }
}

/// What the GPU and the site allow, up to the job's baseline.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SettingRange {
    /// Empty if the clock cannot be limited.
    pub ceilings_mhz: Vec<u32>,
    /// From the lowest cap to the baseline's. `None` if the power cannot be limited.
    pub caps_w: Option<RangeInclusive<u32>>,
}

/// Near the top clock, power falls at least this many times faster than the clock. Depths of
/// caps are divided by it, so that one prior serves caps and ceilings.
const POWER_EXPONENT: f64 = 1.5;
/// A cap acts on peaks, so it can slow a program whose mean draw is this factor below it.
const PEAK_TO_MEAN_POWER: f64 = 1.4;
/// Depth between neighbouring caps.
const CAP_STEP: f64 = 0.005;

/// A setting with its depth for one load: the logarithm of the factor by
/// which it is expected to lower the clock.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Candidate {
    pub setting: Setting,
    pub depth: f64,
}

impl Candidate {
    pub const BASELINE: Self = Self {
        setting: Setting::Baseline,
        depth: 0.0,
    };
}

impl SettingRange {
    /// The ceilings below `clock_mhz`, by increasing depth.
    pub(crate) fn list_ceilings(&self, clock_mhz: f64) -> Vec<Candidate> {
        let mut candidates: Vec<_> = (self.ceilings_mhz.iter())
            .map(|&mhz| Candidate {
                setting: Setting::ClockCeiling { mhz },
                depth: (clock_mhz / f64::from(mhz)).ln(),
            })
            .filter(|candidate| candidate.depth > 0.001)
            .collect();
        candidates.sort_by(|a, b| a.depth.total_cmp(&b.depth));
        candidates
    }

    /// The caps for a load that draws `power_w`, by increasing depth. Empty if none is below it.
    pub(crate) fn list_caps(&self, power_w: f64) -> Vec<Candidate> {
        let Some(caps_w) = (self.caps_w.as_ref()).filter(|caps| f64::from(*caps.start()) < power_w)
        else {
            return Vec::new();
        };
        let top_w = f64::from(*caps_w.end()).min(power_w * PEAK_TO_MEAN_POWER);
        (1..)
            .map(|index| f64::from(index) * CAP_STEP)
            .map(|depth| (depth, (top_w * (-POWER_EXPONENT * depth).exp()) as u32))
            .take_while(|&(_, watts)| watts >= (*caps_w.start()).max(1))
            .map(|(depth, watts)| Candidate {
                setting: Setting::PowerCap { watts },
                depth,
            })
            .collect()
    }
}
