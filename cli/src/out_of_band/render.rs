//! Printing what the BMCs answered.

use std::collections::BTreeSet;
use std::io;

use gpupower_base::text::format_count;
use gpupower_redfish::{GpuReport, NodeReport};
use gpupower_slurm::hostlist;

use crate::admin::format_watts_cell;
use crate::cluster::group_by_key;
use crate::output::{self, Format, format_cell};

pub(super) fn describe_report(report: &NodeReport, is_dry_run: bool) -> String {
    if !report.confirmed {
        let note = if report.retrying {
            "; this host keeps trying"
        } else {
            ""
        };
        return report.failures.join("; ") + note;
    }
    let limits = Vec::from_iter(report.limits.iter().map(ToString::to_string)).join(", ");
    let mut text = match (limits.is_empty(), is_dry_run) {
        (true, false) => "no limit from this host".to_owned(),
        (true, true) => "would have no limit from this host".to_owned(),
        (false, false) => limits,
        (false, true) => format!("would have {limits}"),
    };
    let other_requests =
        BTreeSet::from_iter(report.gpus.iter().filter_map(|gpu| gpu.other_request_w));
    if !other_requests.is_empty() {
        let watts = Vec::from_iter(other_requests.iter().map(|watts| format!("{watts} W")));
        text += &format!("; another client requests {}", watts.join(" or "));
    }
    text
}

fn format_gpu_table(gpus: &[GpuReport]) -> String {
    let format_row = |gpu: &GpuReport| {
        let limits = [gpu.site_limit_w, gpu.other_request_w, gpu.limit_w];
        let profiles = gpu
            .workload_profiles
            .as_ref()
            .filter(|names| !names.is_empty());
        let mut row = vec![gpu.id.clone()];
        row.extend(limits.map(|watts| format_watts_cell(watts.map(f64::from))));
        row.push(format_cell(profiles.map(|names| names.join("+"))));
        row
    };
    let headings = [
        "GPU",
        ">SITE LIMIT",
        ">OTHER CLIENT",
        ">LIMIT NOW",
        "WORKLOAD PROFILES",
    ];
    output::format_table(&headings, gpus.iter().map(format_row))
}

pub(super) fn print_reports(
    format: Format,
    reports: &[NodeReport],
    is_dry_run: bool,
) -> io::Result<()> {
    let list_nodes = |confirmed: bool| {
        let selected = reports
            .iter()
            .filter(|report| report.confirmed == confirmed);
        Vec::from_iter(selected.map(|report| report.node.as_str()))
    };
    let (confirmed, unconfirmed) = (list_nodes(true), list_nodes(false));
    if format == Format::Json {
        return output::print_json(&serde_json::json!({
            "dry_run": is_dry_run,
            "confirmed": confirmed,
            "unconfirmed": unconfirmed,
            "nodes": reports,
        }));
    }
    if reports.is_empty() {
        return output::print("this host has set no out-of-band limit");
    }
    let keyed = reports.iter().map(|report| {
        let result = if report.confirmed {
            "confirmed"
        } else {
            "unconfirmed"
        };
        (
            (result, describe_report(report, is_dry_run)),
            report.node.as_str(),
        )
    });
    let rows = group_by_key(keyed).into_iter();
    let rows = rows
        .map(|((result, detail), nodes)| vec![hostlist::fold(nodes), result.to_owned(), detail]);
    output::print(output::format_table(&["NODES", "RESULT", "DETAIL"], rows))?;
    if let [report] = reports
        && !report.gpus.is_empty()
    {
        output::print(format_args!("\n{}\n", format_gpu_table(&report.gpus)))?;
    }
    let mut line = format!(
        "{} of {} confirmed",
        confirmed.len(),
        format_count(reports.len(), "node")
    );
    if !unconfirmed.is_empty() {
        line += &format!("; unconfirmed: {}", hostlist::fold(unconfirmed));
    }
    output::print(line)
}
