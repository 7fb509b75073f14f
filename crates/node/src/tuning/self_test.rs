//! The tuner on a drained node, under a load that an admin supplies.

use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use gpupower_autotune::{JobParameters, Sample};
use gpupower_base::{BasisPoints, Target};
use gpupower_control::{Claim, ConvergeTrigger};
use jiff::Timestamp;
use serde::Serialize;

use super::gpu::{GpuTuner, to_fraction};
use super::process::LOCK_KEY;
use super::sampler::{get_window, sample_window};
use super::state::{TuningStatus, read_gpu_status, remove_job_state};
use super::watchdog::Watchdog;
use crate::error::{GpuError, NodeError};
use crate::gpus::{LockedGpu, check_report};
use crate::node::Node;
use crate::self_test::{TestResult, Verdict, require_unused_node};
use crate::wake::{WakeReason, wake_agent};

/// No job has this ID, so the agent drops the claims if this process is killed.
const JOB_ID: u32 = 0;

/// What one GPU did in a window, and what its controller chose for the next.
#[derive(Debug, Serialize)]
pub struct WindowReport {
    pub gpu: u32,
    pub sample: Sample,
    pub next: TuningStatus,
}

/// Tunes every GPU until `load` exits. Returns its exit status and a result for each GPU.
pub fn run_auto_test(
    node: &Node,
    max_slowdown: BasisPoints,
    load: &mut Command,
    report_window: impl Fn(WindowReport) + Sync,
) -> Result<(ExitStatus, Vec<TestResult>), NodeError> {
    require_unused_node(node)?;
    let _lock = node.store.lock(LOCK_KEY, node.get_lock_deadline())?;
    let gpu_count = node.get_session()?.count_devices()?;
    if gpu_count == 0 {
        return Err(NodeError::NoGpus);
    }
    wake_agent(node, WakeReason::StateChanged);
    let _watchdog = Watchdog::start(&node.hook);
    remove_job_state(&node.store, JOB_ID);
    let parameters = JobParameters {
        job_id: JOB_ID,
        max_slowdown: to_fraction(max_slowdown),
        gpu_count,
        start_window: get_window(Timestamp::now()),
    };
    let program = load.get_program().to_string_lossy().into_owned();
    let mut child = load.spawn().map_err(|error| {
        std::io::Error::new(error.kind(), format!("cannot run {program}: {error}"))
    })?;
    let has_load_ended = AtomicBool::new(false);
    let tune_gpu = |gpu: &mut LockedGpu| {
        if gpu.journal.entry.is_changed() || !gpu.journal.entry.claims.is_empty() {
            return Ok((
                Verdict::Failed,
                "it is not at its baseline; run gpupower restore".to_owned(),
            ));
        }
        let mut tuner = GpuTuner::new(gpu.device)?;
        let claim = Claim {
            job: JOB_ID,
            target: Target {
                max_slowdown: Some(max_slowdown),
                ..Target::default()
            },
            ..Claim::default()
        };
        gpu.journal.entry.claims = vec![claim];
        let (mut sample, mut status) = (None, None);
        while !has_load_ended.load(Ordering::Relaxed) {
            let window = get_window(Timestamp::now());
            tuner.start_window(node, gpu, window, sample, |_| Some(parameters));
            status = read_gpu_status(&node.store, &gpu.journal.entry);
            if let Some((sample, next)) = sample.zip(status) {
                report_window(WindowReport {
                    gpu: gpu.device.get_ref().index,
                    sample,
                    next,
                });
            }
            sample = sample_window(gpu.device, window);
        }
        check_report(gpu.converge(ConvergeTrigger::Edit, Vec::clear))?;
        Ok(judge_result(status, tuner.has_failed_write()))
    };
    let (exit_status, outcomes) = thread::scope(|scope| {
        let waiter = scope.spawn(|| {
            let exit_status = child.wait();
            has_load_ended.store(true, Ordering::Relaxed);
            exit_status
        });
        let outcomes = node.run_on_all_gpus(|device| node.with_locked_gpu(device, tune_gpu));
        (waiter.join().expect("waiting does not panic"), outcomes)
    });
    remove_job_state(&node.store, JOB_ID);
    let build_result = |(gpu, outcome): (u32, Result<_, GpuError>)| {
        let (result, detail) = outcome.unwrap_or_else(|error| (Verdict::Failed, error.to_string()));
        TestResult {
            gpu,
            test: "auto",
            result,
            detail,
        }
    };
    Ok((
        exit_status?,
        (0..).zip(outcomes?).map(build_result).collect(),
    ))
}

fn judge_result(status: Option<TuningStatus>, has_failed_write: bool) -> (Verdict, String) {
    match status
        .map(|status| status.estimate)
        .filter(|estimate| estimate.has_effect())
    {
        _ if has_failed_write => (
            Verdict::Failed,
            "the GPU refused a setting; see the system log".to_owned(),
        ),
        None => (
            Verdict::Skipped,
            "it had no load for long enough to tune".to_owned(),
        ),
        Some(estimate) if estimate.slowdown_pct.low > estimate.max_slowdown_pct => {
            (Verdict::Failed, estimate.to_string())
        }
        Some(estimate) => (Verdict::Passed, estimate.to_string()),
    }
}
