//! `gpupower update`.

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use gpupower_base::text::format_count;
use gpupower_config::JobLookup;
use gpupower_node::live::{UpdateReport, find_running_job, is_job_owner_or_operator, update_job};
use gpupower_profiles::DurationValue;
use gpupower_report::job::JobId;
use gpupower_slurm::{Slurm, hostlist};

use crate::admin::{get_exit_code, print_error};
use crate::context::Context;
use crate::output::{self, Format};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);

/// Change or remove a running job's profile on all of its nodes
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower update 4211 --power-profile auto
  gpupower update 4211 --power-profile 450W
  gpupower update 4300_7 --power-profile none

For the job's owner, an operator or root, under the same rules as at submission.
Exit status: 0 every node has read the new settings back; 1 refused, or not confirmed somewhere.")]
pub struct Args {
    /// 123, an array task 123_4 or a component 123+1
    #[arg(value_name = "ID")]
    id: JobId,
    /// As for sbatch; none removes the profile
    #[arg(long, value_name = "NAME[,KEY=VALUE]")]
    power_profile: String,
    /// How long to wait for the nodes to confirm
    #[arg(long, value_name = "DURATION", default_value = "40s")]
    timeout: DurationValue,
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let (config, id) = (context.settings()?, args.id.to_string());
    let slurm = Slurm::from_shell(config.slurm_bin_dir.as_deref()).with_timeout(COMMAND_TIMEOUT);
    let job = find_running_job(&slurm, &id)?;
    // Each node checks both again, but cannot say why it refuses.
    let is_authorized = is_job_owner_or_operator(&slurm, nix::unistd::getuid().as_raw(), job.uid)?;
    ensure!(
        is_authorized,
        "only the owner of job {id} or an operator may change its profile"
    );
    let lookup = JobLookup::from_ids(&config, &slurm, job.raw_id, job.uid, job.gid);
    let decision = config.select_for_step(&lookup, &args.power_profile, true);
    if let Some(refusal) = decision.refusal {
        return Err(refusal.into());
    }
    let report = update_job(
        &slurm,
        &context.hook().program,
        &job,
        &args.power_profile,
        args.timeout.0,
    )?;
    match context.format {
        Format::Json => output::print_json(&report)?,
        _ => print_report(&id, decision.requested.as_deref(), &report)?,
    }
    Ok(get_exit_code(
        report.failed.is_empty() && report.unconfirmed.is_empty(),
    ))
}

fn print_report(id: &str, profile: Option<&str>, report: &UpdateReport) -> std::io::Result<()> {
    let fold_nodes = |nodes: &BTreeSet<String>| hostlist::fold(nodes.iter().map(String::as_str));
    let node_count = format_count(
        report.confirmed.len() + report.failed.len() + report.unconfirmed.len(),
        "node",
    );
    let profile = profile.map_or_else(|| "no profile".to_owned(), |name| format!("profile {name}"));
    output::print(format_args!(
        "job {id}: {profile} confirmed on {} of {node_count}",
        report.confirmed.len()
    ))?;
    if !report.failed.is_empty() {
        print_error(format_args!(
            "not applied, or not in full, on {}; the syslog there has the reason",
            fold_nodes(&report.failed)
        ));
    }
    if !report.unconfirmed.is_empty() {
        print_error(format_args!(
            "no confirmation from {}; run the command again",
            fold_nodes(&report.unconfirmed)
        ));
    }
    Ok(())
}
