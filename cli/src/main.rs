//! `gpupower`: the command for users and admins.
#![forbid(unsafe_code)]

mod admin;
mod admission;
mod budget;
mod check;
mod cluster;
mod compare;
mod context;
mod generate;
mod job;
mod limit;
mod list;
mod metrics;
mod node_usage;
mod out_of_band;
mod output;
mod period;
mod report;
mod restore;
mod self_test;
mod show;
mod status;
mod tune;
mod update;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpupower_profiles::{ConfigError, ConfigPath};

use crate::context::Context;
use crate::output::Format;

/// Named GPU power profiles and per-job GPU energy for Slurm
#[derive(Parser)]
#[command(name = "gpupower", version, after_help = EXAMPLES)]
struct Cli {
    /// The node settings; profiles.toml is read from the same directory [default: /etc/gpupower/gpupower.toml]
    #[arg(long, global = true, env = "GPUPOWER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// How to print the result; csv and html are for report
    #[arg(long, global = true, value_enum, ignore_case = true, default_value_t = Format::Table)]
    format: Format,
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "Examples:
  gpupower list
  gpupower job 4211
  gpupower report --by account --start 2027-01-01

Exit status: 0 success; 1 failure, or a finding that needs action; 2 wrong usage.";

#[derive(Subcommand)]
enum Command {
    List(list::Args),
    Show(show::Args),
    Check(check::Args),
    Status(status::Args),
    Restore(restore::Args),
    Job(job::Args),
    Update(update::Args),
    Compare(compare::Args),
    Report(report::Args),
    Metrics(metrics::Args),
    Tune(tune::Args),
    Limit(limit::Args),
    Admission(admission::Args),
    Budget(budget::Args),
    SelfTest(self_test::Args),
    #[command(hide = true)]
    Generate(generate::Args),
    #[command(hide = true, name = out_of_band::scheduler::COMMAND)]
    BmcScheduler,
    #[command(hide = true, name = gpupower_node::live::NODE_USAGE_COMMAND)]
    NodeUsage(node_usage::Args),
}

fn main() -> ExitCode {
    let Cli {
        config,
        format,
        command,
    } = Cli::parse();
    if matches!(format, Format::Csv | Format::Html) && !matches!(command, Command::Report(_)) {
        let error = clap::Error::raw(
            clap::error::ErrorKind::InvalidValue,
            "only report prints csv and html\n",
        );
        error.exit();
    }
    let context = &Context {
        config: ConfigPath(config),
        format,
    };
    let result = match command {
        Command::List(args) => list::run(context, args),
        Command::Show(args) => show::run(context, args),
        Command::Check(args) => check::run(context, args),
        Command::Status(args) => status::run(context, args),
        Command::Restore(args) => restore::run(context, args),
        Command::Job(args) => job::run(context, args),
        Command::Compare(args) => compare::run(context, args),
        Command::Report(args) => report::run(context, args),
        Command::Metrics(args) => metrics::run(context, args),
        Command::Tune(args) => tune::run(context, args),
        Command::Limit(args) => limit::run(context, args),
        Command::Admission(args) => admission::run(context, args),
        Command::Budget(args) => budget::run(context, args),
        Command::SelfTest(args) => self_test::run(context, args),
        Command::Update(args) => update::run(context, args),
        Command::NodeUsage(args) => node_usage::run(args),
        Command::BmcScheduler => out_of_band::scheduler::run(context),
        Command::Generate(args) => generate::run(context, args),
    };
    result.unwrap_or_else(|error| {
        // As in `gpupower list | head -1`.
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        let message = match error.downcast_ref::<ConfigError>() {
            Some(error) => output::render_config_error(error),
            None => format!("gpupower: {error:#}"),
        };
        let _ = writeln!(io::stderr(), "{message}");
        ExitCode::FAILURE
    })
}
