//! `gpupower budget`: one power budget for the GPUs of many nodes.

pub mod metrics;
mod out_of_band;
mod render;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{bail, ensure};
use gpupower_base::Milliwatts;
use gpupower_base::time::get_current_time;
use gpupower_budget::ScheduleEntry;
use gpupower_node::Node;
use gpupower_node::budget::{
    BudgetStatus, SetRequest, clear_budget, enable_boot_unit, resume_coordinator, run_coordinator,
    set_budget,
};
use gpupower_node::site::Site;
use gpupower_profiles::Power;

use crate::admin::{self, get_exit_code, print_error};
use crate::context::Context;
use crate::output::{self, Format};
use crate::period::PeriodArgs;

/// Keep the sum of many nodes' GPU power limits within one budget
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower budget set 18kW --partition gpu
  gpupower budget set 12kW --at 17:00 --until 21:00
  gpupower budget show
  gpupower budget clear

The host where the budget is set coordinates it, so run all three commands there.
Exit status: 0 in force, or cleared; 1 refused, not in force, or not coordinated; 2 wrong usage.")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Set the budget; watts then move to the jobs that can use them (root only)
    #[command(after_help = "Examples:
  gpupower budget set 18kW --partition gpu
  gpupower budget set 12kW --for 2h

A budget without an end replaces the one before it. One with an end only lowers.")]
    Set {
        /// For all GPUs together, like 18kW
        #[arg(value_name = "WATTS", value_parser = parse_total)]
        total: Milliwatts,
        #[command(flatten)]
        nodes: NodeArgs,
        #[command(flatten)]
        period: PeriodArgs,
    },
    /// Show the budget, and the allocation and the draw by job
    #[command(after_help = "Examples:
  gpupower budget show
  gpupower budget show --format json")]
    Show,
    /// Lift the budget and its schedule (root only)
    #[command(after_help = "Examples:
  gpupower budget clear
  gpupower budget clear --partition gpu --take-over")]
    Clear {
        #[command(flatten)]
        nodes: NodeArgs,
    },
    /// Start this host's coordinator if it has a budget, as after a reboot (root only)
    #[command(after_help = "Examples:
  gpupower budget resume")]
    Resume,
    #[command(hide = true)]
    Coordinate,
}

#[derive(clap::Args)]
struct NodeArgs {
    /// The GPU nodes of these partitions [default: those of this host's budget]
    #[arg(long, short, value_name = "NAME", value_delimiter = ',')]
    partition: Vec<String>,
    /// Take the nodes from another host's budget, when that host is gone
    #[arg(long, requires = "partition")]
    take_over: bool,
}

impl NodeArgs {
    fn list_partitions(&self) -> Vec<String> {
        let names = self.partition.iter().map(|name| name.trim().to_owned());
        Vec::from_iter(std::collections::BTreeSet::from_iter(names))
    }
}

fn parse_total(text: &str) -> anyhow::Result<Milliwatts> {
    // As the Power parser would suggest a percentage for a small bare number.
    ensure!(
        text.trim().parse::<f64>().is_err(),
        "give the unit, as in {0}W or {0}kW",
        text.trim()
    );
    match text.parse()? {
        Power::Absolute(total) => Ok(total),
        Power::Percent(_) => bail!(
            "a budget is in watts, like 18kW; for a percentage of each GPU use gpupower limit set"
        ),
    }
}

fn open_node_as_root(context: &Context, action: &str) -> anyhow::Result<Node> {
    admin::require_root(&format!("budget {action}"))?;
    let node = context.open_node()?;
    if let Some(warning) = admin::describe_config_error(&node) {
        print_error(format_args!("warning: {warning}"));
    }
    Ok(node)
}

fn print_status(
    context: &Context,
    node: &Node,
    status: Option<&BudgetStatus>,
    without_budget: &str,
) -> anyhow::Result<ExitCode> {
    let now = get_current_time();
    match (context.format, status) {
        (Format::Json, _) => output::print_json(&status)?,
        (_, Some(status)) => output::print(render::format_status(status, &node.config))?,
        (_, None) => output::print(without_budget)?,
    }
    let stale = status.filter(|status| status.is_stale(now));
    if let Some(status) = stale {
        print_error(format_args!(
            "the coordinator has not rebalanced since {}, so the last allocation holds; run gpupower budget resume",
            status.updated
        ));
    }
    let is_settled = status.is_none_or(|status| status.in_force && !status.schedule.is_empty());
    Ok(get_exit_code(is_settled && stale.is_none()))
}

fn show_budget(context: &Context) -> anyhow::Result<ExitCode> {
    let node = context.open_node_read_only()?;
    let status = BudgetStatus::load(&node.store)?;
    if status.is_some() && admin::is_root() {
        resume_coordinator(&node)?;
    }
    if status.is_none()
        && let Some(coordinator) = Site::load(&node.config, &node.store).find_budget_coordinator()
    {
        bail!(
            "this node is under a budget that {coordinator} coordinates; run gpupower budget show there"
        );
    }
    print_status(
        context,
        &node,
        status.as_ref(),
        "no budget is set on this host",
    )
}

pub fn run(context: &Context, Args { action }: Args) -> anyhow::Result<ExitCode> {
    match action {
        Action::Set {
            total,
            nodes,
            period,
        } => {
            let (period, node) = (period.resolve(context)?, open_node_as_root(context, "set")?);
            let now = get_current_time();
            let start = period.start.unwrap_or(now);
            let end = period.end.map(|end| end.to_timestamp(start));
            let request = SetRequest {
                entry: ScheduleEntry::new(total, start, end, now),
                partitions: nodes.list_partitions(),
                takes_over: nodes.take_over,
            };
            let status = set_budget(&node, request)?;
            if let Err(error) = enable_boot_unit() {
                print_error(format_args!(
                    "warning: {error}; after a reboot of this host, run gpupower budget resume"
                ));
            }
            print_status(
                context,
                &node,
                status.as_ref(),
                "the budget has already ended",
            )
        }
        Action::Clear { nodes } => {
            let node = open_node_as_root(context, "clear")?;
            let status = clear_budget(&node, nodes.list_partitions(), nodes.take_over)?;
            print_status(
                context,
                &node,
                status.as_ref(),
                "the budget is cleared on every node",
            )
        }
        Action::Show => show_budget(context),
        Action::Resume => {
            resume_coordinator(&open_node_as_root(context, "resume")?)?;
            Ok(ExitCode::SUCCESS)
        }
        Action::Coordinate => {
            let node = open_node_as_root(context, "coordinate")?;
            let result = run_coordinator(node, Arc::new(out_of_band::BmcControl));
            result.inspect_err(|error| log::error!("budget: {error}"))?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn total_needs_a_unit_of_power() {
        for text in ["18kW", " 18 kw ", "18000W", "0.018MW"] {
            assert_eq!(
                parse_total(text).unwrap(),
                Milliwatts::from_watts(18_000),
                "{text}"
            );
        }
        for (text, cause) in [
            ("18", "18W or 18kW"),
            ("70%", "limit set"),
            ("18,5kW", "decimals or thousands"),
        ] {
            let error = parse_total(text).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
