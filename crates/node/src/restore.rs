//! What `gpupower restore` does beyond a repair.

use std::io;

use gpupower_base::{Status, Target};
use gpupower_control::{ConvergeTrigger, JournalEntry};

use crate::gpus::check_report;
use crate::node::Node;
use crate::recovery::RepairReport;
use crate::site::{Allocation, Site, SiteLimit, lock_site_limits};

/// Lifts the site limit, the windows and the profiles of running jobs, in any mode.
pub fn restore_everything(node: &Node, accept: bool) -> RepairReport {
    let mut report = RepairReport::default();
    let had_limits = !SiteLimit::load_all(&node.store).is_ok_and(|limits| limits.is_empty());
    match lock_site_limits(node).and_then(|_lock| SiteLimit::save_all(&node.store, Vec::new())) {
        Ok(()) => report
            .repaired
            .extend(had_limits.then(|| "lifted the site limit".to_owned())),
        Err(error) => report.failures.push(error.to_string()),
    }
    match Allocation::remove_limits(node) {
        Ok(had_share) => {
            (report.repaired).extend(had_share.then(|| "lifted the budget's allocation".to_owned()))
        }
        Err(error) => report.failures.push(error.to_string()),
    }
    for id in node.list_job_ids() {
        report.failures.extend(
            clear_job_targets(node, id)
                .err()
                .map(|error| format!("job {id}: {error}")),
        );
    }
    report.repaired.iter().for_each(|line| log::info!("{line}"));
    report
        .failures
        .iter()
        .for_each(|line| log::error!("{line}"));
    let trigger = if accept {
        ConvergeTrigger::Accept
    } else {
        ConvergeTrigger::Edit
    };
    let entries = JournalEntry::load_all(&node.store);
    let results = node.run_on_gpus(
        entries.iter().map(|entry| (entry.gpu.clone(), ())),
        |device, ()| {
            node.with_locked_gpu(device, |gpu| {
                let report = check_report(gpu.converge_under(
                    &Site::without_limits(&node.config),
                    trigger,
                    Vec::clear,
                ))?;
                Ok(report
                    .wrote
                    .then(|| format!("now at {}", gpu.read_effective_settings())))
            })
        },
    );
    entries
        .iter()
        .zip(results)
        .for_each(|(entry, result)| report.add_result(node, &entry.gpu.uuid, result));
    report
}

/// Keeps a running job's later steps from applying its profile again, and flags its record.
fn clear_job_targets(node: &Node, id: u32) -> io::Result<()> {
    let _lock = node.lock_job(id)?;
    let Some(mut job) = node.load_job(id).filter(|job| job.is_enforcing) else {
        return Ok(());
    };
    let step_gpus = job.open_steps.iter_mut().flat_map(|step| &mut step.gpus);
    for gpu in job.gpus.iter_mut().chain(step_gpus) {
        if let Some(entry) = gpu
            .gpu
            .as_ref()
            .map(|gpu| JournalEntry::load(&node.store, gpu))
        {
            gpu.status |= entry.claims.iter().map(|claim| claim.status).collect();
            if entry.is_changed() {
                gpu.status |= Status::CHANGED;
            }
        }
        gpu.target = Target::default();
    }
    node.save_job(&mut job)
}
