//! `gpupower limit`: ceilings on every GPU of a node, or of many.

mod render;

use std::process::ExitCode;

use anyhow::{Context as _, anyhow};
use gpupower_node::NodeError;
use gpupower_node::limit::{
    LimitAction, LimitError, LimitPeriod, LimitRequest, perform_limit_action, run_on_nodes,
};
use gpupower_node::site::LimitName;
use gpupower_profiles::Power;

use crate::admin::{self, get_exit_code, print_error};
use crate::cluster::ClusterArgs;
use crate::context::Context;
use crate::out_of_band;
use crate::output::{self, Format};
use crate::period::PeriodArgs;

/// Hold every GPU of this node, or of many nodes, under site limits
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower limit set 60% --for 2h
  gpupower limit set 4kW --total --dry-run
  gpupower limit set 450W --partition gpu
  gpupower limit show --nodes 'gpu[01-16]'
  gpupower limit clear

Exit status: 0 confirmed on every GPU; 1 refused, or not confirmed somewhere; 2 wrong usage.")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    cluster: ClusterArgs,
    /// Go through each node's BMC, as [bmc] in gpupower.toml describes (root only)
    #[arg(long, global = true, help_heading = "Across the cluster")]
    #[arg(conflicts_with_all = ["via", "remote_program", "fanout", "timeout"])]
    out_of_band: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Add a limit, or replace the one of the same name (root only)
    #[command(after_help = "Examples:
  gpupower limit set 60%
  gpupower limit set 450W --for '1h 30m'
  gpupower limit set 50% --name grid --at 17:00 --until 19:00
  gpupower limit set 4kW --total --partition gpu
  gpupower limit set 60% --out-of-band --nodes 'gpu[01-16]'
  gpupower limit set --workload-profile max-q --out-of-band --partition gpu

The lowest of all active limits, a job's profile and the GPU's baseline wins.")]
    Set(SetArgs),
    /// Lift one limit, or all: each GPU goes to what lies beneath (root only)
    #[command(after_help = "Examples:
  gpupower limit clear --name grid
  gpupower limit clear --now --partition gpu")]
    Clear {
        /// Lift only this limit [default: every limit, active or coming]
        #[arg(long)]
        name: Option<LimitName>,
        /// Step up at once, without the ramp in gpupower.toml
        #[arg(long)]
        now: bool,
        /// Say what would be lifted, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Show the active and coming limits, and whether each GPU is under them
    #[command(after_help = "Examples:
  gpupower limit show
  gpupower limit show --partition gpu --format json")]
    Show,
}

#[derive(clap::Args)]
struct SetArgs {
    /// For each GPU: watts, or a percentage of the board's default limit
    #[arg(required_unless_present = "workload_profiles")]
    value: Option<Power>,
    /// With --out-of-band: request these workload profiles, by the BMC's names for them
    #[arg(long = "workload-profile", value_name = "NAMES", value_delimiter = ',')]
    workload_profiles: Vec<String>,
    /// The name by which to replace or clear it [default: "default", or a new name for a timed limit]
    #[arg(long)]
    name: Option<LimitName>,
    #[command(flatten)]
    period: PeriodArgs,
    /// VALUE is for all of a node's GPUs together
    #[arg(long, requires = "value")]
    total: bool,
    /// Say what each GPU would get, and change nothing
    #[arg(long)]
    dry_run: bool,
}

fn resolve_name_and_period(
    context: &Context,
    args: &SetArgs,
) -> anyhow::Result<(LimitName, LimitPeriod)> {
    let period = args.period.resolve(context)?;
    let name = match &args.name {
        Some(name) => name.clone(),
        None if period.start.is_some() || period.end.is_some() => LimitName::generate(),
        // Workload profiles alone must not replace the default limit.
        None if args.value.is_none() => "profiles".parse()?,
        None => LimitName::default(),
    };
    Ok((name, period))
}

fn build_request(context: &Context, args: SetArgs) -> anyhow::Result<LimitRequest> {
    let value = args.value.filter(|_| args.workload_profiles.is_empty());
    let value = value.context("--workload-profile needs --out-of-band")?;
    let (name, LimitPeriod { start, end }) = resolve_name_and_period(context, &args)?;
    Ok(LimitRequest {
        name,
        value,
        is_total: args.total,
        start,
        end,
    })
}

fn build_action(context: &Context, action: Action) -> anyhow::Result<LimitAction> {
    Ok(match action {
        Action::Set(args) => LimitAction::Set {
            is_dry_run: args.dry_run,
            request: build_request(context, args)?,
        },
        Action::Clear { name, now, dry_run } => LimitAction::Clear {
            name,
            skips_ramp: now,
            is_dry_run: dry_run,
        },
        Action::Show => LimitAction::Show,
    })
}

fn run_locally(context: &Context, action: &LimitAction) -> anyhow::Result<ExitCode> {
    let node = if action.is_read_only() {
        context.open_node_read_only()?
    } else {
        admin::require_root(&format!("limit {}", action.get_name()))?;
        context.open_node()?
    };
    if let Some(warning) = admin::describe_config_error(&node) {
        print_error(format_args!("warning: {warning}"));
    }
    let report = perform_limit_action(&node, action).map_err(|error| match error {
        LimitError::Node(NodeError::NoGpus | NodeError::Device(_)) => {
            anyhow!("{error}; {}", admin::CLUSTER_HINT)
        }
        error => error.into(),
    })?;
    match context.format {
        Format::Json => output::print_json(&report)?,
        _ => render::print_report(&report)?,
    }
    Ok(get_exit_code(report.confirmed))
}

fn run_out_of_band(
    context: &Context,
    cluster: &ClusterArgs,
    action: Action,
) -> anyhow::Result<ExitCode> {
    let request = match action {
        Action::Set(args) => {
            let (name, period) = resolve_name_and_period(context, &args)?;
            let limit = out_of_band::build_limit(&name, period, args.value, args.total);
            out_of_band::Request::for_limit(limit, args.workload_profiles, args.dry_run)
        }
        action => out_of_band::Request::from(&build_action(context, action)?),
    };
    out_of_band::run(context, cluster, &request)
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let cluster = args.cluster;
    if args.out_of_band {
        return run_out_of_band(context, &cluster, args.action);
    }
    let action = build_action(context, args.action)?;
    if !cluster.is_remote() {
        return run_locally(context, &action);
    }
    let mut replies = cluster.run_query(context, |options, nodes| {
        run_on_nodes(options, nodes, &action)
    })?;
    out_of_band::fall_back(context, &action, &mut replies);
    render::print_replies(context.format, &mut replies)?;
    Ok(get_exit_code(replies.iter().all(|reply| reply.confirmed)))
}
