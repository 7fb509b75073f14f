//! Tests of what the sandbox lacks: systemd, cgroups, job namespaces and a reboot. They run on the
//! host and drive one emulated node, which has simulated GPUs and no network interface.
//!
//! Like assertions, the methods here panic on failure.

mod machine;
mod node;
pub mod protocol;
pub mod scenarios;

pub use machine::{Machine, MachineSpec};
pub use node::Node;
