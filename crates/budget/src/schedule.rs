//! The budget over time.

use gpupower_base::Milliwatts;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScheduleEntry {
    pub total: Milliwatts,
    pub start: Timestamp,
    /// Without an end it is a standing budget, which lasts until the next standing one starts.
    pub end: Option<Timestamp>,
    /// `start` had passed when the entry was stored, so a clock that steps back does not suspend it.
    #[serde(default)]
    has_begun: bool,
}

impl ScheduleEntry {
    pub fn new(
        total: Milliwatts,
        start: Timestamp,
        end: Option<Timestamp>,
        now: Timestamp,
    ) -> Self {
        Self {
            total,
            start,
            end,
            has_begun: start <= now,
        }
    }

    fn has_begun_at(&self, time: Timestamp) -> bool {
        self.has_begun || self.start <= time
    }
}

/// The lowest of the standing budget and the timed ones applies.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schedule {
    /// Those that have begun, in the order in which they did, and then the others by start time.
    entries: Vec<ScheduleEntry>,
}

impl Schedule {
    /// Replaces an entry for the same period. The caller calls `remove_ended` first.
    pub fn add_entry(&mut self, entry: ScheduleEntry) {
        (self.entries).retain(|other| (other.start, other.end) != (entry.start, entry.end));
        let index = (self.entries).partition_point(|other| {
            other.has_begun || !entry.has_begun && other.start <= entry.start
        });
        self.entries.insert(index, entry);
    }

    /// The entries that apply at `time` or later.
    pub fn list_remaining(&self, time: Timestamp) -> Vec<ScheduleEntry> {
        let standing =
            (self.entries.iter()).rfind(|entry| entry.end.is_none() && entry.has_begun_at(time));
        let remains = |entry: &&ScheduleEntry| match entry.end {
            Some(end) => time < end,
            None => !entry.has_begun_at(time) || Some(*entry) == standing,
        };
        self.entries.iter().filter(remains).copied().collect()
    }

    /// Also marks the entries that have begun, since their predecessors are gone.
    pub fn remove_ended(&mut self, time: Timestamp) {
        self.entries = self.list_remaining(time);
        for entry in &mut self.entries {
            entry.has_begun = entry.has_begun_at(time);
        }
    }

    /// `None` while no entry applies.
    pub fn get_total(&self, time: Timestamp) -> Option<Milliwatts> {
        let active = self
            .list_remaining(time)
            .into_iter()
            .filter(|entry| entry.has_begun_at(time));
        active.map(|entry| entry.total).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to_time(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn add_entries(schedule: &mut Schedule, now_s: i64, entries: &[(u64, i64, Option<i64>)]) {
        let now = to_time(now_s);
        for &(total, start, end) in entries {
            schedule.remove_ended(now);
            let (start, end) = (to_time(start), end.map(to_time));
            schedule.add_entry(ScheduleEntry::new(Milliwatts(total), start, end, now));
        }
    }

    fn create_schedule(entries: &[(u64, i64, Option<i64>)]) -> Schedule {
        let mut schedule = Schedule::default();
        add_entries(&mut schedule, 0, entries);
        schedule
    }

    fn list_totals(schedule: &Schedule) -> Vec<u64> {
        let get_total = |second| {
            schedule
                .get_total(to_time(second))
                .map_or(0, |total| total.0)
        };
        (0..7).map(get_total).collect()
    }

    #[test]
    fn timed_budget_ends_at_the_standing_one_and_cannot_raise_it() {
        let schedule = create_schedule(&[(18, 1, None), (12, 2, Some(4)), (30, 3, Some(6))]);
        assert_eq!(list_totals(&schedule), [0, 18, 12, 12, 18, 18, 18]);
    }

    #[test]
    fn standing_budget_replaces_the_previous_one_at_its_start() {
        let mut schedule =
            create_schedule(&[(18, 0, None), (25, 4, None), (10, 2, None), (20, 4, None)]);
        assert_eq!(list_totals(&schedule), [18, 18, 10, 10, 20, 20, 20]);
        schedule.remove_ended(to_time(3));
        assert_eq!(list_totals(&schedule), [10, 10, 10, 10, 20, 20, 20]);
    }

    #[test]
    fn budget_with_a_past_start_applies_whatever_the_clock() {
        let mut schedule = Schedule::default();
        add_entries(&mut schedule, 5, &[(18, 5, None), (12, 1, None)]);
        assert_eq!(list_totals(&schedule), [12; 7]);
        add_entries(&mut schedule, 5, &[(20, 5, None), (9, 5, Some(6))]);
        assert_eq!(list_totals(&schedule), [9, 9, 9, 9, 9, 9, 20]);
        // The clock has stepped back.
        add_entries(&mut schedule, 2, &[(7, 4, None)]);
        assert_eq!(list_totals(&schedule), [9, 9, 9, 9, 7, 7, 7]);
    }

    #[test]
    fn schedule_of_an_earlier_version_is_read() {
        let json =
            br#"{"format":1,"entries":[{"total":18,"start":"1970-01-01T00:00:05Z","end":null}]}"#;
        let schedule: Schedule = gpupower_base::store::decode_state(json).unwrap();
        assert_eq!(schedule, create_schedule(&[(18, 5, None)]));
    }
}
