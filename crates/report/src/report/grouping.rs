//! Totals by a combination of keys. Memory grows with the number of groups, not of jobs.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::fmt::Write;

use jiff::civil::Date;

use super::totals::Totals;
use crate::row::JobRow;

/// Slurm's names are C strings, so none contains it.
const SEPARATOR: char = '\0';

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupKey {
    User,
    Account,
    Partition,
    Qos,
    Profile,
    Day,
    Month,
}

#[derive(Clone, Debug)]
pub struct Group {
    /// One value for each of the grouping's keys.
    pub values: Vec<String>,
    pub totals: Totals,
}

/// What a share of a run is grouped by.
pub(super) struct GroupSubject<'a> {
    pub row: &'a JobRow,
    pub profile: &'a str,
    pub end_date: Date,
}

pub(super) struct Grouping {
    keys: Vec<GroupKey>,
    /// By the values, each followed by `SEPARATOR`.
    totals: HashMap<String, Totals>,
    key_buffer: String,
}

impl Grouping {
    pub fn new(keys: &[GroupKey]) -> Self {
        Self {
            keys: keys.to_vec(),
            totals: HashMap::new(),
            key_buffer: String::new(),
        }
    }

    pub fn add(&mut self, subject: &GroupSubject, totals: &Totals) {
        let (buffer, row, date) = (&mut self.key_buffer, subject.row, subject.end_date);
        buffer.clear();
        for key in &self.keys {
            let _ = match key {
                GroupKey::User => buffer.write_str(&row.user),
                GroupKey::Account => buffer.write_str(&row.account),
                GroupKey::Partition => buffer.write_str(&row.partition),
                GroupKey::Qos => buffer.write_str(&row.qos),
                GroupKey::Profile => buffer.write_str(subject.profile),
                GroupKey::Day => write!(buffer, "{date}"),
                GroupKey::Month => write!(buffer, "{}-{:02}", date.year(), date.month()),
            };
            buffer.push(SEPARATOR);
        }
        match self.totals.get_mut(buffer) {
            Some(sum) => *sum += totals,
            None => drop(self.totals.insert(buffer.clone(), *totals)),
        }
    }

    /// Sorted by each key in turn: dates in order, and names by the energy under them. Profile
    /// names that `canonicalize_profile` maps to one spelling become one group.
    pub fn into_groups(self, canonicalize_profile: impl Fn(&str) -> String) -> Vec<Group> {
        let mut merged: HashMap<Vec<String>, Totals> = HashMap::new();
        for (joined_values, totals) in &self.totals {
            let to_value = |(&key, value): (&GroupKey, &str)| match key {
                GroupKey::Profile => canonicalize_profile(value),
                _ => value.to_owned(),
            };
            let values = self
                .keys
                .iter()
                .zip(joined_values.split(SEPARATOR))
                .map(to_value);
            *merged.entry(values.collect()).or_default() += totals;
        }
        let mut prefix_energies: HashMap<&[String], Option<u64>> = HashMap::new();
        for (values, totals) in &merged {
            for index in 0..values.len() {
                let sum = prefix_energies.entry(&values[..=index]).or_default();
                *sum = sum
                    .iter()
                    .chain(&totals.energy_j)
                    .copied()
                    .reduce(u64::saturating_add);
            }
        }
        let mut groups: Vec<_> = merged.iter().collect();
        groups.sort_by_cached_key(|&(values, _)| {
            let to_rank = |(index, key): (usize, &GroupKey)| {
                let is_date = matches!(key, GroupKey::Day | GroupKey::Month);
                let energy = prefix_energies[&values[..=index]].filter(|_| !is_date);
                (Reverse(energy), &values[index])
            };
            self.keys
                .iter()
                .enumerate()
                .map(to_rank)
                .collect::<Vec<_>>()
        });
        let to_group = |(values, &totals): (&Vec<String>, _)| Group {
            values: values.clone(),
            totals,
        };
        groups.into_iter().map(to_group).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_sorted_by_each_key_in_turn() {
        let mut grouping = Grouping::new(&[GroupKey::Profile, GroupKey::Month]);
        for (profile, month, joules) in [("a", 1, 5), ("B", 2, 4), ("b", 1, 1), ("b", 2, 1)] {
            let subject = GroupSubject {
                row: &JobRow::default(),
                profile,
                end_date: jiff::civil::date(2027, month, 9),
            };
            let totals = Totals {
                energy_j: Some(joules),
                ..Totals::default()
            };
            grouping.add(&subject, &totals);
        }
        let groups = grouping.into_groups(str::to_uppercase);
        let describe = |group: &Group| {
            format!(
                "{} {}",
                group.values.join(" "),
                group.totals.energy_j.unwrap()
            )
        };
        let lines: Vec<_> = groups.iter().map(describe).collect();
        assert_eq!(lines, ["B 2027-01 1", "B 2027-02 5", "A 2027-01 5"]);
    }
}
