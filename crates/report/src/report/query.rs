//! What a report is asked for.

use std::io;
use std::num::NonZeroUsize;

use gpupower_base::process::CommandError;

use super::grouping::GroupKey;
use super::period::Period;

#[derive(Clone)]
pub struct ReportQuery {
    pub period: Period,
    /// Empty for every user whose jobs sacct shows. The other two filters are alike.
    pub users: Vec<String>,
    pub accounts: Vec<String>,
    pub partitions: Vec<String>,
    pub group_keys: Vec<GroupKey>,
    /// Counts a sub-account's jobs under the nearest of `accounts` above it, or without that
    /// filter under its top-level account.
    pub rolls_up_accounts: bool,
    pub job_list_size: JobListSize,
}

/// How many jobs to list, those with the most energy first.
#[derive(Clone, Copy)]
pub enum JobListSize {
    Top(NonZeroUsize),
    All,
}

#[derive(Debug, thiserror::Error)]
pub enum ReportError {
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error(
        "cannot use a temporary file for the list of jobs (set TMPDIR to choose its directory): {0}"
    )]
    JobList(#[from] io::Error),
    #[error("cannot roll up accounts: sacctmgr shows no account hierarchy to this user")]
    NoHierarchy,
}

impl ReportQuery {
    /// Options that select every row that overlaps `period`.
    pub(super) fn format_sacct_options(&self, period: &Period, accounts: &[String]) -> Vec<String> {
        let mut options = Vec::from(period.format_sacct_options());
        if self.users.is_empty() {
            options.push("--allusers".to_owned());
        }
        let filters = [
            ("user", &self.users[..]),
            ("accounts", accounts),
            ("partition", &self.partitions),
        ];
        for (option, names) in filters.into_iter().filter(|filter| !filter.1.is_empty()) {
            options.push(format!("--{option}={}", names.join(",")));
        }
        options
    }
}
