//! One GPU setting as data, so that the journal, `converge` and the backends treat all alike.

use std::fmt;

use crate::{ClockModes, ClockRange, Megahertz, Milliwatts, WorkloadProfileSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SettingKind {
    PowerLimit,
    WorkloadProfiles,
    GpuClock,
    MemoryClock,
    /// Whether the driver keeps settings and counters while no process has the GPU open.
    Persistence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingValue {
    PowerLimit(Milliwatts),
    WorkloadProfiles(WorkloadProfileSet),
    /// `None` is unlocked.
    GpuClock(Option<ClockRange>),
    /// The GPU clock of a board that can read it back.
    ClockModes(ClockModes),
    MemoryClock(Option<Megahertz>),
    Persistence(bool),
}

impl SettingKind {
    /// The kinds that a profile can request, in the order in which they are written.
    pub const REQUESTABLE: [Self; 4] = [
        Self::PowerLimit,
        Self::WorkloadProfiles,
        Self::GpuClock,
        Self::MemoryClock,
    ];

    /// The value that removes a lock, or `None` for a kind that is not a lock. NVIDIA's
    /// driver cannot read a lock back.
    pub fn get_unlocked_value(self) -> Option<SettingValue> {
        match self {
            Self::GpuClock => Some(SettingValue::GpuClock(None)),
            Self::MemoryClock => Some(SettingValue::MemoryClock(None)),
            _ => None,
        }
    }

    pub fn is_lock(self) -> bool {
        self.get_unlocked_value().is_some()
    }
}

impl SettingValue {
    pub fn get_kind(self) -> SettingKind {
        match self {
            Self::PowerLimit(_) => SettingKind::PowerLimit,
            Self::WorkloadProfiles(_) => SettingKind::WorkloadProfiles,
            Self::GpuClock(_) | Self::ClockModes(_) => SettingKind::GpuClock,
            Self::MemoryClock(_) => SettingKind::MemoryClock,
            Self::Persistence(_) => SettingKind::Persistence,
        }
    }

    /// The value that an interrupted write from `previous` to `self` may leave, besides those two.
    pub fn get_intermediate_value(self, previous: Self) -> Option<Self> {
        match (self, previous) {
            // Before R590 the driver needs one call to clear profiles and one to add them.
            (Self::WorkloadProfiles(to), Self::WorkloadProfiles(from)) => {
                Some(Self::WorkloadProfiles(from & to))
            }
            _ => None,
        }
    }
}

impl fmt::Display for SettingKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PowerLimit => "power limit",
            Self::WorkloadProfiles => "workload profile set",
            Self::GpuClock => "GPU clock",
            Self::MemoryClock => "memory clock",
            Self::Persistence => "persistence mode",
        })
    }
}

impl fmt::Display for SettingValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerLimit(limit) => limit.fmt(f),
            Self::WorkloadProfiles(profiles) => write!(f, "[{profiles}]"),
            Self::GpuClock(Some(range)) => write!(f, "{range} MHz"),
            Self::ClockModes(modes) => modes.fmt(f),
            Self::MemoryClock(Some(clock)) => clock.fmt(f),
            Self::GpuClock(None) | Self::MemoryClock(None) => f.write_str("unlocked"),
            Self::Persistence(enabled) => f.write_str(if *enabled { "on" } else { "off" }),
        }
    }
}
