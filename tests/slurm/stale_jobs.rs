//! Jobs whose hook is missing or repeated, or whose node has rebooted.

use std::fs;

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_until};

use crate::common::*;
use crate::restore::{assert_restored, build_two_gpu_spec, set_site_settings};

/// Ends a job with no hook to see it.
fn finish_without_epilog(cluster: &Cluster, job: u32) {
    fs::rename(HOOK_PATH, "/tmp/hook")
        .or_else(|_| fs::copy(HOOK_PATH, "/tmp/hook").and_then(|_| fs::remove_file(HOOK_PATH)))
        .unwrap();
    unblock_job(cluster, job);
    cluster
        .run_as_root(&format!("cp /tmp/hook {HOOK_PATH}"))
        .assert_success();
}

#[test]
fn next_prolog_repairs_missing_epilog_and_late_epilog_has_no_effect() {
    run_on_both_vendors(build_two_gpu_spec, |cluster| {
        // The site's cap is below the profile's on an MI300X.
        let training_w = get_board_limits(cluster).1.min(650);
        set_site_settings(cluster);
        let meter = EnergyMeter::start(cluster);
        let lost = submit_blocking_job(cluster, "--power-profile both --gpus=2");
        finish_without_epilog(cluster, lost);
        let joules = meter.joules(cluster);
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500]);
        let next = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1"));
        assert_eq!(read_power_limits(cluster, "n1"), [training_w, 650]);
        assert_record_matches(
            &cluster.wait_for_record(lost),
            &format!("energy_j={joules} status=late"),
        );
        cluster
            .node_shell("n1")
            .run(&build_hook_command("epilog", lost, "0,1", "both"))
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [training_w, 650]);
        unblock_job(cluster, next);
        assert_restored(cluster, "after the next job");
    });
}

#[test]
fn stale_job_on_another_gpu_is_repaired_and_running_jobs_are_skipped() {
    run_in_sandbox(
        ClusterSpec::default()
            .gpus(NodeSpec::new("H100", 3))
            .profiles_toml(CAP_AND_LOCK_PROFILE),
        |cluster| {
            // An allocation with no step looks idle from the node.
            cluster
                .run_as_alice(&format!("salloc --no-shell {TRAINING_OPTION} --gpus=1"))
                .assert_success();
            let (filler, lost) = (
                submit_blocking_job(cluster, "--gpus=1"),
                submit_blocking_job(cluster, "--power-profile both --gpus=1"),
            );
            unblock_job(cluster, filler);
            finish_without_epilog(cluster, lost);
            std::thread::sleep(std::time::Duration::from_secs(1));
            submit_blocking_job(cluster, "--gpus=1");
            wait_until("the repair", 20, || {
                read_power_limits(cluster, "n1") == [595, 700, 700]
            });
        },
    );
}

#[test]
fn slurmd_restart_repairs_stale_jobs_and_skips_running_jobs() {
    run_on_both_vendors(build_two_gpu_spec, |cluster| {
        // The site's cap is below the profile's on an MI300X.
        let training_w = get_board_limits(cluster).1.min(650);
        set_site_settings(cluster);
        let (running, lost) = (
            submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1")),
            submit_blocking_job(cluster, "--power-profile both --gpus=1"),
        );
        finish_without_epilog(cluster, lost);
        cluster.slurmd("n1").kill();
        cluster.slurmd("n1").start();
        wait_until("the repair", 20, || {
            read_power_limits(cluster, "n1") == [training_w, 650]
        });
        unblock_job(cluster, running);
        assert_restored(cluster, "after both jobs");
        assert_record_matches(
            &cluster.wait_for_record(running),
            &format!("limit_w={training_w} status=ok"),
        );
    });
}

#[test]
fn a_repeated_epilog_changes_neither_gpu_nor_record() {
    run_in_sandbox(build_two_gpu_spec("H100"), |cluster| {
        let job = cluster.run_job("--power-profile both --gpus=1", LOAD_COMMAND);
        let record = cluster.wait_for_record(job);
        wait_until_published(cluster);
        cluster.sim("n1").clear_logs();
        cluster
            .node_shell("n1")
            .run(&build_hook_command("epilog", job, "0", "both"))
            .assert_success();
        // And again once the node has forgotten the job.
        fs::remove_file(cluster.state_dir("n1").join("ended")).unwrap();
        cluster
            .node_shell("n1")
            .run(&build_hook_command("epilog", job, "0", "both"))
            .assert_success();
        wait_until_published(cluster);
        assert_eq!(
            (
                cluster.wait_for_record(job),
                list_written_minors(cluster, "n1")
            ),
            (record, vec![])
        );
    });
}

#[test]
fn epilog_without_prolog_writes_nothing_and_records_status() {
    run_in_sandbox(
        build_two_gpu_spec("H100")
            .nodes(2)
            .slurm_conf("PrologFlags="),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job("--power-profile both -N2 --gpus-per-node=1", LOAD_COMMAND);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "energy_j={} nodes=2/2 status=unavailable+not-applied",
                    meter.joules(cluster)
                ),
            );
            assert!(cluster.sim("n2").sessions().is_empty());
        },
    );
}

#[test]
fn after_a_reboot_the_old_baseline_is_not_forced_and_the_energy_is_flagged() {
    run_on_both_vendors(build_two_gpu_spec, |cluster| {
        set_site_settings(cluster);
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=2 --no-requeue");
        cluster.sim("n1").clear_logs();
        cluster.boot_node("n1");
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=both energy_j= status=counter-reset+late",
        );
        assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
        assert_record_matches(
            &cluster
                .wait_for_record(cluster.run_job("--power-profile both --gpus=2", LOAD_COMMAND)),
            "status=ok",
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn renumbered_gpus_are_restored_by_uuid_and_remapped() {
    run_in_sandbox(build_two_gpu_spec("H100"), |cluster| {
        let sim = cluster.sim("n1");
        sim.edit(0, |gpu| gpu.limit_mw = 650_000);
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=1");
        sim.renumber(&[1, 0]);
        sim.reindex(&[0, 1]);
        unblock_job(cluster, job);
        assert_eq!(read_power_limits(cluster, "n1"), [700, 650]);
        let job = submit_blocking_job(cluster, "--power-profile both --gpus=1");
        assert_eq!(read_power_limits(cluster, "n1"), [500, 650]);
        unblock_job(cluster, job);
    });
}
