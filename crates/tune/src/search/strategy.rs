//! The state of a search, and the selection of its next trial.

use std::fmt;

use serde::Serialize;

use super::objective::{Objective, WorkSize};
use super::posterior::{Model, Posterior};
use super::setting::{BASELINE, Parameter, Sample, Setting};
use super::stats::Moments;

/// A setting is selected only if it is within the bound with this probability.
const SELECTION_PROBABILITY: f64 = 0.95;
/// The selection is replaced if its confirmation runs lower that probability below this.
const RETENTION_PROBABILITY: f64 = 0.9;
/// Log cost per probability of exceeding the bound. A 5% risk must save 0.5% more, so the selection
/// avoids a level just before a steep slowdown unless it is clearly better than the previous one.
const RISK_PENALTY: f64 = 0.1;
/// A profile name is easier to use than a value, so it wins a tie within this log cost.
const SITE_PROFILE_BONUS: f64 = 0.003;
/// Exploration ends when no setting can plausibly improve the log cost by this much.
const CONVERGENCE_TOLERANCE: f64 = 0.01;
pub(super) const MIN_CONFIRMATION_PAIRS: usize = 3;
const MAX_CONFIRMATION_PAIRS: usize = 7;
/// Each parameter gets this many bisection runs before the parameters are compared.
pub(super) const MIN_RUNS_PER_PARAMETER: usize = 4;
const RUNS_BETWEEN_BASELINES: usize = 3;
const MAX_FAILURES_PER_SETTING: usize = 2;
const MAX_CONSECUTIVE_FAILURES: usize = 5;

/// A run at or below one of these ratios to the baseline slows any GPU-bound program down.
const THROTTLED_CLOCK_RATIO: f64 = 0.35;
const THROTTLED_POWER_RATIO: f64 = 0.5;
/// A smaller log slowdown counts as none, since a timed loop still finishes its last iteration.
pub(super) const CONSTANT_TIME_TOLERANCE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// Fills caches and heats the GPUs. Excluded from all statistics.
    WarmUp,
    Profiles,
    Search,
    /// New runs of the selection and the baseline, which are free of selection bias.
    Confirm,
}

impl fmt::Display for Phase {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Trial {
    pub setting_index: usize,
    pub phase: Phase,
}

#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub trial: Trial,
    /// `None` if the run failed.
    pub sample: Option<Sample>,
}

#[derive(Clone, Copy)]
pub(super) struct Confirmation {
    pub setting_index: usize,
    pub first_run: usize,
}

pub struct Search {
    pub(super) settings: Vec<Setting>,
    pub(super) objective: Objective,
    pub(super) confirmation: Option<Confirmation>,
    runs: Vec<Run>,
    model: Model,
}

impl Search {
    /// Enough to locate a 3% bound under 2% noise. With less noise the search ends earlier.
    pub const DEFAULT_MAX_RUNS: usize = 80;

    /// The value may change between trials, since costs are computed from the samples each time.
    pub fn set_non_gpu_watts(&mut self, watts: f64) {
        self.objective.non_gpu_watts = watts;
    }

    /// `settings[BASELINE]` is the baseline.
    pub fn new(settings: Vec<Setting>, objective: Objective) -> Self {
        Self {
            model: Model::new(&settings, &objective),
            settings,
            objective,
            runs: Vec::new(),
            confirmation: None,
        }
    }

    pub fn runs(&self) -> &[Run] {
        &self.runs
    }

    pub fn record_run(&mut self, trial: Trial, sample: Option<Sample>) {
        self.runs.push(Run { trial, sample });
    }

    /// Whether the program fails under every setting.
    pub fn is_aborted(&self) -> bool {
        let failures = self
            .runs
            .iter()
            .rev()
            .take_while(|run| run.sample.is_none());
        let failure_count = failures.count();
        failure_count >= MAX_CONSECUTIVE_FAILURES
            || failure_count >= MAX_FAILURES_PER_SETTING && failure_count == self.runs.len()
    }

    /// `None` ends the search.
    pub fn next_trial(&mut self, remaining_runs: usize) -> Option<Trial> {
        if remaining_runs == 0 || self.is_aborted() || self.has_fixed_duration() {
            return None;
        }
        let (setting_index, phase) = if self.runs.iter().all(|run| run.sample.is_none()) {
            (BASELINE, Phase::WarmUp)
        } else if self.count_samples(BASELINE) == 0 {
            (BASELINE, Phase::Profiles)
        } else {
            let posteriors = self.compute_posteriors();
            let pair_count = ((self.runs.len() + remaining_runs) / 10)
                .clamp(MIN_CONFIRMATION_PAIRS, MAX_CONFIRMATION_PAIRS);
            let can_explore = self.confirmation.is_none() && remaining_runs > 2 * pair_count;
            let exploration = can_explore.then(|| self.plan_exploration(&posteriors));
            exploration.flatten().or_else(|| {
                let index = self.plan_confirmation(&posteriors, remaining_runs, pair_count)?;
                Some((index, Phase::Confirm))
            })?
        };
        Some(Trial {
            setting_index,
            phase,
        })
    }

