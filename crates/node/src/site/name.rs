//! The name by which a limit is replaced or cleared.

use std::fmt;
use std::str::FromStr;

use gpupower_base::text::{fold_name, quote_text};
use serde::{Deserialize, Serialize};

const DEFAULT_NAME: &str = "default";
const GENERATED_PREFIX: &str = "timed-";
const MAX_NAME_LENGTH: usize = 64;

/// In lower case, with `-` for `_` and for a space.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct LimitName(String);

#[derive(Debug, thiserror::Error)]
#[error("{} is not a name of 1 to {MAX_NAME_LENGTH} ASCII letters, digits, dots and hyphens", quote_text(.0))]
pub struct InvalidLimitName(String);

impl LimitName {
    /// For a timed limit that was given no name, so that it replaces no other.
    pub fn generate() -> Self {
        Self(format!(
            "{GENERATED_PREFIX}{:06x}",
            fastrand::u32(..1 << 24)
        ))
    }

    pub fn is_generated(&self) -> bool {
        let suffix = self.0.strip_prefix(GENERATED_PREFIX);
        suffix.is_some_and(|suffix| u32::from_str_radix(suffix, 16).is_ok())
    }

    pub fn is_default(&self) -> bool {
        self.0 == DEFAULT_NAME
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl Default for LimitName {
    fn default() -> Self {
        Self(DEFAULT_NAME.to_owned())
    }
}

impl FromStr for LimitName {
    type Err = InvalidLimitName;

    fn from_str(text: &str) -> Result<Self, InvalidLimitName> {
        let name: String = fold_name(text).collect();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || c == '-' || c == '.';
        match (1..=MAX_NAME_LENGTH).contains(&name.len()) && name.chars().all(is_allowed) {
            true => Ok(Self(name)),
            false => Err(InvalidLimitName(text.to_owned())),
        }
    }
}

impl TryFrom<String> for LimitName {
    type Error = InvalidLimitName;

    fn try_from(text: String) -> Result<Self, InvalidLimitName> {
        text.parse()
    }
}

impl fmt::Display for LimitName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
