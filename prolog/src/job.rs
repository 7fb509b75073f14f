//! The start of a job on one node.

use std::path::Path;

use gpupower_config::{Decision, JobLookup, Mode};
use gpupower_node::lifecycle::{
    ClaimRequest, acquire_gpus, complete_start_readings, evict_job, finalize_stale_job,
    find_job_license, publish_entry, start_node_meter,
};
use gpupower_node::site::Site;
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_node::{Job, JobFile, JobGpu, Node};
use gpupower_protocol::PROGRAM;
use gpupower_slurm::{JobEnv, NodeConf};
use jiff::{SignedDuration, Timestamp};

use crate::announcement::{group_by_text, update_notice};
use crate::mapping::{SkipReason, map_job_gpus};

/// The plugin's prolog and a `Prolog=` script's are at most this far apart.
const MAX_PROLOG_INTERVAL: SignedDuration = SignedDuration::from_mins(10);

/// Never fails, since Slurm would drain the node; the job's notice says what went wrong.
/// `respond` is called once the job may start, before the work that Slurm need not wait for.
pub fn run_prolog(node: &Node, env: JobEnv, respond: impl FnOnce()) {
    if node.config.mode == Mode::Off || env.gpus.is_empty() {
        return;
    }
    let id = env.id;
    let Ok(lock) = node
        .lock_job(id)
        .inspect_err(|error| log::error!("job {id}: {error}"))
    else {
        return;
    };
    let mut job = Job::new(node, env);
    match node.load_job_file(id) {
        Ok(None) => {}
        Ok(Some(JobFile::Open(earlier)))
            if is_same_run(&earlier, &job) && earlier.is_prolog_done =>
        {
            return;
        }
        Ok(Some(JobFile::Open(earlier))) if is_same_run(&earlier, &job) => {}
        Ok(Some(JobFile::Open(earlier))) => drop(finalize_stale_job(node, *earlier)),
        Ok(Some(JobFile::Finalized { entry })) => publish_entry(node, id, &entry),
        Err(_) => node.quarantine_job(id),
    }
    let conf =
        NodeConf::read(&job.slurm.find_conf_path(), &job.env.node).map_err(SkipReason::from_error);
    if conf.as_ref().is_ok_and(|conf| conf.gres.is_other_vendor()) {
        return;
    }
    let skipped = map_job_gpus(node, &mut job, conf.as_ref());
    let evicted = evict_stale_jobs(node, &job);
    let is_started = start_job(node, &mut job, conf.as_ref().ok(), skipped);

    respond();
    if is_started {
        if let Ok(conf) = &conf {
            start_node_meter(node, &job, conf);
        }
        complete_start_readings(node, &mut job.gpus);
        node.save_job_or_log(&mut job);
    }
    drop(lock);
    for id in evicted {
        if let Some(_lock) = node.try_lock_job(id)
            && let Some(stale) = node.load_job(id).filter(|stale| stale.is_ending)
        {
            finalize_stale_job(node, stale);
        }
    }
    wake_agent(node, WakeReason::JobStarted);
}

fn is_same_run(earlier: &Job, job: &Job) -> bool {
    let get_run_key = |job: &Job| {
        (
            job.boot_id.clone(),
            job.env.restarts,
            job.env.start_time,
            job.env.uid,
            job.env.gpus.clone(),
        )
    };
    !earlier.is_ending
        && get_run_key(earlier) == get_run_key(job)
        && job.start_time.duration_since(earlier.start_time).abs() < MAX_PROLOG_INTERVAL
}

/// A job that still holds one of these GPUs has ended. Returns the IDs of such jobs.
fn evict_stale_jobs(node: &Node, job: &Job) -> Vec<u32> {
    let is_reassigned = |stale: &JobGpu| {
        stale
            .gpu
            .as_ref()
            .is_some_and(|gpu| job.holds_gpu(&gpu.uuid))
    };
    let load_overlapping = |id| {
        node.load_job(id)
            .filter(|other| other.gpus.iter().any(is_reassigned))
    };
    let mut evicted = Vec::new();
    for id in node
        .list_job_ids()
        .into_iter()
        .filter(|&id| id != job.env.id)
    {
        // A job whose reassigned GPUs are released already may be locked for long over its others.
        let needs_release = |other: Job| {
            other
                .gpus
                .iter()
                .any(|gpu| is_reassigned(gpu) && gpu.end.is_none())
        };
        if load_overlapping(id).is_some_and(needs_release)
            && let Ok(_lock) = node.lock_job(id)
            && let Some(mut stale) = load_overlapping(id)
        {
            evict_job(node, &mut stale, is_reassigned);
            evicted.push(id);
        }
    }
    evicted
}

