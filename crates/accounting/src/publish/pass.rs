//! The rows that one pass has read, and what they say about a collection's records.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use gpupower_base::process::CommandError;
use gpupower_config::Config;
use gpupower_slurm::{Release, Row, Run, hostlist, split_runs};

use super::collection::{BACKLOG_TIMEOUT, CachedLog, Collection};
use super::database::Database;
use super::matching::find_matching_run;
use super::message::EntryId;
use crate::record::RunDetail;
use crate::stored::read_row_detail;

/// After this long the database is presumed to have caught up with the controller.
const DATABASE_LAG_TIMEOUT: Duration = Duration::from_secs(60);
/// After this long a run without an end time is presumed never to get one.
const END_TIME_TIMEOUT: Duration = Duration::from_secs(3600);
/// Reading a long log can outlast the time allowed before a write, so the next pass reuses it.
const MAX_CACHED_LOG_AGE: Duration = Duration::from_secs(30);

pub(super) struct Pass<'a> {
    pub database: &'a Database,
    pub config: &'a Config,
    pub local_node: &'a str,
    pub rows: &'a [Row],
    /// The rows of other jobs through which a log entry may be written; read on demand.
    pub carrier_rows: &'a OnceCell<Vec<Row>>,
    has_backlog: OnceCell<bool>,
}

impl<'a> Pass<'a> {
    pub fn new(
        database: &'a Database,
        config: &'a Config,
        local_node: &'a str,
        rows: &'a [Row],
        carrier_rows: &'a OnceCell<Vec<Row>>,
    ) -> Self {
        Self {
            database,
            config,
            local_node,
            rows,
            carrier_rows,
            has_backlog: OnceCell::new(),
        }
    }

    pub fn get_job_rows(&self, job: u32) -> &'a [Row] {
        let start = self.rows.partition_point(|row| row.raw_id < job);
        &self.rows[start..self.rows.partition_point(|row| row.raw_id <= job)]
    }

    pub fn has_backlog(&self) -> bool {
        *self
            .has_backlog
            .get_or_init(|| self.database.has_controller_backlog())
    }

    /// The collection's entries by run, oldest run first.
    pub fn match_records(&self, collection: &Collection) -> Vec<(Run<'a>, Vec<EntryId>)> {
        let rows = self.get_job_rows(collection.job);
        let accepts_uncertain = collection.has_waited(DATABASE_LAG_TIMEOUT) && !self.has_backlog();
        let mut matches: Vec<_> = split_runs(rows).map(|run| (run, Vec::new())).collect();
        for (id, pending) in &collection.records {
            let (record, identity) = (&pending.submission.record, &pending.submission.run);
            let found = find_matching_run(rows, record, identity, &pending.excluded_runs);
            let found = found.filter(|found| found.is_certain || accepts_uncertain);
            let index = found.map(|found| found.run.first().index);
            if let Some((_, entries)) = matches
                .iter_mut()
                .find(|m| Some(m.0.first().index) == index)
            {
                entries.push(id.clone());
            }
        }
        matches.retain(|(_, entries)| !entries.is_empty());
        matches
    }

    /// The entries whose only plausible run has another record of their node.
    pub fn find_duplicates(&self, collection: &Collection) -> Option<Vec<EntryId>> {
        if !collection.has_waited(DATABASE_LAG_TIMEOUT) || self.has_backlog() {
            return None;
        }
        let rows = self.get_job_rows(collection.job);
        let mut entries = Vec::new();
        for (id, pending) in collection
            .records
            .iter()
            .filter(|(_, p)| !p.excluded_runs.is_empty())
        {
            let (record, identity) = (&pending.submission.record, &pending.submission.run);
            if find_matching_run(rows, record, identity, &pending.excluded_runs).is_none() {
                log::error!("the run already has another record of this node; discarding {record}");
                entries.push(id.clone());
            }
        }
        (!entries.is_empty()).then_some(entries)
    }

    /// Whether the controller has finished writing the run's row. Its last update can replace the
    /// comments, and from 26.05 slurmdbd exits if that update conflicts with a write.
    pub fn is_run_final(&self, collection: &Collection, run: Run, entries: &[EntryId]) -> bool {
        if run.end().is_none() {
            // A node that a shrink has removed sends its record while the job still runs.
            let mut nodes = entries.iter().map(|(node, _)| node);
            let Some(node) = nodes.find(|node| hostlist::contains(&run.last().node_list, node))
            else {
                return false;
            };
            return collection.has_waited(END_TIME_TIMEOUT)
                || collection.has_waited(DATABASE_LAG_TIMEOUT)
                    && !self.has_backlog()
                    && !self.database.may_be_running(collection.job, node);
        }
        // The steps of a killed job end after the job, and each step's end updates the job's row.
        let was_killed = !matches!(run.last().state.as_str(), "COMPLETED" | "FAILED");
        self.database.release < Release::WITH_SLUID
            || !(was_killed || collection.progress.has_seen_lag)
            || collection.has_waited(BACKLOG_TIMEOUT)
            || !self.has_backlog()
    }

    /// The nodes that have been published: those on the row and, if needed, those in the log.
    pub fn load_stored_detail(
        &self,
        collection: &mut Collection,
        run: Run,
        is_row_authoritative: bool,
    ) -> Result<RunDetail, CommandError> {
        let (mut detail, progress) = (read_row_detail(run), &mut collection.progress);
        if is_row_authoritative && !progress.needs_log {
            return Ok(detail);
        }
        let first = run.first();
        let is_valid = |log: &CachedLog| {
            log.run_index == first.index && log.read_at.elapsed() < MAX_CACHED_LOG_AGE
        };
        let log = match progress.cached_log.take().filter(is_valid) {
            Some(log) => log,
            None => {
                let rows = self.get_job_rows(first.raw_id).iter();
                let rows: Vec<&Row> = rows.filter(|row| row.submit >= first.submit).collect();
                let since = first.end.or(first.start).unwrap_or(first.submit);
                let writes = self.database.list_writes(&rows, since, true)?;
                CachedLog {
                    run_index: first.index,
                    writes,
                    read_at: Instant::now(),
                }
            }
        };
        for write in &progress.cached_log.insert(log).writes {
            detail.merge_text(&write.text);
        }
        Ok(detail)
    }
}
