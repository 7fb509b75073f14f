//! The benchmark's targets, on generated curves and noise with fixed seeds.

use gpupower_auto_bench::data::Dataset;
use gpupower_auto_bench::program::Program;
use gpupower_auto_bench::scenario::Scenario;
use gpupower_auto_bench::score::{Accuracy, Trials, run_trials};
use gpupower_autotune::SignalQuality;

#[track_caller]
fn assert_bound_kept(results: &Trials) {
    let score = results.compute_score(|trial| trial.auto);
    let scenario = results.scenario;
    assert!(score.kept_share >= 0.95, "{scenario:?}: {score:?}");
    assert!(score.max_excess <= 0.02, "{scenario:?}: {score:?}");
}

/// Returns the accuracy of the slowdown and of the saving.
#[track_caller]
fn assert_intervals_cover(results: &Trials) -> [Accuracy; 2] {
    let accuracies = [
        results.compute_accuracy(|trial| (trial.estimated_slowdown, trial.auto.slowdown)),
        results.compute_accuracy(|trial| (trial.estimated_saving, trial.auto.saving)),
    ];
    let is_covered = accuracies.iter().all(|accuracy| accuracy.coverage >= 0.9);
    assert!(is_covered, "{:?}: {accuracies:?}", results.scenario);
    accuracies
}

#[track_caller]
fn assert_estimates_accurate(results: &Trials) {
    for accuracy in assert_intervals_cover(results) {
        assert!(
            accuracy.median_error <= 0.01,
            "{:?}: {accuracy:?}",
            results.scenario
        );
    }
}

/// Runs `scenario` at 3%, and checks the bound and the share of each job's best fixed saving.
fn assert_targets(scenario: Scenario, run_count: usize, min_saving_share: f64) -> Trials {
    let results = run_trials(&Dataset::generate(), scenario, 0.03, run_count);
    assert_bound_kept(&results);
    let share =
        results.compute_score(|trial| trial.auto).mean_saving / results.compute_best_saving();
    assert!(
        share >= min_saving_share,
        "{scenario:?} saves {share} of the best"
    );
    results
}

#[test]
fn a_one_hour_job_saves_nearly_as_much_as_its_best_setting() {
    assert_targets(Scenario::OneHour, 1, 0.9);
}

#[test]
fn a_five_minute_job_saves_three_quarters_and_its_estimates_are_accurate() {
    let results = assert_targets(Scenario::FiveMinutes, 10, 0.75);
    assert_estimates_accurate(&results);
}

#[test]
fn a_one_minute_job_has_accurate_estimates() {
    assert_estimates_accurate(&assert_targets(Scenario::OneMinute, 25, 0.4));
}

#[test]
fn the_interval_covers_the_error_of_a_signal() {
    let mut dataset = Dataset::generate();
    // The memory signal shows 70% of the loss on half of the programs, and 130% on the others.
    for (program, error) in dataset.programs.iter_mut().zip([0.3, -0.3].repeat(2)) {
        for point in &mut program.points {
            point.signal_ratio = point.time.powf(error);
        }
    }
    let results = run_trials(&dataset, Scenario::RecordedSignal, 0.03, 1);
    assert_bound_kept(&results);
    assert_estimates_accurate(&results);
    assert_intervals_cover(&run_trials(
        &dataset,
        Scenario::RecordedSignalAlone,
        0.03,
        1,
    ));
}

#[test]
fn a_moving_site_limit_leaves_the_bound_and_the_estimates_intact() {
    for (scenario, min_saving_share) in [
        (Scenario::LooseLimit, 0.9),
        (Scenario::TightLimit(8), 0.0),
        (Scenario::TightLimit(120), 0.5),
        (Scenario::SynchronousTightLimit(120), 0.25),
    ] {
        assert_estimates_accurate(&assert_targets(scenario, 1, min_saving_share));
    }
}

#[test]
fn without_a_signal_busy_time_that_grows_faster_than_the_clock_falls_keeps_the_bound() {
    let mut program = Program::generate(1.0, 0.5, 350.0);
    // Half of its time follows the clock, so its busy time grows 1.25 times as fast.
    program.busy_share = 0.4;
    let dataset = Dataset {
        programs: vec![program],
        ..Dataset::generate()
    };
    for scenario in [Scenario::NoSignal, Scenario::BeforeHopper] {
        let results = run_trials(&dataset, scenario, 0.1, 1);
        assert_bound_kept(&results);
        assert!(results.trials[0].auto.bounded_slowdown > 0.05);
    }
}

#[test]
fn different_phases_save_more_than_any_fixed_setting() {
    assert_targets(Scenario::Phases(300), 1, 1.0);
}

#[test]
fn difficult_loads_and_boards_keep_the_bound_and_still_save() {
    for scenario in [
        Scenario::Phases(30),
        Scenario::InputBound,
        Scenario::Stalls,
        Scenario::NoMemoryTraffic,
        Scenario::LockPenalty,
        Scenario::UnderCap,
        Scenario::CapsOnly,
    ] {
        assert_targets(scenario, 1, 0.7);
    }
}

#[test]
fn a_synchronous_job_keeps_the_bound_as_a_whole() {
    assert_targets(Scenario::Synchronous(8), 1, 0.8);
}

#[test]
fn without_a_signal_the_clock_falls_by_the_bound_and_the_result_says_so() {
    for (scenario, expected_signal) in [
        (Scenario::NoSignal, SignalQuality::Weak),
        (Scenario::BeforeHopper, SignalQuality::Unavailable),
    ] {
        let results = assert_targets(scenario, 1, 0.25);
        assert!(
            results
                .trials
                .iter()
                .all(|trial| trial.signal == expected_signal)
        );
    }
}
