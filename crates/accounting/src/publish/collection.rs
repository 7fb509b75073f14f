//! The records that a node holds for one job, and whether that node may write their total.
//!
//! The timeouts keep two nodes from writing at once. All are durations on one node's monotonic
//! clock; docs/accounting.md has the argument.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::time::{Duration, Instant};

use gpupower_slurm::{FieldWrite, hostlist};

use super::backoff::Backoff;
use super::message::{EntryId, Submission};
use crate::spool::SavedComment;

/// A partial total is written once no record has arrived for this long.
const MISSING_NODE_TIMEOUT: Duration = Duration::from_secs(5);
/// It replaces the other waits while a requeue is imminent.
const EXPEDITED_TIMEOUT: Duration = Duration::from_secs(1);
/// A node that has just sent its record does not write for this long...
const HANDOVER_HOLD: Duration = Duration::from_secs(8);
/// ...and its collector relies on that for this long.
const HANDOVER_LEASE: Duration = Duration::from_secs(6);
/// A node must have been reachable for this long before it writes...
const REACHABLE_GRACE: Duration = Duration::from_secs(5);
/// ...and must start the write this soon after it has found every earlier node unreachable.
const CONFIRMATION_LEASE: Duration = Duration::from_secs(4);
/// After this long without a test, a node is no longer known to be reachable.
const CANDIDACY_TIMEOUT: Duration = Duration::from_secs(30);
/// The records of a small job usually arrive within this time, so its first node needs no test.
const FIRST_NODE_DELAY: Duration = Duration::from_millis(500);
/// Arrivals are evaluated together, at this interval.
const ARRIVAL_DELAY: Duration = Duration::from_millis(50);
/// The longest wait for the controller's remaining updates to a row.
pub(super) const BACKLOG_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(200);
const FIRST_RESEND_DELAY: Duration = Duration::from_secs(5);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(300);
/// Another node resends its record more often than this, for as long as it has it.
const FOREIGN_RECORD_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// This node.
    Local,
    /// The record's own node.
    Direct,
    /// Another node, which had been its collector.
    Relayed,
}

pub(super) struct PendingRecord {
    pub submission: Submission,
    pub origin: Origin,
    received_at: Instant,
    /// Runs that already have a different record of this node.
    pub excluded_runs: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Candidacy {
    reachable_since: Instant,
    tested_at: Instant,
    /// Whether the test at `tested_at` covered every earlier node, with Slurm's full timeout.
    is_confirmed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    WaitUntil(Instant),
    /// Offer the records to each earlier node in turn; if none accepts, test this node's socket.
    Route,
    /// Offer them to all earlier nodes with Slurm's full timeout, and test this node's socket.
    Confirm,
    /// The write must start before `deadline`.
    Write {
        deadline: Option<Instant>,
        may_be_partial: bool,
    },
}

/// The result of [`Action::Route`] or [`Action::Confirm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum RoutingOutcome {
    HandedOver,
    /// No earlier node is reachable, and this node is.
    Elected {
        is_confirmed: bool,
    },
    Failed,
}

/// What the queries to slurmdbd have shown so far.
#[derive(Debug, Default)]
pub(super) struct WriteProgress {
    /// The first query since the last outage or arrival.
    pub first_query_at: Option<Instant>,
    /// The database has been behind the controller.
    pub has_seen_lag: bool,
    /// The transaction log may have nodes that the row lacks.
    pub needs_log: bool,
    pub cached_log: Option<CachedLog>,
    pub is_job_running: bool,
    /// Passes whose queries have outlasted the permission to write.
    pub missed_deadline_count: u32,
}

#[derive(Debug)]
pub(super) struct CachedLog {
    pub run_index: u64,
    pub writes: Vec<FieldWrite>,
    pub read_at: Instant,
}

