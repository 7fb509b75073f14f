//! Matches jobs against the name lists of default rules and allow lists.

use std::fmt;

use gpupower_base::Capabilities;

use crate::arbitrate::{Resolution, resolve_profile};
use crate::profile::Profile;
use crate::values::Values;

/// A property of a job that a list can name, in ascending order of lookup cost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Attribute {
    User,
    Group,
    Partition,
    Account,
    Qos,
}

impl Attribute {
    /// The key of its list in a rule. An allow list has `allow_` in front.
    pub fn key(self) -> &'static str {
        ["users", "groups", "partitions", "accounts", "qos"][self as usize]
    }

    /// Unix names are case-sensitive.
    pub fn is_same_name(self, list_item: &str, name: &str) -> bool {
        match self {
            Self::User | Self::Group => list_item.trim() == name.trim(),
            _ => list_item.trim().eq_ignore_ascii_case(name.trim()),
        }
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["user", "group", "partition", "account", "QOS"][*self as usize])
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("cannot look up the job's {attribute}: {cause}")]
pub struct LookupError {
    pub attribute: Attribute,
    pub cause: String,
}

/// The identity of a job. A method is called only when a list needs its result, because it may
/// query Slurm or a directory server.
pub trait JobAttributes {
    /// The job's user, partition, account or QOS, or `None` if it has none.
    fn get_name(&self, attribute: Attribute) -> Result<Option<String>, LookupError>;
    /// The ancestors of the job's account, nearest first, without `root`.
    fn get_parent_accounts(&self) -> Result<Vec<String>, LookupError>;
    fn is_in_group(&self, group: &str) -> bool;
}

/// The lists of a rule or a profile. A job matches if every list contains it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobFilter<'a>(pub Vec<(Attribute, &'a [String])>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FilterMatch<'a> {
    /// `account_distance` is 0 for the job's own account, 1 for its parent, and so on. It is
    /// `None` without an account list.
    Matched { account_distance: Option<usize> },
    /// This list does not contain the job.
    Excluded(Attribute, &'a [String]),
    /// No list excludes the job, but one could not be evaluated.
    Unknown(LookupError),
}

/// The distance from the job to the nearest item of `list`, or `None` if it is not listed.
fn find_in_list(
    attribute: Attribute,
    list: &[String],
    job: &dyn JobAttributes,
) -> Result<Option<usize>, LookupError> {
    let is_listed = |name: &String| list.iter().any(|item| attribute.is_same_name(item, name));
    if attribute == Attribute::Group {
        let is_member = list.iter().any(|group| job.is_in_group(group.trim()));
        return Ok(is_member.then_some(0));
    }
    match job.get_name(attribute)? {
        Some(name) if is_listed(&name) => Ok(Some(0)),
        Some(_) if attribute == Attribute::Account && !list.is_empty() => {
            let index = job.get_parent_accounts()?.iter().position(is_listed);
            Ok(index.map(|index| index + 1))
        }
        _ => Ok(None),
    }
}

impl<'a> JobFilter<'a> {
    pub fn new<const N: usize>(lists: [(Attribute, &'a Option<Vec<String>>); N]) -> Self {
        let present =
            |(attribute, list): (_, &'a Option<Vec<_>>)| Some((attribute, list.as_deref()?));
        Self(lists.into_iter().filter_map(present).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get_list(&self, attribute: Attribute) -> Option<&'a [String]> {
        let entry = self.0.iter().find(|entry| entry.0 == attribute);
        entry.map(|entry| entry.1)
    }

    pub fn match_job(&self, job: &dyn JobAttributes) -> FilterMatch<'a> {
        let (mut account_distance, mut lookup_error) = (None, None);
        for &(attribute, list) in &self.0 {
            match find_in_list(attribute, list, job) {
                Ok(None) => return FilterMatch::Excluded(attribute, list),
                Ok(distance) if attribute == Attribute::Account => account_distance = distance,
                Ok(_) => {}
                Err(error) => lookup_error = lookup_error.or(Some(error)),
            }
        }
        lookup_error.map_or(
            FilterMatch::Matched { account_distance },
            FilterMatch::Unknown,
        )
    }
}

/// `users [alice] and accounts [physics, chem]`, or `everyone`.
impl fmt::Display for JobFilter<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() {
            return f.write_str("everyone");
        }
        for (index, (attribute, list)) in self.0.iter().enumerate() {
            let separator = if index == 0 { "" } else { " and " };
            write!(f, "{separator}{} [{}]", attribute.key(), list.join(", "))?;
        }
        Ok(())
    }
}

/// A profile, and the user's own values on top of it.
#[derive(Clone, Debug)]
pub struct ProfileSelection {
    pub profile: Profile,
    pub user_values: Values,
}

impl ProfileSelection {
    pub fn changes_nothing(&self) -> bool {
        self.profile.name == Profile::NONE && self.user_values == Values::default()
    }

    /// The name for the record: values without a profile are `custom`.
    pub fn label(&self) -> &str {
        if self.profile.name == Profile::NONE && !self.changes_nothing() {
            Profile::CUSTOM
        } else {
            &self.profile.name
        }
    }

    pub fn resolve(&self, board: &Capabilities) -> Resolution {
        resolve_profile(&self.profile, &self.user_values, board)
    }
}
