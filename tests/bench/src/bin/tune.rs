//! The quality of `gpupower tune`'s recommendations, on simulated boards and workloads.
//!
//! usage: tune [FIRST_SEED [COUNT]]. Seeds below 1000 were used to develop the search.

use std::process::ExitCode;

use fastrand::Rng;
use gpupower_profiles::{Catalog, KnownBoard, Values, resolve_profile};
use gpupower_tune::search::{
    BASELINE, Goal, Objective, Parameter, Sample, Search, Setting, Verdict, WorkSize,
};
use nvml_sim::Board;
use nvml_sim::model::{Settings, Workload, operating_point};

const BOARDS: [&str; 3] = ["A100", "H100", "B200"];
const WORKLOAD_CLASSES: [WorkloadClass; 3] = [
    WorkloadClass {
        name: "compute-bound",
        compute_fraction: [0.7, 1.0],
        intensity: [1.0, 3.3],
        max_q_profile: "MAX-Q-Training",
    },
    WorkloadClass {
        name: "mixed",
        compute_fraction: [0.2, 0.7],
        intensity: [0.6, 1.5],
        max_q_profile: "MAX-Q-HPC",
    },
    WorkloadClass {
        name: "memory-bound",
        compute_fraction: [0.0, 0.1],
        intensity: [0.3, 0.8],
        max_q_profile: "MAX-Q-Inference",
    },
];
/// The relative standard deviation of a run's time and, independently, of its mean power.
const NOISE: f64 = 0.02;
const MAX_SLOWDOWN: f64 = 0.03;
const SWEEP_REPEATS: usize = 5;

#[derive(Clone, Copy)]
struct WorkloadClass {
    name: &'static str,
    compute_fraction: [f64; 2],
    intensity: [f64; 2],
    /// The shipped profile for this class.
    max_q_profile: &'static str,
}

struct Case {
    board: &'static Board,
    workload: Workload,
    candidates: Vec<(Setting, Settings)>,
    max_q: Settings,
}

/// The noise-free result of a setting.
#[derive(Clone, Copy)]
struct Score {
    saving_percent: f64,
    is_within_bound: bool,
}

struct CaseResult {
    class_name: &'static str,
    board_name: &'static str,
    tune: Score,
    sweep: Score,
    max_q: Score,
    optimal_saving_percent: f64,
    run_count: usize,
    sweep_run_count: usize,
    /// Every simulated workload does a fixed amount of work, so this is a false positive.
    is_fixed_duration: bool,
}

impl Case {
    fn generate(model: &str, class: WorkloadClass, rng: &mut Rng) -> Self {
        let mut sample_uniform = |[low, high]: [f64; 2]| low + (high - low) * rng.f64();
        let workload = Workload::new(
            sample_uniform(class.compute_fraction),
            sample_uniform(class.intensity),
        );
        let board = Board::from_key(model);
        let catalog = Catalog::from_text("").expect("the shipped profiles");
        let capabilities = KnownBoard::find(model)
            .expect("a known board")
            .get_capabilities();
        let resolve_profile = |name: &str| {
            let profile = catalog.get(name).expect("a shipped profile");
            let settings = resolve_profile(&profile, &Values::default(), &capabilities)
                .target
                .settings;
            Settings {
                cap_w: settings.limit.map(|limit| limit.watts() as f64),
                clock_lock: settings.gpu_clock.map(|lock| (lock.min.0, lock.max.0)),
                wpps: settings.wpps.ids().map(u32::from).collect(),
            }
        };
        let (max_watts, max_mhz) = (f64::from(board.default_w), f64::from(board.max_mhz));
        let mut all_settings: Vec<_> = (catalog.profiles())
            .map(|profile| (true, resolve_profile(&profile.name)))
            .collect();
        for level in Parameter::PowerLimit.list_levels(f64::from(board.min_w) / max_watts) {
            let settings = Settings {
                cap_w: Some((level.ratio * max_watts).round()),
                ..Settings::default()
            };
            all_settings.push((false, settings));
        }
        for level in Parameter::MaxGpuClock.list_levels(f64::from(board.min_mhz) / max_mhz) {
            let mut clocks = board.graphics_mhz().into_iter();
            let clock = clocks.find(|&mhz| f64::from(mhz) <= level.ratio * max_mhz);
            let settings = Settings {
                clock_lock: clock.map(|mhz| (board.min_mhz, mhz)),
                ..Settings::default()
            };
            all_settings.push((false, settings));
        }
        let mut candidates = vec![(Setting::BASELINE, Settings::default())];
        for (is_site_profile, settings) in all_settings {
            let level = match (settings.cap_w, settings.clock_lock, &settings.wpps[..]) {
                (Some(watts), None, []) => Some(Parameter::PowerLimit.at_ratio(watts / max_watts)),
                (None, Some((_, mhz)), []) => {
                    Some(Parameter::MaxGpuClock.at_ratio(f64::from(mhz) / max_mhz))
                }
                _ => None,
            };
            if candidates.iter().all(|(_, known)| *known != settings) {
                candidates.push((
                    Setting {
                        level,
                        is_site_profile,
                    },
                    settings,
                ));
            }
        }
        Self {
            board,
            workload,
            candidates,
            max_q: resolve_profile(class.max_q_profile),
        }
    }

