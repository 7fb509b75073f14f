//! Progress lines, and the results as a table with a conclusion.

use gpupower_tune::driver::{LaunchMode, Outcome, Progress, Recommendation, Results, StopReason};
use gpupower_tune::format::{format_change, format_interval, format_percent, format_significant};
use gpupower_tune::search::Goal;

use crate::output::{format_cell, format_table, replace_control_characters};

const AUTO_ADVICE: &str =
    "--power-profile auto tunes a long job while it runs, with no search beforehand.";

pub fn render_progress(progress: &Progress) -> String {
    let mut line = String::new();
    if progress.run_number == 1 && progress.launch_mode == LaunchMode::Script {
        line += "The command runs as a batch script: once per run, on the job's first node.\n";
    }
    line += &format!(
        "[{:>2}/{}] {:<8} {}: ",
        progress.run_number, progress.max_run_count, progress.phase, progress.power_profile
    );
    match progress.result {
        Ok(step) => {
            let values = [
                (Some(step.seconds), " s"),
                (step.joules, " J"),
                (step.throughput, "/s"),
            ];
            let values = values.map(|(value, unit)| Some(format_significant(value?) + unit));
            line += &values.into_iter().flatten().collect::<Vec<_>>().join(", ");
        }
        Err(failure) => line += &format!("failed: {failure}"),
    }
    if let Some(time) = progress.max_remaining_time {
        line += &format!(" (up to {} min left)", time.as_secs().div_ceil(60));
    }
    line
}

pub fn render_results(results: &Results) -> String {
    let notes = results.skipped.iter().map(|note| format!("note: {note}"));
    let warnings = (results.warnings.iter()).map(|warning| format!("warning: {warning}"));
    let mut sections = Vec::from_iter(render_table(results));
    sections.push(notes.chain(warnings).collect::<Vec<_>>().join("\n"));
    if results.stopped == Some(StopReason::Interrupted) {
        sections.push(format!("Interrupted after {} runs.", results.runs.len()));
    }
    sections.push(match (&results.recommendation, results.verdict) {
        (Some(recommendation), _) => render_recommendation(results, recommendation),
        (None, Outcome::NoMeasurableGain) => format!(
            "Result: no measurable gain within {} slowdown. Stay with --power-profile {}",
            format_percent(results.max_slowdown),
            results.baseline
        ),
        (None, Outcome::FixedDuration) => "\
Result: no recommendation. The run time did not change even with the GPUs heavily throttled, so the
program probably stops after a fixed time and did less work.
Give --throughput REGEX to read its speed from its output, or --fixed-work if it always does the same work."
            .to_owned(),
        (None, _) => format!("Result: too few runs to recommend a setting.\n{AUTO_ADVICE}"),
    });
    sections.retain(|section| !section.is_empty());
    sections.join("\n\n")
}

/// The scale factor and the unit that show `seconds` as a number of at least 1.
fn select_time_unit(seconds: f64) -> (f64, &'static str) {
    let mut units = [(1.0, "s"), (1e3, "ms"), (1e6, "us")].into_iter();
    (units.find(|(scale, _)| seconds * scale >= 1.0)).unwrap_or((1e9, "ns"))
}

/// `None` without a successful run of the baseline.
fn render_table(results: &Results) -> Option<String> {
    let unit = replace_control_characters(&results.unit);
    let (time_scale, time_unit) = select_time_unit(results.settings.first()?.seconds);
    let (seconds, joules) = (format!(">{time_unit}/{unit}"), format!(">J/{unit}"));
    let headings = [
        "", "SETTING", "IN FORCE", ">RUNS", &seconds, &joules, ">W/GPU", "TIME", "ENERGY",
    ];
    let rows = results.settings.iter().map(|setting| {
        let marker = match (results.is_recommended(setting), setting.is_pareto_optimal) {
            (true, _) => ">",
            (_, true) => "*",
            _ => "",
        };
        vec![
            marker.to_owned(),
            setting.power_profile.clone(),
            setting.effective.clone(),
            setting.run_count.to_string(),
            format_significant(setting.seconds * time_scale),
            format_significant(setting.joules),
            format!("{:.0}", setting.watts_per_gpu),
            format_cell(setting.time.map(format_interval)),
            format_cell(setting.energy.map(format_interval)),
        ]
    });
    let noise = (results.noise)
        .map(|noise| format!(" Repeated runs vary by {:.1}% in time.", 100.0 * noise));
    Some(format!(
        "{}\n> recommended, * on the Pareto front. In brackets: 95% confidence intervals.{}",
        format_table(&headings, rows),
        noise.unwrap_or_default()
    ))
}

fn render_recommendation(results: &Results, recommendation: &Recommendation) -> String {
    let run_count = recommendation.run_count;
    let mut lines = vec![
        format!("Use: --power-profile {}", recommendation.power_profile),
        if recommendation.confirmed {
            format!("Confirmed in {run_count} further runs, alternating with the baseline:")
        } else {
            format!("Not confirmed; from {run_count} of the search's runs:")
        },
        format!("  GPU energy  {}", format_interval(recommendation.energy)),
        format!("  time        {}", format_interval(recommendation.time)),
    ];
    if results.goal == Goal::Edp {
        lines.push(format!(
            "  EDP         {}",
            format_interval(recommendation.cost)
        ));
    }
    lines.push(format!(
        "All runs together put the time at {}, and within {} with a probability of {:.0}%.",
        format_change(recommendation.fitted_slowdown),
        format_percent(results.max_slowdown),
        (100.0 * recommendation.within_bound_probability).min(99.0)
    ));
    let scope = match results.non_gpu_watts {
        Some(watts) if results.is_non_gpu_watts_measured => {
            format!("counting a measured {watts} W a node besides the GPUs")
        }
        Some(watts) => format!("counting {watts} W a node besides the GPUs"),
        None => "counting the GPUs alone; --non-gpu-watts adds the rest of a node".to_owned(),
    };
    lines.extend([
        format!(
            "Work done on a fixed power budget: {}, {scope}.",
            format_interval(recommendation.work_at_fixed_power)
        ),
        format!("This holds for this input and GPU model. {AUTO_ADVICE}"),
        format!(
            "\nFor the admin's profiles.toml:\n{}",
            recommendation.toml.trim_end()
        ),
    ]);
    lines.join("\n")
}
