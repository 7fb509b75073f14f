//! From a job's readings to its node record.

use gpupower_accounting::{GpuUsage, NodeRecord, ThrottleDurations};
use gpupower_base::Status;
use gpupower_base::time::get_current_time;
use gpupower_control::compute_measurement;

use super::node_meter::{add_node_energy, read_node_energy};
use super::release::{complete_end_readings, release_gpus};
use crate::job::{Job, JobGpu};
use crate::node::Node;
use crate::tuning::{convert_summary, read_job_summary};

/// The agent notices within a minute that a job has ended without its epilog.
const MAX_DETECTION_DELAY_MS: u64 = 120_000;

/// The GPU's usage and the milliseconds that it covers.
pub(super) fn compute_gpu_usage(gpu: &JobGpu) -> (GpuUsage, u64) {
    let mut usage = GpuUsage {
        id: gpu.id,
        effective: gpu.effective,
        status: gpu.status,
        ..GpuUsage::default()
    };
    let Some((start, end)) = gpu.start.zip(gpu.end) else {
        if !usage.status.is_undercounted() {
            usage.status |= Status::UNAVAILABLE;
        }
        return (usage, 0);
    };
    let measurement = compute_measurement(&start, &end.reading, end.max_limit);
    let [power_cap_ms, thermal_ms, power_brake_ms] = measurement.throttled_ms;
    usage.throttled = ThrottleDurations {
        power_cap_ms,
        thermal_ms,
        power_brake_ms,
    };
    usage.celsius = end.celsius;
    usage.status |= measurement.status;
    if !usage.status.is_undercounted() {
        (usage.energy, usage.idle) = (measurement.energy, measurement.is_idle);
    }
    (usage, measurement.duration_ms)
}

/// A reading taken long after the job was last seen includes time that is not the job's. Both
/// times are on this node's monotonic clock. It counts while that time is under 1% of the whole.
fn is_read_too_late(job: &Job, gpu: &JobGpu) -> bool {
    gpu.start.zip(gpu.end).is_some_and(|(start, end)| {
        let unattributed_ms = end
            .reading
            .uptime_ms
            .saturating_sub(job.last_seen_uptime_ms.unwrap_or(start.uptime_ms));
        unattributed_ms
            > MAX_DETECTION_DELAY_MS
                .max(end.reading.uptime_ms.saturating_sub(start.uptime_ms) / 100)
    })
}

/// At least 1, since 0 stands for a prolog that never ran.
fn compute_duration_without_readings(node: &Node, job: &Job) -> u64 {
    let start = job.gpus.iter().find_map(|gpu| gpu.start);
    let duration_ms = match start.zip(job.last_seen_uptime_ms) {
        Some((start, last_seen)) => last_seen.saturating_sub(start.uptime_ms),
        // Time since an earlier boot would include the time that the node was down.
        None if job.boot_id != node.store.boot_id => 0,
        None => get_current_time()
            .duration_since(job.start_time)
            .as_millis()
            .max(0) as u64,
    };
    duration_ms.max(1)
}

pub fn build_node_record(node: &Node, job: &Job) -> NodeRecord {
    let measure_gpu = |gpu: &JobGpu| {
        let is_too_late = job.is_ending && is_read_too_late(job, gpu);
        compute_gpu_usage(&JobGpu {
            end: gpu.end.filter(|_| !is_too_late),
            ..gpu.clone()
        })
    };
    let (gpus, durations): (Vec<GpuUsage>, Vec<u64>) = job.gpus.iter().map(measure_gpu).unzip();
    let measured_ms = durations
        .into_iter()
        .max()
        .filter(|&duration_ms| duration_ms > 0);
    let mut status = job.status;
    status.set(
        Status::NOT_APPLIED,
        status.contains(Status::NOT_APPLIED) || !job.failures.is_empty(),
    );
    let duration_ms = measured_ms.unwrap_or_else(|| compute_duration_without_readings(node, job));
    NodeRecord {
        job: job.env.id,
        node: job.env.node.clone(),
        duration_ms,
        tuning: read_job_summary(&node.store, job.env.id, duration_ms).map(convert_summary),
        requested: job
            .requested
            .clone()
            .filter(|name| job.profile.as_ref() != Some(name)),
        profile: job.profile.clone(),
        site_limit: job.gpus.iter().filter_map(|gpu| gpu.end?.site_limit).min(),
        limited_s: (job.gpus.iter())
            .filter_map(|gpu| Some(gpu.end?.limited_ms?.div_ceil(1000)))
            .max(),
        status,
        gpus,
        steps: job.steps.clone(),
        model: job.model.clone(),
        segments: job.segments.clone(),
        ..NodeRecord::default()
    }
}

/// The node record as it would be if the job ended now. It changes nothing.
pub fn measure_running_job(node: &Node, mut job: Job) -> NodeRecord {
    // A step's profile is not a change to the job's.
    let has_open_steps = !job.open_steps.is_empty();
    let before = job.gpus.clone();
    release_gpus(node, &mut job.gpus, None);
    let node_energy = read_node_energy(node, &job);
    complete_end_readings(node, &mut job.gpus);
    for (gpu, before) in job.gpus.iter_mut().zip(before).filter(|_| has_open_steps) {
        (gpu.effective, gpu.status) = (before.effective, before.status);
    }
    add_node_energy(build_node_record(node, &job), node_energy)
}
