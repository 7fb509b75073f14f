//! Why a call to a GPU failed.

use std::time::Duration;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot {operation}: {kind}")]
pub struct DeviceError {
    /// For example `set the power limit`.
    pub operation: String,
    pub kind: DeviceErrorKind,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DeviceErrorKind {
    #[error("the board or its driver does not support it")]
    Unsupported,
    #[error("no permission")]
    PermissionDenied,
    #[error("the driver rejects the value")]
    InvalidValue,
    /// The driver does not list the GPU for this process, as behind a job's device filter.
    #[error("the GPU is not visible to this process")]
    Hidden,
    #[error("the GPU is lost")]
    Lost,
    #[error("the driver did not answer within the deadline ({0:.1?} for this call)")]
    Timeout(Duration),
    /// Any other failure, in the backend's words.
    #[error("{0}")]
    Backend(String),
}

impl DeviceError {
    pub fn new(operation: impl Into<String>, kind: DeviceErrorKind) -> Self {
        Self {
            operation: operation.into(),
            kind,
        }
    }

    /// The driver rejected the call, so it had no effect.
    pub fn is_rejection(&self) -> bool {
        use DeviceErrorKind::{InvalidValue, PermissionDenied, Unsupported};
        matches!(self.kind, Unsupported | PermissionDenied | InvalidValue)
    }

    pub fn is_timeout(&self) -> bool {
        matches!(self.kind, DeviceErrorKind::Timeout(_))
    }
}
