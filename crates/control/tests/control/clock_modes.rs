//! A GPU clock that can be read back, as on AMD.

use gpupower_base::{ClockMode, ClockModes, PerformanceLevel, SettingKind, SettingValue, Status};
use gpupower_control::ConvergeTrigger;
use gpupower_device::DeviceErrorKind;
use gpupower_device::fake::Fault;
use insta::assert_snapshot;

use crate::fixture::*;

const AUTO: ClockMode = ClockMode {
    level: PerformanceLevel::Auto,
    range: None,
};

fn build_mode(level: PerformanceLevel, max_mhz: u32) -> ClockMode {
    ClockMode {
        level,
        range: Some(build_clock_range(max_mhz)),
    }
}

fn set_modes(gpu: &TestGpu, modes: [ClockMode; 2]) {
    gpu.fake
        .set_externally(SettingValue::ClockModes(ClockModes(modes)));
}

/// A GPU at `perf_determinism` 1900 MHz, under a claim with a ceiling of 1500 MHz.
fn create_claimed_gpu() -> TestGpu {
    let gpu = TestGpu::new();
    set_modes(
        &gpu,
        [build_mode(PerformanceLevel::PerfDeterminism, 1900); 2],
    );
    let writes = gpu.add_claim(build_claim(&[build_lock(1500)]));
    assert_eq!(writes, "GPU clock = manual 345-1500 MHz\n");
    gpu
}

const RESTORE: &str = "GPU clock = perf_determinism 345-1900 MHz\n";

#[test]
fn level_and_range_are_restored() {
    let gpu = create_claimed_gpu();
    assert_eq!(gpu.repair_drift(), "");
    assert_eq!(gpu.remove_last_claim(), RESTORE);
    assert!(!gpu.get_journal_path().exists());
}

#[test]
fn claim_above_the_sites_ceiling_writes_nothing() {
    let gpu = TestGpu::new();
    set_modes(
        &gpu,
        [build_mode(PerformanceLevel::PerfDeterminism, 1400); 2],
    );
    assert_snapshot!(gpu.add_claim(build_claim(&[build_lock(1500)])), @"note: the clock stays under the site's 1400 MHz");
    assert!(gpu.load_entry().has_lock());
    assert_eq!(gpu.remove_last_claim(), "");
}

#[test]
fn foreign_mode_on_one_die_becomes_the_baseline_of_that_die_only() {
    let gpu = create_claimed_gpu();
    set_modes(
        &gpu,
        [1500, 1200].map(|mhz| build_mode(PerformanceLevel::Manual, mhz)),
    );
    assert_snapshot!(gpu.remove_last_claim(), @r"
    GPU clock = perf_determinism 345-1900 MHz on die 0 and manual 345-1200 MHz on die 1
    drift: the GPU clock is manual 345-1500 MHz on die 0 and manual 345-1200 MHz on die 1 where manual 345-1500 MHz was set
    ");
}

#[test]
fn claim_is_applied_again_after_a_return_to_auto() {
    let gpu = create_claimed_gpu();
    set_modes(&gpu, [AUTO, build_mode(PerformanceLevel::Manual, 1500)]);
    let text = gpu.repair_drift();
    assert!(
        text.starts_with("GPU clock = manual 345-1500 MHz\n"),
        "{text}"
    );
    assert_eq!(gpu.load_entry().claims[0].status, Status::CHANGED);
}

#[test]
fn mode_that_slurm_sets_is_replaced_and_is_not_the_baseline() {
    let gpu = create_claimed_gpu();
    set_modes(&gpu, [build_mode(PerformanceLevel::Manual, 1980); 2]);
    assert_snapshot!(gpu.converge(ConvergeTrigger::Relock, |_| {}), @"GPU clock = manual 345-1500 MHz");
    assert_eq!(gpu.remove_last_claim(), RESTORE);
}

#[test]
fn unreadable_clock_is_not_written() {
    let gpu = TestGpu::new();
    set_modes(&gpu, [AUTO; 2]);
    let fault = Fault::FailReads(DeviceErrorKind::Lost);
    gpu.fake.set_fault(SettingKind::GpuClock, Some(fault));
    assert_snapshot!(gpu.add_claim(build_claim(&[build_lock(1500)])), @"failure: cannot read the GPU clock: the GPU is lost");
}

#[test]
fn mode_is_no_baseline_after_the_journal_is_lost_until_accepted() {
    let gpu = create_claimed_gpu();
    std::fs::write(gpu.get_journal_path(), "{").unwrap();
    let text = gpu.repair_drift();
    assert!(
        text.contains("manual 345-1500 MHz differs from the default auto"),
        "{text}"
    );
    let text = gpu.converge(ConvergeTrigger::Accept, |_| {});
    assert!(
        !text.contains("GPU clock") && !gpu.load_entry().is_changed(),
        "{text}"
    );
}