    fn plan_exploration(&self, posteriors: &[Posterior]) -> Option<(usize, Phase)> {
        let is_untried_profile =
            |&index: &usize| self.settings[index].is_site_profile && self.count_samples(index) == 0;
        let (index, phase) = match self.list_usable_indices().find(is_untried_profile) {
            Some(index) => (index, Phase::Profiles),
            None => {
                // The noise cannot be estimated without repeated runs.
                let needs_repeats = self.count_samples(BASELINE) < MIN_CONFIRMATION_PAIRS;
                let index = self.select_informative_setting(posteriors);
                (index.or(needs_repeats.then_some(BASELINE))?, Phase::Search)
            }
        };
        let mut recent_runs = self.runs.iter().rev().take(RUNS_BETWEEN_BASELINES);
        let is_baseline_due = recent_runs.all(|run| run.trial.setting_index != BASELINE);
        Some((if is_baseline_due { BASELINE } else { index }, phase))
    }

    fn plan_confirmation(
        &mut self,
        posteriors: &[Posterior],
        remaining_runs: usize,
        pair_count: usize,
    ) -> Option<usize> {
        let can_restart = remaining_runs >= 2 * MIN_CONFIRMATION_PAIRS;
        let is_retained = |current: &Confirmation| {
            let probability = posteriors[current.setting_index].within_bound_probability;
            !self.is_excluded(current.setting_index)
                && (probability >= RETENTION_PROBABILITY || !can_restart)
        };
        let confirmation =
            (self.confirmation.filter(is_retained)).unwrap_or_else(|| Confirmation {
                setting_index: self.select_best_setting(posteriors),
                first_run: self.runs.len(),
            });
        self.confirmation = Some(confirmation);
        let selected = confirmation.setting_index;
        let [selected_count, baseline_count] = [selected, BASELINE]
            .map(|index| self.list_samples(index, confirmation.first_run).count());
        if selected == BASELINE || selected_count.min(baseline_count) >= pair_count {
            return None;
        }
        // The order ABBA cancels a linear drift.
        let is_selected_next = selected_count < baseline_count
            || selected_count == baseline_count && selected_count % 2 == 0;
        Some(if is_selected_next { selected } else { BASELINE })
    }

    /// The setting whose run best locates the optimum, or `None` after convergence.
    fn select_informative_setting(&self, posteriors: &[Posterior]) -> Option<usize> {
        let get_probability = |index: usize| posteriors[index].within_bound_probability;
        let list_levels = |parameter| {
            (self.list_usable_indices())
                .filter(move |&index| self.settings[index].parameter() == Some(parameter))
        };
        let count_runs = |parameter| -> usize {
            (list_levels(parameter).map(|index| self.count_samples(index))).sum()
        };
        for parameter in Parameter::ALL {
            let midpoint = argmin(list_levels(parameter), |index| {
                (get_probability(index) - 0.5).abs()
            });
            if midpoint.is_some() && count_runs(parameter) < MIN_RUNS_PER_PARAMETER {
                return midpoint;
            }
        }

        let find_most_promising = |min_probability: f64| {
            let indices = self.list_usable_indices();
            let indices = indices.filter(|&index| get_probability(index) >= min_probability);
            argmin(indices, |index| posteriors[index].cost_lower_bound())
        };
        let best_cost = posteriors[self.select_best_setting(posteriors)].log_cost;
        let can_improve = |index: usize, tolerance: f64| {
            posteriors[index].cost_lower_bound() <= best_cost - tolerance
        };
        let plausible = find_most_promising(0.2)?;
        if !can_improve(plausible, CONVERGENCE_TOLERANCE) {
            return None;
        }
        let likely = find_most_promising(0.5)?;
        let prefers_likely = can_improve(likely, CONVERGENCE_TOLERANCE / 2.0);
        let target = if prefers_likely { likely } else { plausible };
        match self.settings[target].parameter() {
            // A slowdown well above the noise constrains the curve more than one at the bound.
            Some(parameter) if get_probability(target) < 0.99 && count_runs(parameter) % 2 == 0 => {
                let beyond_bound = self.objective.log_bound() + 0.05;
                argmin(list_levels(parameter), |index| {
                    (posteriors[index].log_slowdown - beyond_bound).abs()
                })
            }
            _ => Some(target),
        }
    }

