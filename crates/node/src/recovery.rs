//! Repairing what hooks have missed. It spares running jobs, so it is safe at any time.

use std::collections::BTreeSet;

use gpupower_base::time::{get_current_time, get_uptime_ms};
use gpupower_control::{ConvergeTrigger, JournalEntry, detect_site_clock_lock};
use gpupower_device::{Device, GpuRef};
use gpupower_protocol::RepairScope;
use gpupower_slurm::Slurm;
use jiff::SignedDuration;

use crate::bmc_limit::observe_bmc_limits;
use crate::error::GpuError;
use crate::gpus::check_report;
use crate::job::Job;
use crate::job_store::JobFile;
use crate::lifecycle::{end_dead_steps, finalize_stale_job, list_steps_on_node, publish_entry};
use crate::node::Node;
use crate::site::Site;

/// A job this young may have no step yet.
const MIN_STALE_AGE: SignedDuration = SignedDuration::from_secs(1);

/// Lines for the admin.
#[derive(Debug, Default)]
pub struct RepairReport {
    pub repaired: Vec<String>,
    pub failures: Vec<String>,
}

impl RepairReport {
    /// `name` identifies the GPU; `Ok(None)` means that it needed no write.
    pub(crate) fn add_result(
        &mut self,
        node: &Node,
        name: &str,
        result: Result<Option<String>, GpuError>,
    ) {
        match result {
            Ok(None) => {}
            Ok(Some(repair)) => {
                log::info!("{name}: {repair}");
                self.repaired.push(format!("{name}: {repair}"));
            }
            Err(error) => {
                let level = if error.is_hidden() && !node.sees_all_gpus {
                    log::Level::Info
                } else {
                    log::Level::Error
                };
                log::log!(level, "{name}: {error}");
                self.failures.push(format!("{name}: {error}"));
            }
        }
    }
}

/// With `accept`, a GPU whose journal is lost is taken to be at its baseline.
pub fn repair_node(node: &Node, scope: RepairScope, accept: bool) -> RepairReport {
    let mut repaired = Vec::new();
    if matches!(scope, RepairScope::Stale | RepairScope::Everything) {
        // Their journals have the last ceilings of limits that cannot be read.
        if !Site::load(&node.config, &node.store).is_incomplete {
            node.store.remove_earlier_boots();
        }
        repaired = repair_jobs(node);
    }
    let report = repair_gpus(node, scope, accept);
    if matches!(scope, RepairScope::Started | RepairScope::Everything) {
        observe_site_clock_locks(node);
    }
    if scope == RepairScope::Everything {
        observe_bmc_limits(node);
    }
    repaired.extend(report.repaired);
    RepairReport { repaired, ..report }
}

/// No job that is still on the node has a claim on the GPU.
pub(crate) fn is_unclaimed(node: &Node, entry: &JournalEntry) -> bool {
    !entry.claims.iter().any(|claim| node.has_job(claim.job))
}

fn needs_restore(node: &Node, entry: &JournalEntry) -> bool {
    is_unclaimed(node, entry)
        && (entry.is_changed() || entry.enabled_persistence || !entry.claims.is_empty())
}

/// Whether `RepairScope::Stale` may find anything, judged without the driver or the controller.
pub fn may_have_stale_state(node: &Node) -> bool {
    let steps = list_steps_on_node();
    let may_be_stale = |id: u32| {
        let is_old = |job: Job| {
            job.is_ending || get_current_time().duration_since(job.start_time).abs() > MIN_STALE_AGE
        };
        !steps.iter().any(|step| step.1 == id)
            && node.try_lock_job(id).is_some()
            && node.load_job(id).is_none_or(is_old)
    };
    node.list_job_ids().into_iter().any(may_be_stale)
        || JournalEntry::load_all(&node.store)
            .iter()
            .any(|entry| needs_restore(node, entry))
            && !Site::load(&node.config, &node.store).is_limiting()
}

