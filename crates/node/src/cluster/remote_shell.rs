//! Running gpupower on many nodes through the site's remote shell.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use gpupower_base::parallel::run_parallel;
use gpupower_base::process::ChildProcess;
use serde::de::DeserializeOwned;

use super::channel::NodeResults;
use super::error::NodeFailure;

/// gpupower's exit statuses for a refusal and for wrong usage. ssh's own is 255.
const REFUSAL_EXIT_CODES: [i32; 2] = [1, 2];

pub(super) struct RemoteCommand<'a> {
    /// Split at spaces, then given a node's name and `command_line`.
    pub remote_shell: &'a str,
    pub command_line: String,
    pub timeout: Duration,
}

/// Login scripts may print before and after the reply.
fn find_reply<Reply: DeserializeOwned>(output: &str) -> Option<Reply> {
    output.match_indices('{').find_map(|(offset, _)| {
        let values = serde_json::Deserializer::from_str(&output[offset..]);
        values.into_iter().next()?.ok()
    })
}

impl RemoteCommand<'_> {
    fn run_on_node<Reply: DeserializeOwned>(&self, node: &str) -> Result<Reply, NodeFailure> {
        let mut words = self.remote_shell.split_whitespace();
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).args([node, &self.command_line]);
        let ((status, output), child) =
            ChildProcess::spawn(command.stdin(Stdio::null()), Some(self.timeout))
                .and_then(|mut child| Ok((child.wait()?, child)))
                .map_err(|error| NodeFailure::RemoteShell(error.to_string()))?;
        find_reply(&output).ok_or_else(|| match status.code() {
            Some(0) => NodeFailure::RemoteShell("it gave no answer from gpupower".to_owned()),
            Some(code) if REFUSAL_EXIT_CODES.contains(&code) => {
                NodeFailure::Rejected(child.failure(status).cause)
            }
            _ => NodeFailure::RemoteShell(child.failure(status).cause),
        })
    }

    pub fn run_on_nodes<Reply: DeserializeOwned + Send>(
        &self,
        nodes: &BTreeSet<String>,
        fanout: NonZeroUsize,
    ) -> NodeResults<Reply> {
        let queue = Mutex::new(nodes.iter());
        let run_worker = |_| {
            std::iter::from_fn(|| queue.lock().ok()?.next())
                .map(|node| (node.clone(), self.run_on_node(node)))
                .collect::<Vec<_>>()
        };
        let results = run_parallel(0..fanout.get().min(nodes.len()), run_worker);
        results.into_iter().flatten().collect()
    }
}