    fn compute_exact_sample(&self, settings: &Settings) -> Sample {
        let point = operating_point(self.board, self.workload, settings);
        Sample {
            seconds: 1.0 / point.speed,
            watts: point.watts,
        }
    }

    fn simulate_run(&self, setting_index: usize, rng: &mut Rng) -> Sample {
        // The Box-Muller transform.
        let mut sample_noise = || {
            let radius = (-2.0 * (1.0 - rng.f64()).ln()).sqrt();
            1.0 + NOISE * radius * (std::f64::consts::TAU * rng.f64()).cos()
        };
        let exact = self.compute_exact_sample(&self.candidates[setting_index].1);
        Sample {
            seconds: exact.seconds * sample_noise(),
            watts: exact.watts * sample_noise(),
        }
    }

    fn compute_score(&self, settings: &Settings) -> Score {
        let sample = self.compute_exact_sample(settings);
        let baseline = self.compute_exact_sample(&Settings::default());
        Score {
            saving_percent: 100.0 * (1.0 - sample.joules() / baseline.joules()),
            is_within_bound: sample.seconds <= baseline.seconds * (1.0 + MAX_SLOWDOWN),
        }
    }

    fn run_search(&self, rng: &mut Rng) -> Search {
        let objective = Objective {
            goal: Goal::Energy,
            max_slowdown: MAX_SLOWDOWN,
            non_gpu_watts: 0.0,
            work_size: WorkSize::Unverified,
        };
        let settings = self.candidates.iter().map(|&(setting, _)| setting);
        let mut search = Search::new(settings.collect(), objective);
        while let Some(trial) = search.next_trial(Search::DEFAULT_MAX_RUNS - search.runs().len()) {
            search.record_run(trial, Some(self.simulate_run(trial.setting_index, rng)));
        }
        search
    }

    /// Runs every candidate equally often, and returns the one with the least energy whose mean
    /// time is within the bound.
    fn run_sweep(&self, rng: &mut Rng) -> usize {
        let sum_runs = |index| {
            let runs = (0..SWEEP_REPEATS).map(|_| self.simulate_run(index, rng));
            runs.fold((0.0, 0.0), |(seconds, joules), run| {
                (seconds + run.seconds, joules + run.joules())
            })
        };
        let (seconds, joules): (Vec<f64>, Vec<f64>) =
            (0..self.candidates.len()).map(sum_runs).unzip();
        (0..self.candidates.len())
            .filter(|&index| seconds[index] <= seconds[BASELINE] * (1.0 + MAX_SLOWDOWN))
            .min_by(|&left, &right| joules[left].total_cmp(&joules[right]))
            .unwrap_or(BASELINE)
    }
}

fn evaluate_seed(seed: u64) -> CaseResult {
    let (board_name, class) = (
        BOARDS[seed as usize % 3],
        WORKLOAD_CLASSES[seed as usize / 3 % 3],
    );
    let rng = &mut Rng::with_seed(seed);
    let case = Case::generate(board_name, class, rng);
    let score_candidate = |index: usize| case.compute_score(&case.candidates[index].1);
    let search = case.run_search(rng);
    let verdict = search.compute_verdict();
    CaseResult {
        class_name: class.name,
        board_name,
        tune: score_candidate(match verdict {
            Verdict::Gain(selection) => selection.measured.setting_index,
            Verdict::NoGain | Verdict::FixedDuration | Verdict::TooFewRuns => BASELINE,
        }),
        sweep: score_candidate(case.run_sweep(rng)),
        max_q: case.compute_score(&case.max_q),
        optimal_saving_percent: ((0..case.candidates.len()).map(score_candidate))
            .filter(|score| score.is_within_bound)
            .fold(0.0, |maximum, score| score.saving_percent.max(maximum)),
        run_count: search.runs().len(),
        sweep_run_count: case.candidates.len() * SWEEP_REPEATS,
        is_fixed_duration: matches!(verdict, Verdict::FixedDuration),
    }
}

