//! Replacing a running job's profile on this node, under the policy of a submission.

use gpupower_base::{Status, Target};
use gpupower_config::JobLookup;
use gpupower_node::lifecycle::{ClaimRequest, acquire_gpus, close_segment};
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_node::{Job, Node};
use gpupower_protocol::{Outcome, Response};

use crate::announcement::{group_by_text, update_notice};

/// The caller has authorized the user, holds the job's lock and saves the job.
pub fn update_job_profile(node: &Node, job: &mut Job, option: &str) -> Response {
    let lookup = JobLookup::from_env(&node.config, &job.slurm, &job.env);
    let decision = node
        .config
        .select_for_step(&lookup, option, job.is_enforcing);
    if let Some(refusal) = decision.refusal {
        log::warn!("job {}: update refused: {refusal}", job.env.id);
        return Response::from_outcome(Outcome::Refused).with_message(refusal, true);
    }
    close_segment(node, job);
    if !job.failures.is_empty() {
        job.status |= Status::NOT_APPLIED;
    }
    job.gpus
        .iter_mut()
        .for_each(|gpu| gpu.target = Target::default());
    // Saved first, so that a failed restore drains the node even if this process dies now.
    job.requested = decision.requested.clone().or(job.requested.take());
    node.save_job_or_log(job);
    let request = ClaimRequest {
        job: job.env.id,
        selection: decision.selection,
        is_enforcing: job.is_enforcing,
        is_required: decision.required,
        is_update: true,
        ..ClaimRequest::default()
    };
    let result = acquire_gpus(node, &mut job.gpus, &request);
    let has_failed = !result.failures.is_empty();
    (job.is_required, job.notice.is_required) = (decision.required, decision.required);
    job.profile = decision.requested.clone().filter(|_| result.is_applied);
    if !has_failed {
        job.requested = decision.requested;
    }
    job.remarks = group_by_text(result.remarks, job.gpus.len());
    job.failures = group_by_text(result.failures, job.gpus.len());
    update_notice(job);
    let line = job.notice.lines.join("; ");
    log::info!("job {}: updated: {line}", job.env.id);
    wake_agent(
        node,
        if has_failed {
            WakeReason::RepairNeeded
        } else {
            WakeReason::StateChanged
        },
    );
    Response::from_outcome(if has_failed {
        Outcome::Refused
    } else {
        Outcome::Success
    })
    .with_message(line, has_failed)
}
