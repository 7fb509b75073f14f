//! Reasons why the difference between jobs may not be due to their profiles.

use gpupower_base::Status;
use serde::Serialize;

use super::findings::MIN_REPRESENTATIVE_TIME;
use super::summary::JobSummary;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum DifferenceKind {
    Name,
    Size,
    Model,
    State,
    Energy,
    Settings,
    Idle,
    Short,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub kind: DifferenceKind,
    pub text: String,
}

/// The change from `reference` to `value`, if both are known and `reference` is not zero.
pub fn compute_change_percent(reference: Option<f64>, value: Option<f64>) -> Option<f64> {
    Some(100.0 * (value? / reference.filter(|&reference| reference > 0.0)? - 1.0))
}

/// Lists each job's value if the known values are not all the same.
fn describe_mismatch(
    jobs: &[JobSummary],
    subject: &str,
    get_value: fn(&JobSummary) -> Option<String>,
) -> Option<String> {
    let values: Vec<_> = jobs
        .iter()
        .filter_map(|job| Some((job.id, get_value(job)?)))
        .collect();
    let is_same = values
        .iter()
        .all(|(_, value)| value.eq_ignore_ascii_case(&values[0].1));
    let list: Vec<_> = values
        .iter()
        .map(|(id, value)| format!("{id}: {value}"))
        .collect();
    (!is_same).then(|| format!("The jobs differ in {subject} ({}).", list.join("; ")))
}

/// Names the jobs for which `applies` holds.
fn describe_matches(
    jobs: &[JobSummary],
    predicate: &str,
    applies: fn(&JobSummary) -> bool,
) -> Option<String> {
    let ids: Vec<_> = jobs
        .iter()
        .filter(|job| applies(job))
        .map(|job| job.id.to_string())
        .collect();
    let noun = if ids.len() == 1 { "Job" } else { "Jobs" };
    (!ids.is_empty()).then(|| format!("{noun} {} {predicate}.", ids.join(", ")))
}

fn describe_size(job: &JobSummary) -> Option<String> {
    let (total, run_count) = (&job.total, job.runs.len());
    Some(format!("{}, {}, {run_count}", total.gpus, total.nodes))
}

/// Empty if nothing but their settings is known to differ between `jobs`.
pub fn list_differences(jobs: &[JobSummary]) -> Vec<Difference> {
    let texts = [
        (
            DifferenceKind::Name,
            describe_mismatch(jobs, "name, so they may do different work", |job| {
                Some(job.runs[0].run.row.name.clone())
            }),
        ),
        (
            DifferenceKind::Size,
            describe_mismatch(jobs, "the number of GPUs, nodes or runs", describe_size),
        ),
        (
            DifferenceKind::Model,
            describe_mismatch(jobs, "GPU model", |job| job.total.model.clone()),
        ),
        (
            DifferenceKind::State,
            describe_matches(jobs, "did not run to completion", |job| {
                job.is_unfinished || job.iter_runs().any(|run| run.row.state != "COMPLETED")
            }),
        ),
        (
            DifferenceKind::Energy,
            describe_matches(jobs, "had GPUs without a valid energy reading", |job| {
                job.total.energy_j.is_none() || job.total.status.is_undercounted()
            }),
        ),
        (
            DifferenceKind::Settings,
            describe_matches(
                jobs,
                "did not run under the requested settings alone",
                |job| {
                    let flags = Status::NOT_APPLIED
                        | Status::CHANGED
                        | Status::SITE_LIMIT
                        | Status::BMC_LIMIT;
                    job.total.status.intersects(flags)
                },
            ),
        ),
        (
            DifferenceKind::Idle,
            describe_mismatch(jobs, "the number of idle GPUs", |job| {
                Some(job.total.idle_gpus.to_string())
            }),
        ),
        (
            DifferenceKind::Short,
            describe_matches(
                jobs,
                "ran for under a minute, which is mostly start-up",
                |job| {
                    job.iter_runs()
                        .all(|run| run.elapsed < MIN_REPRESENTATIVE_TIME)
                },
            ),
        ),
    ];
    let to_difference = |(kind, text): (_, Option<_>)| Some(Difference { kind, text: text? });
    texts.into_iter().filter_map(to_difference).collect()
}
