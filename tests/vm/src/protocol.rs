//! The messages between the host and `vm-guest`: one JSON value per line on a virtio serial port.

use serde::{Deserialize, Serialize};

/// The ID of the message that `vm-guest` sends unasked once it has started.
pub const READY_ID: u64 = 0;

/// A response has the `id` of its request.
#[derive(Serialize, Deserialize)]
pub struct Message<Body> {
    pub id: u64,
    pub body: Body,
}

/// Only `Run` starts a process, which is slow under emulation, so polls prefer the others.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// The response is a [`CommandResult`].
    Run { user: String, line: String },
    /// The response is an `Option<String>`.
    ReadFile { path: String },
    /// Creates parent directories too. The response is `()`.
    WriteFile { path: String, text: String },
    /// The response is a `Vec<nvml_sim::Gpu>`.
    ReadGpus,
    /// The response is a `Vec<nvml_sim::Write>`: the setter calls since the last such request.
    TakeGpuWrites,
}

#[derive(Serialize, Deserialize)]
pub struct CommandResult {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}
