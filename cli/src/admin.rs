//! What the commands for a node's admin share.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::ensure;
use gpupower_node::status::Snapshot;
use gpupower_node::{Node, NodeError};

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

pub fn require_root(command: &str) -> anyhow::Result<()> {
    ensure!(is_root(), "only root can run {command}");
    Ok(())
}

/// An error in a file is returned as itself, so that it is printed with its line.
pub fn require_enforcing(node: &Node, command: &'static str) -> anyhow::Result<()> {
    node.require_enforcing(command)
        .map_err(|error| match error {
            NodeError::Config(error) => error.into(),
            error => error.into(),
        })
}

pub const MISSING_PLUGIN: &str =
    "slurmd is running without the gpupower plugin; run gpupower check";

/// For a command that finds no GPU, as on a login node.
pub const CLUSTER_HINT: &str = "for the cluster's nodes, add --partition or --nodes";

fn format_config_error(error: impl Display, mode: impl Display) -> String {
    format!("{error} (continuing with the last valid values, in mode \"{mode}\")")
}

pub fn describe_config_error(node: &Node) -> Option<String> {
    Some(format_config_error(
        node.config_error.as_ref()?,
        node.config.mode,
    ))
}

/// The errors that concern no single GPU.
pub fn list_node_errors(snapshot: &Snapshot) -> Vec<String> {
    let config_error = snapshot.config_error.as_ref();
    let errors = [
        config_error.map(|error| format_config_error(error, &snapshot.mode)),
        snapshot.error.clone(),
        snapshot.site_limit_error.clone(),
        (snapshot.plugin_loaded == Some(false)).then(|| MISSING_PLUGIN.to_owned()),
    ];
    errors.into_iter().flatten().collect()
}

pub fn print_error(line: impl Display) {
    let _ = writeln!(io::stderr(), "gpupower: {line}");
}

pub fn get_exit_code(success: bool) -> ExitCode {
    ExitCode::from(u8::from(!success))
}

/// A table cell.
pub fn format_watts_cell(watts: Option<f64>) -> String {
    crate::output::format_cell(watts.map(|watts| format!("{watts:.0} W")))
}

/// `850 W`, `5 kW`, `22.4 kW`. No watt is rounded away.
pub fn format_total_watts(watts: f64) -> String {
    match watts.round() {
        watts @ ..1000.0 => format!("{watts} W"),
        watts => format!("{} kW", watts / 1000.0),
    }
}

/// `0-3,6`, from ascending numbers.
pub fn format_number_list(all: impl IntoIterator<Item = u32>) -> String {
    let mut runs: Vec<(u32, u32)> = Vec::new();
    for number in all {
        match runs.last_mut() {
            Some(run) if run.1 + 1 == number => run.1 = number,
            _ => runs.push((number, number)),
        }
    }
    let text = |(first, last): (u32, u32)| match last - first {
        0 => first.to_string(),
        _ => format!("{first}-{last}"),
    };
    runs.into_iter().map(text).collect::<Vec<_>>().join(",")
}
