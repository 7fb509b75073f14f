//! A driver call can hang, so each one runs on a worker thread that can be abandoned.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use gpupower_base::{Capabilities, SettingKind, SettingValue};

use crate::activity::Activity;
use crate::device::{Device, DeviceInfo, EnergyScope, GpuRef};
use crate::error::{DeviceError, DeviceErrorKind};
use crate::telemetry::{Telemetry, TelemetryFields};

#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    /// For loading the driver's library, which takes seconds for each GPU without persistence.
    pub initialization: Duration,
    pub call: Duration,
    /// No call waits beyond this.
    pub deadline: Option<Instant>,
}

impl Timeouts {
    /// `timeout`, shortened so that it ends by the deadline.
    pub fn clamp_timeout(&self, timeout: Duration) -> Duration {
        self.deadline.map_or(timeout, |deadline| {
            deadline
                .saturating_duration_since(Instant::now())
                .min(timeout)
        })
    }
}

type Task = Box<dyn FnOnce() + Send>;

/// Runs calls on one thread, which it replaces when a call times out.
#[derive(Default)]
pub(crate) struct Worker(Mutex<Option<mpsc::Sender<Task>>>);

impl Worker {
    pub fn run_call<T: Send + 'static>(
        &self,
        timeout: Duration,
        describe_operation: impl FnOnce() -> String,
        call: impl FnOnce() -> Result<T, DeviceError> + Send + 'static,
    ) -> Result<T, DeviceError> {
        let mut tasks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (sender, receiver) = mpsc::sync_channel(1);
        // A call must not start when its caller cannot wait for its result.
        if !timeout.is_zero() {
            let tasks = tasks.get_or_insert_with(|| {
                let (tasks, queue) = mpsc::channel::<Task>();
                thread::spawn(move || queue.into_iter().for_each(|task| task()));
                tasks
            });
            let _ = tasks.send(Box::new(move || drop(sender.send(call()))));
        }
        receiver.recv_timeout(timeout).unwrap_or_else(|_| {
            *tasks = None;
            Err(DeviceError::new(
                describe_operation(),
                DeviceErrorKind::Timeout(timeout),
            ))
        })
    }
}

/// Calls that share a code path in the driver, and so tend to hang together.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CallGroup {
    Info,
    /// With the kind, where only one was requested.
    Capabilities(Option<SettingKind>),
    Setting(SettingKind),
    EffectiveSetting(SettingKind),
    /// One group for all fields, so that a hanging counter costs a restore one timeout at most.
    Telemetry,
    Activity,
}

impl CallGroup {
    fn describe_object(self) -> String {
        match self {
            Self::Info => "GPU's identity".to_owned(),
            Self::Capabilities(_) => "GPU's capabilities".to_owned(),
            Self::Setting(kind) => kind.to_string(),
            Self::EffectiveSetting(kind) => format!("effective {kind}"),
            Self::Telemetry => "GPU's counters".to_owned(),
            Self::Activity => "GPU's activity".to_owned(),
        }
    }
}

/// Gives each call its own timeout, so that one hanging setting does not block the others.
pub(crate) struct TimeoutDevice {
    device: Arc<dyn Device>,
    worker: Worker,
    timeouts: Timeouts,
    /// An abandoned call may still take effect, so later calls of its group fail at once with the
    /// same error.
    abandoned: Mutex<BTreeMap<CallGroup, DeviceError>>,
}

impl TimeoutDevice {
    pub fn new(device: Arc<dyn Device>, worker: Worker, timeouts: Timeouts) -> Self {
        Self {
            device,
            worker,
            timeouts,
            abandoned: Mutex::default(),
        }
    }

    fn run_call<T: Send + 'static>(
        &self,
        verb: &str,
        group: CallGroup,
        call: impl FnOnce(&dyn Device) -> Result<T, DeviceError> + Send + 'static,
    ) -> Result<T, DeviceError> {
        let mut abandoned = self
            .abandoned
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(error) = abandoned.get(&group) {
            return Err(error.clone());
        }
        let device = Arc::clone(&self.device);
        let describe = || format!("{verb} the {}", group.describe_object());
        let timeout = self.timeouts.clamp_timeout(self.timeouts.call);
        let result = self
            .worker
            .run_call(timeout, describe, move || call(&*device));
        if let Err(error) = &result
            && error.is_timeout()
        {
            abandoned.insert(group, error.clone());
        }
        result
    }
}

impl Device for TimeoutDevice {
    fn get_ref(&self) -> &GpuRef {
        self.device.get_ref()
    }

    fn read_info(&self) -> Result<DeviceInfo, DeviceError> {
        self.run_call("read", CallGroup::Info, |device| device.read_info())
    }

    fn read_capabilities(&self, kinds: &[SettingKind]) -> Result<Capabilities, DeviceError> {
        let kinds = kinds.to_vec();
        let group = CallGroup::Capabilities(kinds.first().copied().filter(|_| kinds.len() == 1));
        self.run_call("read", group, move |device| {
            device.read_capabilities(&kinds)
        })
    }

    fn read_setting(&self, kind: SettingKind) -> Result<Option<SettingValue>, DeviceError> {
        self.run_call("read", CallGroup::Setting(kind), move |device| {
            device.read_setting(kind)
        })
    }

    fn read_effective_setting(
        &self,
        kind: SettingKind,
    ) -> Result<Option<SettingValue>, DeviceError> {
        self.run_call("read", CallGroup::EffectiveSetting(kind), move |device| {
            device.read_effective_setting(kind)
        })
    }

    fn normalize_setting(&self, value: SettingValue) -> SettingValue {
        self.device.normalize_setting(value)
    }

    fn write_setting(&self, value: SettingValue) -> Result<(), DeviceError> {
        self.run_call("set", CallGroup::Setting(value.get_kind()), move |device| {
            device.write_setting(value)
        })
    }

    fn read_telemetry(&self, fields: TelemetryFields) -> Telemetry {
        let result = self.run_call("read", CallGroup::Telemetry, move |device| {
            Ok(device.read_telemetry(fields))
        });
        result.unwrap_or_else(|error| {
            log::warn!("{}: {error}", self.get_ref().uuid);
            Telemetry {
                error: Some(error),
                ..Telemetry::default()
            }
        })
    }

    fn read_energy_scope(&self) -> Result<EnergyScope, DeviceError> {
        self.run_call("read", CallGroup::Telemetry, |device| {
            device.read_energy_scope()
        })
    }

    fn start_activity_interval(&self) -> Result<(), DeviceError> {
        self.run_call("sample", CallGroup::Activity, |device| {
            device.start_activity_interval()
        })
    }

    fn read_activity(&self) -> Result<Activity, DeviceError> {
        self.run_call("sample", CallGroup::Activity, |device| {
            device.read_activity()
        })
    }
}
