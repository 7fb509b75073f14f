//! Adds runs to every sum of a report.

use std::collections::BTreeSet;
use std::io;

use gpupower_base::process::CommandError;

use super::accounts::AccountRollup;
use super::grouping::{Group, GroupKey, GroupSubject, Grouping};
use super::job_list::{JobList, ListedJob};
use super::query::ReportQuery;
use super::timeline::{DailyEnergy, Timeline};
use super::totals::{Totals, split_by_profile};
use crate::row::InvalidRows;
use crate::run::Run;
use crate::site::Site;

pub struct Report {
    /// `None` if sacct showed no job.
    pub cluster: Option<String>,
    pub total: Totals,
    /// By the query's keys.
    pub groups: Vec<Group>,
    pub profiles: Vec<Group>,
    pub accounts: Vec<Group>,
    pub users: Vec<Group>,
    pub days: Vec<DailyEnergy>,
    /// GPU jobs that were running when the period ended.
    pub unfinished_count: u64,
    pub notes: Vec<ReportNote>,
}

/// Why the sums may be incomplete.
#[derive(Debug, thiserror::Error)]
pub enum ReportNote {
    #[error("The transaction log may hold records that the sums lack: {0}")]
    LogUnreadable(CommandError),
    #[error("The sums may lack jobs: {0}.")]
    InvalidRows(InvalidRows),
    #[error(
        "GPU jobs that have no record cannot be counted while gres/gpu is not in AccountingStorageTRES."
    )]
    GpusUntracked,
    #[error("The cost lacks the jobs that ended before the first dated price_per_kwh: {0}.")]
    WithoutPrice(u64),
    #[error("The CO2 lacks the jobs that ended before the first dated co2_kg_per_kwh: {0}.")]
    WithoutCo2Factor(u64),
    #[error("These accounts are not in the hierarchy that sacctmgr shows, so they are not rolled up: {}.", .0.join(", "))]
    UnknownAccounts(Vec<String>),
}

/// An account's energy under no profile.
pub struct Opportunity<'a> {
    pub account: &'a str,
    pub unprofiled_j: u64,
    /// `unprofiled_j` times the share that the report's self-tuning jobs saved, if there are any.
    pub projected_saving_j: Option<f64>,
}

impl Report {
    /// The accounts where a profile has the most to gain, in that order.
    pub fn list_opportunities(&self) -> Vec<Opportunity<'_>> {
        let saved_percent = self
            .total
            .savings
            .and_then(|savings| savings.compute_percent());
        let saved_percent = saved_percent.filter(|&percent| percent > 0.0);
        let mut groups: Vec<_> = self
            .accounts
            .iter()
            .filter(|group| group.totals.unprofiled_j > 0)
            .collect();
        groups.sort_by_key(|group| std::cmp::Reverse(group.totals.unprofiled_j));
        let opportunities = groups
            .into_iter()
            .map(|Group { values, totals }| Opportunity {
                account: &values[0],
                unprofiled_j: totals.unprofiled_j,
                projected_saving_j: saved_percent
                    .map(|percent| totals.unprofiled_j as f64 * percent / 100.0),
            });
        opportunities.collect()
    }
}

pub(super) struct Aggregator<'a> {
    site: &'a Site,
    query: &'a ReportQuery,
    rollup: Option<AccountRollup>,
    total: Totals,
    /// By the query's keys, by profile, by account and by user.
    groupings: [Grouping; 4],
    /// Every spelling seen. In this order, one with capitals precedes that of Slurm 22.05.
    profile_names: BTreeSet<String>,
    jobs: JobList,
    timeline: Timeline,
    unfinished_count: u64,
    /// Jobs with energy but without a price, and without a CO2 factor.
    unrated_counts: [u64; 2],
    unknown_accounts: BTreeSet<String>,
    has_untracked_gpus: bool,
}