pub(super) struct Collection {
    pub job: u32,
    /// `None` until it has been read from the run's row.
    pub node_list: Option<String>,
    /// The nodes that precede this node in `node_list`.
    pub earlier_nodes: Vec<String>,
    node_count: usize,
    pub records: BTreeMap<EntryId, PendingRecord>,
    pub saved_comment: Option<SavedComment>,
    pub progress: WriteProgress,
    pub due_at: Instant,
    pub is_routing: bool,
    pub is_expedited: bool,
    /// The records of all nodes are here, but they belong to different runs.
    pub has_mixed_runs: bool,
    candidacy: Option<Candidacy>,
    created_at: Instant,
    last_arrival_at: Instant,
    handed_over_at: Option<Instant>,
    backoff: Backoff,
}

impl Collection {
    pub fn new(job: u32, node_list: Option<String>, local_node: &str, now: Instant) -> Self {
        let nodes = hostlist::expand(node_list.as_deref().unwrap_or_default()).unwrap_or_default();
        Self {
            job,
            node_list,
            node_count: nodes.len(),
            earlier_nodes: nodes
                .into_iter()
                .take_while(|node| node != local_node)
                .collect(),
            records: BTreeMap::new(),
            saved_comment: None,
            progress: WriteProgress::default(),
            due_at: now + ARRIVAL_DELAY,
            is_routing: false,
            is_expedited: false,
            has_mixed_runs: false,
            candidacy: None,
            created_at: now,
            last_arrival_at: now,
            handed_over_at: None,
            backoff: Backoff::default(),
        }
    }

    pub fn add_record(&mut self, submission: Submission, origin: Origin, now: Instant) {
        match self.records.entry(submission.get_id()) {
            Entry::Occupied(known) if known.get().origin == Origin::Local => {}
            Entry::Occupied(mut known) => {
                (known.get_mut().origin, known.get_mut().received_at) = (origin, now);
            }
            Entry::Vacant(vacant) => {
                vacant.insert(PendingRecord {
                    submission,
                    origin,
                    received_at: now,
                    excluded_runs: Vec::new(),
                });
                (self.last_arrival_at, self.has_mixed_runs) = (now, false);
                self.progress.first_query_at = None;
                self.backoff = Backoff::default();
                self.due_at = self.due_at.min(now + ARRIVAL_DELAY);
            }
        }
    }

    /// Whether slurmdbd has answered queries about these records for `timeout`.
    pub fn has_waited(&self, timeout: Duration) -> bool {
        let first_query_at = self.progress.first_query_at;
        first_query_at.is_some_and(|time| time.elapsed() >= timeout)
    }

    /// Whether nothing can be written while the controller has a backlog, so that no query is needed.
    pub fn must_wait_for_backlog(&self) -> bool {
        self.progress.has_seen_lag
            && self.progress.first_query_at.is_some()
            && !self.has_waited(BACKLOG_TIMEOUT)
            && self.saved_comment.is_none()
    }

    pub fn remove_expired_records(&mut self, now: Instant) {
        // A node that a shrink has removed may be powered down before the job ends.
        if self.progress.is_job_running {
            return;
        }
        self.records.retain(|_, record| {
            record.origin == Origin::Local || now < record.received_at + FOREIGN_RECORD_TIMEOUT
        });
    }

    /// Whether its next step is a message to another node, which does not need slurmdbd.
    pub fn is_sender(&self) -> bool {
        self.node_count > 1 && !self.earlier_nodes.is_empty() && self.candidacy.is_none()
    }

    /// The end of the time in which no other node can write, because each has sent its record here.
    fn compute_lease_end(&self, now: Instant) -> Option<Instant> {
        if self.records.len() < self.node_count || self.has_mixed_runs {
            return None;
        }
        let leases = self.records.iter().filter_map(|((node, _), record)| {
            let lease_end = match record.origin {
                Origin::Local => now + HANDOVER_LEASE,
                Origin::Direct => record.received_at + HANDOVER_LEASE,
                Origin::Relayed => return None,
            };
            (lease_end > now).then_some((node, lease_end))
        });
        let leases: BTreeMap<_, _> = leases.collect();
        let lease_end = leases.values().min().copied();
        lease_end.filter(|_| leases.len() >= self.node_count)
    }

