//! On real Slurm with four nodes of simulated H100s: the time until a lower budget is in force,
//! and until a new job has its share.

use std::time::Instant;

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_main_in_sandbox, wait_until};

const SAMPLE_COUNT: usize = 3;

fn sum_limits(cluster: &Cluster, nodes: &[&str]) -> u32 {
    let gpus = nodes.iter().flat_map(|node| cluster.sim(node).gpus());
    gpus.map(|gpu| gpu.limit_w()).sum()
}

/// The seconds until the command has returned, with the limits read back.
fn time_set(cluster: &Cluster, budget_w: u32) -> f64 {
    let start = Instant::now();
    let line = format!("gpupower budget set {budget_w}W --partition gpu");
    cluster.run_as_root(&line).assert_success();
    let seconds = start.elapsed().as_secs_f64();
    assert!(sum_limits(cluster, &cluster.nodes()) <= budget_w);
    seconds
}

fn time_lowering(cluster: &Cluster, freezes_node: bool) -> f64 {
    time_set(cluster, 18_000);
    wait_until("all nodes to have their share", 60, || {
        sum_limits(cluster, &cluster.nodes()) == 32 * 550
    });
    if freezes_node {
        cluster.slurmd("n4").pause();
    }
    let seconds = time_set(cluster, 12_000);
    cluster.slurmd("n4").resume();
    seconds
}

/// From the submission, just after a rebalancing, which is the worst moment.
fn time_new_job(cluster: &Cluster) -> f64 {
    time_set(cluster, 18_000);
    wait_until("n1 to be idle", 60, || {
        sum_limits(cluster, &["n1"]) < 8 * 700
    });
    let start = Instant::now();
    let job = cluster.submit_job("-w n1 --gpus=8", "srun gpu-load --seconds 600");
    wait_until("the job's share", 60, || {
        sum_limits(cluster, &["n1"]) == 8 * 700
    });
    let seconds = start.elapsed().as_secs_f64();
    cluster.run_as_root(&format!("scancel {job}"));
    cluster.wait_until_idle();
    seconds
}

fn print_samples(name: &str, measure: impl Fn() -> f64) {
    let samples: Vec<f64> = (0..SAMPLE_COUNT).map(|_| measure()).collect();
    println!("{name}: {samples:.1?} s");
}

fn main() {
    let gpus = NodeSpec::new("H100", 8).realistic_timing(true);
    run_main_in_sandbox(ClusterSpec::default().nodes(4).gpus(gpus), |cluster| {
        println!("first budget: {:.1} s", time_set(cluster, 18_000));
        print_samples("lower budget", || time_lowering(cluster, false));
        print_samples("new job", || time_new_job(cluster));
        print_samples("lower budget, one slurmd just frozen", || {
            time_lowering(cluster, true)
        });
    })
}
