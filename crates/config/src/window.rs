//! Weekly time windows, in the site's local time.

use std::fmt;
use std::str::FromStr;

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Timestamp, ToSpan};
use serde::Deserialize;
use toml::Spanned;

use gpupower_profiles::deserialize::{parse_list, parse_option, parse_value};
use gpupower_profiles::{Power, ValueError};

const MINUTES_PER_DAY: u16 = 24 * 60;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[windows]] table")]
pub struct Window {
    /// The days on which the window opens.
    #[serde(default = "list_all_weekdays", deserialize_with = "parse_list")]
    days: Vec<Weekdays>,
    #[serde(deserialize_with = "parse_value")]
    from: TimeOfDay,
    #[serde(deserialize_with = "parse_value")]
    to: TimeOfDay,
    pub profile: Option<Spanned<String>>,
    #[serde(default, deserialize_with = "parse_option")]
    pub limit: Option<Power>,
    /// The most that the cluster's budget may be.
    #[serde(default, deserialize_with = "parse_option")]
    pub budget: Option<Power>,
}

/// One bit for each weekday, Monday first.
#[derive(Clone, Copy, Debug)]
struct Weekdays(u8);

/// Minutes after midnight, up to 24:00.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct TimeOfDay(u16);

#[derive(Clone, Debug)]
pub(crate) struct NamedTimeZone(pub TimeZone);

const DAY_NAMES: [&str; 7] = [
    "monday",
    "tuesday",
    "wednesday",
    "thursday",
    "friday",
    "saturday",
    "sunday",
];

fn list_all_weekdays() -> Vec<Weekdays> {
    vec![Weekdays(0x7f)]
}

impl FromStr for Weekdays {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parse_day = |name: &str| {
            let name = name.trim().to_ascii_lowercase();
            let is_prefix = |day: &&str| name.len() >= 3 && day.starts_with(&name);
            let expected = "a day or a range of days, like \"sat\" or \"mon-fri\"";
            let index = DAY_NAMES.iter().position(is_prefix);
            index.ok_or_else(|| ValueError::invalid(text, expected))
        };
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        let (first, last) = (parse_day(first)?, parse_day(last)?);
        let length = (last + 7 - first) % 7;
        Ok(Self((0..=length).fold(0, |bits, offset| {
            bits | 1 << ((first + offset) % 7)
        })))
    }
}

impl FromStr for TimeOfDay {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let parse_minutes = || {
            let (hour, minute) = text.trim().split_once(':')?;
            let (hour, has_two_digits) = (hour.parse::<u8>().ok()?, minute.len() == 2);
            let minute = minute.parse::<u8>().ok();
            let minute = minute.filter(|&minute| has_two_digits && minute < 60)?;
            Some(u16::from(hour) * 60 + u16::from(minute)).filter(|&total| total <= MINUTES_PER_DAY)
        };
        let expected = "a time from \"00:00\" to \"24:00\"";
        (parse_minutes().map(Self)).ok_or_else(|| ValueError::invalid(text, expected))
    }
}

impl FromStr for NamedTimeZone {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        let expected = "a known time zone, like \"Europe/Berlin\"";
        (TimeZone::get(text.trim()).map(Self)).map_err(|_| ValueError::invalid(text, expected))
    }
}

/// The first instant at which the local time reaches `local_time`, or skips past it.
fn find_first_instant(zone: &TimeZone, local_time: DateTime) -> Option<Timestamp> {
    let candidates = || zone.to_ambiguous_timestamp(local_time);
    match candidates().offset() {
        AmbiguousOffset::Gap { .. } => {
            let transition = zone.following(candidates().earlier().ok()?).next();
            Some(transition?.timestamp())
        }
        _ => candidates().earlier().ok(),
    }
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum WindowError {
    #[error(
        "from equals to, which could mean never or all day; for all day write \
         from = \"00:00\", to = \"24:00\""
    )]
    ZeroLength,
    #[error("a window cannot open at 24:00; write \"00:00\" and name the next day")]
    OpensAtEndOfDay,
    #[error("days is empty; leave it out for every day")]
    NoDays,
    #[error("a window needs a profile, a limit or a budget")]
    NoEffect,
    #[error("the limit is over 100%; a site limit only lowers")]
    LimitAboveDefault,
    #[error("a budget is in watts, like \"12kW\", not a percentage")]
    RelativeBudget,
}

