//! Why a GPU differs from its plan.

use std::io;

use gpupower_base::{SettingValue, WorkloadProfileSet, wpps};
use gpupower_device::DeviceError;

#[derive(Debug, thiserror::Error)]
pub enum ControlError {
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error("{0}; the settings may not hold")]
    PersistenceNotEnabled(DeviceError),
    #[error("the {} reads {actual} after setting {expected}", expected.get_kind())]
    ReadBackMismatch {
        expected: SettingValue,
        actual: SettingValue,
    },
    #[error("the driver does not enforce WPPS {}", wpps::format_names(*.0))]
    WorkloadProfilesNotEnforced(WorkloadProfileSet),
    #[error("the board's power limit cannot be set")]
    PowerLimitUnsupported,
    #[error("cannot write the journal: {0}")]
    JournalWrite(io::Error),
    #[error("cannot lock the journal: {0}")]
    JournalLock(io::Error),
    #[error(
        "its journal is unreadable and the {} {current} differs from the default {default}; \
         set it with nvidia-smi or amd-smi, then run `gpupower restore --accept`",
        current.get_kind()
    )]
    BaselineUnknown {
        current: SettingValue,
        default: SettingValue,
    },
}
