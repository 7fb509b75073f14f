//! `gpu-load`, and the readings that follow it.

use crate::{build_load_command, create_node, init_nvml, wait_until};
use nvml_sim::model::Workload;
use nvml_sim::{NodeSpec, Sim};
use nvml_wrapper::enums::gpm::GpmMetricId;
use nvml_wrapper::gpm::gpm_metrics_get;
use std::process::{Child, Stdio};
use std::time::Duration;

/// The reported throughput, relative to one H100 at stock settings.
fn wait_for_speed(load: Child) -> f64 {
    let stdout = String::from_utf8(load.wait_with_output().unwrap().stdout).unwrap();
    stdout
        .trim_start_matches("tokens/s:")
        .trim()
        .parse::<f64>()
        .unwrap()
        / 30271.0
}

fn measure_speed(sim: &Sim, args: &str) -> f64 {
    wait_for_speed(
        build_load_command(sim, args)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap(),
    )
}

#[test]
fn a_load_adds_energy_under_the_cap_unless_the_counter_is_stalled() {
    let (_dir, sim) = create_node(NodeSpec::new("H100", 3).gres_order(&[1, 2, 0]));
    sim.edit_all(|gpu| (gpu.limit_mw, gpu.energy_stalled) = (500_000, gpu.minor == 2));
    let before = sim.gpus();
    let mut load = build_load_command(&sim, "--seconds 0.1");
    assert!(
        load.env("SLURM_JOB_GPUS", "0,1")
            .output()
            .unwrap()
            .status
            .success()
    );
    let used = [0, 1, 2].map(|minor| sim.gpu(minor).energy_mj - before[minor as usize].energy_mj);
    assert_eq!(used, [0, 50_000, 0]);
}

#[test]
fn speed_under_a_lock_depends_on_kind_phases_and_pacing() {
    let (_dir, sim) = create_node(NodeSpec::new("H100", 1));
    sim.edit(0, |gpu| gpu.gpu_lock = Some((345, 990)));
    for (args, expected) in [
        ("--kind compute", 0.5),
        ("--kind copy", 1.0),
        ("--phases copy:0.0999,compute:0.1", 2.0 / 3.0),
        ("--kind compute --busy 0.25", 0.8),
        ("--kind compute --serve 0.25", 1.0),
    ] {
        let speed = measure_speed(&sim, &format!("--minors 0 --work 0.1998 {args}"));
        assert!((speed - expected).abs() < 0.005, "{args}: {speed}");
    }
}

#[test]
fn gpm_follows_the_speed_on_hopper_and_is_unsupported_before() {
    let (_dir, sim) = create_node(NodeSpec::mixed(&["H100", "A100"]));
    sim.edit(0, |gpu| {
        (gpu.background_load, gpu.signal_noise) = (Some(Workload::COMPUTE), 0.0)
    });
    let nvml = init_nvml(&sim).unwrap();
    let [gpu, ampere] = [0, 1].map(|index| nvml.device_by_index(index).unwrap());
    assert!(gpu.gpm_support().unwrap() && !ampere.gpm_support().unwrap());
    let measure_percent = || {
        let first = gpu.gpm_sample().unwrap();
        std::thread::sleep(Duration::from_millis(110));
        let ids = [GpmMetricId::DramBwUtil, GpmMetricId::AnyTensorUtil];
        let metrics = gpm_metrics_get(&nvml, &first, &gpu.gpm_sample().unwrap(), &ids).unwrap();
        metrics
            .into_iter()
            .map(|metric| (metric.unwrap().value * 10.0).round() / 10.0)
            .collect::<Vec<_>>()
    };
    assert_eq!(measure_percent(), [17.0, 93.0]);
    sim.edit(0, |gpu| gpu.gpu_lock = Some((345, 990)));
    assert_eq!(measure_percent(), [8.5, 93.0]);
    assert_eq!(gpu.utilization_rates().unwrap().memory, 11);
}

#[test]
fn a_synchronous_task_spins_while_it_waits_for_the_slowest() {
    let (dir, sim) = create_node(NodeSpec::new("H100", 2));
    sim.edit(1, |gpu| gpu.gpu_lock = Some((345, 990)));
    let loads = ["0", "1"].map(|rank| {
        let mut load = build_load_command(
            &sim,
            &format!("--kind compute --seconds 100 --minors {rank} --sync"),
        );
        load.arg(dir.path().join("sync"));
        load.envs([("SLURM_PROCID", rank), ("SLURM_STEP_NUM_TASKS", "2")])
            .spawn()
            .unwrap()
    });
    wait_until("half the DRAM bandwidth at full utilisation", || {
        let activity = sim
            .gpu(0)
            .load
            .map(|load| load.activity)
            .unwrap_or_default();
        activity.kernel > 0.999 && (activity.dram - 0.085).abs() < 1e-6
    });
    for mut load in loads {
        load.kill().and(load.wait()).unwrap();
    }
}
