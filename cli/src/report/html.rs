//! The report as one HTML page, with no script and nothing to load.

use askama::Template;
use gpupower_base::text::format_count;
use gpupower_report::job::compute_change_percent;
use gpupower_report::report::{Group, Opportunity};
use gpupower_report::{Savings, to_kwh};

use super::chart::{TimelineChart, draw_timeline};
use super::numbers::{format_rounded, separate_thousands};
use super::statistics::{Column, ColumnKind, Statistics};
use super::view::{JOB_HEADINGS, JobSource, ReportView, Row};
use crate::job::format::{format_amount, join_present};
use crate::output::{format_cell, replace_control_characters};

const MAX_BARS: usize = 7;

#[derive(Template)]
#[template(path = "report.html")]
struct Page<'a> {
    cluster: Option<&'a str>,
    subject: String,
    saving: Option<Headline>,
    trend: Headline,
    tiles: Vec<Tile>,
    timeline: Option<TimelineChart>,
    rankings: [Ranking; 4],
    tables: Vec<Table>,
    factors: Option<String>,
    notes: Vec<String>,
}

struct Headline {
    value: String,
    lines: Vec<String>,
}

struct Tile {
    heading: String,
    value: String,
    change_percent: Option<f64>,
}

struct Ranking {
    title: &'static str,
    bars: Vec<Bar>,
}

struct Bar {
    label: String,
    /// `None` for the sum of the bars that do not fit.
    width_percent: Option<f64>,
    text: String,
}

struct Table {
    title: String,
    name_headings: Vec<&'static str>,
    number_headings: Vec<String>,
    /// The names and the numbers of each row.
    rows: Vec<(Vec<String>, Vec<String>)>,
}

fn format_kwh(joules: f64) -> String {
    format_rounded(to_kwh(joules))
}

fn format_statistic(column: &Column, statistics: &Statistics) -> String {
    format_cell(
        (column.get_value)(statistics).map(|value| match column.kind {
            ColumnKind::Money => separate_thousands(format_amount(value)),
            _ => format_rounded(value),
        }),
    )
}

fn build_saving(view: &ReportView, savings: Savings) -> Headline {
    let currency = view.currency().unwrap_or_default();
    let jobs = separate_thousands(savings.job_count.to_string());
    let jobs = format_count(jobs, "self-tuning job");
    let [value, low, high] =
        [savings.saved_j, savings.low_j, savings.high_j].map(|joules| format_kwh(joules as f64));
    let lines = [
        join_present([
            savings
                .charge
                .cost
                .map(|cost| format!("{} {currency}", separate_thousands(format_amount(cost)))),
            savings
                .charge
                .co2_kg
                .map(|kg| format!("{} kg CO2", format_rounded(kg))),
        ]),
        savings
            .compute_percent()
            .map(|percent| format!("{percent:.1}% of the baseline energy of {jobs}")),
        Some(format!("95% interval: {low} to {high} kWh")),
    ];
    Headline {
        value: format!("{value} kWh"),
        lines: lines.into_iter().flatten().collect(),
    }
}

fn build_trend(view: &ReportView) -> Headline {
    let kwh = view.compute_statistics(&view.report.total).kwh;
    let previous = view.previous.as_ref();
    let previous_kwh = previous.and_then(|previous| view.compute_statistics(&previous.total).kwh);
    let change = compute_change_percent(previous_kwh, kwh);
    let lines = [
        change.map(|percent| format!("{percent:+.1}% against the previous period")),
        previous.map(|previous| {
            let energy = previous_kwh.map(|kwh| format!("{} kWh", format_rounded(kwh)));
            format!(
                "{} from {}",
                energy.as_deref().unwrap_or("No energy was recorded"),
                previous.period
            )
        }),
    ];
    Headline {
        value: kwh.map_or("No readings".to_owned(), |kwh| {
            format!("{} kWh", format_rounded(kwh))
        }),
        lines: lines.into_iter().flatten().collect(),
    }
}

/// The headline has the first column, the energy.
fn build_tiles(view: &ReportView) -> Vec<Tile> {
    let total = view.compute_statistics(&view.report.total);
    let previous = view
        .previous
        .as_ref()
        .map(|previous| view.compute_statistics(&previous.total));
    let to_tile = |column: Column| Tile {
        value: format_statistic(&column, &total),
        change_percent: compute_change_percent(
            previous.as_ref().and_then(column.get_value),
            (column.get_value)(&total),
        ),
        heading: column.heading,
    };
    view.list_columns()
        .into_iter()
        .skip(1)
        .map(to_tile)
        .collect()
}

