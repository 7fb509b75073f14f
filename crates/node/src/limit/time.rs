//! From `--at`, `--for` and `--until` to a limit's start and end.

use std::str::FromStr;
use std::time::Duration;

use gpupower_base::text::quote_text;
use gpupower_profiles::DurationValue;
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use super::action::LimitEnd;

/// A time as an admin types it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TimeValue {
    /// With an offset from UTC.
    Instant(Timestamp),
    Local(DateTime),
    /// Its next occurrence.
    TimeOfDay(Time),
    FromNow(Duration),
}

#[derive(Debug, thiserror::Error)]
pub enum TimeError {
    #[error("{} is not a time like 17:00, 2027-01-31T17:00, 2027-01-31T16:00Z or now+2h", quote_text(.0))]
    Invalid(String),
    #[error("daylight saving skips or repeats {0}; add the offset from UTC, like {0}+01:00")]
    AmbiguousLocalTime(DateTime),
    #[error("the limit would end at {0}, which is in the past")]
    EndInPast(DateTime),
    #[error("the limit would end at {end}, which is not after its start at {start}")]
    EndBeforeStart { start: DateTime, end: DateTime },
    #[error(
        "the period from {earlier} is under way; give --at as {earlier} to join it, or as {next}"
    )]
    AmbiguousDay { earlier: DateTime, next: DateTime },
    #[error("the time is out of range: {0}")]
    OutOfRange(#[from] jiff::Error),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LimitPeriod {
    pub start: Option<Timestamp>,
    pub end: Option<LimitEnd>,
}

impl FromStr for TimeValue {
    type Err = TimeError;

    fn from_str(text: &str) -> Result<Self, TimeError> {
        let upper = text.trim().to_ascii_uppercase();
        let value = match upper.strip_prefix("NOW").map(str::trim_start) {
            Some("") => Some(Self::FromNow(Duration::ZERO)),
            // As in Slurm, a bare number is seconds.
            Some(rest) => rest.strip_prefix('+').and_then(|offset| {
                let seconds = offset.trim().parse::<u32>().ok();
                let seconds = seconds.map(|seconds| Duration::from_secs(seconds.into()));
                let duration = || Some(offset.parse::<DurationValue>().ok()?.0);
                seconds.or_else(duration).map(Self::FromNow)
            }),
            None => {
                let parse_time_of_day = |format| Time::strptime(format, &upper).ok();
                // jiff would ignore a zone's name in brackets.
                let parse_local = || upper.parse().ok().filter(|_| !upper.contains('['));
                (upper.parse().ok().map(Self::Instant))
                    .or_else(|| parse_local().map(Self::Local))
                    .or_else(|| {
                        ["%R", "%T"]
                            .into_iter()
                            .find_map(parse_time_of_day)
                            .map(Self::TimeOfDay)
                    })
            }
        };
        value.ok_or_else(|| TimeError::Invalid(text.to_owned()))
    }
}

fn convert_local_time(zone: &TimeZone, time: DateTime) -> Result<Timestamp, TimeError> {
    match zone.to_ambiguous_timestamp(time) {
        instant if instant.is_ambiguous() => Err(TimeError::AmbiguousLocalTime(time)),
        instant => Ok(instant.compatible()?),
    }
}

impl TimeValue {
    /// A time of day is its first occurrence after `after`.
    pub fn resolve(
        self,
        zone: &TimeZone,
        now: Timestamp,
        after: Timestamp,
    ) -> Result<Timestamp, TimeError> {
        match self {
            Self::Instant(time) => Ok(time),
            Self::Local(time) => convert_local_time(zone, time),
            Self::FromNow(duration) => Ok(now.checked_add(duration)?),
            Self::TimeOfDay(time) => {
                let after = zone.to_datetime(after);
                let day_count = i32::from(time <= after.time());
                let date = after.date().checked_add(day_count.days())?;
                convert_local_time(zone, date.to_datetime(time))
            }
        }
    }
}

