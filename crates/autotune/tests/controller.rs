//! The controller against an ideal GPU. tests/auto-bench has the noise, the phases and the peers.

use gpupower_autotune::*;

const TOP_MHZ: u32 = 1980;
const FIRST_WINDOW: u64 = 450_000_000;

fn create_range() -> SettingRange {
    SettingRange {
        ceilings_mhz: (345..=TOP_MHZ).step_by(15).collect(),
        caps_w: Some(200..=700),
    }
}

fn create_controller(max_slowdown: f64) -> Controller {
    let job = JobParameters {
        job_id: 42,
        max_slowdown,
        gpu_count: 1,
        start_window: FIRST_WINDOW,
    };
    Controller::new(Account::new(job, FIRST_WINDOW), create_range())
}

/// The sample and the speed of a program that slows with the clock below `knee_mhz`.
fn measure_program(setting: Setting, knee_mhz: f64) -> (Sample, f64) {
    let clock_mhz = f64::from(match setting {
        Setting::ClockCeiling { mhz } => mhz,
        Setting::Baseline => TOP_MHZ,
        Setting::PowerCap { .. } => panic!("expected a ceiling, got {setting}"),
    });
    let speed = (clock_mhz / knee_mhz).min(1.0);
    let sample = Sample {
        clock_mhz,
        power_w: 200.0 + 450.0 * (clock_mhz / f64::from(TOP_MHZ)).powi(3),
        busy_share: 1.0,
        activity: Some(Activity {
            memory: 0.6 * speed,
            compute: 0.0,
        }),
    };
    (sample, speed)
}

/// Returns the speed in each window.
fn run_windows(
    controller: &mut Controller,
    windows: std::ops::Range<u64>,
    knee_mhz: f64,
) -> Vec<f64> {
    let run_window = |index| {
        let (sample, speed) = measure_program(controller.get_setting(), knee_mhz);
        controller.advance_window(FIRST_WINDOW + index, Some(sample));
        speed
    };
    windows.map(run_window).collect()
}

fn assert_bound_kept_at_every_end(speeds: &[f64], max_slowdown: f64) {
    let mut work = 0.0;
    for (speed, window_count) in speeds.iter().zip(1..) {
        work += speed;
        let slowdown = f64::from(window_count) / work - 1.0;
        assert!(
            slowdown <= max_slowdown,
            "{slowdown} after {window_count} windows"
        );
    }
}

#[test]
fn the_bound_holds_whenever_the_job_ends() {
    for max_slowdown in [0.0, 0.005, 0.03, 0.1, 0.5] {
        for knee_mhz in [1200.0, 1800.0, 1980.0] {
            let speeds = run_windows(&mut create_controller(max_slowdown), 0..150, knee_mhz);
            assert_bound_kept_at_every_end(&speeds, max_slowdown);
        }
    }
}

#[test]
fn a_memory_bound_program_settles_at_its_knee() {
    let mut controller = create_controller(0.03);
    run_windows(&mut controller, 0..150, 1400.0);
    let result = controller.get_account().get_result();
    assert!(
        matches!(result.setting, Setting::ClockCeiling { mhz: 1320..=1440 }),
        "{result:?}"
    );
    assert_eq!(result.signal, SignalQuality::Measured);
}

#[test]
fn a_restart_from_a_stored_checkpoint_keeps_the_bound_and_the_saving() {
    let mut controller = create_controller(0.03);
    let mut speeds = run_windows(&mut controller, 0..100, 1980.0);
    let saved_j = controller.get_account().get_result().saved_j.value;
    let stored = serde_json::to_string(&controller.create_checkpoint()).unwrap();
    let unattended_speed = measure_program(controller.get_setting(), 1980.0).1;
    speeds.extend([unattended_speed; SETTING_EXPIRY_WINDOWS as usize]);

    let mut controller = Controller::new(serde_json::from_str(&stored).unwrap(), create_range());
    assert_eq!(controller.get_account().get_result().saved_j.value, saved_j);
    speeds.extend(run_windows(&mut controller, 110..200, 1980.0));
    let slowdown = speeds.len() as f64 / speeds.iter().sum::<f64>() - 1.0;
    assert!((0.02..=0.03).contains(&slowdown), "{slowdown}");
}

