//! What users' commands send to the agent, and where.

use std::path::PathBuf;

use gpupower_accounting::NodeRecord;
use gpupower_base::Milliwatts;
use gpupower_base::store::RUN_DIR;
use serde::{Deserialize, Serialize};

/// Far above the longest request, whose option has 256 bytes.
pub(super) const MAX_REQUEST_BYTES: u64 = 4096;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum JobRequest {
    /// Answered on the same connection, with a `Result<NodeUsage, String>`.
    Measure { job: u32 },
    /// Arrives through slurmd, which carries no reply; see `get_receipt_socket`.
    Update {
        job: u32,
        option: String,
        token: u64,
    },
}

/// A running job's usage on one node.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeUsage {
    /// As it would be if the job ended now.
    pub record: NodeRecord,
    /// What the job's GPUs draw now.
    pub power: Option<Milliwatts>,
}

pub(super) fn get_socket_directory() -> PathBuf {
    PathBuf::from(RUN_DIR).join("jobs")
}

/// Any user may connect. The agent learns the user's ID from the kernel.
pub(super) fn get_request_socket(node: &str) -> PathBuf {
    get_socket_directory().join(format!("{node}.sock"))
}

/// The agent listens here for a while once an update has succeeded or failed on its node. Whether
/// slurmd can deliver a message to the socket is the one bit that returns to the sender.
pub(super) fn get_receipt_socket(node: &str, token: u64, has_succeeded: bool) -> PathBuf {
    get_socket_directory().join(format!(
        "{node}.{token:x}.{}",
        if has_succeeded { "ok" } else { "failed" }
    ))
}
