//! One node writes each job's total, whatever fails meanwhile.

#[path = "collector_clock.rs"]
mod clock;

use std::fs;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

use gpupower_sandbox::{Cluster, ClusterSpec, Plugin, run_in_sandbox, wait_for, write_file};
use gpupower_slurm::Slurm;
use gpupower_slurm::transport::{Listener, Message, Transport};

use crate::accounting::wait_for_run_records;
use crate::common::*;

/// On a node for which /tmp/fail-NODE exists it fails. For /tmp/pause-NODE it creates /tmp/paused
/// before a write, and waits until the first file is removed.
const SACCTMGR_WRAPPER: &str = r#"#!/bin/sh
read -r node </proc/sys/kernel/hostname
[ -e "/tmp/fail-$node" ] && exit 1
case "$*" in *modify*)
    while [ -e "/tmp/pause-$node" ]; do touch /tmp/paused; sleep 0.05; done
esac
exec /usr/bin/real-sacctmgr "$@"
"#;

fn wrap_command(name: &str, script: &str) {
    let path = format!("/usr/bin/{name}");
    fs::rename(&path, format!("/usr/bin/real-{name}")).unwrap();
    write_file(path, script, 0o755);
}

fn run_parallel_job(cluster: &Cluster, node_count: u32) -> (u32, String) {
    let meter = EnergyMeter::start(cluster);
    let args = format!("-N{node_count} -w n1 --gpus-per-node=1");
    let job = cluster.run_job(&args, &format!("srun {LOAD_COMMAND}"));
    (job, meter.joules(cluster))
}

/// Waits for the total of all nodes but one.
fn wait_for_partial_total(cluster: &Cluster, job: u32, expected_nodes: &str) {
    let expected = format!(" nodes={expected_nodes} ");
    cluster.wait_until("the partial total", 120, || {
        cluster.query_sacct(job, "admincomment").contains(&expected)
    });
    assert_record_matches(&cluster.wait_for_record(job), "status=partial");
}

fn assert_exact_total(cluster: &Cluster, job: u32, joules: &str) {
    wait_until_published(cluster);
    let expected = format!("energy_j={joules} status=ok");
    assert_record_matches(&cluster.wait_for_record(job), &expected);
}

#[test]
fn the_transport_delivers_to_each_listener_and_names_the_nodes_without_one() {
    run_in_sandbox(ClusterSpec::default().nodes(3).plugin(Plugin::Off), |_| {
        let transport = Transport::new(&Slurm::default(), Path::new(HOOK_PATH));
        let (timeout, directory) = (Duration::from_secs(60), Path::new("/run/test"));
        transport.probe_channel("n2", directory, timeout).unwrap();

        let (sender, receiver) = mpsc::channel();
        let _listeners = ["n1", "n3"].map(|node| {
            let sender = sender.clone();
            let on_message = move |payload| sender.send((node, payload)).is_ok();
            Listener::bind(&directory.join(node), on_message).unwrap()
        });
        let payload: Vec<u8> = (0..=u8::MAX).cycle().take(1 << 20).collect();
        let messages = ["n[1-3]", "n2"].map(|nodes| Message {
            nodes: nodes.into(),
            socket: "/run/test/%n".into(),
            payload: payload.clone(),
        });
        for result in transport.send_messages(&messages, timeout).unwrap() {
            assert_eq!(result.unwrap_err().nodes, ["n2"]);
        }
        let unknown_node = [Message {
            nodes: "n9".into(),
            ..messages[0].clone()
        }];
        let result = transport
            .send_messages(&unknown_node, timeout)
            .unwrap()
            .remove(0);
        assert_eq!(result.unwrap_err().nodes, ["n9"]);
        let mut received = [(); 2].map(|()| receiver.recv_timeout(timeout).unwrap());
        received.sort();
        assert!(received == [("n1", payload.clone()), ("n3", payload)]);
    });
}

