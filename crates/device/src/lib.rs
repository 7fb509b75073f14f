//! The `Device` trait and its backends. No other crate calls a vendor's library.

mod activity;
mod amdgpu;
mod device;
mod error;
#[cfg(feature = "fake")]
pub mod fake;
mod nvml;
mod session;
mod telemetry;
mod timeout;

pub use activity::{Activity, ActivityCounters};
pub use amdgpu::{GpuMetrics, MetricsError, parse_clock_range};
pub use device::{Backend, Device, DeviceInfo, EnergyScope, GpuRef};
pub use error::{DeviceError, DeviceErrorKind};
pub use session::Session;
pub use telemetry::{Telemetry, TelemetryFields, ThrottleReasons, ThrottleResidency};
pub use timeout::Timeouts;
