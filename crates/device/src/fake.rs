//! An in-process GPU for unit tests. It records every write and can fail or hang on any setting.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use gpupower_base::{
    Capabilities, ClockModes, Megahertz, Millijoules, Milliwatts, PowerRange, SettingKind,
    SettingValue, WorkloadProfileInfo, WorkloadProfileSet,
};

use crate::activity::Activity;
use crate::device::{Backend, Device, DeviceInfo, EnergyScope, GpuRef};
use crate::error::{DeviceError, DeviceErrorKind};
use crate::session::Session;
use crate::telemetry::{Telemetry, TelemetryFields};
use crate::timeout::Timeouts;

#[derive(Clone, Debug)]
pub enum Fault {
    FailReads(DeviceErrorKind),
    FailWrites(DeviceErrorKind),
    /// A write reports success and has no effect.
    IgnoreWrites,
    /// Every call on the setting blocks forever.
    Hang,
}

pub struct FakeState {
    pub capabilities: Capabilities,
    pub settings: BTreeMap<SettingKind, SettingValue>,
    pub telemetry: Telemetry,
    pub activity: Activity,
    pub energy_scope: EnergyScope,
    pub faults: BTreeMap<SettingKind, Fault>,
    /// The backend does not list it.
    pub is_hidden: bool,
    /// The backend lists it and cannot open it.
    pub is_lost: bool,
    writes: Vec<SettingValue>,
}

pub struct FakeDevice {
    id: GpuRef,
    state: Mutex<FakeState>,
}

impl FakeDevice {
    /// A 700 W board in persistence mode, with clock steps and workload profiles 1 and 7.
    pub fn new(index: u32) -> Arc<Self> {
        let [min, default] = [200, 700].map(Milliwatts::from_watts);
        let describe_profile = |id| WorkloadProfileInfo {
            id,
            priority: id.into(),
            conflicts: WorkloadProfileSet::default(),
        };
        let state = FakeState {
            capabilities: Capabilities {
                name: "Fake GPU".to_owned(),
                power_range: Some(PowerRange {
                    min,
                    default,
                    max: default,
                }),
                gpu_clocks: (345..=1980).step_by(15).map(Megahertz).collect(),
                max_gpu_clock: Some(Megahertz(1980)),
                memory_clocks: vec![Megahertz(1593), Megahertz(2619)],
                workload_profiles: [1, 7].map(describe_profile).to_vec(),
            },
            settings: [
                SettingValue::PowerLimit(default),
                SettingValue::WorkloadProfiles(WorkloadProfileSet::default()),
                SettingValue::Persistence(true),
            ]
            .map(|value| (value.get_kind(), value))
            .into(),
            telemetry: Telemetry {
                energy: Some(Millijoules(1000)),
                ..Telemetry::default()
            },
            activity: Activity::default(),
            energy_scope: EnergyScope::Gpu,
            faults: BTreeMap::new(),
            is_hidden: false,
            is_lost: false,
            writes: Vec::new(),
        };
        Arc::new(Self {
            id: GpuRef {
                uuid: format!("GPU-fake-{index}"),
                index,
            },
            state: Mutex::new(state),
        })
    }

    pub fn lock_state(&self) -> MutexGuard<'_, FakeState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Changes a setting as another program would.
    pub fn set_externally(&self, value: SettingValue) {
        self.lock_state().settings.insert(value.get_kind(), value);
    }

    /// Makes calls on the setting `kind` fail, or with `None` succeed again.
    pub fn set_fault(&self, kind: SettingKind, fault: Option<Fault>) {
        let mut state = self.lock_state();
        state.faults.remove(&kind);
        state.faults.extend(fault.map(|fault| (kind, fault)));
    }

    /// The writes since the previous call, one to a line.
    pub fn take_writes(&self) -> String {
        let writes = std::mem::take(&mut self.lock_state().writes);
        writes
            .iter()
            .map(|value| format!("{} = {value}\n", value.get_kind()))
            .collect()
    }

    /// Once a test has set `SettingValue::ClockModes`, the GPU clock is readable as on AMD.
    fn has_clock_modes(&self) -> bool {
        let clock = self
            .lock_state()
            .settings
            .get(&SettingKind::GpuClock)
            .copied();
        matches!(clock, Some(SettingValue::ClockModes(_)))
    }