#[test]
fn a_missing_invalid_or_mistimed_sample_returns_to_the_baseline() {
    let valid = measure_program(Setting::Baseline, 1400.0).0;
    let cases = [
        (40, None),
        (
            40,
            Some(Sample {
                power_w: f64::NAN,
                ..valid
            }),
        ),
        (
            40,
            Some(Sample {
                clock_mhz: 0.0,
                ..valid
            }),
        ),
        (400, Some(valid)),
        (4, Some(valid)),
    ];
    for (index, sample) in cases {
        let mut controller = create_controller(0.03);
        run_windows(&mut controller, 0..40, 1400.0);
        assert_ne!(controller.get_setting(), Setting::Baseline);
        assert_eq!(
            controller.advance_window(FIRST_WINDOW + index, sample),
            Setting::Baseline
        );
        let result = controller.get_account().get_result();
        assert!(
            result.saved_j.value > 0.0 && result.delay_s.high.is_finite(),
            "{result:?}"
        );
    }
}

#[test]
fn an_idle_gpu_stays_at_the_baseline() {
    let mut controller = create_controller(0.03);
    let idle = Sample {
        busy_share: 0.0,
        ..measure_program(Setting::Baseline, 1400.0).0
    };
    for index in 0..20 {
        assert_eq!(
            controller.advance_window(FIRST_WINDOW + index, Some(idle)),
            Setting::Baseline
        );
    }
    assert_eq!(controller.get_state(), ControllerState::Idle);
    assert_eq!(
        controller.get_account().get_result().saved_j,
        Interval::default()
    );
}

#[test]
fn steps_add_their_delays_and_gpus_take_the_slowest() {
    let create_result = |delay_s: f64, mhz| GpuResult {
        elapsed_s: 51.0,
        delay_s: Interval {
            value: delay_s,
            low: 0.0,
            high: 2.0 * delay_s,
        },
        saved_j: Interval {
            value: 10.0,
            low: 8.0,
            high: 12.0,
        },
        max_slowdown: 0.03,
        setting: Setting::ClockCeiling { mhz },
        signal: SignalQuality::Measured,
    };
    let two_steps = create_result(1.0, 1500)
        .append(create_result(1.0, 1500))
        .summarize(102.0);
    assert_eq!(two_steps.slowdown_pct.value, 2.0);
    let other_gpu = create_result(0.5, 1200).summarize(102.0);
    let job = two_steps.merge(other_gpu);
    assert_eq!(job, other_gpu.merge(two_steps));
    assert_eq!(job.slowdown_pct.value, 2.0);
    assert_eq!(
        job.saved_j,
        Interval {
            value: 30.0,
            low: 24.0,
            high: 36.0
        }
    );
    assert_eq!(job.setting.to_string(), "max_gpu_clock=1500MHz");
}

#[test]
fn a_cliff_is_tried_a_few_times_and_not_taken_for_a_new_phase() {
    // The lower cliff is within the uncertainty of its first try, and shows as a jump only later.
    for (cliff_mhz, speed) in [(1400, 0.67), (1830, 0.92)] {
        let mut controller = create_controller(0.03);
        let mut jump_count = 0;
        for index in 0..300 {
            let mut sample = measure_program(controller.get_setting(), 345.0).0;
            let is_past_cliff = sample.clock_mhz < f64::from(cliff_mhz);
            if is_past_cliff {
                sample.activity = Some(Activity {
                    memory: 0.6 * speed,
                    compute: 0.0,
                });
            }
            controller.advance_window(FIRST_WINDOW + index, Some(sample));
            jump_count += u32::from(controller.get_baseline_power().is_none());
        }
        assert!(jump_count <= 10, "{jump_count} at {cliff_mhz} MHz");
        let setting = controller.get_account().get_result().setting;
        assert!(
            matches!(setting, Setting::ClockCeiling { mhz } if mhz.abs_diff(cliff_mhz + 50) <= 50),
            "{setting}"
        );
    }
}
