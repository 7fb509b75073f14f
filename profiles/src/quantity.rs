//! Parses power, clocks, slowdowns and durations.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use gpupower_base::{BasisPoints, Megahertz, Milliwatts};
use serde::{Deserialize, Serialize};

use crate::error::ValueError;

/// A power limit: absolute, or a percentage of the board's default limit.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Power {
    Absolute(Milliwatts),
    Percent(f64),
}

/// A clock: absolute, or a percentage of the board's highest.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clock {
    Absolute(Megahertz),
    Percent(f64),
}

/// The bound on a job's extra run time, such as `3%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slowdown(pub BasisPoints);

/// A duration with a unit, such as `30s` or `1h 30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DurationValue(pub Duration);

/// Some boards allow about 130% of their default. A bare number up to here may be either unit.
const MAX_PERCENT: f64 = 150.0;

/// Splits `text` into its leading number and its lower-case unit.
pub(crate) fn split_unit(text: &str) -> (&str, String) {
    let text = text.trim();
    let unit_start = text.find(|c: char| !c.is_ascii_digit() && c != '.');
    let (number, unit) = text.split_at(unit_start.unwrap_or(text.len()));
    (number, unit.trim().to_ascii_lowercase())
}

fn parse_number_and_unit(
    text: &str,
    example: &str,
    expected: &'static str,
) -> Result<(f64, String), ValueError> {
    let (number, unit) = split_unit(text);
    if unit.starts_with(',') {
        return Err(reject_separator(text, format!("\"{example}\"")));
    }
    match number.parse::<f64>() {
        Ok(number) if number > 0.0 => Ok((number, unit)),
        _ => Err(ValueError::invalid(text, expected)),
    }
}

fn reject_separator(text: &str, example: String) -> ValueError {
    ValueError::AmbiguousSeparator {
        text: text.trim().to_owned(),
        meanings: "decimals or thousands",
        example,
    }
}

fn reject_bare_number(number: f64, meanings: String, [first, second]: [String; 2]) -> ValueError {
    ValueError::MissingUnit {
        number: number.to_string(),
        meanings,
        first,
        second,
    }
}

fn reject_unit(text: &str, units: &'static str) -> ValueError {
    let text = text.to_owned();
    ValueError::UnknownUnit { text, units }
}

fn reject_percentage(percent: f64, violation: &'static str, suggestion: String) -> ValueError {
    ValueError::Implausible {
        value: format!("{percent}%"),
        violation,
        suggestion,
    }
}

/// `7%` for 0.07.
fn format_fraction(fraction: f64) -> String {
    format!("{}%", (fraction * 1e4).round() / 100.0)
}

fn has_three_decimals(text: &str) -> bool {
    text.split_once('.')
        .is_some_and(|(_, rest)| rest.bytes().take_while(u8::is_ascii_digit).count() == 3)
}

impl FromStr for Power {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let expected = "a positive number with a unit, like \"450W\" or \"60%\"";
        let (n, unit) = parse_number_and_unit(text, "450W", expected)?;
        let watts = match unit.as_str() {
            "%" if n < 1.0 => Err(reject_percentage(n, "under 1%", format_fraction(n))),
            "%" if n <= MAX_PERCENT => return Ok(Self::Percent(n)),
            "%" => Err(reject_percentage(n, "over 150%", format!("{n}W"))),
            "" if n <= MAX_PERCENT => Err(reject_bare_number(
                n,
                format!("{n} watts or {n} percent of the board's default"),
                [format!("{n}W"), format!("{n}%")],
            )),
            "" if n >= 10_000.0 => Err(reject_bare_number(
                n,
                "watts or milliwatts".to_owned(),
                [format!("{n}W"), format!("{}W", n / 1000.0)],
            )),
            "w" | "watt" | "watts" if n < 10.0 && has_three_decimals(text) => {
                let example = format!("\"{}W\"", (n * 1000.0).round());
                Err(reject_separator(text, example))
            }
            "" | "w" | "watt" | "watts" => Ok(n),
            "kw" => Ok(n * 1e3),
            // Only in this spelling: "mW" is milliwatts.
            "mw" if text.contains("MW") => Ok(n * 1e6),
            _ => Err(reject_unit(text, "W, kW, MW or %")),
        }?;
        if !(1.0..=1e9).contains(&watts) {
            return Err(ValueError::invalid(text, "between 1 W and 1000 MW"));
        }
        Ok(Self::Absolute(Milliwatts((watts * 1000.0).round() as u64)))
    }
}