/// The longest bars first. Those that do not fit are summed in a last line.
fn build_ranking(
    title: &'static str,
    mut values: Vec<(&str, f64)>,
    format_value: impl Fn(f64) -> String,
) -> Ranking {
    values.retain(|&(_, value)| value > 0.0);
    values.sort_by(|a, b| b.1.total_cmp(&a.1));
    let (shown, rest) = values.split_at(values.len().min(MAX_BARS));
    let to_bar = |&(label, value): &(&str, f64)| Bar {
        label: replace_control_characters(label),
        width_percent: Some(100.0 * value / shown[0].1),
        text: format_value(value),
    };
    let others = (!rest.is_empty()).then(|| Bar {
        label: format_count(rest.len(), "other"),
        width_percent: None,
        text: format_value(rest.iter().map(|&(_, value)| value).sum()),
    });
    let bars = shown.iter().map(to_bar).chain(others).collect();
    Ranking { title, bars }
}

fn list_values<'a>(
    view: &ReportView,
    groups: &'a [Group],
    get_value: fn(&Statistics) -> Option<f64>,
) -> Vec<(&'a str, f64)> {
    let to_pair = |group: &'a Group| {
        Some((
            group.values[0].as_str(),
            get_value(&view.compute_statistics(&group.totals))?,
        ))
    };
    groups.iter().filter_map(to_pair).collect()
}

fn build_rankings(view: &ReportView) -> [Ranking; 4] {
    let (report, opportunities) = (view.report, view.report.list_opportunities());
    let get_share =
        |first: &Opportunity| Some(first.projected_saving_j? / first.unprofiled_j as f64);
    let saved_share = opportunities.first().and_then(get_share);
    let unprofiled = opportunities
        .iter()
        .map(|item| (item.account, item.unprofiled_j as f64));
    let format_unprofiled = |joules| {
        let saving = saved_share.map(|share| format!(" ({})", format_kwh(joules * share)));
        format_kwh(joules) + &saving.unwrap_or_default()
    };
    let gain_title = match saved_share {
        Some(_) => "Most to gain: kWh without a profile (possible saving)",
        None => "Most to gain: kWh without a profile",
    };
    let profile_shares = list_values(view, &report.profiles, |row| row.gpu_hours_pct);
    let account_energies = list_values(view, &report.accounts, |row| row.kwh);
    let idle_hours = list_values(view, &report.users, |row| row.idle_gpu_hours);
    [
        build_ranking("Share of GPU-hours by profile", profile_shares, |percent| {
            format!("{percent:.1}%")
        }),
        build_ranking(gain_title, unprofiled.collect(), format_unprofiled),
        build_ranking("kWh by account", account_energies, format_rounded),
        build_ranking("Idle GPU-hours by user", idle_hours, format_rounded),
    ]
}

fn build_table(
    view: &ReportView,
    title: String,
    name_headings: Vec<&'static str>,
    rows: Vec<Row>,
) -> Table {
    let mut columns = view.list_columns();
    columns.retain(|column| column.kind != ColumnKind::JobCount || name_headings != JOB_HEADINGS);
    let to_cells = |row: &Row| {
        let statistics = view.compute_statistics(&row.totals);
        let names = row
            .names
            .iter()
            .map(|name| replace_control_characters(name));
        (
            names.collect(),
            columns
                .iter()
                .map(|column| format_statistic(column, &statistics))
                .collect(),
        )
    };
    Table {
        title,
        name_headings,
        rows: rows.iter().map(to_cells).collect(),
        number_headings: columns.into_iter().map(|column| column.heading).collect(),
    }
}

pub fn render_page(view: &ReportView, jobs: impl JobSource) -> anyhow::Result<String> {
    let jobs = jobs
        .map(|job| job.map(Row::from))
        .collect::<Result<_, _>>()?;
    let mut tables = vec![build_table(
        view,
        "Top jobs".to_owned(),
        JOB_HEADINGS.into(),
        jobs,
    )];
    if view.listed_job_count.is_none() {
        let (headings, groups) = (view.list_key_headings(), view.iter_rows(std::iter::empty()));
        let title = format!(
            "By {}",
            headings.join(", ").to_lowercase().replace("qos", "QOS")
        );
        tables.push(build_table(
            view,
            title,
            headings,
            groups.collect::<Result<_, _>>()?,
        ));
    }
    let page = Page {
        cluster: view.report.cluster.as_deref(),
        subject: replace_control_characters(&view.format_subject()),
        saving: view
            .report
            .total
            .savings
            .map(|savings| build_saving(view, savings)),
        trend: build_trend(view),
        tiles: build_tiles(view),
        timeline: draw_timeline(&view.report.days),
        rankings: build_rankings(view),
        tables,
        factors: view.format_factors(),
        notes: view
            .list_notes()
            .into_iter()
            .chain(view.format_projection_method())
            .collect(),
    };
    Ok(page.render()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_ranking_keeps_its_sum() {
        let values = (1..=10).map(|value| ("name", f64::from(value))).collect();
        let last_bar = build_ranking("", values, format_rounded)
            .bars
            .pop()
            .unwrap();
        assert_eq!((&*last_bar.label, &*last_bar.text), ("3 others", "6"));
    }
}
