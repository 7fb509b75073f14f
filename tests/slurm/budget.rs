//! One power budget for several nodes, with jobs starting and ending and with failures.

use std::collections::BTreeMap;

use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, Shell, run_in_sandbox, wait_for, wait_until,
};
use serde_json::Value;

use crate::common::*;
use crate::out_of_band::start_bmcs;

const MANUAL: &str = include_str!("../../docs/budget.md");

/// Starts a job that loads its GPUs until [`unblock_job`].
fn start_load(cluster: &Cluster, args: &str, kind: &str) -> u32 {
    let script =
        format!("srun gpu-load --kind {kind} --seconds 600 &\n{BLOCKING_SCRIPT}\nkill %1; wait");
    let job = cluster.submit_job(args, &script);
    wait_until_started(job);
    job
}

fn list_limits(cluster: &Cluster) -> Vec<Vec<u32>> {
    let nodes = cluster.nodes().into_iter();
    nodes.map(|node| read_power_limits(cluster, node)).collect()
}

fn sum_limits(cluster: &Cluster) -> u32 {
    list_limits(cluster).concat().iter().sum()
}

/// `expected` has the limit of all GPUs of each node.
#[track_caller]
fn wait_for_limits(cluster: &Cluster, expected: &[u32]) {
    wait_until(&format!("the limits {expected:?}"), 90, || {
        let mut nodes = list_limits(cluster).into_iter().zip(expected);
        nodes.all(|(limits, expected)| limits.iter().all(|limit| limit == expected))
    });
}

fn query_status(shell: &Shell) -> Value {
    serde_json::from_str(&shell.run("gpupower --format json budget show").stdout).expect("JSON")
}

/// Replays the simulators' logs of writes, to find the highest sum between any two of them.
struct LimitTrace {
    limits: BTreeMap<(String, u32), u32>,
}

impl LimitTrace {
    /// The allocation must be at rest.
    fn start(cluster: &Cluster) -> Self {
        let mut limits = BTreeMap::new();
        for node in cluster.nodes() {
            cluster.sim(node).clear_logs();
            limits.extend(
                (0..)
                    .zip(read_power_limits(cluster, node))
                    .map(|(minor, limit)| ((node.to_owned(), minor), limit)),
            );
        }
        Self { limits }
    }

    #[track_caller]
    fn assert_sum_within(mut self, cluster: &Cluster, budget_w: u32) {
        let mut writes = Vec::new();
        for node in cluster.nodes() {
            let calls = cluster.sim(node).writes().into_iter();
            let calls = calls.filter(|write| write.call == "SetPowerManagementLimit");
            writes.extend(calls.map(|write| {
                (
                    write.time_ms,
                    (node.to_owned(), write.minor),
                    write.value[0] / 1000,
                )
            }));
        }
        assert!(!writes.is_empty());
        writes.sort_by_key(|write| write.0);
        for (_, gpu, limit) in writes {
            self.limits.insert(gpu, limit);
            assert!(
                self.limits.values().sum::<u32>() <= budget_w,
                "{:?}",
                self.limits
            );
        }
    }
}

