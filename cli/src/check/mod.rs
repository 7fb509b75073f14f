//! `gpupower check`: the two files, then the readiness of this node or of many.

mod cluster;
mod text;

use std::process::ExitCode;

use gpupower_check::{CheckReport, CheckRequest, Level, check_nodes, run_checks};
use gpupower_slurm::Slurm;

use crate::admin::get_exit_code;
use crate::cluster::{ClusterArgs, list_answers, print_json_results};
use crate::context::Context;
use crate::output::{self, Format};

/// Check the configuration files and whether this node, or many nodes, are ready
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower check
  gpupower check --partition gpu
  gpupower --config ./gpupower.toml check --files-only

It changes nothing, and on one node it needs no privilege. Inside a job it checks that job's GPUs.
Exit status: 0 no error, though there may be warnings; 1 an error, or a node did not answer.")]
pub struct Args {
    /// Check gpupower.toml and profiles.toml, and neither Slurm nor the GPUs
    #[arg(long)]
    files_only: bool,
    /// Leave out accounting, and whether the rules' partitions and accounts exist
    #[arg(long)]
    node_only: bool,
    /// This node's name in Slurm [default: that of the running slurmd, or from slurm.conf]
    #[arg(long, value_name = "NAME", conflicts_with_all = ["partition", "nodes"])]
    node: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

fn has_no_error(report: &CheckReport) -> bool {
    report.findings.count(Level::Error) == 0
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let request = CheckRequest {
        is_files_only: args.files_only,
        skips_shared_services: args.node_only,
        node_name: args.node,
    };
    if args.cluster.is_remote() {
        let results = (args.cluster).run_query(context, |options, nodes| {
            check_nodes(options, nodes, &request)
        })?;
        let totals = list_answers(&results)
            .map(|(_, report)| report.totals)
            .sum();
        match context.format {
            Format::Json => print_json_results(&results, totals)?,
            _ => output::print(cluster::format_results(&results, totals))?,
        }
        let mut reports = results.values();
        return Ok(get_exit_code(
            reports.all(|report| report.as_ref().is_ok_and(has_no_error)),
        ));
    }
    let report = run_checks(&context.hook(), &Slurm::from_shell(None), &request)?;
    match context.format {
        Format::Json => output::print_json(&report)?,
        _ => output::print(text::format_report(&report.findings, &report.mapping))?,
    }
    Ok(get_exit_code(has_no_error(&report)))
}
