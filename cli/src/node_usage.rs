//! The command that `gpupower job` runs on each node of a running job.

use std::process::ExitCode;

use gpupower_node::live::query_local_usage;

use crate::output;

#[derive(clap::Args)]
pub struct Args {
    job: u32,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    output::print(serde_json::to_string(&query_local_usage(args.job)?)?)?;
    Ok(ExitCode::SUCCESS)
}
