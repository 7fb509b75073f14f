//! Finds the records of runs in slurmdbd's transaction log, for runs whose row lacks one.
//!
//! The log cannot be searched by job at less than the cost of reading it. So one forward scan
//! serves any number of runs, and skips the time in which none of them can have an entry.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use gpupower_accounting::{Record, RunDetail, find_run_index};
use gpupower_base::process::CommandError;
use gpupower_slurm::streaming::TransactionFilter;
use gpupower_slurm::{MAX_CLOCK_SKEW_SECONDS, NodeConf, Slurm, hostlist};
use jiff::{SignedDuration, Timestamp};

use crate::row::CommentUse;
use crate::run::Run;

const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(MAX_CLOCK_SKEW_SECONDS);
/// A node discards a record that it could not publish in 30 days.
const MAX_PUBLISH_DELAY: SignedDuration = SignedDuration::from_hours(31 * 24);
const MIN_WINDOW: SignedDuration = SignedDuration::from_mins(15);
const WINDOW_GROWTH: f64 = 4.0;
/// Transactions per sacctmgr call: few after a skip, and bounded always, since slurmdbd holds
/// each response in memory.
const TARGET_LINES_AFTER_SKIP: f64 = 2_000.0;
const TARGET_LINES: f64 = 100_000.0;

/// A run to search for.
#[derive(Clone, Debug)]
pub(crate) struct LogQuery {
    /// Of the run's first row, which is how log entries name the run.
    pub db_index: u64,
    time_range: Range<Timestamp>,
    source: DetailSource,
}

/// What a run's rows contribute to its detail.
#[derive(Clone, Debug)]
struct DetailSource {
    node_list: String,
    node_count: u32,
    gpu_count: Option<u32>,
    comments: Vec<String>,
}

impl DetailSource {
    fn new(run: &Run) -> Self {
        let first_row = run.first_row();
        Self {
            node_list: first_row.node_list.clone(),
            node_count: first_row.node_count,
            gpu_count: first_row.gpu_count,
            comments: run.row.own_comments.clone(),
        }
    }

    fn parse_detail(&self, db_index: u64) -> RunDetail {
        let nodes = hostlist::expand(&self.node_list).unwrap_or_default();
        let mut detail = RunDetail::new(db_index, nodes);
        for comment in &self.comments {
            detail.merge_text(comment);
        }
        detail
    }
}

/// The detail that is stored on a run's row.
pub(crate) fn parse_row_detail(run: &Run) -> RunDetail {
    DetailSource::new(run).parse_detail(run.first_row().db_index)
}

/// What the log and the row together hold of one run.
pub(crate) struct LogResult {
    pub db_index: u64,
    pub record: Record,
    pub detail: RunDetail,
}

impl LogQuery {
    /// `None` for a run that has not started or not ended.
    pub fn for_detail(run: &Run) -> Option<Self> {
        Self::new(run, MAX_PUBLISH_DELAY)
    }

    /// `None` if the log cannot hold a more complete record than the run's row.
    pub fn for_record(run: &Run) -> Option<Self> {
        let is_ours = run.row.comment_use == CommentUse::NodeRecord;
        if run.has_complete_record() || run.gpu_count().is_none() && !is_ours {
            None
        } else if run.row.may_requeue() || run.row.comment_use != CommentUse::Writable {
            Self::new(run, MAX_PUBLISH_DELAY)
        } else {
            // A late node updates a writable row, so only a first total can have been cut short.
            run.record().and(Self::new(run, 2 * MAX_CLOCK_SKEW))
        }
    }

    fn new(run: &Run, max_delay: SignedDuration) -> Option<Self> {
        let first_row = run.first_row();
        // A node that a shrink removes publishes when the first row ends.
        let earliest = first_row.start.and(first_row.end)?;
        let latest = run.end()?.checked_add(max_delay).ok()?;
        Some(Self {
            db_index: first_row.db_index,
            time_range: earliest.checked_sub(MAX_CLOCK_SKEW).ok()?..latest,
            source: DetailSource::new(run),
        })
    }
}

/// The queries that still lack entries, and the entries found for them so far.
struct PendingQueries {
    by_db_index: HashMap<u64, (LogQuery, Option<Box<RunDetail>>)>,
    /// Each query's start and `db_index`.
    by_start: BTreeSet<(Timestamp, u64)>,
}

impl PendingQueries {
    fn new(queries: Vec<LogQuery>) -> Self {
        let starts = queries
            .iter()
            .map(|query| (query.time_range.start, query.db_index));
        Self {
            by_start: starts.collect(),
            by_db_index: (queries.into_iter())
                .map(|query| (query.db_index, (query, None)))
                .collect(),
        }
    }

    /// Returns the result of the run that `comment` completes, if any.
    fn add_comment(&mut self, comment: &str) -> Option<LogResult> {
        let db_index = find_run_index(comment)?;
        let (query, detail) = self.by_db_index.get_mut(&db_index)?;
        let detail = detail.get_or_insert_with(|| Box::new(query.source.parse_detail(db_index)));
        detail.merge_text(comment);
        // A node record without readings may yet be followed by one that has them.
        let is_complete = detail.node_count() >= query.source.node_count
            && detail.node_records().all(|record| record.is_measured());
        is_complete.then(|| self.remove(db_index))?
    }

    fn remove(&mut self, db_index: u64) -> Option<LogResult> {
        let (query, detail) = self.by_db_index.remove(&db_index)?;
        self.by_start.remove(&(query.time_range.start, db_index));
        let detail = *detail.filter(|detail| detail.node_count() > 0)?;
        Some(LogResult {
            db_index,
            record: detail.to_record(query.source.gpu_count),
            detail,
        })
    }

