//! The backend for AMD Instinct GPUs. It uses the amdgpu driver's sysfs files and no library.

mod clock;
mod device;
mod metrics;
mod sysfs;
mod telemetry;

use std::path::Path;
use std::sync::Arc;

use gpupower_base::instinct::{self, InstinctGpu};

pub use self::clock::parse_clock_range;
use self::device::AmdDevice;
pub use self::metrics::{GpuMetrics, MetricsError};
use self::sysfs::{MODULE_DIRECTORY, SysfsResultExt, read_text};
use crate::device::{Backend, Device};
use crate::error::{DeviceError, DeviceErrorKind};

pub(crate) struct AmdBackend(Vec<InstinctGpu>);

impl AmdBackend {
    /// `None` on a node without Instinct GPUs.
    pub fn open() -> Option<Self> {
        Some(Self(instinct::list_gpus())).filter(|backend| !backend.0.is_empty())
    }
}

impl Backend for AmdBackend {
    /// Only AMD's own build of the driver has a version. Otherwise it is the kernel's.
    fn read_driver_version(&self) -> Result<String, DeviceError> {
        read_text(&Path::new(MODULE_DIRECTORY).join("version"))
            .or_else(|_| read_text("/proc/sys/kernel/osrelease".as_ref()))
            .describe_failure("read the driver version")
    }

    fn count_devices(&self) -> Result<u32, DeviceError> {
        Ok(self.0.len() as u32)
    }

    fn open_device(&self, index: u32) -> Result<Arc<dyn Device>, DeviceError> {
        let gpu = (self.0.get(index as usize))
            .ok_or_else(|| DeviceError::new("open the GPU", DeviceErrorKind::InvalidValue))?;
        Ok(Arc::new(AmdDevice::open(gpu.clone(), index)?))
    }
}
