//! What `converge` writes, also when the driver fails.

use gpupower_base::{Milliwatts, SettingKind, SettingValue};
use gpupower_control::{Claim, preview_settings};
use gpupower_device::DeviceErrorKind;
use gpupower_device::fake::Fault;
use insta::assert_snapshot;

use crate::fixture::*;

fn build_full_claim() -> Claim {
    build_claim(&[build_limit(400), build_profiles(&[7]), build_lock(1410)])
}

#[test]
fn restore_returns_to_the_baseline_and_removes_the_entry() {
    let gpu = TestGpu::new();
    gpu.fake.set_externally(build_limit(650));
    gpu.fake.set_externally(build_profiles(&[1]));
    assert_snapshot!(gpu.add_claim(build_full_claim()), @r"
    power limit = 400 W
    workload profile set = [1+7]
    GPU clock = 345-1410 MHz
    ");
    assert_snapshot!(gpu.repair_drift(), @"");
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 650 W
    workload profile set = [1]
    GPU clock = unlocked
    ");
    assert!(!gpu.get_journal_path().exists());
}

#[test]
fn step_claim_replaces_the_job_claim_until_it_ends() {
    let gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_limit(400)]));
    let step = Claim {
        step: Some(0),
        ..build_claim(&[build_lock(1200)])
    };
    assert_snapshot!(gpu.add_claim(step), @r"
    power limit = 700 W
    GPU clock = 345-1200 MHz
    ");
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 400 W
    GPU clock = unlocked
    ");
}

#[test]
fn failing_or_hanging_getter_does_not_block_the_restore_of_other_settings() {
    for fault in [Fault::FailReads(DeviceErrorKind::Lost), Fault::Hang] {
        let gpu = TestGpu::new();
        gpu.add_claim(build_full_claim());
        gpu.fake
            .set_fault(SettingKind::WorkloadProfiles, Some(fault));
        let text = gpu.remove_last_claim();
        let expected = "power limit = 700 W\nGPU clock = unlocked\nfailure: cannot read the workload profile set";
        assert!(text.starts_with(expected), "{text}");
        assert!(gpu.load_entry().is_changed());
        gpu.fake.set_fault(SettingKind::WorkloadProfiles, None);
        assert_eq!(gpu.repair_drift(), "workload profile set = []\n");
    }
}

#[test]
fn write_without_effect_is_a_failure() {
    let gpu = TestGpu::new();
    gpu.fake
        .set_fault(SettingKind::PowerLimit, Some(Fault::IgnoreWrites));
    assert_snapshot!(gpu.add_claim(build_claim(&[build_limit(400)])), @r"
    power limit = 400 W
    failure: the power limit reads 700 W after setting 400 W
    ");
    assert!(!gpu.load_entry().is_changed());
}

#[test]
fn failed_lock_is_removed_only_if_it_may_have_taken_effect() {
    for (error, restore) in [
        (DeviceErrorKind::PermissionDenied, ""),
        (DeviceErrorKind::Unsupported, ""),
        (
            DeviceErrorKind::Backend("unknown error".into()),
            "GPU clock = unlocked\n",
        ),
    ] {
        let gpu = TestGpu::new();
        gpu.fake.set_fault(
            SettingKind::GpuClock,
            Some(Fault::FailWrites(error.clone())),
        );
        let text = gpu.add_claim(build_claim(&[build_lock(1410)]));
        assert!(text.contains("the GPU clock"), "{text}");
        gpu.fake.set_fault(SettingKind::GpuClock, None);
        assert_eq!(gpu.remove_last_claim(), restore, "{error}");
    }
}

#[test]
fn persistence_is_enabled_first_and_disabled_last() {
    let gpu = TestGpu::new();
    gpu.fake.set_externally(SettingValue::Persistence(false));
    assert_snapshot!(gpu.add_claim(build_claim(&[build_limit(400)])), @r"
    persistence mode = on
    power limit = 400 W
    ");
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 700 W
    persistence mode = off
    ");
}

#[test]
fn persistence_is_on_under_a_site_limit_that_does_not_bind() {
    let mut gpu = TestGpu::new();
    gpu.fake.set_externally(SettingValue::Persistence(false));
    gpu.fake.set_externally(build_limit(300));
    gpu.policy.ceiling.limit = Some(Milliwatts::from_watts(345));
    assert_snapshot!(gpu.repair_drift(), @"persistence mode = on");
    gpu.add_claim(build_claim(&[build_limit(250)]));
    assert_snapshot!(gpu.remove_last_claim(), @"power limit = 300 W");
    gpu.policy.ceiling.limit = None;
    assert_snapshot!(gpu.repair_drift(), @"persistence mode = off");
}

#[test]
fn last_site_limit_holds_while_the_limits_are_unreadable() {
    let mut gpu = TestGpu::new();
    gpu.policy.ceiling.limit = Some(Milliwatts::from_watts(420));
    gpu.add_claim(build_claim(&[build_limit(300)]));
    (gpu.policy.ceiling.limit, gpu.policy.ceiling.is_incomplete) = (None, true);
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 420 W
    note: a site limit holds the GPU at 420 W
    ");
    assert_snapshot!(gpu.repair_drift(), @"note: a site limit holds the GPU at 420 W");
    gpu.policy.ceiling.is_incomplete = false;
    assert_snapshot!(gpu.repair_drift(), @"power limit = 700 W");
}

#[test]
fn job_limit_is_not_taken_for_an_unreadable_site_limit() {
    let mut gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_limit(300)]));
    gpu.policy.ceiling.is_incomplete = true;
    assert_snapshot!(gpu.remove_last_claim(), @"power limit = 700 W");
}

#[test]
fn preview_equals_the_applied_settings_and_writes_nothing() {
    let mut gpu = TestGpu::new();
    gpu.policy.ceiling.limit = Some(Milliwatts::from_watts(350));
    let target = build_full_claim().target;
    let plan = preview_settings(&*gpu.fake, gpu.load_entry(), &gpu.policy, NOW, target).unwrap();
    assert_snapshot!(gpu.fake.take_writes(), @"");
    gpu.add_claim(build_full_claim());
    assert_eq!(plan.settings, gpu.load_entry().get_known_settings());
    assert_snapshot!(plan.settings, @"limit 350 W, clock 345-1410 MHz, WPPS llm-training");
}