impl Window {
    /// `17:00-21:00, limit 60%`.
    pub fn describe(&self) -> String {
        let limit = self.limit.map(|limit| format!(", limit {limit}"));
        let profile = (self.profile.as_ref()).map(|name| format!(", profile {}", name.get_ref()));
        let (limit, profile) = (limit.unwrap_or_default(), profile.unwrap_or_default());
        let budget = self.budget.map(|budget| format!(", budget {budget}"));
        format!("{self}{limit}{}{profile}", budget.unwrap_or_default())
    }

    pub(crate) fn validate(&self) -> Result<(), WindowError> {
        if self.from == self.to {
            Err(WindowError::ZeroLength)
        } else if self.from.0 == MINUTES_PER_DAY {
            Err(WindowError::OpensAtEndOfDay)
        } else if self.days.is_empty() {
            Err(WindowError::NoDays)
        } else if self.profile.is_none() && self.limit.is_none() && self.budget.is_none() {
            Err(WindowError::NoEffect)
        } else if matches!(self.budget, Some(Power::Percent(_))) {
            Err(WindowError::RelativeBudget)
        } else if matches!(self.limit, Some(Power::Percent(percent)) if percent > 100.0) {
            Err(WindowError::LimitAboveDefault)
        } else {
            Ok(())
        }
    }

    /// Bounds become instants before they are compared, so a window neither opens twice in the
    /// hour that repeats nor leaves a gap to its neighbour in the hour that is skipped.
    pub(crate) fn is_open(&self, zone: &TimeZone, time: Timestamp) -> bool {
        let to_instant = |day: Date, minutes: u16| {
            let midnight = day.to_datetime(Time::midnight());
            find_first_instant(
                zone,
                midnight.checked_add(i64::from(minutes).minutes()).ok()?,
            )
        };
        let end = self.to.0 + u16::from(self.to < self.from) * MINUTES_PER_DAY;
        let is_open_since = |day: Date| {
            let bit = 1 << day.weekday().to_monday_zero_offset();
            let is_listed = self.days.iter().any(|days| days.0 & bit != 0);
            Some(
                is_listed && (to_instant(day, self.from.0)?..to_instant(day, end)?).contains(&time),
            )
        };
        let today = zone.to_datetime(time).date();
        [Some(today), today.yesterday().ok()]
            .into_iter()
            .any(|day| day.and_then(is_open_since) == Some(true))
    }
}

/// `17:00-21:00`.
impl fmt::Display for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (from, to) = (self.from.0, self.to.0);
        write!(
            f,
            "{:02}:{:02}-{:02}:{:02}",
            from / 60,
            from % 60,
            to / 60,
            to % 60
        )
    }
}

#[cfg(test)]
mod tests {
    use crate::Config;

    fn parse_window(keys: &str) -> Result<Config, String> {
        let text = format!("timezone = \"Europe/Berlin\"\n[[windows]]\n{keys}");
        Config::from_text(&text).map_err(|error| error.to_string())
    }

    #[test]
    fn a_window_may_have_only_a_budget_in_watts() {
        let parse = |budget| {
            parse_window(&format!(
                "from = '00:00'\nto = '24:00'\nbudget = '{budget}'"
            ))
        };
        let config = parse("12kW").unwrap();
        let budgets = config.window_budgets(jiff::Timestamp::UNIX_EPOCH);
        assert_eq!(
            Vec::from_iter(budgets.map(|budget| budget.watts())),
            [12_000]
        );
        assert!(parse("60%").unwrap_err().contains("not a percentage"));
    }

    fn create_window(days: &str, from: &str, to: &str) -> Config {
        let keys = format!("days = [{days:?}]\nfrom = {from:?}\nto = {to:?}\nlimit = \"60%\"");
        parse_window(&keys).unwrap()
    }

    fn is_open(config: &Config, time: &str) -> bool {
        config.open_windows(time.parse().unwrap()).count() == 1
    }

    /// For each minute of a day in UTC.
    fn sample_each_minute(config: &Config, day: &str) -> Vec<bool> {
        let time = |minute| format!("{day}T{:02}:{:02}:00Z", minute / 60, minute % 60);
        (0..1440).map(|m| is_open(config, &time(m))).collect()
    }

