//! The agent, on nodes with only the plugstack line: no timer and no health check.

use std::fs;
use std::time::{Duration, Instant};

use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_for, wait_until, write_file,
};
use jiff::{Timestamp, ToSpan};

use crate::common::*;
use crate::limit::TableOutput;

fn build_spec() -> ClusterSpec {
    ClusterSpec::default().gpus(NodeSpec::new("H100", 2))
}

fn wait_for_agent(cluster: &Cluster, node: &str) -> u32 {
    let is_agent = |pid: &u32| {
        fs::read(format!("/proc/{pid}/cmdline"))
            .is_ok_and(|line| line == format!("{HOOK_PATH}\0agent\0").as_bytes())
    };
    wait_for("exactly one agent", 30, || {
        let agents: Vec<u32> = cluster
            .list_pids(node)
            .into_iter()
            .filter(is_agent)
            .collect();
        let metrics = cluster.node_shell(node).run("gpupower metrics").stdout;
        (agents.len() == 1 && metrics.contains("gpupower_agent_up 1")).then(|| agents[0])
    })
}

#[track_caller]
fn wait_for_limits(cluster: &Cluster, node: &str, expected: [u32; 2], timeout_s: u64) {
    wait_until(
        &format!("the limits {expected:?} on {node}"),
        timeout_s,
        || read_power_limits(cluster, node) == expected,
    );
}

/// Everything that waits for the agent's full repair, each on a node of its own.
#[test]
fn drift_stale_job_and_missing_plugin_are_handled_within_a_minute() {
    run_in_sandbox(build_spec().nodes(3), |cluster| {
        // After an upgrade of Slurm, the slurmd of n3 skips the plugin.
        let agent = wait_for_agent(cluster, "n3");
        let read_metrics = || cluster.node_shell("n3").run("gpupower metrics").stdout;
        assert_text_contains(&read_metrics(), "gpupower_plugin_loaded 1");
        let plugstack = fs::read_to_string("/etc/slurm/plugstack.conf").unwrap();
        fs::write("/tmp/spank_gpupower.so", build_plugin_for_other_release()).unwrap();
        write_file(
            "/etc/slurm/plugstack.conf",
            "optional /tmp/spank_gpupower.so\n",
            0o644,
        );
        cluster.slurmd("n3").restart();
        // slurmd listens before it loads its plugins, and answers only afterwards.
        cluster
            .node_shell("n3")
            .run("SLURMD_NODENAME=n3 srun -w n3 true")
            .assert_success();
        write_file("/etc/slurm/plugstack.conf", &plugstack, 0o644);

        // n2 drops out of a job without an epilog, and a reset script runs on n1.
        let job = submit_blocking_job(
            cluster,
            &format!("-w n1,n2 --no-kill --gpus-per-node=1 {TRAINING_OPTION}"),
        );
        assert_eq!(read_power_limits(cluster, "n2"), [595, 700]);
        (cluster.run_as_root("scontrol update nodename=n2 state=down reason=test"))
            .assert_success();
        // This fails if the node has registered meanwhile, which returns it to service too.
        cluster.run_as_root("scontrol update nodename=n2 state=resume");
        cluster.sim("n1").edit(0, |gpu| gpu.limit_mw = 700_000);

        let started = Instant::now();
        wait_for_limits(cluster, "n1", [595, 700], 60);
        wait_for_limits(cluster, "n2", [700, 700], 60);
        assert!(started.elapsed() < Duration::from_secs(60));
        wait_until("the missing plugin in syslog", 90, || {
            cluster
                .read_syslog()
                .contains("slurmd is running without the gpupower plugin")
        });
        assert_text_contains(&read_metrics(), "gpupower_plugin_loaded 0");
        (cluster.node_shell("n3").run("gpupower check"))
            .assert_row_contains("error plugin slurmd runs without the plugin")
            .assert_failure();
        (cluster.run_as_root("gpupower check --partition gpu"))
            .assert_row_contains("n3 error plugin")
            .assert_failure();
        assert_eq!(wait_for_agent(cluster, "n3"), agent);
        unblock_job(cluster, job);
        assert_default_settings(cluster);
    });
}

