//! Runs the budget's coordinator against simulated nodes in virtual time.

pub mod faults;
pub mod node;
pub mod policy;
pub mod scale;
pub mod week;
pub mod workload;
