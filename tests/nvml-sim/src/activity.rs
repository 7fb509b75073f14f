//! The share of time for which each part of a GPU is active, as GPM and utilisation report it.

use crate::driver::sample_uniform;
use crate::model::Workload;
use serde::{Deserialize, Serialize};

/// The interval for which [`crate::Gpu::signal_noise`] is the standard deviation.
const NOISE_INTERVAL_S: f64 = 0.2;

/// How a GPU spends an interval. It is idle for the remainder.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct DutyCycle {
    pub working: f64,
    /// In a kernel that waits for another rank.
    pub spinning: f64,
}

impl DutyCycle {
    pub const FULL: Self = Self {
        working: 1.0,
        spinning: 0.0,
    };
}

/// Shares from 0 to 1, or their integrals in seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Activity {
    /// Any kernel is running.
    pub kernel: f64,
    pub sm: f64,
    pub tensor: f64,
    pub dram: f64,
}

impl Activity {
    /// `speed` and `clock` are relative to stock settings. DRAM bandwidth follows the speed; pipe
    /// activity is a share of cycles, so it follows the speed per cycle.
    pub(crate) fn new(workload: Workload, duty: DutyCycle, speed: f64, clock: f64) -> Self {
        Self {
            kernel: duty.working + duty.spinning,
            sm: 0.95 * duty.working + 0.008 * duty.spinning,
            tensor: (workload.tensor_activity * speed / clock).min(1.0) * duty.working,
            dram: workload.dram_bandwidth * speed * duty.working,
        }
    }

    /// Adds `rates` over `seconds`, with white noise.
    pub(crate) fn integrate(&mut self, rates: Self, seconds: f64, noise: f64) {
        let deviation = noise * (NOISE_INTERVAL_S * seconds).sqrt();
        self.kernel += rates.kernel * seconds;
        self.sm += rates.sm * seconds;
        self.tensor += rates.tensor * (seconds + sample_noise(deviation));
        self.dram += rates.dram * (seconds + sample_noise(deviation));
    }

    /// The mean rates since the integrals were `earlier`.
    pub(crate) fn mean_since(self, earlier: Self, seconds: f64) -> Self {
        let mean = |end: f64, start: f64| ((end - start) / seconds).clamp(0.0, 1.0);
        Self {
            kernel: mean(self.kernel, earlier.kernel),
            sm: mean(self.sm, earlier.sm),
            tensor: mean(self.tensor, earlier.tensor),
            dram: mean(self.dram, earlier.dram),
        }
    }
}

/// A uniform random value with mean 0 and this standard deviation.
pub(crate) fn sample_noise(deviation: f64) -> f64 {
    (sample_uniform() - 0.5) * 12f64.sqrt() * deviation
}
