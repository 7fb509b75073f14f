//! A restore that survives anything.

use gpupower_sandbox::nvml_sim::{Calls, Fault};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, write_file};

use crate::common::*;

pub fn build_two_gpu_spec(board: &str) -> ClusterSpec {
    ClusterSpec::default()
        .gpus(NodeSpec::new(board, 2))
        .profiles_toml(CAP_AND_LOCK_PROFILE)
}

/// A site's own settings, which are neither the vendor's defaults nor any profile's. On AMD they
/// include a performance level and a clock range.
pub fn set_site_settings(cluster: &Cluster) {
    cluster.sim("n1").edit_all(|gpu| {
        gpu.limit_mw = 650_000;
        if let Some(amd) = &mut gpu.amd {
            (amd.performance_level, gpu.gpu_lock) = ("perf_determinism".into(), Some((500, 1900)));
        }
    });
}

#[track_caller]
pub fn assert_restored(cluster: &Cluster, when: &str) {
    for gpu in cluster.sim("n1").gpus() {
        let expected_clock = gpu
            .amd
            .as_ref()
            .map(|_| ("perf_determinism", (500, 1900)))
            .unzip();
        let clock = (gpu.performance_level(), gpu.gpu_lock);
        assert_eq!((gpu.limit_w(), clock), (650, expected_clock), "{when}");
    }
    cluster.assert_no_drain();
}

#[test]
fn baseline_is_restored_and_never_exceeded() {
    let profiles = "[profiles.high]\npower_limit = \"100%\"\n[profiles.boost]\npower_limit = \"100%\"\nmay_raise = true";
    run_in_sandbox(
        ClusterSpec::default()
            .gpus(NodeSpec::new("B200", 1))
            .profiles_toml(profiles),
        |cluster| {
            let sim = cluster.sim("n1");
            sim.edit(0, |gpu| {
                (gpu.limit_mw, gpu.wpps, gpu.gpu_lock) = (900_000, vec![5], Some((120, 1800)))
            });
            for (profile, during) in [
                ("MAX-Q-Training", (900, vec![1, 7])),
                ("high", (900, vec![5])),
                ("boost", (1000, vec![5])),
            ] {
                let job =
                    submit_blocking_job(cluster, &format!("--power-profile {profile} --gpus=1"));
                assert_eq!((sim.gpu(0).limit_w(), sim.gpu(0).enforced_wpps()), during);
                unblock_job(cluster, job);
                let gpu = sim.gpu(0);
                assert_eq!(
                    (gpu.limit_w(), gpu.wpps, gpu.gpu_lock),
                    (900, vec![5], Some((120, 1800)))
                );
            }
        },
    );
}

#[test]
fn clock_lock_is_restored_to_declared_baseline() {
    run_in_sandbox(
        build_two_gpu_spec("H100").gpupower_toml("[baseline]\nmax_gpu_clock = \"1800MHz\""),
        |cluster| {
            cluster.run_job("--power-profile both --gpus=1", LOAD_COMMAND);
            assert_eq!(cluster.sim("n1").gpu(0).gpu_lock, Some((345, 1800)));
            let job = cluster.run_job(
                "--power-profile none,max_gpu_clock=1980MHz --gpus=1",
                LOAD_COMMAND,
            );
            assert_record_matches(&cluster.wait_for_record(job), "clock_mhz=345-1800");
            assert_eq!(cluster.sim("n1").gpu(1).gpu_lock, None);
        },
    );
}

#[test]
fn admin_change_during_job_is_preserved_and_recorded() {
    run_in_sandbox(
        ClusterSpec::default().gpus(NodeSpec::mixed(&["H100", "H100", "B200"])),
        |cluster| {
            let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=3"));
            let sim = cluster.sim("n1");
            sim.edit(0, |gpu| gpu.limit_mw = 450_000);
            sim.edit(1, |gpu| gpu.limit_mw = 640_000);
            sim.edit(2, |gpu| gpu.wpps = vec![1, 4, 7]);
            unblock_job(cluster, job);
            assert_eq!(
                (read_power_limits(cluster, "n1"), sim.gpu(2).wpps),
                (vec![450, 640, 1000], vec![4])
            );
            assert_record_matches(&cluster.wait_for_record(job), "status=changed");
        },
    );
}

