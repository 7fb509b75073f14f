//! When the agent runs which repair.

use std::time::{Duration, Instant};

use gpupower_base::time::get_current_time;
use gpupower_control::JournalEntry;
use gpupower_profiles::Power;
use gpupower_protocol::{Hook, RepairScope, Request};
use gpupower_slurm::{NodeNameError, find_node_name};
use jiff::Timestamp;

use crate::node::Node;
use crate::recovery::may_have_stale_state;
use crate::site::Site;
use crate::status::{find_registered_slurm, is_plugin_loaded};
use crate::wake::WakeReason;

/// Drift and stale jobs are repaired within a minute.
const FULL_REPAIR_INTERVAL: Duration = Duration::from_secs(40);

/// How soon a window, a changed configuration or a new executable is noticed.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// By then a site prolog has usually run, and the job's load has begun.
const JOB_START_DELAY: Duration = Duration::from_secs(2);

/// For a change that was due and that a repair did not complete.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);

/// A repair gives each call its own timeout, so it may take several deadlines.
const REPAIR_DEADLINE_COUNT: u32 = 4;

pub(super) struct Scheduler {
    next_full_repair: Instant,
    next_start_check: Option<Instant>,
    window_limits: Vec<Power>,
    /// The start times of the scheduled limits that have begun.
    past_starts: Vec<Timestamp>,
    /// The due change that was last attempted, and when to attempt it again.
    retry: Option<(Timestamp, Instant)>,
    was_plugin_missing: bool,
}

fn run_repair(node: &Node, scope: RepairScope) {
    let timeout = Hook::get_timeout(&node.config) * REPAIR_DEADLINE_COUNT;
    if let Err(error) = Hook::run_command(
        &mut node.hook.build_request_command(&Request::Repair(scope)),
        timeout,
    ) {
        log::error!("{error}");
    }
}

/// A login or head host can have an agent and the same windows, but no GPU to limit.
fn is_compute_node(node: &Node) -> bool {
    let name = find_node_name(&find_registered_slurm(&node.store));
    !matches!(name, Err(NodeNameError::NotANode { .. }))
}

fn find_next_change(node: &Node) -> Option<Timestamp> {
    JournalEntry::load_all(&node.store)
        .iter()
        .filter_map(|entry| entry.next_change)
        .min()
}

impl Scheduler {
    pub fn new() -> Self {
        Self {
            next_full_repair: Instant::now(),
            next_start_check: None,
            window_limits: Vec::new(),
            past_starts: Vec::new(),
            retry: None,
            was_plugin_missing: false,
        }
    }

    /// Runs the repairs that are due, and returns the time until the next may be.
    pub fn run_due_work(&mut self, node: &Node, reasons: &[WakeReason]) -> Duration {
        let (site, now) = (Site::load(&node.config, &node.store), Instant::now());
        let window_limits = site.list_window_limits(site.now);
        let starts = site.limits.iter().filter_map(|limit| limit.start);
        let (past_starts, future_starts): (Vec<_>, Vec<_>) =
            starts.partition(|&start| start <= site.now);
        let has_limit_begun = (past_starts.iter()).any(|start| !self.past_starts.contains(start));
        self.past_starts = past_starts;
        let next_start = future_starts.into_iter().min();
        if now >= self.next_full_repair
            || has_limit_begun
            || window_limits != self.window_limits
            || reasons.contains(&WakeReason::RepairNeeded)
        {
            (self.next_full_repair, self.window_limits) =
                (now + FULL_REPAIR_INTERVAL, window_limits);
            // An idle node costs no child process.
            let has_state =
                !node.list_job_ids().is_empty() || !node.store.list(&node.store.boot_id).is_empty();
            if has_state || !site.limits.is_empty() || site.is_limiting() && is_compute_node(node) {
                run_repair(node, RepairScope::Everything);
            }
            self.report_missing_plugin(node);
        } else if reasons.contains(&WakeReason::JobStarted) && may_have_stale_state(node) {
            run_repair(node, RepairScope::Stale);
        }
        if reasons.contains(&WakeReason::JobStarted) {
            self.next_start_check.get_or_insert(now + JOB_START_DELAY);
        }
        if self.next_start_check.take_if(|time| *time <= now).is_some()
            && !node.store.list(&node.store.boot_id).is_empty()
        {
            run_repair(node, RepairScope::Started);
        }
        let deadlines = [
            Some(self.next_full_repair),
            self.next_start_check,
            next_start.map(|start| now + start.duration_since(site.now).unsigned_abs()),
            self.apply_due_changes(node),
        ];
        deadlines
            .into_iter()
            .flatten()
            .map(|time| time.saturating_duration_since(Instant::now()))
            .fold(POLL_INTERVAL, Duration::min)
    }

    /// Ends limits, ramps and tuning overrides on time. Returns when to call this again.
    fn apply_due_changes(&mut self, node: &Node) -> Option<Instant> {
        let change = find_next_change(node)?;
        if let Ok(remaining) = Duration::try_from(change.duration_since(get_current_time()))
            && !remaining.is_zero()
        {
            return Some(Instant::now() + remaining);
        }
        match self.retry {
            Some((attempted, retry_time)) if attempted == change && Instant::now() < retry_time => {
                // One GPU that keeps failing must not delay the others' changes.
                let others = JournalEntry::load_all(&node.store)
                    .into_iter()
                    .filter_map(|entry| entry.next_change);
                let next = others.filter(|&time| time > get_current_time()).min();
                let next = next.map(|time| {
                    Instant::now() + time.duration_since(get_current_time()).unsigned_abs()
                });
                let retry_time = next.map_or(retry_time, |next| next.min(retry_time));
                self.retry = Some((attempted, retry_time));
                Some(retry_time)
            }
            _ => {
                run_repair(node, RepairScope::Due);
                self.retry = Some((change, Instant::now() + RETRY_INTERVAL));
                Some(Instant::now())
            }
        }
    }

    fn report_missing_plugin(&mut self, node: &Node) {
        let is_missing = is_plugin_loaded(&node.store) == Some(false);
        if is_missing && !self.was_plugin_missing {
            log::error!(
                "slurmd is running without the gpupower plugin, so jobs get no profile and no record; run gpupower check"
            );
        }
        self.was_plugin_missing = is_missing;
    }
}
