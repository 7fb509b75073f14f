//! The estimates of a profile that tuned itself while the job ran.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{BasisPoints, Megahertz, Milliwatts};
use serde::{Deserialize, Serialize};

use super::fields::{FieldReader, FieldWriter, FormatError, parse_pair};

/// An estimate and its 95% interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: i64,
    pub low: i64,
    pub high: i64,
}

/// The setting at which the job spent most of its tuned time, from most to least restrictive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum TunedSetting {
    PowerCap(Milliwatts),
    ClockCeiling(Megahertz),
    #[default]
    Baseline,
}

/// The quality of the controller's progress signal, from best to worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SignalQuality {
    #[default]
    Measured,
    Weak,
    Unavailable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TuningResult {
    /// Joules saved against the job's baseline settings. It can be negative.
    pub saved_j: Estimate,
    /// The increase of the run time, in basis points.
    pub slowdown: Estimate,
    pub max_slowdown: BasisPoints,
    pub setting: TunedSetting,
    pub signal: SignalQuality,
}

const SIGNAL_NAMES: [(SignalQuality, &str); 3] = [
    (SignalQuality::Measured, "measured"),
    (SignalQuality::Weak, "weak"),
    (SignalQuality::Unavailable, "unavailable"),
];

fn to_basis_points(percent: f64) -> i64 {
    (percent * 100.0).round() as i64
}

fn to_percent(basis_points: i64) -> f64 {
    basis_points as f64 / 100.0
}

impl TuningResult {
    /// Each array is the value, the lower bound and the upper bound.
    pub fn from_estimates(
        saved_j: [f64; 3],
        slowdown_pct: [f64; 3],
        max_slowdown_pct: f64,
        setting: TunedSetting,
        signal: SignalQuality,
    ) -> Self {
        let to_estimate = |[value, low, high]: [i64; 3]| Estimate { value, low, high };
        Self {
            saved_j: to_estimate(saved_j.map(|joules| joules.round() as i64)),
            slowdown: to_estimate(slowdown_pct.map(to_basis_points)),
            max_slowdown: BasisPoints((max_slowdown_pct * 100.0).round() as u32),
            setting,
            signal,
        }
    }

    /// The result of two nodes together. A job runs at the pace of its slowest node, and the
    /// nodes' errors are correlated, so the bounds of the saving add.
    pub fn combine(self, other: Self) -> Self {
        Self {
            saved_j: Estimate {
                value: self.saved_j.value.saturating_add(other.saved_j.value),
                low: self.saved_j.low.saturating_add(other.saved_j.low),
                high: self.saved_j.high.saturating_add(other.saved_j.high),
            },
            slowdown: Estimate {
                value: self.slowdown.value.max(other.slowdown.value),
                low: self.slowdown.low.min(other.slowdown.low),
                high: self.slowdown.high.max(other.slowdown.high),
            },
            max_slowdown: self.max_slowdown.max(other.max_slowdown),
            // A node whose GPUs were idle stays at its baseline, and sets no pace.
            setting: [self, other]
                .iter()
                .filter(|result| result.saved_j != Estimate::default())
                .map(|result| result.setting)
                .max()
                .unwrap_or(self.setting.max(other.setting)),
            signal: self.signal.max(other.signal),
        }
    }

    pub(super) fn write_fields(&self, out: &mut FieldWriter) {
        let (saved, slowdown) = (self.saved_j, self.slowdown);
        let (low_pct, high_pct) = (to_percent(slowdown.low), to_percent(slowdown.high));
        out.write_value("saved_j", saved.value)
            .write_value("saved_ci_j", format_args!("{}/{}", saved.low, saved.high))
            .write_value("slowdown_pct", to_percent(slowdown.value))
            .write_value("slowdown_ci_pct", format_args!("{low_pct}/{high_pct}"))
            .write_value("max_slowdown_pct", self.max_slowdown.as_percent());
        match self.setting {
            TunedSetting::PowerCap(limit) => out.write_value("tuned_limit_w", limit.watts()),
            TunedSetting::ClockCeiling(clock) => out.write_value("tuned_clock_mhz", clock.0),
            TunedSetting::Baseline => out,
        }
        .write_unless_default("signal", self.signal);
    }

    pub(super) fn read_fields(fields: &FieldReader) -> Result<Option<Self>, FormatError> {
        let Some(value) = fields.read_optional("saved_j")? else {
            return Ok(None);
        };
        let (low, high) = read_interval(fields, "saved_ci_j")?;
        let (low_pct, high_pct) = read_interval(fields, "slowdown_ci_pct")?;
        let clock = fields.read_optional("tuned_clock_mhz")?.map(Megahertz);
        let limit = super::settings::read_watts(fields, "tuned_limit_w")?;
        let setting = clock
            .map(TunedSetting::ClockCeiling)
            .or(limit.map(TunedSetting::PowerCap));
        Ok(Some(Self {
            saved_j: Estimate { value, low, high },
            ..Self::from_estimates(
                [0.0; 3],
                [fields.read_required("slowdown_pct")?, low_pct, high_pct].map(clamp_percent),
                fields.read_required("max_slowdown_pct")?,
                setting.unwrap_or_default(),
                fields.read_or_default("signal")?,
            )
        }))
    }
}

/// Keeps a percentage in the range where its text converts to basis points and back exactly.
fn clamp_percent(percent: f64) -> f64 {
    percent.clamp(-1e9, 1e9)
}

fn read_interval<T: FromStr>(
    fields: &FieldReader,
    key: &'static str,
) -> Result<(T, T), FormatError> {
    let text = fields.get_text(key).ok_or(FormatError::Missing(key))?;
    parse_pair(text).ok_or(FormatError::Invalid(key))
}

/// In the syntax of `--power-profile`.
impl fmt::Display for TunedSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PowerCap(limit) => write!(f, "power_limit={}W", limit.watts()),
            Self::ClockCeiling(clock) => write!(f, "max_gpu_clock={}MHz", clock.0),
            Self::Baseline => f.write_str("baseline"),
        }
    }
}

impl fmt::Display for SignalQuality {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(SIGNAL_NAMES[*self as usize].1)
    }
}

impl FromStr for SignalQuality {
    type Err = std::convert::Infallible;

    /// A name from a later release counts as the worst quality.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let known = SIGNAL_NAMES.iter().find(|s| s.1.eq_ignore_ascii_case(text));
        Ok(known.map_or(Self::Unavailable, |signal| signal.0))
    }
}
