//! The budget's status as Prometheus samples.

use gpupower_budget::NodeState;
use gpupower_node::budget::BudgetStatus;

/// The name, the help text, the job and the value.
pub type BudgetSample = (&'static str, &'static str, Option<u32>, Option<f64>);

#[rustfmt::skip]
pub fn list_samples(status: &BudgetStatus) -> Vec<BudgetSample> {
    let summary = &status.summary;
    let silent_count = summary.nodes.iter().filter(|node| node.state == NodeState::Silent).count();
    let totals = [
        ("budget_watts", "The budget that applies now.", status.budget_w),
        ("budget_allocated_watts", "The most that the limits add up to.", Some(summary.allocated_w)),
        ("budget_reserved_watts", "Allocated to silent nodes and GPUs.", Some(summary.reserved_w)),
        ("budget_draw_watts", "What the answering nodes' GPUs draw.", summary.draw_w),
        ("budget_in_force", "Whether the limits are within it.", Some(u8::from(status.in_force).into())),
        ("budget_silent_nodes", "Nodes that do not answer.", Some(silent_count as f64)),
        ("budget_updated_timestamp_seconds", "The last rebalancing.", Some(status.updated.as_second() as f64)),
    ];
    let jobs = summary.jobs.iter().flat_map(|job| {
        [
            ("budget_job_allocated_watts", "The sum of the job's ceilings.", Some(job.usage.allocated_w)),
            ("budget_job_guaranteed_watts", "The job's guaranteed share.", Some(job.guaranteed_w)),
            ("budget_job_requested_watts", "The job's limits without a budget.", Some(job.requested_w)),
            ("budget_job_draw_watts", "What the job's GPUs draw.", job.usage.draw_w),
        ]
        .map(|(name, help, value)| (name, help, Some(job.job), value))
    });
    totals.map(|(name, help, value)| (name, help, None, value)).into_iter().chain(jobs).collect()
}
