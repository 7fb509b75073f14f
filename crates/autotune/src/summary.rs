//! The controller's estimates, and how they combine across steps, GPUs and nodes.

use std::fmt;
use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::estimate::Estimate;
use crate::setting::Setting;

/// Standard deviations on each side of a 95% interval.
const INTERVAL_Z_SCORE: f64 = 1.96;

/// The relative error of the signal itself: on an H200, memory traffic rose by 16.7% where the
/// speed rose by 16.4%.
const SIGNAL_ERROR: f64 = 0.02;

/// An estimate and its 95% interval.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Interval {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Interval {
    pub fn map(self, convert: impl Fn(f64) -> f64) -> Self {
        Self {
            value: convert(self.value),
            low: convert(self.low),
            high: convert(self.high),
        }
    }
}

impl From<Estimate> for Interval {
    fn from(estimate: Estimate) -> Self {
        let signal_error = SIGNAL_ERROR * estimate.mean.abs();
        Self {
            value: estimate.mean,
            low: estimate.get_lower_bound(INTERVAL_Z_SCORE) - signal_error,
            high: estimate.get_upper_bound(INTERVAL_Z_SCORE) + signal_error,
        }
    }
}

/// The ends add, since the errors of a job's GPUs may be fully correlated.
impl Add for Interval {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            value: self.value + other.value,
            low: self.low + other.low,
            high: self.high + other.high,
        }
    }
}

/// How well the controller could see the program's progress, from best to worst. Without a
/// measured signal it lowers the clock by no more than the bound.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SignalQuality {
    Measured,
    /// The activity counters are too low or too noisy.
    Weak,
    /// The GPU has no activity counters.
    Unavailable,
}

impl fmt::Display for SignalQuality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Measured => "measured",
            Self::Weak => "weak",
            Self::Unavailable => "unavailable",
        })
    }
}

/// The estimates for one GPU, against the same work at its baseline.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct GpuResult {
    /// The time that the controller has sampled.
    pub elapsed_s: f64,
    /// The run time that the settings added.
    pub delay_s: Interval,
    pub saved_j: Interval,
    pub max_slowdown: f64,
    /// The setting chosen for the longest time.
    pub setting: Setting,
    pub signal: SignalQuality,
}

impl GpuResult {
    /// The result of two controllers that ran one after the other on the same GPU.
    pub fn append(self, next: Self) -> Self {
        let longer = if next.elapsed_s > self.elapsed_s {
            next
        } else {
            self
        };
        Self {
            elapsed_s: self.elapsed_s + next.elapsed_s,
            delay_s: self.delay_s + next.delay_s,
            saved_j: self.saved_j + next.saved_j,
            max_slowdown: self.max_slowdown.max(next.max_slowdown),
            ..longer
        }
    }

    /// The summary for a job that has run for `run_time_s`, with or without the controller.
    pub fn summarize(&self, run_time_s: f64) -> TuningSummary {
        let run_time_s = run_time_s.max(self.elapsed_s).max(1.0);
        TuningSummary {
            saved_j: self.saved_j,
            slowdown_pct: self.delay_s.map(|delay_s| {
                let delay_s = delay_s.clamp(0.0, run_time_s / 2.0);
                100.0 * delay_s / (run_time_s - delay_s)
            }),
            max_slowdown_pct: (1e4 * self.max_slowdown).round() / 100.0,
            setting: self.setting,
            signal: self.signal,
        }
    }
}

/// The estimates for one or more GPUs of a job.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TuningSummary {
    /// GPU energy at the baseline minus the actual energy. May be negative.
    pub saved_j: Interval,
    pub slowdown_pct: Interval,
    pub max_slowdown_pct: f64,
    pub setting: Setting,
    pub signal: SignalQuality,
}

impl fmt::Display for TuningSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (saved, slowdown) = (
            self.saved_j.map(|joules| joules / 1000.0),
            self.slowdown_pct,
        );
        write!(
            f,
            "an estimated {:.1} kJ saved ({:.1} to {:.1}) ",
            saved.value, saved.low, saved.high
        )?;
        write!(
            f,
            "for an estimated {:.1}% slowdown ({:.1} to {:.1}%, ",
            slowdown.value, slowdown.low, slowdown.high
        )?;
        write!(
            f,
            "bound {}%); settled on {}",
            self.max_slowdown_pct, self.setting
        )?;
        match self.signal {
            SignalQuality::Measured => Ok(()),
            signal => write!(
                f,
                "; the progress signal is {signal}, so the clock fell by at most the bound"
            ),
        }
    }
}

impl TuningSummary {
    /// Whether any setting other than the baseline has applied.
    pub fn has_effect(&self) -> bool {
        self.saved_j != Interval::default()
    }

    /// The summary of GPUs that ran side by side. Associative and commutative.
    pub fn merge(self, other: Self) -> Self {
        let (a, b) = (self.slowdown_pct, other.slowdown_pct);
        Self {
            saved_j: self.saved_j + other.saved_j,
            // The slowest GPU sets the pace, but the highest of many estimates is too high.
            slowdown_pct: Interval {
                value: a.value.max(b.value),
                low: a.low.min(b.low),
                high: a.high.max(b.high),
            },
            max_slowdown_pct: self.max_slowdown_pct.max(other.max_slowdown_pct),
            // An idle GPU stays at its baseline, and sets no pace.
            setting: [self, other]
                .iter()
                .filter(|summary| summary.has_effect())
                .map(|summary| summary.setting)
                .max()
                .unwrap_or_default(),
            signal: self.signal.max(other.signal),
        }
    }
}
