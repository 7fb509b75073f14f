//! What gpupower knows of Slurm: its configuration, a job's environment and its commands.
//!
//! Slurm's commands run as children. libslurm changes with every release and its errors are fatal.

pub mod associations;
mod commands;
mod comment_field;
pub mod conf;
mod controller;
pub mod forward;
pub mod gres;
pub mod hostlist;
mod job_env;
mod licenses;
mod node_comment;
mod node_conf;
mod node_listing;
mod node_name;
pub mod reply_port;
mod sacct;
mod sacctmgr;
pub mod streaming;
pub mod transport;

pub use commands::{Release, Slurm};
pub use comment_field::CommentField;
pub use controller::GpuAllocation;
pub use job_env::{JobEnv, MissingJobId, get_current_user, in_group, parse_gpu_ids};
pub use licenses::{JobLicenses, count_licenses};
pub use node_conf::NodeConf;
pub use node_listing::{GpuNode, query_gpu_nodes, query_node_names};
pub use node_name::{NodeNameError, find_node_name, node_name};
pub use sacct::{Row, Run, parse_tres_count, split_runs};
pub use sacctmgr::{
    FieldWrite, JobEdit, MAX_CLOCK_SKEW_SECONDS, is_storable_text, parse_transaction_info,
};
