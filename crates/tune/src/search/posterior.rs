//! The posterior of every setting's slowdown and cost, whether or not the setting has been run.

use statrs::distribution::{ContinuousCDF, Normal};

use super::curves::{
    BaselineOffset, CurveFit, CurvePrior, Observation, SlowdownEstimate, log_sum_exp,
};
use super::objective::Objective;
use super::setting::{BASELINE, Parameter, Sample, Setting};
use super::stats::{Moments, PooledVariance};

/// The normal prior for the log slowdown of a profile that is not a level of a parameter.
const PROFILE_PRIOR_MEAN: f64 = 0.01;
const PROFILE_PRIOR_DEVIATION: f64 = 0.04;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Posterior {
    pub log_slowdown: f64,
    pub within_bound_probability: f64,
    /// The expected log ratio of the cost to the baseline's. Negative is a gain.
    pub log_cost: f64,
    /// The standard error of `log_cost` that is due to the power measurements.
    pub cost_error: f64,
}

impl Posterior {
    pub fn cost_lower_bound(&self) -> f64 {
        self.log_cost - self.cost_error
    }
}

pub(super) struct Model {
    sweeps: Vec<ParameterSweep>,
}

/// The levels of one parameter.
struct ParameterSweep {
    setting_indices: Vec<usize>,
    prior: CurvePrior,
}

impl ParameterSweep {
    fn fit_times(&self, log_times: &[Moments], variance: f64, log_bound: f64) -> CurveFit<'_> {
        let levels = self.setting_indices.iter().map(|&index| log_times[index]);
        let to_observation = |(level_index, runs): (usize, Moments)| {
            let log_slowdown = runs.mean - log_times[BASELINE].mean;
            let model_error = estimate_model_error(log_slowdown, log_bound);
            (runs.count > 0.0).then(|| Observation {
                level_index,
                log_slowdown,
                variance: variance / runs.count + model_error.powi(2),
            })
        };
        let observations: Vec<_> = levels.enumerate().filter_map(to_observation).collect();
        self.prior.fit_observations(&observations)
    }
}

impl Model {
    pub fn new(settings: &[Setting], objective: &Objective) -> Self {
        let build_sweep = |parameter: Parameter| {
            let (setting_indices, log_reductions): (Vec<usize>, Vec<f64>) = (settings.iter())
                .enumerate()
                .filter(|(_, setting)| setting.parameter() == Some(parameter))
                .map(|(index, setting)| (index, setting.log_reduction()))
                .unzip();
            (!setting_indices.is_empty()).then(|| ParameterSweep {
                setting_indices,
                prior: CurvePrior::new(&log_reductions, objective.log_bound()),
            })
        };
        Self {
            sweeps: Parameter::ALL.into_iter().filter_map(build_sweep).collect(),
        }
    }

    /// `log_times` and `log_powers` are indexed like `settings`. The baseline needs at least one run.
    pub fn compute_posteriors(
        &self,
        settings: &[Setting],
        objective: &Objective,
        log_times: &[Moments],
        log_powers: &[Moments],
    ) -> Vec<Posterior> {
        let variance = PooledVariance::new(log_powers).estimate_with_prior();
        let compute_log_cost = |log_seconds: f64, log_watts: f64| {
            let (seconds, watts) = (log_seconds.exp(), log_watts.exp());
            objective.compute_cost(Sample { seconds, watts }).ln()
        };
        let baseline_power = log_powers[BASELINE].mean;
        let to_posterior = |(index, slowdown): (usize, SlowdownEstimate)| {
            let (log_power, cost_error) = match (settings[index].level, log_powers[index]) {
                (Some(_), _) => interpolate_power(settings, log_powers, variance, index),
                (None, runs) if runs.count > 0.0 => (runs.mean, (variance / runs.count).sqrt()),
                (None, _) => (baseline_power, 0.1),
            };
            Posterior {
                log_slowdown: slowdown.log_mean,
                within_bound_probability: slowdown.within_bound_probability,
                log_cost: compute_log_cost(slowdown.log_mean, log_power)
                    - compute_log_cost(0.0, baseline_power),
                cost_error,
            }
        };
        let slowdowns = self.estimate_slowdowns(log_times, objective.log_bound());
        (slowdowns.into_iter().enumerate().map(to_posterior)).collect()
    }

