//! The report as text.

use std::io;

use gpupower_accounting::Estimate;
use gpupower_base::text::format_count;
use gpupower_report::job::compute_change_percent;
use gpupower_report::report::{Group, Opportunity};

use super::statistics::{Column, ColumnKind};
use super::view::{JobSource, ReportView, Row};
use crate::job::format::{
    format_amount, format_charge, format_kwh, format_labeled_lines, format_notes, join_present,
};
use crate::job::text::format_saved_energy;
use crate::output::{self, format_cell, replace_control_characters};

const MAX_PROFILES: usize = 8;
const MAX_OPPORTUNITIES: usize = 3;

fn format_savings(view: &ReportView) -> Option<String> {
    let savings = view.report.total.savings?;
    let (value, low, high) = (savings.saved_j, savings.low_j, savings.high_j);
    let jobs = format_count(savings.job_count, "self-tuning job");
    let statistics = [
        Some(format!(
            "an estimated {}",
            format_saved_energy(Estimate { value, low, high })
        )),
        savings
            .compute_percent()
            .map(|percent| format!("{percent:.1}% of the baseline energy of {jobs}")),
    ];
    join_present(
        statistics
            .into_iter()
            .chain(format_charge(savings.charge, view.site)),
    )
}

fn format_profile_shares(view: &ReportView) -> Option<String> {
    let to_share = |group: &Group| {
        Some((
            view.compute_statistics(&group.totals).gpu_hours_pct?,
            group.values[0].clone(),
        ))
    };
    let mut shares: Vec<_> = view.report.profiles.iter().filter_map(to_share).collect();
    shares.sort_by(|a, b| b.0.total_cmp(&a.0));
    if shares.len() > MAX_PROFILES {
        let rest = shares.split_off(MAX_PROFILES);
        shares.push((
            rest.iter().map(|share| share.0).sum(),
            format_count(rest.len(), "other"),
        ));
    }
    let shares = shares
        .iter()
        .map(|(percent, name)| Some(format!("{name} {percent:.1}%")));
    Some(format!("{} of the GPU-hours", join_present(shares)?))
}

fn format_opportunities(view: &ReportView) -> Option<String> {
    let format_account = |opportunity: &Opportunity| {
        let kwh = format_kwh(opportunity.unprofiled_j as f64);
        let saving = opportunity.projected_saving_j;
        let saving = saving.map(|joules| format!(" (possible saving {})", format_kwh(joules)));
        Some(format!(
            "{} {kwh} kWh{}",
            opportunity.account,
            saving.unwrap_or_default()
        ))
    };
    let opportunities = view.report.list_opportunities();
    let accounts = join_present(
        opportunities
            .iter()
            .take(MAX_OPPORTUNITIES)
            .map(format_account),
    )?;
    Some(format!("most energy without a profile: {accounts}"))
}

fn format_previous(view: &ReportView) -> Option<String> {
    let previous = view.previous.as_ref()?;
    let [before, now] =
        [&previous.total, &view.report.total].map(|totals| view.compute_statistics(totals).kwh);
    let change =
        compute_change_percent(before, now).map(|percent| format!("kWh {percent:+.1}% since"));
    join_present([Some(previous.period.to_string()), change])
}

pub fn render_report(view: &ReportView, jobs: impl JobSource) -> io::Result<String> {
    let (key_headings, columns) = (view.list_key_headings(), view.list_columns());
    let to_heading = |column: &Column| format!(">{}", replace_control_characters(&column.heading));
    let number_headings: Vec<_> = columns.iter().map(to_heading).collect();
    let headings = key_headings
        .iter()
        .copied()
        .chain(number_headings.iter().map(String::as_str));

    let mut rows = view.iter_rows(jobs).collect::<io::Result<Vec<_>>>()?;
    let previous = view
        .previous
        .as_ref()
        .map(|previous| ("Previous", previous.total));
    for (label, totals) in [("Total", view.report.total)].into_iter().chain(previous) {
        let mut names = vec![label.to_owned()];
        names.resize(key_headings.len(), String::new());
        rows.push(Row { names, totals });
    }
    let to_cells = |row: Row| {
        let statistics = view.compute_statistics(&row.totals);
        let format_cell = |column: &Column| {
            format_cell(
                (column.get_value)(&statistics).map(|value| match column.kind {
                    ColumnKind::Amount | ColumnKind::Money => format_amount(value),
                    ColumnKind::Whole | ColumnKind::JobCount => value.to_string(),
                }),
            )
        };
        row.names
            .into_iter()
            .chain(columns.iter().map(format_cell))
            .collect()
    };

    let summary = format_labeled_lines([
        ("Saved", format_savings(view)),
        ("Profiles", format_profile_shares(view)),
        ("To gain", format_opportunities(view)),
        ("Previous", format_previous(view)),
        ("Factors", view.format_factors()),
    ]);
    let blocks = [
        format!(
            "GPU energy of {}",
            replace_control_characters(&view.format_subject())
        ),
        output::format_table(
            &headings.collect::<Vec<_>>(),
            rows.into_iter().map(to_cells),
        ),
        summary,
        format_notes(
            view.list_notes()
                .into_iter()
                .chain(view.format_projection_method()),
        ),
    ];
    Ok(Vec::from_iter(blocks.into_iter().filter(|block| !block.is_empty())).join("\n\n"))
}
