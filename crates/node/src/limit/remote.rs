//! The same action on many nodes. One that does not answer gets it when it returns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpupower_base::time::get_current_time;
use gpupower_protocol::Service;
use jiff::Timestamp;
use serde::Serialize;

use super::action::LimitAction;
use super::queue::{NodeComment, edit_node_comments};
use super::report::LimitReport;
use crate::cluster::{ClusterError, NodeFailure, RemoteOptions, query_nodes};

/// For slurmctld, which Slurm's commands otherwise retry for long.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(10);
/// For telling the nodes that something is queued. Most of them are down.
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(1);

/// The field names are the JSON keys.
#[derive(Serialize)]
pub struct NodeReply {
    pub node: String,
    pub confirmed: bool,
    /// The node has answered that it does not accept the action.
    pub refused: bool,
    /// Actions wait in slurmctld until the node applies them.
    pub queued: bool,
    /// Why the node has not confirmed.
    pub error: Option<String>,
    pub answer: Option<LimitReport>,
    /// The result at the node's BMC, where the command fell back to it.
    pub out_of_band: Option<String>,
}

impl NodeReply {
    fn new((node, result): (String, Result<LimitReport, NodeFailure>)) -> Self {
        let error = match &result {
            Ok(report) => (!report.confirmed).then(|| report.failures.join("; ")),
            Err(failure) => Some(failure.to_string()),
        };
        Self {
            node,
            confirmed: error.is_none(),
            refused: matches!(result, Err(NodeFailure::Rejected(_))),
            queued: false,
            error,
            answer: result.ok(),
            out_of_band: None,
        }
    }

    fn is_silent(&self) -> bool {
        self.answer.is_none() && !self.refused
    }
}

/// Two names that lead to one host would hide a node that was not reached.
fn reject_duplicate_hosts(replies: &mut [NodeReply]) {
    let get_uuid = |reply: &NodeReply| reply.answer.as_ref()?.gpus.first()?.uuid.clone();
    let mut reply_counts = BTreeMap::<String, usize>::new();
    for uuid in replies.iter().filter_map(get_uuid) {
        *reply_counts.entry(uuid).or_default() += 1;
    }
    for reply in replies {
        if get_uuid(reply).is_some_and(|uuid| reply_counts[&uuid] > 1)
            && let Some(report) = reply.answer.take_if(|report| report.node != reply.node)
        {
            reply.error = Some(format!("the answer came from {}", report.node));
            reply.confirmed = false;
        }
    }
}

/// Queues `action` for the silent nodes, and removes what it overrides from the others' queues.
fn update_queues(
    options: &RemoteOptions,
    action: &LimitAction,
    issued: Timestamp,
    replies: &mut [NodeReply],
) {
    let list_nodes = |is_selected: fn(&NodeReply) -> bool| -> BTreeSet<String> {
        let selected = replies.iter().filter(|reply| is_selected(reply));
        selected.map(|reply| reply.node.clone()).collect()
    };
    let silent = list_nodes(NodeReply::is_silent);
    let answered = list_nodes(|reply| reply.answer.is_some());
    // A value that every answering node refuses is invalid, and must not replace a queued one.
    let is_mistake = answered.is_empty() && silent.len() < replies.len();
    if is_mistake || action.is_read_only() && silent.is_empty() {
        return;
    }
    let edit = |node: &str, comment: &mut NodeComment| match action.is_read_only() {
        true => {}
        false if silent.contains(node) => comment.actions.add_action(action.clone(), issued),
        false => comment.actions.remove_superseded(action, issued),
    };
    let slurm = options.slurm.with_timeout(CONTROLLER_TIMEOUT);
    let result = edit_node_comments(&slurm, silent.union(&answered).map(String::as_str), edit);
    for reply in replies {
        match (&result, reply.is_silent()) {
            (Ok(comments), _) => {
                let comment = comments.get(&reply.node);
                reply.queued = comment.is_some_and(|comment| !comment.actions.is_empty());
            }
            (Err(cause), true) if !action.is_read_only() => {
                let error = reply.error.get_or_insert_default();
                *error += &format!("; it is not queued either: {cause}");
            }
            // A node that has answered orders its queue before the action by itself.
            (Err(_), _) => {}
        }
    }
}

/// The replies, sorted by node.
pub fn run_on_nodes(
    options: &RemoteOptions,
    nodes: &BTreeSet<String>,
    action: &LimitAction,
) -> Result<Vec<NodeReply>, ClusterError> {
    let issued = get_current_time();
    let results = query_nodes(options, nodes, action)?;
    let mut replies: Vec<_> = results.into_iter().map(NodeReply::new).collect();
    reject_duplicate_hosts(&mut replies);
    update_queues(options, action, issued, &mut replies);
    // A node that has returned since the request may have checked its queue too early.
    let queued = replies.iter().filter(|reply| reply.queued);
    let requests: Vec<_> = queued.map(|reply| (reply.node.clone(), ())).collect();
    if !action.is_read_only()
        && !requests.is_empty()
        && let Some(channel) = options.open_channel()
    {
        let _ = channel.exchange::<()>(Service::PendingLimits, requests, NOTIFY_TIMEOUT);
    }
    Ok(replies)
}
