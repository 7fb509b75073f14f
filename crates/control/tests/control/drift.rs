//! Changes by other programs, driver reloads and the site's own clock lock.

use gpupower_base::{Megahertz, Millijoules, Status};
use gpupower_control::{Claim, detect_site_clock_lock};
use gpupower_device::ThrottleReasons;
use insta::assert_snapshot;

use crate::fixture::*;

fn set_load(gpu: &TestGpu, utilization_pct: u32, clock_mhz: u32, reasons: ThrottleReasons) {
    let telemetry = &mut gpu.fake.lock_state().telemetry;
    telemetry.utilization_pct = Some(utilization_pct);
    telemetry.clock = Some(Megahertz(clock_mhz));
    telemetry.throttle_reasons = Some(reasons);
}

#[test]
fn foreign_limit_becomes_the_baseline_and_the_claim_yields() {
    let gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_limit(400)]));
    gpu.fake.set_externally(build_limit(500));
    assert_snapshot!(gpu.repair_drift(), @"drift: the power limit is 500 W where 400 W was set");
    assert_eq!(gpu.load_entry().claims[0].status, Status::CHANGED);
    assert_snapshot!(gpu.remove_last_claim(), @"");
}

#[test]
fn claim_does_not_yield_if_required_or_before_the_site_prolog() {
    for (is_required, status) in [(true, Status::CHANGED), (false, Status::OK)] {
        let gpu = TestGpu::new();
        gpu.add_claim(Claim {
            is_required,
            awaits_site_prolog: !is_required,
            ..build_claim(&[build_limit(400)])
        });
        gpu.fake.set_externally(build_limit(680));
        assert_eq!(
            gpu.repair_drift(),
            "power limit = 400 W\ndrift: the power limit is 680 W where 400 W was set\n"
        );
        assert_eq!(gpu.load_entry().claims[0].status, status);
        assert_eq!(gpu.remove_last_claim(), "power limit = 680 W\n");
    }
}

#[test]
fn foreign_workload_profile_outlives_the_claim() {
    let gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_profiles(&[7])]));
    gpu.fake.set_externally(build_profiles(&[1, 7]));
    assert_snapshot!(gpu.remove_last_claim(), @r"
    workload profile set = [1]
    drift: the workload profile set is [1+7] where [7] was set
    ");
}

#[test]
fn driver_reload_keeps_the_claim_and_the_baseline() {
    let gpu = TestGpu::new();
    gpu.fake.set_externally(build_limit(650));
    gpu.add_claim(build_claim(&[build_limit(400), build_lock(1410)]));
    gpu.fake.set_externally(build_limit(700));
    gpu.fake.lock_state().telemetry.energy = Some(Millijoules(1));
    assert_snapshot!(gpu.repair_drift(), @r"
    power limit = 400 W
    GPU clock = 345-1410 MHz
    drift: the power limit is 700 W where 400 W was set
    drift: the driver has been reloaded
    ");
    assert_eq!(
        gpu.load_entry().claims[0].status,
        Status::COUNTER_RESET | Status::CHANGED
    );
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 650 W
    GPU clock = unlocked
    ");
}

#[test]
fn clock_one_step_above_its_lock_is_no_drift() {
    let gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_lock(1410)]));
    set_load(&gpu, 100, 1425, ThrottleReasons::empty());
    assert_snapshot!(gpu.repair_drift(), @"");
    assert_eq!(gpu.load_entry().claims[0].status, Status::OK);
    set_load(&gpu, 100, 1980, ThrottleReasons::empty());
    assert_snapshot!(gpu.repair_drift(), @r"
    GPU clock = 345-1410 MHz
    drift: the clock is above its lock
    ");
}

#[test]
fn undeclared_site_lock_is_kept_until_the_gpu_exceeds_it() {
    let gpu = TestGpu::new();
    let run_job = || gpu.add_claim(build_claim(&[build_lock(1590)])) + &gpu.remove_last_claim();
    set_load(&gpu, 100, 1215, ThrottleReasons::empty());
    let while_busy = run_job();
    assert_snapshot!(while_busy, @r"
    GPU clock = 345-1200 MHz
    note: the clock stays under the site's 1200 MHz
    GPU clock = 345-1200 MHz
    ");
    set_load(&gpu, 0, 345, ThrottleReasons::IDLE);
    assert_eq!(run_job(), while_busy);
    set_load(&gpu, 100, 1980, ThrottleReasons::empty());
    assert_snapshot!(run_job(), @r"
    GPU clock = 345-1590 MHz
    GPU clock = unlocked
    ");
}

#[test]
fn low_clock_with_another_cause_is_no_site_lock() {
    let gpu = TestGpu::new();
    for (utilization_pct, reasons) in [
        (40, ThrottleReasons::empty()),
        (100, ThrottleReasons::POWER_CAP),
        (100, ThrottleReasons::SW_THERMAL),
        (100, ThrottleReasons::CLOCK_SETTING),
    ] {
        set_load(&gpu, utilization_pct, 1200, reasons);
        assert_eq!(
            detect_site_clock_lock(&*gpu.fake, None),
            None,
            "{reasons:?}"
        );
    }
}
