//! The start of a step: its own profile, and what only the job's first step can correct.

use gpupower_base::Status;
use gpupower_config::JobLookup;
use gpupower_control::JournalEntry;
use gpupower_node::lifecycle::{
    ClaimRequest, acquire_gpus, end_dead_steps, read_node_energy, reapply_claims,
};
use gpupower_node::site::Site;
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_node::{Job, JobGpu, Node, OpenStep};
use gpupower_profiles::Profile;
use gpupower_protocol::{Outcome, Response, StepStart};

use crate::announcement::{Announcement, group_by_text, update_notice};
use crate::mapping::select_step_gpus;

/// Otherwise the job's first step need not wait for the driver.
fn has_settings_to_reapply(node: &Node, job: &Job) -> bool {
    let gpus = job.gpus.iter().filter_map(|gpu| gpu.gpu.as_ref());
    let mut claims = gpus.flat_map(|gpu| JournalEntry::load(&node.store, gpu).claims);
    job.requested.is_some()
        || claims.any(|claim| claim.awaits_site_prolog)
        || Site::load(&node.config, &node.store).is_limiting()
}

/// Applies the job's claims again, and adds what fails to the job's failures.
fn reapply_profile(node: &Node, job: &mut Job, ends_site_prolog: bool) {
    let failures = reapply_claims(node, job, ends_site_prolog);
    for failure in group_by_text(failures, job.gpus.len()) {
        log::error!("job {}: {failure}", job.env.id);
        wake_agent(node, WakeReason::RepairNeeded);
        job.notice.is_refused |= job.is_required && ends_site_prolog;
        if job.requested.is_some() && !job.failures.contains(&failure) {
            job.failures.push(failure);
        }
    }
}

/// Writes the job's clock locks again, after Slurm's `--gpu-freq` code has replaced them.
pub fn relock_clocks(node: &Node, job: &mut Job) {
    if job.is_enforcing {
        reapply_profile(node, job, false);
    }
}

/// The caller holds the job's lock and saves the job.
pub fn start_step(node: &Node, job: &mut Job, step: &StepStart) -> Response {
    end_dead_steps(node, job);
    if std::mem::take(&mut job.notice.awaits_site_prolog) && has_settings_to_reapply(node, job) {
        reapply_profile(node, job, true);
        update_notice(job);
    }
    let gpus = select_step_gpus(job, &step.gpus);
    match &step.option {
        Some(option) if !gpus.is_empty() => apply_step_profile(node, job, step, option, gpus),
        _ => Response::default(),
    }
}

fn apply_step_profile(
    node: &Node,
    job: &mut Job,
    step: &StepStart,
    option: &str,
    mut gpus: Vec<JobGpu>,
) -> Response {
    let lookup = JobLookup::from_env(&node.config, &job.slurm, &job.env);
    let decision = node
        .config
        .select_for_step(&lookup, option, job.is_enforcing);
    let build_response = |is_applied, line: String, is_failure| {
        let outcome = if decision.must_fail(is_applied) {
            Outcome::Refused
        } else {
            Outcome::Success
        };
        Response::from_outcome(outcome)
            .with_message(format!("step {}: {line}", step.step), is_failure)
    };

    // Saved first, so that the claims have an owner to end them even if this process dies.
    // A repeated request replaces what its first attempt left.
    job.open_steps.retain(|open| open.id != step.step);
    job.open_steps.push(OpenStep {
        id: step.step,
        profile: Profile::NONE.to_owned(),
        owner: step.owner,
        gpus: gpus.clone(),
        start_node_energy: None,
    });
    let saved = node.save_job(job);
    job.open_steps.pop();
    if let Err(error) = saved {
        return build_response(false, format!("its profile was not applied: {error}"), true);
    }
    let request = ClaimRequest {
        job: job.env.id,
        step: Some(step.step),
        // A refused step stays under the job's profile, and is still measured.
        is_enforcing: job.is_enforcing && decision.selection.is_some(),
        selection: decision.selection.clone(),
        is_required: decision.required,
        ..ClaimRequest::default()
    };
    let mut result = acquire_gpus(node, &mut gpus, &request);
    let start_node_energy = read_node_energy(node, job).and_then(|energy| energy.total);
    wake_agent(
        node,
        if result.failures.is_empty() {
            WakeReason::StateChanged
        } else {
            WakeReason::RepairNeeded
        },
    );
    let skipped = gpus
        .iter()
        .filter(|gpu| gpu.gpu.is_none() && decision.requested.is_some());
    result
        .failures
        .extend(skipped.map(|gpu| (gpu.id, format!("it is left alone ({})", gpu.status))));
    let failures: Vec<String> = decision
        .refusal
        .iter()
        .map(ToString::to_string)
        .chain(group_by_text(result.failures, gpus.len()))
        .collect();
    if !failures.is_empty() {
        gpus.iter_mut()
            .for_each(|gpu| gpu.status |= Status::NOT_APPLIED);
    }

    let remarks = group_by_text(result.remarks, gpus.len());
    let mut announcement = Announcement {
        node: &job.env.node,
        gpus: &gpus,
        profile: decision.requested.as_deref().filter(|_| result.is_applied),
        requested: decision.requested.as_deref(),
        remarks: &remarks,
        failures: &failures,
    };
    if failures.is_empty() && gpus.iter().any(|gpu| gpu.status.contains(Status::OVERLAP)) {
        (
            announcement.profile,
            announcement.failures,
            announcement.remarks,
        ) = (None, &remarks, &[]);
    }
    let is_applied = announcement.failures.is_empty();
    let response = build_response(is_applied, announcement.format_line(), !is_applied);
    let profile = decision
        .requested
        .clone()
        .unwrap_or_else(|| Profile::NONE.to_owned());
    job.open_steps.push(OpenStep {
        id: step.step,
        profile,
        owner: step.owner,
        start_node_energy: start_node_energy.filter(|_| gpus.len() == job.gpus.len()),
        gpus,
    });
    response
}
