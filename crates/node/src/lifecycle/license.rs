//! Admission on the node: the watts that a job's license covers, from its start to its end.

use gpupower_base::Milliwatts;
use gpupower_base::instinct::count_board_dies;
use gpupower_base::process::CommandError;
use gpupower_base::time::get_uptime_ms;
use gpupower_config::Admission;
use gpupower_control::{Claim, ConvergeTrigger, JournalEntry};
use gpupower_slurm::{JobLicenses, count_licenses};

use crate::gpus::check_report;
use crate::job::{Job, JobGpu, JobLicense};
use crate::node::Node;

/// Each GPU's share. Every node of a job divides by the same rule, so the shares add up to no
/// more than the job holds.
fn compute_share(held: &JobLicenses, name: &str, local_gpu_count: u64) -> Milliwatts {
    let by_node = u64::from(held.node_count) * local_gpu_count;
    let gpu_count = held.gpu_count.unwrap_or(by_node).max(local_gpu_count);
    let watts = u64::from(count_licenses(&held.licenses, name));
    Milliwatts::from_watts(watts.checked_div(gpu_count).unwrap_or(0))
}

/// The share of each board, which can be two of Slurm's GPUs.
fn compute_board_share(held: &JobLicenses, name: &str, job: &Job) -> Milliwatts {
    let die_count = job.model.as_deref().map_or(1, count_board_dies);
    let counts = (job.gpus.iter()).map(|gpu| if gpu.gpu.is_some() { die_count } else { 1 });
    Milliwatts(compute_share(held, name, counts.sum()).0 * die_count)
}

/// A job that slurmctld does not list here, as after the node was set down, holds nothing.
fn query_share(node: &Node, admission: &Admission, job: &Job) -> Result<Milliwatts, CommandError> {
    let slurm = node.prepare_slurm(&job.slurm);
    let held = slurm.query_job_licenses(job.env.id, &job.env.node)?;
    let share = held.map(|held| compute_board_share(&held, &admission.license, job));
    Ok(share.unwrap_or_default())
}

/// `None` without admission. The result has no share if slurmctld must be asked and does not answer.
pub fn find_job_license(node: &Node, job: &Job) -> Option<JobLicense> {
    let admission = node
        .config
        .admission
        .as_ref()
        .filter(|_| job.is_enforcing)?;
    let share = match job.env.licenses.clone() {
        Some(licenses) if job.env.nodes == Some(1) => {
            let held = JobLicenses {
                node_count: 1,
                gpu_count: None,
                licenses,
            };
            Ok(compute_board_share(&held, &admission.license, job))
        }
        _ => query_share(node, admission, job),
    };
    let share = share.inspect_err(|error| log::warn!("job {}: {error}", job.env.id));
    Some(JobLicense {
        share: share.ok(),
        confirmed_uptime_ms: get_uptime_ms(),
        is_expired: false,
    })
}

impl JobLicense {
    /// `answer` is `None` if slurmctld gave none. The share never grows, since Slurm lets an
    /// operator raise a running job's count beyond what is free.
    fn renew(self, answer: Option<Milliwatts>, lease_ms: u64, uptime_ms: u64) -> Self {
        match answer {
            Some(share) => Self {
                share: Some(self.share.map_or(share, |earlier| earlier.min(share))),
                confirmed_uptime_ms: uptime_ms,
                is_expired: false,
            },
            None => Self {
                is_expired: uptime_ms.saturating_sub(self.confirmed_uptime_ms) >= lease_ms,
                ..self
            },
        }
    }
}

/// The caller holds the job's lock. GPUs whose claim has the share already are not opened.
fn apply_share(node: &Node, job: &mut Job) {
    let (id, share) = (job.env.id, job.get_license_share());
    let is_outdated =
        |claim: &Claim| (claim.job, claim.step) == (id, None) && claim.license_share != share;
    let outdated = JobGpu::select_whole(&mut job.gpus).filter(|(gpu, _)| {
        let entry = JournalEntry::load(&node.store, gpu);
        entry.claims.iter().any(is_outdated)
    });
    let results = node.run_on_gpus(outdated, |device, _| {
        node.with_locked_gpu(device, |locked| {
            check_report(locked.converge(ConvergeTrigger::Edit, |claims| {
                for claim in claims.iter_mut().filter(|claim| is_outdated(claim)) {
                    claim.license_share = share;
                }
            }))
        })
    });
    if !results.is_empty() {
        let share = share.unwrap_or_default();
        log::warn!("job {id}: its license now covers {share} above each GPU's minimum limit");
    }
    for error in results.into_iter().filter_map(Result::err) {
        log::error!("job {id}: {error}");
    }
}

/// Confirms each running job's license with slurmctld, and lowers the GPUs of a job that has lost
/// it. No lock is held during a query, so that no hook waits for one.
pub fn renew_licenses(node: &Node) {
    let Some(admission) = &node.config.admission else {
        return;
    };
    let is_running = |job: &Job| {
        job.is_enforcing
            && job.is_prolog_done
            && !job.is_ending
            && job.boot_id == node.store.boot_id
    };
    for before in node.load_jobs().into_iter().filter(is_running) {
        let id = before.env.id;
        let answer = match before.license.and_then(|license| license.share) {
            Some(Milliwatts(0)) => Ok(Milliwatts(0)),
            _ => query_share(node, admission, &before),
        };
        let answer = answer.inspect_err(|error| log::warn!("job {id}: {error}"));
        if let Some(_lock) = node.try_lock_job(id)
            && let Some(mut job) = node.load_job(id)
            && is_running(&job)
            && job.start_time == before.start_time
        {
            let (license, lease_ms) = (
                job.license.unwrap_or_default(),
                admission.lease.0.as_millis(),
            );
            job.license = Some(license.renew(answer.ok(), lease_ms as u64, get_uptime_ms()));
            node.save_job_or_log(&mut job);
            apply_share(node, &mut job);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_of_uneven_nodes_add_up_to_no_more_than_the_license() {
        for (gpu_count, expected_w) in [(Some(6), [500, 500]), (None, [375, 750])] {
            let held = JobLicenses {
                node_count: 2,
                gpu_count,
                licenses: "watts:3001".to_owned(),
            };
            let shares = [4, 2].map(|count| compute_share(&held, "watts", count).watts());
            assert_eq!(shares, expected_w);
        }
    }

    #[test]
    fn share_never_grows_and_lapses_while_unconfirmed() {
        let mut license = JobLicense::default();
        for (uptime_ms, answer_w, expected_w) in [
            (10, None, 0),
            (20, Some(400), 400),
            (30, Some(500), 400),
            (129, None, 400),
            (130, None, 0),
            (140, Some(300), 300),
            (150, Some(400), 300),
        ] {
            license = license.renew(answer_w.map(Milliwatts::from_watts), 100, uptime_ms);
            assert_eq!(
                license.get_valid_share().watts(),
                expected_w,
                "at {uptime_ms}"
            );
        }
    }
}
