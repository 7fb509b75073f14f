//! Closing a usage segment when a running job's profile changes.

use gpupower_accounting::{UsageSegment, add_segment};
use gpupower_base::{GpuSettings, Millijoules, Status};
use gpupower_profiles::Profile;

use super::record::compute_gpu_usage;
use super::release::release_gpus;
use crate::job::{Job, JobGpu};
use crate::node::Node;

/// The GPU milliseconds and the millijoules of `gpus` until now.
fn measure_until_now(node: &Node, gpus: &[JobGpu]) -> (u64, u64) {
    let mut gpus = gpus.to_vec();
    release_gpus(node, &mut gpus, None);
    let usages = gpus.iter().map(compute_gpu_usage);
    usages.fold((0, 0), |sum, (usage, duration_ms)| {
        (
            sum.0 + duration_ms,
            sum.1 + usage.energy.unwrap_or_default().0,
        )
    })
}

/// Credits the job's present profile with the usage that no earlier segment and no applied step profile has.
pub fn close_segment(node: &Node, job: &mut Job) {
    let total = measure_until_now(node, &job.gpus);
    let segments = job
        .segments
        .iter()
        .map(|segment| (segment.gpu_ms, segment.energy));
    let steps = job
        .steps
        .iter()
        .filter(|step| !step.status.contains(Status::NOT_APPLIED))
        .map(|step| (step.duration_ms * u64::from(step.gpus), step.energy));
    let closed = segments
        .chain(steps)
        .map(|(gpu_ms, energy)| (gpu_ms, energy.unwrap_or_default().0));
    let open = job
        .open_steps
        .iter()
        .filter(|step| {
            !step
                .gpus
                .iter()
                .any(|gpu| gpu.status.contains(Status::NOT_APPLIED))
        })
        .map(|step| measure_until_now(node, &step.gpus));
    let (gpu_ms, energy) = closed.chain(open).fold(total, |rest, used| {
        (rest.0.saturating_sub(used.0), rest.1.saturating_sub(used.1))
    });
    let segment = UsageSegment {
        profile: job.profile.as_deref().unwrap_or(Profile::NONE).to_owned(),
        settings: GpuSettings::combine_tightest(job.gpus.iter().map(|gpu| gpu.effective)),
        gpu_ms,
        energy: (total.1 > 0).then_some(Millijoules(energy)),
    };
    add_segment(&mut job.segments, segment);
}
