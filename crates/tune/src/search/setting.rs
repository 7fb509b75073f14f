//! The search space, and the measurement of one run.

/// The index of the setting that all others are compared with.
pub const BASELINE: usize = 0;

/// The lowest level of a parameter, as a ratio to the baseline's value.
const MIN_RATIO: f64 = 0.3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Parameter {
    PowerLimit,
    MaxGpuClock,
}

impl Parameter {
    pub const ALL: [Self; 2] = [Self::PowerLimit, Self::MaxGpuClock];

    /// The candidate levels in descending order, down to `min_ratio` or `MIN_RATIO`.
    pub fn list_levels(self, min_ratio: f64) -> impl Iterator<Item = Level> {
        let step = match self {
            Self::PowerLimit => 0.025,
            Self::MaxGpuClock => 0.02,
        };
        (1..)
            .map(move |index| self.at_ratio(1.0 - f64::from(index) * step))
            .take_while(move |level| level.ratio > min_ratio.max(MIN_RATIO) - 1e-9)
    }

    pub fn at_ratio(self, ratio: f64) -> Level {
        Level {
            parameter: self,
            ratio,
        }
    }
}

/// A value of one parameter, as a ratio to the baseline's value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Level {
    pub parameter: Parameter,
    pub ratio: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Setting {
    /// `None` for the baseline, and for a profile that does more than lower one parameter.
    pub level: Option<Level>,
    /// Each of the site's profiles is run at least once.
    pub is_site_profile: bool,
}

impl Setting {
    pub const BASELINE: Self = Self {
        level: None,
        is_site_profile: false,
    };

    pub(super) fn parameter(&self) -> Option<Parameter> {
        self.level.map(|level| level.parameter)
    }

    /// `-ln(ratio)`, the scale on which the log run time responds about linearly.
    pub(super) fn log_reduction(&self) -> f64 {
        self.level.map_or(0.0, |level| -level.ratio.ln())
    }
}

/// The measurement of one successful run. Both values are positive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// Per run or per unit of work; all samples of a search use the same one.
    pub seconds: f64,
    /// The mean power of all GPUs together.
    pub watts: f64,
}

impl Sample {
    pub fn joules(&self) -> f64 {
        self.seconds * self.watts
    }
}
