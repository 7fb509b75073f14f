//! One Instinct GPU's capabilities and settings. Both dies of an MI250X are one device.

use std::io;
use std::path::PathBuf;

use gpupower_base::instinct::{self, Die, InstinctGpu, Model};
use gpupower_base::{Capabilities, ClockModes, Milliwatts, PowerRange, SettingKind, SettingValue};

use super::sysfs::{SysfsResultExt, allow_missing, read_text, write_command};
use super::telemetry::read_power;
use super::{clock, telemetry};
use crate::activity::Activity;
use crate::device::{Device, DeviceInfo, EnergyScope, GpuRef};
use crate::error::{DeviceError, DeviceErrorKind};
use crate::telemetry::{Telemetry, TelemetryFields};

pub(super) struct AmdDevice {
    id: GpuRef,
    gpu: InstinctGpu,
    /// One for each die, or none where the driver manages no power.
    hwmon_directories: Vec<PathBuf>,
}

impl AmdDevice {
    pub fn open(gpu: InstinctGpu, index: u32) -> Result<Self, DeviceError> {
        let uuid = (gpu.dies[0].read_uuid()).describe_failure("read the GPU's unique ID")?;
        let directories = gpu.dies.iter().map(Die::find_hwmon_directory).collect();
        let directories = allow_missing(directories).describe_failure("open the GPU")?;
        Ok(Self {
            id: GpuRef { uuid, index },
            hwmon_directories: directories.unwrap_or_default(),
            gpu,
        })
    }

    /// A missing file is a missing feature only for as long as the GPU itself is there.
    fn allow_unsupported<T>(
        &self,
        result: io::Result<T>,
        operation: &str,
    ) -> Result<Option<T>, DeviceError> {
        let value = allow_missing(result).describe_failure(operation)?;
        if value.is_none() && !self.gpu.dies.iter().all(|die| die.directory.exists()) {
            return Err(DeviceError::new(operation, DeviceErrorKind::Lost));
        }
        Ok(value)
    }

    fn get_hwmon_directory(&self, die: usize) -> io::Result<&PathBuf> {
        (self.hwmon_directories.get(die)).ok_or(io::Error::from_raw_os_error(libc::ENOENT))
    }

    /// `None` on a die without a cap of its own, whose files read 0.
    fn read_cap(&self, die: usize, name: &str) -> Result<Option<Milliwatts>, DeviceError> {
        let cap = (self.get_hwmon_directory(die)).and_then(|hwmon| read_power(hwmon, name));
        let cap = self.allow_unsupported(cap, "read the power limit")?;
        Ok(cap.filter(|cap| cap.0 > 0))
    }

    fn read_power_range(&self) -> Result<Option<PowerRange>, DeviceError> {
        let Some(default) = self.read_cap(0, "power1_cap_default")? else {
            return Ok(None);
        };
        let max = self.read_cap(0, "power1_cap_max")?.unwrap_or(default);
        Ok(Some(instinct::build_power_range(default, max)))
    }

    /// Two dies that cannot be shown to form one module count as partitions, too.
    fn count_partitions(&self) -> Result<u32, DeviceError> {
        if self.gpu.model.count_dies() == 2 {
            let has_cap = |die| Ok(self.read_cap(die, "power1_cap_default")?.is_some());
            let is_module = self.gpu.dies.len() == 2 && has_cap(0)? && !has_cap(1)?;
            return Ok(u32::from(!is_module));
        }
        let path = self.gpu.dies[0].directory.join("current_compute_partition");
        let mode = self.allow_unsupported(read_text(&path), "read the partition mode")?;
        Ok(match mode.as_deref() {
            None | Some("SPX") => 0,
            Some("DPX") => 2,
            Some("TPX") => 3,
            Some("QPX") => 4,
            Some("CPX") if self.gpu.model == Model::Mi300a => 6,
            Some("CPX") => 8,
            Some(_) => 1,
        })
    }

    fn read_clock_modes(&self) -> io::Result<ClockModes> {
        let first = clock::read_mode(&self.gpu.dies[0])?;
        let second = self.gpu.dies.get(1).map_or(Ok(first), clock::read_mode)?;
        Ok(ClockModes([first, second]))
    }
}

