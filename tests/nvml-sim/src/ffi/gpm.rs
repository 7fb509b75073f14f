//! GPU performance monitoring (GPM): activity between two samples.

use super::call::Device;
use super::session::current_attachment;
use super::{InOut, NvmlResult, Out, ensure, required};
use crate::driver::now_ms;
use crate::{Activity, Feature, code};
use nvml_wrapper_sys::bindings::{nvmlGpmMetricsGet_t, nvmlGpmSupport_t};
use std::ffi::CStr;

const VERSION: u32 = 1;
/// Over a shorter interval an H200 returns success and NaN.
const MIN_INTERVAL_MS: u64 = 100;

/// What an `nvmlGpmSample_t` points to; `None` until `nvmlGpmSampleGet`.
type SampleBuffer = Option<Sample>;

#[derive(Clone, Copy)]
struct Sample {
    slot: usize,
    wall_time_ms: u64,
    simulated_time_s: f64,
    integral: Activity,
    current: Activity,
}

fn compute_mean(first: Sample, second: Sample) -> Activity {
    let seconds = second.simulated_time_s - first.simulated_time_s;
    // Simulated time stands still while the load process is stalled.
    if seconds > 0.0 {
        second.integral.mean_since(first.integral, seconds)
    } else {
        second.current
    }
}

/// The value and unit of a metric. The ratios are those of LLM training on an H200.
fn compute_metric(activity: Activity, id: u32) -> NvmlResult<(f64, &'static CStr)> {
    let share = match id {
        1 => activity.kernel,
        2 => activity.sm,
        3 => 0.36 * activity.sm,
        4 => 0.33 * activity.tensor,
        5 | 7 => activity.tensor,
        10 => activity.dram,
        12 => 0.034 * activity.tensor,
        6 | 8 | 9 | 11 | 13 => 0.0,
        20 | 21 | 60 | 61 => return Ok((0.0, c"MiB/sec")),
        _ => return Err(code::NOT_SUPPORTED),
    };
    Ok((100.0 * share, c"%"))
}

export! {
    fn nvmlGpmQueryDeviceSupport(device: Device, support: InOut<nvmlGpmSupport_t>) {
        let support = required(support)?;
        ensure(support.version == VERSION, code::ARGUMENT_VERSION_MISMATCH)?;
        let board = device.get("GpmQueryDeviceSupport", |gpu| Ok(gpu.board()))?;
        support.isSupportedDevice = board.supports(Feature::Gpm).into();
        Ok(())
    }

    fn nvmlGpmSampleAlloc(buffer: Out<*mut SampleBuffer>) {
        buffer.write(Box::into_raw(Box::new(None)))
    }

    fn nvmlGpmSampleFree(buffer: Option<Box<SampleBuffer>>) { required(buffer).map(drop) }

    fn nvmlGpmSampleGet(device: Device, buffer: InOut<SampleBuffer>) {
        let buffer = required(buffer)?;
        device.get_feature(Feature::Gpm, "GpmSampleGet", |gpu| {
            *buffer = Some(Sample {
                slot: device.slot(),
                wall_time_ms: now_ms(),
                simulated_time_s: gpu.sample_time_s(),
                integral: gpu.activity_integral,
                current: gpu.load.map(|load| load.activity).unwrap_or_default(),
            });
            Ok(())
        })
    }

    fn nvmlGpmMetricsGet(request: InOut<nvmlGpmMetricsGet_t>) {
        current_attachment()?;
        let request = required(request)?;
        ensure(request.version == VERSION, code::ARGUMENT_VERSION_MISMATCH)?;
        // SAFETY: by NVML's contract each is null or a live result of `nvmlGpmSampleAlloc`.
        let [first, second] = [request.sample1, request.sample2]
            .map(|buffer| unsafe { buffer.cast::<SampleBuffer>().as_ref() }.copied().flatten());
        let (first, second) = (required(first)?, required(second)?);
        ensure(first.slot == second.slot, code::INVALID_ARGUMENT)?;
        let mean = compute_mean(first, second);
        let is_too_short = second.wall_time_ms < first.wall_time_ms + MIN_INTERVAL_MS;
        for metric in required(request.metrics.get_mut(..request.numMetrics as usize))? {
            let result = compute_metric(mean, metric.metricId);
            let (value, unit) = result.unwrap_or((f64::NAN, c""));
            metric.value = if is_too_short { f64::NAN } else { value };
            metric.nvmlReturn = result.err().unwrap_or(code::SUCCESS);
            let (info, name) = (&mut metric.metricInfo, c"simulated".as_ptr().cast_mut());
            (info.shortName, info.longName, info.unit) = (name, name, unit.as_ptr().cast_mut());
        }
        Ok(())
    }
}
