//! Taking a job's or a step's claim off its GPUs, and taking their last readings.

use std::time::Duration;

use gpupower_base::time::get_current_time;
use gpupower_base::{GpuSettings, SettingKind, Status};
use gpupower_control::{
    Claim, ConvergeTrigger, JournalEntry, Reading, is_limited_out_of_band, read_effective_settings,
};
use gpupower_device::{Device, TelemetryFields};

use crate::error::GpuError;
use crate::gpus::{LockedGpu, check_report};
use crate::job::{GpuEnd, JobGpu};
use crate::node::Node;

const RETRY_DELAY: Duration = Duration::from_millis(100);

/// The job, and with `step` one of its steps, whose claims are removed.
#[derive(Clone, Copy)]
pub(super) struct ClaimOwner {
    pub job: u32,
    pub step: Option<u32>,
}

impl ClaimOwner {
    fn owns_claim(self, claim: &Claim) -> bool {
        claim.job == self.job && (self.step.is_none() || claim.step == self.step)
    }
}

/// Restores `gpus` and sets their `end`. Without `owner` they are only measured. It can be
/// repeated, and keeps the first readings. Returns the failures, each with its GPU's number.
pub(super) fn release_gpus<'a>(
    node: &Node,
    gpus: impl IntoIterator<Item = &'a mut JobGpu>,
    owner: Option<ClaimOwner>,
) -> Vec<(u32, GpuError)> {
    let gpus: Vec<_> = JobGpu::select_whole(gpus).collect();
    let ids: Vec<u32> = gpus.iter().map(|(_, gpu)| gpu.id).collect();
    let results = node.run_on_gpus(gpus, |device, gpu| {
        let Some(owner) = owner else {
            let entry = JournalEntry::load(&node.store, device.get_ref());
            let effective = read_effective_settings(device, &entry);
            record_bmc_limit(device, gpu, &effective);
            record_end(device, gpu, Some(effective), entry.claims.first());
            return Ok(());
        };
        node.with_locked_gpu(device, |locked| release_gpu(locked, gpu, owner))
    });
    ids.into_iter()
        .zip(results)
        .filter_map(|(id, result)| Some((id, result.err()?)))
        .collect()
}

fn release_gpu(
    locked: &mut LockedGpu,
    gpu: &mut JobGpu,
    owner: ClaimOwner,
) -> Result<(), GpuError> {
    let effective = locked.read_effective_settings();
    record_bmc_limit(locked.device, gpu, &effective);
    let mut removed = None;
    let mut restore = || {
        check_report(locked.converge(ConvergeTrigger::Edit, |claims| {
            removed = removed
                .take()
                .or_else(|| claims.iter().find(|claim| owner.owns_claim(claim)).cloned());
            claims.retain(|claim| !owner.owns_claim(claim));
        }))
    };
    let result = restore().or_else(|_| {
        std::thread::sleep(RETRY_DELAY);
        restore()
    });
    // With no claim left, an earlier attempt has restored the GPU and `effective` is not the job's.
    record_end(
        locked.device,
        gpu,
        removed.as_ref().map(|_| effective),
        removed.as_ref(),
    );
    // The counters may not outlive persistence mode, which is about to be turned off.
    if locked.journal.entry.enabled_persistence {
        gpu.end
            .iter_mut()
            .for_each(|end| read_end_details(locked.device, end));
    }
    result.map(drop)
}

/// Call it before the restore, which changes the requested limit.
fn record_bmc_limit(device: &dyn Device, gpu: &mut JobGpu, effective: &GpuSettings) {
    if gpu.end.is_none() && is_limited_out_of_band(device, effective.limit) {
        gpu.status |= Status::BMC_LIMIT;
    }
}

/// `effective` is what the GPU had just before its release, where that is known.
fn record_end(
    device: &dyn Device,
    gpu: &mut JobGpu,
    effective: Option<GpuSettings>,
    claim: Option<&Claim>,
) {
    if gpu.end.is_some() {
        return;
    }
    let claim = claim.cloned().unwrap_or_default();
    gpu.end = Some(GpuEnd {
        reading: Reading::read(device),
        site_limit: claim.site_limit,
        limited_ms: claim.compute_limited_ms(get_current_time()),
        ..GpuEnd::default()
    });
    gpu.status |= claim.status;
    // The online controller's last setting says nothing about the job as a whole.
    let is_readable =
        |effective: &GpuSettings| effective.limit.is_some() || gpu.effective.limit.is_none();
    let Some(effective) = effective
        .filter(is_readable)
        .filter(|_| gpu.target.max_slowdown.is_none())
    else {
        return;
    };
    let has_changed =
        (effective.limit, effective.wpps) != (gpu.effective.limit, gpu.effective.wpps);
    let is_explained = claim.site_limit.is_some()
        || claim.ramp_until.is_some()
        || gpu.status.intersects(Status::OVERLAP | Status::BMC_LIMIT);
    if gpu.start.is_some() && has_changed && !is_explained {
        gpu.status |= Status::CHANGED;
    }
    gpu.effective = effective;
}

fn read_end_details(device: &dyn Device, end: &mut GpuEnd) {
    end.reading.read_throttle_counters(device);
    end.celsius = device.read_telemetry(TelemetryFields::TEMPERATURE).celsius;
    let capabilities = device.read_capabilities(&[SettingKind::PowerLimit]).ok();
    end.max_limit = capabilities
        .and_then(|capabilities| capabilities.power_range)
        .map(|range| range.max);
}

/// The slow part of the last readings, which Slurm need not wait for.
pub(super) fn complete_end_readings<'a>(
    node: &Node,
    gpus: impl IntoIterator<Item = &'a mut JobGpu>,
) {
    let incomplete = gpus.into_iter().filter(|gpu| {
        gpu.end
            .is_some_and(|end| end.celsius.is_none() && end.max_limit.is_none())
    });
    node.run_on_gpus(JobGpu::select_whole(incomplete), |device, gpu| {
        gpu.end
            .iter_mut()
            .for_each(|end| read_end_details(device, end));
        Ok(())
    });
}
