//! The online controller behind `max_slowdown`: a state machine with no I/O and no clock.
//!
//! Time is divided into windows of [`WINDOW_SECONDS`], numbered from the Unix epoch. At the end of
//! each, the caller passes one GPU's [`Sample`] to its [`Controller`] and applies the [`Setting`]
//! that it returns. docs/auto.md explains the method.
#![forbid(unsafe_code)]

mod account;
mod allocation;
mod controller;
mod estimate;
mod filter;
mod model;
mod sample;
mod schedule;
mod search;
mod setting;
mod summary;

pub use account::{Account, JobParameters};
pub use controller::{Controller, ControllerState, SETTING_EXPIRY_WINDOWS};
pub use sample::{Activity, PARTLY_IDLE_BELOW, Sample};
pub use schedule::{SETTLE_SECONDS, WINDOW_SECONDS};
pub use setting::{Setting, SettingRange};
pub use summary::{GpuResult, Interval, SignalQuality, TuningSummary};