/// `until` and `duration` exclude each other.
pub fn resolve_period(
    at: Option<TimeValue>,
    until: Option<TimeValue>,
    duration: Option<Duration>,
    zone: &TimeZone,
    now: Timestamp,
) -> Result<LimitPeriod, TimeError> {
    let resolve_end = |start: Timestamp| match (until, duration) {
        (Some(until), _) => until.resolve(zone, now, start).map(Some),
        (None, Some(duration)) => Ok(Some(start.checked_add(duration)?)),
        (None, None) => Ok(None),
    };
    if at.is_none() && until.is_none() {
        let end = duration.map(LimitEnd::After);
        return Ok(LimitPeriod { start: None, end });
    }
    let start = at.map(|at| at.resolve(zone, now, now)).transpose()?;
    let (first, end) = (start.unwrap_or(now), resolve_end(start.unwrap_or(now))?);
    let to_local = |time| zone.to_datetime(time);
    // At 17:02, `--at 17:00 --for 2h` may be meant for today or for tomorrow.
    if let Some(TimeValue::TimeOfDay(_)) = at
        && let Ok(earlier) = to_local(first).yesterday()
        && earlier.date() == to_local(now).date()
        && let Ok(Some(earlier_end)) = convert_local_time(zone, earlier).and_then(resolve_end)
        && earlier_end > now
    {
        let next = to_local(first);
        return Err(TimeError::AmbiguousDay { earlier, next });
    }
    match end {
        Some(end) if end <= now => Err(TimeError::EndInPast(to_local(end))),
        Some(end) if end <= first => {
            let (start, end) = (to_local(first), to_local(end));
            Err(TimeError::EndBeforeStart { start, end })
        }
        _ => Ok(LimitPeriod {
            start,
            end: end.map(LimitEnd::At),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// At 17:02 in Berlin on the day before summer time begins. An `end` of `2h` is `--for`.
    fn describe_period(at: &str, end: &str) -> String {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2027-03-27T16:02Z".parse().unwrap();
        let duration = (end == "2h").then_some(Duration::from_secs(7200));
        let parse = |text: &str| {
            (!["", "2h"].contains(&text))
                .then(|| text.parse())
                .transpose()
        };
        let resolve = || resolve_period(parse(at)?, parse(end)?, duration, &zone, now);
        match resolve() {
            Ok(LimitPeriod { start, end }) => [start, end.map(|end| end.to_timestamp(now))]
                .map(|time| time.map_or("-".to_owned(), |time| time.strftime("%d %R").to_string()))
                .join(" to "),
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn each_spelling_resolves_to_utc() {
        for (at, end, expected) in [
            ("", "2h", "- to 27 18:02"),
            ("", " 19:00 ", "- to 27 18:00"),
            ("18:00", "2h", "27 17:00 to 27 19:00"),
            ("22:00", "6:00", "27 21:00 to 28 04:00"),
            ("9:30", "11:00:00", "28 07:30 to 28 09:00"),
            ("2027-03-27t17:00", "19:00", "27 16:00 to 27 18:00"),
            ("2027-03-29 08:00", "2027-03-30", "29 06:00 to 29 22:00"),
            ("2027-03-28T02:30+01:00", "", "28 01:30 to -"),
            ("now+120", "Now + 1hour", "27 16:04 to 27 17:02"),
        ] {
            assert_eq!(describe_period(at, end), expected, "{at}, {end}");
        }
    }

    #[test]
    fn ambiguous_or_empty_period_is_refused() {
        for (at, end, expected) in [
            ("17:00", "2h", "give --at as 2027-03-27T17:00:00 to join it"),
            ("17:00", "19:00", "is under way"),
            ("02:30", "", "daylight saving skips or repeats"),
            ("2027-10-31T02:30", "", "daylight saving skips or repeats"),
            ("", "2027-03-27T17:00", "in the past"),
            ("2027-04-02", "2027-04-01", "not after its start"),
            ("1700", "", "is not a time"),
            ("03/04/27", "", "is not a time"),
            ("2027-04-01T10:00[Asia/Tokyo]", "", "is not a time"),
        ] {
            let message = describe_period(at, end);
            assert!(message.contains(expected), "{at}, {end}: {message}");
        }
    }
}