/// The jobs that the controller lists for this node, or `None` if it cannot be asked.
fn query_running_jobs(node: &Node, known_job: Option<&Job>) -> Option<Vec<u32>> {
    let slurm = known_job.map_or_else(
        || Slurm::from_daemon(node.config.slurm_bin_dir.as_deref()),
        |job| job.slurm.clone(),
    );
    let name = known_job.map_or_else(|| node.find_name(), |job| job.env.node.clone());
    node.prepare_slurm(&slurm)
        .list_jobs_on_node(&name)
        .inspect_err(|error| log::warn!("{error}"))
        .ok()
}

fn repair_jobs(node: &Node) -> Vec<String> {
    // Read before the controller is asked, so that a job which starts in between is not among them.
    let before: Vec<(u32, Option<Job>)> = node
        .list_job_ids()
        .into_iter()
        .map(|id| (id, node.load_job(id)))
        .collect();
    let steps = list_steps_on_node();
    let has_step = |id: u32, job: &Option<Job>| {
        steps
            .iter()
            .any(|step| step.1 == id && job.as_ref().is_none_or(|job| job.env.node == step.0))
    };
    let without_steps: BTreeSet<u32> = before
        .iter()
        .filter(|(id, job)| !has_step(*id, job))
        .map(|(id, _)| *id)
        .collect();
    let known_job = before.iter().find_map(|(_, job)| job.as_ref());
    let running = (!without_steps.is_empty())
        .then(|| query_running_jobs(node, known_job))
        .flatten();

    let mut repaired = Vec::new();
    for (id, earlier) in &before {
        let Some(_lock) = node.try_lock_job(*id) else {
            continue;
        };
        let is_running = if without_steps.contains(id) {
            running.as_ref().map(|running| running.contains(id))
        } else {
            Some(true)
        };
        match node.load_job_file(*id) {
            Ok(Some(JobFile::Open(job)))
                if earlier
                    .as_ref()
                    .is_some_and(|earlier| earlier.start_time == job.start_time) =>
            {
                repaired.extend(repair_job(node, *job, is_running));
            }
            Ok(Some(JobFile::Finalized { entry })) => publish_entry(node, *id, &entry),
            // While the job may be running, its claims must hold.
            Err(_) if is_running == Some(false) => node.quarantine_job(*id),
            _ => {}
        }
    }
    repaired
}

fn repair_job(node: &Node, mut job: Job, is_running: Option<bool>) -> Option<String> {
    let id = job.env.id;
    if job.is_ending || job.boot_id != node.store.boot_id || is_running == Some(false) {
        return finalize_stale_job(node, job)
            .then(|| format!("closed job {id}, whose epilog had not finished"));
    }
    let had_dead_steps = end_dead_steps(node, &mut job);
    if is_running == Some(true) {
        job.last_seen_uptime_ms = Some(get_uptime_ms());
    }
    node.save_job_or_log(&mut job);
    had_dead_steps.then(|| format!("ended a killed step of job {id}"))
}

/// Converges the GPUs in `scope`. Without any, the driver is not opened.
pub fn repair_gpus(node: &Node, scope: RepairScope, accept: bool) -> RepairReport {
    let trigger = match scope {
        _ if accept => ConvergeTrigger::Accept,
        RepairScope::Everything => ConvergeTrigger::Periodic,
        _ => ConvergeTrigger::Edit,
    };
    if scope == RepairScope::Everything
        && node.is_enforcing()
        && Site::load(&node.config, &node.store).is_limiting()
    {
        return converge_all_gpus(node, trigger);
    }
    let is_due = |entry: &JournalEntry| {
        entry
            .next_change
            .is_some_and(|time| time <= get_current_time())
    };
    let is_in_scope = |entry: &JournalEntry| match scope {
        RepairScope::Stale => needs_restore(node, entry),
        RepairScope::Due => is_due(entry),
        RepairScope::Started => entry.claims.iter().any(|claim| claim.awaits_site_prolog),
        RepairScope::Everything => {
            let has_target = entry.claims.iter().any(|claim| !claim.target.is_empty());
            has_target
                || entry.is_changed()
                || needs_restore(node, entry)
                || is_due(entry)
                || accept
        }
    };
    // In the other modes, only what a job or a limit began under `enforce` is completed.
    let may_write = |entry: &JournalEntry| {
        node.is_enforcing()
            || !entry.claims.is_empty()
            || is_due(entry)
            || has_ceiling_risen(node, entry)
    };
    let entries = JournalEntry::load_all(&node.store)
        .into_iter()
        .filter(|entry| is_in_scope(entry) && may_write(entry));
    converge_gpus(node, trigger, entries.map(|entry| entry.gpu).collect())
}

