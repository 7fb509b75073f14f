//! Loads simulated GPUs as a job would.

mod options;
mod sync;

use nvml_sim::{Client, DutyCycle, Sim};
use options::{Length, Options, Pacing, parse_list};
use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};
use std::{env, thread};
use sync::SyncGroup;

const TICK_S: f64 = 0.02;

fn main() -> ExitCode {
    match run_load() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpu-load: {error}");
            ExitCode::FAILURE
        }
    }
}

fn read_slurm_minors(sim: &Sim) -> Result<Vec<u32>, String> {
    let list = env::var("SLURM_STEP_GPUS").or(env::var("SLURM_JOB_GPUS"));
    let list = list.or(Err(
        "SLURM_STEP_GPUS and SLURM_JOB_GPUS are unset; use --minors",
    ))?;
    let gres_order = sim.node().gres_order;
    parse_list(&list, |index| {
        gres_order.get(index.parse::<usize>().ok()?).copied()
    })
    .ok_or(format!(
        "Slurm's GPU list {list:?} is invalid for {} GPUs",
        gres_order.len()
    ))
}

fn attach_gpus(minors: Option<Vec<u32>>) -> Result<Vec<Client>, String> {
    let sim = Sim::from_env();
    if !sim.exists() {
        return Err(format!("no simulated GPUs in {}", sim.dir().display()));
    }
    let mut minors = minors.map_or_else(|| read_slurm_minors(&sim), Ok)?;
    // Several MIG instances may map to one GPU.
    minors.sort_unstable();
    minors.dedup();
    Ok(minors.iter().map(|&minor| sim.attach(minor)).collect())
}

fn read_env_number(name: &str) -> Option<usize> {
    env::var(name).ok()?.parse().ok()
}

/// The rate of work relative to stock settings, and the share of time with a kernel running,
/// when the slowest GPU runs at `speed`.
fn apply_pacing(pacing: Pacing, speed: f64) -> (f64, f64) {
    let (rate, busy_share) = match pacing {
        Pacing::Input { busy_share } => (1.0 / (busy_share / speed + 1.0 - busy_share), busy_share),
        Pacing::Requests { busy_share } => ((speed / busy_share).min(1.0), busy_share),
    };
    (rate, (rate * busy_share / speed).min(1.0))
}

fn run_load() -> Result<(), Box<dyn Error>> {
    let options = Options::parse(env::args().skip(1))?;
    let gpus = attach_gpus(options.minors.clone())?;
    let rank = read_env_number("SLURM_PROCID").unwrap_or(0);
    let rank_count = read_env_number("SLURM_STEP_NUM_TASKS").unwrap_or(1);
    let join_group = |path| SyncGroup::join(path, rank, rank_count);
    let group = options.sync_path.as_deref().map(join_group).transpose()?;
    let work_share = options.shares[rank % options.shares.len()];

    // Energy and work follow simulated time, so that a busy host does not change the result.
    let start = Instant::now();
    let (mut elapsed, mut work_done) = (Duration::ZERO, 0.0);
    let (Length::Seconds(mut remaining) | Length::Work(mut remaining)) = options.length;
    while remaining > 1e-6 {
        let workload = options.workload_at(work_done);
        let speeds: Vec<f64> = (gpus.iter())
            .map(|client| client.edit(|gpu| gpu.operating_point(workload).speed) / work_share)
            .collect();
        let mut min_speed = speeds.iter().copied().fold(f64::INFINITY, f64::min);
        if let Some(group) = &group {
            min_speed = group.reduce_speed(min_speed)?;
        }
        let (rate, busy) = apply_pacing(options.pacing, min_speed);
        let progress = if matches!(options.length, Length::Work(_)) {
            rate
        } else {
            1.0
        };
        let tick = Duration::from_secs_f64(TICK_S.min(remaining / progress));
        for (client, speed) in gpus.iter().zip(speeds) {
            let working = busy * (min_speed / speed);
            let duty = DutyCycle {
                working,
                spinning: busy - working,
            };
            client.edit(|gpu| gpu.run_load(workload, duty, tick));
        }
        elapsed += tick;
        work_done += rate * tick.as_secs_f64();
        remaining -= progress * tick.as_secs_f64();
        thread::sleep(elapsed.saturating_sub(start.elapsed()));
    }

    let mut stock_rate = 0;
    for client in &gpus {
        client.edit(|gpu| {
            gpu.load = None;
            stock_rate += gpu.board().tokens_per_s;
        });
    }
    let rate = f64::from(stock_rate) * work_done / elapsed.as_secs_f64();
    println!("tokens/s: {rate:.0}");
    Ok(())
}
