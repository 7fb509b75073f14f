//! NVML's faults. A job runs and is told; a node drains only for a GPU that is left changed.

use std::time::{Duration, Instant};

use gpupower_sandbox::nvml_sim::{Action, Calls, Fault, code};
use gpupower_sandbox::{ClusterSpec, NodeSpec, Plugin, run_in_sandbox};

use crate::common::*;

fn build_two_gpu_spec() -> ClusterSpec {
    ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .gpupower_toml("deadline = \"4s\"\njob_summary = false")
}

#[test]
fn job_runs_without_nvml_and_output_and_record_give_the_reason() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        let check = |cause: &str| {
            let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), "echo ran");
            let output = cluster.read_job_output(job);
            assert_text_contains(&output, "profile MAX-Q-Training was not applied");
            assert_text_contains(&output, cause);
            assert_text_contains(&output, "ran");
            assert_record_matches(
                &cluster.wait_for_record(job),
                "profile=none requested=MAX-Q-Training energy_j= status=unavailable+not-applied",
            );
            cluster.assert_no_drain();
        };
        for (fault, cause) in [
            (
                Action::Fail(code::DRIVER_NOT_LOADED),
                "driver is not loaded",
            ),
            (
                Action::Fail(code::LIB_RM_VERSION_MISMATCH),
                "versions mismatch",
            ),
            (Action::Fail(code::NO_PERMISSION), "no permission"),
            (Action::Hang, "did not answer within the deadline"),
        ] {
            cluster.sim("n1").inject_init_fault(fault);
            check(cause);
        }
        cluster
            .run_as_root("rm /usr/lib/libnvidia-ml.so.1")
            .assert_success();
        check("libnvidia-ml.so.1");
    });
}

#[test]
fn failing_or_ineffective_setter_is_detected_and_job_is_still_measured() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        for (result, cause) in [
            (code::NO_PERMISSION, "no permission"),
            (code::SUCCESS, "reads 700 W after setting 595 W"),
        ] {
            cluster.sim("n1").clear_faults();
            cluster
                .sim("n1")
                .inject_fault(0, Fault::fail(Calls::Setters, result));
            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), LOAD_COMMAND);
            assert_text_contains(&cluster.read_job_output(job), cause);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "profile=none energy_j={} limit_w=700 status=not-applied",
                    meter.joules(cluster)
                ),
            );
            assert_default_settings(cluster);
        }
    });
}

#[test]
fn lost_gpu_does_not_block_profile_on_other_gpus() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        cluster.sim("n1").edit(0, |gpu| gpu.lost = true);
        let meter = EnergyMeter::start(cluster);
        let job = cluster.run_job(
            &format!("{TRAINING_OPTION} --gpus=2"),
            &format!("{LOAD_COMMAND} --minors 1"),
        );
        assert_text_contains(
            &cluster.read_job_output(job),
            "GPU 0: no GPU with minor 0 answers NVML",
        );
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!(
                "energy_j={} limit_w=595 status=unavailable+not-applied",
                meter.joules(cluster)
            ),
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn hanging_gpu_delays_only_its_own_job() {
    run_in_sandbox(
        build_two_gpu_spec().gpupower_toml("deadline = \"90s\""),
        |cluster| {
            cluster.run_job("--gpus=2", "true");
            cluster
                .sim("n1")
                .inject_fault(0, Fault::hang("SetPowerManagementLimit").times(1));
            let stuck = cluster.submit_job(&format!("{TRAINING_OPTION} --gpus=1"), "echo ran");
            cluster.wait_until("the hang", 30, || {
                cluster.sim("n1").gpu(0).faults[0].fired == 1
            });
            let other = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1"));
            assert_eq!(
                (
                    read_power_limits(cluster, "n1"),
                    cluster.read_job_output(stuck)
                ),
                (vec![700, 595], String::new())
            );
            cluster.wait_until_finished(stuck);
            assert_text_contains(
                &cluster.read_job_output(stuck),
                "did not answer within the deadline",
            );
            unblock_job(cluster, other);
            assert_default_settings(cluster);
        },
    );
}

#[test]
fn a_required_profile_fails_the_job_and_not_the_node() {
    for plugin in [Plugin::Required, Plugin::Optional] {
        run_in_sandbox(
            build_two_gpu_spec()
                .plugin(plugin)
                .profiles_toml("[profiles.MAX-Q-Training]\nrequired = true"),
            |cluster| {
                assert_record_matches(
                    &cluster.wait_for_record(
                        cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), LOAD_COMMAND),
                    ),
                    "limit_w=595 status=ok",
                );
                cluster
                    .sim("n1")
                    .inject_fault(0, Fault::fail(Calls::Setters, code::UNKNOWN));
                let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), "touch /tmp/ran");
                assert_eq!(cluster.wait_for_final_state(job), "FAILED");
                assert_text_contains(
                    &cluster.read_job_output(job),
                    "the site requires this profile",
                );
                assert_text_contains(
                    &cluster
                        .run_as_alice(&format!("srun {TRAINING_OPTION} --gpus=1 touch /tmp/ran"))
                        .assert_failure(),
                    "requires",
                );
                assert!(!std::path::Path::new("/tmp/ran").exists());
                cluster.wait_until_idle();
                assert_default_settings(cluster);
            },
        );
    }
}