impl<'a> Aggregator<'a> {
    pub fn new(site: &'a Site, query: &'a ReportQuery, rollup: Option<AccountRollup>) -> Self {
        let keys = [
            &query.group_keys[..],
            &[GroupKey::Profile],
            &[GroupKey::Account],
            &[GroupKey::User],
        ];
        Self {
            site,
            query,
            rollup,
            total: Totals::default(),
            groupings: keys.map(Grouping::new),
            profile_names: BTreeSet::new(),
            jobs: JobList::new(query.job_list_size),
            timeline: Timeline::new(&query.period),
            unfinished_count: 0,
            unrated_counts: [0; 2],
            unknown_accounts: BTreeSet::new(),
            has_untracked_gpus: false,
        }
    }

    /// Ignores a run that had no GPUs or did not run in the period.
    pub fn add_run(&mut self, mut run: Run) -> io::Result<()> {
        let period = &self.query.period;
        if run.gpu_count().is_none() || run.start().is_none_or(|start| start >= period.end) {
            return Ok(());
        }
        self.timeline.add_run(&run);
        let Some(end) = run.end().filter(|&end| end < period.end) else {
            self.unfinished_count += 1;
            return Ok(());
        };
        if end < period.start {
            return Ok(());
        }
        self.has_untracked_gpus |=
            run.row.gpu_count.is_none() && run.first_row().gpu_count.is_none();
        match self
            .rollup
            .as_ref()
            .map(|rollup| rollup.get(&run.row.account))
        {
            Some(Some(ancestor)) => run.row.account.clone_from(ancestor),
            Some(None) if run.row.account != "root" => {
                self.unknown_accounts.insert(run.row.account.clone());
            }
            _ => {}
        }

        let (row, end_date, rate) = (
            &run.row,
            period.to_date(end),
            self.site.rates.find_rate(end),
        );
        let (mut totals, mut main_profile) = (Totals::default(), "");
        for (profile, share) in split_by_profile(&run, &rate) {
            let subject = GroupSubject {
                row,
                profile,
                end_date,
            };
            for grouping in &mut self.groupings {
                grouping.add(&subject, &share);
            }
            if !self.profile_names.contains(profile) {
                self.profile_names.insert(profile.to_owned());
            }
            totals += &share;
            main_profile = profile;
        }
        self.total += &totals;
        for (count, factor) in self
            .unrated_counts
            .iter_mut()
            .zip([rate.price_per_kwh, rate.co2_kg_per_kwh])
        {
            *count += u64::from(totals.energy_j.is_some() && factor.is_none());
        }
        self.jobs.add(totals.energy_j, || ListedJob {
            id: row.id.clone(),
            name: row.name.clone(),
            user: row.user.clone(),
            account: row.account.clone(),
            profile: self.site.canonicalize_profile_name(main_profile),
            totals,
        })
    }

    pub fn finish(self, cluster: Option<String>, mut notes: Vec<ReportNote>) -> (Report, JobList) {
        let last_rate = self.site.rates.find_rate(self.query.period.last_instant());
        let [without_price, without_co2] = self.unrated_counts;
        let unknown_accounts = Vec::from_iter(self.unknown_accounts);
        let own_notes = [
            (self.has_untracked_gpus, ReportNote::GpusUntracked),
            (
                without_price > 0 && last_rate.price_per_kwh.is_some(),
                ReportNote::WithoutPrice(without_price),
            ),
            (
                without_co2 > 0 && last_rate.co2_kg_per_kwh.is_some(),
                ReportNote::WithoutCo2Factor(without_co2),
            ),
            (
                !unknown_accounts.is_empty(),
                ReportNote::UnknownAccounts(unknown_accounts),
            ),
        ];
        notes.extend(
            own_notes
                .into_iter()
                .filter_map(|(applies, note)| applies.then_some(note)),
        );

        let canonicalize_profile = |name: &str| {
            let first_spelling = self
                .profile_names
                .iter()
                .find(|other| other.eq_ignore_ascii_case(name));
            self.site
                .canonicalize_profile_name(first_spelling.map_or(name, String::as_str))
        };
        let [groups, profiles, accounts, users] = self
            .groupings
            .map(|grouping| grouping.into_groups(canonicalize_profile));
        let report = Report {
            cluster,
            total: self.total,
            groups,
            profiles,
            accounts,
            users,
            days: self.timeline.days,
            unfinished_count: self.unfinished_count,
            notes,
        };
        (report, self.jobs)
    }
}
