//! A node's energy beyond its GPU boards, from the kernel's sysfs files. It only reads.
//!
//! Every function takes the sysfs root and the time from its caller, so tests use neither the
//! host's sensors nor its clock.
#![forbid(unsafe_code)]

mod cray;
mod meter;
mod power;
mod rapl;
mod sysfs;

pub use meter::{MeterReading, NodeMeter};
