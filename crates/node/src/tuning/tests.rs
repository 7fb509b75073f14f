//! One GPU's tuner on the fake device, without waiting for its windows.

use std::sync::Arc;

use gpupower_autotune::{Activity, JobParameters, Sample, Setting, TuningSummary};
use gpupower_base::store::Store;
use gpupower_base::{BasisPoints, Megahertz, Milliwatts, SettingKind, Target};
use gpupower_control::{Claim, ConvergeTrigger, JournalEntry};
use gpupower_device::fake::{FakeDevice, Fault};
use gpupower_device::{Device, DeviceErrorKind, ThrottleReasons};
use gpupower_profiles::ConfigPath;
use gpupower_protocol::Hook;
use jiff::Timestamp;

use super::gpu::GpuTuner;
use super::{get_window, read_baseline_power, read_job_summary};
use crate::node::Node;
use crate::site::Site;

const JOB_ID: u32 = 7;

struct Fixture {
    node: Node,
    device: Arc<FakeDevice>,
    tuner: GpuTuner,
    window: u64,
    watts_per_mhz: f64,
    _directory: tempfile::TempDir,
}

fn create_claim(step: Option<u32>, max_slowdown: Option<u32>) -> Claim {
    let target = Target {
        max_slowdown: max_slowdown.map(BasisPoints),
        ..Target::default()
    };
    Claim {
        job: JOB_ID,
        step,
        target,
        ..Claim::default()
    }
}

impl Fixture {
    fn new() -> Self {
        let (directory, device) = (tempfile::tempdir().unwrap(), FakeDevice::new(0));
        let hook = Hook {
            program: directory.path().join("hook"),
            config: ConfigPath(Some(directory.path().join("gpupower.toml"))),
        };
        // Opened for reading while its directory is missing, it has no mirror under /run.
        let node = Node::new(hook, |_| {
            Ok(Store::open_read_only(&directory.path().join("state")))
        })
        .unwrap();
        let tuner = GpuTuner::new(&*device).unwrap();
        let fixture = Self {
            node,
            device,
            tuner,
            window: get_window(Timestamp::now()),
            watts_per_mhz: 1.0 / 3.0,
            _directory: directory,
        };
        fixture.edit_claims(|claims| claims.push(create_claim(None, Some(300))));
        fixture
    }

    fn edit_claims(&self, edit: impl FnOnce(&mut Vec<Claim>)) {
        let site = Site::without_limits(&self.node.config);
        let report = self.node.with_locked_gpu(&*self.device, |gpu| {
            Ok(gpu.converge_under(&site, ConvergeTrigger::Edit, edit))
        });
        assert!(report.unwrap().failures.is_empty());
    }

    /// A load whose speed does not depend on the clock.
    fn measure_load(&self) -> Sample {
        let entry = JournalEntry::load(&self.node.store, self.device.get_ref());
        let settings = entry.get_known_settings();
        let ceiling = settings
            .gpu_clock
            .or(entry.site_clock_lock)
            .map(|lock| lock.max);
        let clock_mhz = f64::from(ceiling.map_or(1980, |clock| clock.0));
        let power_w = (clock_mhz * self.watts_per_mhz)
            .min(settings.limit.map_or(700.0, |limit| limit.as_watts_f64()));
        Sample {
            clock_mhz: power_w / self.watts_per_mhz,
            power_w,
            busy_share: 1.0,
            activity: Some(Activity {
                memory: 0.8,
                compute: 0.0,
            }),
        }
    }

    fn run_windows(&mut self, count: u32) {
        for _ in 0..count {
            let sample = Some(self.measure_load());
            let parameters = JobParameters {
                job_id: JOB_ID,
                max_slowdown: 0.03,
                gpu_count: 1,
                start_window: self.window,
            };
            let result = self.node.with_locked_gpu(&*self.device, |gpu| {
                self.tuner
                    .start_window(&self.node, gpu, self.window, sample, |_| Some(parameters));
                Ok(())
            });
            result.unwrap();
            self.window += 1;
        }
    }

    fn read_summary(&self) -> TuningSummary {
        read_job_summary(&self.node.store, JOB_ID, 0).expect("a summary")
    }
}

#[test]
fn board_that_refuses_a_ceiling_gets_a_cap() {
    for error in [
        DeviceErrorKind::Unsupported,
        DeviceErrorKind::PermissionDenied,
    ] {
        let mut fixture = Fixture::new();
        fixture
            .device
            .lock_state()
            .faults
            .insert(SettingKind::GpuClock, Fault::FailWrites(error));
        fixture.run_windows(60);
        let summary = fixture.read_summary();
        assert!(
            matches!(summary.setting, Setting::PowerCap { watts: ..600 }),
            "{summary}"
        );
    }
}

