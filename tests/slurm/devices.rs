//! Boards and drivers that are slow, inexact or partly broken.

use std::fs;
use std::time::Duration;

use gpupower_sandbox::nvml_sim::model::Workload;
use gpupower_sandbox::nvml_sim::{Calls, DriverModel, Fault, code};
use gpupower_sandbox::{ClusterSpec, NodeSpec, run_in_sandbox, wait_until, write_file};

use crate::common::*;

fn build_spec(gpus: NodeSpec) -> ClusterSpec {
    ClusterSpec::default()
        .gpus(gpus.driver_model(DriverModel::REALISTIC))
        .profiles_toml(CAP_AND_LOCK_PROFILE)
}

#[test]
fn lagging_limit_and_inexact_clock_are_no_drift_and_a_stalled_counter_is_flagged() {
    run_in_sandbox(build_spec(NodeSpec::new("H100", 1)), |cluster| {
        let (node, sim) = (cluster.node_shell("n1"), cluster.sim("n1"));
        node.run("gpupower self-test --change-gpus")
            .assert_success();
        let job = submit_blocking_job(cluster, "--gpus=1 --power-profile both");
        assert_text_contains(
            &cluster.read_job_output(job),
            "(1 GPU): limit 500 W, clock 345-1410 MHz\n",
        );
        wait_until("the clock to read 1425 MHz", 20, || {
            let metrics = node.run("gpupower metrics").assert_success();
            let line = metrics
                .lines()
                .find(|line| line.starts_with("gpupower_gpu_clock_hertz"));
            line.and_then(|line| line.rsplit_once(' ')?.1.parse().ok()) == Some(1.425e9)
        });
        node.run("gpupower restore")
            .assert_output_contains("nothing to repair")
            .assert_success();
        unblock_job(cluster, job);
        assert_record_matches(&cluster.wait_for_record(job), "limit_w=500 status=ok");

        sim.edit(0, |gpu| (gpu.energy_stalled, gpu.idle_draw) = (true, true));
        let job = cluster.run_job("--gpus=1", "sleep 2");
        assert_record_matches(
            &cluster.wait_for_record(job),
            "energy_j= status=counter-stalled",
        );
    });
}

#[test]
fn profile_applies_after_a_slow_driver_start() {
    let gpus = NodeSpec::new("H100", 1)
        .driver_model(DriverModel::REALISTIC)
        .cold_init(Duration::from_secs(9));
    run_in_sandbox(ClusterSpec::default().gpus(gpus), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
        let expected = format!("limit_w=595 energy_j={} status=ok", meter.joules(cluster));
        unblock_job(cluster, job);
        assert_record_matches(&cluster.wait_for_record(job), &expected);
    });
}

#[test]
fn hanging_gpu_of_a_stale_job_does_not_affect_the_next_job() {
    run_in_sandbox(
        build_spec(NodeSpec::new("H100", 2)).gpupower_toml("deadline = '12s'"),
        |cluster| {
            cluster
                .node_shell("n1")
                .run(&build_hook_command("prolog", 900, "0,1", "400W"))
                .assert_success();
            cluster.sim("n1").inject_fault(1, Fault::hang(Calls::Any));
            let meter = EnergyMeter::start(cluster);
            let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
            assert_eq!(read_power_limits(cluster, "n1"), [595, 400]);
            unblock_job(cluster, job);
            assert_eq!(read_power_limits(cluster, "n1"), [700, 400]);
            let expected = format!("limit_w=595 energy_j={} status=ok", meter.joules(cluster));
            assert_record_matches(&cluster.wait_for_record(job), &expected);
        },
    );
}

