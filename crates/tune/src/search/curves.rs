//! A discrete prior over the slowdown curves of one parameter, and its update from the runs.
//!
//! The noise of one run is about as large as the default bound, so estimating each level separately
//! would take too many runs. Through a curve, every run informs all levels of its parameter.
//! A curve is linear down to a knee, and then grows as a power of the log reduction.

const EXPONENTS: [f64; 3] = [1.0, 1.4, 2.0];
/// The linear term's fraction of the slowdown where the curve crosses the bound, and its prior weight.
const LINEAR_FRACTIONS: [(f64, f64); 3] = [(0.0, 0.6), (0.25, 0.2), (0.6, 0.2)];
/// The distance from the knee to the crossing, in units of the bound. At 1, the run time is inversely
/// proportional to the parameter; a power limit near the idle power is steeper than that.
const KNEE_DISTANCES: [f64; 9] = [0.4, 0.65, 1.0, 1.5, 2.3, 3.5, 5.5, 9.0, 20.0];
const CROSSING_COUNT: u32 = 110;
/// Far beyond the lowest level: a curve that crosses here means that the parameter causes no slowdown.
const MAX_CROSSING: f64 = 2.0;

/// The mean of one level's runs, relative to the mean of the baseline's.
pub(super) struct Observation {
    pub level_index: usize,
    pub log_slowdown: f64,
    pub variance: f64,
}

/// One hypothesis for how far the baseline's true log time is from the mean of its runs.
pub(super) struct BaselineOffset {
    pub offset: f64,
    pub probability: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct SlowdownEstimate {
    pub log_mean: f64,
    pub within_bound_probability: f64,
}

struct Curve {
    log_prior: f64,
    /// By level index.
    log_slowdowns: Vec<f64>,
}

pub(super) struct CurvePrior {
    curves: Vec<Curve>,
}

/// A curve's log weight is `constant + linear * offset - precision * offset² / 2`.
struct CurveWeight<'a> {
    constant: f64,
    linear: f64,
    log_slowdowns: &'a [f64],
}

pub(super) struct CurveFit<'a> {
    weights: Vec<CurveWeight<'a>>,
    precision: f64,
}

impl CurvePrior {
    /// The grid is over the point where a curve crosses `log_bound`, which the search has to locate.
    pub fn new(log_reductions: &[f64], log_bound: f64) -> Self {
        let scale = log_bound.clamp(0.02, 0.1);
        let mut curves = Vec::new();
        for index in 1..=CROSSING_COUNT {
            let crossing = MAX_CROSSING * (f64::from(index) / f64::from(CROSSING_COUNT)).powf(1.6);
            for distance in KNEE_DISTANCES {
                let distance = (distance * scale).min(crossing);
                for exponent in EXPONENTS {
                    for (fraction, weight) in LINEAR_FRACTIONS {
                        let compute_slowdown = |reduction: &f64| {
                            let past_knee = (1.0 + (reduction - crossing) / distance).max(0.0);
                            let linear_term = fraction * reduction / crossing;
                            scale * (linear_term + (1.0 - fraction) * past_knee.powf(exponent))
                        };
                        curves.push(Curve {
                            log_prior: weight.ln(),
                            log_slowdowns: log_reductions.iter().map(compute_slowdown).collect(),
                        });
                    }
                }
            }
        }
        Self { curves }
    }

    pub fn fit_observations(&self, observations: &[Observation]) -> CurveFit<'_> {
        let mut weights = Vec::with_capacity(self.curves.len());
        for curve in &self.curves {
            let (mut constant, mut linear) = (curve.log_prior, 0.0);
            for observed in observations {
                let residual = observed.log_slowdown - curve.log_slowdowns[observed.level_index];
                constant -= residual * residual / observed.variance / 2.0;
                linear += residual / observed.variance;
            }
            weights.push(CurveWeight {
                constant,
                linear,
                log_slowdowns: &curve.log_slowdowns,
            });
        }
        // After a few runs most curves have a negligible weight; pruning them saves most of the work.
        let maximum = (weights.iter().map(|weight| weight.constant)).fold(f64::MIN, f64::max);
        weights.retain(|weight| weight.constant > maximum - 16.0);
        CurveFit {
            weights,
            precision: (observations.iter().map(|observed| 1.0 / observed.variance)).sum(),
        }
    }
}

impl CurveFit<'_> {
    fn compute_log_weights(&self, offset: f64) -> impl Iterator<Item = f64> + Clone {
        let quadratic = self.precision * offset * offset / 2.0;
        (self.weights.iter())
            .map(move |weight| weight.constant + weight.linear * offset - quadratic)
    }

    /// The marginal log likelihood of the observations, given the baseline's `offset`.
    pub fn compute_log_likelihood(&self, offset: f64) -> f64 {
        log_sum_exp(self.compute_log_weights(offset))
    }

    /// One estimate per level, marginalized over the curves and over `offsets`.
    pub fn predict_slowdowns(
        &self,
        offsets: &[BaselineOffset],
        log_bound: f64,
    ) -> Vec<SlowdownEstimate> {
        let mut probabilities = vec![0.0; self.weights.len()];
        for baseline in offsets.iter().filter(|offset| offset.probability > 1e-4) {
            let log_total = self.compute_log_likelihood(baseline.offset);
            let log_weights = self.compute_log_weights(baseline.offset);
            for (probability, log_weight) in probabilities.iter_mut().zip(log_weights) {
                *probability += baseline.probability * (log_weight - log_total).exp();
            }
        }
        let level_count = (self.weights.first()).map_or(0, |curve| curve.log_slowdowns.len());
        let mut estimates = vec![SlowdownEstimate::default(); level_count];
        let curves = probabilities.into_iter().zip(&self.weights);
        for (probability, curve) in curves.filter(|&(probability, _)| probability > 1e-7) {
            for (estimate, &slowdown) in estimates.iter_mut().zip(curve.log_slowdowns) {
                // Clamped, since the unobserved tail of a steep curve would dominate the mean.
                estimate.log_mean += probability * slowdown.min(2.0);
                if slowdown <= log_bound {
                    estimate.within_bound_probability += probability;
                }
            }
        }
        estimates
    }
}

/// `ln(sum(exp(value)))` without overflow.
pub(super) fn log_sum_exp(values: impl Iterator<Item = f64> + Clone) -> f64 {
    let maximum = values.clone().fold(f64::MIN, f64::max);
    maximum
        + values
            .map(|value| (value - maximum).exp())
            .sum::<f64>()
            .ln()
}
