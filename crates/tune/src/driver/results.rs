//! The results of a session. They serialize to the documented JSON; the table and the chart are views of them.

use serde::Serialize;

use super::candidates::CandidateKind;
use super::session::{FinishedRun, Session};
use super::snippet::format_profile_toml;
use super::step::StopReason;
use super::warnings::{Warning, collect_warnings};
use crate::search::{
    BASELINE, Comparison, Goal, Interval, Phase, Sample, Selection, Verdict, find_pareto_front,
};

#[derive(Debug, Serialize)]
pub struct Results {
    pub verdict: Outcome,
    pub stopped: Option<StopReason>,
    #[serde(rename = "job")]
    pub job_id: u32,
    pub command: Vec<String>,
    #[serde(rename = "nodes")]
    pub node_count: usize,
    #[serde(rename = "gpus")]
    pub gpu_count: u32,
    pub goal: Goal,
    pub max_slowdown: f64,
    /// Times and energies are per unit: a run, or what `--throughput` counts.
    pub unit: String,
    pub non_gpu_watts: Option<f64>,
    #[serde(rename = "non_gpu_watts_measured")]
    pub is_non_gpu_watts_measured: bool,
    /// The relative standard deviation of the time between repeated runs.
    pub noise: Option<f64>,
    pub baseline: String,
    pub recommendation: Option<Recommendation>,
    /// The baseline, then the others by descending power.
    pub settings: Vec<SettingResult>,
    pub warnings: Vec<Warning>,
    pub skipped: Vec<String>,
    pub runs: Vec<RunResult>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Gain,
    NoMeasurableGain,
    FixedDuration,
    TooFewRuns,
}

#[derive(Debug, Serialize)]
pub struct Recommendation {
    pub power_profile: String,
    #[serde(rename = "in_force")]
    pub effective: String,
    pub confirmed: bool,
    #[serde(rename = "runs")]
    pub run_count: usize,
    pub time: Interval,
    pub energy: Interval,
    #[serde(rename = "goal")]
    pub cost: Interval,
    pub fitted_slowdown: f64,
    #[serde(rename = "keeps_bound_probability")]
    pub within_bound_probability: f64,
    pub work_at_fixed_power: Interval,
    pub toml: String,
}

#[derive(Debug, Serialize)]
pub struct SettingResult {
    pub power_profile: String,
    pub kind: CandidateKind,
    #[serde(rename = "same_as")]
    pub equivalent_profiles: Vec<String>,
    #[serde(rename = "in_force")]
    pub effective: String,
    #[serde(rename = "runs")]
    pub run_count: usize,
    pub seconds: f64,
    pub joules: f64,
    pub watts_per_gpu: f64,
    /// `None` for the baseline.
    pub time: Option<Interval>,
    pub energy: Option<Interval>,
    #[serde(rename = "pareto")]
    pub is_pareto_optimal: bool,
}

#[derive(Debug, Serialize)]
pub struct RunResult {
    pub phase: Phase,
    pub power_profile: String,
    pub seconds: Option<f64>,
    pub energy_j: Option<f64>,
    pub throughput: Option<f64>,
    #[serde(rename = "in_force")]
    pub effective: Option<String>,
    pub status: Option<String>,
    pub error: Option<String>,
}