#[test]
fn concurrent_multi_node_jobs_are_written_once_each_under_snapshot_isolation() {
    const TASK_COUNT: usize = 48;
    run_in_sandbox(ClusterSpec::default().nodes(2).timeout(400), |cluster| {
        cluster.query_database("set global innodb_snapshot_isolation = on");
        cluster.slurmdbd().restart();
        let args = format!("--array=1-{TASK_COUNT} -N2 --gpus-per-node=1");
        let job = cluster.submit_job(&args, &format!("srun {LOAD_COMMAND}"));
        cluster.wait_until("every total", 300, || {
            assert!(cluster.slurmdbd().pid().is_some(), "slurmdbd has exited");
            std::thread::sleep(Duration::from_millis(500));
            cluster
                .query_sacct(job, "admincomment")
                .matches(" nodes=2/2 ")
                .count()
                == TASK_COUNT
        });
        wait_until_published(cluster);
        let query = "select count(*) from txn_table where info like '%nodes=2/2%'";
        assert_eq!(cluster.query_database(query), TASK_COUNT.to_string());
    });
}

#[test]
fn the_next_node_replaces_a_crashed_collector_and_the_total_is_completed_without_the_log() {
    run_in_sandbox(ClusterSpec::default().nodes(3).timeout(300), |cluster| {
        wrap_command("sacctmgr", SACCTMGR_WRAPPER);
        write_file("/tmp/pause-n1", "", 0o644);
        let (job, joules) = run_parallel_job(cluster, 3);
        cluster.wait_until("n1's write", 60, || Path::new("/tmp/paused").exists());
        cluster.crash_node("n1");
        fs::remove_file("/tmp/pause-n1").unwrap();
        wait_for_partial_total(cluster, job, "2/3");

        cluster.query_database("delete from txn_table");
        cluster.boot_node("n1");
        assert_exact_total(cluster, job, &joules);
        cluster.query_database("delete from txn_table");
        let detail = cluster.run_as_alice(&format!("gpupower --format json job {job}"));
        for node in cluster.nodes() {
            detail.assert_output_contains(&format!("\"{node}\""));
        }
    });
}

#[test]
fn a_frozen_collector_holds_no_lock_and_overwrites_no_comment() {
    run_in_sandbox(ClusterSpec::default().nodes(2).timeout(300), |cluster| {
        const JOBSTATS: &str = "js1:h4siabc+/w==";
        cluster.query_database("set global innodb_lock_wait_timeout = 2");
        cluster.slurmdbd().restart();
        wrap_command("sacctmgr", SACCTMGR_WRAPPER);
        write_file("/tmp/pause-n1", "", 0o644);
        let (job, joules) = run_parallel_job(cluster, 2);
        cluster.wait_until("n1's write", 60, || Path::new("/tmp/paused").exists());
        let pids: Vec<String> = cluster.list_pids("n1").iter().map(u32::to_string).collect();
        let signal_node =
            |signal| cluster.run_as_root(&format!("kill -{signal} {}", pids.join(" ")));
        signal_node("STOP");
        wait_for_partial_total(cluster, job, "1/2");

        // n1 has already seen this field empty.
        let command =
            format!("sacctmgr -i modify job where jobid={job} set admincomment={JOBSTATS}");
        cluster.run_as_root(&command).assert_success();
        fs::remove_file("/tmp/pause-n1").unwrap();
        signal_node("CONT");
        wait_until_published(cluster);
        assert_eq!(cluster.query_sacct(job, "admincomment"), JOBSTATS);
        assert_record_matches(
            &parse_record(&cluster.query_sacct(job, "systemcomment")),
            &format!("energy_j={joules} nodes=2/2 status=ok"),
        );
        assert!(cluster.slurmdbd().pid().is_some(), "slurmdbd has exited");
    });
}

