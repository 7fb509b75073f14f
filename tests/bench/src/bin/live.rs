//! The time of `gpupower job` and `gpupower update` on a running job, against an empty step on the
//! same nodes. The GPUs are simulated, with the call times of an H100.
//!
//!     live [NODES]

use std::process::Command;

use gpupower_bench::{benchmark_interleaved, median, parse_size_argument, time_command};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_main_in_sandbox, write_file};

const ROUND_COUNT: usize = 15;
const SYNTHETIC_NODE_COUNT: usize = 1000;

fn time_line(line: &str) -> f64 {
    time_command(Command::new("sh").args(["-c", line]))
}

/// Measured inside the job, so that the start of the step is left out.
fn time_local_query(cluster: &Cluster, job: u32) -> f64 {
    let script = format!(
        "for i in $(seq {ROUND_COUNT}); do start=$(date +%s%N); \
         gpupower job --local --format json >/dev/null || exit; \
         echo $(($(date +%s%N) - start)); sleep 1; done"
    );
    let line = format!("srun --jobid={job} --overlap -N1 -n1 sh -c '{script}'");
    let output = cluster.run_as_root(&line).assert_success();
    let to_milliseconds = |line: &str| line.parse::<f64>().expect("nanoseconds") / 1e6;
    median(output.lines().map(to_milliseconds).collect())
}

/// The command's own time: the job's row names many nodes, and a stand-in for srun prints one real
/// node's response for each.
fn benchmark_synthetic_nodes(cluster: &Cluster, job: u32) {
    let line = format!("srun --jobid={job} --overlap gpupower node-usage {job}");
    let usage = cluster.run_as_root(&line).assert_success();
    let rename_node = |number| usage.replace("\"n1\"", &format!("\"n{number}\"")) + "\n";
    let output: String = (1..=SYNTHETIC_NODE_COUNT).map(rename_node).collect();
    write_file("/tmp/wide/output", &output, 0o644);
    write_file(
        "/tmp/wide/srun",
        "#!/bin/sh\nexec cat /tmp/wide/output\n",
        0o755,
    );
    cluster.query_database(&format!(
        "update sandbox_job_table set nodelist='n[1-{0}]', nodes_alloc={0}, \
         tres_alloc='1=1,4={0},1001={1}' where id_job={job}",
        SYNTHETIC_NODE_COUNT,
        SYNTHETIC_NODE_COUNT * 8
    ));
    let line = format!("PATH=/tmp/wide:$PATH gpupower job {job} --format json");
    let json = cluster.run_as_root(&line).assert_success();
    let json: serde_json::Value = serde_json::from_str(&json).expect("JSON");
    assert_eq!(json["gpus"], SYNTHETIC_NODE_COUNT * 8);
    let milliseconds = median((0..ROUND_COUNT).map(|_| time_line(&line)).collect());
    println!("{SYNTHETIC_NODE_COUNT} synthetic nodes: job {milliseconds:.0} ms without its step");
}

fn benchmark_job(cluster: &Cluster, node_count: usize) {
    let line = format!("sbatch --parsable -N{node_count} --gpus-per-node=8 --wrap 'sleep 600'");
    let job = cluster.run_as_root(&line).assert_success();
    let job: u32 = job.parse().expect("a job ID");
    cluster.wait_until("the job to start", 60, || {
        cluster.query_sacct(job, "state").contains("RUNNING")
    });
    let step = format!("srun --jobid={job} --overlap --ntasks-per-node=1 -N{node_count} true");
    let mut limits = [450, 500].into_iter().cycle();
    let [step_ms, job_ms, update_ms] = benchmark_interleaved(
        ROUND_COUNT,
        [
            &mut || time_line(&step),
            &mut || time_line(&format!("gpupower job {job}")),
            &mut || {
                let watts = limits.next().expect("the cycle is endless");
                time_line(&format!("gpupower update {job} --power-profile {watts}W"))
            },
        ],
    );
    let local_ms = time_local_query(cluster, job);
    println!(
        "{node_count} node(s) of 8 GPUs: an empty step {step_ms:.0} ms, job {job_ms:.0} ms, \
         update {update_ms:.0} ms, job --local {local_ms:.0} ms"
    );
    if node_count == 1 {
        benchmark_synthetic_nodes(cluster, job);
    }
    cluster.run_as_root("scancel -u root").assert_success();
    cluster.wait_until_idle();
}

fn main() {
    let gpus = NodeSpec::new("H100", 8).realistic_timing(true);
    let max_node_count = parse_size_argument(32);
    let spec = ClusterSpec::default().nodes(max_node_count).gpus(gpus);
    run_main_in_sandbox(spec, |cluster| {
        for node_count in [1, 4, max_node_count] {
            benchmark_job(cluster, node_count);
        }
    })
}