impl Device for AmdDevice {
    fn get_ref(&self) -> &GpuRef {
        &self.id
    }

    fn read_info(&self) -> Result<DeviceInfo, DeviceError> {
        Ok(DeviceInfo {
            name: self.gpu.model.get_name().to_owned(),
            minor: self.gpu.dies[0].render_minor,
            partition_count: self.count_partitions()?,
        })
    }

    fn read_capabilities(&self, kinds: &[SettingKind]) -> Result<Capabilities, DeviceError> {
        let mut capabilities = Capabilities {
            name: self.gpu.model.get_name().to_owned(),
            ..Capabilities::default()
        };
        if kinds.contains(&SettingKind::PowerLimit) {
            capabilities.power_range = self.read_power_range()?;
        }
        if kinds.contains(&SettingKind::GpuClock) {
            let range = clock::read_board_range(&self.gpu.dies[0]);
            if let Some(range) = self.allow_unsupported(range, "list the GPU clocks")? {
                capabilities.gpu_clocks = instinct::list_clock_steps(range.min, range.max);
                capabilities.max_gpu_clock = Some(range.max);
            }
        }
        Ok(capabilities)
    }

    fn read_setting(&self, kind: SettingKind) -> Result<Option<SettingValue>, DeviceError> {
        Ok(match kind {
            SettingKind::PowerLimit => self
                .read_cap(0, "power1_cap")?
                .map(SettingValue::PowerLimit),
            SettingKind::GpuClock => self
                .allow_unsupported(self.read_clock_modes(), "read the GPU clock")?
                .map(SettingValue::ClockModes),
            _ => None,
        })
    }

    fn read_effective_setting(
        &self,
        kind: SettingKind,
    ) -> Result<Option<SettingValue>, DeviceError> {
        self.read_setting(kind)
    }

    fn normalize_setting(&self, value: SettingValue) -> SettingValue {
        match value {
            // The driver truncates a cap to whole watts.
            SettingValue::PowerLimit(limit) => {
                SettingValue::PowerLimit(Milliwatts::from_watts(limit.0 / 1000))
            }
            SettingValue::GpuClock(range) => {
                SettingValue::ClockModes(ClockModes::from_lock(range.map(clock::separate_bounds)))
            }
            other => other,
        }
    }

    fn write_setting(&self, value: SettingValue) -> Result<(), DeviceError> {
        match value {
            SettingValue::PowerLimit(limit) => self
                .get_hwmon_directory(0)
                .and_then(|hwmon| {
                    write_command(&hwmon.join("power1_cap"), limit.0.saturating_mul(1000))
                })
                .describe_failure("set the power limit"),
            SettingValue::ClockModes(ClockModes(modes)) => (self.gpu.dies.iter().zip(modes))
                .try_for_each(|(die, mode)| clock::write_mode(die, mode))
                .describe_failure("set the GPU clock"),
            other => Err(DeviceError::new(
                format!("set the {}", other.get_kind()),
                DeviceErrorKind::Unsupported,
            )),
        }
    }

    fn read_telemetry(&self, fields: TelemetryFields) -> Telemetry {
        telemetry::read_telemetry(&self.gpu.dies, &self.hwmon_directories, fields)
    }

    fn read_energy_scope(&self) -> Result<EnergyScope, DeviceError> {
        // The scope of a counter in an unknown layout is unknown too.
        telemetry::read_metrics(&self.gpu.dies[0])?;
        Ok(match self.gpu.model {
            Model::Mi300a => EnergyScope::Module,
            _ => EnergyScope::Gpu,
        })
    }

    fn start_activity_interval(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// No measurement shows that the driver's activity counters follow a program's speed, so the
    /// controller gets none.
    fn read_activity(&self) -> Result<Activity, DeviceError> {
        let utilization_pct = telemetry::read_utilization_pct(&self.gpu.dies)
            .describe_failure("read the utilization")?;
        Ok(Activity {
            busy_share: f64::from(utilization_pct) / 100.0,
            counters: None,
        })
    }
}
