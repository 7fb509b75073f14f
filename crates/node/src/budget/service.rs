//! A node's side of the protocol: store a grant, apply it and report what the GPUs read back.

use std::io;

use gpupower_base::time::get_uptime_ms;
use gpupower_base::{GpuSettings, Milliwatts, SettingKind, SettingValue};
use gpupower_budget::{GpuReport, NodeReport, Request};
use gpupower_control::{ControlError, ConvergeTrigger, JournalEntry, SitePolicy, compute_plan};
use gpupower_device::{Device, TelemetryFields};

use crate::error::GpuError;
use crate::gpus::LockedGpu;
use crate::node::Node;
use crate::site::{Allocation, Site};
use crate::tuning::read_baseline_power;
use crate::wake::{WakeReason, wake_agent};

pub fn serve_budget_request(node: &Node, request: Request) -> io::Result<NodeReport> {
    let _lock = Allocation::lock(node)?;
    let mut report = NodeReport {
        is_enforcing: node.is_enforcing(),
        ..NodeReport::default()
    };
    let mut is_release = false;
    if let Request::Grant(grant) = request {
        is_release = grant.limits.is_none();
        let result = Allocation::store_grant(&node.store, grant);
        report
            .failures
            .extend(result.err().map(|error| error.to_string()));
    }
    match Allocation::load(&node.store) {
        Ok(stored) => report.version = stored.map(|stored| stored.grant.version),
        Err(error) => report.failures.push(error.to_string()),
    }
    // A GPU that is shared through MIG, shard or MPS has no claim, and the job file does not say
    // which one it is.
    let mut jobs = node.load_jobs().into_iter();
    let sharing_job =
        jobs.find(|job| !job.is_ending && job.gpus.iter().any(|gpu| gpu.gpu.is_none()));
    let sharing_job = sharing_job.map(|job| job.env.id);
    let results =
        node.run_on_all_gpus(|device| node.with_locked_gpu(device, |gpu| update_gpu(node, gpu)));
    let results = results
        .map_err(|error| report.failures.push(error.to_string()))
        .unwrap_or_default();
    report.device_count = results.len() as u32;
    for (index, result) in results.into_iter().enumerate() {
        let (gpu, error) = result.map_or_else(
            |error| (None, Some(error)),
            |(gpu, error)| (Some(gpu), error),
        );
        report.gpus.extend(gpu.map(|gpu| GpuReport {
            job: gpu.job.or(sharing_job),
            ..gpu
        }));
        report
            .failures
            .extend(error.map(|error| format!("GPU {index}: {error}")));
    }
    report.uptime_ms = get_uptime_ms();
    if is_release {
        // The agent ends the ramp.
        wake_agent(node, WakeReason::StateChanged);
    }
    Ok(report)
}

fn read_limit(device: &dyn Device) -> Result<Milliwatts, GpuError> {
    match device.read_setting(SettingKind::PowerLimit)? {
        Some(SettingValue::PowerLimit(limit)) => Ok(limit),
        _ => Err(ControlError::PowerLimitUnsupported.into()),
    }
}

/// The higher of the job's limit and its step's, so that the job is not held down when the step
/// ends. A ramp and the online controller's setting are left out, as they end by themselves.
fn compute_requested_limit(
    entry: &JournalEntry,
    limit: Milliwatts,
    policy: &SitePolicy,
    site: &Site,
) -> Milliwatts {
    let current = GpuSettings {
        limit: Some(limit),
        ..GpuSettings::default()
    };
    let mut entry = entry.clone();
    (entry.claims.iter_mut()).for_each(|claim| (claim.tuning, claim.ramp_until) = (None, None));
    let with_steps = compute_plan(&entry, current, policy, site.now)
        .settings
        .limit;
    entry.claims.retain(|claim| claim.step.is_none());
    let without_steps = compute_plan(&entry, current, policy, site.now)
        .settings
        .limit;
    with_steps.max(without_steps).unwrap_or(limit)
}

/// Converges the GPU if its ceiling has changed or does not hold. Returns its report, and why that
/// convergence failed.
fn update_gpu(node: &Node, gpu: &mut LockedGpu) -> Result<(GpuReport, Option<GpuError>), GpuError> {
    let (device, mut site) = (gpu.device, Site::load(&node.config, &node.store));
    let range = device
        .read_capabilities(&[SettingKind::PowerLimit])?
        .power_range;
    let range = range.ok_or(ControlError::PowerLimitUnsupported)?;
    let uuid = device.get_ref().uuid.clone();
    let (mut limit, mut failure) = (read_limit(device)?, None);
    let (ceiling, entry) = (site.compute_ceiling(&uuid, range), &gpu.journal.entry);
    let is_applied = ceiling.limit == entry.site_ceiling
        && ceiling.limit.is_none_or(|ceiling| limit <= ceiling)
        && ceiling.next_change.is_none();
    if node.is_enforcing() && site.allocation.is_some() && !is_applied {
        let failures = gpu.converge(ConvergeTrigger::Edit, |_| {}).failures;
        failure = (!failures.is_empty()).then_some(GpuError::Control(failures));
        limit = read_limit(device)?;
    }
    let allocation = site
        .allocation
        .take()
        .filter(|stored| stored.until.is_none());
    let (entry, policy) = (&gpu.journal.entry, site.read_policy(device).0);
    let job = entry
        .claims
        .iter()
        .map(|claim| claim.job)
        .find(|&job| node.has_job(job));
    let telemetry =
        device.read_telemetry(TelemetryFields::POWER | TelemetryFields::THROTTLE_COUNTERS);
    let report = GpuReport {
        min: range.min,
        default: range.default,
        max: range.max,
        requested: compute_requested_limit(entry, limit, &policy, &site),
        granted: allocation.and_then(|stored| stored.grant.get_ceiling(&uuid, range.min)),
        limit,
        job,
        draw: telemetry.power,
        untuned_draw: read_baseline_power(&node.store, entry),
        throttled_ms: telemetry.throttled_ns[0].map(|nanoseconds| nanoseconds / 1_000_000),
        uuid,
    };
    Ok((report, failure))
}
