//! `gpupower status`.

mod cluster;
mod node;

use std::process::ExitCode;

use gpupower_node::cluster::query_nodes;
use gpupower_node::status::{GpuState, PowerTotals, Snapshot, StatusRequest};

use crate::admin::{self, get_exit_code, print_error};
use crate::cluster::{ClusterArgs, list_answers, print_json_results};
use crate::context::Context;
use crate::output::{self, Format};

/// Show who holds each of this node's GPUs, its settings and any drift, or the totals of many nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower status
  gpupower status --partition gpu
  gpupower status --format json | jq '.gpus[].enforced_limit_w'

It changes nothing, and on one node it needs no privilege.
Exit status: 0 all is well; 1 a GPU has drifted, a GPU or a node does not answer, or the settings are broken.")]
pub struct Args {
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub fn run(context: &Context, Args { cluster }: Args) -> anyhow::Result<ExitCode> {
    if cluster.is_remote() {
        return run_on_cluster(context, &cluster);
    }
    let node = context.open_node_read_only()?;
    let snapshot = Snapshot::read(&node);
    if context.format == Format::Json {
        output::print_json(&snapshot)?;
    } else if snapshot.error.is_none() {
        output::print(node::format_page(&snapshot).join("\n"))?;
    }
    if let Some(error) = &snapshot.state_error {
        print_error(format_args!("warning: {error}"));
    }
    let errors = admin::list_node_errors(&snapshot);
    errors.iter().for_each(print_error);
    if snapshot.gpus.is_empty() {
        print_error(admin::CLUSTER_HINT);
    }
    Ok(get_exit_code(is_healthy(&snapshot)))
}

fn is_healthy(snapshot: &Snapshot) -> bool {
    let is_gpu_healthy = |gpu: &GpuState| gpu.error.is_none() && gpu.drift.is_empty();
    admin::list_node_errors(snapshot).is_empty() && snapshot.gpus.iter().all(is_gpu_healthy)
}

fn run_on_cluster(context: &Context, args: &ClusterArgs) -> anyhow::Result<ExitCode> {
    let results = args.run_query(context, |options, nodes| {
        query_nodes(options, nodes, &StatusRequest)
    })?;
    let gpus = list_answers(&results).flat_map(|(_, snapshot)| &snapshot.gpus);
    let totals = gpus.map(PowerTotals::from).sum();
    match context.format {
        Format::Json => print_json_results(&results, totals)?,
        _ => output::print(cluster::format_results(&results, totals))?,
    }
    let mut snapshots = results.values();
    Ok(get_exit_code(
        snapshots.all(|snapshot| snapshot.as_ref().is_ok_and(is_healthy)),
    ))
}
