//! What a GPU board supports.

use crate::{Megahertz, Milliwatts, WorkloadProfileSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PowerRange {
    pub min: Milliwatts,
    pub default: Milliwatts,
    pub max: Milliwatts,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkloadProfileInfo {
    pub id: u8,
    /// The lower number wins.
    pub priority: u32,
    pub conflicts: WorkloadProfileSet,
}

/// A feature that the board lacks is `None` or an empty list.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capabilities {
    pub name: String,
    pub power_range: Option<PowerRange>,
    /// In ascending order. Empty on a board that accepts a lock but lists no steps.
    pub gpu_clocks: Vec<Megahertz>,
    pub max_gpu_clock: Option<Megahertz>,
    /// In ascending order.
    pub memory_clocks: Vec<Megahertz>,
    pub workload_profiles: Vec<WorkloadProfileInfo>,
}
