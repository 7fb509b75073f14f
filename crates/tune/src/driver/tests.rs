//! The driver against a fake `StepRunner` with a virtual clock.

use std::time::Duration;

use gpupower_base::{ClockRange, GpuSettings, Megahertz, Milliwatts, Status};
use gpupower_profiles::Catalog;
use regex_lite::Regex;

use super::allocation::build_salloc_options;
use super::candidates::{CandidateKind, SearchSpace, resolve_baseline};
use super::error::TuneError;
use super::options::Options;
use super::results::{Outcome, Results};
use super::runner::StepRunner;
use super::script::LaunchMode;
use super::session::Session;
use super::step::{RunFailure, StepMeasurement, StepOutcome, StopReason};
use super::warnings::Warning;
use crate::search::Goal;

const PROFILE_NAMES: [&str; 3] = ["stock", "capped", "also-capped"];

/// Two nodes with a 700 W, 2000 MHz GPU each. The program is memory-bound down to 1220 MHz.
struct FakeRunner {
    remaining_time: Duration,
    is_allowed: fn(&str) -> bool,
    /// Takes the run number and the run's measurement.
    modify_outcome: fn(usize, StepMeasurement) -> StepOutcome,
}

impl Default for FakeRunner {
    fn default() -> Self {
        Self {
            remaining_time: Duration::from_secs(36_000),
            is_allowed: |_| true,
            modify_outcome: |_, step| StepOutcome::Finished(Ok(step)),
        }
    }
}

fn simulate_step(power_profile: &str) -> StepMeasurement {
    let find_value = |key: &str, maximum: u32| {
        let (_, value) = power_profile.split_once(key)?;
        let number: u32 = value
            .trim_end_matches(|c: char| !c.is_ascii_digit())
            .parse()
            .unwrap();
        Some(if value.ends_with('%') {
            maximum * number / 100
        } else {
            number
        })
    };
    let profile_watts = if power_profile.contains("capped") {
        595
    } else {
        700
    };
    let limit = find_value("power_limit=", 700).map_or(profile_watts, |watts| watts.max(350));
    // The supported clocks are multiples of 25 MHz.
    let clock = find_value("max_gpu_clock=", 2000).map(|mhz| mhz / 25 * 25);
    let ratio = f64::from(clock.unwrap_or(2000)) / 2000.0;
    let seconds = 40.0 * (0.61 / ratio).max(1.0);
    StepMeasurement {
        node_count: 2,
        gpu_count: 2,
        seconds,
        joules: Some(2.0 * seconds * (150.0 + 200.0 * ratio * ratio)),
        node_joules: None,
        effective: GpuSettings {
            limit: Some(Milliwatts::from_watts(limit.into())),
            gpu_clock: clock.map(|mhz| ClockRange {
                min: Megahertz(200),
                max: Megahertz(mhz),
            }),
            ..GpuSettings::default()
        },
        status: Status::OK,
        throughput: Some(1000.0 / seconds),
    }
}

impl StepRunner for FakeRunner {
    fn run_probe(&mut self, power_profile: &str) -> Result<StepOutcome, TuneError> {
        let step = (self.is_allowed)(power_profile).then(|| simulate_step(power_profile));
        let message = Some("denied".to_owned());
        Ok(StepOutcome::Finished(
            step.ok_or(RunFailure::NotApplied { message }),
        ))
    }

    fn run_command(
        &mut self,
        run_number: usize,
        power_profile: &str,
    ) -> Result<StepOutcome, TuneError> {
        let step = simulate_step(power_profile);
        let Some(remaining_time) =
            (self.remaining_time).checked_sub(Duration::from_secs_f64(step.seconds))
        else {
            return Ok(StepOutcome::Stopped(StopReason::OutOfTime));
        };
        self.remaining_time = remaining_time;
        Ok((self.modify_outcome)(run_number, step))
    }

    fn remaining_time(&self) -> Duration {
        self.remaining_time
    }

    fn launch_mode(&self) -> LaunchMode {
        LaunchMode::Tasks
    }
}

fn build_options() -> Options {
    Options {
        command: vec!["train".into()],
        goal: Goal::Energy,
        max_slowdown: 0.03,
        throughput: None,
        unit: None,
        has_fixed_work: false,
        baseline: None,
        non_gpu_watts: None,
        site_non_gpu_watts: None,
        budget: Duration::from_secs(90),
        max_runs: 40,
        srun_options: Vec::new(),
        salloc_options: Vec::new(),
    }
}

