//! Printing the result of a limit action.

use gpupower_base::text::format_count;
use gpupower_node::limit::{GpuLimitReport, LimitReport, NodeReply};
use gpupower_node::status::LimitState;
use gpupower_slurm::hostlist;
use jiff::SignedDuration;

use crate::admin::{format_total_watts, format_watts_cell, print_error};
use crate::cluster::group_by_key;
use crate::output::{self, Format, format_cell};

const LIMIT_HEADINGS: [&str; 4] = ["NAME", "STATE", "LIMIT", "PERIOD"];
/// End times that are this close are shown as one.
const MAX_END_DIFFERENCE: SignedDuration = SignedDuration::from_mins(1);

/// With `node_count`, a total is spelled out for one node and for all.
fn describe_value(limit: &LimitState, node_count: Option<usize>) -> String {
    match limit.total_w.zip(node_count) {
        Some((watts, node_count)) => format!(
            "{} per node, {} over {}",
            format_total_watts(watts),
            format_total_watts(watts * node_count as f64),
            format_count(node_count, "node")
        ),
        None => limit.value.clone(),
    }
}

/// What holds the GPUs now.
fn summarize_report(report: &LimitReport, node_count: Option<usize>) -> String {
    let describe = |limit: &LimitState| {
        format!(
            "{} {}",
            describe_value(limit, node_count),
            limit.describe_period()
        )
    };
    let window_limit = report.window_limit.as_ref();
    let window_limit = window_limit.map(|limit| format!("{limit} by an open window"));
    match window_limit.or(report.limit.as_ref().map(describe)) {
        Some(limit) if report.dry_run => format!("would be limited to {limit}"),
        Some(limit) if report.confirmed => format!("limited to {limit}"),
        Some(limit) => format!("the site limit of {limit} is not confirmed"),
        None => match (report.limits.first().map(describe), report.dry_run) {
            (Some(limit), true) => format!("would be limited to {limit}"),
            (Some(limit), false) => format!("will be limited to {limit}"),
            (None, true) => "would have no site limit".to_owned(),
            (None, false) => "no site limit".to_owned(),
        },
    }
}

/// The summary says everything about a node's only limit, except for its name.
fn needs_limit_table(report: &LimitReport) -> bool {
    let is_summarized =
        |limit: &LimitState| limit.name.is_default() && report.window_limit.is_none();
    !report.limits.iter().all(is_summarized) || report.limits.len() > 1
}

fn format_limit_row(limit: &LimitState, node_count: Option<usize>) -> Vec<String> {
    vec![
        limit.name.to_string(),
        (if limit.active { "active" } else { "coming" }).to_owned(),
        describe_value(limit, node_count),
        limit.describe_period(),
    ]
}

pub fn print_report(report: &LimitReport) -> std::io::Result<()> {
    let summary = summarize_report(report, None);
    output::print(format_args!("{}: {summary}", report.node))?;
    for window in &report.windows {
        output::print(format_args!("open window: {window}"))?;
    }
    if needs_limit_table(report) {
        let rows = report
            .limits
            .iter()
            .map(|limit| format_limit_row(limit, None));
        output::print(format_args!(
            "\n{}\n",
            output::format_table(&LIMIT_HEADINGS, rows)
        ))?;
    }
    let format_row = |gpu: &GpuLimitReport| {
        vec![
            gpu.index.to_string(),
            format_cell(gpu.job),
            format_watts_cell(gpu.site_limit_w),
            format_watts_cell(gpu.limit_w),
        ]
    };
    if !report.gpus.is_empty() {
        output::print(output::format_table(
            &[">GPU", ">JOB", ">SITE LIMIT", ">LIMIT NOW"],
            report.gpus.iter().map(format_row),
        ))?;
    }
    for warning in &report.warnings {
        print_error(format_args!("warning: {warning}"));
    }
    report.failures.iter().for_each(print_error);
    Ok(())
}

/// Nodes get a request moments apart, so `--for` ends at slightly different times. This gives
/// all nodes the latest end of each limit, so that they fold into one row.
fn unify_end_times(replies: &mut [NodeReply]) {
    let get_key = |limit: &LimitState| (limit.name.to_string(), limit.value.clone(), limit.active);
    let reports = replies.iter_mut().filter_map(|reply| reply.answer.as_mut());
    let limits = reports.flat_map(|report| report.limits.iter_mut().chain(&mut report.limit));
    for limits in group_by_key(limits.map(|limit| (get_key(limit), limit))).into_values() {
        let latest = limits.iter().filter_map(|limit| limit.until).max();
        for (until, latest) in limits
            .into_iter()
            .filter_map(|limit| limit.until.as_mut().zip(latest))
        {
            if latest.duration_since(*until) <= MAX_END_DIFFERENCE {
                *until = latest;
            }
        }
    }
}

