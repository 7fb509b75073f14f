//! The end of a step that has a profile of its own.

use gpupower_accounting::StepUsage;
use gpupower_base::{GpuSettings, Millijoules, Status};

use super::node_meter::{includes_gpus, read_node_energy};
use super::record::compute_gpu_usage;
use super::release::{ClaimOwner, release_gpus};
use super::step_sockets::list_steps_on_node;
use crate::error::GpuError;
use crate::job::Job;
use crate::node::Node;

/// Puts the job's profile back, and returns the step's usage and the first failure.
/// The caller holds the job's lock and saves the job.
pub fn end_step(
    node: &Node,
    job: &mut Job,
    step: u32,
    status: Status,
) -> Option<(StepUsage, Option<GpuError>)> {
    let mut open = job
        .open_steps
        .remove(job.open_steps.iter().position(|open| open.id == step)?);
    let owner = job.is_enforcing.then_some(ClaimOwner {
        job: job.env.id,
        step: Some(step),
    });
    let failures = release_gpus(node, &mut open.gpus, owner);
    for (id, error) in &failures {
        log::error!("job {} step {step}: GPU {id}: {error}", job.env.id);
    }
    let (gpus, durations): (Vec<_>, Vec<_>) = open.gpus.iter().map(compute_gpu_usage).unzip();
    let node_energy = open.start_node_energy.and_then(|start| {
        let end = read_node_energy(node, job)?.total?;
        Some(Millijoules(end.0.checked_sub(start.0)?))
    });
    let usage = StepUsage {
        node_energy: node_energy
            .filter(|&total| status == Status::OK && includes_gpus(total, &gpus)),
        id: step,
        count: 1,
        profile: open.profile,
        gpus: gpus.len() as u32,
        duration_ms: durations.into_iter().max().unwrap_or(0),
        energy: gpus
            .iter()
            .filter_map(|gpu| gpu.energy)
            .reduce(|a, b| [a, b].into_iter().sum()),
        effective: GpuSettings::combine_tightest(gpus.iter().map(|gpu| gpu.effective)),
        status: status | gpus.iter().map(|gpu| gpu.status).collect(),
    };
    job.add_step(usage.clone());
    Some((
        usage,
        failures
            .into_iter()
            .next()
            .map(|(_, error)| error)
            .filter(|_| job.is_enforcing),
    ))
}

/// Ends the steps whose slurmstepd was killed before it could, and returns whether there were any.
pub fn end_dead_steps(node: &Node, job: &mut Job) -> bool {
    let dead = job
        .open_steps
        .iter()
        .filter(|step| step.owner.is_some_and(|owner| !owner.is_alive()));
    // A process ID from a job's own PID namespace means nothing here, so the socket decides.
    let has_socket =
        |step: u32| list_steps_on_node().contains(&(job.env.node.clone(), job.env.id, step));
    let dead: Vec<u32> = dead
        .map(|step| step.id)
        .filter(|&step| !has_socket(step))
        .collect();
    for &step in &dead {
        end_step(node, job, step, Status::LATE);
    }
    !dead.is_empty()
}
