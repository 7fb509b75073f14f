//! The signals from which the online controller estimates a program's progress.

/// Means over an interval, as shares from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// The share of the time in which any kernel ran.
    pub busy_share: f64,
    /// `None` on a GPU without them, as before Hopper.
    pub counters: Option<ActivityCounters>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ActivityCounters {
    /// The share of the peak memory bandwidth.
    pub memory_share: f64,
    /// The shares of the cycles in which each tensor and floating-point pipe was active, summed.
    pub compute_share: f64,
}
