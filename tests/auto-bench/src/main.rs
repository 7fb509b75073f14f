//! Prints the controller's results on measured curves as Markdown tables.

use std::path::Path;
use std::process::ExitCode;

use gpupower_auto_bench::data::{Dataset, Half};
use gpupower_auto_bench::scenario::Scenario;
use gpupower_auto_bench::score::{Trial, Trials, compute_mean, run_trials};
use gpupower_autotune::SignalQuality;

const USAGE: &str =
    "usage: gpupower-auto-bench DATA_DIRECTORY development|held-out RUN_COUNT [SCENARIO...]
Named scenarios are also listed by program.";
const BOUNDS: [f64; 3] = [0.03, 0.05, 0.10];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run_benchmark(&arguments) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn run_benchmark(arguments: &[String]) -> Result<(), Box<dyn std::error::Error>> {
    let [directory, half, run_count, names @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let half = match half.as_str() {
        "development" => Half::Development,
        "held-out" => Half::HeldOut,
        _ => return Err(USAGE.into()),
    };
    let run_count: std::num::NonZeroUsize = run_count.parse().map_err(|_| USAGE)?;
    let dataset = Dataset::load(Path::new(directory), half)?;
    let format_name = |scenario: &Scenario| format!("{scenario:?}");
    let known_names = Scenario::ALL.each_ref().map(format_name);
    if let Some(name) = names.iter().find(|name| !known_names.contains(name)) {
        return Err(format!(
            "unknown scenario {name}; choose from {}",
            known_names.join(", ")
        )
        .into());
    }

    println!("Simulated. Savings are means, in percent of the baseline's GPU energy.\n");
    let columns = [
        "Scenario",
        "Bound",
        "Runs",
        "Kept",
        "Worst excess",
        "Saving",
        "Own best",
        "Share",
        "Own best, run time only",
        "Common best",
        "MAX-Q (kept)",
        "Memory rule (kept)",
        "Guarded rule (kept)",
        "Slowdown error (covered, width)",
        "Saving error (covered, width)",
        "Signal measured",
        "Writes an hour",
    ];
    println!(
        "| {} |\n|{}",
        columns.join(" | "),
        "---|".repeat(columns.len())
    );
    for (scenario, name) in Scenario::ALL.into_iter().zip(&known_names) {
        if !names.is_empty() && !names.contains(name) {
            continue;
        }
        for bound in BOUNDS {
            let mut results = run_trials(&dataset, scenario, bound, run_count.get());
            print_row(name, &results);
            while !names.is_empty() && !results.trials.is_empty() {
                let program_name = results.trials[0].program_name.clone();
                let is_same = |trial: &mut Trial| trial.program_name == program_name;
                let trials = results.trials.extract_if(.., is_same).collect();
                print_row(&program_name, &Trials { trials, ..results });
            }
        }
    }
    Ok(())
}

fn print_row(name: &str, results: &Trials) {
    let format_share = |share: f64| format!("{:.0}%", 100.0 * share);
    let format_points = |share: f64| format!("{:.1}", 100.0 * share);
    let format_pair =
        |points, share| format!("{} ({})", format_points(points), format_share(share));
    let format_alternative = |read: fn(&Trial) -> _| {
        let score = results.compute_score(read);
        format_pair(score.mean_saving, score.kept_share)
    };
    let format_accuracy = |read: fn(&Trial) -> _| {
        let accuracy = results.compute_accuracy(read);
        let [error, width] = [accuracy.median_error, accuracy.width].map(format_points);
        format!("{error} ({}, {width})", format_share(accuracy.coverage))
    };
    let average = |read: fn(&Trial) -> f64| compute_mean(results.trials.iter().map(read));
    let auto = results.compute_score(|trial| trial.auto);
    let best_saving = results.compute_best_saving();
    let run_time_best = results.compute_score(|t| t.find_best_fixed(results.bound, |o| o.slowdown));
    let cells = [
        name.to_owned(),
        format_share(results.bound),
        results.trials.len().to_string(),
        format_share(auto.kept_share),
        format_points(auto.max_excess),
        format_points(auto.mean_saving),
        format_points(best_saving),
        format_share(auto.mean_saving / best_saving),
        format_points(run_time_best.mean_saving),
        format_points(results.compute_best_common_saving(auto.kept_share)),
        format_alternative(|trial| trial.max_q),
        format_alternative(|trial| trial.memory_rule),
        format_alternative(|trial| trial.guarded_memory_rule),
        format_accuracy(|trial| (trial.estimated_slowdown, trial.auto.slowdown)),
        format_accuracy(|trial| (trial.estimated_saving, trial.auto.saving)),
        format_share(average(|trial| {
            f64::from(trial.signal == SignalQuality::Measured)
        })),
        format!("{:.0}", average(|trial| trial.writes_per_hour)),
    ];
    println!("| {} |", cells.join(" | "));
}
