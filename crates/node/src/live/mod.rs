//! Reading and changing a running job, through the agent on each of its nodes.

mod client;
mod measure;
mod message;
mod server;
mod update;

pub use client::{LiveError, NODE_USAGE_COMMAND, query_job_usage, query_local_usage};
pub use measure::serve_measurements;
pub use message::NodeUsage;
pub(crate) use server::start_job_server;
pub use update::{
    RunningJob, UpdateReport, find_running_job, is_job_owner_or_operator, update_job,
};
