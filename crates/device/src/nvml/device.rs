//! One NVIDIA GPU's capabilities and settings.

use std::sync::OnceLock;
use std::time::{Duration, Instant};

use gpupower_base::{
    Capabilities, ClockRange, Megahertz, Milliwatts, PowerRange, SettingKind, SettingValue,
};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::enums::device::GpuLockedClocksSetting;

use super::activity::ActivitySampler;
use super::error::NvmlResultExt;
use super::{raw, telemetry};
use crate::activity::Activity;
use crate::device::{Device, DeviceInfo, EnergyScope, GpuRef};
use crate::error::{DeviceError, DeviceErrorKind};
use crate::telemetry::{Telemetry, TelemetryFields};

/// The driver refreshes the enforced power limit every 100 ms.
const ENFORCED_LIMIT_LAG: Duration = Duration::from_millis(250);

pub(super) struct NvmlDevice {
    id: GpuRef,
    handle: nvml_wrapper::Device<'static>,
    name: OnceLock<String>,
    power_range: OnceLock<Option<PowerRange>>,
    sampler: ActivitySampler,
}

fn get_or_read<T: Clone>(
    cache: &OnceLock<T>,
    read: impl FnOnce() -> Result<T, DeviceError>,
) -> Result<T, DeviceError> {
    let value = cache.get().cloned().map_or_else(read, Ok)?;
    Ok(cache.get_or_init(|| value).clone())
}

fn sort_clocks(clocks: Option<Vec<u32>>) -> Vec<Megahertz> {
    let mut clocks: Vec<_> = clocks.into_iter().flatten().map(Megahertz).collect();
    clocks.sort_unstable();
    clocks
}

impl NvmlDevice {
    pub fn open(nvml: &'static Nvml, index: u32) -> Result<Self, DeviceError> {
        let handle = nvml
            .device_by_index(index)
            .describe_failure("open the GPU")?;
        let uuid = handle.uuid().describe_failure("read the GPU's UUID")?;
        Ok(Self {
            id: GpuRef { uuid, index },
            handle,
            name: OnceLock::new(),
            power_range: OnceLock::new(),
            sampler: ActivitySampler::default(),
        })
    }

    fn read_name(&self) -> Result<String, DeviceError> {
        get_or_read(&self.name, || {
            self.handle.name().describe_failure("read the GPU's name")
        })
    }

    fn count_mig_instances(&self) -> Result<u32, DeviceError> {
        let mode = self
            .handle
            .mig_mode()
            .allow_unsupported("read the MIG mode")?;
        if mode.is_none_or(|mode| mode.current == 0) {
            return Ok(0);
        }
        let slots = 0..self.handle.mig_device_count().unwrap_or(0);
        Ok(slots
            .filter(|&slot| self.handle.mig_device_by_index(slot).is_ok())
            .count()
            .max(1) as u32)
    }

    fn read_power_range(&self) -> Result<Option<PowerRange>, DeviceError> {
        let read = || {
            let default = self.handle.power_management_limit_default()?;
            let range = self.handle.power_management_limit_constraints()?;
            let [min, default, max] =
                [range.min_limit, default, range.max_limit].map(|limit| Milliwatts(limit.into()));
            Ok(PowerRange { min, default, max })
        };
        get_or_read(&self.power_range, || {
            read().allow_unsupported("read the range of the power limit")
        })
    }

    fn read_power_limit(&self) -> Result<Option<Milliwatts>, DeviceError> {
        let limit = self
            .handle
            .power_management_limit()
            .allow_unsupported("read the power limit")?;
        Ok(limit.map(|limit| Milliwatts(limit.into())))
    }

    /// The lower of the requested limit and the BMC's. An enforced limit above the requested one
    /// is stale; one below it is stale or the BMC's, which only waiting can tell.
    fn read_effective_power_limit(&self) -> Result<Option<Milliwatts>, DeviceError> {
        let (requested, started) = (self.read_power_limit()?, Instant::now());
        loop {
            let enforced = self
                .handle
                .enforced_power_limit()
                .allow_unsupported("read the enforced power limit")?;
            match (enforced.map(|limit| Milliwatts(limit.into())), requested) {
                (Some(enforced), Some(requested))
                    if enforced < requested && started.elapsed() < ENFORCED_LIMIT_LAG =>
                {
                    std::thread::sleep(ENFORCED_LIMIT_LAG / 25);
                }
                (enforced, _) => return Ok(enforced.into_iter().chain(requested).min()),
            }
        }
    }

    fn read_workload_profile_masks(
        &self,
    ) -> Result<Option<raw::WorkloadProfileMasks>, DeviceError> {
        raw::read_workload_profile_masks(&self.handle)
            .allow_unsupported("read the workload profiles")
    }
}

impl Device for NvmlDevice {
    fn get_ref(&self) -> &GpuRef {
        &self.id
    }

