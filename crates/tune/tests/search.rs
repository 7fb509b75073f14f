//! The search against closed-form workloads, independent of the GPU simulator.

use gpupower_tune::search::{
    BASELINE, Goal, Objective, Parameter, Phase, Sample, Search, Selection, Setting, Verdict,
    WorkSize, find_pareto_front,
};

const ENERGY_OBJECTIVE: Objective = Objective {
    goal: Goal::Energy,
    max_slowdown: 0.03,
    non_gpu_watts: 0.0,
    work_size: WorkSize::Unverified,
};

/// The baseline and every level of the clock.
fn list_settings() -> Vec<Setting> {
    let levels = Parameter::MaxGpuClock.list_levels(0.0);
    let levels = levels.map(|level| Setting {
        level: Some(level),
        is_site_profile: false,
    });
    [Setting::BASELINE].into_iter().chain(levels).collect()
}

fn get_clock_ratio(setting_index: usize) -> f64 {
    (list_settings()[setting_index].level).map_or(1.0, |level| level.ratio)
}

/// `workload` takes the clock ratio and the index of the run.
fn run_search(
    objective: Objective,
    max_runs: usize,
    mut workload: impl FnMut(f64, usize) -> Option<Sample>,
) -> Search {
    let mut search = Search::new(list_settings(), objective);
    while let Some(trial) = search.next_trial(max_runs - search.runs().len()) {
        let sample = workload(get_clock_ratio(trial.setting_index), search.runs().len());
        search.record_run(trial, sample);
    }
    search
}

fn expect_gain(search: &Search) -> Selection {
    match search.compute_verdict() {
        Verdict::Gain(selection) => selection,
        verdict => panic!("expected a gain, got {verdict:?}"),
    }
}

fn get_selected_ratio(search: &Search) -> f64 {
    get_clock_ratio(expect_gain(search).measured.setting_index)
}

/// Memory-bound down to a clock ratio of 0.6, and compute-bound below it.
fn simulate_memory_bound(ratio: f64) -> Option<Sample> {
    Some(Sample {
        seconds: 100.0 * (0.6 / ratio).max(1.0),
        watts: 200.0 + 400.0 * ratio * ratio,
    })
}

#[test]
fn noiseless_workload_converges_to_its_knee_in_few_runs() {
    let search = run_search(ENERGY_OBJECTIVE, 80, |ratio, _| {
        simulate_memory_bound(ratio)
    });
    let ratio = get_selected_ratio(&search);
    assert!((0.59..0.63).contains(&ratio), "{ratio}");
    assert!(expect_gain(&search).is_confirmed && search.runs().len() < 45);
    assert!(!search.may_have_fixed_duration());
}

#[test]
fn each_goal_has_its_own_optimum() {
    let simulate_run = |ratio: f64| Sample {
        seconds: 0.5 + 0.5 / ratio,
        watts: 150.0 + 550.0 * ratio.powi(3),
    };
    for (goal, non_gpu_watts) in [
        (Goal::Energy, 0.0),
        (Goal::Edp, 0.0),
        (Goal::PerfPerWatt, 900.0),
    ] {
        let objective = Objective {
            goal,
            max_slowdown: 2.0,
            non_gpu_watts,
            ..ENERGY_OBJECTIVE
        };
        let compute_cost = |ratio| objective.compute_cost(simulate_run(ratio));
        let ratios = (0..list_settings().len()).map(get_clock_ratio);
        let min_cost = ratios.map(compute_cost).fold(f64::MAX, f64::min);
        let search = run_search(objective, 80, |ratio, _| Some(simulate_run(ratio)));
        let ratio = get_selected_ratio(&search);
        assert!(compute_cost(ratio) < 1.02 * min_cost, "{goal:?}: {ratio}");
    }
}

