//! The budget's status as text.

use std::collections::BTreeMap;

use gpupower_base::text::format_count;
use gpupower_budget::{GroupSummary, NodeState, NodeSummary};
use gpupower_config::Config;
use gpupower_node::budget::{BudgetStatus, ScheduledBudget};
use gpupower_slurm::hostlist;
use jiff::Timestamp;
use jiff::tz::TimeZone;

use crate::admin::{format_total_watts, format_watts_cell};
use crate::output::{format_table, replace_control_characters};

fn format_headline(status: &BudgetStatus) -> String {
    let summary = &status.summary;
    let scope = format!(
        "partition {}, coordinated by {}",
        status.partitions.join(","),
        status.coordinator
    );
    if summary.nodes.is_empty() && !status.in_force {
        return format!(
            "NOT IN FORCE: the ledger is lost, and the last allocation holds until Slurm lists the nodes of {scope}"
        );
    }
    let Some(budget_w) = status.budget_w else {
        return match status.schedule.is_empty() {
            true => {
                "the budget is cleared; these nodes are released as soon as they answer".to_owned()
            }
            false => format!("no budget applies yet on {scope}"),
        };
    };
    let mut text = format!(
        "budget {} on {scope}\nallocated {} on {}; draw {}",
        format_total_watts(budget_w),
        format_total_watts(summary.allocated_w),
        format_count(
            summary.nodes.iter().filter(|node| !node.is_leaving).count(),
            "node"
        ),
        summary
            .draw_w
            .map_or("unknown".to_owned(), format_total_watts),
    );
    if !status.in_force {
        text += &format!(
            "\nNOT IN FORCE: the limits may exceed the budget by {}; the boards' minimums add up to {}",
            format_total_watts(summary.allocated_w - budget_w),
            format_total_watts(summary.minimum_w),
        );
    }
    text
}

fn format_entry(entry: &ScheduledBudget, zone: &TimeZone) -> String {
    let format_time = |time: Timestamp| {
        time.to_zoned_datetime(zone.clone())
            .strftime("%F %T %Z")
            .to_string()
    };
    let end = entry.end.map(|end| format!(" until {}", format_time(end)));
    format!(
        "schedule: {} from {}{}",
        format_total_watts(entry.budget_w),
        format_time(entry.start),
        end.unwrap_or_default()
    )
}

fn format_jobs(status: &BudgetStatus) -> String {
    let build_row = |name: String, usage: &GroupSummary, shares: [Option<f64>; 2]| {
        let per_gpu = usage.allocated_w / usage.gpu_count as f64;
        let watts = [Some(usage.allocated_w), Some(per_gpu), usage.draw_w]
            .into_iter()
            .chain(shares);
        [name, usage.gpu_count.to_string()]
            .into_iter()
            .chain(watts.map(format_watts_cell))
            .collect()
    };
    let jobs = (status.summary.jobs.iter()).map(|job| {
        build_row(
            job.job.to_string(),
            &job.usage,
            [Some(job.guaranteed_w), Some(job.requested_w)],
        )
    });
    let idle = &status.summary.idle;
    let idle = (idle.gpu_count > 0).then(|| build_row("idle".to_owned(), idle, [None; 2]));
    let headings = [
        "JOB",
        ">GPUS",
        ">ALLOCATED",
        ">PER GPU",
        ">DRAW",
        ">GUARANTEED",
        ">REQUESTED",
    ];
    format_table(&headings, jobs.chain(idle))
}

/// `None` for a node that needs no attention.
fn describe_node(node: &NodeSummary) -> Option<String> {
    let state = match node.state {
        NodeState::Responsive if node.failures.is_empty() && !node.is_leaving => return None,
        NodeState::Responsive => "answering",
        NodeState::Silent if node.is_limited_out_of_band => "silent, limited by its BMC",
        NodeState::Silent => "silent",
        NodeState::Failing => "cannot store its allocation",
        NodeState::NotEnforcing => "not in mode \"enforce\"",
        NodeState::TakenOver => "taken over by another coordinator",
    };
    let count = match node.is_leaving {
        true => "not yet released".to_owned(),
        false => format!(
            "counted at {} per node",
            format_total_watts(node.allocated_w)
        ),
    };
    let causes: String = node
        .failures
        .iter()
        .map(|failure| format!("; {failure}"))
        .collect();
    Some(replace_control_characters(&format!(
        "{state}, {count}{causes}"
    )))
}

pub fn format_status(status: &BudgetStatus, config: &Config) -> String {
    let zone = config.time_zone().cloned().unwrap_or_else(TimeZone::system);
    let mut lines = vec![format_headline(status)];
    let is_constant = matches!(&status.schedule[..], [entry] if entry.end.is_none() && Some(entry.budget_w) == status.budget_w);
    lines.extend(
        (status.schedule.iter().filter(|_| !is_constant)).map(|entry| format_entry(entry, &zone)),
    );
    let windows = config
        .open_windows(status.updated)
        .filter(|window| window.budget.is_some());
    lines.extend(windows.map(|window| format!("open window: {}", window.describe())));
    if !status.schedule.is_empty() {
        lines.push(format_jobs(status));
    }
    let mut groups = BTreeMap::<String, Vec<&str>>::new();
    for node in &status.summary.nodes {
        if let Some(description) = describe_node(node) {
            groups.entry(description).or_default().push(&node.node);
        }
    }
    lines.extend(
        groups
            .into_iter()
            .map(|(description, names)| format!("{}: {description}", hostlist::fold(names))),
    );
    lines.join("\n")
}
