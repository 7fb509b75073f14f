//! `gpupower restore`: a repair on demand, as the agent runs periodically.

use std::io::ErrorKind;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use gpupower_accounting::publish;
use gpupower_base::text::format_count;
use gpupower_node::limit::{count_unrestored_gpus, prune_site_limits};
use gpupower_node::recovery::{RepairReport, repair_node};
use gpupower_node::restore::restore_everything;
use gpupower_node::status::is_plugin_loaded;
use gpupower_node::wake::{WakeReason, wake_agent};
use gpupower_protocol::RepairScope;
use serde::Serialize;

use crate::admin::{self, get_exit_code, print_error};
use crate::context::Context;
use crate::out_of_band::scheduler::resume_limits;
use crate::output::{self, Format};

/// slurmd gives a HealthCheckProgram 60 s in all.
const PUBLISH_TIMEOUT: Duration = Duration::from_secs(3);

/// Repair stale jobs and drift, apply windows and expiry, and publish the spool
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower restore
  gpupower restore --quiet    from a timer or HealthCheckProgram
  gpupower restore --all      before removing gpupower

The agent does the same every 40 seconds. Without --all it spares running jobs, so it is safe at any time.
Exit status: 0 every GPU is as it should be; 1 one is not. Records that wait for slurmdbd and an
error in gpupower.toml are warnings.")]
pub struct Args {
    /// Take a GPU whose journal is unreadable to be at its baseline
    #[arg(long)]
    accept: bool,
    /// Print warnings and failures only; repairs still go to syslog
    #[arg(long, short)]
    quiet: bool,
    /// Leave no GPU changed, in any mode: lift the site limit, windows and running jobs' profiles
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct RestoreResult {
    repaired: Vec<String>,
    failures: Vec<String>,
    warnings: Vec<String>,
    spool_parts: usize,
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let node = context.open_node()?;
    // Anyone may repair a state directory of their own, as in a trial in measure mode.
    if node
        .store
        .lock("restore", Instant::now())
        .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    {
        admin::require_root("restore")?;
    }
    let mut warnings = Vec::from_iter(admin::describe_config_error(&node));
    let RepairReport {
        repaired,
        mut failures,
    } = if args.all {
        restore_everything(&node, args.accept)
    } else {
        let mut report = repair_node(&node, RepairScope::Everything, args.accept);
        let describe = |error| {
            format!(
                "the site limit is unreadable, so the last one holds; set or clear it again: {error}"
            )
        };
        report
            .failures
            .extend(prune_site_limits(&node).err().map(describe));
        warnings.extend(count_unrestored_gpus(&node).map(|unrestored| unrestored.to_string()));
        wake_agent(&node, WakeReason::StateChanged);
        report
    };
    failures.extend(resume_limits(context, &node.config, args.all));
    if is_plugin_loaded(&node.store) == Some(false) {
        warnings.push(admin::MISSING_PLUGIN.to_owned());
    }
    let spool_parts = publish::flush_spool(&node.get_spool(), PUBLISH_TIMEOUT);
    if spool_parts > 0 {
        warnings.push(format!(
            "{} in the spool must wait; see syslog",
            format_count(spool_parts, "part")
        ));
    }
    let result = RestoreResult {
        repaired,
        failures,
        warnings,
        spool_parts,
    };
    if context.format == Format::Json {
        output::print_json(&result)?;
    } else {
        print_result(&result, args.quiet)?;
    }
    Ok(get_exit_code(result.failures.is_empty()))
}

fn print_result(result: &RestoreResult, is_quiet: bool) -> std::io::Result<()> {
    result
        .warnings
        .iter()
        .for_each(|line| print_error(format_args!("warning: {line}")));
    result.failures.iter().for_each(print_error);
    if is_quiet {
        return Ok(());
    }
    result.repaired.iter().try_for_each(output::print)?;
    if result.repaired.is_empty() && result.failures.is_empty() {
        output::print("nothing to repair")?;
    }
    match result.spool_parts {
        0 => Ok(()),
        parts => output::print(format_args!("{} in the spool", format_count(parts, "part"))),
    }
}