impl Results {
    pub fn new(session: &Session, job_id: u32) -> Self {
        let (options, space) = (session.options, &session.space);
        let verdict = session.search.compute_verdict();
        let (outcome, selection) = match verdict {
            Verdict::Gain(selection) => (Outcome::Gain, Some(selection)),
            Verdict::NoGain => (Outcome::NoMeasurableGain, None),
            Verdict::FixedDuration => (Outcome::FixedDuration, None),
            Verdict::TooFewRuns => (Outcome::TooFewRuns, None),
        };
        let unit = match options.throughput {
            Some(_) => options.unit.as_deref().unwrap_or("unit"),
            None => "run",
        };
        Self {
            verdict: outcome,
            stopped: session.stop_reason,
            job_id,
            command: (options
                .command
                .iter()
                .map(|word| word.to_string_lossy().into()))
            .collect(),
            node_count: space.baseline_probe.node_count,
            gpu_count: space.baseline_probe.gpu_count,
            goal: options.goal,
            max_slowdown: options.max_slowdown,
            unit: unit.to_owned(),
            non_gpu_watts: session.find_non_gpu_watts(),
            is_non_gpu_watts_measured: session.measure_non_gpu_watts().is_some(),
            noise: session.search.estimate_noise(),
            baseline: space.candidates[BASELINE].to_string(),
            recommendation: selection.map(|selection| build_recommendation(session, selection)),
            settings: build_setting_results(session),
            warnings: collect_warnings(session, &verdict),
            skipped: space.skipped.iter().map(ToString::to_string).collect(),
            runs: (session
                .runs
                .iter()
                .map(|run| build_run_result(session, run)))
            .collect(),
        }
    }

    pub fn is_recommended(&self, setting: &SettingResult) -> bool {
        (self.recommendation.as_ref())
            .is_some_and(|recommendation| recommendation.power_profile == setting.power_profile)
    }

    /// Whether the search ran to a conclusion about the settings.
    pub fn is_conclusive(&self) -> bool {
        matches!(self.verdict, Outcome::Gain | Outcome::NoMeasurableGain)
            && self.stopped != Some(StopReason::Interrupted)
    }
}

fn build_setting_results(session: &Session) -> Vec<SettingResult> {
    let mut comparisons = session.search.list_comparisons();
    if let Some(others) = comparisons.get_mut(1..) {
        others.sort_by(|left, right| {
            right
                .geometric_mean
                .watts
                .total_cmp(&left.geometric_mean.watts)
        });
    }
    let means: Vec<Sample> = (comparisons
        .iter()
        .map(|comparison| comparison.geometric_mean))
    .collect();
    let build_result = |(comparison, is_pareto_optimal): (&Comparison, bool)| {
        let (index, mean) = (comparison.setting_index, comparison.geometric_mean);
        let candidate = &session.space.candidates[index];
        SettingResult {
            power_profile: candidate.to_string(),
            kind: candidate.kind(),
            equivalent_profiles: candidate.equivalent_profiles.clone(),
            effective: session.list_effective_settings(index).join(" or "),
            run_count: comparison.run_count,
            seconds: mean.seconds,
            joules: mean.joules(),
            watts_per_gpu: mean.watts / f64::from(session.space.baseline_probe.gpu_count),
            time: (index != BASELINE).then_some(comparison.time),
            energy: (index != BASELINE).then_some(comparison.energy),
            is_pareto_optimal,
        }
    };
    (comparisons
        .iter()
        .zip(find_pareto_front(&means))
        .map(build_result))
    .collect()
}

fn build_recommendation(session: &Session, selection: Selection) -> Recommendation {
    let measured = selection.measured;
    Recommendation {
        power_profile: session.space.candidates[measured.setting_index].to_string(),
        effective: session
            .list_effective_settings(measured.setting_index)
            .join(" or "),
        confirmed: selection.is_confirmed,
        run_count: measured.run_count,
        time: measured.time,
        energy: measured.energy,
        cost: measured.cost,
        fitted_slowdown: selection.fitted_slowdown,
        within_bound_probability: selection.within_bound_probability,
        // Under a fixed power budget, throughput is the reciprocal of the energy per unit of work.
        work_at_fixed_power: measured.node_energy.to_reciprocal(),
        toml: format_profile_toml(session, &measured),
    }
}

fn build_run_result(session: &Session, run: &FinishedRun) -> RunResult {
    let step = run.result.as_ref().ok();
    RunResult {
        phase: run.trial.phase,
        power_profile: session.space.candidates[run.trial.setting_index].to_string(),
        seconds: step.map(|step| step.seconds),
        energy_j: step.and_then(|step| step.joules),
        throughput: step.and_then(|step| step.throughput),
        effective: step.map(|step| step.effective.to_string()),
        status: step.map(|step| step.status.to_string()),
        error: run.result.as_ref().err().map(ToString::to_string),
    }
}
