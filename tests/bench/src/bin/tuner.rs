//! The CPU time of the tuner and of the agent while a job on eight simulated GPUs tunes itself.
//! It includes the simulator's own work for each call, in place of the driver's.

use std::fs;
use std::time::{Duration, Instant};

use gpupower_bench::{HOOK, parse_size_argument, read_cpu_seconds};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_main_in_sandbox, wait_for};

fn find_hook_process(cluster: &Cluster, word: &str) -> u32 {
    let is_match = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        (line.strip_prefix(HOOK)).is_some_and(|arguments| arguments.contains(word))
    };
    wait_for(word, 60, || {
        cluster.list_pids("n1").into_iter().find(is_match)
    })
}

fn main() {
    let duration_s = parse_size_argument(120);
    let gpus = NodeSpec::new("H100", 8).realistic_timing(true);
    run_main_in_sandbox(ClusterSpec::default().gpus(gpus), |cluster| {
        let script = format!("gpu-load --kind hpc --seconds {}", duration_s + 120);
        cluster.submit_job("--gpus=8 --power-profile auto", &script);
        cluster.wait_until("a ceiling on every GPU", 120, || {
            (0..8).all(|minor| cluster.sim("n1").gpu(minor).gpu_lock.is_some())
        });
        let pids = ["tune", "agent"].map(|word| find_hook_process(cluster, word));
        let count_writes = || cluster.sim("n1").writes().len();
        let (start_time, start_count) = (Instant::now(), count_writes());
        let start_s = pids.map(read_cpu_seconds);
        std::thread::sleep(Duration::from_secs(duration_s as u64));
        let [tuner_pct, agent_pct] = [0, 1].map(|index| {
            let cpu_s = read_cpu_seconds(pids[index]) - start_s[index];
            100.0 * cpu_s / start_time.elapsed().as_secs_f64()
        });
        println!(
            "8 GPUs, {} writes in {duration_s} s: the tuner uses {tuner_pct:.2}% of one core, \
             and the agent with its repairs {agent_pct:.2}%",
            count_writes() - start_count
        );
    })
}