impl Power {
    /// A percentage of `default_limit` is rounded to whole watts.
    pub fn to_milliwatts(self, default_limit: Milliwatts) -> Milliwatts {
        match self {
            Self::Absolute(limit) => limit,
            Self::Percent(percent) => {
                Milliwatts::from_watts((default_limit.0 as f64 * percent / 1e5).round() as u64)
            }
        }
    }
}

impl fmt::Display for Power {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absolute(limit) => write!(f, "{}W", limit.as_watts_f64()),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl FromStr for Clock {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let expected = "a positive number with a unit, like \"1410MHz\" or \"80%\"";
        let (n, unit) = parse_number_and_unit(text, "1410MHz", expected)?;
        let megahertz = match unit.as_str() {
            "%" if (1.0..=100.0).contains(&n) => return Ok(Self::Percent(n)),
            "%" => Err(ValueError::invalid(
                text,
                "between 1% and 100% of the highest clock",
            )),
            "" if n <= 100.0 => {
                let unit = if n < 10.0 { "GHz" } else { "MHz" };
                Err(reject_bare_number(
                    n,
                    format!("{n} {unit} or {n} percent of the highest clock"),
                    [format!("{n}{unit}"), format!("{n}%")],
                ))
            }
            "" | "mhz" => Ok(n),
            "ghz" => Ok(n * 1000.0),
            _ => Err(reject_unit(text, "MHz, GHz or %")),
        }?;
        if !(10.0..=50_000.0).contains(&megahertz) {
            return Err(ValueError::invalid(text, "between 10 MHz and 50 GHz"));
        }
        Ok(Self::Absolute(Megahertz(megahertz.round() as u32)))
    }
}

impl Clock {
    /// `None` for a percentage when `max_clock` is unknown.
    pub fn to_megahertz(self, max_clock: Option<Megahertz>) -> Option<Megahertz> {
        match self {
            Self::Absolute(clock) => Some(clock),
            Self::Percent(percent) => {
                let megahertz = f64::from(max_clock?.0) * percent / 100.0;
                Some(Megahertz(megahertz.round() as u32))
            }
        }
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absolute(clock) => write!(f, "{}MHz", clock.0),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

impl FromStr for Slowdown {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let expected = "a percentage from 0.1% to 50%, like \"3%\"";
        let (n, unit) = parse_number_and_unit(text, "2.5%", expected)?;
        match unit.as_str() {
            "%" if (0.1..=50.0).contains(&n) => Ok(Self(BasisPoints((n * 100.0).round() as u32))),
            "" if n < 1.0 => Err(reject_bare_number(
                n,
                "a fraction or a percentage".to_owned(),
                [format_fraction(n), format!("{n}%")],
            )),
            _ => Err(ValueError::invalid(text, expected)),
        }
    }
}

impl fmt::Display for Slowdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for DurationValue {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let text = text.trim().to_ascii_lowercase();
        if let Ok(n) = text.parse::<u32>() {
            let spellings = [format!("{n}s"), format!("{n}m")];
            let meanings = "seconds or minutes".to_owned();
            return Err(reject_bare_number(n.into(), meanings, spellings));
        }
        if text.matches(':').count() == 1 {
            return Err(ValueError::AmbiguousSeparator {
                text,
                meanings: "hours:minutes or minutes:seconds",
                example: "\"1h 30m\"".to_owned(),
            });
        }
        let days = jiff::SpanRelativeTo::days_are_24_hours();
        let expected = "a duration of up to a year, like \"30s\" or \"2h\"";
        text.parse::<jiff::Span>()
            .and_then(|span| Duration::try_from(span.to_duration(days)?))
            .ok()
            .filter(|duration| !duration.is_zero() && duration.as_secs() <= 366 * 86_400)
            .map(Self)
            .ok_or_else(|| ValueError::invalid(&text, expected))
    }
}