#[test]
fn undeclared_site_lock_holds_during_and_after_a_job() {
    run_in_sandbox(build_spec(NodeSpec::new("H100", 1)), |cluster| {
        let sim = cluster.sim("n1");
        sim.edit(0, |gpu| {
            (gpu.gpu_lock, gpu.background_load) = (Some((345, 1200)), Some(Workload::MEMORY))
        });
        let run_inference_job = || {
            cluster.run_job("--gpus=1 --power-profile MAX-Q-Inference", "true");
            assert_eq!(sim.gpu(0).gpu_lock, Some((345, 1200)));
        };
        run_inference_job();
        // An idle GPU does not show the lock, so the earlier observation applies.
        sim.edit(0, |gpu| gpu.background_load = None);
        run_inference_job();
        let writes = sim.writes();
        assert!(
            !writes.is_empty() && writes.iter().all(|write| write.value == [345, 1200]),
            "{writes:?}"
        );
    });
}

#[test]
fn blackwell_boards_use_their_workload_profiles_and_restore_each_setting() {
    let profile =
        "[profiles.all]\npower_limit = '500W'\nmax_gpu_clock = '1410MHz'\nwpps = ['max-q']\n";
    let spec = build_spec(NodeSpec::mixed(&["B200", "B300"])).profiles_toml(profile);
    run_in_sandbox(spec, |cluster| {
        let sim = cluster.sim("n1");
        let b200_job = submit_blocking_job(cluster, "--gpus=1 --power-profile all");
        let b300_job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
        assert_eq!(
            (sim.gpu(1).enforced_wpps(), sim.gpu(1).limit_w()),
            (vec![15, 20], 1100)
        );
        unblock_job(cluster, b300_job);
        assert!(sim.gpu(1).is_stock());

        assert_eq!(
            (sim.gpu(0).limit_w(), sim.gpu(0).gpu_lock.is_some()),
            (500, true)
        );
        sim.inject_fault(
            0,
            Fault::fail("WorkloadPowerProfileGetCurrentProfiles", code::UNKNOWN),
        );
        unblock_job(cluster, b200_job);
        assert_eq!((sim.gpu(0).limit_w(), sim.gpu(0).gpu_lock), (1000, None));
        assert_text_contains(
            &cluster.query_node_state("n1").1,
            "cannot read the workload profiles",
        );
    });
}

#[test]
fn grace_module_without_persistence_has_its_energy_recorded_and_flagged() {
    run_in_sandbox(
        build_spec(NodeSpec::new("GH200", 1).persistence(false)),
        |cluster| {
            let job = cluster.run_job(&format!("--gpus=1 {TRAINING_OPTION}"), LOAD_COMMAND);
            let record = cluster.wait_for_record(job);
            assert_record_matches(&record, "limit_w=765 status=module-energy");
            assert!(record["energy_j"].parse::<u64>().unwrap() > 0);
            assert!(!cluster.sim("n1").gpu(0).persistence);
            assert_default_settings(cluster);
        },
    );
}

#[test]
fn energy_is_recorded_when_the_node_clock_is_three_minutes_ahead() {
    let spec = build_spec(NodeSpec::new("H100", 1)).before_start(|| {
        fs::rename(HOOK_PATH, format!("{HOOK_PATH}.real")).unwrap();
        let variables = "LD_PRELOAD='/usr/$LIB/faketime/libfaketimeMT.so.1' FAKETIME=+180 DONT_FAKE_MONOTONIC=1 NO_FAKE_STAT=1";
        write_file(HOOK_PATH, &format!("#!/bin/sh\n{variables} exec {HOOK_PATH}.real \"$@\"\n"), 0o755);
    });
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, "--gpus=1");
        let job_file = fs::read(cluster.state_dir("n1").join(format!("jobs/{job}.json"))).unwrap();
        let start_ms = serde_json::from_slice::<serde_json::Value>(&job_file).unwrap()["started"]
            .as_i64()
            .unwrap();
        assert!(start_ms > jiff::Timestamp::now().as_millisecond() + 60_000);
        unblock_job(cluster, job);
        let joules = meter.joules(cluster);
        assert_text_contains(
            &cluster.read_job_output(job),
            &format!("GPU energy on n1: {joules} J"),
        );
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={joules} status=ok"),
        );
    });
}
