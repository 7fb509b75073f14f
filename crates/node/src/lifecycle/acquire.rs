//! Putting a job's or a step's claim on its GPUs, and taking their first readings.

use gpupower_base::time::get_current_time;
use gpupower_base::{Milliwatts, SettingKind, Status, Target};
use gpupower_control::{
    Claim, ConvergeTrigger, JournalEntry, Reading, is_limited_out_of_band, preview_settings,
    read_effective_settings,
};
use gpupower_device::{Device, EnergyScope};
use gpupower_profiles::{ProfileSelection, Resolution};

use crate::error::GpuError;
use crate::gpus::check_report;
use crate::job::{Job, JobGpu};
use crate::node::Node;
use crate::site::{Site, resolve_on_device};

#[derive(Clone, Default)]
pub struct ClaimRequest {
    pub job: u32,
    pub step: Option<u32>,
    pub selection: Option<ProfileSelection>,
    /// Otherwise the GPUs are only measured.
    pub is_enforcing: bool,
    pub is_required: bool,
    pub is_ramped: bool,
    pub awaits_site_prolog: bool,
    /// The job has a claim already, whose target is replaced.
    pub is_update: bool,
    /// Under admission, for a job's first claim.
    pub license_share: Option<Milliwatts>,
}

#[derive(Default)]
pub struct AcquireResult {
    /// Whether any GPU is under the profile, or under part of it.
    pub is_applied: bool,
    /// Whether any GPU's power limit may be above the site's ceiling, which includes a license's.
    pub may_exceed_ceiling: bool,
    /// Lines for the job's output, each with Slurm's number of the GPU.
    pub remarks: Vec<(u32, String)>,
    pub failures: Vec<(u32, String)>,
}

/// Fills in `gpus`. A GPU that fails does not keep the others from their profile.
pub fn acquire_gpus(node: &Node, gpus: &mut [JobGpu], request: &ClaimRequest) -> AcquireResult {
    let ids: Vec<u32> = gpus
        .iter()
        .filter(|gpu| gpu.gpu.is_some())
        .map(|gpu| gpu.id)
        .collect();
    let results = node.run_on_gpus(JobGpu::select_whole(gpus), |device, gpu| {
        acquire_gpu(node, device, gpu, request)
    });
    let mut total = AcquireResult::default();
    for (id, result) in ids.into_iter().zip(results) {
        match result {
            Ok(result) => {
                total.is_applied |= result.is_applied;
                total.may_exceed_ceiling |= result.may_exceed_ceiling;
                total.remarks.extend(result.remarks);
                total.failures.extend(result.failures);
            }
            Err(error) => {
                total.may_exceed_ceiling = true;
                total.failures.push((id, error.to_string()));
            }
        }
    }
    total
}

fn format_all(items: &[impl ToString]) -> Vec<String> {
    items.iter().map(ToString::to_string).collect()
}