    pub fn select_action(&self, now: Instant) -> Action {
        let write = |deadline, may_be_partial| Action::Write {
            deadline,
            may_be_partial,
        };
        // Without a node list, or with a saved comment, the writer only resolves that.
        if self.node_count <= 1 || self.saved_comment.is_some() {
            return write(None, true);
        }
        if let Some(lease_end) = self.compute_lease_end(now) {
            return write(Some(lease_end), false);
        }
        let is_first = self.earlier_nodes.is_empty();
        let candidacy = self
            .candidacy
            .filter(|c| now < c.tested_at + CANDIDACY_TIMEOUT);
        let Some(candidacy) = candidacy else {
            let test_at = self.created_at + FIRST_NODE_DELAY;
            return if is_first && now < test_at {
                Action::WaitUntil(test_at)
            } else {
                Action::Route
            };
        };
        let write_at = self.compute_earliest_write(candidacy);
        let lease_end = candidacy.tested_at + CONFIRMATION_LEASE;
        if now < write_at {
            // An earlier node's publisher may be starting.
            if is_first || self.is_expedited {
                Action::WaitUntil(write_at)
            } else {
                Action::Route
            }
        } else if self.is_expedited {
            write(None, true)
        } else if candidacy.is_confirmed && now < lease_end {
            write(Some(lease_end), true)
        } else {
            Action::Confirm
        }
    }

    fn compute_earliest_write(&self, candidacy: Candidacy) -> Instant {
        if self.is_expedited {
            return candidacy.reachable_since.max(self.last_arrival_at) + EXPEDITED_TIMEOUT;
        }
        let is_missing_nodes = self.records.len() < self.node_count || self.has_mixed_runs;
        let missing_end = is_missing_nodes.then(|| self.last_arrival_at + MISSING_NODE_TIMEOUT);
        let hold_end = self.handed_over_at.map(|time| time + HANDOVER_HOLD);
        let grace_end = candidacy.reachable_since + REACHABLE_GRACE;
        missing_end
            .into_iter()
            .chain(hold_end)
            .fold(grace_end, Instant::max)
    }

    /// `sent` are the entries that the task was given; others may have arrived since.
    pub fn apply_routing_outcome(
        &mut self,
        outcome: RoutingOutcome,
        sent: &[EntryId],
        now: Instant,
    ) {
        self.is_routing = false;
        let previous = self.candidacy.take();
        match outcome {
            RoutingOutcome::HandedOver => {
                let has_new_records = self.records.len() > sent.len();
                for id in sent {
                    if self
                        .records
                        .get(id)
                        .is_some_and(|r| r.origin != Origin::Local)
                    {
                        self.records.remove(id);
                    }
                }
                self.handed_over_at = Some(now);
                let delay = self.backoff.next_delay(FIRST_RESEND_DELAY, MAX_RETRY_DELAY);
                self.due_at = if has_new_records { now } else { now + delay };
                if previous.is_some() {
                    self.backoff = Backoff::default();
                    self.due_at = self.due_at.min(now + FIRST_RESEND_DELAY);
                }
            }
            RoutingOutcome::Elected { is_confirmed } => {
                let previous = previous.filter(|c| now < c.tested_at + CANDIDACY_TIMEOUT);
                let candidacy = Candidacy {
                    reachable_since: previous.map_or(now, |c| c.reachable_since),
                    tested_at: now,
                    is_confirmed,
                };
                self.candidacy = Some(candidacy);
                let delay = (now - candidacy.reachable_since).max(ARRIVAL_DELAY);
                self.due_at = (now + delay).min(self.compute_earliest_write(candidacy));
            }
            RoutingOutcome::Failed => self.schedule_retry(now),
        }
    }

    pub fn schedule_retry(&mut self, now: Instant) {
        self.due_at = now + self.backoff.next_delay(FIRST_RETRY_DELAY, MAX_RETRY_DELAY);
    }

    pub fn retry_now(&mut self, now: Instant) {
        (self.due_at, self.backoff) = (now, Backoff::default());
    }

    /// After an outage an earlier node may be able to collect again, and the controller has a backlog.
    pub fn restart_after_outage(&mut self, now: Instant) {
        (self.progress.first_query_at, self.progress.has_seen_lag) = (None, true);
        (self.candidacy, self.is_expedited) = (None, false);
        self.last_arrival_at = now;
    }
}

#[cfg(test)]
#[path = "collection_tests.rs"]
mod tests;
