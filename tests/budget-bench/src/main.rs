//! Prints the budget's simulated results as Markdown tables.

use std::error::Error;
use std::path::Path;

use gpupower_auto_bench::data::{Dataset, Half};
use gpupower_auto_bench::program::Program;
use gpupower_budget_bench::faults::{EventCounts, run_schedule};
use gpupower_budget_bench::node::{BOARDS, Board};
use gpupower_budget_bench::policy::Policy;
use gpupower_budget_bench::scale::time_rebalancing;
use gpupower_budget_bench::week::Scenario;
use gpupower_budget_bench::workload::tabulate_curve;

const USAGE: &str = "usage: gpupower-budget-bench week DATA_DIRECTORY [DAYS [SEED [BOARD]]] | faults [COUNT] | scale";

/// A node's CPUs, memory, fans and network, as a share of its GPUs' rated power. The first is the
/// headline result's, and the others show how much that assumption matters.
const NON_GPU_SHARES: [f64; 3] = [0.5, 0.25, 0.8];

fn load_scenario(
    directory: &Path,
    days: u64,
    seed: u64,
    board_name: &str,
) -> Result<Scenario, Box<dyn Error>> {
    let mut programs: Vec<Program> = Vec::new();
    for half in [Half::Development, Half::HeldOut] {
        let dataset = Dataset::load(directory, half)?;
        programs.extend(dataset.programs.into_iter().chain(dataset.capped_programs));
    }
    let tabulate_curves = |board: Board| {
        let measured = programs
            .iter()
            .filter(|program| program.name.starts_with(board.name));
        (
            board,
            measured
                .map(|program| tabulate_curve(program, board))
                .collect(),
        )
    };
    let boards = BOARDS
        .into_iter()
        .filter(|board| board.name.starts_with(board_name));
    let boards: Vec<_> = boards.map(tabulate_curves).collect();
    if boards.is_empty() {
        return Err(format!("no curves for board {board_name}").into());
    }
    Ok(Scenario {
        boards,
        nodes_per_board: 8,
        duration_s: days * 86_400,
        seed,
    })
}

fn format_gain(work: f64, baseline: f64) -> String {
    format!("{:+.1}%", 100.0 * (work / baseline - 1.0))
}

fn print_week(scenario: &Scenario) {
    let rated_w = scenario.sum_rated_watts();
    let uncapped = scenario.simulate(Policy::Uncapped, rated_w);
    println!(
        "Simulated. Rated power {rated_w} W; jobs hold {:.1}% of the GPU time.",
        100.0 * uncapped.occupancy
    );
    println!(
        "| Budget | Against fewer GPUs (non-GPU 25%, 80%) | With no slowdown | Against the best uniform cap | Oracle | With no slowdown |"
    );
    println!("|---|---|---|---|---|---|");
    for percent in [50, 60, 70, 80] {
        let simulate = |policy| scenario.simulate(policy, rated_w * percent / 100).work;
        let (work, uniform) = (
            simulate(Policy::Budget),
            simulate(Policy::UniformShare).max(simulate(Policy::UniformWatts)),
        );
        // The same facility power runs this share of the nodes uncapped. It is not rounded down.
        let [fewer, light, heavy] = NON_GPU_SHARES
            .map(|share| uncapped.work * (percent as f64 / 100.0 + share) / (1.0 + share));
        println!(
            "| {percent}% | {} ({}, {}) | {} | {} | {} | {} |",
            format_gain(work, fewer),
            format_gain(work, light),
            format_gain(work, heavy),
            format_gain(uncapped.work, fewer),
            format_gain(work, uniform),
            format_gain(simulate(Policy::Oracle), uniform),
            format_gain(uncapped.work, uniform),
        );
    }
}

fn run_schedules(count: u64) -> Result<(), Box<dyn Error>> {
    let mut counts = EventCounts::default();
    for seed in 0..count {
        run_schedule(seed, None, &mut counts)
            .map_err(|violation| format!("seed {seed}: {violation:?}"))?;
    }
    println!("{count} simulated schedules without a violation: {counts:?}");
    Ok(())
}

fn print_scaling() -> Result<(), Box<dyn Error>> {
    println!("| Nodes | Requests | Coordinator's time |\n|---|---|---|");
    for node_count in [250, 500, 1000, 2000, 4000] {
        let (duration, message_count) = time_rebalancing(node_count)?;
        println!(
            "| {node_count} | {message_count} | {} ms |",
            duration.as_millis()
        );
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let get_argument = |index: usize| arguments.get(index).map_or("", String::as_str);
    let parse_number = |index: usize, default: u64| {
        arguments
            .get(index)
            .map_or(Ok(default), |text| text.parse())
    };
    match get_argument(0) {
        "week" if arguments.len() > 1 => {
            let directory = Path::new(get_argument(1));
            print_week(&load_scenario(
                directory,
                parse_number(2, 7)?,
                parse_number(3, 1)?,
                get_argument(4),
            )?);
            Ok(())
        }
        "faults" => run_schedules(parse_number(1, 10_000)?),
        "scale" => print_scaling(),
        _ => Err(USAGE.into()),
    }
}
