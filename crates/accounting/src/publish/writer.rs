//! One pass over a batch of jobs: read their rows, write their totals, and verify the writes.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use gpupower_base::process::CommandError;
use gpupower_config::Config;
use gpupower_slurm::Run;

use super::collection::Collection;
use super::database::Database;
use super::message::EntryId;
use super::pass::Pass;
use super::plan;
use super::target::WriteTarget;
use super::verify::{PlannedWrite, execute_writes};
use crate::record::{NodeRecord, RunDetail};
use crate::stored::get_row_record;

/// A write must start this soon after its rows were read.
const MAX_ROW_AGE: Duration = Duration::from_secs(5);
/// After this many, the deadline is ignored: a slurmdbd that is always slow must still be written.
const MAX_MISSED_DEADLINES: u32 = 2;

pub(super) struct WriteRequest<'a> {
    pub collection: &'a mut Collection,
    pub deadline: Option<Instant>,
    pub may_be_partial: bool,
}

#[derive(Debug)]
pub(super) enum WriteOutcome {
    Retry,
    /// The entries need not be kept any longer.
    Stored {
        entries: Vec<EntryId>,
        missing_nodes: Vec<String>,
    },
    /// The run's nodes, for a collection that lacked them.
    FoundNodeList(String),
}

enum Decision<'a> {
    Done(WriteOutcome),
    Write(Box<PlannedWrite<'a>>, Vec<EntryId>),
}

const RETRY: Decision = Decision::Done(WriteOutcome::Retry);

/// Returns an outcome for each request. The requests are for different job IDs.
pub(super) fn write_totals(
    database: &Database,
    config: &Config,
    local_node: &str,
    requests: &mut [WriteRequest],
) -> Result<Vec<WriteOutcome>, CommandError> {
    let jobs: Vec<u32> = requests.iter().map(|r| r.collection.job).collect();
    let rows = database.list_job_rows(&jobs)?;
    let rows_expire_at = Instant::now() + MAX_ROW_AGE;
    let carrier_rows = OnceCell::new();
    let pass = Pass::new(database, config, local_node, &rows, &carrier_rows);
    let mut decisions = Vec::new();
    for request in requests.iter_mut() {
        // Slow queries for the first requests leave the others to a later pass.
        let has_time = Instant::now() + MAX_ROW_AGE / 2 < rows_expire_at;
        decisions.push(if has_time {
            pass.decide_write(request)?
        } else {
            RETRY
        });
    }
    let now = Instant::now();
    let (mut outcomes, mut writes, mut writers) = (Vec::new(), Vec::new(), Vec::new());
    for (index, decision) in decisions.into_iter().enumerate() {
        let request = &mut requests[index];
        let missed_count = &mut request.collection.progress.missed_deadline_count;
        let is_late = request.deadline.is_some_and(|deadline| now >= deadline);
        *missed_count = if is_late { *missed_count + 1 } else { 0 };
        let is_in_time = now < rows_expire_at && (!is_late || *missed_count > MAX_MISSED_DEADLINES);
        outcomes.push(match decision {
            Decision::Done(outcome) => outcome,
            Decision::Write(write, entries) if is_in_time => {
                requests[index].collection.progress.cached_log = None;
                writers.push((index, entries));
                writes.push(*write);
                WriteOutcome::Retry
            }
            Decision::Write(..) => WriteOutcome::Retry,
        });
    }
    let results = execute_writes(database, &writes)?;
    for (((index, entries), write), is_verified) in writers.into_iter().zip(&writes).zip(results) {
        requests[index].collection.progress.needs_log = !is_verified;
        if is_verified {
            let missing_nodes = write.detail.list_missing_nodes();
            outcomes[index] = WriteOutcome::Stored {
                entries,
                missing_nodes,
            };
        }
    }
    Ok(outcomes)
}

fn is_same_reading(first: &NodeRecord, second: &NodeRecord) -> bool {
    (first.duration_ms, first.energy()) == (second.duration_ms, second.energy())
}

