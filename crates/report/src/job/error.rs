//! Why a job has no summary, or an incomplete one.

use gpupower_base::process::CommandError;
use gpupower_node::live::LiveError;
use jiff::Timestamp;

use super::id::JobId;
use crate::row::InvalidRows;

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("sacct shows no job {0}: it does not exist, has been purged, or is not yours to see")]
    NotFound(JobId),
    #[error("job {id} is still {}: its energy is recorded when it ends; add --wait to wait for that", state.to_lowercase())]
    Unfinished { id: JobId, state: String },
    #[error("job {id} is still running, and its nodes did not report: {error}")]
    NotMeasured { id: JobId, error: LiveError },
    #[error(transparent)]
    Local(LiveError),
    #[error("--local needs the job's plain number, sacct's JobIDRaw, not {0}")]
    NotRawId(JobId),
    #[error("job {0} never started, so it has no energy record")]
    NeverStarted(JobId),
    #[error("job {0} had no GPUs, so it has no energy record")]
    NoGpus(JobId),
    #[error(
        "job {id} has no record: gpupower was not on its nodes, or they have not published it yet"
    )]
    NoRecord { id: JobId, end: Timestamp },
    #[error("--wait would never return inside job {0} itself")]
    WaitsForItself(JobId),
    #[error(transparent)]
    InvalidRows(#[from] InvalidRows),
    #[error(transparent)]
    Command(#[from] CommandError),
}

/// What a reader must know that the total's `status` does not say.
#[derive(Debug, thiserror::Error)]
pub enum JobNote {
    #[error("The detail cannot be read: {0}")]
    LogUnreadable(CommandError),
    #[error(
        "The detail of nodes and GPUs has been purged from Slurm's transaction log; the total is not affected."
    )]
    DetailPurged,
    #[error("The detail of {0} nodes did not fit in the record; the total includes them.")]
    DetailOmitted(u32),
    #[error("The sum lacks {missing} of {total} runs: no record.")]
    RunsWithoutRecord { missing: usize, total: usize },
    #[error(
        "The job has not finished: the sum lacks the runs that are pending or were not measured."
    )]
    Unfinished,
    #[error("The job is running: these figures are those so far.")]
    Live,
    #[error("They cover this node only, and the present run.")]
    LocalOnly,
    #[error("A running part of the job did not report: {0}")]
    NotMeasured(LiveError),
    #[error("The sum may lack runs: {0}.")]
    InvalidRows(InvalidRows),
}
