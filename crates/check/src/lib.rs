//! The checks behind `gpupower check`. They change nothing and need no privilege.
#![forbid(unsafe_code)]

mod accounting;
mod admission;
mod amd;
mod files;
mod finding;
mod gpus;
mod mapping;
mod names;
mod node;
mod node_energy;
mod plugin;
mod request;
mod rules;
mod run;
mod slurm_conf;

pub use files::check_files;
pub use finding::{Finding, Findings, Level};
pub use gpus::read_local_boards;
pub use mapping::GpuMapping;
pub use request::{CheckReport, CheckRequest};
pub use run::{check_nodes, run_checks};