#[test]
fn admin_change_to_an_amd_clock_is_preserved_and_a_driver_reload_is_repaired() {
    run_in_sandbox(build_two_gpu_spec("MI300X"), |cluster| {
        set_site_settings(cluster);
        let sim = cluster.sim("n1");
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=2");
        sim.reload_driver();
        cluster
            .node_shell("n1")
            .run("gpupower restore")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500]);
        assert_eq!(sim.gpu(0).gpu_lock, Some((500, 1410)));
        sim.edit(1, |gpu| gpu.gpu_lock = Some((800, 1200)));
        unblock_job(cluster, job);
        for (gpu, (level, range)) in sim
            .gpus()
            .iter()
            .zip([("perf_determinism", (500, 1900)), ("manual", (800, 1200))])
        {
            assert_eq!(
                (gpu.limit_w(), gpu.performance_level(), gpu.gpu_lock),
                (650, Some(level), Some(range))
            );
        }
        assert_record_matches(
            &cluster.wait_for_record(job),
            "energy_j= status=counter-reset+changed",
        );
    });
}

#[test]
fn a_kill_before_any_system_call_of_either_hook_leaks_nothing() {
    // No slurmdbd in the hook's view: these jobs are made up, and have no rows.
    let build_spec = |board: &str| {
        ClusterSpec::default()
            .gpus(NodeSpec::new(board, 1).persistence(false))
            .profiles_toml(CAP_AND_LOCK_PROFILE)
            .timeout(600)
    };
    run_on_both_vendors(build_spec, |cluster| {
        cluster.node_shell("n1").run("mkdir /tmp/etc && cp /etc/slurm/gres.conf /tmp/etc && grep -v slurmdbd /etc/slurm/slurm.conf >/tmp/etc/slurm.conf").assert_success();
        // Holds the site's cap while persistence is off, as a monitoring agent would.
        let _agent = cluster.sim("n1").attach(0);
        set_site_settings(cluster);
        let run = |prefix: &str, task: &str, job| {
            let line = build_hook_command(&format!("--task '\"{task}\"'"), job, "0", "both")
                .replace(HOOK_PATH, &format!("{prefix} {HOOK_PATH}"));
            cluster
                .node_shell("n1")
                .run(&format!("SLURM_CONF=/tmp/etc/slurm.conf {line}"))
                .success()
        };
        let (mut job, mut kills) = (1000, 0);
        // Every call that changes a file or a simulated GPU. strace counts for each thread.
        let is_amd = cluster.sim("n1").is_amd();
        let calls = [
            if is_amd { "write" } else { "openat" },
            "pwrite64",
            "unlink",
        ];
        for (task, call) in ["prolog", "epilog"]
            .into_iter()
            .flat_map(|task| calls.map(|call| (task, call)))
        {
            for count in 1.. {
                job += 2;
                let strace = format!(
                    "strace -f -o /dev/null -e trace={call} -e inject={call}:signal=KILL:when={count}"
                );
                let survived =
                    (task == "prolog" || run("", "prolog", job)) && run(&strace, task, job);
                // Sometimes the job's own epilog follows, sometimes only another job.
                let next = if count % 2 == 0 { job } else { job + 1 };
                assert!((next == job || run("", "prolog", next)) && run("", "epilog", next));
                assert_restored(
                    cluster,
                    &format!("after a kill at {call} {count} of the {task}"),
                );
                assert!(is_amd || !cluster.sim("n1").gpu(0).persistence);
                if survived {
                    break;
                }
                kills += 1;
            }
        }
        assert!(kills > if is_amd { 12 } else { 40 }, "only {kills} kills");
    });
}

#[test]
fn hook_killed_under_slurm_is_retried() {
    run_on_both_vendors(build_two_gpu_spec, |cluster| {
        set_site_settings(cluster);
        let kill = || {
            cluster
                .sim("n1")
                .inject_fault(1, Fault::kill(Calls::Setters).after_effect().times(1))
        };
        kill();
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=2");
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500]);
        kill();
        unblock_job(cluster, job);
        assert_eq!(
            cluster
                .sim("n1")
                .gpu(1)
                .faults
                .iter()
                .map(|fault| fault.fired)
                .sum::<u32>(),
            2
        );
        assert_restored(cluster, "after both kills");
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=both limit_w=500 status=ok",
        );
    });
}

#[test]
fn a_full_disk_stops_new_profiles_but_no_restore_and_no_record() {
    run_on_both_vendors(
        |board| build_two_gpu_spec(board).state_kib(256),
        |cluster| {
            set_site_settings(cluster);
            let meter = EnergyMeter::start(cluster);
            let job = submit_blocking_job(cluster, "--power-profile both --gpus=1");
            let joules = meter.joules(cluster);
            cluster
                .node_shell("n1")
                .run("cat /dev/zero >/var/lib/gpupower/filler")
                .assert_failure();
            let second = cluster.run_job("--power-profile both --gpus=1", "true");
            assert_text_contains(
                &cluster.read_job_output(second),
                "profile both was not applied",
            );
            assert_eq!(list_written_minors(cluster, "n1"), [0]);
            unblock_job(cluster, job);
            assert_restored(cluster, "on a full disk");
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!("energy_j={joules} status=ok"),
            );
            if cluster.slurm_release() > (22, 5) {
                assert_record_matches(
                    &cluster.wait_for_record(second),
                    "profile=none requested=both status=unavailable+not-applied",
                );
            }
        },
    );
}

