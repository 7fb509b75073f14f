//! Units, GPU settings as data, subprocesses, the versioned state store and the path trust check.
#![forbid(unsafe_code)]

mod capabilities;
pub mod cgroup;
mod clock_mode;
mod gpu_settings;
pub mod instinct;
pub mod parallel;
pub mod process;
mod setting;
mod status;
pub mod store;
mod target;
pub mod text;
pub mod time;
pub mod trust;
mod units;
mod workload_profiles;
pub mod wpps;

pub use capabilities::{Capabilities, PowerRange, WorkloadProfileInfo};
pub use clock_mode::{ClockMode, ClockModes, PerformanceLevel};
pub use gpu_settings::GpuSettings;
pub use setting::{SettingKind, SettingValue};
pub use status::Status;
pub use target::Target;
pub use units::{BasisPoints, ClockRange, Megahertz, Millijoules, Milliwatts};
pub use workload_profiles::WorkloadProfileSet;
