//! The rows and sentences that every format of a report shows.

use std::io;

use gpupower_base::text::format_count;
use gpupower_report::report::{
    CoveredEnergy, GroupKey, ListedJob, NodeTotals, Period, Report, ReportNote, ReportQuery, Totals,
};
use gpupower_report::{Rate, Site};
use jiff::Timestamp;

use crate::job::format::{SAVING_METHOD, format_charge, format_kwh, get_scope_note, join_present};

pub const JOB_HEADINGS: [&str; 5] = ["Job", "Name", "User", "Account", "Profile"];

pub struct PreviousPeriod {
    pub period: Period,
    pub total: Totals,
    pub notes: Vec<ReportNote>,
}

pub struct ReportView<'a> {
    pub site: &'a Site,
    pub query: &'a ReportQuery,
    pub report: &'a Report,
    pub previous: Option<PreviousPeriod>,
    /// The rates in effect in the period; at least one.
    pub rates: Vec<Rate>,
    /// `None` unless the rows are single jobs.
    pub listed_job_count: Option<u64>,
}

/// A group or a job.
pub struct Row {
    /// One for each key heading.
    pub names: Vec<String>,
    pub totals: Totals,
}

impl From<ListedJob> for Row {
    fn from(job: ListedJob) -> Self {
        Self {
            names: vec![job.id, job.name, job.user, job.account, job.profile],
            totals: job.totals,
        }
    }
}

pub trait JobSource: Iterator<Item = io::Result<ListedJob>> {}

impl<T: Iterator<Item = io::Result<ListedJob>>> JobSource for T {}

pub fn format_rfc3339(period: &Period, time: Timestamp) -> String {
    period.to_local(time).strftime("%FT%T%:z").to_string()
}

