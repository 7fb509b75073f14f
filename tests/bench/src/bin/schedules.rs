//! The long run of the random schedules, on simulated GPUs.
//!
//!     schedules [COUNT [FIRST_SEED]]

use gpupower_bench::parse_size_argument;
use gpupower_bench::schedules::run_schedules;
use gpupower_sandbox::{ClusterSpec, Plugin, run_main_in_sandbox};

fn main() {
    let first_seed = std::env::args()
        .nth(2)
        .map_or(0, |seed| seed.parse().expect("FIRST_SEED is a number"));
    let seeds = first_seed..first_seed + parse_size_argument(10_000) as u64;
    run_main_in_sandbox(
        ClusterSpec::default().plugin(Plugin::Off).timeout(14_400),
        |_| {
            let summary = run_schedules(seeds);
            println!("in total: {summary:?}");
            assert!(summary.failed_seeds.is_empty());
        },
    )
}
