//! Reads job records back from slurmdbd: one job in detail, or the sums of a period.
//!
//! Every query runs sacct or sacctmgr as the calling user, so it shows no job that they would hide.
#![forbid(unsafe_code)]

pub mod job;
mod rates;
pub mod report;
mod row;
mod run;
mod savings;
mod site;
mod transaction_log;

pub use rates::{Charge, Rate, RateSchedule, to_kwh};
pub use row::{InvalidRows, JobRow};
pub use run::{PowerSample, Run};
pub use savings::Savings;
pub use site::Site;
