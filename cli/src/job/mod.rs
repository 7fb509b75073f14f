//! `gpupower job`: what one job's GPUs drew, and under which settings.

pub mod format;
pub mod json;
pub mod tables;
pub mod text;

use std::process::ExitCode;

use clap::error::ErrorKind;
use gpupower_report::Site;
use gpupower_report::job::{
    Detail, JobError, JobId, JobSummary, WaitMode, find_own_job, is_own_job_local, list_findings,
    load_local_summary, wait_for_job,
};

use self::format::{load_site, start_spinner};
use self::json::JobJson;
use crate::context::Context;
use crate::output::{self, Format};

/// Show a running or finished job's GPU energy, its settings, what it saved, and each GPU's share
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// 123, an array task 123_4 or a component 123+1; an array's own ID sums its tasks [default: the job that this runs in]
    #[arg(value_name = "ID")]
    id: Option<JobId>,
    /// List every run and every GPU, however many there are
    #[arg(long)]
    detail: bool,
    /// Wait until the job has ended and its record is final
    #[arg(long)]
    wait: bool,
    /// Show only this node's share of a running job, without asking Slurm
    #[arg(long, conflicts_with = "wait")]
    local: bool,
}

const EXAMPLES: &str = "Examples:
  gpupower job 4211
  gpupower job 4300_7
  gpupower job 4300 --detail
  gpupower job --local --format json
  gpupower job 4211 --wait --format json | jq .energy_j

Exit status: 0 the job has a record or is running; 1 it has no figures; 2 wrong usage.";

pub fn load_job(
    site: &Site,
    id: JobId,
    detail: Detail,
    waits: bool,
) -> Result<JobSummary, JobError> {
    let (mode, message) = match waits {
        true => (
            WaitMode::UntilFinal,
            "waiting for the job's end and its record",
        ),
        false => (WaitMode::IfJustEnded, "waiting for the job's record"),
    };
    let mut spinner = None;
    wait_for_job(site, id, detail, mode, || {
        spinner.get_or_insert_with(|| start_spinner(message));
    })
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let Some(id) = args.id.or_else(find_own_job) else {
        let message = "give a job ID: SLURM_JOB_ID is not set to one\n";
        clap::Error::raw(ErrorKind::MissingRequiredArgument, message).exit();
    };
    let site = load_site(context);
    let detail = if args.detail {
        Detail::Always
    } else {
        Detail::IfFewRuns
    };
    let load_from_slurm = || load_job(&site, id, detail, args.wait);
    let summary = if args.local {
        load_local_summary(&site, id)?
    } else if !args.wait && find_own_job() == Some(id) && is_own_job_local() {
        load_local_summary(&site, id).or_else(|_| load_from_slurm())?
    } else {
        load_from_slurm()?
    };
    let findings = list_findings(&summary, &site);
    match context.format {
        Format::Json => output::print_json(&JobJson::new(&summary, &findings, &site))?,
        _ => output::print(text::render_job(&summary, &findings, &site, args.detail))?,
    }
    Ok(ExitCode::SUCCESS)
}
