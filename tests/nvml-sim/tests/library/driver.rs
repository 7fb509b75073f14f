//! The driver's delays, reading errors and device filter.

use crate::{create_node, init_nvml, wait_until};
use nvml_sim::model::Workload;
use nvml_sim::{DriverModel, NodeSpec, Sim, build_confinement_prefix};
use nvml_wrapper::enum_wrappers::device::Clock;
use nvml_wrapper::enums::device::GpuLockedClocksSetting::Numeric;
use std::env;
use std::process::Command;
use std::time::{Duration, Instant};

fn build_realistic_spec(board: &str, count: usize) -> NodeSpec {
    NodeSpec::new(board, count).driver_model(DriverModel::REALISTIC)
}

#[test]
fn the_enforced_limit_and_the_clock_follow_a_write_late() {
    let (_dir, sim) = create_node(build_realistic_spec("H100", 1));
    sim.edit(0, |gpu| gpu.driver_model.clock_delay_ms = (500, 500));
    let nvml = init_nvml(&sim).unwrap();
    let (mut gpu, start) = (nvml.device_by_index(0).unwrap(), Instant::now());
    gpu.set_power_management_limit(595_000).unwrap();
    gpu.set_gpu_locked_clocks(Numeric {
        min_clock_mhz: 345,
        max_clock_mhz: 1410,
    })
    .unwrap();
    assert_eq!(gpu.power_management_limit().unwrap(), 595_000);
    wait_until("the limit", || {
        gpu.enforced_power_limit().unwrap() == 595_000
    });
    assert!(start.elapsed().as_millis() >= 99);
    wait_until("the clock", || {
        gpu.clock_info(Clock::Graphics).unwrap() == 1425
    });
    assert!(start.elapsed().as_millis() >= 499);
    assert_eq!(sim.gpu(0).clock_mhz(), 1410);
}

#[test]
fn a_lock_has_no_event_reason_unlike_a_cap_or_an_idle_clock() {
    let (_dir, sim) = create_node(build_realistic_spec("A100", 3));
    sim.edit(0, |gpu| gpu.gpu_lock = Some((210, 1200)));
    sim.edit(0, |gpu| gpu.background_load = Some(Workload::MEMORY));
    sim.edit(1, |gpu| gpu.background_load = Some(Workload::MATMUL));
    let nvml = init_nvml(&sim).unwrap();
    let [locked, capped, idle] = [0, 1, 2].map(|index| {
        let gpu = nvml.device_by_index(index).unwrap();
        let reasons = gpu.current_throttle_reasons().unwrap().bits();
        (
            reasons,
            gpu.utilization_rates().unwrap().gpu,
            gpu.clock_info(Clock::Graphics).unwrap(),
        )
    });
    assert_eq!((locked, idle), ((0, 100, 1215), (0x1, 0, 210)));
    assert!(matches!(capped, (0x4, 100, ..1200)), "{capped:?}");
}

#[test]
fn init_is_slow_without_persistence_and_holds_the_gpus_open() {
    let (_dir, sim) = create_node(NodeSpec::new("H100", 2).cold_init(Duration::from_millis(400)));
    sim.library();
    let start = Instant::now();
    let nvml = init_nvml(&sim).unwrap();
    assert!(start.elapsed().as_millis() >= 400 && sim.has_clients(1));
    drop(nvml);
    assert!(!sim.has_clients(1));
}

/// Runs itself again under the filter.
#[test]
fn a_device_filter_hides_and_renumbers_gpus() {
    if env::var_os("NVML_SIM_DIR").is_some() {
        let nvml = init_nvml(&Sim::from_env()).unwrap();
        let minors: Vec<_> = (0..nvml.device_count().unwrap())
            .map(|index| nvml.device_by_index(index).unwrap().minor_number().unwrap())
            .collect();
        return println!("visible minors: {minors:?}");
    }
    let (dir, _sim) = create_node(NodeSpec::new("H100", 4).minors(&[0, 3, 1, 2]));
    let [program, limit] = build_confinement_prefix(&[1, 3]);
    let mut command = Command::new(program);
    command.arg(limit).arg(env::current_exe().unwrap());
    command
        .args(["--nocapture", "a_device_filter"])
        .env("NVML_SIM_DIR", dir.path());
    let stdout = String::from_utf8(command.output().unwrap().stdout).unwrap();
    assert!(stdout.contains("visible minors: [3, 1]"), "{stdout}");
}
