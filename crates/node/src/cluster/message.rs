//! What the channel carries, as JSON.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use gpupower_base::store::RUN_DIR;
use gpupower_protocol::Service;
use serde::{Deserialize, Serialize};

/// A random value for one request to one node. It proves which node a reply is from.
pub(super) type Token = [u8; 16];

/// Delivered by slurmd, which authenticates the sender.
#[derive(Serialize, Deserialize)]
pub(super) struct RequestMessage {
    pub service: Service,
    pub body: String,
    pub reply_address: SocketAddr,
    pub token: Token,
    /// After this time the caller has closed its port.
    pub timeout: Duration,
}

#[derive(Serialize, Deserialize)]
pub(super) struct ReplyMessage {
    pub token: Token,
    /// The service's reply, or its error message.
    pub result: Result<String, String>,
}

/// Only root can enter its directory, and slurmd connects as the sending user.
pub(super) fn get_admin_socket(node: &str) -> PathBuf {
    PathBuf::from(RUN_DIR).join(format!("admin/{node}.sock"))
}
