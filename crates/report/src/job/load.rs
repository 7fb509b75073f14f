//! Loads a job's summary from its rows, the transaction log and, while it runs, its nodes.

use std::cell::LazyCell;
use std::collections::HashMap;

use gpupower_base::process::CommandError;
use gpupower_slurm::Slurm;

use super::error::{JobError, JobNote};
use super::id::{JobId, query_requeued_rows};
use super::live::measure_runs;
use super::summary::{JobRun, JobSummary};
use crate::row::{CommentRetention, stream_rows};
use crate::site::Site;
use crate::transaction_log::{LogQuery, parse_row_detail, search_log};

const MAX_RUNS_WITH_DETAIL: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Detail {
    Never,
    /// For a job of up to 16 runs.
    IfFewRuns,
    Always,
}

fn load_from_log(site: &Site, runs: &mut [JobRun], with_detail: bool) -> Result<(), CommandError> {
    let to_query = |job_run: &JobRun| match with_detail && job_run.lacks_detail() {
        true => LogQuery::for_detail(&job_run.run),
        false => LogQuery::for_record(&job_run.run),
    };
    let queries: Vec<_> = runs.iter().filter_map(to_query).collect();
    let cluster = runs
        .first()
        .map(|job_run| job_run.run.row.cluster.clone())
        .unwrap_or_default();
    let mut by_db_index: HashMap<u64, &mut JobRun> = (runs.iter_mut())
        .map(|job_run| (job_run.run.first_row().db_index, job_run))
        .collect();
    search_log(&site.slurm, &cluster, queries, |result| {
        if let Some(job_run) = by_db_index.get_mut(&result.db_index) {
            job_run.run.merge_record(result.record);
            if with_detail {
                job_run.set_detail(&result.detail);
            }
        }
    })
}

/// Whether `gres/gpu` is in AccountingStorageTRES, without which no row shows a GPU.
fn query_gpu_tracking(slurm: &Slurm) -> Result<bool, CommandError> {
    let arguments = [
        "--noheader",
        "--parsable2",
        "list",
        "tres",
        "format=Type,Name",
    ];
    let output = slurm.run_command("sacctmgr", &arguments)?;
    Ok(output.lines().any(|line| line == "gres|gpu"))
}

/// With `measures_running`, the summary includes the running runs as they are now.
pub(super) fn load_summary(
    site: &Site,
    id: JobId,
    detail: Detail,
    measures_running: bool,
) -> Result<JobSummary, JobError> {
    let (options, mut rows) = ([format!("--jobs={id}")], Vec::new());
    let retention = CommentRetention::Always;
    let invalid_rows = stream_rows(site, &options, retention, |row| rows.push(row))?;
    let requeued_rows = LazyCell::new(|| query_requeued_rows(&site.slurm, id));
    let runs = id.select_runs(rows, |index| requeued_rows.get(&index) == Some(&true));
    if runs.is_empty() {
        return Err(invalid_rows.map_or(JobError::NotFound(id), JobError::from));
    }
    let mut runs: Vec<JobRun> = runs.into_iter().map(JobRun::from).collect();
    let tracks_gpus = LazyCell::new(|| query_gpu_tracking(&site.slurm).unwrap_or(true));
    let running_runs = runs.iter_mut().filter(|JobRun { run, .. }| {
        measures_running && run.row.is_running() && (run.row.gpu_count.is_some() || !*tracks_gpus)
    });
    let live_error = measure_runs(&site.slurm, running_runs).err();

    let is_unfinished = |job_run: &&JobRun| job_run.run.end().is_none() && !job_run.is_live;
    let unfinished_state = runs
        .iter()
        .find(is_unfinished)
        .map(|job_run| job_run.run.row.state.clone());
    runs.retain(|job_run| job_run.is_live || job_run.run.start().and(job_run.run.end()).is_some());
    let end = runs.iter().filter_map(|job_run| job_run.run.end()).max();
    let with_detail = detail == Detail::Always
        || detail == Detail::IfFewRuns && runs.len() <= MAX_RUNS_WITH_DETAIL;
    for job_run in runs
        .iter_mut()
        .filter(|job_run| with_detail && !job_run.is_live)
    {
        job_run.set_detail(&parse_row_detail(&job_run.run));
    }
    let log_result = load_from_log(site, &mut runs, with_detail);
    runs.retain(|job_run| job_run.run.gpu_count().is_some());
    if runs.iter().all(|job_run| job_run.run.record().is_none()) {
        log_result?;
        return Err(match (live_error, unfinished_state, end) {
            (Some(error), ..) => JobError::NotMeasured { id, error },
            (_, Some(state), _) => JobError::Unfinished { id, state },
            (.., None) => JobError::NeverStarted(id),
            _ if runs.is_empty() && *tracks_gpus => JobError::NoGpus(id),
            (.., Some(end)) => JobError::NoRecord { id, end },
        });
    }

    let mut summary = JobSummary::from_runs(site, id, runs, unfinished_state.is_some());
    let is_purged = with_detail && summary.runs.iter().any(JobRun::lacks_detail);
    let purged_note = is_purged.then_some(JobNote::DetailPurged);
    let notes = &mut summary.notes;
    notes.extend(log_result.err().map(JobNote::LogUnreadable).or(purged_note));
    notes.extend(live_error.map(JobNote::NotMeasured));
    notes.extend(invalid_rows.map(JobNote::InvalidRows));
    Ok(summary)
}