/// A window has no stored end, so this is how its end shows.
fn has_ceiling_risen(node: &Node, entry: &JournalEntry) -> bool {
    let Some(applied) = entry.site_ceiling else {
        return false;
    };
    let site = Site::load(&node.config, &node.store);
    let device = node
        .get_session()
        .and_then(|session| session.find_device(&entry.gpu));
    device.is_ok_and(|device| {
        let policy = site.read_policy(&*device).0;
        let mut ceilings = policy
            .ceiling
            .limit
            .into_iter()
            .chain(policy.unlicensed_limit);
        !policy.ceiling.is_incomplete && ceilings.all(|ceiling| ceiling > applied)
    })
}

fn converge_device(
    node: &Node,
    device: &dyn Device,
    trigger: ConvergeTrigger,
) -> Result<Option<String>, GpuError> {
    node.with_locked_gpu(device, |gpu| {
        let report = check_report(gpu.converge(trigger, |_| {}))?;
        let causes: String = report
            .drift
            .iter()
            .map(|drift| format!("{drift}; "))
            .collect();
        Ok(report
            .wrote
            .then(|| format!("{causes}now at {}", gpu.read_effective_settings())))
    })
}

pub(crate) fn converge_gpus(
    node: &Node,
    trigger: ConvergeTrigger,
    gpus: Vec<GpuRef>,
) -> RepairReport {
    let results = node.run_on_gpus(gpus.iter().map(|gpu| (gpu.clone(), ())), |device, ()| {
        converge_device(node, device, trigger)
    });
    let mut report = RepairReport::default();
    gpus.iter()
        .zip(results)
        .for_each(|(gpu, result)| report.add_result(node, &gpu.uuid, result));
    report
}

pub(crate) fn converge_all_gpus(node: &Node, trigger: ConvergeTrigger) -> RepairReport {
    let mut report = RepairReport::default();
    match node.run_on_all_gpus(|device| converge_device(node, device, trigger)) {
        Ok(results) => (0..)
            .zip(results)
            .for_each(|(index, result)| report.add_result(node, &format!("GPU {index}"), result)),
        Err(error) => report.add_result(node, "all GPUs", Err(error.into())),
    }
    report
}

/// Looks for the site's own clock lock on GPUs that a job keeps busy and gpupower has not locked.
fn observe_site_clock_locks(node: &Node) {
    let is_observable = |entry: &JournalEntry| {
        let sets_own_clocks = node.has_gpu_freq_job(entry)
            || (entry.claims.iter()).any(|claim| claim.target.max_slowdown.is_some());
        !is_unclaimed(node, entry) && !entry.has_lock() && !sets_own_clocks
    };
    let entries = JournalEntry::load_all(&node.store)
        .into_iter()
        .filter(is_observable);
    node.run_on_gpus(
        entries.map(|entry| (entry.gpu.clone(), entry)),
        |device, before| {
            // Without the GPU's lock, since this can take a second.
            let lock = detect_site_clock_lock(device, before.site_clock_lock);
            if lock == before.site_clock_lock {
                return Ok(());
            }
            node.with_locked_gpu(device, |gpu| {
                if gpu.journal.entry == before && is_observable(&before) {
                    log::info!(
                        "{}: the site's clock lock is {:?}",
                        before.gpu.uuid,
                        lock.map(|lock| lock.to_string())
                    );
                    gpu.journal.entry.site_clock_lock = lock;
                    let _ = gpu.journal.save();
                }
                Ok(())
            })
        },
    );
}
