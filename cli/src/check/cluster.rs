//! The findings of many nodes, with each finding once.

use gpupower_check::{CheckReport, Finding, Level};
use gpupower_node::cluster::NodeResults;
use gpupower_node::status::PowerTotals;
use gpupower_slurm::hostlist;

use super::text::{format_counts, get_level_name};
use crate::cluster::{format_summary, group_by_key, list_answers};
use crate::output;

fn describe_finding(finding: &Finding) -> String {
    match (&finding.file, finding.line) {
        (Some(file), Some(line)) => format!("{file}:{line}: {}", finding.message),
        (Some(file), None) => format!("{file}: {}", finding.message),
        (None, _) => finding.message.clone(),
    }
}

/// The errors come last, where they stay on the screen.
pub fn format_results(results: &NodeResults<CheckReport>, totals: PowerTotals) -> String {
    let findings = list_answers(results).flat_map(|(node, report)| {
        report.findings.0.iter().map(move |finding| {
            let (topic, remedy) = (finding.topic.as_str(), finding.remedy.as_deref());
            (
                (finding.level, topic, describe_finding(finding), remedy),
                node,
            )
        })
    });
    let failures = results.iter().filter_map(|(node, result)| {
        let message = result.as_ref().err()?.to_string();
        Some(((Level::Error, "node", message, None), node.as_str()))
    });
    let groups = group_by_key(findings.chain(failures));
    let counts = format_counts(|level| groups.keys().filter(|key| key.0 == level).count());
    let mut rows = Vec::new();
    for ((level, topic, message, remedy), nodes) in groups {
        let level = get_level_name(level).to_owned();
        rows.push(vec![
            hostlist::fold(nodes),
            level,
            topic.to_owned(),
            message,
        ]);
        rows.extend(
            remedy
                .map(|remedy| [vec![String::new(); 3], vec![format!("remedy: {remedy}")]].concat()),
        );
    }
    let table = output::format_table(&["NODES", "LEVEL", "TOPIC", "FINDING"], rows);
    format!("{table}\n\n{}\n{counts}", format_summary(results, totals))
}
