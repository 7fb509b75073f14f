//! slurmdbd down or stalled: the node is not blocked, and no record is lost or misplaced.

use gpupower_sandbox::{Cluster, ClusterSpec, run_in_sandbox};

use crate::common::*;

/// The number of sacct and sacctmgr processes on `node`.
fn count_accounting_commands(cluster: &Cluster, node: &str) -> usize {
    let read_name = |pid: u32| std::fs::read_to_string(format!("/proc/{pid}/comm")).ok();
    let names = cluster.list_pids(node).into_iter().filter_map(read_name);
    names.filter(|name| name.starts_with("sacct")).count()
}

#[test]
fn spool_is_published_after_outage_by_one_worker() {
    for stalled in [false, true] {
        run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
            let mut jobs = Vec::new();
            for nodes in [2, 1, 1, 1] {
                let meter = EnergyMeter::start(cluster);
                let job = submit_blocking_job(
                    cluster,
                    &format!("{TRAINING_OPTION} -N{nodes} -w n1 --gpus-per-node=1"),
                );
                jobs.push((job, nodes, meter.joules(cluster)));
            }
            if stalled {
                cluster.slurmdbd().pause()
            } else {
                cluster.slurmdbd().kill()
            }
            // The jobs leave the queue, which a hook that waited for slurmdbd would not let them.
            jobs.iter().for_each(|job| unblock_job(cluster, job.0));
            assert_default_settings(cluster);
            assert_eq!(list_spool_entries(cluster, "n1").len(), 4);
            assert!(count_accounting_commands(cluster, "n1") <= 1);
            if stalled {
                cluster.slurmdbd().resume()
            } else {
                cluster.slurmdbd().start()
            }
            wait_until_published(cluster);
            for (job, nodes, joules) in jobs {
                assert_record_matches(
                    &cluster.wait_for_record(job),
                    &format!("energy_j={joules} nodes={nodes}/{nodes} status=ok"),
                );
            }
            cluster.wait_until("the publisher to be idle", 30, || {
                count_accounting_commands(cluster, "n1") == 0
            });
        });
    }
}

#[test]
fn a_restore_needs_no_slurm_daemon() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=2"));
        cluster.slurmctld().kill();
        cluster.slurmdbd().kill();
        cluster
            .node_shell("n1")
            .run(&build_hook_command("epilog", job, "", ""))
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [700; 8]);
        cluster.wait_until("the spool entry", 30, || {
            list_spool_entries(cluster, "n1").len() == 1
        });
    });
}

#[test]
fn spool_entry_persists_across_reboot_and_is_published_automatically() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1"));
        let joules = meter.joules(cluster);
        cluster.slurmdbd().kill();
        unblock_job(cluster, job);
        cluster.boot_node("n1");
        cluster.slurmdbd().start();
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={joules} status=ok"),
        );
    });
}

#[test]
fn late_node_record_of_requeued_run_is_not_written_to_next_run() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=2"));
        let (first, meter) = (meter.joules(cluster), EnergyMeter::start(cluster));
        cluster.wait_until("its row", 30, || {
            cluster.query_sacct(job, "state") == "RUNNING"
        });
        cluster.slurmdbd().kill();
        cluster
            .run_as_root(&format!("sleep 1; scontrol requeue {job}"))
            .assert_success();
        start_requeued_job(cluster, job);
        wait_until_started(job);
        unblock_job(cluster, job);
        // The database catches up before the node can reach it.
        cluster
            .run_as_root("mv /usr/bin/sacctmgr /usr/bin/later")
            .assert_success();
        cluster.slurmdbd().start();
        cluster.wait_until("the second run's row", 60, || {
            cluster.query_sacct(job, "state") == "COMPLETED"
        });
        cluster
            .run_as_root("mv /usr/bin/later /usr/bin/sacctmgr")
            .assert_success();
        wait_until_published(cluster);

        let second = meter.joules(cluster);
        let rows = cluster
            .run_as_root(&format!(
                "sacct -X -D -n -P -j {job} -o state,admincomment,systemcomment"
            ))
            .assert_success();
        let (old, new) = rows.split_once('\n').unwrap();
        assert_eq!(
            new.matches(&format!("energy_j={second} ")).count(),
            2,
            "{rows}"
        );
        // Before 26.05 an earlier row cannot be written, and its figure is in the log alone.
        assert_eq!(
            old.contains(&format!("energy_j={first} ")),
            cluster.slurm_release() >= (26, 5),
            "{rows}"
        );
        let total: u64 = [first, second]
            .iter()
            .map(|joules| joules.parse::<u64>().unwrap())
            .sum();
        assert_eq!(query_job_json(cluster, job)["energy_j"], total);
    });
}

#[test]
fn late_node_record_is_not_written_to_reused_job_id() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        cluster
            .run_as_root("mv /usr/bin/sacctmgr /usr/bin/later")
            .assert_success();
        let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), LOAD_COMMAND);
        cluster.wait_until("its whole row", 30, || {
            cluster.query_sacct(job, "state,user") == "COMPLETED|alice"
        });
        // A controller that has lost its state counts from 1 again.
        cluster.slurmctld().kill();
        cluster
            .run_as_root("sleep 3; rm -r /run/slurmctld/*")
            .assert_success();
        cluster.slurmctld().start();
        cluster.slurmd("n1").stop();
        cluster
            .node_shell("n1")
            .run("rm -f /var/spool/slurmd/cred_state*")
            .assert_success();
        cluster.slurmd("n1").start();
        assert_eq!(cluster.run_job("", "true"), job);
        cluster.wait_until("the new row", 30, || {
            cluster.query_database("select count(*) from sandbox_job_table where time_end > 0")
                == "2"
        });
        cluster
            .run_as_root("mv /usr/bin/later /usr/bin/sacctmgr")
            .assert_success();
        wait_until_published(cluster);
        let newest = "select concat_ws('', admin_comment, system_comment, derived_es) from sandbox_job_table order by time_submit desc limit 1";
        assert_eq!(cluster.query_database(newest), "");
        assert_eq!(
            cluster.query_database("select count(*) from txn_table where info like '%gpupower%'"),
            "1"
        );
    });
}

#[test]
fn spool_is_bounded_and_discarded_entries_are_logged() {
    run_in_sandbox(
        ClusterSpec::default().gpupower_toml("spool_max_parts = 2"),
        |cluster| {
            cluster.slurmdbd().kill();
            for _ in 0..3 {
                cluster.run_job("--gpus=1", "sleep 1");
            }
            cluster.wait_until("the oldest entry to be discarded", 30, || {
                list_spool_entries(cluster, "n1").len() == 2
            });
            assert_text_contains(
                &cluster.read_syslog(),
                "the spool exceeds spool_max_parts = 2: gpupower-part/1 job=1 ",
            );
        },
    );
}
