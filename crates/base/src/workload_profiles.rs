//! A set of workload power profile (WPPS) IDs, as a bit mask.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<u8>", into = "Vec<u8>")]
pub struct WorkloadProfileSet(pub [u32; 8]);

impl WorkloadProfileSet {
    pub fn contains(self, id: u8) -> bool {
        self.0[usize::from(id / 32)] >> (id % 32) & 1 == 1
    }

    pub fn is_empty(self) -> bool {
        self == Self::default()
    }

    pub fn ids(self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(move |&id| self.contains(id))
    }

    fn zip(self, other: Self, op: fn(u32, u32) -> u32) -> Self {
        Self(std::array::from_fn(|word| op(self.0[word], other.0[word])))
    }
}

impl FromIterator<u8> for WorkloadProfileSet {
    fn from_iter<I: IntoIterator<Item = u8>>(ids: I) -> Self {
        let mut mask = Self::default();
        for id in ids {
            mask.0[usize::from(id / 32)] |= 1 << (id % 32);
        }
        mask
    }
}

impl From<Vec<u8>> for WorkloadProfileSet {
    fn from(ids: Vec<u8>) -> Self {
        ids.into_iter().collect()
    }
}

impl From<WorkloadProfileSet> for Vec<u8> {
    fn from(mask: WorkloadProfileSet) -> Self {
        mask.ids().collect()
    }
}

impl BitOr for WorkloadProfileSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        self.zip(other, |a, b| a | b)
    }
}

impl BitAnd for WorkloadProfileSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        self.zip(other, |a, b| a & b)
    }
}

impl Sub for WorkloadProfileSet {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, |a, b| a & !b)
    }
}

/// `1+7`.
impl fmt::Display for WorkloadProfileSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ids: Vec<String> = self.ids().map(|id| id.to_string()).collect();
        f.write_str(&ids.join("+"))
    }
}

impl FromStr for WorkloadProfileSet {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.split('+').map(str::parse::<u8>).collect()
    }
}
