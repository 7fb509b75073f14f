//! The outcome of one job step under one `--power-profile` value.

use std::process::ExitStatus;

use gpupower_base::{GpuSettings, Status};
use serde::Serialize;

/// Aggregated over the step's nodes.
#[derive(Clone, Copy, Debug)]
pub struct StepMeasurement {
    pub node_count: usize,
    pub gpu_count: u32,
    pub seconds: f64,
    /// `None` if the energy of any GPU is missing.
    pub joules: Option<f64>,
    /// The whole nodes' energy, if every node measured it.
    pub node_joules: Option<f64>,
    pub effective: GpuSettings,
    pub status: Status,
    /// Work per second, from the program's output.
    pub throughput: Option<f64>,
}

/// The strings are copied from the step's output for display, and are never interpreted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RunFailure {
    /// srun or a node refused the profile, or could not apply it.
    #[error("{}", message.as_deref().unwrap_or("the profile was not applied"))]
    NotApplied { message: Option<String> },
    #[error("{}{}", describe_exit(*status), format_detail(last_line))]
    Exit {
        status: ExitStatus,
        last_line: Option<String>,
    },
    #[error(
        "no node measured the step: the job has no GPU, or gpupower is off on its nodes{}",
        format_detail(message)
    )]
    NotMeasured { message: Option<String> },
    /// The step did not run under its own settings throughout.
    #[error("{}", describe_status(*.0))]
    Disturbed(Status),
    #[error("only {reported} of {expected} GPUs reported")]
    MissingGpus { reported: u32, expected: u32 },
    #[error("no valid energy reading ({0})")]
    InvalidEnergy(Status),
    #[error("the run was shorter than the update interval of the energy counter")]
    TooShort,
    #[error("--throughput found no positive number in the output")]
    MissingThroughput,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, thiserror::Error)]
#[serde(rename_all = "kebab-case")]
pub enum StopReason {
    #[error("interrupted")]
    Interrupted,
    #[error("the budget or the allocation ended")]
    OutOfTime,
}

pub enum StepOutcome {
    Finished(Result<StepMeasurement, RunFailure>),
    Stopped(StopReason),
}

pub(super) fn describe_status(status: Status) -> String {
    let meanings: Vec<&str> = (status.describe_flags().map(|(_, meaning)| meaning)).collect();
    meanings.join("; ")
}

fn describe_exit(status: ExitStatus) -> String {
    (status.code()).map_or_else(|| "killed".into(), |code| format!("exit status {code}"))
}

fn format_detail(detail: &Option<String>) -> String {
    (detail.as_ref()).map_or_else(String::new, |detail| format!(": {detail}"))
}
