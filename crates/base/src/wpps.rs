//! Names of workload power profiles.

use crate::WorkloadProfileSet;

pub const MAX_Q: u8 = 1;

/// `max-q`, and the levels that some boards offer in its place.
pub const MAX_Q_LEVELS: [u8; 4] = [MAX_Q, 15, 22, 23];

pub const NAMES: [&str; 25] = [
    "max-p",
    "max-q",
    "compute",
    "memory-bound",
    "network",
    "balanced",
    "llm-inference",
    "llm-training",
    "rbm",
    "dcpcie",
    "hmma-sparse",
    "hmma-dense",
    "sync-balanced",
    "hpc",
    "mig",
    "max-q-1",
    "network-bound",
    "high-throughput-inference",
    "medium-throughput-inference",
    "low-latency-inference",
    "training",
    "inference",
    "max-q-2",
    "max-q-3",
    "low-priority-background",
];

pub fn get_name(id: u8) -> String {
    NAMES
        .get(usize::from(id))
        .map_or_else(|| id.to_string(), |name| (*name).to_owned())
}

/// `max-q+llm-training`.
pub fn format_names(mask: WorkloadProfileSet) -> String {
    mask.ids().map(get_name).collect::<Vec<_>>().join("+")
}
