//! What the benchmarks share.

pub mod contract;
pub mod schedules;

use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

pub const HOOK: &str = "/usr/local/lib/gpupower/gpupower-hook";
/// Longer than the work that a hook does after it has responded.
const SETTLE_TIME: Duration = Duration::from_millis(60);
const TICKS_PER_SECOND: f64 = 100.0;

/// The first argument, for running a benchmark at another size.
pub fn parse_size_argument(default: usize) -> usize {
    let argument = std::env::args().nth(1);
    argument.map_or(default, |text| text.parse().expect("the size is a number"))
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The run time of `command` in milliseconds. It must succeed.
pub fn time_command(command: &mut Command) -> f64 {
    let start = Instant::now();
    let status = command
        .stdout(Stdio::null())
        .status()
        .expect("the program starts");
    assert!(status.success(), "{command:?}: {status}");
    start.elapsed().as_secs_f64() * 1000.0
}

/// The milliseconds for which Slurm would wait: until `command` has exited and its output is
/// closed. It then pauses, so that work left in the background does not slow the next sample.
pub fn time_script(command: &mut Command) -> f64 {
    let start = Instant::now();
    let output = command.output().expect("the program starts");
    let elapsed = start.elapsed();
    assert!(output.status.success(), "{command:?}: {output:?}");
    thread::sleep(SETTLE_TIME);
    elapsed.as_secs_f64() * 1000.0
}

/// The median sample of each candidate. They run in turn, so that noise affects all equally.
pub fn benchmark_interleaved<const N: usize>(
    round_count: usize,
    mut candidates: [&mut dyn FnMut() -> f64; N],
) -> [f64; N] {
    let mut samples = [const { Vec::new() }; N];
    for _ in 0..round_count {
        for (candidate, samples) in candidates.iter_mut().zip(&mut samples) {
            samples.push(candidate());
        }
    }
    samples.map(median)
}

/// `program` as slurmd runs it through `Prolog=` or `Epilog=`, for a synthetic job on node n1.
pub fn build_hook_command(
    program: impl AsRef<Path>,
    script: &str,
    job_id: u32,
    gpus: &str,
) -> Command {
    let mut command = Command::new(program.as_ref());
    command.envs([
        ("SLURM_SCRIPT_CONTEXT", format!("{script}_slurmd").as_str()),
        ("SLURM_JOB_ID", &job_id.to_string()),
        ("SLURM_JOB_GPUS", gpus),
        ("SLURM_JOB_NUM_NODES", "1"),
        ("SLURMD_NODENAME", "n1"),
    ]);
    command
}

/// The CPU time of a process and of the children that it has waited for.
pub fn read_cpu_seconds(pid: u32) -> f64 {
    let text =
        std::fs::read_to_string(format!("/proc/{pid}/stat")).expect("the process is running");
    let (_, fields) = text.rsplit_once(") ").expect("a command name");
    let ticks = fields.split(' ').skip(11).take(4);
    let ticks = ticks.map(|field| field.parse::<f64>().expect("a tick count"));
    ticks.sum::<f64>() / TICKS_PER_SECOND
}
