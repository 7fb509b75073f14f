//! The delays and reading errors of a real driver.

use serde::{Deserialize, Serialize};
use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct DriverModel {
    /// How long the enforced power limit reads its previous value after a write.
    pub limit_lag_ms: u64,
    /// The shortest and longest time for a clock change to take effect.
    pub clock_delay_ms: (u64, u64),
    /// Whether a clock that runs at its lock reads one step above it.
    pub lock_reads_high: bool,
    /// Whether [`crate::Board::idles_at_min_clock`] applies.
    pub lowers_idle_clock: bool,
    /// What `nvmlInit` takes for each GPU that has neither persistence mode nor a client.
    pub cold_init_ms: u64,
}

impl DriverModel {
    pub const IDEAL: Self = Self {
        limit_lag_ms: 0,
        clock_delay_ms: (0, 0),
        lock_reads_high: false,
        lowers_idle_clock: false,
        cold_init_ms: 0,
    };

    /// A real cold start takes 1 to 3 s for each GPU. This one is shorter to keep tests quick;
    /// see [`crate::NodeSpec::cold_init`].
    pub const REALISTIC: Self = Self {
        limit_lag_ms: 100,
        clock_delay_ms: (5, 500),
        lock_reads_high: true,
        lowers_idle_clock: true,
        cold_init_ms: 250,
    };

    pub(crate) fn sample_clock_delay_ms(&self) -> u64 {
        let (min_ms, max_ms) = self.clock_delay_ms;
        min_ms + ((max_ms - min_ms) as f64 * sample_uniform()) as u64
    }
}

impl Default for DriverModel {
    fn default() -> Self {
        Self::REALISTIC
    }
}

/// The value that remains visible for a time after a write.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct StaleValue<T> {
    pub value: T,
    pub until_ms: u64,
}

impl<T> StaleValue<T> {
    pub fn new(value: T, delay_ms: u64) -> Option<Self> {
        let until_ms = now_ms() + delay_ms;
        (delay_ms > 0).then_some(Self { value, until_ms })
    }
}

/// A random value from 0 to 1. A thread-local generator would register a destructor that outlives
/// `dlclose`.
pub(crate) fn sample_uniform() -> f64 {
    RandomState::new().hash_one(()) as f64 / u64::MAX as f64
}

pub(crate) fn now_ms() -> u64 {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_millis() as u64
}