    /// The cheapest setting that is within the bound with `SELECTION_PROBABILITY`, or the baseline.
    pub(super) fn select_best_setting(&self, posteriors: &[Posterior]) -> usize {
        let eligible = (self.list_usable_indices())
            .filter(|&index| posteriors[index].within_bound_probability >= SELECTION_PROBABILITY);
        let best = argmin(eligible, |index| {
            let posterior = posteriors[index];
            let penalty = RISK_PENALTY * (1.0 - posterior.within_bound_probability);
            let bonus = SITE_PROFILE_BONUS * f64::from(self.settings[index].is_site_profile);
            posterior.log_cost + posterior.cost_error / 2.0 + penalty - bonus
        });
        (best.filter(|&index| posteriors[index].log_cost < 0.0)).unwrap_or(BASELINE)
    }

    /// Whether heavy throttling lowered the power and left the run time unchanged. The run time is
    /// then no measure of the program's speed, and every saving would be spurious.
    pub(super) fn has_fixed_duration(&self) -> bool {
        if self.objective.work_size == WorkSize::Fixed || self.count_samples(BASELINE) < 2 {
            return false;
        }
        let log_powers = self.compute_log_moments(0, |sample| sample.watts);
        let is_throttled = |&index: &usize| {
            let power_ratio = (log_powers[index].mean - log_powers[BASELINE].mean).exp();
            let has_low_clock = self.settings[index].level.is_some_and(|level| {
                level.parameter == Parameter::MaxGpuClock && level.ratio <= THROTTLED_CLOCK_RATIO
            });
            power_ratio <= THROTTLED_POWER_RATIO || has_low_clock && power_ratio < 0.95
        };
        let throttled: Moments = (self.list_usable_indices().filter(is_throttled))
            .flat_map(|index| self.list_samples(index, 0))
            .map(|sample| sample.seconds.ln())
            .collect();
        let baseline = self.compute_log_moments(0, |sample| sample.seconds)[BASELINE];
        throttled.count >= 3.0 && throttled.mean - baseline.mean < CONSTANT_TIME_TOLERANCE
    }

    pub(super) fn compute_posteriors(&self) -> Vec<Posterior> {
        let log_times = self.compute_log_moments(0, |sample| sample.seconds);
        let log_powers = self.compute_log_moments(0, |sample| sample.watts);
        (self.model).compute_posteriors(&self.settings, &self.objective, &log_times, &log_powers)
    }

    /// For each setting, the moments of `ln(metric)` over `runs[first_run..]`.
    pub(super) fn compute_log_moments(
        &self,
        first_run: usize,
        metric: impl Fn(Sample) -> f64,
    ) -> Vec<Moments> {
        let compute_moments = |index| {
            let samples = self.list_samples(index, first_run);
            samples.map(|sample| metric(sample).ln()).collect()
        };
        (0..self.settings.len()).map(compute_moments).collect()
    }

    pub(super) fn list_samples(
        &self,
        setting_index: usize,
        first_run: usize,
    ) -> impl Iterator<Item = Sample> {
        (self.runs[first_run..].iter())
            .filter(move |run| run.trial.setting_index == setting_index)
            .filter(|run| run.trial.phase != Phase::WarmUp)
            .filter_map(|run| run.sample)
    }

    pub(super) fn count_samples(&self, setting_index: usize) -> usize {
        self.list_samples(setting_index, 0).count()
    }

    /// A setting that fails repeatedly is excluded, together with the lower levels of its parameter.
    pub(super) fn is_excluded(&self, setting_index: usize) -> bool {
        let setting = self.settings[setting_index];
        let failed_runs = self.runs.iter().filter(|run| run.sample.is_none());
        let failed_indices = failed_runs.map(|run| run.trial.setting_index);
        failed_indices.clone().any(|failed| {
            let is_higher_level = setting.level.is_some()
                && self.settings[failed].parameter() == setting.parameter()
                && self.settings[failed].log_reduction() <= setting.log_reduction();
            let failures = failed_indices.clone().filter(|&index| index == failed);
            (failed == setting_index || is_higher_level)
                && failures.count() >= MAX_FAILURES_PER_SETTING.max(self.count_samples(failed))
        })
    }

    /// All settings except the baseline and the excluded ones.
    fn list_usable_indices(&self) -> impl Iterator<Item = usize> {
        (1..self.settings.len()).filter(|&index| !self.is_excluded(index))
    }
}

fn argmin(indices: impl Iterator<Item = usize>, key: impl Fn(usize) -> f64) -> Option<usize> {
    indices.min_by(|&left, &right| key(left).total_cmp(&key(right)))
}