fn select_profile(node: &Node, job: &Job) -> Decision {
    // All of a job's nodes must see the same window, so the controller's start time comes first.
    let time = job
        .env
        .start_time
        .and_then(|time| Timestamp::from_second(time).ok())
        .unwrap_or(job.start_time);
    node.config.select_for_job(
        &JobLookup::from_env(&node.config, &job.slurm, &job.env),
        job.env.option.as_deref(),
        time,
    )
}

/// Returns whether the job has a file, without which it gets no profile and no reading.
fn start_job(
    node: &Node,
    job: &mut Job,
    conf: Option<&NodeConf>,
    skipped: Vec<(u32, SkipReason)>,
) -> bool {
    let (id, decision) = (job.env.id, select_profile(node, job));
    (job.requested, job.is_required, job.notice.is_required) = (
        decision.requested.clone(),
        decision.required,
        decision.required,
    );
    if let Some(conf) = conf {
        job.lacks_slurmdbd = !conf.uses_slurmdbd;
        (job.runs_in_job, job.requeues_on_exit) = (conf.runs_in_job(), conf.requeues_on_exit);
        // Slurm 22.05 has a default GpuFreqDef, under which its rsmi plugin resets the clock.
        job.notice.gpu_freq_def = conf.gpu_freq_def.is_some() || conf.gres.uses_rsmi();
    }

    job.license = find_job_license(node, job);

    // Saved before any GPU is changed, and as the job would find it if this process died now.
    job.failures = Vec::from_iter(
        job.requested
            .as_ref()
            .map(|_| "the prolog did not finish".to_owned()),
    );
    job.notice.is_refused = decision.must_fail(false);
    update_notice(job);
    if let Err(error) = node.save_job(job) {
        log::error!("job {id} gets no profile and is not measured: {error}");
        node.remove_job(id);
        return false;
    }

    let selection = decision
        .selection
        .as_ref()
        .filter(|selection| !selection.changes_nothing());
    let is_site_prolog = |script: &String| Path::new(script).file_name() != Some(PROGRAM.as_ref());
    // Also without a profile, since a site limit may begin before the site's prolog has run.
    job.notice.awaits_site_prolog =
        job.is_enforcing && conf.is_some_and(|conf| conf.prologs.iter().any(is_site_prolog));
    let request = ClaimRequest {
        job: id,
        step: None,
        selection: decision.selection.clone(),
        is_enforcing: job.is_enforcing,
        is_required: decision.required,
        is_update: false,
        license_share: job.get_license_share(),
        is_ramped: node
            .config
            .ramp
            .and_then(|ramp| ramp.job_nodes)
            .is_some_and(|nodes| job.env.nodes >= Some(nodes)),
        awaits_site_prolog: job.notice.awaits_site_prolog
            && (selection.is_some() || Site::load(&node.config, &node.store).is_limiting()),
    };
    let mut result = acquire_gpus(node, &mut job.gpus, &request);
    result.failures.extend(
        skipped
            .into_iter()
            .map(|(id, reason)| (id, reason.to_string())),
    );
    // Such a job could break the cluster's budget.
    let exceeds_license = job.license.is_some() && result.may_exceed_ceiling;
    job.notice.is_refused = decision.must_fail(result.failures.is_empty()) || exceeds_license;
    job.profile = selection
        .filter(|_| result.is_applied)
        .map(|selection| selection.label().to_owned());
    job.remarks = group_by_text(result.remarks, job.gpus.len());
    job.failures = decision
        .refusal
        .iter()
        .map(ToString::to_string)
        .chain(group_by_text(result.failures, job.gpus.len()))
        .collect();
    if job.requested.is_none() {
        // With no profile to miss, these only explain a gap in the energy reading.
        job.remarks.append(&mut job.failures);
    }
    if exceeds_license {
        (job.remarks).push("its GPUs cannot be held to the watts of its license".to_owned());
    } else if job.license.is_some_and(|license| license.share.is_none()) {
        (job.remarks).push("slurmctld has not confirmed its license yet".to_owned());
    }
    job.is_prolog_done = true;
    update_notice(job);
    let level = if job.notice.has_failures {
        log::Level::Warn
    } else {
        log::Level::Info
    };
    log::log!(level, "job {id}: {}", job.notice.lines.join("; "));
    node.save_job_or_log(job);
    true
}
