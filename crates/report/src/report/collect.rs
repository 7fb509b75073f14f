//! Streams sacct's rows into the aggregator, and completes the runs whose row lacks something.
//!
//! sacct prints nothing until slurmdbd has sent it every row, which takes most of a report's time.
//! Meanwhile a second thread searches the transaction log for the preempted and requeued runs.

use std::collections::{HashMap, HashSet};
use std::thread::{self, ScopedJoinHandle};
use std::{io, mem, panic};

use gpupower_accounting::Record;
use gpupower_base::process::CommandError;
use jiff::SignedDuration;

use super::accounts::load_rollup;
use super::aggregate::{Aggregator, Report, ReportNote};
use super::job_list::JobList;
use super::period::Period;
use super::query::{ReportError, ReportQuery};
use crate::row::{CommentRetention, JobRow, REQUEUE_STATES, stream_rows};
use crate::run::{Run, RunAssembler};
use crate::site::Site;
use crate::transaction_log::{LogQuery, search_log};

/// These two bound the memory, whatever share of the runs is in the log only.
const MAX_DEFERRED_RUNS: usize = 10_000;
const MAX_PREFETCHED_RUNS: usize = 75_000;
const JOB_IDS_PER_QUERY: usize = 256;
const MIN_PART_SECONDS: i64 = 6 * 3600;
const ROWS_PER_PROGRESS_CALL: u64 = 10_000;

/// By the database index of a run's first row, the result of its search in the log.
type LogRecords = HashMap<u64, Option<Box<Record>>>;

fn ends_in(period: &Period, run: &Run) -> bool {
    run.end()
        .is_some_and(|end| (period.start..period.end).contains(&end))
}

fn search_records(
    site: &Site,
    cluster: &str,
    queries: Vec<LogQuery>,
) -> Result<LogRecords, CommandError> {
    let mut records: LogRecords = queries.iter().map(|query| (query.db_index, None)).collect();
    search_log(&site.slurm, cluster, queries, |result| {
        records.insert(result.db_index, Some(Box::new(result.record)));
    })?;
    Ok(records)
}

fn prefetch_records(
    site: &Site,
    period: &Period,
    options: &[String],
) -> Result<LogRecords, CommandError> {
    let options = [options, &[format!("--state={}", REQUEUE_STATES.join(","))]].concat();
    let (mut cluster, mut queries) = (String::new(), Vec::new());
    stream_rows(site, &options, CommentRetention::Minimal, |row| {
        let run = Run::from(row);
        if ends_in(period, &run) && queries.len() < MAX_PREFETCHED_RUNS {
            queries.extend(LogQuery::for_record(&run));
            cluster = run.row.cluster;
        }
    })?;
    search_records(site, &cluster, queries)
}

/// Whether `run` may have been resized before the period, in rows that sacct has not selected.
fn may_lack_rows(period: &Period, run: &Run) -> bool {
    let first_row = run.first_row();
    let exceeds_row = |record: &Record| {
        let measured_seconds = run
            .compute_power_sample()
            .map_or(0.0, |power| power.gpu_seconds);
        // The prolog and the epilog lie outside Slurm's run time.
        let margin_seconds = 60.0 * f64::from(record.gpus);
        Some(record.gpus) > first_row.gpu_count
            || measured_seconds > run.compute_gpu_seconds() + margin_seconds
    };
    // Slurm gives the row after a resize that time as its submission and its start.
    first_row.start == Some(first_row.submit)
        && first_row.submit < period.start
        && run.record().map_or(run.row.may_requeue(), exceeds_row)
}

/// Replaces each run with the one assembled from all of its job's rows.
fn reload_runs(site: &Site, runs: &mut [&mut Run]) -> Result<(), CommandError> {
    let ids: HashSet<_> = runs.iter().map(|run| run.row.id.as_str()).collect();
    let options = [format!("--jobs={}", Vec::from_iter(ids).join(","))];
    let mut by_db_index: HashMap<_, _> =
        runs.iter_mut().map(|run| (run.row.db_index, run)).collect();
    let mut assembler = RunAssembler::default();
    stream_rows(site, &options, CommentRetention::Minimal, |row| {
        if let Some(reloaded) = assembler.push(row)
            && let Some(run) = by_db_index.get_mut(&reloaded.row.db_index)
        {
            ***run = reloaded;
        }
    })?;
    Ok(())
}

struct Collector<'a, 'query, 'scope> {
    site: &'a Site,
    /// The part of `whole_period` that the sacct call covers.
    period: &'a Period,
    whole_period: &'a Period,
    aggregator: &'a mut Aggregator<'query>,
    /// Runs that wait for earlier rows or for a search of the log.
    deferred_runs: Vec<Run>,
    prefetch: Option<ScopedJoinHandle<'scope, Result<LogRecords, CommandError>>>,
    prefetched_records: LogRecords,
    log_error: Option<CommandError>,
}

