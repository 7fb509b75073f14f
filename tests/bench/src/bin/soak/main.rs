//! Many short jobs through a real Slurm: `soak throughput|mixed|outages [JOBS]`.

#[path = "../../../../slurm/collector_clock.rs"]
mod clock;
mod mixed;
mod outages;
mod throughput;
mod workload;

use gpupower_sandbox::{ClusterSpec, NodeSpec, run_main_in_sandbox};

const CLOCK_SKEWS: [(&str, i32); 4] = [("n1", 240), ("n2", -240), ("n3", -90), ("n4", 0)];

fn main() {
    let args: Vec<String> = std::env::args().collect();
    let job_count = args
        .get(2)
        .map(|count| count.parse().expect("JOBS is a number"));
    let spec = ClusterSpec::default()
        .nodes(4)
        .node_gpus("n4", NodeSpec::new("B200", 8))
        .slurm_conf("MaxArraySize=10001");
    match args.get(1).map(String::as_str) {
        Some("throughput") => run_main_in_sandbox(spec, |cluster| {
            throughput::run_benchmark(cluster, job_count.unwrap_or(500));
        }),
        Some("mixed") => run_main_in_sandbox(spec, |cluster| {
            mixed::run_benchmark(cluster, job_count.unwrap_or(1000));
        }),
        Some("outages") => {
            run_main_in_sandbox(clock::skew_node_clocks(spec, &CLOCK_SKEWS), |cluster| {
                outages::run_benchmark(cluster, job_count.unwrap_or(2000));
            })
        }
        _ => panic!("usage: soak throughput|mixed|outages [JOBS]"),
    }
}
