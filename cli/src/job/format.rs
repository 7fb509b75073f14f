//! Wording and number formats that `job`, `compare` and `report` share.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use gpupower_report::{Charge, Site, to_kwh};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use jiff::SignedDuration;

use crate::context::Context;
use crate::output::replace_control_characters;

pub const SCOPE_NOTE: &str =
    "Energy is that of the GPU boards only, without CPUs, memory, network or cooling.";
pub const SAVING_METHOD: &str = "Savings and slowdowns are estimates: a self-tuning profile \
    compares short windows of the running job with windows at the job's baseline settings, on the \
    same GPUs. Intervals are 95%.";

pub fn print_warning(text: impl Display) {
    let text = replace_control_characters(&text.to_string());
    let _ = writeln!(io::stderr(), "gpupower: {text}");
}

pub fn load_site(context: &Context) -> Site {
    let (site, config_error) = Site::load(&context.config);
    if let Some(error) = config_error {
        print_warning(format_args!("{error}; cost and CO2 are left out"));
    }
    site
}

/// Draws on a terminal only, and clears its line when dropped.
pub fn start_spinner(message: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {elapsed} {msg}");
    let spinner = ProgressBar::new_spinner()
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(Duration::from_millis(200));
    spinner
}

/// Two decimals, and more below 0.1 so that a small amount does not read as zero.
pub fn format_amount(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 | 0.1.. => 2,
        small => (1.0 - small.log10().floor()).min(9.0) as usize,
    };
    format!("{value:.decimals$}")
}

pub fn format_kwh(joules: f64) -> String {
    format_amount(to_kwh(joules))
}

/// `H:MM:SS`.
pub fn format_duration(duration: SignedDuration) -> String {
    let seconds = (duration.as_millis() + 500) / 1000;
    format!(
        "{}:{:02}:{:02}",
        seconds / 3600,
        seconds / 60 % 60,
        seconds % 60
    )
}

/// The cost and the CO2, each if it is known.
pub fn format_charge(charge: Charge, site: &Site) -> [Option<String>; 2] {
    let format_cost = |cost| format!("cost {} {}", format_amount(cost), site.rates.currency);
    [
        charge
            .cost
            .map(|cost| format_cost(cost).trim_end().to_owned()),
        charge
            .co2_kg
            .map(|kg| format!("{} kg CO2", format_amount(kg))),
    ]
}

/// Says what "energy" covers. `has_node_figures` is for output that has more than the GPUs'.
pub fn get_scope_note(has_node_figures: bool) -> &'static str {
    match has_node_figures {
        true => "Energy is that of the GPU boards, except where nodes, CPUs or memory are named.",
        false => SCOPE_NOTE,
    }
}

/// The items that are present, separated by commas. `None` if there are none.
pub fn join_present(items: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    let items = items.into_iter().flatten().filter(|item| !item.is_empty());
    items.reduce(|list, item| format!("{list}, {item}"))
}

/// One line for each label that has a text.
pub fn format_labeled_lines<'a>(
    lines: impl IntoIterator<Item = (&'a str, Option<String>)>,
) -> String {
    let format_line = |(label, text): (&str, Option<String>)| {
        Some(format!("{label:<11}{}", replace_control_characters(&text?)))
    };
    lines
        .into_iter()
        .filter_map(format_line)
        .collect::<Vec<_>>()
        .join("\n")
}

/// One line for each note.
pub fn format_notes(notes: impl IntoIterator<Item = impl Display>) -> String {
    let lines = notes
        .into_iter()
        .map(|note| replace_control_characters(&note.to_string()));
    lines.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_amount_of_either_sign_does_not_read_as_zero() {
        let texts = [0.0, 0.004, -0.004, -12.5].map(format_amount);
        assert_eq!(texts, ["0.00", "0.0040", "-0.0040", "-12.50"]);
    }
}
