//! The backend for NVIDIA GPUs.

mod activity;
mod device;
mod error;
mod raw;
mod telemetry;

use std::path::Path;
use std::sync::Arc;

use nvml_wrapper::Nvml;

use self::device::NvmlDevice;
use self::error::NvmlResultExt;
use crate::device::{Backend, Device};
use crate::error::DeviceError;

/// Never shut down, since an abandoned call may still be using the library.
pub(crate) struct NvmlBackend(&'static Nvml);

impl NvmlBackend {
    pub fn open(library: &Path) -> Result<Self, DeviceError> {
        let nvml = Nvml::builder()
            .lib_path(library.as_os_str())
            .init()
            .describe_failure("start NVML")?;
        Ok(Self(Box::leak(Box::new(nvml))))
    }
}

impl Backend for NvmlBackend {
    fn read_driver_version(&self) -> Result<String, DeviceError> {
        self.0
            .sys_driver_version()
            .describe_failure("read the driver version")
    }

    fn count_devices(&self) -> Result<u32, DeviceError> {
        self.0.device_count().describe_failure("count the GPUs")
    }

    fn open_device(&self, index: u32) -> Result<Arc<dyn Device>, DeviceError> {
        Ok(Arc::new(NvmlDevice::open(self.0, index)?))
    }
}