    fn list_open_minutes(config: &Config, day: &str) -> Vec<usize> {
        let open = sample_each_minute(config, day);
        (0..1440).filter(|&minute| open[minute]).collect()
    }

    #[test]
    fn a_window_across_midnight_belongs_to_the_day_it_opens() {
        // 8 January 2027 is a Friday.
        let night = create_window("fri", "22:00", "06:00");
        for (time, open) in [
            ("08T03:00:00", false),
            ("08T21:59:59", false),
            ("08T22:00:00", true),
            ("09T00:00:00", true),
            ("09T05:59:59", true),
            ("09T06:00:00", false),
            ("09T23:00:00", false),
        ] {
            let time = format!("2027-01-{time}+01:00");
            assert_eq!(is_open(&night, &time), open, "{time}");
        }
    }

    #[test]
    fn whole_days_and_ranges_wrap_round_the_week() {
        let weekend = create_window("Saturday-mon", "00:00", "24:00");
        assert!(!is_open(&weekend, "2027-01-08T23:59:59+01:00"));
        assert!(is_open(&weekend, "2027-01-09T00:00:00+01:00"));
        assert!(is_open(&weekend, "2027-01-11T23:59:59+01:00"));
        assert!(!is_open(&weekend, "2027-01-12T00:00:00+01:00"));
    }

    #[test]
    fn a_night_is_an_hour_shorter_in_spring_and_longer_in_autumn() {
        let night = create_window("sat", "22:00", "06:00");
        for (previous_day, day, hours) in [
            ("2027-03-20", "2027-03-21", 8),
            ("2027-03-27", "2027-03-28", 7),
            ("2027-10-30", "2027-10-31", 9),
        ] {
            let open = list_open_minutes(&night, previous_day).len()
                + list_open_minutes(&night, day).len();
            assert_eq!(open, hours * 60, "{day}");
        }
    }

    #[test]
    fn a_window_opens_once_in_the_hour_that_repeats() {
        let open = list_open_minutes(&create_window("sun", "02:15", "02:45"), "2027-10-31");
        assert_eq!(open, Vec::from_iter(15..45));
    }

    #[test]
    fn neighbours_neither_overlap_nor_leave_a_gap_at_either_change() {
        let early = create_window("mon-sun", "20:00", "02:30");
        let late = create_window("mon-sun", "02:30", "20:00");
        for day in ["2027-03-28", "2027-10-31"] {
            let both = sample_each_minute(&early, day)
                .into_iter()
                .zip(sample_each_minute(&late, day));
            assert_eq!(both.filter(|(a, b)| a == b).count(), 0, "{day}");
        }
    }

    #[test]
    fn a_window_that_opens_in_the_skipped_hour_is_not_lost() {
        let open = list_open_minutes(&create_window("sun", "02:30", "03:15"), "2027-03-28");
        assert_eq!(open, Vec::from_iter(60..75));
    }

    #[test]
    fn invalid_windows_are_refused_with_the_cause() {
        for (keys, cause) in [
            (
                "from='25:00'\nto='06:00'\nlimit='60%'",
                ":3: \"25:00\" is not a time",
            ),
            ("from='7:5'\nto='09:00'\nlimit='60%'", "is not a time"),
            (
                "from='24:00'\nto='06:00'\nlimit='60%'",
                "cannot open at 24:00",
            ),
            ("from='06:00'\nto='06:00'\nlimit='60%'", "never or all day"),
            (
                "from='06:00'\nto='07:00'",
                "needs a profile, a limit or a budget",
            ),
            ("from='06:00'\nlimit='60%'", "missing field `to`"),
            (
                "from='06:00'\nto='07:00'\nlimit=60",
                "60 watts or 60 percent",
            ),
            ("from='06:00'\nto='07:00'\nlimit='120%'", "only lowers"),
            ("from='06:00'\nto='07:00'\ndays=[]", "days is empty"),
            ("from='06:00'\nto='07:00'\ndays=['mo']", "is not a day"),
        ] {
            let error = parse_window(keys).expect_err(keys);
            assert!(error.contains(cause), "{error}");
        }
        let error = Config::from_text("timezone = 'Berlin'").unwrap_err();
        assert!(error.message.contains("not a known time zone"), "{error}");
    }
}