#[test]
fn recipe_moves_watts_to_jobs_as_they_start_and_end() {
    run_in_sandbox(ClusterSpec::default().nodes(4).timeout(400), |cluster| {
        let mut blocks = MANUAL
            .split("```sh\n")
            .skip(1)
            .filter_map(|text| text.split("```").next());
        let mut run_next_block = || {
            let block = blocks.next().expect("a block");
            cluster
                .run_as_root(&format!("set -e\n{block}"))
                .assert_success()
        };
        for (arguments, cause) in [
            (
                "5kW --partition gpu",
                "5000 W is impossible: the minimum limits of the 32 GPUs add up to 6400 W",
            ),
            ("18kW --partition gpus", "\"gpus\" does not exist"),
            ("18kW", "--partition"),
        ] {
            let output = cluster.run_as_root(&format!("gpupower budget set {arguments}"));
            output.assert_output_contains(cause).assert_failure();
        }
        let output = cluster.run_as_alice("gpupower budget set 18kW --partition gpu");
        output.assert_output_contains("only root").assert_failure();
        assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);

        assert_text_contains(&run_next_block(), "budget 18 kW on partition gpu");
        assert!(sum_limits(cluster) <= 18_000);
        wait_for_limits(cluster, &[550; 4]);
        let trace = LimitTrace::start(cluster);
        let lone = start_load(cluster, "-w n1 --gpus=8", "matmul");
        wait_for_limits(cluster, &[700, 500, 500, 500]);
        let wide = start_load(cluster, "-N3 --gpus-per-node=8", "matmul");
        wait_for_limits(cluster, &[562; 4]);

        let alice = cluster.login_shell().user("alice");
        let job = wait_for("the second job's allocation", 60, || {
            let job = query_status(&alice)["jobs"][1].clone();
            (job["allocated_w"] == 13_488.0 && job["draw_w"].as_f64() > Some(13_000.0))
                .then_some(job)
        });
        assert_eq!(
            (&job["job"], &job["requested_w"]),
            (&wide.into(), &16_800.0.into())
        );
        assert_text_contains(&run_next_block(), "13488 W");
        let metrics = alice.run("gpupower metrics --budget-only").assert_success();
        assert_text_contains(
            &metrics,
            &format!("gpupower_budget_job_allocated_watts{{slurm_job=\"{wide}\"}} 13488"),
        );
        let output = cluster.node_shell("n2").run("gpupower budget show");
        output
            .assert_output_contains("that login coordinates")
            .assert_failure();

        unblock_job(cluster, wide);
        wait_for_limits(cluster, &[700, 500, 500, 500]);
        trace.assert_sum_within(cluster, 18_000);
        assert_text_contains(
            &cluster.read_job_output(wide),
            "the cluster's power budget holds the GPU at 500 W",
        );
        assert_text_contains(
            &cluster.read_job_output(wide),
            "the cluster's power budget held it as low as 500 W",
        );
        let record = cluster.wait_for_record(wide);
        assert_record_matches(
            &record,
            "status=site-limit+budget site_limit_w=500 limit_w=562",
        );
        let [limited_s, gpu_ms] =
            ["limited_s", "gpu_ms"].map(|key| record[key].parse::<f64>().unwrap());
        let duration_s = gpu_ms / 24_000.0;
        assert!(
            limited_s > 0.0 && (limited_s - duration_s).abs() <= 0.1 * duration_s + 2.0,
            "{record:?}"
        );

        // The command returns once a lower budget is in force.
        assert_text_contains(&run_next_block(), "schedule: 12 kW from");
        assert!(sum_limits(cluster) <= 12_000);
        wait_for_limits(cluster, &[700, 250, 250, 250]);
        cluster
            .run_as_root("gpupower budget set 8kW --at now+3s --for 8s")
            .assert_success();
        wait_for_limits(cluster, &[400, 200, 200, 200]);
        wait_for_limits(cluster, &[700, 250, 250, 250]);
        run_next_block();
        unblock_job(cluster, lone);

        assert_text_contains(&run_next_block(), "cleared on every node");
        assert_eq!(blocks.next(), None);
        assert_default_settings(cluster);
        assert_eq!(query_status(&alice), Value::Null);
    });
}

