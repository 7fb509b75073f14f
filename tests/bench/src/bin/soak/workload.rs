//! Jobs that log the simulator's own energy counts, and their comparison with the records.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpupower_accounting::Record;
use gpupower_base::Millijoules;
use gpupower_sandbox::{Cluster, write_file};

/// Runs a load on its GPUs, and logs the change of their counters. Before Slurm 23.02 the start
/// time is empty.
const METERED_SCRIPT: &str = r#"#!/bin/bash
[ "$SLURM_NNODES" = 1 ] || [ -n "$IN_STEP" ] || IN_STEP=1 exec srun /tmp/metered
gpus=${SLURM_STEP_GPUS:-$SLURM_JOB_GPUS}
read_counters() {
    for gpu in ${gpus//,/ }; do
        flock -s /run/nvml-sim/gpu$gpu.json grep -o '"energy_mj": *[0-9]*' /run/nvml-sim/gpu$gpu.json
    done
}
before=$(read_counters); "$@" gpu-load --seconds 0.0$((SLURM_JOB_ID % 9 + 1)); after=$(read_counters)
echo "$SLURM_JOB_ID|$SLURM_JOB_START_TIME|$((${after//\"energy_mj\":/+} - (${before//\"energy_mj\":/+})))" >>/tmp/expected
"#;
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Longer than the publisher's longest wait for a database that answers, plus a retry delay.
const STALL_TIMEOUT: Duration = Duration::from_secs(150);

/// A job ID and a start time.
type RunKey = (u32, String);

#[derive(Debug, Default)]
pub struct Comparison {
    pub correct_count: usize,
    /// Runs that have a row, but no record on it.
    pub lost: Vec<RunKey>,
    pub wrong: Vec<(RunKey, Record, u64)>,
    /// Runs that a killed controller forgot, or whose load did not finish on every node.
    pub unverifiable_count: usize,
}

pub fn count_spool_entries(cluster: &Cluster) -> usize {
    let count_entries = |node: &&str| {
        fs::read_dir(cluster.state_dir(node).join("spool")).map_or(0, Iterator::count)
    };
    cluster.nodes().iter().map(count_entries).sum()
}

pub fn is_queue_empty(cluster: &Cluster) -> bool {
    let output = cluster.run_as_root("squeue -h -o %i");
    output.success() && output.stdout.trim().is_empty()
}

/// Returns the number of entries that remain once no entry has left for `STALL_TIMEOUT`.
pub fn wait_for_publication(cluster: &Cluster) -> usize {
    let (mut entry_count, mut changed_at) = (count_spool_entries(cluster), Instant::now());
    while entry_count > 0 && changed_at.elapsed() < STALL_TIMEOUT {
        sleep(POLL_INTERVAL / 4);
        let previous_count = std::mem::replace(&mut entry_count, count_spool_entries(cluster));
        if entry_count != previous_count {
            changed_at = Instant::now();
        }
    }
    entry_count
}

/// Repeats `inject_fault` until `submit_script` has submitted its jobs and they have ended.
pub fn run_jobs(cluster: &Cluster, submit_script: &str, mut inject_fault: impl FnMut()) {
    write_file("/tmp/metered", METERED_SCRIPT, 0o755);
    write_file("/tmp/expected", "", 0o666);
    write_file("/tmp/submit", submit_script, 0o644);
    let mut command = cluster
        .login_shell()
        .user("alice")
        .command("bash -e /tmp/submit >/dev/null");
    let mut submitter = command.spawn().expect("bash");
    while submitter.try_wait().expect("a child").is_none() || !is_queue_empty(cluster) {
        inject_fault();
    }
    assert!(submitter.wait().expect("a child").success());
}

pub fn compare_records(cluster: &Cluster) -> Comparison {
    // The millijoules of each node of each run.
    let mut expected: BTreeMap<RunKey, Vec<u64>> = BTreeMap::new();
    for line in fs::read_to_string("/tmp/expected")
        .expect("the jobs' log")
        .lines()
    {
        let cells: Vec<&str> = line.split('|').collect();
        let key = (cells[0].parse().expect("a job ID"), cells[1].to_owned());
        expected
            .entry(key)
            .or_default()
            .push(cells[2].parse().expect("millijoules"));
    }
    let command = "SLURM_TIME_FORMAT=%s sacct -a -X -D -n -P -S now-1days -o jobidraw,start,nnodes,admincomment";
    let mut comparison = Comparison::default();
    for row in cluster.run_as_root(command).assert_success().lines() {
        let cells: Vec<&str> = row.split('|').collect();
        let job = cells[0].parse().expect("a job ID");
        let key = (job, cells[1].to_owned());
        let Some(nodes) = expected
            .remove(&key)
            .or_else(|| expected.remove(&(job, String::new())))
        else {
            continue;
        };
        let joules = Millijoules(nodes.iter().sum()).joules();
        match cells[3].parse::<Record>() {
            _ if cells[2].parse() != Ok(nodes.len()) => comparison.unverifiable_count += 1,
            Err(_) => comparison.lost.push(key),
            Ok(record) if record.energy_j == Some(joules) && record.is_complete() => {
                comparison.correct_count += 1;
            }
            Ok(record) => comparison.wrong.push((key, record, joules)),
        }
    }
    comparison.unverifiable_count += expected.len();
    comparison
}
