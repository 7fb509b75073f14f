//! `gpupower self-test`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, ExitCode};

use anyhow::ensure;
use gpupower_node::Node;
use gpupower_node::self_test::{TestResult, Verdict, run_self_test};
use gpupower_node::tuning::{WindowReport, run_auto_test};
use gpupower_profiles::Slowdown;

use crate::admin::{self, get_exit_code};
use crate::context::Context;
use crate::output::{self, Format};

/// Change each GPU for a moment, read it back and restore it (root, on a drained node)
#[derive(clap::Args)]
#[command(after_help = "Examples:
  scontrol update nodename=$(hostname -s) state=drain reason=gpupower
  gpupower self-test --change-gpus
  gpupower self-test --change-gpus --auto -- python3 train.py

It tries a lower power limit, a clock lock and, where offered, a workload profile. All of it goes
through the journal: if the test is killed, gpupower restore puts the GPUs back.
On AMD it also compares the energy counter with the power sensor.
With --auto it tunes the GPUs while COMMAND runs, as the profile auto would. COMMAND runs as root.
Exit status: 0 no test failed; 1 one failed, or the node is not free for it; 2 wrong usage.")]
pub struct Args {
    /// Confirm that this node's GPUs may be changed
    #[arg(long, required = true)]
    change_gpus: bool,
    /// Watch the online controller tune the GPUs under COMMAND, instead of the other tests
    #[arg(long, requires = "command")]
    auto: bool,
    /// The bound for --auto
    #[arg(long, requires = "auto", value_name = "PERCENT", default_value = "3%")]
    max_slowdown: Slowdown,
    /// The load for --auto
    #[arg(last = true, requires = "auto")]
    command: Vec<OsString>,
}

fn print_window(format: Format, report: WindowReport) {
    let WindowReport { gpu, sample, next } = &report;
    let line = format!(
        "GPU {gpu}: {:4.0} MHz {:4.0} W, {:3.0}% busy; estimated {:.1}% slower; next: {} at {}",
        sample.clock_mhz,
        sample.power_w,
        100.0 * sample.busy_share,
        next.estimate.slowdown_pct.value,
        next.state,
        next.setting
    );
    // A closed output must not end the test while the GPUs are changed.
    let _ = match format {
        Format::Json => writeln!(io::stderr(), "{line}"),
        _ => output::print(line),
    };
}

fn test_auto(node: &Node, format: Format, args: &Args) -> anyhow::Result<Vec<TestResult>> {
    let mut load = Command::new(&args.command[0]);
    load.args(&args.command[1..]);
    if format == Format::Json {
        load.stdout(io::stderr());
    }
    let (status, results) = run_auto_test(node, args.max_slowdown.0, &mut load, |report| {
        print_window(format, report)
    })?;
    ensure!(
        status.success(),
        "{} ended with {status}",
        args.command[0].display()
    );
    Ok(results)
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    ensure!(args.change_gpus, "self-test needs --change-gpus");
    admin::require_root("self-test")?;
    let node = context.open_node()?;
    admin::require_enforcing(&node, "self-test")?;
    let results = if args.auto {
        test_auto(&node, context.format, &args)?
    } else {
        run_self_test(&node)?
    };
    let has_passed = results.iter().all(|test| test.result != Verdict::Failed);
    log::info!("self-test {}", if has_passed { "passed" } else { "failed" });
    if context.format == Format::Json {
        output::print_json(&serde_json::json!({ "passed": has_passed, "tests": results }))?;
    } else {
        let format_row = |test: TestResult| {
            vec![
                test.gpu.to_string(),
                test.test.to_owned(),
                test.result.to_string(),
                test.detail,
            ]
        };
        output::print(output::format_table(
            &[">GPU", "TEST", "RESULT", "DETAIL"],
            results.into_iter().map(format_row),
        ))?;
    }
    Ok(get_exit_code(has_passed))
}