fn format_result_table(replies: &[NodeReply]) -> String {
    let describe = |reply: &NodeReply, node_count| {
        let summarize = |report| summarize_report(report, Some(node_count));
        let detail = reply.error.clone().or(reply.answer.as_ref().map(summarize));
        let note = if reply.queued {
            "; queued until the node returns"
        } else {
            ""
        };
        let bmc = (reply.out_of_band.as_ref()).map(|text| format!("; through its BMC: {text}"));
        detail.unwrap_or_default() + note + &bmc.unwrap_or_default()
    };
    let keyed = replies
        .iter()
        .map(|reply| ((!reply.confirmed, describe(reply, 1)), reply));
    let rows = group_by_key(keyed).into_values().map(|group| {
        let result = if group[0].confirmed {
            "confirmed"
        } else {
            "unconfirmed"
        };
        let nodes = hostlist::fold(group.iter().map(|reply| reply.node.as_str()));
        vec![nodes, result.to_owned(), describe(group[0], group.len())]
    });
    output::format_table(&["NODES", "RESULT", "DETAIL"], rows)
}

fn format_cluster_limit_table(reports: &[(&str, &LimitReport)]) -> String {
    let keyed = reports.iter().flat_map(|&(node, report)| {
        report.limits.iter().map(move |limit| {
            let start = (!limit.active).then_some(limit.since);
            ((start, format_limit_row(limit, None)), (node, limit))
        })
    });
    let rows = group_by_key(keyed).into_values().map(|group| {
        let nodes = hostlist::fold(group.iter().map(|(node, _)| *node));
        [vec![nodes], format_limit_row(group[0].1, Some(group.len()))].concat()
    });
    output::format_table(&[&["NODES"], &LIMIT_HEADINGS[..]].concat(), rows)
}

/// The most that the GPUs' site limits allow, if every GPU has one.
fn sum_site_limits(reports: &[(&str, &LimitReport)]) -> Option<f64> {
    let gpus = reports.iter().flat_map(|(_, report)| &report.gpus);
    let total: Option<f64> = gpus.map(|gpu| gpu.site_limit_w).sum();
    total.filter(|&watts| watts > 0.0)
}

pub fn print_replies(format: Format, replies: &mut [NodeReply]) -> std::io::Result<()> {
    if format != Format::Json {
        unify_end_times(replies);
    }
    let list_nodes = |confirmed: bool| -> Vec<&str> {
        let selected = replies.iter().filter(|reply| reply.confirmed == confirmed);
        selected.map(|reply| reply.node.as_str()).collect()
    };
    let (confirmed, unconfirmed) = (list_nodes(true), list_nodes(false));
    if format == Format::Json {
        return output::print_json(&serde_json::json!({
            "confirmed": confirmed,
            "unconfirmed": unconfirmed,
            "nodes": replies,
        }));
    }
    let reports: Vec<_> = (replies.iter())
        .filter_map(|reply| Some((reply.node.as_str(), reply.answer.as_ref()?)))
        .collect();
    output::print(format_result_table(replies))?;
    if reports.iter().any(|(_, report)| needs_limit_table(report)) {
        output::print(format_args!("\n{}\n", format_cluster_limit_table(&reports)))?;
    }
    if let Some(watts) = sum_site_limits(&reports) {
        let (total, nodes) = (
            format_total_watts(watts),
            format_count(reports.len(), "node"),
        );
        output::print(format_args!(
            "the site limits add up to {total} over {nodes}"
        ))?;
    }
    let warnings = (reports.iter())
        .flat_map(|&(node, report)| report.warnings.iter().map(move |warning| (warning, node)));
    for (warning, nodes) in group_by_key(warnings) {
        print_error(format_args!(
            "warning: {}: {warning}",
            hostlist::fold(nodes)
        ));
    }
    let all = format_count(replies.len(), "node");
    let mut last = format!("{} of {all} confirmed", confirmed.len());
    if !unconfirmed.is_empty() {
        last += &format!("; unconfirmed: {}", hostlist::fold(unconfirmed));
    }
    output::print(last)
}
