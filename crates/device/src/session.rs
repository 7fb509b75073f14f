//! A process's connection to the GPU driver. Every call through it has a timeout.

use std::path::Path;
use std::sync::Arc;

use crate::amdgpu::AmdBackend;
use crate::device::{Backend, Device, GpuRef};
use crate::error::{DeviceError, DeviceErrorKind};
use crate::nvml::NvmlBackend;
use crate::timeout::{TimeoutDevice, Timeouts, Worker};

/// The driver stays open until the process exits: closing it is slow and can hang on a lost GPU.
#[derive(Clone)]
pub struct Session {
    backend: Arc<dyn Backend>,
    timeouts: Timeouts,
}

impl Session {
    /// Uses amdgpu on a node with Instinct GPUs, and otherwise loads `nvml_library`.
    pub fn open(nvml_library: &Path, timeouts: Timeouts) -> Result<Self, DeviceError> {
        if let Some(backend) = AmdBackend::open() {
            return Ok(Self::new(Arc::new(backend), timeouts));
        }
        let (library, timeout) = (
            nvml_library.to_owned(),
            timeouts.clamp_timeout(timeouts.initialization),
        );
        let backend = Worker::default().run_call(
            timeout,
            || "start NVML".to_owned(),
            move || NvmlBackend::open(&library),
        )?;
        Ok(Self::new(Arc::new(backend), timeouts))
    }

    pub fn new(backend: Arc<dyn Backend>, timeouts: Timeouts) -> Self {
        Self { backend, timeouts }
    }

    /// The same connection under other timeouts.
    pub fn with_timeouts(&self, timeouts: Timeouts) -> Self {
        Self::new(Arc::clone(&self.backend), timeouts)
    }

    fn run_call<T: Send + 'static>(
        &self,
        worker: &Worker,
        operation: &str,
        call: impl FnOnce(&dyn Backend) -> Result<T, DeviceError> + Send + 'static,
    ) -> Result<T, DeviceError> {
        let (backend, timeout) = (
            Arc::clone(&self.backend),
            self.timeouts.clamp_timeout(self.timeouts.call),
        );
        worker.run_call(timeout, || operation.to_owned(), move || call(&*backend))
    }

    pub fn read_driver_version(&self) -> Result<String, DeviceError> {
        self.run_call(&Worker::default(), "read the driver version", |backend| {
            backend.read_driver_version()
        })
    }

    /// Counts the GPUs that this process can see.
    pub fn count_devices(&self) -> Result<u32, DeviceError> {
        self.run_call(&Worker::default(), "count the GPUs", |backend| {
            backend.count_devices()
        })
    }

    pub fn open_device(&self, index: u32) -> Result<Box<dyn Device>, DeviceError> {
        let worker = Worker::default();
        let device = self.run_call(&worker, "open the GPU", move |backend| {
            backend.open_device(index)
        })?;
        Ok(Box::new(TimeoutDevice::new(device, worker, self.timeouts)))
    }

    /// Searches by index, since NVML's look-up by UUID fails when any other GPU is lost.
    /// The error is `Hidden` when every listed GPU answers and none is `gpu`.
    pub fn find_device(&self, gpu: &GpuRef) -> Result<Box<dyn Device>, DeviceError> {
        let is_match = |result: &Result<Box<dyn Device>, _>| {
            result
                .as_ref()
                .is_ok_and(|device| device.get_ref().uuid == gpu.uuid)
        };
        let at_last_index = self.open_device(gpu.index);
        if is_match(&at_last_index) {
            return at_last_index;
        }
        let count = self.count_devices()?;
        let mut error = at_last_index.err().filter(|_| gpu.index < count);
        for index in (0..count).filter(|&index| index != gpu.index) {
            match self.open_device(index) {
                found if is_match(&found) => return found,
                other => error = error.or(other.err()),
            }
        }
        Err(error.unwrap_or_else(|| DeviceError::new("find the GPU", DeviceErrorKind::Hidden)))
    }
}
