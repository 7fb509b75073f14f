//! The board models, read from `boards.toml`.

use crate::AmdFamily;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::sync::LazyLock;

static BOARDS: LazyLock<BTreeMap<String, Board>> =
    LazyLock::new(|| toml::from_str(include_str!("../boards.toml")).expect("boards.toml"));

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Board {
    pub name: String,
    /// `None` for an NVIDIA board.
    pub amd_family: Option<AmdFamily>,
    #[serde(default)]
    pub architecture: u32,
    pub pci_device: u32,
    pub min_w: u32,
    pub default_w: u32,
    pub max_w: u32,
    pub idle_w: u32,
    pub min_mhz: u32,
    pub max_mhz: u32,
    pub clock_steps: u32,
    /// In descending order.
    pub memory_mhz: Vec<u32>,
    /// Whether the memory clock can be locked at run time.
    pub locks_memory: bool,
    /// Whether the graphics clock falls to its minimum without a load.
    #[serde(default)]
    pub idles_at_min_clock: bool,
    /// Throughput at stock settings.
    pub tokens_per_s: u32,
    /// In order of precedence.
    #[serde(default)]
    pub wpps: Vec<WorkloadProfile>,
    #[serde(default)]
    pub unsupported: Vec<Feature>,
    pub module: Option<Module>,
}

/// A group of NVML calls that some boards answer with `NOT_SUPPORTED`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Feature {
    PowerLimit,
    ClockTable,
    Mig,
    Gpm,
}

/// A Grace CPU with its GPUs. These GPUs have their own NUMA memory.
#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Module {
    pub gpu_count: usize,
    /// The constant draw of the CPU and its memory.
    pub cpu_w: u32,
    pub min_w: u32,
    pub max_w: u32,
    /// The initial value of [`crate::Gpu::counter_covers_module`].
    pub counter_covers_module: bool,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WorkloadProfile {
    pub id: u32,
    pub priority: u32,
    pub conflicts: Vec<u32>,
}

impl Board {
    /// The board with this key in `boards.toml`, such as `H100`. Panics on an unknown key.
    pub fn from_key(key: &str) -> &'static Board {
        let board = BOARDS.get(key);
        board.unwrap_or_else(|| panic!("unknown board {key:?}; expected {:?}", BOARDS.keys()))
    }

    pub fn supports(&self, feature: Feature) -> bool {
        !self.unsupported.contains(&feature)
    }

    /// The supported graphics clocks, in descending order.
    pub fn graphics_mhz(&self) -> Vec<u32> {
        let (span, last_step) = (self.max_mhz - self.min_mhz, self.clock_steps - 1);
        let clock = |step| self.min_mhz + span * step / last_step;
        (0..=last_step).rev().map(clock).collect()
    }

    /// The requested workload profiles that remain after conflict resolution, in ascending order.
    pub fn resolve_conflicts(&self, requested: &[u32]) -> Vec<u32> {
        let mut enforced = Vec::new();
        for profile in self.wpps.iter().filter(|p| requested.contains(&p.id)) {
            if !profile.conflicts.iter().any(|id| enforced.contains(id)) {
                enforced.push(profile.id);
            }
        }
        enforced.sort_unstable();
        enforced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_is_resolved_by_priority() {
        let b200 = Board::from_key("B200");
        assert_eq!(b200.resolve_conflicts(&[7, 1]), [1, 7]);
        assert_eq!(b200.resolve_conflicts(&[1, 13]), [13]);
        assert_eq!(b200.resolve_conflicts(&[0, 1, 6, 7]), [0, 7]);
    }

    #[test]
    fn profiles_are_sorted_by_priority_and_conflicts_are_symmetric() {
        for board in BOARDS.values() {
            assert!(board.wpps.is_sorted_by_key(|profile| profile.priority));
            for (a, b) in board
                .wpps
                .iter()
                .flat_map(|a| board.wpps.iter().map(move |b| (a, b)))
            {
                assert_eq!(a.conflicts.contains(&b.id), b.conflicts.contains(&a.id));
            }
        }
    }
}
