//! The GPU clock of an AMD board, which unlike NVIDIA's lock can be read back.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::ClockRange;

/// amdgpu's `power_dpm_force_performance_level`, serialized as the driver spells it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PerformanceLevel {
    #[default]
    Auto,
    Manual,
    PerfDeterminism,
    Low,
    High,
    ProfileStandard,
    ProfileMinSclk,
    ProfileMinMclk,
    ProfilePeak,
}

impl PerformanceLevel {
    /// Whether the clock range can be written. Every other level implies its range.
    pub fn accepts_range(self) -> bool {
        matches!(self, Self::Manual | Self::PerfDeterminism)
    }
}

impl fmt::Display for PerformanceLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// One die's performance level and clock range. The default is the driver's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockMode {
    pub level: PerformanceLevel,
    /// `None` at the level `auto`, which allows the board's whole range.
    pub range: Option<ClockRange>,
}

/// The modes of a GPU's two dies. A GPU with one die has its mode twice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockModes(pub [ClockMode; 2]);

impl ClockModes {
    /// The level `manual` with `range` on every die, or for `None` the level `auto`.
    pub fn from_lock(range: Option<ClockRange>) -> Self {
        let level = range.map_or(PerformanceLevel::Auto, |_| PerformanceLevel::Manual);
        Self([ClockMode { level, range }; 2])
    }

    /// The range with the lowest ceiling.
    pub fn get_lock(self) -> Option<ClockRange> {
        let ranges = self.0.into_iter().filter_map(|mode| mode.range);
        ranges.min_by_key(|range| range.max)
    }

    /// `self`, with the mode of `replacement` on each die whose mode is that of `expected`.
    pub fn replace_unchanged(self, expected: Self, replacement: Self) -> Self {
        Self([0, 1].map(|die| {
            if self.0[die] == expected.0[die] {
                replacement.0[die]
            } else {
                self.0[die]
            }
        }))
    }
}

/// `manual 500-1700 MHz`, or `auto`.
impl fmt::Display for ClockMode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.level.fmt(f)?;
        self.range.map_or(Ok(()), |range| write!(f, " {range} MHz"))
    }
}

impl fmt::Display for ClockModes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            [first, second] if first == second => first.fmt(f),
            [first, second] => write!(f, "{first} on die 0 and {second} on die 1"),
        }
    }
}
