//! An out-of-band limit, and the actions on a node's limits.

use std::fmt;

use gpupower_base::text::is_same_name;
use gpupower_profiles::Power;
use gpupower_profiles::deserialize::parse_option;
use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    /// `gpupower limit set --out-of-band`.
    #[default]
    Command,
    /// It stands in for the in-band limit of the same name, which the node did not confirm.
    Fallback,
    Budget,
}

/// It replaces a node's earlier limit of the same name and origin. Of those that are active, the
/// lowest power and all workload profiles apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    pub name: String,
    pub origin: Origin,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(serialize_with = "serialize_power", deserialize_with = "parse_option")]
    pub value: Option<Power>,
    /// `value` is for all of the node's GPUs together.
    #[serde(rename = "total")]
    pub is_total: bool,
    pub workload_profiles: Vec<String>,
    pub start: Option<Timestamp>,
    pub end: Option<Timestamp>,
}

fn serialize_power<S: Serializer>(value: &Option<Power>, output: S) -> Result<S::Ok, S::Error> {
    value.map(|value| value.to_string()).serialize(output)
}

#[derive(Clone, Debug)]
pub struct Selector {
    /// `None` selects every name.
    pub name: Option<String>,
    pub origins: &'static [Origin],
}

#[derive(Clone, Debug)]
pub enum Action {
    Set(Limit),
    Clear(Selector),
    Show,
    /// Applies the starts, ends and retries that are due.
    Resume,
}

impl Limit {
    pub(crate) fn is_active_at(&self, time: Timestamp) -> bool {
        self.start.is_none_or(|start| start <= time) && !self.has_ended_at(time)
    }

    pub(crate) fn has_ended_at(&self, time: Timestamp) -> bool {
        self.end.is_some_and(|end| end <= time)
    }

    pub(crate) fn replaces(&self, other: &Self) -> bool {
        self.origin == other.origin && is_same_name(&self.name, &other.name)
    }
}

/// `60% per GPU and max-q until 2027-01-08 18:00:00 CET (grid)`.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scope = if self.is_total { "in total" } else { "per GPU" };
        let mut settings = Vec::from_iter(self.value.map(|value| format!("{value} {scope}")));
        settings.extend(self.workload_profiles.iter().cloned());
        f.write_str(&settings.join(" and "))?;
        for (word, time) in [("from", self.start), ("until", self.end)] {
            if let Some(time) = time.map(|time| time.to_zoned_datetime(TimeZone::system())) {
                write!(f, " {word} {}", time.strftime("%F %T %Z"))?;
            }
        }
        write!(f, " ({})", self.name)
    }
}

impl Selector {
    pub fn budget() -> Self {
        Self {
            name: None,
            origins: &[Origin::Budget],
        }
    }

    pub(crate) fn matches(&self, limit: &Limit) -> bool {
        self.origins.contains(&limit.origin)
            && (self.name.as_ref()).is_none_or(|name| is_same_name(name, &limit.name))
    }
}