fn acquire_gpu(
    node: &Node,
    device: &dyn Device,
    gpu: &mut JobGpu,
    request: &ClaimRequest,
) -> Result<AcquireResult, GpuError> {
    let resolve = |selection: &ProfileSelection| {
        resolve_on_device(&selection.profile, &selection.user_values, device)
    };
    let (mut remarks, mut failures) = (Vec::new(), Vec::new());
    match request
        .selection
        .as_ref()
        .map(resolve)
        .transpose()
        .map(Option::unwrap_or_default)
    {
        Ok(Resolution {
            notes,
            is_unsupported: true,
            ..
        }) => failures = format_all(&notes),
        Ok(resolution) => {
            (gpu.target, remarks) = (resolution.target, format_all(&resolution.notes))
        }
        Err(error) => failures.push(error.to_string()),
    }
    let mut fresh_energy = None;
    let entry = if request.is_enforcing {
        let site = Site::load(&node.config, &node.store);
        let claim = Claim {
            job: request.job,
            step: request.step,
            target: gpu.target,
            ramp_until: request
                .is_ramped
                .then(|| site.now + site.get_ramp_delay(&device.get_ref().uuid)),
            is_required: request.is_required,
            awaits_site_prolog: request.awaits_site_prolog,
            license_share: request.license_share,
            ..Claim::default()
        };
        node.with_locked_gpu(device, |locked| {
            let stored_energy = locked.journal.entry.energy_counter;
            let report = locked.converge(ConvergeTrigger::Edit, |claims| {
                match claims
                    .iter_mut()
                    .find(|old| request.is_update && (old.job, old.step) == (claim.job, None))
                {
                    Some(old) => {
                        (old.target, old.is_required, old.tuning) =
                            (claim.target, claim.is_required, None)
                    }
                    None => insert_claim(claims, claim),
                }
            });
            remarks.extend(format_all(&report.notes));
            failures.extend(format_all(&report.failures));
            fresh_energy =
                (locked.journal.entry.energy_counter).filter(|_| stored_energy.is_none());
            Ok(locked.journal.entry.clone())
        })?
    } else {
        JournalEntry::load(&node.store, device.get_ref())
    };
    gpu.effective = read_effective_settings(device, &entry);
    gpu.start
        .get_or_insert_with(|| Reading::read_with_energy(device, fresh_energy));

    match entry
        .find_active_claim()
        .and_then(|claim| claim.step)
        .filter(|&step| Some(step) != request.step)
    {
        Some(step) => {
            if request.is_update {
                // What the GPU gets when that step ends.
                let policy = Site::load(&node.config, &node.store).read_policy(device).0;
                gpu.effective = preview_settings(
                    device,
                    entry.clone(),
                    &policy,
                    get_current_time(),
                    gpu.target,
                )?
                .settings;
            } else {
                gpu.status |= Status::OVERLAP;
            }
            remarks = vec![format!(
                "step {step} has this GPU under its own profile until it ends"
            )];
        }
        // The board rejected the only thing that the profile requests.
        None if failures.is_empty() && requests_locks_only(&gpu.target) && !entry.has_lock() => {
            failures = std::mem::take(&mut remarks)
        }
        None => {}
    }
    let known = entry.get_known_settings();
    let is_active = entry
        .find_active_claim()
        .is_none_or(|claim| claim.step == request.step);
    if is_active && is_limited_out_of_band(device, gpu.effective.limit) {
        gpu.status |= Status::BMC_LIMIT;
        remarks.push("a lower limit is set out of band, by the BMC".to_owned());
    }
    let has_changed_limit =
        known.limit.is_some() && entry.settings[&SettingKind::PowerLimit].differs_from_baseline();
    let is_partly_applied = has_changed_limit
        || known.gpu_clock.is_some()
        || !(gpu.target.settings.wpps & gpu.effective.wpps).is_empty();
    let add_id = |lines: Vec<String>| lines.into_iter().map(|line| (gpu.id, line)).collect();
    Ok(AcquireResult {
        is_applied: request.selection.is_some()
            && (failures.is_empty() || is_partly_applied && !gpu.target.is_empty()),
        may_exceed_ceiling: match gpu.effective.limit.zip(entry.site_ceiling) {
            Some((limit, ceiling)) => limit > ceiling && !failures.is_empty(),
            None => !failures.is_empty(),
        },
        remarks: add_id(remarks),
        failures: add_id(failures),
    })
}

fn requests_locks_only(target: &Target) -> bool {
    !target.is_empty() && target.settings.list_kinds().all(SettingKind::is_lock)
}

/// Slurm has given the GPU to this job, so any other job's claim on it is stale.
fn insert_claim(claims: &mut Vec<Claim>, mut claim: Claim) {
    claims.retain(|old| claim.step.is_some() && old.job == claim.job && old.step != claim.step);
    for other in claims.iter_mut().filter(|old| old.step.is_some()) {
        other.status |= Status::OVERLAP;
        claim.status = Status::OVERLAP;
    }
    claims.push(claim);
}

/// The slow part of the first readings, which Slurm need not wait for.
pub fn complete_start_readings(node: &Node, gpus: &mut [JobGpu]) {
    let started = gpus.iter_mut().filter(|gpu| gpu.start.is_some());
    node.run_on_gpus(JobGpu::select_whole(started), |device, gpu| {
        gpu.start
            .iter_mut()
            .for_each(|reading| reading.read_throttle_counters(device));
        gpu.status |= match device.read_energy_scope()? {
            EnergyScope::Gpu => Status::OK,
            EnergyScope::Module => Status::MODULE_ENERGY,
            // Left out, since two GPUs would each report the same energy.
            EnergyScope::SharedModule => Status::MODULE_ENERGY | Status::UNAVAILABLE,
        };
        Ok(())
    });
}

/// Converges the job's GPUs again and rewrites their clock locks. With `ends_site_prolog`, what
/// a site prolog has set becomes the baseline. Returns the failures, each with its GPU's number.
pub fn reapply_claims(node: &Node, job: &mut Job, ends_site_prolog: bool) -> Vec<(u32, GpuError)> {
    let ids: Vec<u32> = job
        .gpus
        .iter()
        .filter(|gpu| gpu.gpu.is_some())
        .map(|gpu| gpu.id)
        .collect();
    let results = node.run_on_gpus(JobGpu::select_whole(&mut job.gpus), |device, gpu| {
        node.with_locked_gpu(device, |locked| {
            let clear_flag = |claims: &mut Vec<Claim>| {
                claims
                    .iter_mut()
                    .for_each(|claim| claim.awaits_site_prolog &= !ends_site_prolog)
            };
            check_report(locked.converge(ConvergeTrigger::Relock, clear_flag))?;
            if ends_site_prolog {
                gpu.effective = locked.read_effective_settings();
            }
            Ok(())
        })
    });
    // A step's device filter hides the job's other GPUs, which that step cannot have changed.
    let failures = ids
        .into_iter()
        .zip(results)
        .filter_map(|(id, result)| Some((id, result.err()?)));
    failures.filter(|(_, error)| !error.is_hidden()).collect()
}
