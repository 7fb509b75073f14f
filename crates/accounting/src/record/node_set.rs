//! A set of indexes into a run's node list, stored as a hexadecimal bitmap.

use std::fmt::{self, Write};
use std::str::FromStr;

/// Each item is one hexadecimal digit. Index 0 is the highest bit of the first digit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct NodeSet(Vec<u8>);

impl NodeSet {
    pub fn contains(&self, index: usize) -> bool {
        let digit = self.0.get(index / 4);
        digit.is_some_and(|digit| digit & (8 >> (index % 4)) != 0)
    }

    pub fn insert(&mut self, index: usize) {
        if self.0.len() <= index / 4 {
            self.0.resize(index / 4 + 1, 0);
        }
        self.0[index / 4] |= 8 >> (index % 4);
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|digit| digit.count_ones()).sum()
    }
}

impl fmt::Display for NodeSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = self.0.iter();
        let mut characters = digits.filter_map(|&digit| char::from_digit(digit.into(), 16));
        characters.try_for_each(|character| f.write_char(character))
    }
}

impl FromStr for NodeSet {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let digits = text
            .chars()
            .map(|c| c.to_digit(16).map(|digit| digit as u8));
        digits.collect::<Option<_>>().map(Self).ok_or(())
    }
}
