//! The end of a step that has a profile of its own.

use gpupower_base::Status;
use gpupower_node::lifecycle::end_step;
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_node::{Job, Node};
use gpupower_protocol::{Response, STEP_REPORT};

/// With `report`, the response has the step's usage. The caller holds the job's lock and saves it.
pub fn finish_step(node: &Node, job: &mut Job, step: u32, report: bool) -> Response {
    let Some((usage, failure)) = end_step(node, job, step, Status::OK) else {
        return Response::default();
    };
    if failure.is_some() {
        job.status |= Status::NOT_APPLIED;
        wake_agent(node, WakeReason::RepairNeeded);
    }
    if report {
        Response::default().with_message(format!("{STEP_REPORT}{usage}"), false)
    } else {
        Response::default()
    }
}
