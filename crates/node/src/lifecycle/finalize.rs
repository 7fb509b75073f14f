//! The end of a job on one node: restore, drain if that fails, and spool the node record.

use gpupower_accounting::{NodeRecord, SpoolEntry, publish};
use gpupower_base::Status;
use gpupower_base::time::get_uptime_ms;
use gpupower_control::JournalEntry;
use gpupower_protocol::get_job_file_name;

use super::node_meter::{add_node_energy, read_node_energy};
use super::record::build_node_record;
use super::release::{ClaimOwner, complete_end_readings, release_gpus};
use super::steps::end_step;
use crate::job::{Job, JobGpu};
use crate::job_store::JobFile;
use crate::node::Node;
use crate::wake::{WakeReason, wake_agent};

/// From the start of the epilog to the reading of the whole node's meter.
const MAX_METER_DELAY_MS: u64 = 10_000;

/// A GPU is left changed and the controller could not be told, so the hook must fail instead.
#[derive(Debug)]
pub struct DrainFailed;

fn get_claim_owner(job: &Job) -> Option<ClaimOwner> {
    job.is_enforcing.then_some(ClaimOwner {
        job: job.env.id,
        step: None,
    })
}

/// Restores and reads the job's GPUs, and drains the node for one that is left changed. Returns
/// false when some are hidden from this process, in which case the agent finalizes the job.
/// The caller holds the job's lock.
pub fn release_job(node: &Node, job: &mut Job) -> (bool, Result<(), DrainFailed>) {
    if job.boot_id != node.store.boot_id {
        let unread = job
            .gpus
            .iter_mut()
            .filter(|gpu| gpu.end.is_none() && !gpu.status.is_undercounted());
        unread.for_each(|gpu| gpu.status |= Status::COUNTER_RESET);
        return (true, Ok(()));
    }
    while let Some(step) = job.open_steps.last().map(|step| step.id) {
        end_step(node, job, step, Status::LATE);
    }
    let owner = get_claim_owner(job);
    let (hidden, failures): (Vec<_>, Vec<_>) = release_gpus(node, &mut job.gpus, owner)
        .into_iter()
        .partition(|(_, error)| error.is_hidden() && !node.sees_all_gpus);
    node.save_job_or_log(job);
    if !hidden.is_empty() {
        wake_agent(node, WakeReason::RepairNeeded);
    }
    (hidden.is_empty(), drain_if_changed(node, job, failures))
}

/// Completes the readings and replaces the job's file with its spool entry.
pub fn spool_job(
    node: &Node,
    job: &mut Job,
    edit_record: impl FnOnce(&mut NodeRecord),
) -> Option<SpoolEntry> {
    // Whoever finalizes a job after its epilog was killed would read the next job's energy too.
    let is_timely = |seen_ms| get_uptime_ms().saturating_sub(seen_ms) <= MAX_METER_DELAY_MS;
    let node_energy =
        read_node_energy(node, job).filter(|_| job.last_seen_uptime_ms.is_some_and(is_timely));
    if job.boot_id == node.store.boot_id {
        complete_end_readings(node, &mut job.gpus);
    }
    let mut record = add_node_energy(build_node_record(node, job), node_energy);
    edit_record(&mut record);
    log::info!("{record}");
    // With only the mirror, the primary file is finalized once its directory is trusted again.
    if job.lacks_slurmdbd || node.store.is_mirror {
        node.remove_job(job.env.id);
        return None;
    }
    let entry = SpoolEntry::new(record, &job.env, job.slurm.clone(), job.start_time);
    publish_entry(node, job.env.id, &entry);
    Some(entry)
}

/// Moves `entry` from the job's file to the spool, and wakes the publisher.
pub fn publish_entry(node: &Node, job: u32, entry: &SpoolEntry) {
    let result = node.get_spool().enqueue(entry, &get_job_file_name(job));
    // After a failed rename the job's file holds the entry, and recovery tries again.
    if result.is_ok() || !matches!(node.load_job_file(job), Ok(Some(JobFile::Finalized { .. }))) {
        node.remove_job(job);
    }
    if !publish::wake_publisher() {
        wake_agent(node, WakeReason::StateChanged);
    }
    if let Err(error) = result {
        log::error!(
            "job {job}: cannot spool its node record, so it is published from memory: {error}"
        );
        publish::submit_unspooled(entry);
    }
}

