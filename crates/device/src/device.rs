//! What a GPU vendor's backend implements.

use std::sync::Arc;

use gpupower_base::{Capabilities, SettingKind, SettingValue};
use serde::{Deserialize, Serialize};

use crate::activity::Activity;
use crate::error::DeviceError;
use crate::telemetry::{Telemetry, TelemetryFields};

/// A GPU's identity, and the index at which the driver listed it last.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuRef {
    pub uuid: String,
    pub index: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceInfo {
    pub name: String,
    /// The minor number of its device file.
    pub minor: u32,
    /// 0 for a whole GPU; at least 1 for a partitioned one, as under MIG or AMD's CPX.
    pub partition_count: u32,
}

/// What a GPU's energy counter measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EnergyScope {
    Gpu,
    /// A module that also holds a CPU and its memory.
    Module,
    /// Such a module with a second GPU, whose counter reports the same energy.
    SharedModule,
}

/// One GPU. A call can take milliseconds, so callers select the kinds and fields that they need.
pub trait Device: Send + Sync {
    fn get_ref(&self) -> &GpuRef;

    fn read_info(&self) -> Result<DeviceInfo, DeviceError>;

    /// The board's name, and its capabilities for `kinds`.
    fn read_capabilities(&self, kinds: &[SettingKind]) -> Result<Capabilities, DeviceError>;

    /// The value that software requested, which is the one to save and restore.
    /// `None` where the board lacks the setting or cannot read it back.
    fn read_setting(&self, kind: SettingKind) -> Result<Option<SettingValue>, DeviceError>;

    /// The value in effect after the driver's arbitration and any out-of-band limit.
    fn read_effective_setting(
        &self,
        kind: SettingKind,
    ) -> Result<Option<SettingValue>, DeviceError>;

    /// What `read_setting` gives once `value` is written. It makes no driver call.
    fn normalize_setting(&self, value: SettingValue) -> SettingValue {
        value
    }

    /// Only `converge` may call this, after the journal has the value.
    fn write_setting(&self, value: SettingValue) -> Result<(), DeviceError>;

    /// A field that was not selected or cannot be read is `None`.
    fn read_telemetry(&self, fields: TelemetryFields) -> Telemetry;

    /// May take about a second on a board that is part of a module.
    fn read_energy_scope(&self) -> Result<EnergyScope, DeviceError>;

    /// Starts the interval that the next `read_activity` covers.
    fn start_activity_interval(&self) -> Result<(), DeviceError>;

    /// The GPU's activity since the previous call of this or of `start_activity_interval`.
    fn read_activity(&self) -> Result<Activity, DeviceError>;
}

/// A vendor's driver.
pub trait Backend: Send + Sync {
    fn read_driver_version(&self) -> Result<String, DeviceError>;

    fn count_devices(&self) -> Result<u32, DeviceError>;

    fn open_device(&self, index: u32) -> Result<Arc<dyn Device>, DeviceError>;
}
