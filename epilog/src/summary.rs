//! The lines that end a job's output.

use gpupower_accounting::{NodeEnergy, sum};
use gpupower_base::Status;
use gpupower_node::lifecycle::measure_running_job;
use gpupower_node::tuning::read_job_summary;
use gpupower_node::{Job, Node};
use gpupower_protocol::Response;

/// Other nodes report only after the output is closed, so this covers one node.
pub fn summarize_job(node: &Node, job: Job) -> Response {
    let scope = match job.env.nodes {
        Some(count) if count > 1 => format!("{} only (1 of {count} nodes)", job.env.node),
        _ => job.env.node.clone(),
    };
    let record = measure_running_job(node, job);
    let total = sum(std::slice::from_ref(&record), 1, None);
    let mut usage = match record.energy().zip(total.avg_w) {
        Some((energy, watts)) => format!(
            "{energy} in {:.0} s, {watts} W per GPU",
            record.duration_ms as f64 / 1000.0
        ),
        None => "unknown".to_owned(),
    };
    if let Some(percent) = total.cap_pct {
        usage += &format!(", at the power cap {percent}% of the time");
    }
    if total.idle_gpus > 0 {
        usage += &format!(
            "; {} of {} GPUs were idle",
            total.idle_gpus,
            record.gpus.len()
        );
    }
    if let Some(limit) = total.site_limit {
        usage += &if total.status.contains(Status::BUDGET) {
            format!("; the cluster's power budget held it as low as {limit}")
        } else {
            format!("; a site limit held it at {limit}")
        };
        if let Some(seconds) = total.limited_s {
            usage += &format!(" for {seconds} s");
        }
    }
    if total.status != Status::OK {
        usage += &format!(" [{}]", total.status);
    }
    let mut response =
        Response::default().with_message(format!("GPU energy on {scope}: {usage}"), false);
    if let Some(NodeEnergy {
        total: Some(energy),
        source: Some(source),
        ..
    }) = &record.node_energy
    {
        let line =
            format!("whole-node energy on {scope}: {energy}, GPUs included (source: {source})");
        response = response.with_message(line, false);
    }
    if let Some(summary) = read_job_summary(&node.store, record.job, record.duration_ms) {
        response = response.with_message(format!("self-tuning on {scope}: {summary}"), false);
    }
    response.with_message(
        format!(
            "the final figure and each GPU's share: gpupower job {}",
            record.job
        ),
        false,
    )
}
