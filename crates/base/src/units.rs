//! Quantities that carry their unit in the type.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Milliwatts(pub u64);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Megahertz(pub u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Millijoules(pub u64);

/// Hundredths of a percent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BasisPoints(pub u32);

impl BasisPoints {
    pub fn as_percent(self) -> f64 {
        f64::from(self.0) / 100.0
    }
}

impl fmt::Display for BasisPoints {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.as_percent())
    }
}

/// The bounds of a GPU clock lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClockRange {
    pub min: Megahertz,
    pub max: Megahertz,
}

impl Milliwatts {
    pub fn from_watts(watts: u64) -> Self {
        Self(watts.saturating_mul(1000))
    }

    pub fn as_watts_f64(self) -> f64 {
        self.0 as f64 / 1000.0
    }

    pub fn watts(self) -> u64 {
        self.0.saturating_add(500) / 1000
    }
}

impl Millijoules {
    pub fn joules(self) -> u64 {
        self.0.saturating_add(500) / 1000
    }

    pub fn kwh(self) -> f64 {
        self.0 as f64 / 3.6e9
    }

    /// Mean watts when this energy was drawn over `duration_ms`.
    pub fn mean_watts(self, duration_ms: u64) -> Option<u64> {
        self.0
            .saturating_add(duration_ms / 2)
            .checked_div(duration_ms)
    }
}

impl std::iter::Sum for Millijoules {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        Self(iter.fold(0, |sum, next| sum.saturating_add(next.0)))
    }
}

impl fmt::Display for Milliwatts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} W", self.watts())
    }
}

impl fmt::Display for Megahertz {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} MHz", self.0)
    }
}

impl fmt::Display for Millijoules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} J", self.joules())?;
        match self.kwh() {
            kwh if kwh >= 0.01 => write!(f, " ({kwh:.2} kWh)"),
            _ => Ok(()),
        }
    }
}

/// `345-1590`, in MHz.
impl fmt::Display for ClockRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.min.0, self.max.0)
    }
}

impl FromStr for ClockRange {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (min, max) = text.split_once('-').ok_or(())?;
        let clock = |text: &str| text.parse().map(Megahertz).map_err(drop);
        Ok(Self {
            min: clock(min)?,
            max: clock(max)?,
        })
    }
}