    /// The first time from `cursor` on that some query covers. Expired queries go to `visit`.
    fn find_next_time(
        &mut self,
        cursor: Timestamp,
        visit: &mut impl FnMut(LogResult),
    ) -> Option<Timestamp> {
        loop {
            let &(start, db_index) = self.by_start.first()?;
            if self.by_db_index[&db_index].0.time_range.end > cursor {
                return Some(start.max(cursor));
            }
            self.remove(db_index).map(&mut *visit);
        }
    }
}

/// Reads the log window by window through `read_window`, which returns its number of lines.
fn scan_windows<E>(
    queries: Vec<LogQuery>,
    scan_end: Timestamp,
    mut read_window: impl FnMut(Range<Timestamp>, &mut dyn FnMut(&str)) -> Result<usize, E>,
    mut visit: impl FnMut(LogResult),
) -> Result<(), E> {
    let mut pending = PendingQueries::new(queries);
    let (mut cursor, mut window, mut line_count) = (Timestamp::MIN, MIN_WINDOW, 0);
    while let Some(start) = pending.find_next_time(cursor, &mut visit) {
        if start >= scan_end {
            pending.find_next_time(Timestamp::MAX, &mut visit);
            break;
        }
        let target_lines = if start > cursor {
            TARGET_LINES_AFTER_SKIP
        } else {
            TARGET_LINES
        };
        let growth = (target_lines / line_count as f64).min(WINDOW_GROWTH);
        window = window.mul_f64(growth).clamp(MIN_WINDOW, MAX_PUBLISH_DELAY);
        window = SignedDuration::from_secs(window.as_secs());
        cursor = start + window;
        line_count = read_window(start..cursor, &mut |comment| {
            pending.add_comment(comment).map(&mut visit);
        })?;
    }
    Ok(())
}

/// Calls `visit` once for each query that has entries in the log.
pub(crate) fn search_log(
    slurm: &Slurm,
    cluster: &str,
    queries: Vec<LogQuery>,
    visit: impl FnMut(LogResult),
) -> Result<(), CommandError> {
    if queries.is_empty() {
        return Ok(());
    }
    let conf = NodeConf::read(&slurm.find_conf_path(), "").ok();
    let read_window = |window: Range<Timestamp>, visit: &mut dyn FnMut(&str)| {
        let filter = TransactionFilter {
            cluster,
            slurmd_user: conf.as_ref().and_then(|conf| conf.slurmd_user.as_deref()),
            time_range: window.start.as_second()..window.end.as_second(),
        };
        slurm.stream_transactions(&filter, visit)
    };
    scan_windows(
        queries,
        Timestamp::now() + MAX_CLOCK_SKEW,
        read_window,
        visit,
    )
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use super::*;
    use crate::run::tests::build_row;

    const DAY: i64 = 86_400;

    /// Scans a log with one transaction a second, which includes one node record for each
    /// `(end of run, time written)`. Returns the runs found, and the windows' total seconds.
    fn scan_simulated_log(run_ends: &[i64], entries: &[(i64, i64)]) -> (Vec<i64>, i64) {
        let to_query = |&end| LogQuery::for_detail(&build_row(end, end, 1, "").into()).unwrap();
        let (mut found, mut seconds_read, mut previous_end) = (Vec::new(), 0, i64::MIN);
        let read_window = |window: Range<Timestamp>, visit: &mut dyn FnMut(&str)| {
            let window = window.start.as_second()..window.end.as_second();
            assert!(window.start >= previous_end && window.end - window.start <= 100_000);
            for (row, _) in entries.iter().filter(|entry| window.contains(&entry.1)) {
                let text = format!("gpupower-part/1 job=7 row={row} node=n1 ms=9 gpu=id:0,mj:9");
                visit(&text);
            }
            previous_end = window.end;
            seconds_read += window.end - window.start;
            Ok::<_, Infallible>((window.end - window.start) as usize)
        };
        let queries = run_ends.iter().map(to_query).collect();
        let scan_end = Timestamp::from_second(100 * DAY).unwrap();
        let visit = |result: LogResult| found.push(result.db_index as i64);
        let Ok(()) = scan_windows(queries, scan_end, read_window, visit);
        (found, seconds_read)
    }

    #[test]
    fn the_log_between_resolved_runs_is_skipped() {
        let entries = [(DAY, DAY + 2), (20 * DAY, 20 * DAY - 200)];
        let (found, seconds_read) = scan_simulated_log(&[20 * DAY, DAY], &entries);
        assert_eq!(found, [DAY, 20 * DAY]);
        assert!(seconds_read <= 7200, "{seconds_read}");
    }

    #[test]
    fn many_runs_share_one_scan_that_finds_late_entries() {
        let run_ends: Vec<i64> = (1..=1000).map(|index| index * 600).collect();
        let (found, seconds_read) = scan_simulated_log(&run_ends, &[(600, 29 * DAY)]);
        assert_eq!(found, [600]);
        assert!(seconds_read <= 40 * DAY, "{seconds_read}");
    }

    #[test]
    fn an_ordinary_run_without_a_record_is_not_searched_for() {
        let mut row = build_row(0, 60, 1, "");
        assert!(LogQuery::for_record(&row.clone().into()).is_none());
        row.state = "PREEMPTED".into();
        assert!(LogQuery::for_record(&row.into()).is_some());
    }
}