    fn estimate_slowdowns(&self, log_times: &[Moments], log_bound: f64) -> Vec<SlowdownEstimate> {
        let variance = PooledVariance::new(log_times).estimate_with_prior();
        let baseline = log_times[BASELINE];
        let fits: Vec<_> = (self.sweeps.iter())
            .map(|sweep| sweep.fit_times(log_times, variance, log_bound))
            .collect();
        let offsets = estimate_baseline_offsets(&fits, (variance / baseline.count).sqrt());

        let estimate_independently = |runs: &Moments| {
            let prior_precision = PROFILE_PRIOR_DEVIATION.powi(-2);
            let precision = prior_precision + runs.count / variance;
            let mut estimate = SlowdownEstimate::default();
            for &BaselineOffset {
                offset,
                probability,
            } in &offsets
            {
                let observed = (runs.mean - baseline.mean - offset) * runs.count / variance;
                let mean = (PROFILE_PRIOR_MEAN * prior_precision + observed) / precision;
                let z_score = (log_bound - mean) * precision.sqrt();
                estimate.log_mean += probability * mean;
                estimate.within_bound_probability += probability * Normal::standard().cdf(z_score);
            }
            estimate
        };
        let mut estimates: Vec<_> = log_times.iter().map(estimate_independently).collect();
        estimates[BASELINE] = SlowdownEstimate {
            log_mean: 0.0,
            within_bound_probability: 1.0,
        };
        for (sweep, fit) in self.sweeps.iter().zip(&fits) {
            let predictions = fit.predict_slowdowns(&offsets, log_bound);
            for (&index, prediction) in sweep.setting_indices.iter().zip(predictions) {
                estimates[index] = prediction;
            }
        }
        estimates
    }
}

/// The posterior of the baseline's true log time, on a grid of ±3 standard errors. Given that time,
/// the parameters are independent of each other.
fn estimate_baseline_offsets(fits: &[CurveFit], standard_error: f64) -> Vec<BaselineOffset> {
    let weigh_offset = |step: i32| {
        let z_score = f64::from(step) / 2.0;
        let offset = z_score * standard_error;
        let log_likelihoods = fits.iter().map(|fit| fit.compute_log_likelihood(offset));
        (
            offset,
            log_likelihoods.sum::<f64>() - z_score * z_score / 2.0,
        )
    };
    let grid: Vec<(f64, f64)> = (-6..=6).map(weigh_offset).collect();
    let log_total = log_sum_exp(grid.iter().map(|&(_, log_weight)| log_weight));
    let normalize_weight = |(offset, log_weight): (f64, f64)| BaselineOffset {
        offset,
        probability: (log_weight - log_total).exp(),
    };
    grid.into_iter().map(normalize_weight).collect()
}

/// The standard deviation of a program from its best-fitting curve. It grows with `log_slowdown`,
/// since runs far beyond the bound carry little information about the crossing.
fn estimate_model_error(log_slowdown: f64, log_bound: f64) -> f64 {
    let slowdown = log_slowdown.max(0.0);
    0.002 + 0.06 * slowdown * (slowdown / (4.0 * log_bound.max(0.02))).max(1.0)
}

/// The log power at `settings[target_index]` and its standard error, by locally weighted linear
/// regression over the runs of the baseline and of the same parameter.
fn interpolate_power(
    settings: &[Setting],
    log_powers: &[Moments],
    variance: f64,
    target_index: usize,
) -> (f64, f64) {
    // `sum_xx` starts at 1, a weak prior on the slope that keeps it defined with baseline runs alone.
    let (mut sum, mut sum_x, mut sum_xx, mut sum_y, mut sum_xy) = (0.0, 0.0, 1.0, 0.0, 0.0);
    let (target, baseline_power) = (settings[target_index], log_powers[BASELINE].mean);
    for (index, (setting, runs)) in settings.iter().zip(log_powers).enumerate() {
        if runs.count > 0.0 && (index == BASELINE || setting.parameter() == target.parameter()) {
            let x = setting.log_reduction() - target.log_reduction();
            let y = runs.mean - baseline_power;
            let nonlinearity = 0.1 * x.abs() + x * x;
            let weight = 1.0 / (variance / runs.count + nonlinearity * nonlinearity);
            sum += weight;
            sum_x += weight * x;
            sum_xx += weight * x * x;
            sum_y += weight * y;
            sum_xy += weight * x * y;
        }
    }
    let determinant = sum * sum_xx - sum_x * sum_x;
    let intercept = (sum_xx * sum_y - sum_x * sum_xy) / determinant;
    (baseline_power + intercept, (sum_xx / determinant).sqrt())
}
