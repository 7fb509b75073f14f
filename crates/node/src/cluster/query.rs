//! One command on many nodes, by whichever route reaches each.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::time::Duration;

use gpupower_protocol::{Hook, Service};
use gpupower_slurm::Slurm;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{Channel, NodeResults};
use super::error::{ClusterError, NodeFailure};
use super::remote_shell::RemoteCommand;

const DEFAULT_REMOTE_SHELL: &str = "ssh -o BatchMode=yes";
/// A node that slurmd did not reach is probably down.
const FALLBACK_REMOTE_SHELL: &str = "ssh -o BatchMode=yes -o ConnectTimeout=5";

/// A request that a node serves both as a `Service` and as a command with `--format json`.
pub trait NodeQuery: Serialize {
    type Reply: DeserializeOwned + Send;
    const SERVICE: Service;

    /// The arguments of `gpupower` that make the same request.
    fn to_arguments(&self) -> Vec<String>;
}

pub struct RemoteOptions {
    pub slurm: Slurm,
    pub hook: Hook,
    /// Split at spaces, then given a node's name and one command line.
    pub remote_shell: Option<String>,
    /// A command line that starts gpupower on a node. The default is this program's path.
    pub remote_program: Option<String>,
    /// How many remote shells run at once.
    pub fanout: NonZeroUsize,
    pub timeout: Duration,
}

impl RemoteOptions {
    /// `None` for a user other than root, and where an option asks for a remote shell.
    pub fn open_channel(&self) -> Option<Channel> {
        let uses_shell = self.remote_shell.is_some() || self.remote_program.is_some();
        (!uses_shell && nix::unistd::geteuid().is_root())
            .then(|| Channel::new(&self.slurm, &self.hook.program))
    }

    fn build_command_line(&self, query: &impl NodeQuery) -> Result<String, ClusterError> {
        let mut arguments = Vec::new();
        if self.remote_program.is_none() {
            arguments.push(std::env::current_exe()?.display().to_string());
        }
        if let Some(path) = &self.hook.config.0 {
            arguments.push(format!("--config={}", std::path::absolute(path)?.display()));
        }
        arguments.push("--format=json".to_owned());
        arguments.extend(query.to_arguments());
        let quoted = shlex::try_join(arguments.iter().map(String::as_str))?;
        Ok(match &self.remote_program {
            Some(program) => format!("{program} {quoted}"),
            None => quoted,
        })
    }
}

/// A result for each of `nodes`. Root's request goes through Slurm, and then through ssh to the
/// nodes that have not replied, so a node may get it twice.
pub fn query_nodes<Query: NodeQuery>(
    options: &RemoteOptions,
    nodes: &BTreeSet<String>,
    query: &Query,
) -> Result<NodeResults<Query::Reply>, ClusterError> {
    let remote_shell = options.remote_shell.as_deref();
    if remote_shell.is_some_and(|shell| shell.trim().is_empty()) {
        return Err(ClusterError::NoRemoteShell);
    }
    if nodes.is_empty() {
        return Err(ClusterError::NoNodes);
    }
    // The remote shell would parse such a name as an option.
    if let Some(name) = nodes.iter().find(|name| name.starts_with('-')) {
        return Err(ClusterError::InvalidNode(name.clone()));
    }
    let mut command = RemoteCommand {
        remote_shell: remote_shell.unwrap_or(DEFAULT_REMOTE_SHELL),
        command_line: options.build_command_line(query)?,
        timeout: options.timeout,
    };
    let Some(channel) = options.open_channel() else {
        return Ok(command.run_on_nodes(nodes, options.fanout));
    };
    let requests = nodes.iter().map(|node| (node.clone(), query));
    let mut results =
        (channel.exchange(Query::SERVICE, requests, options.timeout)).unwrap_or_else(|error| {
            let failure = NodeFailure::NotSent(error.to_string());
            let fail_node = |node: &String| (node.clone(), Err(failure.clone()));
            nodes.iter().map(fail_node).collect()
        });
    let has_replied =
        |result: &Result<_, _>| matches!(result, Ok(_) | Err(NodeFailure::Rejected(_)));
    let silent_nodes = nodes.iter().filter(|node| !has_replied(&results[*node]));
    command.remote_shell = FALLBACK_REMOTE_SHELL;
    let retried = command.run_on_nodes(&silent_nodes.cloned().collect(), options.fanout);
    results.extend(
        retried
            .into_iter()
            .filter(|(_, result)| has_replied(result)),
    );
    Ok(results)
}
