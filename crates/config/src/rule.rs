//! The schema of a `[[defaults]]` table.

use gpupower_profiles::{Attribute, JobFilter, Profile};
use serde::Deserialize;
use toml::Spanned;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[defaults]] table")]
pub struct DefaultRule {
    /// Only an `exempt` rule may omit it.
    pub profile: Option<Spanned<String>>,
    pub partitions: Option<Vec<String>>,
    pub accounts: Option<Vec<String>>,
    pub qos: Option<Vec<String>>,
    pub users: Option<Vec<String>>,
    /// Users may lower this profile but not choose another.
    #[serde(default)]
    pub fixed: bool,
    /// No other rule and no window's profile applies to these jobs.
    #[serde(default)]
    pub exempt: bool,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum RuleError {
    #[error("a rule needs a profile, or exempt = true")]
    MissingProfile,
    #[error("a rule cannot be both fixed and exempt")]
    FixedAndExempt,
    #[error("an exempt rule needs partitions, accounts, qos or users")]
    ExemptsEveryone,
}

impl DefaultRule {
    pub fn filter(&self) -> JobFilter<'_> {
        JobFilter::new([
            (Attribute::User, &self.users),
            (Attribute::Partition, &self.partitions),
            (Attribute::Account, &self.accounts),
            (Attribute::Qos, &self.qos),
        ])
    }

    pub fn profile_name(&self) -> &str {
        let name = self.profile.as_ref();
        name.map_or(Profile::NONE, |name| name.get_ref())
    }

    pub(crate) fn validate(&self) -> Result<(), RuleError> {
        match self.exempt {
            false if self.profile.is_none() => Err(RuleError::MissingProfile),
            true if self.fixed => Err(RuleError::FixedAndExempt),
            true if self.filter().is_empty() => Err(RuleError::ExemptsEveryone),
            _ => Ok(()),
        }
    }
}