fn compute_median(results: &[&CaseResult], metric: impl Fn(&CaseResult) -> f64) -> f64 {
    let mut values: Vec<f64> = results.iter().map(|result| metric(result)).collect();
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

fn compute_within_bound_percent(
    results: &[&CaseResult],
    get_score: fn(&CaseResult) -> Score,
) -> f64 {
    let within_bound = results
        .iter()
        .filter(|result| get_score(result).is_within_bound);
    100.0 * within_bound.count() as f64 / results.len() as f64
}

/// In percentage points of saving.
fn compute_median_gap(results: &[&CaseResult]) -> f64 {
    compute_median(results, |result| {
        result.optimal_saving_percent - result.tune.saving_percent
    })
}

/// The search's largest run count, as a percentage of the sweep's.
fn compute_max_run_percent(results: &[&CaseResult]) -> f64 {
    (results.iter())
        .map(|result| 100.0 * result.run_count as f64 / result.sweep_run_count as f64)
        .fold(0.0, f64::max)
}

fn print_group(name: &str, results: &[&CaseResult]) {
    let format_scores = |get_score: fn(&CaseResult) -> Score| {
        let saving = compute_median(results, |result| get_score(result).saving_percent);
        format!(
            "{saving:.1}% | {:.0}%",
            compute_within_bound_percent(results, get_score)
        )
    };
    println!(
        "| {name} | {} | {:.1}% | {} | {:.1} | {:.0} | {} | {:.0} | {} |",
        results.len(),
        compute_median(results, |result| result.optimal_saving_percent),
        format_scores(|result| result.tune),
        compute_median_gap(results),
        compute_median(results, |result| result.run_count as f64),
        format_scores(|result| result.sweep),
        compute_median(results, |result| result.sweep_run_count as f64),
        format_scores(|result| result.max_q),
    );
}

fn main() -> ExitCode {
    let numbers: Result<Vec<u64>, _> = std::env::args().skip(1).map(|arg| arg.parse()).collect();
    let (first_seed, case_count) = match numbers.as_deref() {
        Ok([]) => (1000, 270),
        Ok(&[first_seed]) => (first_seed, 270),
        Ok(&[first_seed, case_count]) if case_count >= 9 => (first_seed, case_count),
        _ => {
            eprintln!("usage: tune [FIRST_SEED [COUNT]], with a count of at least 9");
            return ExitCode::from(2);
        }
    };
    let results: Vec<_> = (first_seed..)
        .take(case_count as usize)
        .map(evaluate_seed)
        .collect();
    let results: Vec<&CaseResult> = results.iter().collect();
    println!(
        "Simulated: {case_count} workloads from seed {first_seed}; medians of energy saved.\n"
    );
    println!(
        "| Workloads | n | Optimum | tune saves | within bound | gap | runs \
         | Sweep saves | within bound | runs | MAX-Q saves | within bound |\n|{}",
        "---|".repeat(12)
    );
    print_group("all", &results);
    for name in WORKLOAD_CLASSES
        .map(|class| class.name)
        .into_iter()
        .chain(BOARDS)
    {
        let mut group = results.clone();
        group.retain(|result| result.class_name == name || result.board_name == name);
        print_group(name, &group);
    }
    let false_positives = results.iter().filter(|result| result.is_fixed_duration);
    println!(
        "\n{} workloads were misclassified as fixed-duration",
        false_positives.count()
    );
    let within_bound = compute_within_bound_percent(&results, |result| result.tune);
    let (gap, run_percent) = (
        compute_median_gap(&results),
        compute_max_run_percent(&results),
    );
    let targets = [
        (
            within_bound >= 90.0,
            format!("{within_bound:.1}% within the bound (90%)"),
        ),
        (gap <= 2.0, format!("median gap of {gap:.2} points (2)")),
        (
            run_percent <= 25.0,
            format!("at most {run_percent:.1}% of the sweep's runs (25%)"),
        ),
    ];
    for (is_met, description) in &targets {
        println!("{}: {description}", if *is_met { "met" } else { "MISSED" });
    }
    ExitCode::from(u8::from(targets.iter().any(|(is_met, _)| !is_met)))
}

#[test]
fn search_is_near_optimal_in_a_quarter_of_the_runs() {
    let results: Vec<CaseResult> = (0..9).map(evaluate_seed).collect();
    let results: Vec<&CaseResult> = results.iter().collect();
    assert!(compute_within_bound_percent(&results, |result| result.tune) > 85.0);
    assert!(
        compute_median_gap(&results) < 3.0,
        "{}",
        compute_median_gap(&results)
    );
    assert!(compute_max_run_percent(&results) <= 25.0);
}
