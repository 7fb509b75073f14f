//! Applying the limit actions that were queued while this node did not answer, before any later one.

use std::time::Duration;

use gpupower_base::store::Store;
use gpupower_base::time::{get_current_time, get_uptime_ms};
use serde::{Deserialize, Serialize};

use super::action::LimitAction;
use super::error::LimitError;
use super::local::{perform_action, perform_actions};
use super::queue::{NodeComment, edit_node_comments};
use super::report::LimitReport;
use super::sequence::{ActionSequence, IssuedAction};
use crate::error::NodeError;
use crate::node::Node;
use crate::status::find_registered_slurm;
use crate::wake::is_agent_running;

/// Holds the time of the last check that succeeded.
const FILE_NAME: &str = "pending-check.json";
/// Holds the actions that were performed ahead of the queue, until a check succeeds.
const PERFORMED_FILE_NAME: &str = "performed-limits.json";
const LOCK_KEY: &str = "pending-limits";

/// Under Slurm's default `SlurmdTimeout`, so a node that was marked down has missed a check.
const CHECK_INTERVAL: Duration = Duration::from_secs(240);
/// The agent has normally checked by then, so that no prolog has to.
const MAX_CHECK_AGE: Duration = Duration::from_secs(270);

#[derive(Serialize, Deserialize)]
struct PendingCheck {
    boot_id: String,
    uptime_ms: u64,
}

#[derive(Default, Serialize, Deserialize)]
struct PerformedFile {
    actions: ActionSequence,
}

impl PerformedFile {
    fn load(store: &Store) -> Self {
        let file = store.load(PERFORMED_FILE_NAME);
        let file = file.inspect_err(|error| log::error!("{error}"));
        file.ok().flatten().unwrap_or_default()
    }
}

fn needs_check(node: &Node, max_age: Duration) -> bool {
    let is_recent = |check: PendingCheck| {
        let age = Duration::from_millis(get_uptime_ms().saturating_sub(check.uptime_ms));
        check.boot_id == node.store.boot_id && age < max_age
    };
    node.is_enforcing()
        && !node
            .store
            .load(FILE_NAME)
            .ok()
            .flatten()
            .is_some_and(is_recent)
}

pub(crate) fn is_pending_check_due(node: &Node) -> bool {
    needs_check(node, CHECK_INTERVAL)
}

/// For when the node may have been unreachable.
pub fn forget_pending_check(store: &Store) {
    store.remove(FILE_NAME);
}

/// For the prolog. It asks slurmctld only if the agent has not done so lately.
pub fn apply_pending_before_job(node: &Node) {
    if (needs_check(node, MAX_CHECK_AGE) || node.is_enforcing() && !is_agent_running(&node.store))
        && let Err(error) = apply_pending_limits(node)
    {
        log::error!("{error}");
    }
}

/// A limit that has ended meanwhile still ends the earlier one of its name.
fn replace_if_ended(IssuedAction { action, .. }: &IssuedAction) -> LimitAction {
    let now = get_current_time();
    match action {
        LimitAction::Set { request, .. }
            if request.end.is_some_and(|end| end.to_timestamp(now) <= now) =>
        {
            LimitAction::Clear {
                name: Some(request.name.clone()),
                skips_ramp: false,
                is_dry_run: false,
            }
        }
        _ => action.clone(),
    }
}

/// Performs the queued actions and then `action`, which orders them without comparing the hosts'
/// clocks. Unless `action` is read-only, `node` must be open for writing.
pub fn perform_limit_action(node: &Node, action: &LimitAction) -> Result<LimitReport, LimitError> {
    if action.is_read_only() {
        return perform_action(node, action);
    }
    let _lock = (node.store.lock(LOCK_KEY, node.get_lock_deadline())).map_err(NodeError::Io)?;
    let Err(cause) = drain_queue(node) else {
        return perform_action(node, action);
    };
    log::warn!(
        "limit {} goes ahead of the queue: {cause}",
        action.get_name()
    );
    let (mut file, issued) = (PerformedFile::load(&node.store), get_current_time());
    let mut report = perform_action(node, action)?;
    file.actions.add_action(action.clone(), issued);
    if let Err(error) = node.store.save_durably(PERFORMED_FILE_NAME, &file) {
        let warning = format!("an earlier queued action may override this one: {error}");
        report.warnings.push(warning);
    }
    Ok(report)
}

/// Performs the node's queued actions and removes them. After an error they stay queued.
pub fn apply_pending_limits(node: &Node) -> Result<(), LimitError> {
    let _lock = (node.store.lock(LOCK_KEY, node.get_lock_deadline())).map_err(NodeError::Io)?;
    drain_queue(node)
}

/// The caller holds the lock.
fn drain_queue(node: &Node) -> Result<(), LimitError> {
    forget_pending_check(&node.store);
    let check = PendingCheck {
        boot_id: node.store.boot_id.clone(),
        uptime_ms: get_uptime_ms(),
    };
    let slurm = node.prepare_slurm(&find_registered_slurm(&node.store));
    let name = node.find_name();
    let comments = (slurm.query_node_comments(&name)).map_err(LimitError::QueueUnavailable)?;
    let queued = NodeComment::parse(comments.get(&name).map_or("", String::as_str)).actions;
    if !queued.is_empty() {
        let performed = PerformedFile::load(&node.store).actions;
        let merged = queued.merge_performed(performed, get_current_time());
        perform_actions(node, &Vec::from_iter(merged.0.iter().map(replace_if_ended)))?;
        let remove_performed = |_: &str, comment: &mut NodeComment| {
            (comment.actions.0).retain(|action| !queued.0.contains(action));
        };
        edit_node_comments(&slurm, [name.as_str()], remove_performed)
            .map_err(LimitError::QueueUnavailable)?;
    }
    node.store.remove(PERFORMED_FILE_NAME);
    Ok(node.store.save(FILE_NAME, &check).map_err(NodeError::Io)?)
}
