//! Jobs of many shapes and endings, while hooks are killed and setters fail.

use std::thread::sleep;
use std::time::Duration;

use gpupower_sandbox::Cluster;
use gpupower_sandbox::nvml_sim::{Calls, Fault, code};

use crate::workload::{compare_records, run_jobs, wait_for_publication};

const SHAPES: [&str; 6] = [
    "--gpus=1",
    "--gpus=1",
    "--gpus=2 -N1",
    "--gpus=8 -N1",
    "-N2 --gpus-per-node=2",
    "-N4 --gpus-per-node=1",
];
const OPTIONS: [&str; 6] = [
    "",
    "--power-profile MAX-Q-Training",
    "--power-profile MAX-Q-Inference",
    "--power-profile MAX-P-HPC",
    "--power-profile none,power_limit=1W",
    "--power-profile MAX-Q-HPC,memory_clock=50%",
];

fn build_submission(rng: &mut fastrand::Rng) -> String {
    let option = OPTIONS[rng.usize(..OPTIONS.len())];
    let (shape, script) = match rng.u8(..10) {
        0 => ("", "--wrap true"),
        1 => ("--gpus=1", "--wrap 'exit 3'"),
        2 => ("--gpus=1", "--wrap 'scancel $SLURM_JOB_ID; sleep 5'"),
        3 => (
            "--gpus=1",
            "/tmp/metered srun --power-profile none,max_gpu_clock=50%",
        ),
        _ => (SHAPES[rng.usize(..SHAPES.len())], "/tmp/metered"),
    };
    format!("sbatch -o /dev/null {shape} {option} {script}\n")
}

pub fn run_benchmark(cluster: &Cluster, job_count: usize) {
    let mut rng = fastrand::Rng::with_seed(2);
    let script: String = (0..job_count).map(|_| build_submission(&mut rng)).collect();
    let (nodes, mut fault_count) = (cluster.nodes(), 0);
    run_jobs(cluster, &script, || {
        let (sim, minor) = (cluster.sim(nodes[rng.usize(..nodes.len())]), rng.u32(..8));
        let gpus = sim.gpus();
        if gpus
            .iter()
            .flat_map(|gpu| &gpu.faults)
            .all(|fault| fault.fired > 0)
        {
            let fault = match rng.bool() {
                true => Fault::kill(Calls::Setters),
                false => Fault::fail(Calls::Setters, code::TIMEOUT),
            };
            sim.clear_faults();
            sim.inject_fault(minor, fault.times(1));
            fault_count += 1;
        }
        cluster.assert_no_drain();
        sleep(Duration::from_secs(1));
    });
    assert_eq!(wait_for_publication(cluster), 0);
    cluster.assert_no_drain();
    let comparison = compare_records(cluster);
    let gpus = nodes.iter().flat_map(|node| cluster.sim(node).gpus());
    let changed_count = gpus.filter(|gpu| !gpu.is_stock()).count();
    let error_count =
        comparison.lost.len() + comparison.wrong.len() + comparison.unverifiable_count;
    println!(
        "{job_count} mixed jobs, {fault_count} faults injected: 0 drains, {changed_count} GPUs left changed, \
         {} metered records exact, {error_count} not",
        comparison.correct_count
    );
    assert!(changed_count == 0 && error_count == 0, "{comparison:?}");
}