#[test]
fn budget_works_with_mixed_boards_profiles_limits_windows_and_auto() {
    let spec = (ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .nodes(4))
    .node_gpus("n4", NodeSpec::new("A100", 2))
    .profiles_toml("[profiles.low]\npower_limit = \"300W\"\n")
    .gpupower_toml("[[windows]]\nfrom = '00:00'\nto = '24:00'\nbudget = '3kW'\nlimit = '90%'\n")
    .slurm_conf("PrivateData=jobs");
    run_in_sandbox(spec.timeout(400), |cluster| {
        cluster
            .node_shell("n4")
            .run("gpupower limit set 150W")
            .assert_success();
        start_load(cluster, "-w n1 --gpus=2 --power-profile=auto", "matmul");
        start_load(cluster, "-w n2 --gpus=2 --power-profile=low", "matmul");
        start_load(cluster, "-w n3 --gpus=2", "decode");
        start_load(cluster, "-w n4 --gpus=2", "matmul");
        let output = cluster.run_as_root("gpupower budget set 4kW --partition gpu");
        output
            .assert_output_contains("budget 3 kW")
            .assert_success();
        assert!(sum_limits(cluster) <= 3000);

        // An equal share of what the profile and the site limit leave is 525 W.
        let trace = LimitTrace::start(cluster);
        let limits = wait_for("the under-drawing job to lend", 120, || {
            Some(list_limits(cluster))
                .filter(|limits| limits[0][0] > 560 && limits[0][0] == limits[0][1])
        });
        assert!(limits[0][0] <= 630 && limits[2][0] < 490, "{limits:?}");
        assert_eq!((&limits[1], &limits[3]), (&vec![300; 2], &vec![150; 2]));
        cluster
            .node_shell("n4")
            .run("gpupower limit clear")
            .assert_success();
        wait_until("the A100s to get their share", 60, || {
            read_power_limits(cluster, "n4")[0] >= 240
        });
        trace.assert_sum_within(cluster, 3000);

        let count_jobs = |shell| query_status(&shell)["jobs"].as_array().map(Vec::len);
        assert_eq!(count_jobs(cluster.login_shell()), Some(4));
        assert_eq!(count_jobs(cluster.login_shell().user("bob")), Some(0));
    });
}

#[test]
fn silent_node_is_limited_by_its_bmc_until_it_answers() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("B200", 2))
        .nodes(2);
    run_in_sandbox(spec.timeout(300), |cluster| {
        let _bmcs = start_bmcs(cluster);
        let read_enforced_limit = || cluster.sim("n2").gpu(0).enforced_limit_mw() / 1000;
        cluster.slurmd("n2").stop();
        cluster.run_as_root("gpupower budget set 2kW --partition gpu");
        wait_for_limits(cluster, &[480, 1000]);
        assert_eq!(read_enforced_limit(), 500);
        wait_until("the budget to be in force", 60, || {
            let output = cluster.run_as_root("gpupower budget show");
            output.success()
                && output
                    .stdout
                    .contains("n2: silent, limited by its BMC, counted at 1 kW")
        });

        cluster.slurmd("n2").start();
        wait_for_limits(cluster, &[480; 2]);
        cluster.run_as_root("gpupower budget clear");
        wait_until("the BMC's limit to be removed", 60, || {
            read_enforced_limit() == 1000
        });
    });
}

/// A command and the agent can each start one, and the one without the lock exits after a second.
fn find_coordinator(cluster: &Cluster, node: &str) -> Option<u32> {
    wait_for("one coordinator at most", 30, || {
        let mut pids = cluster.list_pids(node).into_iter().filter(|pid| {
            let command_line = std::fs::read_to_string(format!("/proc/{pid}/cmdline"));
            command_line.is_ok_and(|line| line.ends_with("budget\0coordinate\0"))
        });
        let first = pids.next();
        pids.next().is_none().then_some(first)
    })
}

#[test]
fn budget_holds_through_silent_nodes_kills_reboots_and_a_takeover() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .nodes(3);
    run_in_sandbox(spec.timeout(400), |cluster| {
        let head = cluster.node_shell("n1");
        cluster.slurmd("n3").pause();
        let output = head.run("gpupower budget set 3kW --partition gpu");
        output
            .assert_output_contains("silent, counted at 1.4 kW")
            .assert_success();
        assert!(sum_limits(cluster) <= 3000);
        wait_for_limits(cluster, &[400, 400, 700]);
        let output = head.run("gpupower budget set 1.5kW");
        output
            .assert_output_contains("NOT IN FORCE: the limits may exceed the budget by 700 W")
            .assert_failure();
        cluster.slurmd("n3").resume();
        wait_for_limits(cluster, &[250; 3]);

        let trace = LimitTrace::start(cluster);
        let killed = find_coordinator(cluster, "n1").expect("a coordinator");
        cluster
            .run_as_root(&format!("kill -KILL {killed}"))
            .assert_success();
        let job = start_load(cluster, "-w n2 --gpus=2", "matmul");
        wait_for_limits(cluster, &[200, 350, 200]);
        assert_ne!(find_coordinator(cluster, "n1"), Some(killed));
        unblock_job(cluster, job);

        // Without the coordinator's host, a rebooted node runs jobs under its last allocation.
        wait_for_limits(cluster, &[250; 3]);
        trace.assert_sum_within(cluster, 1500);
        cluster.crash_node("n1");
        cluster.boot_node("n3");
        let job = start_load(cluster, "-w n3 --gpus=2", "matmul");
        assert_eq!(read_power_limits(cluster, "n3"), [250; 2]);
        cluster.boot_node("n1");
        wait_for_limits(cluster, &[200, 200, 350]);

        let output = cluster.run_as_root("gpupower budget set 1.8kW --partition gpu");
        output
            .assert_output_contains("n1 coordinates a budget on n[1-3]")
            .assert_failure();
        cluster
            .run_as_root("gpupower budget set 1.8kW --partition gpu --take-over")
            .assert_success();
        wait_for_limits(cluster, &[200, 200, 500]);
        wait_until("the first coordinator to exit", 60, || {
            find_coordinator(cluster, "n1").is_none()
        });
        unblock_job(cluster, job);

        cluster.slurmd("n2").stop();
        let output = cluster.run_as_root("gpupower budget clear");
        output
            .assert_output_contains("n2: silent, not yet released")
            .assert_failure();
        cluster.slurmd("n2").start();
        wait_for_limits(cluster, &[700; 3]);
        wait_until("the budget to be removed", 60, || {
            query_status(&cluster.login_shell()).is_null()
        });
    });
}

