//! Why one node has not answered, and why no node could be asked.

use std::io;
use std::net::SocketAddr;

use gpupower_base::process::CommandError;
use gpupower_base::text::quote_text;
use gpupower_slurm::reply_port::ReplyPortError;

/// Except after `NoAgent` and `Rejected`, the node may have served the request or may still do so.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NodeFailure {
    #[error("slurmd answers, but gpupower's agent is not running; run gpupower check there")]
    NoAgent,
    #[error("slurmd does not answer: {0}")]
    Unreachable(String),
    #[error("slurmd took the request, but no reply reached {0} in time")]
    NoReply(SocketAddr),
    #[error("the request cannot be sent: {0}")]
    NotSent(String),
    /// With the remote shell's error.
    #[error("{0}")]
    RemoteShell(String),
    #[error("its reply is not valid, and may be from another release: {0}")]
    InvalidReply(String),
    /// With the node's error.
    #[error("{0}")]
    Rejected(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ClusterError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Slurm(#[from] CommandError),
    #[error(transparent)]
    ReplyPort(#[from] ReplyPortError),
    #[error(transparent)]
    Quote(#[from] shlex::QuoteError),
    #[error("--via names no command")]
    NoRemoteShell,
    #[error("--nodes names no node")]
    NoNodes,
    #[error("{} is not a node", quote_text(.0))]
    InvalidNode(String),
    #[error("partition {} does not exist or has no node with GPUs", quote_text(.0))]
    EmptyPartition(String),
}
