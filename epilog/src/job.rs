//! The epilog of a job on one node.

use gpupower_accounting::publish::wait_before_requeue;
use gpupower_base::Status;
use gpupower_base::time::get_uptime_ms;
use gpupower_config::Mode;
use gpupower_node::lifecycle::{
    DrainFailed, drain_if_changed, drain_node, list_jobs_with_steps, publish_entry, release_job,
    spool_job,
};
use gpupower_node::recovery::repair_gpus;
use gpupower_node::{Job, JobFile, JobGpu, Node};
use gpupower_profiles::Request;
use gpupower_protocol::RepairScope;
use gpupower_slurm::{JobEnv, NodeConf};

/// Where nothing that is left can concern Slurm, `respond` is called with the result before that
/// work is done.
pub fn run_epilog(
    node: &Node,
    env: JobEnv,
    respond: impl FnOnce(&Result<(), DrainFailed>),
) -> Result<(), DrainFailed> {
    let id = env.id;
    let _lock = node
        .lock_job(id)
        .inspect_err(|error| log::error!("job {id}: {error}"));
    let file = node.load_job_file(id);
    if matches!(&file, Ok(Some(JobFile::Open(job))) if is_for_earlier_run(node, job, &env)) {
        log::info!("job {id}: ignoring the epilog of an earlier run");
        return Ok(());
    }
    let is_repeated = node.mark_job_ended(id);
    match file {
        Ok(Some(JobFile::Open(job))) => finish_job(node, *job, &env, respond),
        Ok(Some(JobFile::Finalized { entry })) => {
            publish_entry(node, id, &entry);
            Ok(())
        }
        Ok(None) => {
            if !is_repeated && node.config.mode != Mode::Off {
                spool_unmeasured_job(node, Job::new(node, env), Status::NOT_APPLIED);
            }
            Ok(())
        }
        Err(error) => {
            log::error!("job {id}: {error}");
            node.quarantine_job(id);
            let job = Job::new(node, env);
            let result = drain_node(
                node,
                &job,
                &repair_gpus(node, RepairScope::Stale, false).failures,
            );
            spool_unmeasured_job(node, job, Status::OK);
            result
        }
    }
}

/// A requeued job keeps its ID, and Slurm can repeat the first run's epilog during the second.
/// That epilog's restart count is at most the second run's, while the second run's own is at least.
fn is_for_earlier_run(node: &Node, job: &Job, env: &JobEnv) -> bool {
    let restarts = job.env.restarts.unwrap_or(0);
    if job.is_ending || restarts == 0 || env.restarts > Some(restarts) {
        return false;
    }
    if env.restarts.is_some_and(|count| count < restarts)
        || env
            .start_time
            .zip(job.env.start_time)
            .is_some_and(|(own, current)| own < current)
    {
        return true;
    }
    // An epilog waits for its run's steps, and its job is no longer running.
    let has_steps = list_jobs_with_steps(&job.env.node).contains(&env.id);
    let arguments = [
        "--noheader",
        "--all",
        "--states=RUNNING,SUSPENDED",
        "--format=%A",
        "--nodelist",
        &job.env.node,
    ];
    match node
        .prepare_slurm(&job.slurm)
        .run_command("squeue", &arguments)
    {
        Ok(running) => running
            .split_whitespace()
            .any(|id| id.parse() == Ok(env.id)),
        Err(_) => has_steps,
    }
}

fn finish_job(
    node: &Node,
    mut job: Job,
    env: &JobEnv,
    respond: impl FnOnce(&Result<(), DrainFailed>),
) -> Result<(), DrainFailed> {
    if !std::mem::replace(&mut job.is_ending, true) && job.boot_id == node.store.boot_id {
        job.last_seen_uptime_ms = Some(get_uptime_ms());
    }
    node.save_job_or_log(&mut job);
    let (is_released, result) = release_job(node, &mut job);
    if !is_released {
        return result;
    }
    // Before 26.05 only a job's newest row can be written, and a requeue makes a new one as soon
    // as the epilogs end. After a node failure the restart count does not show that yet.
    let is_requeued = env.restarts > job.env.restarts.or(Some(0))
        || job.requeues_on_exit && env.exit_code.is_some_and(|code| code != 0);
    if !is_requeued && job.env.nodes <= Some(1) {
        respond(&result);
    }
    if let Some(entry) = spool_job(node, &mut job, |_| {}) {
        wait_before_requeue(&node.get_spool(), &entry, &node.config, is_requeued);
    }
    result
}

/// Records that the prolog never ran here, or that its file is unreadable. `status` applies if the
/// job requested a profile.
fn spool_unmeasured_job(node: &Node, mut job: Job, status: Status) {
    let conf = NodeConf::read(&job.slurm.find_conf_path(), &job.env.node).ok();
    if job.env.gpus.is_empty()
        || conf
            .as_ref()
            .is_some_and(|conf| conf.gres.is_other_vendor())
    {
        return;
    }
    job.lacks_slurmdbd = conf.is_some_and(|conf| !conf.uses_slurmdbd);
    // An epilog's count may be one ahead of its run's.
    job.env.restarts = None;
    job.gpus = job
        .env
        .gpus
        .iter()
        .map(|&id| JobGpu {
            id,
            ..JobGpu::default()
        })
        .collect();
    job.requested = job.env.option.as_deref().and_then(Request::get_label);
    job.status = if job.requested.is_some() {
        status
    } else {
        Status::OK
    };
    spool_job(node, &mut job, |record| record.duration_ms = 0);
}

/// After an epilog that keeps crashing. It makes no driver call.
pub fn abandon_epilog(node: &Node, job: u32) -> Result<(), DrainFailed> {
    node.load_job(job).map_or(Ok(()), |job| {
        drain_if_changed(
            node,
            &job,
            job.gpus
                .iter()
                .map(|gpu| (gpu.id, "the epilog was killed or hung"))
                .collect(),
        )
    })
}
