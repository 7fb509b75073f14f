//! The messages that a publisher receives, and its sockets.

use std::path::{Path, PathBuf};

use gpupower_base::store::RUN_DIR;
use serde::{Deserialize, Serialize};

use crate::record::NodeRecord;
use crate::spool::{RunIdentity, SpoolEntry};

/// slurmd replaces it with its node name in a socket's path.
pub(super) const NODE_PLACEHOLDER: &str = "%n";
pub(super) const CONTROL_EXTENSION: &str = "sock";

/// A spool entry as it travels between nodes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    /// The entry's name in its own node's spool.
    pub name: String,
    pub run: RunIdentity,
    pub record: NodeRecord,
}

/// A node name, and the name of an entry in that node's spool.
pub(super) type EntryId = (String, String);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PeerMessage {
    /// To a collector: records of one job ID. An empty list only tests reachability.
    Submit {
        sender: String,
        node_list: String,
        submissions: Vec<Submission>,
    },
    /// From a collector: the total includes these entries.
    Acknowledge { job: u32, entries: Vec<EntryId> },
    /// From a collector that has written a partial total.
    Resend { job: u32 },
    /// From this node: the spool has a new entry.
    Wake,
    /// From this node: retry everything without waiting for its backoff.
    Flush,
    /// From this node: a requeue is about to make the run's row unaddressable.
    Expedite { job: u32 },
    /// From this node: an entry that the spool could not store.
    Unspooled(Box<SpoolEntry>),
}

impl Submission {
    pub(super) fn get_id(&self) -> EntryId {
        (self.record.node.clone(), self.name.clone())
    }
}

impl PeerMessage {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a message is plain data")
    }

    pub fn decode(payload: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(payload)
    }
}

pub(super) fn get_socket_directory() -> PathBuf {
    Path::new(RUN_DIR).join("publish")
}

/// Open while the publisher runs.
pub(super) fn get_control_socket(node: &str) -> PathBuf {
    get_socket_directory().join(format!("{node}.{CONTROL_EXTENSION}"))
}

/// Open while the publisher can act as a collector, which it cannot without slurmdbd.
pub fn get_collector_socket(node: &str) -> PathBuf {
    get_socket_directory().join(format!("{node}.collector"))
}
