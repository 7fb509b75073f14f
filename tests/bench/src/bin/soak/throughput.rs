//! Short jobs until the last record is in sacct, against `mode = "off"`.

use std::thread::sleep;
use std::time::{Duration, Instant};

use gpupower_bench::benchmark_interleaved;
use gpupower_sandbox::{Cluster, write_file};

use crate::workload::{is_queue_empty, wait_for_publication};

const ROUND_COUNT: usize = 3;

/// The seconds until the queue and the spools are empty.
fn time_jobs(cluster: &Cluster, job_count: usize, is_enabled: bool) -> f64 {
    let (mode, option) = match is_enabled {
        true => ("enforce", "--power-profile MAX-Q-Training"),
        false => ("off", ""),
    };
    write_file(
        "/etc/gpupower/gpupower.toml",
        &format!("mode = \"{mode}\""),
        0o644,
    );
    cluster.wait_until_idle();
    let start = Instant::now();
    let command = format!(
        "sbatch --parsable {option} --array=1-{job_count} --gpus=1 -o /dev/null --wrap true"
    );
    let job = cluster.run_as_alice(&command).assert_success();
    while !is_queue_empty(cluster) {
        sleep(Duration::from_millis(200));
    }
    let queue_seconds = start.elapsed().as_secs_f64();
    assert_eq!(wait_for_publication(cluster), 0);
    let seconds = start.elapsed().as_secs_f64();
    let record_count = cluster
        .query_sacct(job, "admincomment")
        .matches("gpupower/1 ")
        .count();
    assert_eq!(record_count, if is_enabled { job_count } else { 0 });
    println!(
        "  mode {mode}: the queue is empty after {queue_seconds:.1} s, the spools after {seconds:.1} s"
    );
    seconds
}

pub fn run_benchmark(cluster: &Cluster, job_count: usize) {
    let [off_seconds, on_seconds] = benchmark_interleaved(
        ROUND_COUNT,
        [&mut || time_jobs(cluster, job_count, false), &mut || {
            time_jobs(cluster, job_count, true)
        }],
    );
    println!(
        "{job_count} jobs of `true`: {off_seconds:.1} s with mode = \"off\", {on_seconds:.1} s with a profile \
         and records: {:.0}% of the throughput",
        100.0 * off_seconds / on_seconds
    );
}
