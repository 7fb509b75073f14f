//! A job's identity on a node, completed from Slurm when a rule or an allow list needs it.

use std::cell::OnceCell;
use std::path::PathBuf;
use std::time::Duration;

use gpupower_base::store::compute_stable_hash;
use gpupower_profiles::source::Source;
use gpupower_profiles::{Attribute, JobAttributes, LookupError};
use gpupower_slurm::associations::{AssociationError, JobAssociation};
use gpupower_slurm::{JobEnv, Slurm, in_group};
use nix::unistd::User;

use crate::config::Config;
use crate::last_valid::write_if_changed;

const MIN_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// Each query runs at most once, and starts no thread.
pub struct JobLookup {
    slurm: Slurm,
    /// Holds the last known ancestors of each account, for when slurmctld does not answer.
    cache_directory: PathBuf,
    job_id: u32,
    uid: u32,
    gid: u32,
    /// The values that need no query.
    known: JobAssociation,
    queried: OnceCell<Result<JobAssociation, AssociationError>>,
    parent_accounts: OnceCell<Result<Vec<String>, LookupError>>,
}

impl JobLookup {
    /// For slurmstepd, where the environment is the user's and cannot be trusted.
    pub fn from_ids(config: &Config, slurm: &Slurm, job_id: u32, uid: u32, gid: u32) -> Self {
        Self {
            slurm: slurm.with_timeout((config.deadline() / 10).max(MIN_QUERY_TIMEOUT)),
            cache_directory: config.state_dir.join("accounts"),
            job_id,
            uid,
            gid,
            known: JobAssociation::default(),
            queried: OnceCell::new(),
            parent_accounts: OnceCell::new(),
        }
    }

    /// For the environment that slurmd gives a prolog.
    pub fn from_env(config: &Config, slurm: &Slurm, env: &JobEnv) -> Self {
        Self {
            known: JobAssociation {
                user: Some(env.user.clone()).filter(|user| !user.is_empty()),
                partition: env.partition.clone(),
                account: env.account.clone(),
                qos: None,
            },
            ..Self::from_ids(config, slurm, env.id, env.uid, env.gid)
        }
    }

    fn query_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        let Some(account) = self.get_name(Attribute::Account)? else {
            return Ok(Vec::new());
        };
        let file_name = format!("{:016x}", compute_stable_hash(&account));
        let cache_file = self.cache_directory.join(file_name);
        let error = match self.slurm.query_parent_accounts(&account) {
            Ok(parents) => {
                if let Err(error) = write_if_changed(&cache_file, &parents.join("\n")) {
                    log::warn!("cannot write {}: {error}", cache_file.display());
                }
                return Ok(parents);
            }
            Err(error) => error,
        };
        match (Source::read(&cache_file, false), error) {
            (Ok(cache), error) => {
                log::warn!("{error}; using the last known ancestors of account {account}");
                Ok(cache.text.lines().map(str::to_owned).collect())
            }
            // Without AccountingStorageEnforce, a job can name an account that does not exist.
            (Err(_), AssociationError::UnknownAccount(name)) if name == account => Ok(Vec::new()),
            (Err(_), error) => Err(LookupError {
                attribute: Attribute::Account,
                cause: error.to_string(),
            }),
        }
    }
}

impl JobAttributes for JobLookup {
    fn get_name(&self, attribute: Attribute) -> Result<Option<String>, LookupError> {
        let select = |association: &JobAssociation| match attribute {
            Attribute::User => association.user.clone(),
            Attribute::Partition => association.partition.clone(),
            Attribute::Account => association.account.clone(),
            Attribute::Qos => association.qos.clone(),
            Attribute::Group => None,
        };
        let read_user_name = || {
            let user = (attribute == Attribute::User).then(|| User::from_uid(self.uid.into()));
            Some(user?.ok()??.name)
        };
        if let Some(name) = select(&self.known).or_else(read_user_name) {
            return Ok(Some(name));
        }
        let query = || self.slurm.query_job_association(self.job_id);
        let result = self.queried.get_or_init(query).as_ref();
        result.map(select).map_err(|error| LookupError {
            attribute,
            cause: error.to_string(),
        })
    }

    fn get_parent_accounts(&self) -> Result<Vec<String>, LookupError> {
        let query = || self.query_parent_accounts();
        self.parent_accounts.get_or_init(query).clone()
    }

    fn is_in_group(&self, group: &str) -> bool {
        in_group(self.uid, self.gid, group)
    }
}