#[test]
fn pure_noise_rarely_yields_a_false_positive() {
    let false_positives = (0..20).filter(|&seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let search = run_search(ENERGY_OBJECTIVE, 40, |_, _| {
            let [seconds, watts] = [(); 2].map(|()| 0.965 + 0.07 * rng.f64());
            Some(Sample { seconds, watts })
        });
        !matches!(search.compute_verdict(), Verdict::NoGain)
    });
    assert!(false_positives.count() <= 2);
}

#[test]
fn warm_up_is_excluded_from_statistics() {
    let search = run_search(ENERGY_OBJECTIVE, 30, |ratio, run_index| {
        simulate_memory_bound(if run_index == 0 { 0.1 } else { ratio })
    });
    assert_eq!(search.runs()[0].trial.phase, Phase::WarmUp);
    assert!((search.list_comparisons()[BASELINE].geometric_mean.seconds - 100.0).abs() < 1e-9);
    assert_eq!(search.detect_drift(), None);
}

#[test]
fn rising_power_is_reported_as_drift_and_not_as_gain() {
    let search = run_search(ENERGY_OBJECTIVE, 40, |_, run_index| {
        Some(Sample {
            seconds: 1.0,
            watts: 300.0 + 2.0 * run_index as f64,
        })
    });
    assert!(search.detect_drift().is_some_and(|drift| drift > 0.03));
    assert!(matches!(search.compute_verdict(), Verdict::NoGain));
}

#[test]
fn failing_levels_are_excluded() {
    let search = run_search(ENERGY_OBJECTIVE, 80, |ratio, _| {
        simulate_memory_bound(ratio).filter(|_| ratio > 0.69)
    });
    assert!(!search.is_aborted());
    assert!((0.69..0.8).contains(&get_selected_ratio(&search)));
}

#[test]
fn search_aborts_after_two_initial_failures() {
    let search = run_search(ENERGY_OBJECTIVE, 80, |_, _| None);
    assert!(search.is_aborted() && search.runs().len() == 2);
    assert!(matches!(search.compute_verdict(), Verdict::TooFewRuns));
}

#[test]
fn insufficient_budget_is_not_reported_as_no_gain() {
    for max_runs in 1..=12 {
        let search = run_search(ENERGY_OBJECTIVE, max_runs, |ratio, _| {
            simulate_memory_bound(ratio)
        });
        assert!(
            !matches!(search.compute_verdict(), Verdict::NoGain),
            "{max_runs}"
        );
    }
}

#[test]
fn fixed_duration_ends_the_search_without_a_recommendation() {
    // From a compute-bound load to one whose power barely depends on the clock.
    for (seed, dynamic_watts) in [(0, 550.0), (1, 150.0), (2, 40.0)] {
        let mut rng = fastrand::Rng::with_seed(seed);
        let search = run_search(ENERGY_OBJECTIVE, 80, |ratio, _| {
            Some(Sample {
                seconds: 30.0 + rng.f64(),
                watts: 150.0 + dynamic_watts * ratio * ratio,
            })
        });
        let verdict = search.compute_verdict();
        assert!(
            matches!(verdict, Verdict::FixedDuration),
            "{dynamic_watts} W: {verdict:?}"
        );
        assert!(search.runs().len() < 20, "{}", search.runs().len());
    }
}

#[test]
fn constant_run_time_is_a_gain_if_the_work_is_declared_fixed() {
    let objective = Objective {
        work_size: WorkSize::Fixed,
        ..ENERGY_OBJECTIVE
    };
    let search = run_search(objective, 80, |ratio, _| {
        Some(Sample {
            seconds: 30.0,
            watts: 150.0 + 150.0 * ratio,
        })
    });
    assert!(get_selected_ratio(&search) < 0.4 && !search.may_have_fixed_duration());
}

#[test]
fn pareto_front_excludes_dominated_samples() {
    let samples = [(1.0, 100.0), (1.1, 80.0), (1.2, 80.0)];
    let samples = samples.map(|(seconds, watts)| Sample { seconds, watts });
    assert_eq!(find_pareto_front(&samples), [true, true, false]);
}
