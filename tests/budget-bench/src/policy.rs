//! The ways to stay within a budget that the benchmark compares.

use gpupower_base::Milliwatts;

use crate::node::{Board, SimulatedNode};
use crate::workload::Job;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Policy {
    /// No budget: every GPU has its rated limit.
    Uncapped,
    /// Every GPU has the same share of its rated limit.
    UniformShare,
    /// Every GPU has the same watts, as far as its range allows.
    UniformWatts,
    /// The shipped coordinator.
    Budget,
    /// Knows every curve, guarantees no share and reacts at once. It shows what there is to gain.
    Oracle,
}

/// The highest value in `0.0..=max` for which the monotonic `is_feasible` holds.
fn bisect(max: f64, is_feasible: impl Fn(f64) -> bool) -> f64 {
    (1..=24).fold(0.0, |low, halvings| {
        let candidate = low + max / f64::from(1 << halvings);
        if is_feasible(candidate) {
            candidate
        } else {
            low
        }
    })
}

fn set_limits(nodes: &mut [SimulatedNode], get_limit_w: impl Fn(Board) -> u64) {
    for node in nodes {
        let limit = Milliwatts::from_watts(get_limit_w(node.board));
        node.gpus.iter_mut().for_each(|gpu| gpu.state.limit = limit);
    }
}

/// The highest caps of the form `compute_cap(board, parameter)` that fit `budget_w`.
pub fn set_uniform_caps(
    nodes: &mut [SimulatedNode],
    budget_w: u64,
    compute_cap: fn(Board, f64) -> f64,
) {
    let get_cap = |board: Board, parameter| {
        (compute_cap(board, parameter) as u64).clamp(board.min_w, board.rated_w)
    };
    let parameter = bisect(1000.0, |parameter| {
        let sums = nodes
            .iter()
            .map(|node| get_cap(node.board, parameter) * node.gpus.len() as u64);
        sums.sum::<u64>() <= budget_w
    });
    set_limits(nodes, |board| get_cap(board, parameter));
}

/// Each job takes the limit that maximizes its speed less a price per watt. The price is the
/// lowest at which the sum fits `budget_w`.
pub fn set_optimal_limits(nodes: &mut [SimulatedNode], jobs: &[Job], budget_w: u64) {
    const MAX_PRICE: f64 = 0.05;
    let get_min = |job: &Job| nodes[job.gpus[0].0].board.min_w;
    let choose_limit = |job: &Job, price: f64| {
        let compute_profit = |limit: &u64| job.curve[*limit as usize].speed - price * *limit as f64;
        let limits = (get_min(job)..job.curve.len() as u64).step_by(5);
        limits
            .max_by(|a, b| compute_profit(a).total_cmp(&compute_profit(b)))
            .unwrap_or_default()
    };
    let minimum: u64 = nodes
        .iter()
        .map(|node| node.board.min_w * node.gpus.len() as u64)
        .sum();
    let discount = bisect(MAX_PRICE, |discount| {
        let get_increase = |job: &Job| {
            (choose_limit(job, MAX_PRICE - discount) - get_min(job)) * job.gpus.len() as u64
        };
        minimum + jobs.iter().map(get_increase).sum::<u64>() <= budget_w
    });
    let limits: Vec<u64> = jobs
        .iter()
        .map(|job| choose_limit(job, MAX_PRICE - discount))
        .collect();
    set_limits(nodes, |board| board.min_w);
    for (job, limit) in jobs.iter().zip(limits) {
        for &(node, gpu) in &job.gpus {
            nodes[node].gpus[gpu].state.limit = Milliwatts::from_watts(limit);
        }
    }
}