impl ReportView<'_> {
    pub fn list_key_headings(&self) -> Vec<&'static str> {
        let to_heading = |key: &GroupKey| match key {
            GroupKey::User => "User",
            GroupKey::Account => "Account",
            GroupKey::Partition => "Partition",
            GroupKey::Qos => "QOS",
            GroupKey::Profile => "Profile",
            GroupKey::Day => "Day",
            GroupKey::Month => "Month",
        };
        match self.listed_job_count {
            Some(_) => JOB_HEADINGS.into(),
            None => self.query.group_keys.iter().map(to_heading).collect(),
        }
    }

    /// The rows under `list_key_headings`: the groups, or else `jobs`.
    pub fn iter_rows(&self, jobs: impl JobSource) -> impl Iterator<Item = io::Result<Row>> {
        let lists_jobs = self.listed_job_count.is_some();
        let groups = (!lists_jobs)
            .then_some(&self.report.groups)
            .into_iter()
            .flatten();
        let groups = groups.map(|group| {
            let (names, totals) = (group.values.clone(), group.totals);
            Ok(Row { names, totals })
        });
        let jobs = lists_jobs.then_some(jobs).into_iter().flatten();
        groups.chain(jobs.map(|job| job.map(Row::from)))
    }

    /// `jobs that ended from ... to ..., account physics`.
    pub fn format_subject(&self) -> String {
        let query = self.query;
        let mut subject = format!("jobs that ended from {}", query.period);
        for (noun, names) in [
            ("user", &query.users),
            ("account", &query.accounts),
            ("partition", &query.partitions),
        ] {
            if !names.is_empty() {
                subject += &format!(", {noun} {}", names.join(","));
            }
        }
        if query.rolls_up_accounts {
            subject += ", with sub-accounts rolled up";
        }
        subject
    }

    /// `None` if the site sets no factor.
    pub fn format_factors(&self) -> Option<String> {
        let currency = &self.site.rates.currency;
        let format_rate = |rate: &Rate| {
            let factors = join_present([
                rate.price_per_kwh
                    .map(|price| format!("{} per kWh", format!("{price} {currency}").trim_end())),
                rate.co2_kg_per_kwh.map(|kg| format!("{kg} kg CO2 per kWh")),
                rate.pue.map(|pue| format!("PUE {pue}")),
            ])?;
            Some(
                rate.from
                    .map_or(factors.clone(), |date| format!("from {date}, {factors}")),
            )
        };
        let rates: Vec<_> = self.rates.iter().filter_map(format_rate).collect();
        (!rates.is_empty()).then(|| rates.join("; "))
    }

    /// The method behind each opportunity's projected saving, if they have one.
    pub fn format_projection_method(&self) -> Option<String> {
        self.report
            .list_opportunities()
            .first()?
            .projected_saving_j?;
        let savings = self.report.total.savings?;
        Some(format!(
            "A possible saving is a projection: the energy drawn without a profile, times the \
             {:.1}% that {} saved. Other programs may save more or less.",
            savings.compute_percent()?,
            format_count(savings.job_count, "self-tuning job"),
        ))
    }

    /// What is known of the whole nodes and their parts, each with the share of the jobs it covers.
    fn list_node_notes(&self) -> impl Iterator<Item = String> {
        let total = &self.report.total;
        let nodes = total.nodes;
        let format_coverage = |energy: CoveredEnergy| {
            Some(format!(
                "{} kWh for {} of {} ({:.0}%)",
                format_kwh(energy.get_joules()? as f64),
                energy.job_count,
                format_count(total.job_count, "GPU job"),
                100.0 * energy.job_count as f64 / total.job_count as f64
            ))
        };
        let node_note = format_coverage(nodes.node).map(|coverage| {
            let gpu_part = format!(
                "of which the GPUs drew {} kWh",
                format_kwh(nodes.gpu_j as f64)
            );
            let parts = [Some(coverage), Some(gpu_part)].into_iter();
            let text = join_present(parts.chain(format_charge(nodes.charge, self.site)));
            format!("Whole nodes: {}.", text.unwrap_or_default())
        });
        let part_notes = [("CPUs", nodes.cpu), ("Memory", nodes.memory)].map(|(part, energy)| {
            Some(format!(
                "{part}, a part of the nodes: {}.",
                format_coverage(energy)?
            ))
        });
        node_note
            .into_iter()
            .chain(part_notes.into_iter().flatten())
    }

    pub fn list_notes(&self) -> Vec<String> {
        let (report, total) = (self.report, &self.report.total);
        let jobs = format_count(total.job_count, "GPU job");
        let format_if_any = |count: u64, noun, format_note: fn(String) -> String| {
            (count > 0).then(|| format_note(format_count(count, noun)))
        };
        let listed_count = self
            .listed_job_count
            .filter(|&count| count < total.job_count);
        let coverage_notes = [
            listed_count.map(|count| {
                format!("Only the {count} of {jobs} that used the most energy are listed; --top N lists more.")
            }),
            Some(match (total.job_count, total.unmeasured_count) {
                (0, _) => "No GPU job ended in this period.".to_owned(),
                (1, 0) => "The one GPU job has a valid energy reading.".to_owned(),
                (_, 0) => format!("All {jobs} have a valid energy reading."),
                (_, count) => format!("{count} of {jobs} had no valid energy reading."),
            }),
            format_if_any(total.undercounted_count, "job", |jobs| {
                format!("The energy of {jobs} is too low: a node or a GPU is missing from it.")
            }),
            format_if_any(report.unfinished_count, "GPU job", |jobs| {
                format!("{jobs} still running at the period's end will count in a later one.")
            }),
        ];
        let mut notes: Vec<_> = coverage_notes.into_iter().flatten().collect();
        notes.extend(report.notes.iter().map(ToString::to_string));
        let previous_notes = self.previous.iter().flat_map(|previous| &previous.notes);
        notes.extend(previous_notes.map(|note| format!("Previous period: {note}")));
        if total.savings.is_some() {
            notes.push(format!(
                "{SAVING_METHOD} No saving is estimated for fixed profiles."
            ));
        }
        notes.extend(self.list_node_notes());
        notes.push(get_scope_note(total.nodes != NodeTotals::default()).to_owned());
        if self.rates.iter().any(|rate| rate.pue.is_some()) {
            notes.push("Cost and CO2 are those of that energy times the PUE.".to_owned());
        }
        notes
    }
}
