//! From NVML's errors to `DeviceError`.

use nvml_wrapper::error::NvmlError;

use crate::error::{DeviceError, DeviceErrorKind};

pub(super) trait NvmlResultExt<T>: Sized {
    fn describe_failure(self, operation: &str) -> Result<T, DeviceError>;

    /// As `describe_failure`, with `None` where the board or driver lacks the feature.
    fn allow_unsupported(self, operation: &str) -> Result<Option<T>, DeviceError> {
        match self.describe_failure(operation) {
            Err(error) if error.kind == DeviceErrorKind::Unsupported => Ok(None),
            other => other.map(Some),
        }
    }
}

impl<T> NvmlResultExt<T> for Result<T, NvmlError> {
    fn describe_failure(self, operation: &str) -> Result<T, DeviceError> {
        use DeviceErrorKind::{Backend, InvalidValue, Lost, PermissionDenied, Unsupported};
        self.map_err(|error| {
            let kind = match error {
                NvmlError::NotSupported
                | NvmlError::FunctionNotFound
                | NvmlError::FailedToLoadSymbol(_) => Unsupported,
                NvmlError::NoPermission => PermissionDenied,
                NvmlError::InvalidArg => InvalidValue,
                NvmlError::GpuLost => Lost,
                NvmlError::LibRmVersionMismatch => {
                    Backend("driver and library versions mismatch".to_owned())
                }
                NvmlError::LibloadingError(error) => Backend(error.to_string()),
                NvmlError::UnexpectedVariant(code) => Backend(format!("NVML error {code}")),
                other => Backend(other.to_string()),
            };
            DeviceError::new(operation, kind)
        })
    }
}
