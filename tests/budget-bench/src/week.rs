//! The work that a cluster does under one policy.

use fastrand::Rng;
use gpupower_base::Milliwatts;
use gpupower_budget::{REBALANCE_INTERVAL, rebalance};

use crate::node::{Board, ReliableCluster, SimulatedNode, create_ledger};
use crate::policy::{Policy, set_optimal_limits, set_uniform_caps};
use crate::workload::{Curve, GPUS_PER_NODE, Job, Queue};

/// Each reading of a GPU's draw is off by up to this share.
const DRAW_NOISE: f64 = 0.03;

pub struct Scenario {
    /// Each board has its own nodes and its own queue.
    pub boards: Vec<(Board, Vec<Curve>)>,
    pub nodes_per_board: usize,
    pub duration_s: u64,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    /// In GPU-seconds at the rated limit.
    pub work: f64,
    /// The share of GPU time that jobs held.
    pub occupancy: f64,
}

impl Scenario {
    pub fn sum_rated_watts(&self) -> u64 {
        let per_gpu: u64 = self.boards.iter().map(|(board, _)| board.rated_w).sum();
        per_gpu * (self.nodes_per_board * GPUS_PER_NODE) as u64
    }

    /// Every policy gets the same jobs in the same order. Panics if the limits exceed `budget_w`.
    pub fn simulate(&self, policy: Policy, budget_w: u64) -> Outcome {
        let (mut nodes, mut queues) = (Vec::new(), Vec::new());
        for (offset, (board, curves)) in (0..).zip(&self.boards) {
            let indexes = nodes.len()..nodes.len() + self.nodes_per_board;
            queues.push(Queue::new(
                self.seed * 100 + offset,
                curves,
                indexes.clone().collect(),
            ));
            nodes.resize(indexes.end, SimulatedNode::new(*board, GPUS_PER_NODE));
        }
        let (budget, mut ledger) = (
            Milliwatts::from_watts(budget_w),
            create_ledger("head", 1, &mut nodes),
        );
        match policy {
            Policy::UniformShare => set_uniform_caps(&mut nodes, budget_w, |board, per_mille| {
                board.rated_w as f64 * per_mille / 1000.0
            }),
            Policy::UniformWatts => set_uniform_caps(&mut nodes, budget_w, |_, watts| watts),
            _ => {}
        }

        let (mut jobs, mut outcome, mut noise) = (
            Vec::<Job>::new(),
            Outcome::default(),
            Rng::with_seed(self.seed),
        );
        let step_count = self.duration_s / REBALANCE_INTERVAL.as_secs();
        for step in 0..step_count {
            // Just before jobs start, so that each new job waits the longest time for its share.
            if policy == Policy::Budget {
                let Ok(()) = rebalance(&mut ledger, budget, &mut ReliableCluster(&mut nodes));
            }
            let ended: Vec<Job> = jobs.extract_if(.., |job| job.remaining_s <= 0.0).collect();
            ended
                .iter()
                .for_each(|job| job.set_gpu_owner(&mut nodes, None));
            if step == 0 || !ended.is_empty() {
                for queue in &mut queues {
                    jobs.extend(std::iter::from_fn(|| queue.start_next_job(&mut nodes)));
                }
                if policy == Policy::Oracle {
                    set_optimal_limits(&mut nodes, &jobs, budget_w);
                }
            }
            let sum: u64 = nodes.iter().map(SimulatedNode::sum_limits).sum();
            assert!(
                policy == Policy::Uncapped || sum <= budget.0,
                "{policy:?} exceeds {budget} in step {step}"
            );
            for job in &mut jobs {
                outcome.work += advance_job(job, &mut nodes, &mut noise);
                outcome.occupancy += job.gpus.len() as f64;
            }
            (nodes.iter_mut())
                .for_each(|node| node.uptime_ms += REBALANCE_INTERVAL.as_millis() as u64);
        }
        outcome.occupancy /= (step_count as usize * nodes.len() * GPUS_PER_NODE) as f64;
        outcome
    }
}

/// Runs `job` for one interval at the speed of its slowest GPU, and returns the work done.
fn advance_job(job: &mut Job, nodes: &mut [SimulatedNode], noise: &mut Rng) -> f64 {
    let mut speed = f64::INFINITY;
    for &(node, gpu) in &job.gpus {
        let state = &mut nodes[node].gpus[gpu].state;
        let response = job.curve[state.limit.watts() as usize];
        let error = DRAW_NOISE * (2.0 * noise.f64() - 1.0);
        state.draw = Some(Milliwatts(
            (response.draw_w * (1.0 + error) * 1000.0) as u64,
        ));
        let throttled_ms = response.throttled_share * REBALANCE_INTERVAL.as_millis() as f64;
        state.throttled_ms = Some(state.throttled_ms.unwrap_or(0) + throttled_ms as u64);
        speed = speed.min(response.speed);
    }
    let progress_s = job
        .remaining_s
        .min(speed * REBALANCE_INTERVAL.as_secs_f64());
    job.remaining_s -= progress_s;
    progress_s * job.gpus.len() as f64
}
