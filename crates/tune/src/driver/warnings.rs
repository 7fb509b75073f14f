//! Conditions that limit the validity of the results.

use gpupower_base::Status;
use serde::{Serialize, Serializer};

use super::session::Session;
use super::step::StopReason;
use crate::format::{format_change, format_significant};
use crate::search::{Goal, Verdict};

/// The energy counter is updated every 100 ms, so this keeps its error under 1%.
const MIN_COUNTER_SECONDS: f64 = 10.0;
const MIN_THERMAL_SECONDS: f64 = 30.0;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Warning {
    #[error(
        "runs of {} s are too short for the energy counter, which is updated every 0.1 s; \
         use {MIN_COUNTER_SECONDS} s or more",
        format_significant(*.0)
    )]
    TooShortForCounter(f64),
    #[error(
        "runs of {} s are too short for the GPUs to reach a steady temperature; \
         use {MIN_THERMAL_SECONDS} s or more",
        format_significant(*.0)
    )]
    TooShortForTemperature(f64),
    #[error(
        "the baseline's energy drifted by {} during the search: the GPUs were still warming up, \
         or the work changes between runs",
        format_change(*.0)
    )]
    BaselineDrift(f64),
    #[error("{failed_count} of {run_count} runs failed and are left out")]
    FailedRuns {
        failed_count: usize,
        run_count: usize,
    },
    #[error("a site power limit throttled the GPUs; without it the result may differ")]
    SiteLimit,
    #[error("the runs of {0} were not all under the same settings")]
    InconsistentSettings(String),
    #[error("the time limited the search; a longer --budget or allocation may find more")]
    TimeLimited,
    #[error(
        "perf-per-watt counts the GPUs alone here, as the nodes' energy is not measured and --non-gpu-watts is not set"
    )]
    MissingNonGpuWatts,
    #[error(
        "no setting measurably changed the run time; if the program stops after a fixed time, \
         the saving is not real, and --throughput is needed to measure its speed"
    )]
    ConstantRunTime,
}

impl Serialize for Warning {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

pub(super) fn collect_warnings(session: &Session, verdict: &Verdict) -> Vec<Warning> {
    let list_steps = || session.list_measurements().map(|(_, step)| step);
    let min_seconds = (list_steps().map(|step| step.seconds)).fold(f64::INFINITY, f64::min);
    let run_count = session.runs.len();
    let failed_count = run_count - list_steps().count();
    let has_site_limit = list_steps().any(|step| {
        step.status
            .intersects(Status::SITE_LIMIT | Status::BMC_LIMIT)
    });
    let is_time_limited =
        session.is_time_limited || session.stop_reason == Some(StopReason::OutOfTime);
    let lacks_non_gpu_watts =
        session.options.goal == Goal::PerfPerWatt && session.find_non_gpu_watts().is_none();
    let is_gain_unverified =
        matches!(verdict, Verdict::Gain(_)) && session.search.may_have_fixed_duration();
    let conditional_warnings = [
        (min_seconds < MIN_COUNTER_SECONDS).then_some(Warning::TooShortForCounter(min_seconds)),
        (min_seconds < MIN_THERMAL_SECONDS).then_some(Warning::TooShortForTemperature(min_seconds)),
        session.search.detect_drift().map(Warning::BaselineDrift),
        (failed_count > 0).then_some(Warning::FailedRuns {
            failed_count,
            run_count,
        }),
        has_site_limit.then_some(Warning::SiteLimit),
        is_time_limited.then_some(Warning::TimeLimited),
        lacks_non_gpu_watts.then_some(Warning::MissingNonGpuWatts),
        is_gain_unverified.then_some(Warning::ConstantRunTime),
    ];
    let inconsistent = (session.space.candidates.iter().enumerate())
        .filter(|&(index, _)| session.list_effective_settings(index).len() > 1)
        .map(|(_, candidate)| Warning::InconsistentSettings(candidate.to_string()));
    (conditional_warnings
        .into_iter()
        .flatten()
        .chain(inconsistent))
    .collect()
}
