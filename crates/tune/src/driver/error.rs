//! Errors that end a search. A single failed run is a [`RunFailure`] instead.

use std::io;
use std::path::PathBuf;

use gpupower_base::Status;
use gpupower_profiles::CatalogError;

use super::step::{RunFailure, StopReason, describe_status};

#[derive(Debug, thiserror::Error)]
pub enum TuneError {
    #[error("cannot write {}", path.display())]
    Write { path: PathBuf, source: io::Error },
    #[error("cannot read {}", path.display())]
    Read { path: PathBuf, source: io::Error },
    #[error("cannot run {program}")]
    Subprocess {
        program: &'static str,
        source: io::Error,
    },
    #[error("cannot install the signal handlers")]
    SignalHandler(#[source] io::Error),
    #[error("{}:{line_number}: the #SBATCH line has an unclosed quote", path.display())]
    InvalidDirective { path: PathBuf, line_number: usize },
    #[error(transparent)]
    Catalog(#[from] CatalogError),
    #[error(
        "profile {0} tunes itself, so it cannot be the baseline; give --baseline a profile without max_slowdown"
    )]
    SelfTuningBaseline(String),
    #[error("{0} before the first run")]
    Stopped(StopReason),
    #[error("cannot run the baseline: {0}")]
    BaselineFailed(RunFailure),
    #[error("cannot measure the job's energy: {}", describe_status(*.0))]
    EnergyUnavailable(Status),
    #[error("nothing to compare with the baseline: {0}")]
    AllSettingsFailed(RunFailure),
    #[error("nothing to compare with the baseline: no setting changes these GPUs")]
    NoDistinctSetting,
}
