//! Runs the scenarios. `make test-vm` builds what it needs and calls it.

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpupower_vm::{Machine, MachineSpec, Node, scenarios};

#[derive(Parser)]
struct Arguments {
    #[command(flatten)]
    spec: MachineSpec,
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// Run the scenarios whose names contain one of the filters, or all of them
    Test { filters: Vec<String> },
    /// Run a shell line as root in the machine
    Run { line: String },
    /// Stop a kept machine
    Stop,
}

fn main() -> ExitCode {
    let Arguments { spec, action } = Arguments::parse();
    let has_succeeded = match action {
        Action::Test { filters } => {
            scenarios::run_scenarios(&Node::new(Machine::start(spec)), &filters)
        }
        Action::Run { line } => {
            let node = Node::new(Machine::start(spec));
            node.prepare();
            let output = node.run_as_root(&line);
            print!("{}", output.text());
            output.success()
        }
        Action::Stop => {
            spec.send_monitor_command("quit");
            true
        }
    };
    ExitCode::from(u8::from(!has_succeeded))
}
