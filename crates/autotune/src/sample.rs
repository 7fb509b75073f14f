//! What the controller reads from a GPU.

use serde::{Deserialize, Serialize};

/// A GPU busy for a smaller share of the time is partly idle. It may be serving requests, so the
/// bound then applies to its busy time for each unit of work.
pub const PARTLY_IDLE_BELOW: f64 = 0.8;
/// A GPU busy for a smaller share of the time has no load to measure.
const IDLE_BELOW: f64 = 0.02;

/// Means over the measured part of one window.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub clock_mhz: f64,
    pub power_w: f64,
    /// Share of the time with any kernel running, from 0 to 1.
    pub busy_share: f64,
    /// `None` on a GPU without activity counters.
    pub activity: Option<Activity>,
}

/// Activity counters, from 0 to 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// Share of the peak memory bandwidth.
    pub memory: f64,
    /// Share of the cycles in which the tensor and floating-point pipes are active, summed.
    pub compute: f64,
}

impl Sample {
    pub(crate) fn is_valid(&self) -> bool {
        let is_share = |value: f64| value.is_finite() && value >= 0.0;
        is_share(self.busy_share)
            && [self.clock_mhz, self.power_w]
                .iter()
                .all(|value| value.is_finite() && (*value > 0.0 || self.is_idle()))
            && self
                .activity
                .is_none_or(|activity| is_share(activity.memory) && is_share(activity.compute))
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.busy_share < IDLE_BELOW
    }

    /// The share of the window to which the bound applies.
    pub(crate) fn get_bounded_share(&self) -> f64 {
        if self.busy_share < PARTLY_IDLE_BELOW {
            self.busy_share
        } else {
            1.0
        }
    }
}
