//! `--out-of-band`.

use std::process::ExitCode;

use anyhow::ensure;
use gpupower_config::Config;
use gpupower_redfish::{Action, BmcFleet, NodeReport, StateStore};
use indicatif::ProgressBar;

use super::render::print_reports;
use super::request::Request;
use super::scheduler::start_scheduler;
use crate::admin::{get_exit_code, print_error, require_root};
use crate::cluster::ClusterArgs;
use crate::context::Context;

/// Runs `action` on the BMCs of `nodes`, with a progress bar on a terminal.
pub(super) fn perform_action(
    (context, config): (&Context, &Config),
    action: &Action,
    nodes: Vec<String>,
    is_dry_run: bool,
) -> anyhow::Result<Vec<NodeReport>> {
    let fleet = BmcFleet::open(config)?.with_dry_run(is_dry_run);
    gpupower_node::log_to_syslog();
    let _scheduler = (!is_dry_run)
        .then(|| start_scheduler(context, config))
        .transpose()?;
    let progress = ProgressBar::new(nodes.len() as u64);
    let reports = fleet.perform(action, nodes, || progress.inc(1));
    progress.finish_and_clear();
    Ok(reports)
}

pub fn run(
    context: &Context,
    cluster: &ClusterArgs,
    request: &Request,
) -> anyhow::Result<ExitCode> {
    let (action, is_dry_run) = (&request.action, request.is_dry_run);
    require_root("limit --out-of-band")?;
    let config = context.settings()?;
    let nodes = match action {
        _ if cluster.is_remote() => Vec::from_iter(cluster.list_nodes(context)?),
        Action::Show => StateStore::open_read_only(&config.state_dir).list_all_nodes(),
        _ => Vec::new(),
    };
    let is_listing = matches!(action, Action::Show) && !cluster.is_remote();
    ensure!(
        is_listing || !nodes.is_empty(),
        "--out-of-band needs --partition or --nodes"
    );
    let reports = perform_action((context, &config), action, nodes, is_dry_run)?;
    if let Some(error) = config.errors().first() {
        print_error(format_args!(
            "warning: {error} (continuing with the last valid values)"
        ));
    }
    // The scheduler needs the [bmc] table until the last limit has ended.
    if let Err(error) = config.save_last_valid() {
        print_error(format_args!("warning: {error}"));
    }
    print_reports(context.format, &reports, is_dry_run)?;
    Ok(get_exit_code(reports.iter().all(|report| report.confirmed)))
}
