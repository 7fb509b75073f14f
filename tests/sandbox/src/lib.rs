//! A temporary Slurm cluster per test: real munge, MariaDB, slurmdbd, slurmctld and slurmd on
//! simulated GPUs, inside namespaces that isolate it from the host.
//!
//! `GPUPOWER_SUITE` selects the Debian release and with it Slurm's. The product is taken from
//! `<target>/stage/SUITE` or `GPUPOWER_STAGE`, the simulator from `<target>/stage/sim`.
//! Like assertions, the methods here panic on failure.

mod cluster;
mod config;
mod daemon;
mod enter;
mod jobs;
mod logs;
mod node;
mod shell;
mod spec;

pub use amd_sim;
pub use cluster::Cluster;
pub use daemon::Daemon;
pub use enter::{get_suite, run_in_sandbox, run_main_in_sandbox};
pub use jobs::{Record, parse_record};
pub use nvml_sim::{self, NodeSpec, Sim};
pub use shell::{Output, Shell, wait_for, wait_until};
pub use spec::{ClusterSpec, PLUGIN, Plugin, write_file};