#[test]
fn undeclared_site_lock_is_never_exceeded_and_is_restored() {
    let mut fixture = Fixture::new();
    let mut state = fixture.device.lock_state();
    let telemetry = &mut state.telemetry;
    (
        telemetry.clock,
        telemetry.utilization_pct,
        telemetry.throttle_reasons,
    ) = (
        Some(Megahertz(1425)),
        Some(100),
        Some(ThrottleReasons::empty()),
    );
    drop(state);
    fixture.run_windows(30);
    fixture.edit_claims(Vec::clear);
    let writes = fixture.device.take_writes();
    let parse_ceiling = |line: &str| {
        line.strip_suffix(" MHz")?
            .rsplit('-')
            .next()?
            .parse::<u32>()
            .ok()
    };
    let ceilings: Vec<_> = writes
        .lines()
        .map(|line| parse_ceiling(line).expect(line))
        .collect();
    assert!(
        ceilings.iter().all(|&mhz| mhz <= 1410) && ceilings.iter().any(|&mhz| mhz < 1200),
        "{writes}"
    );
    assert_eq!(ceilings.last(), Some(&1410));
}

#[test]
fn estimates_add_up_across_steps_and_restarts() {
    let mut fixture = Fixture::new();
    let mut previous_j = 0.0;
    let mut assert_more_saved = |fixture: &mut Fixture, window_count| {
        fixture.run_windows(window_count);
        let saved_j = fixture.read_summary().saved_j.value;
        assert!(
            saved_j > previous_j + 1000.0,
            "{saved_j} after {previous_j}"
        );
        previous_j = saved_j;
    };
    assert_more_saved(&mut fixture, 15);
    fixture.edit_claims(|claims| claims.push(create_claim(Some(0), Some(300))));
    assert_more_saved(&mut fixture, 15);
    fixture.edit_claims(|claims| claims.truncate(1));
    assert_more_saved(&mut fixture, 15);
    fixture.tuner = GpuTuner::new(&*fixture.device).unwrap();
    // A new tuner first repays the time that the old setting may have lasted.
    assert_more_saved(&mut fixture, 200);
}

#[test]
fn step_with_a_fixed_profile_is_not_tuned() {
    let mut fixture = Fixture::new();
    fixture.run_windows(15);
    fixture.edit_claims(|claims| claims.push(create_claim(Some(0), None)));
    assert!(
        fixture
            .device
            .take_writes()
            .ends_with("GPU clock = unlocked\n")
    );
    fixture.run_windows(15);
    assert_eq!(fixture.device.take_writes(), "");
}

#[test]
fn moving_limit_restarts_the_search_only_below_the_baseline_draw() {
    let mut fixture = Fixture::new();
    let set_limit = |fixture: &Fixture, watts| {
        let limit = Some(Milliwatts::from_watts(watts));
        fixture.edit_claims(|claims| claims[0].target.settings.limit = limit);
    };
    let read_entry =
        |fixture: &Fixture| JournalEntry::load(&fixture.node.store, fixture.device.get_ref());
    fixture.watts_per_mhz = 0.25;
    for watts in [600, 700].into_iter().cycle().take(30) {
        set_limit(&fixture, watts);
        fixture.run_windows(1);
    }
    let summary = fixture.read_summary();
    assert!(summary.saved_j.low > 5000.0, "{summary}");
    let baseline_power = read_baseline_power(&fixture.node.store, &read_entry(&fixture));
    let baseline_w = baseline_power.expect("a measured load").as_watts_f64();
    assert!((485.0..505.0).contains(&baseline_w), "{baseline_w}");

    set_limit(&fixture, 450);
    fixture.run_windows(1);
    assert_eq!(read_entry(&fixture).get_known_settings().gpu_clock, None);
    fixture.run_windows(15);
    let baseline_power = read_baseline_power(&fixture.node.store, &read_entry(&fixture));
    let baseline_w = baseline_power.expect("a measured load").as_watts_f64();
    assert!((440.0..460.0).contains(&baseline_w), "{baseline_w}");

    // The ceiling was chosen under the lower limit, so it ends with it and not with its window.
    let has_ceiling = (0..3).any(|_| {
        fixture.run_windows(1);
        read_entry(&fixture)
            .get_known_settings()
            .gpu_clock
            .is_some()
    });
    assert!(has_ceiling);
    set_limit(&fixture, 700);
    assert_eq!(read_entry(&fixture).get_known_settings().gpu_clock, None);
}
