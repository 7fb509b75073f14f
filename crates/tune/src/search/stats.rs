//! Means, variances and confidence intervals. Run-to-run noise is relative, so all inputs are logarithms.

use serde::Serialize;
use statrs::distribution::{ContinuousCDF, StudentsT};

/// A relative change with its 95% confidence interval: 0.03 is 3% more.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub value: f64,
    /// `None` until some setting has been run twice.
    pub range: Option<(f64, f64)>,
}

impl Interval {
    /// The two-sample t interval for the change from `reference` to `other`.
    pub(super) fn between(reference: Moments, other: Moments, variance: PooledVariance) -> Self {
        let change = other.mean - reference.mean;
        let distribution = StudentsT::new(0.0, 1.0, variance.degrees_of_freedom).ok();
        let range = variance.standard_deviation().zip(distribution);
        let range = range.map(|(deviation, distribution)| {
            let standard_error = deviation * (1.0 / reference.count + 1.0 / other.count).sqrt();
            let margin = distribution.inverse_cdf(0.975) * standard_error;
            ((change - margin).exp_m1(), (change + margin).exp_m1())
        });
        Self {
            value: change.exp_m1(),
            range,
        }
    }

    /// The relative change of `1 / x`, where `self` is that of `x`.
    pub fn to_reciprocal(self) -> Self {
        let invert_change = |change: f64| 1.0 / (1.0 + change) - 1.0;
        Self {
            value: invert_change(self.value),
            range: (self.range).map(|(low, high)| (invert_change(high), invert_change(low))),
        }
    }

    pub(super) fn is_significantly_below(&self, threshold: f64) -> bool {
        self.range.is_some_and(|(_, high)| high < threshold)
    }

    pub(super) fn is_significantly_above(&self, threshold: f64) -> bool {
        self.range.is_some_and(|(low, _)| low > threshold)
    }
}

/// The count, mean and sum of squared deviations of a sample.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Moments {
    pub count: f64,
    pub mean: f64,
    sum_of_squares: f64,
}

impl FromIterator<f64> for Moments {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        values.into_iter().fold(Self::default(), |previous, value| {
            let count = previous.count + 1.0;
            let deviation = value - previous.mean;
            let mean = previous.mean + deviation / count;
            Self {
                count,
                mean,
                sum_of_squares: previous.sum_of_squares + deviation * (value - mean),
            }
        })
    }
}

/// The variance between repeated runs, pooled over all settings.
#[derive(Clone, Copy, Debug)]
pub(super) struct PooledVariance {
    sum_of_squares: f64,
    degrees_of_freedom: f64,
}

impl PooledVariance {
    pub fn new(groups: &[Moments]) -> Self {
        Self {
            sum_of_squares: groups.iter().map(|group| group.sum_of_squares).sum(),
            degrees_of_freedom: (groups.iter().map(|group| (group.count - 1.0).max(0.0))).sum(),
        }
    }

    pub fn standard_deviation(self) -> Option<f64> {
        (self.degrees_of_freedom > 0.0)
            .then(|| (self.sum_of_squares / self.degrees_of_freedom).sqrt())
    }

    /// The variance, shrunk towards a 2% standard deviation with a weight that decays as repeats
    /// accumulate. Without it, a few repeats that agree by chance would end the search early.
    pub fn estimate_with_prior(self) -> f64 {
        let prior_weight = 2.0 / (1.0 + self.degrees_of_freedom / 2.0);
        (self.sum_of_squares + prior_weight * 0.02_f64.powi(2))
            / (self.degrees_of_freedom + prior_weight)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare_samples(reference: &[f64], other: &[f64]) -> Interval {
        let groups = [reference, other].map(|values| values.iter().copied().collect());
        Interval::between(groups[0], groups[1], PooledVariance::new(&groups))
    }

    #[test]
    fn interval_matches_the_two_sample_t_interval() {
        let change = compare_samples(&[0.0, 0.01, 0.02], &[0.1, 0.11, 0.12]);
        let (low, high) = change.range.unwrap();
        assert!((low.ln_1p() - 0.07733).abs() < 1e-4 && (high.ln_1p() - 0.12267).abs() < 1e-4);
    }

    #[test]
    fn single_runs_have_no_interval() {
        let change = compare_samples(&[0.0], &[-0.5]);
        assert!(change.range.is_none() && !change.is_significantly_below(0.0));
    }

    #[test]
    fn reciprocal_swaps_the_endpoints() {
        let change = Interval {
            value: -0.5,
            range: Some((-0.75, 0.0)),
        };
        let reciprocal = change.to_reciprocal();
        assert_eq!(
            (reciprocal.value, reciprocal.range),
            (1.0, Some((0.0, 3.0)))
        );
    }
}