#[test]
fn limit_expires_and_window_opens_without_a_command() {
    run_in_sandbox(build_spec(), |cluster| {
        let sim = cluster.sim("n1");
        cluster
            .node_shell("n1")
            .run("gpupower limit set 60% --for 2s")
            .assert_success();
        assert!(sim.writes().iter().any(|write| write.value == [420_000]));
        wait_for_limits(cluster, "n1", [700, 700], 20);

        let [from, to] = [-1, 1].map(|hours| {
            (Timestamp::now() + hours.hours())
                .strftime("%H:%M")
                .to_string()
        });
        let window =
            format!("timezone = 'UTC'\n[[windows]]\nfrom = '{from}'\nto = '{to}'\nlimit = '450W'");
        write_file("/etc/gpupower/gpupower.toml", &window, 0o644);
        wait_for_limits(cluster, "n1", [450, 450], 20);
        write_file("/etc/gpupower/gpupower.toml", "", 0o644);
        wait_for_limits(cluster, "n1", [700, 700], 20);
    });
}

#[test]
fn idle_agent_has_no_gpu_and_no_port_and_obeys_root_only() {
    run_in_sandbox(build_spec(), |cluster| {
        cluster
            .wait_for_record(cluster.run_job(&format!("--gpus=2 {TRAINING_OPTION}"), LOAD_COMMAND));
        let (agent, sim) = (wait_for_agent(cluster, "n1"), cluster.sim("n1"));
        wait_until("the GPUs to be closed", 20, || {
            !sim.has_clients(0) && !sim.has_clients(1)
        });
        let maps = fs::read_to_string(format!("/proc/{agent}/maps")).unwrap();
        assert!(!maps.contains("libnvidia-ml"), "{maps}");

        let files = fs::read_dir(format!("/proc/{agent}/fd")).unwrap().flatten();
        let targets = files.filter_map(|file| fs::read_link(file.path()).ok());
        let inodes: Vec<String> = targets
            .filter_map(|target| Some(target.to_str()?.strip_prefix("socket:[")?.replace(']', "")))
            .collect();
        assert!(!inodes.is_empty());
        for protocol in ["tcp", "tcp6", "udp", "udp6"] {
            let table = fs::read_to_string(format!("/proc/net/{protocol}")).unwrap_or_default();
            let mut open_inodes = table
                .lines()
                .filter_map(|line| line.split_whitespace().nth(9));
            assert!(
                !open_inodes.any(|inode| inodes.iter().any(|own| own == inode)),
                "{table}"
            );
        }

        let wake = r#"perl -MSocket -e 'socket S, AF_UNIX, SOCK_DGRAM, 0;
            send S, q("state-changed"), 0, pack_sockaddr_un "/var/lib/gpupower/agent.sock" or die $!'"#;
        cluster.node_shell("n1").run(wake).assert_success();
        sim.clear_logs();
        let alice = cluster.node_shell("n1").user("alice");
        assert_text_contains(&alice.run(wake).assert_failure(), "Permission denied");
        assert_text_contains(
            &alice
                .run(&format!("{HOOK_PATH} agent --stop"))
                .assert_failure(),
            "Operation not permitted",
        );
        assert_text_contains(
            &alice.run("gpupower limit set 60%").assert_failure(),
            "root",
        );
        assert_eq!(
            (wait_for_agent(cluster, "n1"), sim.writes().len()),
            (agent, 0)
        );
    });
}

#[test]
fn agent_survives_slurmd_and_jobs_do_not_depend_on_it() {
    run_in_sandbox(build_spec(), |cluster| {
        let agent = wait_for_agent(cluster, "n1");
        cluster.slurmd("n1").restart();
        let send_signal = |name: &str, pid: u32| {
            cluster
                .run_as_root(&format!("kill -{name} {pid}"))
                .assert_success()
        };
        let start_capped_job = || {
            let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
            assert_eq!(read_power_limits(cluster, "n1"), [595, 700]);
            job
        };
        let mut jobs = vec![start_capped_job()];
        assert_eq!(wait_for_agent(cluster, "n1"), agent);

        send_signal("STOP", agent);
        unblock_job(cluster, jobs[0]);
        jobs.push(start_capped_job());
        unblock_job(cluster, jobs[1]);
        assert_default_settings(cluster);

        // Once before the prolog and once before the epilog, each of which starts a new agent.
        send_signal("KILL", agent);
        jobs.push(start_capped_job());
        send_signal("KILL", wait_for_agent(cluster, "n1"));
        unblock_job(cluster, jobs[2]);
        assert_default_settings(cluster);
        for job in jobs {
            assert_record_matches(&cluster.wait_for_record(job), "limit_w=595 status=ok");
        }
    });
}