#[test]
fn a_node_without_access_to_slurmdbd_delays_only_its_own_record() {
    run_in_sandbox(ClusterSpec::default().nodes(3).timeout(300), |cluster| {
        wrap_command("sacctmgr", SACCTMGR_WRAPPER);
        write_file("/tmp/fail-n2", "", 0o644);
        let (job, joules) = run_parallel_job(cluster, 3);
        assert_exact_total(cluster, job, &joules);

        fs::rename("/tmp/fail-n2", "/tmp/fail-n1").unwrap();
        let (job, joules) = run_parallel_job(cluster, 3);
        wait_for_partial_total(cluster, job, "2/3");
        fs::remove_file("/tmp/fail-n1").unwrap();
        assert_exact_total(cluster, job, &joules);
    });
}

#[test]
fn skewed_node_clocks_change_no_record() {
    let spec = ClusterSpec::default().nodes(2).timeout(300);
    let spec = clock::skew_node_clocks(spec, &[("n1", -90), ("n2", 180)]);
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, "-N2 --gpus-per-node=1");
        let (first_joules, meter) = (meter.joules(cluster), EnergyMeter::start(cluster));
        cluster
            .run_as_root(&format!("scontrol requeue {job}"))
            .assert_success();
        start_requeued_job(cluster, job);
        wait_until_started(job);

        // An entry's name starts with the time on its node.
        wrap_command("sacctmgr", SACCTMGR_WRAPPER);
        write_file("/tmp/pause-n1", "", 0o644);
        unblock_job(cluster, job);
        let [first_time, second_time] = ["n1", "n2"].map(|node| {
            let path = wait_for("an entry", 30, || {
                list_spool_entries(cluster, node).into_iter().max()
            });
            path.file_name().unwrap().to_str().unwrap()[..11]
                .parse::<i64>()
                .unwrap()
        });
        assert!(second_time - first_time > 200, "the clocks are not skewed");
        fs::remove_file("/tmp/pause-n1").unwrap();

        wait_until_published(cluster);
        let records = wait_for_run_records(cluster, job, 2);
        for (record, joules) in records.iter().zip([first_joules, meter.joules(cluster)]) {
            assert_record_matches(record, &format!("energy_j={joules} nodes=2/2 status=ok"));
        }
    });
}

#[test]
fn records_arrive_in_a_federation_with_another_time_format_and_an_unparsable_row() {
    // It repeats the first row with a word before its raw job ID.
    const SACCT_WRAPPER: &str = r#"#!/bin/bash
set -o pipefail
/usr/bin/real-sacct "$@" | sed -E '1{/^[0-9]+.{6}\x1f/{p;s/\x1f/\x1fword/}}'
"#;
    let spec = ClusterSpec::default().slurm_conf("FederationParameters=fed_display");
    run_in_sandbox(spec, |cluster| {
        let commands = "sacctmgr -i add cluster other && sacctmgr -i add federation both clusters=sandbox,other \
                        && sacctmgr -i modify cluster sandbox set features=local";
        cluster.run_as_root(commands).assert_success();
        cluster.wait_until("the federation", 60, || {
            cluster
                .run_as_root("scontrol show federation")
                .stdout
                .contains("other")
        });
        cluster.slurmdbd().stop();
        cluster
            .run_as_root("SLURM_TIME_FORMAT=%s slurmdbd >/dev/null 2>&1")
            .assert_success();
        wrap_command("sacct", SACCT_WRAPPER);

        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, "--cluster-constraint=local --gpus=1");
        cluster.wait_until("its row", 60, || {
            cluster.query_database("select count(*) from sandbox_job_table where time_start > 0")
                == "1"
        });
        cluster.query_database(
            "insert into other_job_table select * from sandbox_job_table;
             update other_job_table set job_db_inx = job_db_inx + 1, time_submit = time_submit + 1",
        );
        unblock_job(cluster, job);
        wait_until_published(cluster);
        assert_record_matches(
            &parse_record(&cluster.query_database("select admin_comment from sandbox_job_table")),
            &format!("energy_j={} status=ok", meter.joules(cluster)),
        );
        assert_text_contains(&cluster.read_syslog(), "skipping an unparsable sacct row");
    });
}
