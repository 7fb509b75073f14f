//! The CPU time and memory of an idle agent, on a node of the cluster.

use std::time::{Duration, Instant};
use std::{fs, thread};

use gpupower_bench::read_cpu_seconds;
use gpupower_sandbox::{Cluster, wait_for};

/// Three of the agent's full repair intervals.
const MEASUREMENT_TIME: Duration = Duration::from_secs(120);

fn read_proc_file(pid: u32, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

/// n1 has only published a job; n2 also has a site limit, which its agent checks for drift.
pub fn benchmark_idle_agent(cluster: &Cluster) {
    let job = cluster.run_job(
        "-N2 --gpus-per-node=8 --power-profile MAX-Q-Training",
        "srun gpu-load --seconds 0.1",
    );
    cluster.wait_for_record(job);
    cluster
        .node_shell("n2")
        .run("gpupower limit set 60%")
        .assert_success();
    let is_agent = |&pid: &u32| read_proc_file(pid, "cmdline").ends_with("\0agent\0");
    let agents = [("n1", "no limit"), ("n2", "a site limit")].map(|(node, label)| {
        let pid = wait_for("the agent", 30, || {
            cluster.list_pids(node).into_iter().find(is_agent)
        });
        (label, pid, read_cpu_seconds(pid))
    });
    let start = Instant::now();
    thread::sleep(MEASUREMENT_TIME);
    for (label, pid, initial_seconds) in agents {
        let percent =
            100.0 * (read_cpu_seconds(pid) - initial_seconds) / start.elapsed().as_secs_f64();
        let status = read_proc_file(pid, "status");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        println!(
            "idle agent with {label}: {percent:.3}% of a core with its children; peak resident {}",
            peak.expect("the agent is alive").trim()
        );
    }
}
