//! Why a budget is refused, or cannot be coordinated.

use std::io;
use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_base::process::CommandError;
use gpupower_base::text::format_count;

use crate::cluster::ClusterError;

#[derive(Debug, thiserror::Error)]
pub enum BudgetError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Slurm(#[from] CommandError),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error("no budget is set on this host; name its nodes with --partition")]
    NoPartition,
    #[error(
        "this host has a budget for partition {0}, and a host coordinates one budget; \
         include {0} in --partition, or run gpupower budget clear first"
    )]
    OtherPartition(String),
    #[error(
        "a budget of {total} is impossible: the minimum limits of the {} add up to {minimum}",
        format_count(.gpu_count, "GPU")
    )]
    BelowMinimum {
        total: Milliwatts,
        minimum: Milliwatts,
        gpu_count: u64,
    },
    #[error("no GPU can be read; {node}: {cause}")]
    NoGpuAnswers { node: String, cause: String },
    #[error("a budget needs mode = \"enforce\", which is not the mode on {0}")]
    NotEnforcing(String),
    #[error(
        "{coordinator} coordinates a budget on {nodes}; run the command there, or add --take-over \
         if that host is gone"
    )]
    OtherCoordinator { coordinator: String, nodes: String },
    #[error(
        "the change is stored, but the coordinator has not applied it within {0:?}; see syslog"
    )]
    CoordinatorTimeout(Duration),
}
