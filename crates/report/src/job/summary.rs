//! A job's runs with their records and detail, and their sum.

use std::collections::{BTreeMap, HashSet};

use gpupower_accounting::{NodeRecord, Record, RunDetail, StepUsage};
use gpupower_base::{GpuSettings, Milliwatts, Status};
use gpupower_slurm::hostlist;
use jiff::{SignedDuration, Timestamp};

use super::error::JobNote;
use super::id::JobId;
use super::total::sum_records;
use crate::rates::{Charge, Rate};
use crate::run::Run;
use crate::savings::Savings;
use crate::site::Site;

pub struct JobRun {
    pub run: Run,
    /// Empty when the detail was not requested or no longer exists.
    pub node_records: Vec<NodeRecord>,
    omitted_node_count: u32,
    /// Whether the record is that of a running job so far.
    pub is_live: bool,
    /// What a live run's GPUs draw now.
    pub power: Option<Milliwatts>,
}

pub struct JobSummary {
    pub id: JobId,
    /// The finished and live runs that had GPUs; at least one has a record.
    pub runs: Vec<JobRun>,
    /// Whether a run is missing from `runs` because it has not ended.
    pub is_unfinished: bool,
    pub total: Record,
    pub notes: Vec<JobNote>,
}

impl From<Run> for JobRun {
    fn from(run: Run) -> Self {
        Self {
            run,
            node_records: Vec::new(),
            omitted_node_count: 0,
            is_live: false,
            power: None,
        }
    }
}

impl JobRun {
    pub(super) fn set_detail(&mut self, detail: &RunDetail) {
        self.node_records = detail.node_records().cloned().collect();
        self.omitted_node_count = detail.omitted_node_count();
    }

    pub(super) fn lacks_detail(&self) -> bool {
        let node_count = self.node_records.len() as u32 + self.omitted_node_count;
        self.run
            .record()
            .is_some_and(|record| node_count < record.nodes_reported)
    }

    /// Each step over all of its nodes: energy and GPUs add up, and the longest node gives the time.
    pub fn sum_steps(&self, site: &Site) -> Vec<StepUsage> {
        let mut sums: BTreeMap<(u32, u32), StepUsage> = BTreeMap::new();
        for step in self.node_records.iter().flat_map(|record| &record.steps) {
            let sum = sums
                .entry((step.id, step.count))
                .or_insert_with(|| StepUsage {
                    id: step.id,
                    count: step.count,
                    profile: site.canonicalize_profile_name(&step.profile),
                    ..StepUsage::default()
                });
            sum.gpus = sum.gpus.saturating_add(step.gpus);
            sum.duration_ms = sum.duration_ms.max(step.duration_ms);
            if let Some(energy) = step.energy {
                sum.energy = Some(sum.energy.into_iter().chain([energy]).sum());
            }
            let settings = [sum.effective, step.effective];
            sum.effective = GpuSettings::combine_tightest(settings.into_iter());
            sum.status |= step.status;
        }
        sums.into_values().collect()
    }
}

pub(super) fn sum_powers(powers: impl Iterator<Item = Option<Milliwatts>>) -> Option<Milliwatts> {
    powers
        .flatten()
        .reduce(|sum, power| Milliwatts(sum.0.saturating_add(power.0)))
}

impl JobSummary {
    pub(super) fn from_runs(
        site: &Site,
        id: JobId,
        mut runs: Vec<JobRun>,
        is_unfinished: bool,
    ) -> Self {
        for record in runs
            .iter_mut()
            .filter_map(|job_run| job_run.run.row.record.as_deref_mut())
        {
            let segment_names = record
                .segments
                .iter_mut()
                .map(|segment| &mut segment.profile);
            let names = [&mut record.profile]
                .into_iter()
                .chain(&mut record.requested);
            for name in names.chain(segment_names) {
                *name = site.canonicalize_profile_name(name);
            }
        }
        let mut total = sum_records(&runs.iter().map(|job_run| &job_run.run).collect::<Vec<_>>());
        total.status.set(
            Status::PARTIAL,
            is_unfinished || total.status.contains(Status::PARTIAL),
        );
        let missing = runs
            .iter()
            .filter(|job_run| job_run.run.record().is_none())
            .count();
        let omitted_count = runs.iter().map(|job_run| job_run.omitted_node_count).sum();
        let notes = [
            (missing > 0).then_some(JobNote::RunsWithoutRecord {
                missing,
                total: runs.len(),
            }),
            runs.iter()
                .any(|job_run| job_run.is_live)
                .then_some(JobNote::Live),
            is_unfinished.then_some(JobNote::Unfinished),
            (omitted_count > 0).then_some(JobNote::DetailOmitted(omitted_count)),
        ];
        Self {
            id,
            runs,
            is_unfinished,
            total,
            notes: notes.into_iter().flatten().collect(),
        }
    }

    /// The run, if the ID stands for one run and no more.
    pub fn single_run(&self) -> Option<&JobRun> {
        (self.runs.len() == 1 && !self.is_unfinished).then(|| &self.runs[0])
    }

    pub fn iter_runs(&self) -> impl Iterator<Item = &Run> {
        self.runs.iter().map(|job_run| &job_run.run)
    }

    /// What the GPUs of all live runs draw now.
    pub fn sum_power(&self) -> Option<Milliwatts> {
        sum_powers(self.runs.iter().map(|job_run| job_run.power))
    }

    /// The run time of all runs together.
    pub fn sum_elapsed(&self) -> SignedDuration {
        self.iter_runs().map(|run| run.elapsed).sum()
    }

    /// The distinct nodes that the runs were on.
    pub fn collect_nodes(&self) -> HashSet<String> {
        let lists: HashSet<_> = self
            .iter_runs()
            .map(|run| &run.first_row().node_list)
            .collect();
        let nodes = lists.into_iter().flat_map(|list| hostlist::expand(list));
        nodes.flatten().collect()
    }

    /// Each record with the rate of the day on which its run ended, or today's for a live run.
    fn iter_rated_records(&self, site: &Site) -> impl Iterator<Item = (&Record, Rate)> {
        self.iter_runs().filter_map(|run| {
            Some((
                run.record()?,
                site.rates
                    .find_rate(run.end().unwrap_or_else(Timestamp::now)),
            ))
        })
    }

    pub fn compute_charge(&self, site: &Site) -> Charge {
        let mut total = Charge::default();
        for (record, rate) in self.iter_rated_records(site) {
            total += record
                .energy_j
                .map(|joules| rate.compute_charge(joules as f64))
                .unwrap_or_default();
        }
        total
    }

    /// `None` without a self-tuning run.
    pub fn sum_savings(&self, site: &Site) -> Option<Savings> {
        let records = self.iter_rated_records(site);
        let savings = records.filter_map(|(record, rate)| Savings::from_record(record, &rate));
        savings.reduce(|mut sum, next| {
            sum += next;
            sum
        })
    }

    /// The PUE in the last run's cost or CO2.
    pub fn find_pue(&self, site: &Site) -> Option<f64> {
        let (_, rate) = self.iter_rated_records(site).last()?;
        rate.price_per_kwh.or(rate.co2_kg_per_kwh).and(rate.pue)
    }
}
