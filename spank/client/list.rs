//! `--power-profile list`.

use std::env;
use std::io::{self, Write};
use std::path::Path;

use gpupower_config::{BoardModel, Config};
use gpupower_profiles::{ConfigError, Profile};
use gpupower_slurm::Slurm;

pub fn is_list(value: &str) -> bool {
    value.trim().eq_ignore_ascii_case("list")
}

/// Whether sbatch's command line has `--power-profile list` before any script name. sbatch reads
/// a script from standard input before it calls the option's callback, so this cannot wait for it.
pub fn is_requested_from_sbatch() -> bool {
    let mut arguments = env::args_os();
    if !arguments
        .next()
        .is_some_and(|program| Path::new(&program).ends_with("sbatch"))
    {
        return false;
    }
    let mut previous = String::new();
    for argument in arguments.map(|argument| argument.to_string_lossy().into_owned()) {
        let value = match argument.strip_prefix("--power-profile=") {
            None if previous == "--power-profile" => Some(argument.as_str()),
            value => value,
        };
        if value.is_some_and(is_list) {
            return true;
        }
        let may_be_option_value = previous.starts_with('-') && !previous.contains('=');
        if !argument.starts_with('-') && (!may_be_option_value || Path::new(&argument).is_file()) {
            break;
        }
        previous = argument;
    }
    false
}

fn format_table(rows: &[Vec<String>]) -> String {
    let get_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: Vec<usize> = (0..rows[0].len()).filter_map(get_width).collect();
    let format_row = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, &width)| format!("{cell:width$}  "));
        cells
            .collect::<String>()
            .trim_end()
            .replace(char::is_control, " ")
            + "\n"
    };
    rows.iter().map(format_row).collect()
}

/// Returns only if the profiles cannot be read.
pub fn print_and_exit(config: &Config) -> ConfigError {
    if let Some(error) = config.catalog().file_error() {
        return error.clone();
    }
    let slurm = Slurm::from_shell(config.slurm_bin_dir.as_deref());
    let boards = BoardModel::query_cluster(&slurm);
    let create_row = |name: &str, describe: &dyn Fn(&BoardModel) -> String, text: &str| {
        let cells = [name.to_owned()]
            .into_iter()
            .chain(boards.iter().map(describe));
        cells.chain([text.to_owned()]).collect::<Vec<_>>()
    };
    let mut rows = vec![create_row(
        "PROFILE",
        &|board| board.short_name().to_owned(),
        "DESCRIPTION",
    )];
    for profile in config.catalog().profiles() {
        let restriction = if profile.is_restricted() {
            " (restricted)"
        } else {
            ""
        };
        let description = format!("{}{restriction}", profile.description);
        rows.push(create_row(
            &profile.name,
            &|board| board.describe_effect(profile),
            description.trim(),
        ));
    }
    rows.push(create_row(
        Profile::NONE,
        &|_| "no change".to_owned(),
        "Change nothing",
    ));
    let defaults = config.list_defaults(&slurm);
    let defaults: Vec<String> = defaults.iter().map(ToString::to_string).collect();
    let _ = writeln!(
        io::stdout(),
        "{}\nDefault: {}",
        format_table(&rows),
        defaults.join("; ")
    );
    std::process::exit(0)
}
