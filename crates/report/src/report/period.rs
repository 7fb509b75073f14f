//! A report's period, in the caller's time zone.

use std::str::FromStr;
use std::{env, fmt};

use gpupower_base::process::CommandError;
use gpupower_base::text::quote_text;
use gpupower_slurm::Slurm;
use gpupower_slurm::streaming::MIN_UNIX_TIME;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};
use jiff::{SignedDuration, Timestamp, ToSpan, ZonedDateTime};

/// The start of the year 2100.
const MAX_TIME: Timestamp = Timestamp::constant(4_102_444_800, 0);
const ONE_SECOND: SignedDuration = SignedDuration::from_secs(1);

/// From `start` up to but not including `end`.
#[derive(Clone, Debug)]
pub struct Period {
    pub start: Timestamp,
    pub end: Timestamp,
    time_zone: TimeZone,
}

#[derive(Debug, thiserror::Error)]
pub enum PeriodError {
    #[error("{} is not a time that sacct knows; try 2027-01-31, 01/31, 14:00 or now-7days", quote_text(.0))]
    InvalidTime(String),
    #[error("the period does not end after it starts: {0}")]
    Empty(Box<Period>),
    #[error("the period is out of range: {0}")]
    OutOfRange(#[from] jiff::Error),
    #[error(transparent)]
    Command(#[from] CommandError),
}

/// A calendar month, as `2026-12` or `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Month {
    StartingOn(Date),
    Last,
}

#[derive(Debug, thiserror::Error)]
#[error("expected a year and a month, such as 2026-12, or last")]
pub struct MonthError;

impl FromStr for Month {
    type Err = MonthError;

    fn from_str(text: &str) -> Result<Self, MonthError> {
        if text.trim().eq_ignore_ascii_case("last") {
            return Ok(Self::Last);
        }
        let first_day = Date::strptime("%Y-%m-%d", format!("{}-01", text.trim())).ok();
        let first_day = first_day.filter(|date| (1970..2100).contains(&date.year()));
        first_day.map(Self::StartingOn).ok_or(MonthError)
    }
}

/// glibc accepts a `TZ` that names a summer time without its dates, as in `CET-1CEST`, and then
/// applies these.
fn find_local_time_zone() -> TimeZone {
    let with_default_rule = |_| {
        let name = env::var("TZ").unwrap_or_default();
        TimeZone::posix(&format!("{name},M3.2.0,M11.1.0"))
    };
    let time_zone = TimeZone::try_system().or_else(with_default_rule);
    time_zone.unwrap_or(TimeZone::UTC)
}

/// Lets sacct parse `text` in a zone of the fixed `offset`: with `--verbose` it prints its time
/// window before it queries anything.
fn query_sacct_time(slurm: &Slurm, offset: Offset, text: &str) -> Option<DateTime> {
    let (sign, seconds) = (
        if offset.is_negative() { '+' } else { '-' },
        offset.seconds().abs(),
    );
    let mut command = slurm.command("sacct");
    command.env(
        "TZ",
        format!("LOC{sign}{}:{:02}", seconds / 3600, seconds / 60 % 60),
    );
    command.args(["--verbose", "--allocations", "--jobs=2147483647"]);
    command.arg(format!("--endtime=uts{}", MAX_TIME.as_second()));
    command.arg(format!("--starttime={text}"));
    let stderr = command.output().ok()?.stderr;
    let stderr = String::from_utf8_lossy(&stderr);
    let (start, _) = stderr
        .split_once("time window from ")?
        .1
        .split_once(" to ")?;
    DateTime::strptime("%a %b %e %H:%M:%S %Y", start.trim()).ok()
}

fn resolve_time(slurm: &Slurm, time_zone: &TimeZone, text: &str) -> Result<Timestamp, PeriodError> {
    let text = text.trim();
    let iso_formats = ["%F", "%FT%R", "%FT%T"].into_iter();
    let mut iso_times = iso_formats.filter_map(|format| DateTime::strptime(format, text).ok());
    if let Some(time) = iso_times.find(|time| time.year() >= 1970) {
        return Ok(time_zone.to_timestamp(time)?);
    }
    let offset = time_zone.to_offset(Timestamp::now());
    let Some(local_time) = query_sacct_time(slurm, offset, text) else {
        // A query without `text` tells a failure of sacct from an invalid time.
        slurm.run_command("sacct", &["--allocations", "--jobs=2147483647"])?;
        return Err(PeriodError::InvalidTime(text.to_owned()));
    };
    // An instant is exact at the fixed offset, even across a change to or from summer time.
    let is_instant = ["now", "uts"]
        .iter()
        .any(|prefix| text.to_ascii_lowercase().starts_with(prefix));
    Ok(match is_instant {
        true => offset.to_timestamp(local_time)?,
        false => time_zone.to_timestamp(local_time)?,
    })
}

impl Period {
    pub(crate) fn new(
        start: Timestamp,
        end: Timestamp,
        time_zone: TimeZone,
    ) -> Result<Self, PeriodError> {
        let [start, end] = [start, end].map(|time| time.clamp(Timestamp::UNIX_EPOCH, MAX_TIME));
        let period = Self {
            start,
            end,
            time_zone,
        };
        match start < end {
            true => Ok(period),
            false => Err(PeriodError::Empty(Box::new(period))),
        }
    }

