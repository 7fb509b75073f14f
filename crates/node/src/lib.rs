//! Everything that runs on a GPU node: the job lifecycle, recovery, site limits, status, the
//! self-test and the agent.
#![forbid(unsafe_code)]

pub mod agent;
mod bmc_limit;
pub mod budget;
pub mod cluster;
mod error;
mod gpus;
pub mod inventory;
mod job;
mod job_store;
pub mod lifecycle;
pub mod limit;
pub mod live;
mod logging;
mod node;
pub mod recovery;
pub mod relay;
pub mod restore;
pub mod self_test;
pub mod site;
pub mod status;
mod systemd;
pub mod tuning;
pub mod wake;

pub use error::{GpuError, NodeError};
pub use gpus::LockedGpu;
pub use job::{GpuEnd, Job, JobGpu, OpenStep};
pub use job_store::JobFile;
pub use logging::log_to_syslog;
pub use node::Node;
pub use systemd::try_start_unit;