    fn inject_fault(&self, kind: SettingKind, is_write: bool) -> Result<(), DeviceError> {
        let fault = self.lock_state().faults.get(&kind).cloned();
        match fault {
            Some(Fault::Hang) => loop {
                std::thread::park();
            },
            Some(Fault::FailReads(error)) if !is_write => {
                Err(DeviceError::new(format!("read the {kind}"), error))
            }
            Some(Fault::FailWrites(error)) if is_write => {
                Err(DeviceError::new(format!("set the {kind}"), error))
            }
            _ => Ok(()),
        }
    }
}

impl Device for FakeDevice {
    fn get_ref(&self) -> &GpuRef {
        &self.id
    }

    fn read_info(&self) -> Result<DeviceInfo, DeviceError> {
        Ok(DeviceInfo {
            name: self.lock_state().capabilities.name.clone(),
            minor: self.id.index,
            partition_count: 0,
        })
    }

    fn read_capabilities(&self, _: &[SettingKind]) -> Result<Capabilities, DeviceError> {
        Ok(self.lock_state().capabilities.clone())
    }

    fn read_setting(&self, kind: SettingKind) -> Result<Option<SettingValue>, DeviceError> {
        if kind.is_lock() && !(kind == SettingKind::GpuClock && self.has_clock_modes()) {
            return Ok(None);
        }
        self.inject_fault(kind, false)?;
        Ok(self.lock_state().settings.get(&kind).copied())
    }

    fn normalize_setting(&self, value: SettingValue) -> SettingValue {
        match value {
            SettingValue::GpuClock(range) if self.has_clock_modes() => {
                SettingValue::ClockModes(ClockModes::from_lock(range))
            }
            other => other,
        }
    }

    fn read_effective_setting(
        &self,
        kind: SettingKind,
    ) -> Result<Option<SettingValue>, DeviceError> {
        self.read_setting(kind)
    }

    fn write_setting(&self, value: SettingValue) -> Result<(), DeviceError> {
        self.inject_fault(value.get_kind(), true)?;
        let mut state = self.lock_state();
        state.writes.push(value);
        if !matches!(
            state.faults.get(&value.get_kind()),
            Some(Fault::IgnoreWrites)
        ) {
            state.settings.insert(value.get_kind(), value);
        }
        // As on a Grace module, whose handle this invalidates.
        if value == SettingValue::Persistence(false) {
            state.telemetry = Telemetry::default();
        }
        Ok(())
    }

    fn read_telemetry(&self, _: TelemetryFields) -> Telemetry {
        self.lock_state().telemetry.clone()
    }

    fn read_energy_scope(&self) -> Result<EnergyScope, DeviceError> {
        Ok(self.lock_state().energy_scope)
    }

    fn start_activity_interval(&self) -> Result<(), DeviceError> {
        Ok(())
    }

    fn read_activity(&self) -> Result<Activity, DeviceError> {
        Ok(self.lock_state().activity)
    }
}

/// Lists the devices that are not hidden, renumbered as under a device filter.
pub struct FakeBackend(pub Vec<Arc<FakeDevice>>);

impl FakeBackend {
    /// A session on `devices`, with `timeout` for each call and no deadline.
    pub fn open_session(devices: &[Arc<FakeDevice>], timeout: Duration) -> Session {
        let timeouts = Timeouts {
            initialization: timeout,
            call: timeout,
            deadline: None,
        };
        Session::new(Arc::new(Self(devices.to_vec())), timeouts)
    }

    fn list_visible_devices(&self) -> impl Iterator<Item = &Arc<FakeDevice>> {
        self.0
            .iter()
            .filter(|device| !device.lock_state().is_hidden)
    }
}

impl Backend for FakeBackend {
    fn read_driver_version(&self) -> Result<String, DeviceError> {
        Ok("fake".to_owned())
    }

    fn count_devices(&self) -> Result<u32, DeviceError> {
        Ok(self.list_visible_devices().count() as u32)
    }

    fn open_device(&self, index: u32) -> Result<Arc<dyn Device>, DeviceError> {
        match self.list_visible_devices().nth(index as usize) {
            Some(device) if device.lock_state().is_lost => {
                Err(DeviceError::new("open the GPU", DeviceErrorKind::Lost))
            }
            Some(device) => Ok(device.clone()),
            None => Err(DeviceError::new(
                "open the GPU",
                DeviceErrorKind::InvalidValue,
            )),
        }
    }
}
