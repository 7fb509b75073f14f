//! An uncertain quantity.

use std::ops::Add;

use serde::{Deserialize, Serialize};

/// A value with a random error, which averages out in a sum, and a systematic one, which does not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Estimate {
    pub mean: f64,
    pub variance: f64,
    /// How far below `mean` the systematic error can put the true value.
    pub bias_below: f64,
    /// How far above.
    pub bias_above: f64,
}

impl Estimate {
    pub fn new(mean: f64, variance: f64) -> Self {
        Self {
            mean,
            variance: variance.max(0.0),
            ..Self::default()
        }
    }

    /// A value known only to lie between `low` and `high`.
    pub fn from_range(low: f64, high: f64) -> Self {
        let radius = (high - low) / 2.0;
        Self {
            mean: low + radius,
            variance: 0.0,
            bias_below: radius,
            bias_above: radius,
        }
    }

    /// The same estimate, with a systematic error that reaches `value`.
    pub fn widen_to(self, value: f64) -> Self {
        Self {
            bias_below: self.bias_below.max(self.mean - value),
            bias_above: self.bias_above.max(value - self.mean),
            ..self
        }
    }

    pub fn get_upper_bound(&self, z_score: f64) -> f64 {
        self.mean + self.bias_above + z_score * self.variance.sqrt()
    }

    pub fn get_lower_bound(&self, z_score: f64) -> f64 {
        self.mean - self.bias_below - z_score * self.variance.sqrt()
    }

    pub fn scale(self, factor: f64) -> Self {
        let (below, above) = if factor < 0.0 {
            (self.bias_above, self.bias_below)
        } else {
            (self.bias_below, self.bias_above)
        };
        Self {
            mean: self.mean * factor,
            variance: self.variance * factor * factor,
            bias_below: below * factor.abs(),
            bias_above: above * factor.abs(),
        }
    }
}

impl Add for Estimate {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            mean: self.mean + other.mean,
            variance: self.variance + other.variance,
            bias_below: self.bias_below + other.bias_below,
            bias_above: self.bias_above + other.bias_above,
        }
    }
}
