//! A job's identity before it exists, for messages at submission and for `list`.

use std::cell::OnceCell;
use std::time::Duration;

use gpupower_profiles::{Attribute, JobAttributes, LookupError, Profile};
use gpupower_slurm::{Slurm, get_current_user, in_group};

use crate::selection::{Refusal, check_allow_lists};

const QUERY_TIMEOUT: Duration = Duration::from_secs(2);

type Cached<T> = OnceCell<Result<T, LookupError>>;

/// The calling user, with the values that a submission states or else Slurm's defaults. It is a
/// prediction only, since a job_submit plugin can change any of them.
pub struct SubmissionLookup {
    slurm: Slurm,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
    default_partition: Cached<Option<String>>,
    default_account: Cached<Option<String>>,
    parent_accounts: Cached<Vec<String>>,
}

fn create_error(attribute: Attribute, cause: impl ToString) -> LookupError {
    let cause = cause.to_string();
    LookupError { attribute, cause }
}

impl SubmissionLookup {
    pub fn new(slurm: &Slurm) -> Self {
        Self {
            slurm: slurm.with_timeout(QUERY_TIMEOUT),
            partition: None,
            account: None,
            qos: None,
            default_partition: OnceCell::new(),
            default_account: OnceCell::new(),
            parent_accounts: OnceCell::new(),
        }
    }

    /// Evaluates `allow_users` and `allow_groups`, which need no query to Slurm.
    pub fn check_user(&self, profile: &Profile) -> Result<(), Refusal> {
        check_allow_lists(profile, self, |attribute| {
            matches!(attribute, Attribute::User | Attribute::Group)
        })
    }

    pub(crate) fn slurm(&self) -> &Slurm {
        &self.slurm
    }

    fn query_default_partition(&self) -> Result<Option<String>, LookupError> {
        let partitions = self.slurm.query_partitions();
        let partitions = partitions.map_err(|error| create_error(Attribute::Partition, error))?;
        Ok(partitions
            .into_iter()
            .find_map(|(name, is_default)| is_default.then_some(name)))
    }

    fn query_default_account(&self) -> Result<Option<String>, LookupError> {
        let account = self.slurm.query_default_account(&get_current_user().0);
        account.map_err(|error| create_error(Attribute::Account, error))
    }

    fn query_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        let Some(account) = self.get_name(Attribute::Account)? else {
            return Ok(Vec::new());
        };
        let parents = self.slurm.query_parent_accounts(&account);
        parents.map_err(|error| create_error(Attribute::Account, error))
    }
}

impl JobAttributes for SubmissionLookup {
    fn get_name(&self, attribute: Attribute) -> Result<Option<String>, LookupError> {
        let stated = match attribute {
            Attribute::User | Attribute::Group => return Ok(Some(get_current_user().0)),
            Attribute::Partition => &self.partition,
            Attribute::Account => &self.account,
            Attribute::Qos => &self.qos,
        };
        match (stated, attribute) {
            (Some(name), _) if !name.contains(',') => Ok(Some(name.clone())),
            (None, Attribute::Partition) => (self
                .default_partition
                .get_or_init(|| self.query_default_partition()))
            .clone(),
            (None, Attribute::Account) => (self
                .default_account
                .get_or_init(|| self.query_default_account()))
            .clone(),
            _ => Err(create_error(attribute, "slurmctld has not chosen it yet")),
        }
    }

    fn get_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        (self
            .parent_accounts
            .get_or_init(|| self.query_parent_accounts()))
        .clone()
    }

    fn is_in_group(&self, group: &str) -> bool {
        let (_, uid, gid) = get_current_user();
        in_group(uid, gid, group)
    }
}
