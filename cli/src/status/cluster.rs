//! The status of many nodes, with one row for nodes that are equal.

use gpupower_node::cluster::NodeResults;
use gpupower_node::status::{PowerTotals, Snapshot};
use gpupower_slurm::hostlist;

use crate::admin::{format_total_watts, format_watts_cell, list_node_errors};
use crate::cluster::{format_summary, group_by_key, list_answers};
use crate::output::{self, format_cell};

/// What nodes must share to be in one row. Their jobs and power draw may differ.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct RowKey {
    boards: String,
    mode: String,
    site_limit: String,
}

impl From<&Snapshot> for RowKey {
    fn from(snapshot: &Snapshot) -> Self {
        let names = snapshot.gpus.iter().map(|gpu| {
            let name = gpu.name.as_deref().unwrap_or("unknown");
            (name.trim_start_matches("NVIDIA "), ())
        });
        let boards = group_by_key(names).into_iter();
        let boards = boards.map(|(name, gpus)| format!("{} x {name}", gpus.len()));
        let limit = snapshot
            .site_limit
            .as_ref()
            .map(|limit| match limit.total_w {
                Some(watts) => format!("{} per node", format_total_watts(watts)),
                None => limit.value.clone(),
            });
        let window_limit = snapshot.window_limit.clone();
        Self {
            boards: boards.collect::<Vec<_>>().join(", "),
            mode: snapshot.mode.clone(),
            site_limit: format_cell(window_limit.or(limit)),
        }
    }
}

fn format_row((key, nodes): (RowKey, Vec<(&str, &Snapshot)>)) -> Vec<String> {
    let list_gpus = || nodes.iter().flat_map(|(_, snapshot)| &snapshot.gpus);
    let totals: PowerTotals = list_gpus().map(PowerTotals::from).sum();
    let busy_count = list_gpus().filter(|gpu| gpu.owner.is_some()).count();
    let list_limits = || list_gpus().filter_map(|gpu| PowerTotals::from(gpu).enforced_limit_w);
    let limit_range = match (
        list_limits().reduce(f64::min),
        list_limits().reduce(f64::max),
    ) {
        (Some(lowest), Some(highest)) if lowest < highest => format!("{lowest:.0}-{highest:.0} W"),
        (lowest, _) => format_watts_cell(lowest),
    };
    vec![
        hostlist::fold(nodes.iter().map(|(node, _)| *node)),
        key.boards,
        key.mode,
        key.site_limit,
        format!("{busy_count}/{}", totals.gpu_count),
        limit_range,
        format_cell(totals.enforced_limit_w.map(format_total_watts)),
        format_cell(totals.power_w.map(format_total_watts)),
    ]
}

fn list_problems(snapshot: &Snapshot) -> Vec<String> {
    let mut problems = list_node_errors(snapshot);
    for gpu in &snapshot.gpus {
        let drifts = gpu.drift.iter().map(|drift| format!("drift: {drift}"));
        let texts = gpu.error.iter().cloned().chain(drifts);
        problems.extend(texts.map(|text| format!("GPU {}: {text}", gpu.index)));
    }
    problems
}

pub fn format_results(results: &NodeResults<Snapshot>, totals: PowerTotals) -> String {
    let mut sections = Vec::new();
    let groups = group_by_key(list_answers(results).map(|answer| (RowKey::from(answer.1), answer)));
    if !groups.is_empty() {
        let headings = [
            "NODES",
            "BOARDS",
            "MODE",
            "SITE LIMIT",
            ">GPUS IN JOBS",
            ">LIMIT PER GPU",
            ">LIMITS",
            ">POWER",
        ];
        sections.push(output::format_table(
            &headings,
            groups.into_iter().map(format_row),
        ));
    }
    let problems = group_by_key(results.iter().flat_map(|(node, result)| {
        let problems = match result {
            Ok(snapshot) => list_problems(snapshot),
            Err(failure) => vec![failure.to_string()],
        };
        problems.into_iter().map(|problem| (problem, node.as_str()))
    }));
    if !problems.is_empty() {
        let rows = (problems.into_iter()).map(|(text, nodes)| vec![hostlist::fold(nodes), text]);
        sections.push(output::format_table(&["NODES", "PROBLEM"], rows));
    }
    sections.push(format_summary(results, totals));
    sections.join("\n\n")
}