    fn read_info(&self) -> Result<DeviceInfo, DeviceError> {
        Ok(DeviceInfo {
            minor: self
                .handle
                .minor_number()
                .describe_failure("read the GPU's minor number")?,
            name: self.read_name()?,
            partition_count: self.count_mig_instances()?,
        })
    }

    fn read_capabilities(&self, kinds: &[SettingKind]) -> Result<Capabilities, DeviceError> {
        let mut capabilities = Capabilities {
            name: self.read_name()?,
            ..Capabilities::default()
        };
        if kinds.contains(&SettingKind::PowerLimit) {
            capabilities.power_range = self.read_power_range()?;
        }
        if kinds.contains(&SettingKind::WorkloadProfiles) {
            let table = raw::list_workload_profiles(&self.handle)
                .allow_unsupported("list the workload profiles")?;
            capabilities.workload_profiles = table.unwrap_or_default();
        }
        if kinds.iter().any(|kind| kind.is_lock()) {
            capabilities.memory_clocks = sort_clocks(
                self.handle
                    .supported_memory_clocks()
                    .allow_unsupported("list the memory clocks")?,
            );
        }
        if kinds.contains(&SettingKind::GpuClock) {
            if let Some(memory_clock) = capabilities.memory_clocks.last() {
                let clocks = raw::list_graphics_clocks(&self.handle, memory_clock.0);
                capabilities.gpu_clocks =
                    sort_clocks(clocks.allow_unsupported("list the GPU clocks")?);
            }
            let read_max_clock = || {
                self.handle
                    .max_clock_info(Clock::Graphics)
                    .ok()
                    .map(Megahertz)
            };
            capabilities.max_gpu_clock = capabilities
                .gpu_clocks
                .last()
                .copied()
                .or_else(read_max_clock);
        }
        Ok(capabilities)
    }

    fn read_setting(&self, kind: SettingKind) -> Result<Option<SettingValue>, DeviceError> {
        Ok(match kind {
            SettingKind::PowerLimit => self.read_power_limit()?.map(SettingValue::PowerLimit),
            SettingKind::WorkloadProfiles => self
                .read_workload_profile_masks()?
                .map(|masks| SettingValue::WorkloadProfiles(masks.requested)),
            SettingKind::Persistence => self
                .handle
                .is_in_persistent_mode()
                .allow_unsupported("read the persistence mode")?
                .map(SettingValue::Persistence),
            SettingKind::GpuClock | SettingKind::MemoryClock => None,
        })
    }

    fn read_effective_setting(
        &self,
        kind: SettingKind,
    ) -> Result<Option<SettingValue>, DeviceError> {
        Ok(match kind {
            SettingKind::PowerLimit => self
                .read_effective_power_limit()?
                .map(SettingValue::PowerLimit),
            SettingKind::WorkloadProfiles => self
                .read_workload_profile_masks()?
                .map(|masks| SettingValue::WorkloadProfiles(masks.enforced)),
            _ => self.read_setting(kind)?,
        })
    }

    fn write_setting(&self, value: SettingValue) -> Result<(), DeviceError> {
        let mut handle = raw::clone_handle(&self.handle);
        match value {
            SettingValue::PowerLimit(limit) => handle
                .set_power_management_limit(limit.0.try_into().unwrap_or(u32::MAX))
                .describe_failure("set the power limit"),
            SettingValue::WorkloadProfiles(profiles) => {
                raw::request_workload_profiles(&handle, profiles)
                    .describe_failure("set the workload profiles")
            }
            SettingValue::GpuClock(Some(ClockRange { min, max })) => {
                let range = GpuLockedClocksSetting::Numeric {
                    min_clock_mhz: min.0,
                    max_clock_mhz: max.0,
                };
                handle
                    .set_gpu_locked_clocks(range)
                    .describe_failure("lock the GPU clock")
            }
            SettingValue::GpuClock(None) => handle
                .reset_gpu_locked_clocks()
                .describe_failure("unlock the GPU clock"),
            SettingValue::MemoryClock(Some(clock)) => handle
                .set_mem_locked_clocks(clock.0, clock.0)
                .describe_failure("lock the memory clock"),
            SettingValue::MemoryClock(None) => handle
                .reset_mem_locked_clocks()
                .describe_failure("unlock the memory clock"),
            SettingValue::Persistence(enabled) => handle
                .set_persistent(enabled)
                .describe_failure("set the persistence mode"),
            SettingValue::ClockModes(_) => Err(DeviceError::new(
                "set the performance level",
                DeviceErrorKind::Unsupported,
            )),
        }
    }

    fn read_telemetry(&self, fields: TelemetryFields) -> Telemetry {
        telemetry::read_telemetry(&self.handle, fields)
    }

    fn read_energy_scope(&self) -> Result<EnergyScope, DeviceError> {
        telemetry::read_energy_scope(&self.handle, &self.read_name()?)
    }

    fn start_activity_interval(&self) -> Result<(), DeviceError> {
        self.sampler.start_interval(&self.handle)
    }

    fn read_activity(&self) -> Result<Activity, DeviceError> {
        self.sampler.read_activity(&self.handle)
    }
}
