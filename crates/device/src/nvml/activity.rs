//! `Activity` from NVML: GPU Performance Monitoring (GPM) where the board has it.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use nvml_wrapper::Device;
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::gpm::GpmSample;
use nvml_wrapper_sys::bindings::{
    NVML_GPM_METRICS_GET_VERSION, nvmlGpmMetric_t, nvmlGpmMetricsGet_t,
};

use super::error::NvmlResultExt;
use crate::activity::{Activity, ActivityCounters};
use crate::error::DeviceError;

const METRICS: [GpmMetricId; 6] = [
    GpmMetricId::GraphicsUtil,
    GpmMetricId::DramBwUtil,
    GpmMetricId::AnyTensorUtil,
    GpmMetricId::Fp64Util,
    GpmMetricId::Fp32Util,
    GpmMetricId::Fp16Util,
];

/// Serializes all GPM calls: driver 580.178.04 crashes with SIGSEGV when threads make them at once.
static GPM_LOCK: Mutex<()> = Mutex::new(());

/// Keeps the sample at the start of one GPU's interval.
#[derive(Default)]
pub(super) struct ActivitySampler {
    has_gpm: OnceLock<bool>,
    first_sample: Mutex<Option<GpmSample<'static>>>,
}

impl ActivitySampler {
    fn lock_first_sample(&self) -> MutexGuard<'_, Option<GpmSample<'static>>> {
        self.first_sample
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    pub fn start_interval(&self, device: &Device<'static>) -> Result<(), DeviceError> {
        let _guard = GPM_LOCK.lock();
        let mut first_sample = self.lock_first_sample();
        *first_sample = None;
        if *self
            .has_gpm
            .get_or_init(|| device.gpm_support().unwrap_or(false))
        {
            *first_sample = device
                .gpm_sample()
                .allow_unsupported("sample the activity counters")?;
        }
        Ok(())
    }

    /// Without GPM there is only the utilization, which covers the last second at most.
    pub fn read_activity(&self, device: &Device<'static>) -> Result<Activity, DeviceError> {
        let guard = GPM_LOCK.lock();
        if let Some(first_sample) = self.lock_first_sample().take() {
            let activity = read_gpm_activity(device, &first_sample);
            if let Some(activity) = activity.allow_unsupported("read the activity counters")? {
                return Ok(activity);
            }
        }
        drop(guard);
        let rates = device
            .utilization_rates()
            .describe_failure("read the utilization")?;
        Ok(Activity {
            busy_share: f64::from(rates.gpu) / 100.0,
            counters: None,
        })
    }
}

/// The request's array has grown from 98 to 477 entries with no change of its version, so a
/// driver may use more of them than the bindings have.
#[repr(C)]
struct MetricsRequest {
    request: nvmlGpmMetricsGet_t,
    spare_entries: [nvmlGpmMetric_t; 1024],
}

/// The values are NaN for an interval under 100 ms.
#[allow(unsafe_code)]
fn read_gpm_activity(
    device: &Device<'static>,
    first_sample: &GpmSample<'static>,
) -> Result<Activity, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlGpmMetricsGet.as_ref())?;
    let last_sample = device.gpm_sample()?;
    // SAFETY: the struct holds numbers and raw pointers only, so all zeros is a value.
    let mut buffer: MetricsRequest = unsafe { std::mem::zeroed() };
    let request = &mut buffer.request;
    (request.version, request.numMetrics) = (NVML_GPM_METRICS_GET_VERSION, METRICS.len() as u32);
    for (metric, id) in request.metrics.iter_mut().zip(METRICS) {
        metric.metricId = id.as_c();
    }
    // SAFETY: both samples outlive the call, and the pointer covers all of `buffer`.
    nvml_try(unsafe {
        (request.sample1, request.sample2) = (first_sample.handle(), last_sample.handle());
        call((&raw mut buffer).cast())
    })?;
    let [busy, memory, pipes @ ..]: [_; METRICS.len()] = std::array::from_fn(|index| {
        let metric = &buffer.request.metrics[index];
        nvml_try(metric.nvmlReturn).map(|()| metric.value / 100.0)
    });
    // A board may lack a pipe.
    let compute_share = pipes.into_iter().flatten().sum();
    Ok(Activity {
        busy_share: busy?,
        counters: Some(ActivityCounters {
            memory_share: memory?,
            compute_share,
        }),
    })
}
