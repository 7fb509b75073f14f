//! `gpupower admission`: what Slurm needs so that jobs queue for watts.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context as _;
use gpupower_admission::{AdmissionPlan, SCRIPT_NAME, render_script};
use gpupower_check::read_local_boards;
use gpupower_config::Config;
use gpupower_slurm::{Slurm, query_gpu_nodes};

use crate::context::Context;
use crate::output::{self, Format};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

/// Print the license and the job_submit script with which jobs queue for watts
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower admission
  gpupower admission --script > gpupower.lua

It reads [admission] in gpupower.toml, changes nothing and needs no privilege. Run it on a GPU node.
Exit status: 0 success; 1 there is no [admission] table, or its budget is too low.")]
pub struct Args {
    /// Print the job_submit script, with this cluster's settings
    #[arg(long)]
    script: bool,
}

fn format_instructions(plan: &AdmissionPlan) -> String {
    let AdmissionPlan {
        license,
        license_count,
        ..
    } = plan;
    let license_step = match license.split_once('@') {
        None => format!("Add to slurm.conf:\n  Licenses={license}:{license_count}"),
        Some((name, server)) => format!(
            "Run:\n  sacctmgr add resource name={name} server={server} type=license \
             count={license_count} cluster=CLUSTER percentallowed=100\nAdd to slurm.conf:"
        ),
    };
    format!(
        "The minimum limits of {} GPUs take {} W of the budget of {} W, which leaves {license_count} W for jobs.

{license_step}
  JobSubmitPlugins=lua
  SchedulerParameters=bf_licenses

Save the output of `gpupower admission --script` beside slurm.conf on slurmctld's host, as
job_submit.lua. If you have that file already, save it as {SCRIPT_NAME}, and add after your functions:
  dofile(\"/etc/slurm/{SCRIPT_NAME}\")

Then restart slurmctld, and run `gpupower check`.",
        plan.gpu_count, plan.minimum_w, plan.budget_w
    )
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let node = context.open_node_read_only()?;
    let config = Config::load(&context.config)?;
    let admission = (config.admission.as_ref()).context(
        "gpupower.toml has no [admission] table; add one with a budget, like budget = \"18kW\"",
    )?;
    let slurm = Slurm::from_shell(config.slurm_bin_dir.as_deref()).with_timeout(COMMAND_TIMEOUT);
    let nodes = query_gpu_nodes(&slurm)?;
    let plan = AdmissionPlan::compute(&config, admission, &nodes, &read_local_boards(&node))?;
    if args.script {
        output::print(render_script(&plan).trim_end())?;
    } else if context.format == Format::Json {
        output::print_json(&plan)?;
    } else {
        output::print(format_instructions(&plan))?;
    }
    Ok(ExitCode::SUCCESS)
}
