//! The sandbox itself, without the product.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, Plugin, run_in_sandbox};
use std::time::Instant;

fn build_spec_without_plugin() -> ClusterSpec {
    ClusterSpec::default().plugin(Plugin::Off)
}

/// The minors of the node's GPUs that have run a load against their power limit.
fn list_loaded_minors(cluster: &Cluster, node: &str) -> Vec<u32> {
    let gpus = cluster.sim(node).gpus().into_iter();
    gpus.filter(|gpu| gpu.power_cap_ns > 0)
        .map(|gpu| gpu.minor)
        .collect()
}

#[test]
fn job_loads_its_gpus_on_each_node_and_appears_in_sacct() {
    let subset = NodeSpec::default().gres_order(&[5, 3, 7]);
    run_in_sandbox(
        build_spec_without_plugin().nodes(2).node_gpus("n2", subset),
        |cluster| {
            let job = cluster.run_job("-N2 --gpus-per-node=2", "srun gpu-load --seconds 0.1");
            assert_eq!(
                cluster
                    .read_job_output(job)
                    .matches("tokens/s: 60542")
                    .count(),
                2,
                "{}",
                cluster.read_job_output(job)
            );
            assert_eq!(
                [
                    list_loaded_minors(cluster, "n1"),
                    list_loaded_minors(cluster, "n2")
                ],
                [[0, 1], [3, 5]]
            );
            assert_eq!(cluster.wait_for_final_state(job), "COMPLETED");
            // 22.05 fills in a short job's row some seconds after its end.
            cluster.wait_until("the whole row", 30, || {
                cluster.query_sacct(job, "user,account,partition") == "alice|physics|gpu"
            });

            let modify = format!("sacctmgr -i modify job jobid={job} set SystemComment=seen");
            for line in [modify, format!("sacct -j {job}")] {
                let start = Instant::now();
                cluster.run_as_root(&line).assert_success();
                println!("{line}: {:?}", start.elapsed());
            }
            assert_eq!(
                cluster.query_database("select system_comment from sandbox_job_table"),
                "seen"
            );
            cluster.assert_no_drain();
        },
    );
}

#[test]
fn slurms_own_nvml_plugin_finds_the_gpus_and_sets_their_clocks() {
    if std::env::var("GPUPOWER_SUITE").as_deref() == Ok("forky") {
        // Debian has no build of that plugin for 26.05. This fails once it has one.
        return run_in_sandbox(build_spec_without_plugin(), |cluster| {
            let listing = cluster.run_as_root("ls /usr/lib/*/slurm-wlm/gpu_nvml.so");
            listing
                .assert_output_contains("No such file")
                .assert_failure();
        });
    }
    let shuffled = NodeSpec::new("A100", 4)
        .minors(&[0, 3, 1, 2])
        .gres_order(&[0, 3, 1, 2]);
    run_in_sandbox(
        build_spec_without_plugin()
            .gpus(shuffled)
            .gres_conf("AutoDetect=nvml"),
        |cluster| {
            let listing = cluster.node_shell("n1").run("slurmd -G -N n1").text();
            let files = listing
                .split_whitespace()
                .filter_map(|w| w.strip_prefix("File=/dev/nvidia"));
            assert_eq!(files.collect::<String>(), "0312", "{listing}");

            cluster
                .run_as_alice("srun --gpus=2 --gpu-freq=1200 gpu-load --kind matmul --seconds 0.1")
                .assert_success();
            cluster.wait_until_idle();
            let writes = cluster.sim("n1").writes();
            let slowed = writes.iter().filter(|w| w.value.contains(&1200));
            let mut slowed: Vec<_> = slowed.map(|w| w.minor).collect();
            slowed.sort_unstable();
            assert_eq!(
                (slowed.len(), slowed),
                (2, list_loaded_minors(cluster, "n1")),
                "{writes:?}"
            );
            assert!(
                cluster.sim("n1").gpus().iter().all(|gpu| gpu.is_stock()),
                "{writes:?}"
            );
        },
    );
}

#[test]
fn a_configless_node_runs_jobs() {
    run_in_sandbox(build_spec_without_plugin().configless(), |cluster| {
        assert_eq!(
            cluster
                .node_shell("n1")
                .run("ls /etc/slurm")
                .assert_success(),
            ""
        );
        let job = cluster.run_job("--gpus=1", "srun gpu-load --seconds 0.1");
        assert_eq!(
            list_loaded_minors(cluster, "n1"),
            [0],
            "{}",
            cluster.read_job_output(job)
        );
    });
}

#[test]
fn crashed_node_boots_with_new_boot_id_and_empty_run_directory() {
    run_in_sandbox(build_spec_without_plugin(), |cluster| {
        let read_boot_id = || {
            cluster
                .node_shell("n1")
                .run("cat /proc/sys/kernel/random/boot_id")
                .assert_success()
        };
        let before = read_boot_id();
        cluster
            .node_shell("n1")
            .run("touch /run/gpupower/lost /var/lib/gpupower/kept && logger hello")
            .assert_success();
        cluster.sim("n1").edit(0, |gpu| gpu.limit_mw = 300_000);
        let job = cluster.submit_job("--gpus=1 --no-requeue", "gpu-load --seconds 100");
        cluster.wait_until_running(job);
        cluster.wait_until("the load", 30, || list_loaded_minors(cluster, "n1") == [0]);

        cluster.crash_node("n1");
        assert!(cluster.list_pids("n1").is_empty());
        cluster.boot_node("n1");
        cluster.wait_until_finished(job);
        cluster.wait_until_idle();
        assert_ne!(read_boot_id(), before);
        assert!(
            cluster.state_dir("n1").join("kept").exists()
                && !cluster.run_dir("n1").join("lost").exists()
        );
        assert!(cluster.sim("n1").gpu(0).is_stock());
        assert!(cluster.read_syslog().contains("hello"));
    });
}

#[test]
fn slurmctld_and_slurmdbd_run_as_the_slurm_user() {
    run_in_sandbox(build_spec_without_plugin(), |cluster| {
        let users = cluster.run_as_root("ps -o user= -C slurmctld,slurmdbd | sort -u");
        assert_eq!(users.assert_success(), "slurm");
    });
}

#[test]
fn daemons_can_be_stalled_and_restarted() {
    run_in_sandbox(build_spec_without_plugin(), |cluster| {
        cluster.slurmdbd().pause();
        assert_eq!(cluster.login_shell().timeout(1).run("sacct").status, None);
        cluster.slurmdbd().kill();
        cluster.slurmdbd().start();
        cluster.slurmctld().restart();
        cluster.slurmd("n1").restart();
        assert_eq!(
            cluster.wait_for_final_state(cluster.run_job("", "true")),
            "COMPLETED"
        );
    });
}

#[test]
fn device_files_are_on_a_mount_that_cannot_open_them() {
    run_in_sandbox(build_spec_without_plugin(), |cluster| {
        assert_eq!(
            cluster
                .node_shell("n1")
                .run("stat -c %t:%T /dev/nvidia3")
                .assert_success(),
            "c3:3"
        );
        cluster
            .node_shell("n1")
            .run("findmnt -n -o OPTIONS -T /dev/nvidia3")
            .assert_output_contains("nodev");
    });
}