#[test]
fn unrestored_gpu_drains_node_with_its_name_and_cause() {
    for (plugin, faulty, fault, cause) in [
        (
            Plugin::Required,
            &[1][..],
            Fault::fail(Calls::Setters, code::NO_PERMISSION),
            "cannot set the power limit: no permission",
        ),
        (
            Plugin::Optional,
            &[1],
            Fault::hang(Calls::Setters),
            "did not answer within the deadline",
        ),
        // On both GPUs, since a kill on one may or may not come before the other's restore.
        (
            Plugin::Required,
            &[0, 1],
            Fault::kill(Calls::Setters),
            "the epilog was killed",
        ),
    ] {
        run_in_sandbox(build_two_gpu_spec().plugin(plugin), |cluster| {
            let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=2"));
            for &minor in faulty {
                cluster.sim("n1").inject_fault(minor, fault.clone());
            }
            let began = Instant::now();
            unblock_job(cluster, job);
            assert!(began.elapsed() < Duration::from_secs(20));
            let (state, reason) = cluster.query_node_state("n1");
            assert_text_contains(&state.to_lowercase(), "drain");
            let uuid = cluster.sim("n1").gpu(faulty[0]).uuid;
            assert_text_contains(&reason, &format!("GPU {} ({uuid})", faulty[0]));
            assert_text_contains(&reason, cause);
            cluster.sim("n1").clear_faults();
            cluster.slurmd("n1").restart();
            cluster.wait_until("the repair", 20, || {
                read_power_limits(cluster, "n1") == [700, 700]
            });
        });
    }
}

#[test]
fn transient_restore_fault_or_fault_on_unchanged_gpu_does_not_drain() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        let (capped, plain) = (
            submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1")),
            submit_blocking_job(cluster, "--gpus=1"),
        );
        cluster
            .sim("n1")
            .inject_fault(0, Fault::fail(Calls::Setters, code::TIMEOUT).times(1));
        cluster.sim("n1").edit(1, |gpu| gpu.lost = true);
        unblock_job(cluster, capped);
        unblock_job(cluster, plain);
        assert_default_settings(cluster);
        assert_record_matches(
            &cluster.wait_for_record(plain),
            "energy_j= status=unavailable",
        );
    });
}

#[test]
fn implausible_energy_is_flagged_and_excluded() {
    type Damage = fn(&gpupower_sandbox::Sim);
    let cases: [(Damage, &str); 3] = [
        (|sim| sim.edit(0, |gpu| gpu.energy_mj = 5), "counter-reset"),
        (
            |sim| sim.edit(0, |gpu| gpu.energy_mj += 1 << 40),
            "impossible",
        ),
        (
            |sim| sim.edit(0, |gpu| gpu.energy_unsupported = true),
            "unavailable",
        ),
    ];
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        let sim = cluster.sim("n1");
        // A reload after which the counters have passed their old values.
        let job = submit_blocking_job(cluster, "--gpus=2");
        let before = sim.gpus();
        sim.reload_driver();
        for old in before {
            sim.edit(old.minor, |gpu| {
                (gpu.energy_mj, gpu.power_cap_ns) = (old.energy_mj + 9000, old.power_cap_ns)
            });
        }
        unblock_job(cluster, job);
        assert_record_matches(
            &cluster.wait_for_record(job),
            "energy_j= status=counter-reset",
        );

        for (damage, flag) in cases {
            let before = sim.gpu(1).energy_mj;
            let job = submit_blocking_job(cluster, "--gpus=2");
            damage(sim);
            unblock_job(cluster, job);
            let joules = (sim.gpu(1).energy_mj - before + 500) / 1000;
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!("energy_j={joules} gpus=2 status={flag}"),
            );
        }
    });
}

#[test]
fn job_that_starts_right_after_a_controller_restart_gets_its_profile_and_record() {
    let epilog = "#!/bin/sh\ntouch /tmp/in-epilog; until [ -e /tmp/go ]; do sleep 0.05; done\n";
    let spec = build_two_gpu_spec()
        .slurm_conf("Epilog=/usr/local/bin/site-epilog")
        .file("/usr/local/bin/site-epilog", epilog, 0o755);
    run_in_sandbox(spec, |cluster| {
        cluster.submit_job("--gpus=2", "true");
        let job = cluster.submit_job(&format!("{TRAINING_OPTION} --gpus=1"), "true");
        cluster.wait_until("the first job's epilog", 60, || {
            std::fs::exists("/tmp/in-epilog").unwrap()
        });
        // The epilog's end makes the node schedulable before it has registered its GPUs.
        cluster.slurmctld().restart();
        std::fs::write("/tmp/go", "").unwrap();
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=MAX-Q-Training limit_w=595 gpus=1 status=ok",
        );
        assert_text_contains(&cluster.read_job_output(job), "(1 GPU): limit 595 W");
        assert_default_settings(cluster);
    });
}