fn corrupt_state_files(cluster: &Cluster, directory: &str) {
    cluster
        .node_shell("n1")
        .run(&format!(
            "find {directory} -name '*.json' -exec sh -c 'head -c 99 /dev/urandom >$0' {{}} \\;"
        ))
        .assert_success();
}

#[test]
fn a_corrupt_journal_is_read_from_its_second_copy() {
    run_on_both_vendors(build_two_gpu_spec, |cluster| {
        set_site_settings(cluster);
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=2");
        corrupt_state_files(cluster, "/var/lib/gpupower");
        unblock_job(cluster, job);
        assert_restored(cluster, "from the second copy");
        assert_record_matches(&cluster.wait_for_record(job), "limit_w=500 status=ok");
    });
}

#[test]
fn with_both_copies_lost_a_leak_is_never_taken_for_the_baseline() {
    for declared in [true, false] {
        let settings = if declared {
            "[baseline]\npower_limit = \"650W\""
        } else {
            ""
        };
        run_on_both_vendors(
            |board| build_two_gpu_spec(board).gpupower_toml(settings),
            |cluster| {
                set_site_settings(cluster);
                let job = submit_blocking_job(cluster, "--power-profile both --gpus=1");
                corrupt_state_files(cluster, "/var/lib/gpupower /run/gpupower");
                unblock_job(cluster, job);
                if declared {
                    let gpu = cluster.sim("n1").gpu(0);
                    assert_eq!((gpu.limit_w(), gpu.gpu_lock), (650, None));
                    return cluster.assert_no_drain();
                }
                let (_, reason) = cluster.query_node_state("n1");
                assert_text_contains(&reason, &cluster.sim("n1").gpu(0).uuid);
                assert_text_contains(&reason, "its journal is unreadable");
            },
        );
    }
}

#[test]
fn broken_or_untrusted_files_do_not_block_a_restore() {
    let settings = "state_dir = \"/var/lib/gpupower/own\"";
    run_in_sandbox(
        build_two_gpu_spec("H100").gpupower_toml(settings),
        |cluster| {
            set_site_settings(cluster);
            for damage in [
                "echo '[[[' | tee /etc/gpupower/gpupower.toml >/etc/gpupower/profiles.toml",
                "chmod 666 /etc/gpupower/gpupower.toml",
                "chmod 777 /var/lib/gpupower/own",
            ] {
                let job = submit_blocking_job(cluster, "--power-profile both --gpus=2");
                assert_eq!(read_power_limits(cluster, "n1"), [500, 500]);
                cluster.node_shell("n1").run(damage).assert_success();
                unblock_job(cluster, job);
                assert_restored(cluster, damage);
                if damage.contains("777") {
                    cluster
                        .node_shell("n1")
                        .run("chmod 755 /var/lib/gpupower/own")
                        .assert_success();
                    cluster.run_job("--gpus=2", "true");
                }
                assert_record_matches(&cluster.wait_for_record(job), "profile=both gpus=2");
                write_file("/etc/gpupower/gpupower.toml", settings, 0o644);
                write_file("/etc/gpupower/profiles.toml", CAP_AND_LOCK_PROFILE, 0o644);
            }
        },
    );
}

#[test]
fn with_persistence_off_profile_applies_and_mode_is_restored() {
    run_in_sandbox(
        ClusterSpec::default().gpus(NodeSpec::new("H100", 1).persistence(false)),
        |cluster| {
            for (option, limit) in [(TRAINING_OPTION, 595), ("", 700)] {
                let job = submit_blocking_job(cluster, &format!("{option} --gpus=1"));
                let gpu = cluster.sim("n1").gpu(0);
                assert_eq!(gpu.limit_w(), limit);
                unblock_job(cluster, job);
                assert!(!cluster.sim("n1").gpu(0).persistence);
                let record = cluster.wait_for_record(job);
                assert_record_matches(&record, &format!("limit_w={limit} status=ok"));
                let joules: u32 = record["energy_j"].parse().unwrap();
                assert!(joules > 100, "{record:?}");
            }
        },
    );
}