fn probe_with_policy(
    is_allowed: fn(&str) -> bool,
    baseline: Option<&str>,
) -> Result<SearchSpace, TuneError> {
    let mut runner = FakeRunner {
        is_allowed,
        ..FakeRunner::default()
    };
    SearchSpace::probe_settings(&mut runner, &PROFILE_NAMES, baseline)
}

fn run_session(options: &Options, mut runner: FakeRunner) -> Results {
    let space = SearchSpace::probe_settings(&mut runner, &PROFILE_NAMES, None).unwrap();
    let mut session = Session::new(options, space);
    session.run_trials(&mut runner, |_| {}).unwrap();
    Results::new(&session, 7)
}

#[test]
fn equivalent_profiles_and_levels_are_merged() {
    let candidates = probe_with_policy(|_| true, None).unwrap().candidates;
    assert_eq!(candidates[0].equivalent_profiles, ["stock"]);
    assert_eq!(candidates[1].equivalent_profiles, ["also-capped"]);
    assert_eq!(candidates[1].setting.level.unwrap().ratio, 0.85);
    let limits = candidates
        .iter()
        .filter(|candidate| candidate.kind() == CandidateKind::PowerLimit);
    let limits: Vec<String> = limits.map(ToString::to_string).collect();
    assert_eq!(limits.last().unwrap(), "none,power_limit=350W");
    assert!(!limits.contains(&"none,power_limit=595W".to_owned()));
}

#[test]
fn fixed_profile_becomes_the_baseline_unless_another_is_requested() {
    let is_allowed = |power_profile: &str| power_profile.starts_with("capped");
    let space = probe_with_policy(is_allowed, None).unwrap();
    assert!(
        space
            .candidates
            .iter()
            .all(|candidate| candidate.profile == "capped")
    );
    assert_eq!(space.skipped[0].to_string(), "stock is not tried: denied");
    let error = probe_with_policy(is_allowed, Some("stock")).unwrap_err();
    assert_eq!(error.to_string(), "cannot run the baseline: denied");
}

#[test]
fn self_tuning_profile_is_neither_a_candidate_nor_a_baseline() {
    let catalog = Catalog::from_text("").unwrap();
    let mut runner = FakeRunner {
        is_allowed: |power_profile| {
            assert_ne!(power_profile, "auto");
            true
        },
        ..FakeRunner::default()
    };
    SearchSpace::probe_catalog(&mut runner, &catalog, None).unwrap();
    assert_eq!(
        resolve_baseline(&catalog, "max_q_hpc").unwrap(),
        "MAX-Q-HPC"
    );
    let error = resolve_baseline(&catalog, "AUTO").unwrap_err().to_string();
    assert!(error.starts_with("profile auto tunes itself"), "{error}");
}

#[test]
fn search_space_needs_a_second_setting() {
    let error = probe_with_policy(|power_profile| power_profile == "none", None).unwrap_err();
    assert_eq!(
        error.to_string(),
        "nothing to compare with the baseline: denied"
    );
}

#[test]
fn recommendation_names_a_supported_clock_and_counts_every_node() {
    let options = Options {
        non_gpu_watts: Some(350.0),
        ..build_options()
    };
    let results = run_session(&options, FakeRunner::default());
    assert!(
        results.is_conclusive() && results.warnings.is_empty(),
        "{:?}",
        results.warnings
    );
    let recommendation = results.recommendation.unwrap();
    assert_eq!(recommendation.power_profile, "none,max_gpu_clock=1225MHz");
    assert!(
        recommendation
            .toml
            .ends_with("time +0.0%\"\nmax_gpu_clock = \"1225MHz\"\n")
    );
    // Each node drops from 350 + 350 W to 225 + 350 W.
    assert!((recommendation.work_at_fixed_power.value - (700.0 / 575.0 - 1.0)).abs() < 1e-3);
}