fn assert_node_without_agent_counts_at_its_maximum(cluster: &Cluster) {
    let stop_agent = format!("{HOOK_PATH} agent --stop");
    cluster.node_shell("n3").run(&stop_agent).assert_success();
    (cluster.node_shell("n1").run("gpupower budget set 2.4kW"))
        .assert_output_contains("n3: silent, counted at 1.4 kW")
        .assert_success();
    wait_for_limits(cluster, &[250, 250, 400]);
}

/// Runs `command` while the coordinator on n1 is stopped, and then replaces that process.
fn restart_coordinator(cluster: &Cluster, command: &str) {
    let pid = find_coordinator(cluster, "n1").expect("a coordinator");
    let send_signal = |name| cluster.run_as_root(&format!("kill -{name} {pid}"));
    send_signal("STOP").assert_success();
    cluster.node_shell("n1").run(command).assert_success();
    send_signal("KILL").assert_success();
}

#[track_caller]
fn wait_for_status_text(cluster: &Cluster, expected: &str) {
    wait_until(&format!("{expected:?} in the status"), 60, || {
        let output = cluster.node_shell("n1").run("gpupower budget show");
        output.stdout.contains(expected)
    });
}

fn assert_node_in_no_partition_is_released(cluster: &Cluster) {
    cluster.slurmd("n3").stop();
    let command = "for name in gpu night; do scontrol update PartitionName=$name Nodes=n1,n2; done";
    restart_coordinator(cluster, command);
    wait_for_status_text(cluster, "n3: silent, not yet released");
    cluster.slurmd("n3").start();
    wait_for_limits(cluster, &[600, 600, 700]);
}

fn assert_budget_outlives_its_ledger(cluster: &Cluster) {
    cluster.slurmctld().stop();
    let ledger = cluster.state_dir("n1").join("budget/ledger.json");
    restart_coordinator(cluster, &format!("rm {}", ledger.display()));
    wait_for_status_text(cluster, "NOT IN FORCE: the ledger is lost");
    (cluster.node_shell("n1").run("gpupower budget clear")).assert_failure();
    cluster.slurmctld().start();
    wait_for_limits(cluster, &[700; 3]);
}

#[test]
fn budget_tracks_nodes_without_an_agent_a_partition_or_a_ledger() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .nodes(3);
    run_in_sandbox(spec.timeout(300), |cluster| {
        wait_until("every agent", 30, || {
            cluster.run_as_root("gpupower status -p gpu").success()
        });
        let head = cluster.node_shell("n1");
        (head.run("gpupower budget set 2.4kW --partition gpu")).assert_success();
        wait_for_limits(cluster, &[400; 3]);
        assert_node_without_agent_counts_at_its_maximum(cluster);
        assert_node_in_no_partition_is_released(cluster);
        assert_budget_outlives_its_ledger(cluster);
    });
}
