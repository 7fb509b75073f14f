//! The report as JSON, where unknown is `null`. Rows are written as they are read.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io::{self, Write};

use gpupower_report::Rate;
use gpupower_report::report::{Group, Opportunity};
use serde::ser::{Error, SerializeSeq};
use serde::{Serialize, Serializer};

use super::statistics::{Statistics, to_rounded_kwh};
use super::view::{JobSource, PreviousPeriod, ReportView, Row, format_rfc3339};
use crate::job::format::SAVING_METHOD;

#[derive(Serialize)]
struct ReportJson<'a, Groups> {
    cluster: Option<&'a str>,
    by: String,
    start: String,
    end: String,
    total: Statistics,
    jobs_unfinished: u64,
    previous: Option<PreviousJson>,
    currency: Option<&'a str>,
    /// At the period's end.
    #[serde(flatten)]
    factors: Option<FactorsJson>,
    rates: Vec<RateJson>,
    saving_method: Option<&'static str>,
    profiles: Vec<GroupJson<'a>>,
    most_to_gain: Vec<OpportunityJson<'a>>,
    most_to_gain_method: Option<String>,
    notes: Vec<String>,
    groups: Groups,
}

#[derive(Serialize)]
struct PreviousJson {
    start: String,
    end: String,
    total: Statistics,
}

#[derive(Serialize)]
struct FactorsJson {
    price_per_kwh: Option<f64>,
    co2_kg_per_kwh: Option<f64>,
    pue: Option<f64>,
}

#[derive(Serialize)]
struct RateJson {
    from: Option<String>,
    #[serde(flatten)]
    factors: FactorsJson,
}

#[derive(Serialize)]
struct GroupJson<'a> {
    key: String,
    #[serde(flatten)]
    names: BTreeMap<&'a str, String>,
    #[serde(flatten)]
    statistics: Statistics,
}

#[derive(Serialize)]
struct OpportunityJson<'a> {
    account: &'a str,
    kwh_without_profile: f64,
    projected_saving_kwh: Option<f64>,
}

/// Serializes an iterator as a list, once.
struct StreamedList<I>(RefCell<I>);

impl<T: Serialize, I: Iterator<Item = io::Result<T>>> Serialize for StreamedList<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(None)?;
        for item in &mut *self.0.borrow_mut() {
            list.serialize_element(&item.map_err(S::Error::custom)?)?;
        }
        list.end()
    }
}

impl From<&Rate> for FactorsJson {
    fn from(rate: &Rate) -> Self {
        Self {
            price_per_kwh: rate.price_per_kwh,
            co2_kg_per_kwh: rate.co2_kg_per_kwh,
            pue: rate.pue,
        }
    }
}

pub fn write_report(
    out: &mut impl Write,
    view: &ReportView,
    jobs: impl JobSource,
) -> io::Result<()> {
    let (report, period) = (view.report, &view.query.period);
    let key_names: Vec<_> = view
        .list_key_headings()
        .into_iter()
        .map(str::to_lowercase)
        .collect();
    // The other names of a job describe it, and are not part of its key.
    let key_count = view.listed_job_count.map_or(key_names.len(), |_| 1);
    let to_group = |row: Row| GroupJson {
        key: row.names[..key_count].join(","),
        names: key_names
            .iter()
            .map(String::as_str)
            .zip(row.names)
            .collect(),
        statistics: view.compute_statistics(&row.totals),
    };
    let to_profile = |group: &Group| GroupJson {
        key: group.values[0].clone(),
        names: [("profile", group.values[0].clone())].into(),
        statistics: view.compute_statistics(&group.totals),
    };
    let to_previous = |PreviousPeriod { period, total, .. }: &PreviousPeriod| PreviousJson {
        start: format_rfc3339(period, period.start),
        end: format_rfc3339(period, period.end),
        total: view.compute_statistics_within(total, total),
    };
    let to_rate = |rate: &Rate| RateJson {
        from: rate.from.map(|date| date.to_string()),
        factors: rate.into(),
    };
    let opportunities = report.list_opportunities().into_iter();
    let opportunities = opportunities.map(|opportunity: Opportunity| OpportunityJson {
        account: opportunity.account,
        kwh_without_profile: to_rounded_kwh(opportunity.unprofiled_j as f64),
        projected_saving_kwh: opportunity.projected_saving_j.map(to_rounded_kwh),
    });
    let json = ReportJson {
        cluster: report.cluster.as_deref(),
        by: key_names[..key_count].join(","),
        start: format_rfc3339(period, period.start),
        end: format_rfc3339(period, period.end),
        total: view.compute_statistics(&report.total),
        jobs_unfinished: report.unfinished_count,
        previous: view.previous.as_ref().map(to_previous),
        currency: view.currency(),
        factors: view.rates.last().map(Into::into),
        rates: view.rates.iter().map(to_rate).collect(),
        saving_method: report.total.savings.map(|_| SAVING_METHOD),
        profiles: report.profiles.iter().map(to_profile).collect(),
        most_to_gain: opportunities.collect(),
        most_to_gain_method: view.format_projection_method(),
        notes: view.list_notes(),
        groups: StreamedList(RefCell::new(
            view.iter_rows(jobs).map(|row| row.map(to_group)),
        )),
    };
    serde_json::to_writer_pretty(&mut *out, &json)?;
    writeln!(out)
}
