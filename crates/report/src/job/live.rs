//! A running job's usage so far, from the agents on its nodes.

use std::{env, panic, thread};

use gpupower_accounting::sum;
use gpupower_node::live::{LiveError, NodeUsage, query_job_usage, query_local_usage};
use gpupower_slurm::Slurm;
use jiff::{SignedDuration, Timestamp};

use super::error::{JobError, JobNote};
use super::id::JobId;
use super::summary::{JobRun, JobSummary, sum_powers};
use crate::row::JobRow;
use crate::run::Run;
use crate::site::Site;

/// Each run takes one job step.
const MAX_MEASURED_RUNS: usize = 16;

fn set_usages(job_run: &mut JobRun, usages: Vec<NodeUsage>) {
    job_run.is_live = true;
    job_run.power = sum_powers(usages.iter().map(|usage| usage.power));
    job_run.node_records = usages.into_iter().map(|usage| usage.record).collect();
    job_run
        .node_records
        .sort_by(|a, b| (a.node.len(), &a.node).cmp(&(b.node.len(), &b.node)));
    let first_row = job_run.run.first_row();
    let record = sum(
        &job_run.node_records,
        first_row.node_count,
        first_row.gpu_count,
    );
    job_run.run.row.record = Some(Box::new(record));
}

/// Measures the first `MAX_MEASURED_RUNS` of `runs` in parallel, and returns the first failure.
pub(super) fn measure_runs<'a>(
    slurm: &Slurm,
    runs: impl Iterator<Item = &'a mut JobRun>,
) -> Result<(), LiveError> {
    let measure_run = |job_run: &mut JobRun| {
        let row = &job_run.run.row;
        query_job_usage(slurm, row.raw_id, &row.user, &row.node_list)
            .map(|usages| set_usages(job_run, usages))
    };
    thread::scope(|scope| {
        let runs = runs.take(MAX_MEASURED_RUNS);
        let threads: Vec<_> = runs
            .map(|job_run| scope.spawn(move || measure_run(job_run)))
            .collect();
        let mut results = threads.into_iter().map(thread::ScopedJoinHandle::join);
        results
            .try_for_each(|result| result.unwrap_or_else(|payload| panic::resume_unwind(payload)))
    })
}

fn get_job_variable(name: &str) -> Option<String> {
    env::var(format!("SLURM_{name}")).ok()
}

/// The job that this process runs in. One task of an array has the array's own ID as its
/// `SLURM_JOB_ID`, so a task is named by its index.
pub fn find_own_job() -> Option<JobId> {
    let task = get_job_variable("ARRAY_JOB_ID").zip(get_job_variable("ARRAY_TASK_ID"));
    let task_id = task.map(|(array, task)| format!("{array}_{task}"));
    task_id.or_else(|| get_job_variable("JOB_ID"))?.parse().ok()
}

/// Whether this node has all there is of the job that this process runs in.
pub fn is_own_job_local() -> bool {
    env::var_os("SLURMD_NODENAME").is_some()
        && get_job_variable("JOB_NUM_NODES").as_deref() == Some("1")
        && ["RESTART_COUNT", "HET_SIZE"].map(get_job_variable) == [None, None]
}

/// A running job's usage on this node. It runs no Slurm command, so the name and the user are
/// known only for the job that this process runs in.
pub fn load_local_summary(site: &Site, id: JobId) -> Result<JobSummary, JobError> {
    let is_own_job = find_own_job() == Some(id);
    let get_own_variable = |name| get_job_variable(name).filter(|_| is_own_job);
    let raw_id = get_own_variable("JOB_ID").unwrap_or_else(|| id.to_string());
    let raw_id = raw_id.parse().map_err(|_| JobError::NotRawId(id))?;
    let usage = query_local_usage(raw_id).map_err(JobError::Local)?;
    let elapsed = SignedDuration::from_millis(usage.record.duration_ms as i64);
    let mut job_run = JobRun::from(Run::from(JobRow {
        id: id.to_string(),
        raw_id,
        start: Timestamp::now().checked_sub(elapsed).ok(),
        elapsed,
        state: "RUNNING".to_owned(),
        user: get_own_variable("JOB_USER").unwrap_or_default(),
        name: get_own_variable("JOB_NAME").unwrap_or_default(),
        node_list: usage.record.node.clone(),
        node_count: 1,
        ..JobRow::default()
    }));
    set_usages(&mut job_run, vec![usage]);
    let mut summary = JobSummary::from_runs(site, id, vec![job_run], false);
    summary
        .notes
        .extend((!is_own_job || !is_own_job_local()).then_some(JobNote::LocalOnly));
    Ok(summary)
}
