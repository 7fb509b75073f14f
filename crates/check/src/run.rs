//! Running the checks on this host, or on many nodes.

use std::collections::BTreeSet;
use std::io;

use gpupower_node::Node;
use gpupower_node::cluster::{ClusterError, NodeResults, RemoteOptions, query_nodes};
use gpupower_protocol::Hook;
use gpupower_slurm::Slurm;

use crate::files::check_files;
use crate::node::check_node;
use crate::request::{CheckReport, CheckRequest};

/// The two files, and then this host.
pub fn run_checks(hook: &Hook, slurm: &Slurm, request: &CheckRequest) -> io::Result<CheckReport> {
    let mut report = CheckReport::default();
    match check_files(&hook.config, &mut report.findings) {
        _ if request.is_files_only => {}
        Some(config) => {
            let node = Node::open_read_only(hook.clone())?;
            check_node(&node, &config, slurm, request, &mut report);
        }
        None => report.findings.add_warning(
            "node",
            "the node is not checked while gpupower.toml has an error",
            "correct it and run gpupower check again",
        ),
    }
    Ok(report)
}

/// Only one of `nodes` checks the shared services, since a query from each would flood them.
pub fn check_nodes(
    options: &RemoteOptions,
    nodes: &BTreeSet<String>,
    request: &CheckRequest,
) -> Result<NodeResults<CheckReport>, ClusterError> {
    let node_request = CheckRequest {
        skips_shared_services: true,
        ..request.clone()
    };
    let mut results = query_nodes(options, nodes, &node_request)?;
    let has_gpus = |report: &CheckReport| report.totals.gpu_count > 0;
    let candidates = results.iter().filter_map(|(node, result)| {
        let report = result.as_ref().ok()?;
        Some((!has_gpus(report), node.clone()))
    });
    if !request.is_files_only
        && !request.skips_shared_services
        && let Some((_, node)) = candidates.min()
    {
        results.extend(query_nodes(options, &BTreeSet::from([node]), request)?);
    }
    Ok(results)
}