fn mark_stale(node: &Node, job: &mut Job) {
    if !job.is_ending {
        log::warn!(
            "job {}: it has ended without its epilog, so it is finalized now",
            job.env.id
        );
    }
    job.is_ending = true;
    if job
        .gpus
        .iter()
        .any(|gpu| gpu.gpu.is_some() && gpu.end.is_none())
    {
        job.status |= Status::LATE;
    }
    node.mark_job_ended(job.env.id);
}

/// Finalizes a job whose epilog did not run or did not finish, and returns whether it could.
/// The caller holds the job's lock.
pub fn finalize_stale_job(node: &Node, mut job: Job) -> bool {
    mark_stale(node, &mut job);
    // A failed drain has been logged, and the next repair reports the GPU again.
    let (is_released, _) = release_job(node, &mut job);
    if is_released {
        spool_job(node, &mut job, |_| {});
    }
    is_released
}

/// Releases those GPUs of a stale job that `is_reassigned` selects. This keeps its settings from
/// becoming the next job's baseline, and that job's energy from being counted as its own.
/// The caller holds the stale job's lock, and finalizes it later.
pub fn evict_job(node: &Node, job: &mut Job, is_reassigned: impl Fn(&JobGpu) -> bool) {
    mark_stale(node, job);
    if job.boot_id == node.store.boot_id {
        let owner = get_claim_owner(job);
        release_gpus(
            node,
            job.gpus.iter_mut().filter(|gpu| is_reassigned(gpu)),
            owner,
        );
        // A later reading would include the next job's energy.
        let unread = job
            .gpus
            .iter_mut()
            .filter(|gpu| is_reassigned(gpu) && gpu.end.is_none());
        unread.for_each(|gpu| gpu.start = None);
    }
    node.save_job_or_log(job);
}

/// Logs `failures`, each with its GPU's number, and drains the node if any left a GPU changed.
pub fn drain_if_changed(
    node: &Node,
    job: &Job,
    failures: Vec<(u32, impl std::fmt::Display)>,
) -> Result<(), DrainFailed> {
    // A site limit alone is not something that the job has left behind.
    let had_profile =
        job.requested.is_some() || !job.steps.is_empty() || !job.open_steps.is_empty();
    let mut reasons = Vec::new();
    for (id, failure) in failures {
        let Some(gpu) = job
            .gpus
            .iter()
            .find(|gpu| gpu.id == id)
            .and_then(|gpu| gpu.gpu.as_ref())
        else {
            continue;
        };
        let reason = format!("GPU {id} ({}): {failure}", gpu.uuid);
        log::error!("job {}: {reason}", job.env.id);
        let entry = JournalEntry::load(&node.store, gpu);
        // The settings are then the next job's, whose own epilog drains if it cannot restore them.
        let has_next_profile = (entry.claims.iter()).any(|claim| {
            claim.job != job.env.id && !claim.target.is_empty() && node.has_job(claim.job)
        });
        let is_left_changed = had_profile && entry.is_changed() && !has_next_profile;
        if job.is_enforcing && (entry.is_baseline_lost || is_left_changed) {
            reasons.push(reason);
        }
    }
    drain_node(node, job, &reasons)
}

/// Does nothing without a reason.
pub fn drain_node(node: &Node, job: &Job, reasons: &[String]) -> Result<(), DrainFailed> {
    let reason = match reasons {
        [] => return Ok(()),
        [only] => format!("gpupower could not restore {only}"),
        [first, others @ ..] => format!(
            "gpupower could not restore {first} (and {} more)",
            others.len()
        ),
    };
    log::error!("draining {}: {reason}", job.env.node);
    node.prepare_slurm(&job.slurm)
        .drain(&job.env.node, &reason)
        .map_err(|error| {
            log::error!("{error}");
            DrainFailed
        })
}