impl Collector<'_, '_, '_> {
    /// sacct selects a run in each part of the period that it overlaps. Only its last counts it.
    fn belongs_to_another_part(&self, run: &Run) -> bool {
        let (first, last) = (self.whole_period.start, self.whole_period.last_instant());
        let end = run.end().map_or(last, |end| end.clamp(first, last));
        !(self.period.start..self.period.end).contains(&end)
    }

    fn add_run(&mut self, run: Run) -> Result<(), ReportError> {
        if self.belongs_to_another_part(&run) {
            return Ok(());
        }
        let is_incomplete =
            || may_lack_rows(self.period, &run) || LogQuery::for_record(&run).is_some();
        if !ends_in(self.period, &run) || !is_incomplete() {
            return Ok(self.aggregator.add_run(run)?);
        }
        self.deferred_runs.push(run);
        if self.deferred_runs.len() >= MAX_DEFERRED_RUNS {
            self.flush_deferred_runs()?;
        }
        Ok(())
    }

    fn flush_deferred_runs(&mut self) -> Result<(), ReportError> {
        let mut runs = mem::take(&mut self.deferred_runs);
        let mut truncated_runs: Vec<_> = runs
            .iter_mut()
            .filter(|run| may_lack_rows(self.period, run))
            .collect();
        for chunk in truncated_runs.chunks_mut(JOB_IDS_PER_QUERY) {
            reload_runs(self.site, chunk)?;
        }
        if let Some(prefetch) = self.prefetch.take() {
            // After a failure, the search below repeats the work and reports its own error.
            let result = prefetch
                .join()
                .unwrap_or_else(|payload| panic::resume_unwind(payload));
            self.prefetched_records = result.unwrap_or_default();
        }
        let queries = runs.iter().filter_map(LogQuery::for_record);
        let queries =
            queries.filter(|query| !self.prefetched_records.contains_key(&query.db_index));
        let cluster = runs.first().map_or("", |run| &run.row.cluster);
        let mut records =
            search_records(self.site, cluster, queries.collect()).unwrap_or_else(|error| {
                self.log_error = Some(error);
                LogRecords::new()
            });
        runs.into_iter().try_for_each(|mut run| -> io::Result<()> {
            let db_index = run.first_row().db_index;
            let record = records
                .remove(&db_index)
                .or_else(|| self.prefetched_records.remove(&db_index));
            if let Some(Some(record)) = record {
                run.merge_record(*record);
            }
            self.aggregator.add_run(run)
        })?;
        Ok(())
    }
}

/// `on_progress` is called now and then with the number of rows read.
pub fn load_report(
    site: &Site,
    query: &ReportQuery,
    mut on_progress: impl FnMut(u64),
) -> Result<(Report, JobList), ReportError> {
    let rollup = query
        .rolls_up_accounts
        .then(|| load_rollup(&site.slurm, &query.accounts))
        .transpose()?;
    let mut accounts = query.accounts.clone();
    if let Some(rollup) = rollup.as_ref().filter(|_| !accounts.is_empty()) {
        accounts.extend(rollup.keys().cloned());
    }
    let mut aggregator = Aggregator::new(site, query, rollup);
    let (mut cluster, mut notes, mut row_count) = (None, Vec::new(), 0_u64);
    // The parts of the period that are left, the earliest last.
    let mut periods = vec![query.period.clone()];
    while let Some(period) = periods.pop() {
        let collector = Collector {
            site,
            period: &period,
            whole_period: &query.period,
            aggregator: &mut aggregator,
            deferred_runs: Vec::new(),
            prefetch: None,
            prefetched_records: LogRecords::new(),
            log_error: None,
        };
        let earlier_row_count = row_count;
        let options = query.format_sacct_options(&period, &accounts);
        let result = collect_runs(collector, &options, |row| {
            cluster.get_or_insert_with(|| row.cluster.clone());
            row_count += 1;
            if row_count.is_multiple_of(ROWS_PER_PROGRESS_CALL) {
                on_progress(row_count);
            }
        });
        match (result, split_period(&period)) {
            (Ok(new_notes), _) => notes.extend(new_notes),
            // slurmdbd refuses an answer that is too large, and a period above MaxQueryTimeRange.
            (Err(ReportError::Command(error)), Some((first, second)))
                if row_count == earlier_row_count && !error.timed_out =>
            {
                periods.extend([second, first]);
            }
            (Err(error), _) => return Err(error),
        }
    }
    Ok(aggregator.finish(cluster, notes))
}

/// Aggregates the runs of one sacct call.
fn collect_runs(
    collector: Collector,
    options: &[String],
    mut on_row: impl FnMut(&JobRow),
) -> Result<Vec<ReportNote>, ReportError> {
    let (site, period) = (collector.site, collector.period);
    thread::scope(|scope| {
        let mut collector = Collector {
            prefetch: Some(scope.spawn(|| prefetch_records(site, period, options))),
            ..collector
        };
        let (mut assembler, mut result) = (RunAssembler::default(), Ok(()));
        let invalid_rows = stream_rows(site, options, CommentRetention::Minimal, |row| {
            on_row(&row);
            if let Some(run) = assembler.push(row).filter(|_| result.is_ok()) {
                result = collector.add_run(run);
            }
        })?;
        result?;
        // The next row of a run that was resized in the period is in it too.
        let resized_runs = assembler.into_unfinished_runs();
        for run in resized_runs.filter(|run| run.row.end >= Some(period.end)) {
            collector.add_run(run)?;
        }
        collector.flush_deferred_runs()?;
        let log_note = collector.log_error.map(ReportNote::LogUnreadable);
        let invalid_note = invalid_rows.map(ReportNote::InvalidRows);
        Ok(log_note.into_iter().chain(invalid_note).collect())
    })
}

fn split_period(period: &Period) -> Option<(Period, Period)> {
    let seconds = period.end.as_second() - period.start.as_second();
    let middle = period.start + SignedDuration::from_secs(seconds / 2);
    let (mut first, mut second) = (period.clone(), period.clone());
    (first.end, second.start) = (middle, middle);
    (seconds >= 2 * MIN_PART_SECONDS).then_some((first, second))
}
