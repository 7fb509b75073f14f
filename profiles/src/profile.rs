//! One profile: its TOML schema, and which of its tables apply to a board.

use std::collections::BTreeMap;
use std::ops::Range;
use std::str::FromStr;

use serde::Deserialize;
use toml::Spanned;

use crate::board::matches_model;
use crate::deserialize::Parsed;
use crate::policy::{Attribute, JobFilter};
use crate::quantity::{Clock, Power, Slowdown};
use crate::values::Values;
use crate::wpps::{Id, OutOfBandId};

/// `"none"` in a nested table unsets the outer table's value.
#[derive(Clone, Copy, Debug)]
struct OrNone<T>(Option<T>);

impl<T: FromStr> FromStr for OrNone<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        let is_none = text.trim().eq_ignore_ascii_case("none");
        Ok(Self(if is_none { None } else { Some(text.parse()?) }))
    }
}

type Setting<T> = Option<Parsed<OrNone<T>>>;

/// A `[profiles.NAME]` table. Nested tables have the same shape, with the GPU settings only.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a table of profile keys")]
pub struct Profile {
    #[serde(skip)]
    pub name: String,
    #[serde(skip)]
    pub built_in: bool,
    pub description: String,
    power_limit: Setting<Power>,
    min_gpu_clock: Setting<Clock>,
    max_gpu_clock: Setting<Clock>,
    memory_clock: Setting<Clock>,
    max_slowdown: Setting<Slowdown>,
    wpps: Option<Vec<Parsed<Id>>>,
    wpps_oob_ids: Option<Vec<Parsed<OutOfBandId>>>,
    without_wpps: Option<Box<Spanned<Profile>>>,
    models: BTreeMap<String, Spanned<Profile>>,
    pub allow_users: Option<Vec<String>>,
    pub allow_groups: Option<Vec<String>>,
    pub allow_accounts: Option<Vec<String>>,
    pub allow_partitions: Option<Vec<String>>,
    pub allow_qos: Option<Vec<String>>,
    /// Fail the job when the profile cannot be applied.
    pub required: bool,
    /// Let the profile exceed the limit or clocks that the GPU had.
    pub may_raise: bool,
    pub disabled: bool,
}

/// A constraint that the TOML schema cannot express.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValidationError {
    #[error("allow lists, required, may_raise and disabled belong to a whole profile")]
    NestedPolicyKey,
    #[error("min_gpu_clock is above max_gpu_clock")]
    InvertedClockRange,
    #[error("without_wpps holds no tables; use models.\"NAME\".without_wpps")]
    NestedFallback,
    #[error("a model needs a name with a letter or a digit, and holds no models")]
    InvalidModel,
}

impl Profile {
    pub const NONE: &str = "none";
    /// The built-in self-tuning profile.
    pub const AUTO: &str = "auto";
    /// The name in a record for a user's values without a profile.
    pub const CUSTOM: &str = "custom";

    pub(crate) fn none() -> Self {
        Self {
            name: Self::NONE.to_owned(),
            ..Self::default()
        }
    }

