//! The errors of work on one GPU, and of work on the node as a whole.

use std::io;

use gpupower_base::process::CommandError;
use gpupower_config::Mode;
use gpupower_control::ControlError;
use gpupower_device::{DeviceError, DeviceErrorKind};
use gpupower_profiles::ConfigError;

#[derive(Debug, thiserror::Error)]
pub enum GpuError {
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Control(Vec<ControlError>),
}

impl From<ControlError> for GpuError {
    fn from(error: ControlError) -> Self {
        Self::Control(vec![error])
    }
}

impl GpuError {
    /// The GPU may be in perfect order, behind a job's device filter.
    pub fn is_hidden(&self) -> bool {
        matches!(self, Self::Device(error) if error.kind == DeviceErrorKind::Hidden)
    }
}

#[derive(Debug, thiserror::Error)]
pub enum NodeError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error("{command} needs mode = \"enforce\", and this node's mode is \"{mode}\"")]
    NotEnforcing { command: &'static str, mode: Mode },
    #[error("this node has no GPU")]
    NoGpus,
    #[error("cannot tell whether the node has jobs: {0}")]
    JobsUnknown(CommandError),
    #[error("the node has jobs ({0}); drain it and let them end")]
    HasJobs(String),
    #[error("a site limit or window holds the GPUs; run self-test when it has ended")]
    IsLimited,
}