#[test]
fn measured_node_power_replaces_the_sites_value_but_not_the_users() {
    let modify_outcome = |_, step: StepMeasurement| {
        let node_joules = step
            .joules
            .map(|joules| joules + 2.0 * 350.0 * step.seconds);
        StepOutcome::Finished(Ok(StepMeasurement {
            node_joules,
            ..step
        }))
    };
    for (non_gpu_watts, expected_watts) in [(None, 350.0), (Some(50.0), 50.0)] {
        let options = Options {
            goal: Goal::PerfPerWatt,
            non_gpu_watts,
            site_non_gpu_watts: Some(1200.0),
            ..build_options()
        };
        let results = run_session(
            &options,
            FakeRunner {
                modify_outcome,
                ..FakeRunner::default()
            },
        );
        assert_eq!(results.non_gpu_watts, Some(expected_watts));
        assert_eq!(results.is_non_gpu_watts_measured, non_gpu_watts.is_none());
        let gain = results.recommendation.unwrap().work_at_fixed_power.value;
        let expected_gain = (350.0 + expected_watts) / (225.0 + expected_watts) - 1.0;
        assert!((gain - expected_gain).abs() < 1e-3, "{gain}");
    }
}

#[test]
fn short_budget_reserves_time_for_the_confirmation() {
    let remaining_time = Duration::from_secs(700);
    let results = run_session(
        &build_options(),
        FakeRunner {
            remaining_time,
            ..FakeRunner::default()
        },
    );
    assert_eq!(results.stopped, None);
    assert!(results.recommendation.unwrap().confirmed);
    assert_eq!(results.warnings, [Warning::TimeLimited]);
}

#[test]
fn invalid_measurements_are_excluded_and_an_interruption_keeps_the_runs() {
    let modify_outcome = |run_number, step| {
        StepOutcome::Finished(Ok(match run_number {
            3 => StepMeasurement {
                gpu_count: 1,
                ..step
            },
            5 => StepMeasurement {
                joules: None,
                status: Status::COUNTER_RESET,
                ..step
            },
            8 => return StepOutcome::Stopped(StopReason::Interrupted),
            _ => step,
        }))
    };
    let results = run_session(
        &build_options(),
        FakeRunner {
            modify_outcome,
            ..FakeRunner::default()
        },
    );
    let errors: Vec<_> = results.runs.iter().flat_map(|run| &run.error).collect();
    assert_eq!(
        errors,
        [
            "only 1 of 2 GPUs reported",
            "no valid energy reading (counter-reset)"
        ]
    );
    assert!(results.warnings.contains(&Warning::FailedRuns {
        failed_count: 2,
        run_count: 7
    }));
    assert!(!results.is_conclusive());
}

#[test]
fn fixed_duration_needs_a_throughput() {
    let build_runner = |is_allowed| FakeRunner {
        is_allowed,
        modify_outcome: |_, step| {
            let limit_ratio = step.effective.limit.unwrap().watts() as f64 / 700.0;
            let joules = step
                .joules
                .map(|joules| joules / step.seconds * 40.0 * limit_ratio.sqrt());
            StepOutcome::Finished(Ok(StepMeasurement {
                seconds: 40.0,
                joules,
                ..step
            }))
        },
        ..FakeRunner::default()
    };
    let results = run_session(&build_options(), build_runner(|_| true));
    assert_eq!(results.verdict, Outcome::FixedDuration);
    assert!(results.recommendation.is_none() && !results.is_conclusive());

    // The site's profiles alone do not throttle enough to decide it.
    let results = run_session(&build_options(), build_runner(|value| !value.contains('=')));
    assert_eq!(results.warnings, [Warning::ConstantRunTime]);

    let options = Options {
        throughput: Regex::new("(.*)").ok(),
        ..build_options()
    };
    let results = run_session(&options, build_runner(|_| true));
    assert_eq!((results.verdict, results.warnings), (Outcome::Gain, vec![]));
}

#[test]
fn command_line_overrides_directives_and_gpus_are_requested_once() {
    for (directives, command_line, expected) in [
        ("", "", "--gpus-per-node=1"),
        ("--gres=scratch:9", "", "--gres=scratch:9 --gpus-per-node=1"),
        (
            "--nodes=2 --gres=gpu:4",
            "--nodes=1",
            "--nodes=2 --gres=gpu:4 --nodes=1",
        ),
        ("--nodes=2 --gres=gpu:4", "--gpus=2", "--nodes=2 --gpus=2"),
    ] {
        let split_words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        let options = Options {
            salloc_options: split_words(command_line),
            ..build_options()
        };
        let arguments = build_salloc_options(&options, split_words(directives)).join(" ");
        assert_eq!(
            arguments,
            format!("--job-name=gpupower-tune --time=2 {expected}")
        );
    }
}
