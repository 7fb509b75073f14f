//! The tuner's process: one thread for each tuned GPU, so that a slow one does not delay the others.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, ScopedJoinHandle};

use gpupower_autotune::JobParameters;
use gpupower_base::time::get_uptime_ms;
use gpupower_control::{Claim, JournalEntry};
use gpupower_device::{GpuRef, Session};
use jiff::{SignedDuration, Timestamp};

use super::gpu::{GpuTuner, to_fraction};
use super::sampler::{get_window, get_window_start, sample_window, sleep_until};
use super::watchdog::Watchdog;
use crate::error::GpuError;
use crate::node::Node;
use crate::wake::{WakeReason, is_agent_running, wake_agent};

/// Held by the one process that tunes the node's GPUs.
pub(super) const LOCK_KEY: &str = "tuner";
/// A device whose call has timed out stays failed, so it is reopened after this many windows in a
/// row without a sample.
const MAX_MISSED_WINDOWS: u32 = 15;
/// For a job whose size Slurm has not told. Too high a count only widens the margin.
const UNKNOWN_NODE_COUNT: u32 = 64;

/// The claim on a lost GPU outlives its job, and must not keep the driver open.
pub(crate) fn needs_tuning(node: &Node, entry: &JournalEntry) -> bool {
    (entry.claims.iter())
        .any(|claim| claim.target.max_slowdown.is_some() && node.has_job(claim.job))
}

/// Returns when no claim has `max_slowdown`. While another tuner runs, as one that has outlived
/// its agent does, this one only waits to replace it.
pub fn run_tuner(node: &Node) {
    let _watchdog = Watchdog::start(&node.hook);
    let session = match node.get_session() {
        Ok(session) => session,
        Err(error) => return log::error!("cannot tune: {error}"),
    };
    let latest_node = Mutex::new(None);
    let mut lock = None;
    thread::scope(|scope| {
        let mut threads: BTreeMap<String, ScopedJoinHandle<()>> = BTreeMap::new();
        loop {
            threads.retain(|_, thread| !thread.is_finished());
            let mut entries = JournalEntry::load_all(&node.store);
            entries.retain(|entry| needs_tuning(node, entry));
            if entries.is_empty() && threads.is_empty() {
                return;
            }
            lock = lock.take().or_else(|| node.store.try_lock(LOCK_KEY));
            if let Some(reloaded) = reload_node(node, &session).filter(|_| lock.is_some()) {
                // Without the agent, nothing would end the overrides if this process hung.
                if !entries.is_empty() && !is_agent_running(&node.store) {
                    wake_agent(&reloaded, WakeReason::StateChanged);
                }
                *latest_node.lock().unwrap_or_else(PoisonError::into_inner) =
                    Some(Arc::new(reloaded));
                for JournalEntry { gpu, .. } in entries {
                    let get_node = || {
                        latest_node
                            .lock()
                            .unwrap_or_else(PoisonError::into_inner)
                            .clone()
                            .expect("set before any thread starts")
                    };
                    threads.entry(gpu.uuid.clone()).or_insert_with(|| {
                        scope.spawn(move || {
                            tune_gpu(&gpu, get_node).unwrap_or_else(|error| {
                                log::warn!("cannot tune {}: {error}", gpu.uuid)
                            })
                        })
                    });
                }
            }
            // Shortly before the window ends, so that its threads converge under a fresh configuration.
            let window = get_window(Timestamp::now() + SignedDuration::from_secs(1));
            sleep_until(get_window_start(window + 1) - SignedDuration::from_millis(500));
        }
    });
}

fn reload_node(node: &Node, session: &Session) -> Option<Node> {
    let reloaded =
        Node::open(node.hook.clone()).inspect_err(|error| log::error!("cannot tune: {error}"));
    Some(reloaded.ok()?.with_session(session.clone()))
}

/// Returns when the GPU has no claim with `max_slowdown`, or needs to be reopened.
fn tune_gpu(gpu: &GpuRef, get_node: impl Fn() -> Arc<Node>) -> Result<(), GpuError> {
    let device = get_node().get_session()?.find_device(gpu)?;
    let mut tuner = GpuTuner::new(&*device)?;
    let (mut window, mut sample, mut missed_count) = (get_window(Timestamp::now()), None, 0);
    while missed_count < MAX_MISSED_WINDOWS {
        let node = get_node();
        let is_needed = node.with_locked_gpu(&*device, |gpu| {
            tuner.start_window(&node, gpu, window, sample, |claim| {
                read_parameters(&node, claim)
            });
            Ok(needs_tuning(&node, &gpu.journal.entry))
        })?;
        if !is_needed {
            break;
        }
        sample = sample_window(&*device, window);
        missed_count = if sample.is_some() {
            0
        } else {
            missed_count + 1
        };
        window = get_window(Timestamp::now());
    }
    Ok(())
}

/// The start is the job's or the step's, which its nodes share, and not this process's.
fn read_parameters(node: &Node, claim: &Claim) -> Option<JobParameters> {
    let job = node.load_job(claim.job)?;
    let gpus = match claim.step {
        Some(id) => &job.open_steps.iter().find(|step| step.id == id)?.gpus,
        None => &job.gpus,
    };
    let start_uptime_ms = gpus
        .iter()
        .find_map(|gpu| gpu.start)
        .map(|reading| reading.uptime_ms);
    let start_time = start_uptime_ms.map_or(job.start_time, |start_ms| {
        Timestamp::now()
            - SignedDuration::from_millis(get_uptime_ms().saturating_sub(start_ms) as i64)
    });
    Some(JobParameters {
        job_id: claim.job,
        max_slowdown: to_fraction(claim.target.max_slowdown?),
        gpu_count: job
            .env
            .nodes
            .unwrap_or(UNKNOWN_NODE_COUNT)
            .saturating_mul(gpus.len() as u32),
        start_window: get_window(start_time),
    })
}