    /// `start` and `end` are in any spelling that sacct takes. By default the period ends now, and
    /// starts with the month that it ends in.
    pub fn resolve(
        slurm: &Slurm,
        start: Option<&str>,
        end: Option<&str>,
    ) -> Result<Self, PeriodError> {
        let time_zone = find_local_time_zone();
        let end = match end {
            Some(text) => resolve_time(slurm, &time_zone, text)?,
            None => Timestamp::from_second(Timestamp::now().as_second() + 1)?,
        };
        let start = match start {
            Some(text) => resolve_time(slurm, &time_zone, text)?,
            None => {
                let last_day = time_zone.to_datetime(end - ONE_SECOND).date();
                time_zone.to_timestamp(last_day.first_of_month().into())?
            }
        };
        Self::new(start, end, time_zone)
    }

    pub fn from_month(month: Month) -> Result<Self, PeriodError> {
        let time_zone = find_local_time_zone();
        let first_day = match month {
            Month::StartingOn(date) => date,
            Month::Last => {
                time_zone
                    .to_datetime(Timestamp::now())
                    .date()
                    .first_of_month()
                    - 1.month()
            }
        };
        let start = time_zone.to_timestamp(first_day.into())?;
        let end = time_zone.to_timestamp((first_day + 1.month()).into())?;
        Self::new(start, end, time_zone)
    }

    /// For a period that starts with a month, the same part of the preceding months. Otherwise
    /// the same length of time directly before. `None` before 1970.
    pub fn compute_previous(&self) -> Option<Self> {
        let (start, end) = (self.to_local(self.start), self.to_local(self.end));
        let (start, end) = if start.day() == 1 && start.time() == Time::midnight() {
            let to_index = |date: Date| i32::from(date.year()) * 12 + i32::from(date.month());
            let months = (to_index(self.last_day()) - to_index(start.date()) + 1).months();
            let shift = |time: &ZonedDateTime| Some(time.checked_sub(months).ok()?.timestamp());
            (shift(&start)?, shift(&end)?)
        } else {
            (self.start - self.end.duration_since(self.start), self.start)
        };
        Self::new(start, end, self.time_zone.clone()).ok()
    }

    pub fn last_instant(&self) -> Timestamp {
        self.end - ONE_SECOND
    }

    fn last_day(&self) -> Date {
        self.to_date(self.last_instant())
    }

    pub fn to_local(&self, time: Timestamp) -> ZonedDateTime {
        time.to_zoned_datetime(self.time_zone.clone())
    }

    pub(super) fn to_date(&self, time: Timestamp) -> Date {
        self.time_zone.to_datetime(time).date()
    }

    /// Each day of the period, with its first instant inside the period.
    pub(super) fn list_days(&self) -> Vec<(Date, Timestamp)> {
        let dates = self.to_date(self.start).series(1.day());
        let with_start = |date: Date| {
            let midnight = self.time_zone.to_timestamp(date.into()).ok()?;
            (midnight < self.end).then(|| (date, midnight.max(self.start)))
        };
        dates.map_while(with_start).collect()
    }

    pub(super) fn format_sacct_options(&self) -> [String; 2] {
        [("starttime", self.start), ("endtime", self.end)]
            .map(|(name, time)| format!("--{name}=uts{}", time.as_second().max(MIN_UNIX_TIME)))
    }
}

impl fmt::Display for Period {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (start, end) = (self.to_local(self.start), self.to_local(self.end));
        write!(
            f,
            "{} to {}",
            start.strftime("%F %R"),
            end.strftime("%F %R %Z")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_previous(start: &str, end: &str) -> String {
        let time_zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let [start, end] =
            [start, end].map(|text| time_zone.to_timestamp(text.parse().unwrap()).unwrap());
        let period = Period::new(start, end, time_zone).unwrap();
        period.compute_previous().unwrap().to_string()
    }

    #[test]
    fn the_previous_period_follows_the_calendar_from_the_first_of_a_month() {
        for (start, end, expected) in [
            (
                "2027-03-01",
                "2027-04-01",
                "2027-02-01 00:00 to 2027-03-01 00:00 CET",
            ),
            (
                "2027-04-01",
                "2027-07-01",
                "2027-01-01 00:00 to 2027-04-01 00:00 CEST",
            ),
            (
                "2027-03-01",
                "2027-03-09T14:00",
                "2027-02-01 00:00 to 2027-02-09 14:00 CET",
            ),
            (
                "2027-01-10",
                "2027-01-17",
                "2027-01-03 00:00 to 2027-01-10 00:00 CET",
            ),
        ] {
            assert_eq!(format_previous(start, end), expected);
        }
    }

    #[test]
    fn a_month_is_a_year_and_a_month() {
        let expected = Month::StartingOn(jiff::civil::date(2026, 2, 1));
        for text in ["2026-02", " 2026-2 "] {
            assert_eq!(text.parse::<Month>().unwrap(), expected);
        }
        for text in ["", "2026", "2026-13", "26-02", "02-2026", "2026-02-01"] {
            assert!(
                text.parse::<Month>()
                    .unwrap_err()
                    .to_string()
                    .contains("2026-12")
            );
        }
    }
}
