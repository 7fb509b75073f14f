//! Seeded random schedules, run against the real hook and command on simulated GPUs.
//!
//! A schedule mixes jobs, steps, site limits and reboots with kills, driver faults, device filters,
//! configuration errors and other writers. The `oracle` module has the invariants.

mod environment;
mod injection;
mod operation;
mod oracle;
mod processes;
mod round;
mod schedule;

use std::ops::Range;

use schedule::Schedule;

const GPU_COUNT: u32 = 4;
/// Every seed that is a multiple of this runs on AMD GPUs.
const AMD_INTERVAL: u64 = 3;
/// The running totals are printed after this many schedules.
const REPORT_INTERVAL: usize = 50;

/// What the schedules did, and which of them violated an invariant.
#[derive(Debug, Default)]
pub struct Summary {
    pub schedules: usize,
    pub amd_schedules: usize,
    pub operations: usize,
    pub confined_operations: usize,
    pub kills: usize,
    pub agent_kills: usize,
    pub driver_faults: usize,
    pub config_errors: usize,
    pub site_prologs: usize,
    pub reboots: usize,
    pub writes: usize,
    /// Checks of one GPU against a required profile, and against a site limit.
    pub profile_checks: usize,
    pub limit_checks: usize,
    pub failed_seeds: Vec<u64>,
}

/// Runs one schedule for each seed, and prints each violation with its log. It must be
/// called inside a sandbox.
pub fn run_schedules(seeds: Range<u64>) -> Summary {
    let _attributes = environment::create_environment();
    let mut summary = Summary::default();
    for seed in seeds {
        let mut schedule = Schedule::new(seed, &mut summary);
        if let Err(violation) = schedule.run() {
            println!("seed {seed}: {violation}\n  {}", schedule.log.join("\n  "));
            summary.failed_seeds.push(seed);
        }
        summary.schedules += 1;
        if summary.schedules.is_multiple_of(REPORT_INTERVAL) {
            println!("{summary:?}");
        }
    }
    summary
}

fn join_numbers(numbers: impl IntoIterator<Item = u32>, separator: &str) -> String {
    let texts: Vec<_> = numbers
        .into_iter()
        .map(|number| number.to_string())
        .collect();
    texts.join(separator)
}
