//! The tables of a job's runs, segments, nodes, GPUs and steps.

use std::cmp::Reverse;

use gpupower_accounting::{NodeRecord, StepUsage, UsageSegment};
use gpupower_base::{GpuSettings, Millijoules};
use gpupower_report::job::{JobRun, JobSummary, compute_gpu_watts, compute_time_percent};
use gpupower_report::{Run, Site};
use jiff::SignedDuration;

use super::format::{format_duration, format_kwh};
use crate::output::{format_cell, format_table};

/// Without `--detail`, no table is longer.
const MAX_ROWS: usize = 32;

fn format_energy_cell(energy: Option<Millijoules>) -> String {
    format_cell(energy.map(|energy| format_kwh(energy.joules() as f64)))
}

pub fn format_settings_cell(settings: GpuSettings) -> String {
    format_cell(Some(settings.to_string()).filter(|text| !text.is_empty()))
}

fn render_truncated(headings: &[&str], mut rows: Vec<Vec<String>>, lists_all: bool) -> String {
    if lists_all || rows.len() <= MAX_ROWS {
        return format_table(headings, rows);
    }
    let hidden_count = rows.split_off(MAX_ROWS).len();
    format!(
        "{}\n... and {hidden_count} more; --detail lists all",
        format_table(headings, rows)
    )
}

/// A truncated table has the runs with the most energy, still in their order.
pub fn render_runs(summary: &JobSummary, lists_all: bool) -> String {
    let mut runs: Vec<(usize, &Run)> = summary.iter_runs().enumerate().collect();
    if !lists_all && runs.len() > MAX_ROWS {
        runs.sort_by_key(|(_, run)| Reverse(run.energy_j()));
        runs[..MAX_ROWS].sort_by_key(|&(index, _)| index);
    }
    let to_row = |&(_, run): &(usize, &Run)| {
        let record = run.record();
        vec![
            run.row.id.clone(),
            run.row.state.clone(),
            format_duration(run.elapsed),
            format_cell(record.map(|record| &record.profile)),
            format_cell(record.map(|record| record.gpus).or(run.gpu_count())),
            format_cell(run.energy_j().map(|joules| format_kwh(joules as f64))),
            format_cell(
                run.compute_power_sample()
                    .and_then(|power| power.compute_mean_watts()),
            ),
            record.map_or("no record".into(), |record| record.status.to_string()),
        ]
    };
    let headings = [
        "Run", "State", ">Time", "Profile", ">GPUs", ">kWh", ">W/GPU", "Status",
    ];
    render_truncated(&headings, runs.iter().map(to_row).collect(), lists_all)
}

/// `None` for a run that had one profile and one set of settings throughout.
pub fn render_segments(run: &Run) -> Option<String> {
    let segments = &run.record()?.segments;
    let total_ms: f64 = segments.iter().map(|segment| segment.gpu_ms as f64).sum();
    let to_row = |segment: &UsageSegment| {
        vec![
            segment.profile.clone(),
            format!("{:.0}%", 100.0 * segment.gpu_ms as f64 / total_ms.max(1.0)),
            format_energy_cell(segment.energy),
            format_cell(
                segment
                    .energy
                    .and_then(|energy| energy.mean_watts(segment.gpu_ms)),
            ),
            format_settings_cell(segment.settings),
        ]
    };
    let headings = ["Ran under", ">GPU time", ">kWh", ">W/GPU", "In force"];
    (segments.len() > 1).then(|| format_table(&headings, segments.iter().map(to_row)))
}

fn render_nodes(nodes: &[NodeRecord], lists_all: bool) -> String {
    let to_row = |node: &NodeRecord| {
        vec![
            node.node.clone(),
            node.gpus.len().to_string(),
            format_energy_cell(node.energy()),
            node.all_flags().to_string(),
        ]
    };
    let rows = nodes.iter().map(to_row).collect();
    render_truncated(&["Node", ">GPUs", ">kWh", "Status"], rows, lists_all)
}

fn render_gpus(nodes: &[NodeRecord], lists_all: bool) -> String {
    let mut rows = Vec::new();
    for node in nodes {
        let format_percent =
            |ms| format_cell(compute_time_percent(ms, node).map(|percent| format!("{percent}%")));
        rows.extend(node.gpus.iter().map(|gpu| {
            vec![
                node.node.clone(),
                gpu.id.to_string(),
                format_energy_cell(gpu.energy),
                format_cell(compute_gpu_watts(node, gpu)),
                format_cell(gpu.effective.limit),
                format_percent(gpu.throttled.power_cap_ms),
                format_percent(gpu.throttled.thermal_ms),
                format_cell(gpu.celsius.map(|celsius| format!("{celsius} C"))),
                format!("{}{}", gpu.status, if gpu.idle { ", idle" } else { "" }),
            ]
        }));
    }
    let headings = [
        "Node", ">GPU", ">kWh", ">Mean W", ">Limit", ">Capped", ">Heat", ">At end", "Status",
    ];
    render_truncated(&headings, rows, lists_all)
}

fn render_steps(steps: Vec<StepUsage>, lists_all: bool) -> String {
    let to_row = |step: StepUsage| {
        vec![
            match step.count {
                0 | 1 => step.id.to_string(),
                count => format!("{} and {} more", step.id, count - 1),
            },
            step.profile,
            step.gpus.to_string(),
            format_duration(SignedDuration::from_millis(step.duration_ms as i64)),
            format_energy_cell(step.energy),
            format_settings_cell(step.effective),
            step.status.to_string(),
        ]
    };
    let headings = [
        "Step", "Profile", ">GPUs", ">Time", ">kWh", "In force", "Status",
    ];
    render_truncated(
        &headings,
        steps.into_iter().map(to_row).collect(),
        lists_all,
    )
}

pub fn render_detail(job_run: &JobRun, site: &Site, lists_all: bool) -> Vec<String> {
    let (nodes, steps) = (&job_run.node_records, job_run.sum_steps(site));
    let tables = [
        (nodes.len() > 1).then(|| render_nodes(nodes, lists_all)),
        (!nodes.is_empty()).then(|| render_gpus(nodes, lists_all)),
        (!steps.is_empty()).then(|| render_steps(steps, lists_all)),
    ];
    tables.into_iter().flatten().collect()
}