impl<'a> Pass<'a> {
    fn decide_write(&self, request: &mut WriteRequest) -> Result<Decision<'a>, CommandError> {
        let collection = &mut *request.collection;
        collection
            .progress
            .first_query_at
            .get_or_insert_with(Instant::now);
        if collection.saved_comment.is_some() {
            self.restore_saved_comment(collection)?;
            return Ok(RETRY);
        }
        let mut matches = self.match_records(collection);
        if collection.node_list.is_none() {
            let node_list = matches
                .first()
                .map(|(run, _)| run.first().node_list.clone());
            return Ok(node_list.map_or(RETRY, |list| {
                Decision::Done(WriteOutcome::FoundNodeList(list))
            }));
        }
        if let Some(entries) = self.find_duplicates(collection) {
            let missing_nodes = Vec::new();
            return Ok(Decision::Done(WriteOutcome::Stored {
                entries,
                missing_nodes,
            }));
        }
        // The newest run goes first, since an earlier one may have to wait for that row's total.
        while let Some((run, entries)) = matches.pop() {
            request.collection.progress.is_job_running = run.end().is_none();
            if self.is_run_final(request.collection, run, &entries) {
                match self.decide_run_write(request, run, entries)? {
                    Decision::Done(WriteOutcome::Retry) => {}
                    decision => return Ok(decision),
                }
            }
        }
        request.collection.progress.has_seen_lag = true;
        Ok(RETRY)
    }

    fn decide_run_write(
        &self,
        request: &mut WriteRequest,
        run: Run<'a>,
        entries: Vec<EntryId>,
    ) -> Result<Decision<'a>, CommandError> {
        let collection = &mut *request.collection;
        let target = WriteTarget::resolve(self.rows, run);
        if let Some(edit) = target.as_ref().and_then(|t| plan::plan_cleanup(t, run)) {
            self.database.modify_jobs(&[edit])?;
            return Ok(RETRY);
        }
        let field = target
            .as_ref()
            .and_then(|t| plan::find_detail_field(t, run, self.config));
        let is_authoritative = plan::is_row_authoritative(run, field);
        let mut detail = self.load_stored_detail(collection, run, is_authoritative)?;
        let (entries, has_new_records) = merge_records(collection, entries, run, &mut detail);
        if entries.is_empty() {
            return Ok(RETRY);
        }
        let total = detail.to_record(run.gpus());
        let row_count = get_row_record(run.last()).map_or(0, |record| record.nodes_reported);
        let is_row_stale =
            field.is_some_and(|f| f.is_trusted()) && row_count < total.nodes_reported;
        if !has_new_records && !is_row_stale {
            let missing_nodes = Vec::new();
            return Ok(Decision::Done(WriteOutcome::Stored {
                entries,
                missing_nodes,
            }));
        }
        if !request.may_be_partial && (entries.len() as u32) < total.nodes {
            collection.has_mixed_runs = true;
            return Ok(RETRY);
        }
        // A total with more nodes, whose detail has been purged, is not replaced.
        let field = field.filter(|_| row_count <= total.nodes_reported);
        let planned = match target.zip(field) {
            Some((target, field)) => {
                let release = self.database.release;
                let edit =
                    plan::plan_total(&target, field, (&total, &detail), self.config, release);
                Some((target, vec![edit]))
            }
            None => self.plan_log_entry(collection, run, &detail)?,
        };
        Ok(planned.map_or(RETRY, |(target, edits)| {
            Decision::Write(
                Box::new(PlannedWrite {
                    run,
                    target,
                    edits,
                    detail,
                }),
                entries,
            )
        }))
    }
}

/// Adds `entries` to `detail`. Returns those that `detail` then includes, and whether any was new.
fn merge_records(
    collection: &mut Collection,
    mut entries: Vec<EntryId>,
    run: Run,
    detail: &mut RunDetail,
) -> (Vec<EntryId>, bool) {
    let mut has_new_records = false;
    entries.retain(|id| {
        let Some(pending) = collection.records.get_mut(id) else {
            return false;
        };
        let record = &pending.submission.record;
        let stored = detail
            .get_node_record(&record.node)
            .filter(|stored| stored.is_measured());
        if record.is_measured() && stored.is_some_and(|stored| !is_same_reading(stored, record)) {
            let identity = pending.submission.run;
            if identity.by_node_clock || run.first().start != Some(identity.started_at.as_second())
            {
                pending.excluded_runs.push(run.first().index);
                return false;
            }
            // A controller that crashed before saving its state has run the job again on one row.
            if let Some(replaced) = detail.remove_node_record(&record.node) {
                log::warn!(
                    "job {}: its row has a new start time; replacing {replaced}",
                    record.job
                );
            }
        }
        let is_new = !detail.includes(record);
        detail.add_node_record(record.clone());
        let is_included = detail.includes(record);
        has_new_records |= is_new && is_included;
        is_included
    });
    (entries, has_new_records)
}
