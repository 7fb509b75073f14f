//! The conclusions of a search. Confidence intervals use the measurements alone, not the curves.

use super::objective::WorkSize;
use super::posterior::Posterior;
use super::setting::{BASELINE, Sample};
use super::stats::{Interval, Moments, PooledVariance};
use super::strategy::{
    CONSTANT_TIME_TOLERANCE, MIN_CONFIRMATION_PAIRS, MIN_RUNS_PER_PARAMETER, Search,
};

/// With little noise a smaller gain can be significant, but it does not justify a profile.
const MIN_GAIN: f64 = 0.005;
const MIN_REPORTED_DRIFT: f64 = 0.01;

/// One setting relative to the baseline.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub setting_index: usize,
    pub run_count: usize,
    pub geometric_mean: Sample,
    pub time: Interval,
    pub energy: Interval,
    /// Includes `Objective::non_gpu_watts`.
    pub node_energy: Interval,
    /// The metric of `Objective::goal`.
    pub cost: Interval,
}

#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// From the confirmation runs if `is_confirmed`, otherwise from all runs of the setting.
    pub measured: Comparison,
    pub is_confirmed: bool,
    /// The posterior mean, from all runs of the setting's parameter.
    pub fitted_slowdown: f64,
    pub within_bound_probability: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Verdict {
    Gain(Selection),
    /// No setting within the bound is significantly better than the baseline.
    NoGain,
    /// The run time does not depend on the GPUs' speed, so the slowdown cannot be measured.
    FixedDuration,
    /// The search ended before it reached a conclusion.
    TooFewRuns,
}

impl Search {
    /// Every setting that has a sample, the baseline first.
    pub fn list_comparisons(&self) -> Vec<Comparison> {
        (0..self.settings.len())
            .filter_map(|index| self.compare_with_baseline(index, 0))
            .collect()
    }

    fn compare_with_baseline(&self, setting_index: usize, first_run: usize) -> Option<Comparison> {
        let run_count = self.list_samples(setting_index, first_run).count();
        if run_count == 0 || self.list_samples(BASELINE, first_run).next().is_none() {
            return None;
        }
        let compute_change = |metric: &dyn Fn(Sample) -> f64| {
            let moments = self.compute_log_moments(first_run, metric);
            let variance = PooledVariance::new(&self.compute_log_moments(0, metric));
            Interval::between(moments[BASELINE], moments[setting_index], variance)
        };
        let compute_mean = |metric: fn(Sample) -> f64| {
            let moments = self.compute_log_moments(first_run, metric);
            moments[setting_index].mean.exp()
        };
        Some(Comparison {
            setting_index,
            run_count,
            geometric_mean: Sample {
                seconds: compute_mean(|sample| sample.seconds),
                watts: compute_mean(|sample| sample.watts),
            },
            time: compute_change(&|sample| sample.seconds),
            energy: compute_change(&|sample| sample.joules()),
            node_energy: compute_change(&|sample| self.objective.compute_node_joules(sample)),
            cost: compute_change(&|sample| self.objective.compute_cost(sample)),
        })
    }

    pub fn compute_verdict(&self) -> Verdict {
        if self.count_samples(BASELINE) < 2 {
            return Verdict::TooFewRuns;
        }
        if self.has_fixed_duration() {
            return Verdict::FixedDuration;
        }
        let mut posteriors = self.compute_posteriors();
        if let Some(confirmation) = self.confirmation {
            let index = confirmation.setting_index;
            // A selection that its last runs put beyond the bound implies nothing about the others.
            let is_within_bound = posteriors[index].within_bound_probability >= 0.5;
            if let Some(measured) = self.compare_with_baseline(index, confirmation.first_run)
                && is_within_bound
                && measured.run_count >= MIN_CONFIRMATION_PAIRS
            {
                let selection = self.accept_gain(measured, posteriors[index], true);
                return selection.map_or(Verdict::NoGain, Verdict::Gain);
            }
            if index == BASELINE && (0..self.settings.len()).all(|other| self.is_explored(other)) {
                return Verdict::NoGain;
            }
        }
        // The search ended early, so only a setting that has been run can be recommended.
        for (index, posterior) in posteriors.iter_mut().enumerate() {
            if self.count_samples(index) == 0 {
                posterior.within_bound_probability = 0.0;
            }
        }
        let index = self.select_best_setting(&posteriors);
        (self.compare_with_baseline(index, 0))
            .and_then(|measured| self.accept_gain(measured, posteriors[index], false))
            .map_or(Verdict::TooFewRuns, Verdict::Gain)
    }

    fn accept_gain(
        &self,
        measured: Comparison,
        posterior: Posterior,
        is_confirmed: bool,
    ) -> Option<Selection> {
        let is_gain = measured.cost.is_significantly_below(0.0) && measured.cost.value < -MIN_GAIN;
        let is_too_slow = (measured.time).is_significantly_above(self.objective.max_slowdown);
        (is_gain && !is_too_slow).then_some(Selection {
            measured,
            is_confirmed,
            fitted_slowdown: posterior.log_slowdown.exp_m1(),
            within_bound_probability: posterior.within_bound_probability,
        })
    }

    /// Whether the setting, or its parameter, has had enough runs to be ruled out.
    fn is_explored(&self, setting_index: usize) -> bool {
        let has_enough_runs = match self.settings[setting_index].parameter() {
            None => self.count_samples(setting_index) > 0,
            parameter => {
                let levels = (0..self.settings.len())
                    .filter(|&index| self.settings[index].parameter() == parameter);
                let run_count: usize = levels.map(|index| self.count_samples(index)).sum();
                run_count >= MIN_RUNS_PER_PARAMETER
            }
        };
        has_enough_runs || self.is_excluded(setting_index)
    }

    /// Whether no run has ruled out that the program stops after a fixed duration.
    pub fn may_have_fixed_duration(&self) -> bool {
        let is_slower = |comparison: &Comparison| {
            comparison.time.is_significantly_above(0.0)
                && comparison.time.value > CONSTANT_TIME_TOLERANCE / 2.0
        };
        self.objective.work_size == WorkSize::Unverified
            && !self.list_comparisons().iter().any(is_slower)
    }

    /// The relative standard deviation of the time between repeated runs.
    pub fn estimate_noise(&self) -> Option<f64> {
        let log_times = self.compute_log_moments(0, |sample| sample.seconds);
        PooledVariance::new(&log_times).standard_deviation()
    }

    /// The change in the baseline's energy from the first half of its runs to the second, if significant.
    pub fn detect_drift(&self) -> Option<f64> {
        let samples = self.list_samples(BASELINE, 0);
        let log_energies: Vec<f64> = samples.map(|sample| sample.joules().ln()).collect();
        let (first_half, second_half) = log_energies.split_at(log_energies.len() / 2);
        let halves = [first_half, second_half].map(|half| Moments::from_iter(half.iter().copied()));
        let change = Interval::between(halves[0], halves[1], PooledVariance::new(&halves));
        let is_significant = change.is_significantly_above(MIN_REPORTED_DRIFT)
            || change.is_significantly_below(-MIN_REPORTED_DRIFT);
        is_significant.then_some(change.value)
    }
}

/// For each sample, whether no other sample dominates it in time and energy.
pub fn find_pareto_front(samples: &[Sample]) -> Vec<bool> {
    let is_dominated = |sample: &Sample| {
        samples.iter().any(|other| {
            other.seconds <= sample.seconds && other.joules() <= sample.joules() && other != sample
        })
    };
    samples.iter().map(|sample| !is_dominated(sample)).collect()
}
