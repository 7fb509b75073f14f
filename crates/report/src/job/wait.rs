//! Waits for a job's record, which arrives some time after the job ends.

use std::env;
use std::thread;
use std::time::{Duration, Instant};

use gpupower_slurm::Slurm;
use jiff::Timestamp;

use super::error::JobError;
use super::id::JobId;
use super::load::{Detail, load_summary};
use super::summary::JobSummary;
use crate::site::Site;

const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(3);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitMode {
    /// Waits only for the record of a job that has just ended.
    IfJustEnded,
    /// Also waits for the job to end.
    UntilFinal,
}

impl WaitMode {
    /// How long to wait for the record of a job that has ended.
    fn record_timeout(self) -> Duration {
        Duration::from_secs(match self {
            Self::IfJustEnded => 30,
            Self::UntilFinal => 600,
        })
    }
}

/// A job's state at the controller, which slurmdbd follows with a delay.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ControllerState {
    Pending,
    /// Also suspended.
    Active,
    /// Active, and this process runs inside it.
    ActiveWithCaller,
    Completing,
    Ended,
    NotFound,
    Unreachable,
}

fn query_controller(slurm: &Slurm, id: JobId) -> ControllerState {
    let slurm = slurm.with_timeout(CONTROLLER_TIMEOUT);
    let jobs = format!("--jobs={id}");
    let arguments = [
        "--noheader",
        "--all",
        "--states=all",
        "--format=%t %A",
        &jobs,
    ];
    let Ok(output) = slurm.run_command("squeue", &arguments) else {
        // squeue also fails for an ID that the controller has forgotten.
        return match slurm.run_command("squeue", &["--noheader", "--me", "--format=%A"]) {
            Ok(_) => ControllerState::NotFound,
            Err(_) => ControllerState::Unreachable,
        };
    };
    let own_id = env::var("SLURM_JOB_ID").unwrap_or_default();
    let to_state = |line: &str| match line.split_once(' ').unwrap_or_default() {
        ("BF" | "CA" | "CD" | "DL" | "F" | "NF" | "OOM" | "PR" | "RV" | "TO", _) => {
            ControllerState::Ended
        }
        ("CG" | "SO", _) => ControllerState::Completing,
        (_, raw_id) if raw_id == own_id => ControllerState::ActiveWithCaller,
        ("R" | "S", _) => ControllerState::Active,
        _ => ControllerState::Pending,
    };
    let states: Vec<_> = output.lines().map(to_state).collect();
    let by_priority = [
        ControllerState::ActiveWithCaller,
        ControllerState::Active,
        ControllerState::Pending,
        ControllerState::Completing,
        ControllerState::Ended,
    ];
    let state = by_priority.into_iter().find(|state| states.contains(state));
    state.unwrap_or(ControllerState::NotFound)
}

/// The latest end among the runs whose record is missing or incomplete.
fn find_incomplete_end(result: &Result<JobSummary, JobError>) -> Option<Timestamp> {
    match result {
        Ok(summary) => (summary.iter_runs())
            .filter(|run| !run.has_complete_record())
            .filter_map(|run| run.end())
            .max(),
        Err(JobError::NoRecord { end, .. }) => Some(*end),
        Err(_) => None,
    }
}

/// Loads a running job as it is now, or a finished one once its records are complete or overdue. `on_wait` is called before each pause.
pub fn wait_for_job(
    site: &Site,
    id: JobId,
    detail: Detail,
    mode: WaitMode,
    mut on_wait: impl FnMut(),
) -> Result<JobSummary, JobError> {
    use ControllerState::{Active, ActiveWithCaller, Completing, Ended, Pending, Unreachable};
    let (timeout, until_final) = (mode.record_timeout(), mode == WaitMode::UntilFinal);
    let (started_at, mut last_active_at) = (Instant::now(), Instant::now());
    let mut job_exists = false;
    loop {
        let result = load_summary(site, id, detail, false);
        let is_unfinished = match &result {
            Ok(summary) => summary.is_unfinished,
            Err(JobError::NotFound(_) | JobError::Unfinished { .. }) => true,
            // An outage of slurmdbd does not end a wait that has begun.
            Err(JobError::Command(_)) => job_exists,
            Err(_) => false,
        };
        let may_requeue = until_final
            && (result.iter().flat_map(JobSummary::iter_runs)).any(|run| run.row.may_requeue());
        let state = (is_unfinished || may_requeue).then(|| query_controller(&site.slurm, id));
        let is_active = match state {
            Some(ActiveWithCaller) if until_final => return Err(JobError::WaitsForItself(id)),
            Some(Pending) if !until_final => return result,
            Some(Active | ActiveWithCaller) if !until_final => {
                match load_summary(site, id, detail, true) {
                    // slurmdbd has not learned yet that the job has started.
                    Err(JobError::NotFound(_)) => false,
                    Err(JobError::Unfinished { state, .. }) if state == "PENDING" => false,
                    result => return result,
                }
            }
            Some(Active | Pending | Completing) => until_final,
            Some(Unreachable) => until_final && job_exists,
            _ => false,
        };
        // The factor allows for a difference between the controller's clock and this one.
        let is_record_due = find_incomplete_end(&result)
            .is_some_and(|end| Timestamp::now().duration_since(end).unsigned_abs() < 2 * timeout);
        let is_row_due =
            is_unfinished && matches!(state, Some(Active | ActiveWithCaller | Completing | Ended));
        if is_active {
            last_active_at = Instant::now();
        } else if !is_record_due && !is_row_due || last_active_at.elapsed() >= timeout {
            return result;
        }
        job_exists = true;
        on_wait();
        let waited = if is_active {
            started_at
        } else {
            last_active_at
        }
        .elapsed();
        thread::sleep((waited / 5).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}