    pub fn allow_lists(&self) -> JobFilter<'_> {
        JobFilter::new([
            (Attribute::User, &self.allow_users),
            (Attribute::Group, &self.allow_groups),
            (Attribute::Partition, &self.allow_partitions),
            (Attribute::Account, &self.allow_accounts),
            (Attribute::Qos, &self.allow_qos),
        ])
    }

    pub fn is_restricted(&self) -> bool {
        !self.allow_lists().is_empty()
    }

    /// The keys of its `models` tables.
    pub fn model_patterns(&self) -> impl Iterator<Item = &str> {
        self.models.keys().map(String::as_str)
    }

    /// The largest `max_slowdown` in any of its tables.
    pub fn find_largest_slowdown(&self) -> Option<Slowdown> {
        let subtables = self.models.values().chain(self.without_wpps.as_deref());
        subtables
            .filter_map(|table| table.get_ref().find_largest_slowdown())
            .chain(self.max_slowdown.and_then(|setting| setting.0.0))
            .max_by_key(|slowdown| slowdown.0.0)
    }

    fn has_gpu_settings(&self) -> bool {
        self.power_limit.is_some()
            || [self.min_gpu_clock, self.max_gpu_clock, self.memory_clock]
                .iter()
                .any(Setting::is_some)
            || self.max_slowdown.is_some()
            || self.wpps.is_some()
            || self.wpps_oob_ids.is_some()
            || self.without_wpps.is_some()
            || !self.models.is_empty()
    }

    fn has_policy_keys(&self) -> bool {
        self.is_restricted() || self.required || self.may_raise || self.disabled
    }

    /// A site table without GPU settings, such as an allow list alone, keeps the built-in ones.
    pub(crate) fn inherit_from(mut self, built_in: &Self) -> Self {
        // A site may have defined a profile `auto` that changes nothing before one was built in.
        let is_own_auto =
            built_in.name == Self::AUTO && !(self.description.is_empty() && self.has_policy_keys());
        if self.has_gpu_settings() || is_own_auto {
            return self;
        }
        if self.description.is_empty() {
            self.description = built_in.description.clone();
        }
        Self {
            description: self.description,
            allow_users: self.allow_users,
            allow_groups: self.allow_groups,
            allow_accounts: self.allow_accounts,
            allow_partitions: self.allow_partitions,
            allow_qos: self.allow_qos,
            required: self.required,
            may_raise: self.may_raise,
            disabled: self.disabled,
            ..built_in.clone()
        }
    }

    /// `span` locates this table. With `is_nested`, it may hold GPU settings only.
    pub fn validate(
        &self,
        span: Range<usize>,
        is_nested: bool,
    ) -> Result<(), Spanned<ValidationError>> {
        if is_nested && self.has_policy_keys() {
            return Err(Spanned::new(span, ValidationError::NestedPolicyKey));
        }
        let values = self.overlay(Values::default());
        let is_inverted = match (values.min_gpu_clock, values.max_gpu_clock) {
            (Some(Clock::Absolute(min)), Some(Clock::Absolute(max))) => min > max,
            (Some(Clock::Percent(min)), Some(Clock::Percent(max))) => min > max,
            _ => false,
        };
        if is_inverted {
            return Err(Spanned::new(span, ValidationError::InvertedClockRange));
        }
        if let Some(table) = &self.without_wpps {
            if !table.get_ref().models.is_empty() || table.get_ref().without_wpps.is_some() {
                return Err(Spanned::new(span, ValidationError::NestedFallback));
            }
            table.get_ref().validate(table.span(), true)?;
        }
        for (pattern, table) in &self.models {
            if !pattern.contains(char::is_alphanumeric) || !table.get_ref().models.is_empty() {
                return Err(Spanned::new(table.span(), ValidationError::InvalidModel));
            }
            table.get_ref().validate(table.span(), true)?;
        }
        Ok(())
    }

    /// `base` with the settings of this table applied on top.
    fn overlay(&self, base: Values) -> Values {
        fn merge<T: Copy>(setting: Setting<T>, base: Option<T>) -> Option<T> {
            setting.map_or(base, |value| value.0.0)
        }
        let in_band = self.wpps.iter().flatten().map(|id| id.0.0);
        let out_of_band = self.wpps_oob_ids.iter().flatten().map(|id| id.0.0);
        Values {
            power_limit: merge(self.power_limit, base.power_limit),
            min_gpu_clock: merge(self.min_gpu_clock, base.min_gpu_clock),
            max_gpu_clock: merge(self.max_gpu_clock, base.max_gpu_clock),
            memory_clock: merge(self.memory_clock, base.memory_clock),
            max_slowdown: merge(self.max_slowdown, base.max_slowdown),
            wpps: match (&self.wpps, &self.wpps_oob_ids) {
                (None, None) => base.wpps,
                _ => in_band.chain(out_of_band).collect(),
            },
        }
    }

    /// The profile's own table, then those of the matching models, the longest pattern last.
    fn find_tables(&self, board_name: &str) -> Vec<&Self> {
        let mut models: Vec<_> = self.models.iter().collect();
        models.retain(|(pattern, _)| matches_model(pattern, board_name));
        models.sort_by_key(|(pattern, _)| pattern.len());
        let model_tables = models.into_iter().map(|(_, table)| table.get_ref());
        [self].into_iter().chain(model_tables).collect()
    }

    /// The values for a board of this name that offers the profile's workload profiles.
    pub fn get_values(&self, board_name: &str) -> Values {
        let tables = self.find_tables(board_name).into_iter();
        tables.fold(Values::default(), |base, table| table.overlay(base))
    }

    /// The rule for a board of this name, as option keys, for when its capabilities are unknown.
    pub fn describe_values(&self, board_name: &str) -> String {
        let describe = |values: Values| match values.to_pairs() {
            pairs if pairs.is_empty() => "no change".to_owned(),
            pairs => pairs.join(","),
        };
        let values = self.get_values(board_name);
        match self.get_fallback_values(board_name) {
            Some(fallback) if !values.wpps.is_empty() => {
                format!(
                    "{}, or without those WPPS {}",
                    describe(values),
                    describe(fallback)
                )
            }
            _ => describe(values),
        }
    }

    /// The values for a board that does not, if a `without_wpps` table applies to it.
    pub fn get_fallback_values(&self, board_name: &str) -> Option<Values> {
        let tables = self.find_tables(board_name);
        tables.iter().find(|table| table.without_wpps.is_some())?;
        Some(tables.iter().fold(Values::default(), |base, table| {
            let values = Values {
                wpps: base.wpps,
                ..table.overlay(base)
            };
            let fallback = table.without_wpps.as_ref();
            fallback.map_or(values, |fallback| fallback.get_ref().overlay(values))
        }))
    }
}
