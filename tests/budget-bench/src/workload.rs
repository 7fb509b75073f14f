//! A seeded stream of jobs for the nodes of one board, and a scheduler for it.

use std::collections::VecDeque;

use fastrand::Rng;
use gpupower_auto_bench::program::Program;

use crate::node::{Board, SimulatedNode};

pub const GPUS_PER_NODE: usize = 8;

/// GPU counts, each with its percentage of the jobs.
const JOB_SIZES: [(usize, u32); 6] = [(1, 35), (2, 15), (4, 15), (8, 20), (16, 10), (32, 5)];

/// Run times at the rated limit are log-uniform in this range.
const DURATION_RANGE_S: (f64, f64) = (300.0, 43_200.0);

/// The scheduler looks this far into the queue, which is never empty.
const QUEUE_DEPTH: usize = 20;

/// Once this many jobs have overtaken the first in the queue, nothing starts before it.
const MAX_OVERTAKE_COUNT: u32 = 20;

/// A program at one power limit.
#[derive(Clone, Copy, Debug)]
pub struct Response {
    /// 1 at the board's rated limit.
    pub speed: f64,
    pub draw_w: f64,
    /// The share of time that the limit costs. The driver's throttle counter is at least this.
    pub throttled_share: f64,
}

/// A program's responses, indexed by the limit in watts.
pub type Curve = Vec<Response>;

pub fn tabulate_curve(program: &Program, board: Board) -> Curve {
    let evaluate = |limit_w: f64| {
        let point = program.find_point(f64::INFINITY, limit_w);
        // Below the lowest measured point, speed is proportional to the limit.
        let scale = (limit_w / point.cap_w).min(1.0);
        (scale / point.time, point.power_w * scale)
    };
    let rated_speed = evaluate(board.rated_w as f64).0;
    let to_response = |(speed, draw_w): (f64, f64)| Response {
        speed: speed / rated_speed,
        draw_w,
        throttled_share: 1.0 - speed,
    };
    (0..=board.rated_w)
        .map(|limit_w| to_response(evaluate(limit_w as f64)))
        .collect()
}

pub struct Job<'a> {
    pub id: u32,
    pub curve: &'a Curve,
    /// Node and GPU indexes.
    pub gpus: Vec<(usize, usize)>,
    gpu_count: usize,
    /// At the rated limit.
    pub remaining_s: f64,
}

pub struct Queue<'a> {
    rng: Rng,
    curves: &'a [Curve],
    node_indexes: Vec<usize>,
    pending: VecDeque<Job<'a>>,
    overtake_count: u32,
}

impl<'a> Queue<'a> {
    pub fn new(seed: u64, curves: &'a [Curve], node_indexes: Vec<usize>) -> Self {
        Self {
            rng: Rng::with_seed(seed),
            curves,
            node_indexes,
            pending: VecDeque::new(),
            overtake_count: 0,
        }
    }

    fn generate_job(&mut self) -> Job<'a> {
        let sizes = JOB_SIZES
            .iter()
            .flat_map(|&(size, percent)| (0..percent).map(move |_| size));
        let size = sizes
            .clone()
            .nth(self.rng.usize(..sizes.count()))
            .unwrap_or(1);
        let (shortest, longest) = DURATION_RANGE_S;
        Job {
            id: self.rng.u32(..),
            curve: &self.curves[self.rng.usize(..self.curves.len())],
            gpus: Vec::new(),
            gpu_count: size.min(self.node_indexes.len() * GPUS_PER_NODE),
            remaining_s: shortest * (longest / shortest).powf(self.rng.f64()),
        }
    }

    /// Best fit within a node, or whole nodes.
    fn find_gpus(&self, gpu_count: usize, nodes: &[SimulatedNode]) -> Option<Vec<(usize, usize)>> {
        let per_node = gpu_count.min(GPUS_PER_NODE);
        let list_free = |&node: &usize| -> Vec<(usize, usize)> {
            let free = (0..GPUS_PER_NODE).filter(|&gpu| nodes[node].gpus[gpu].state.job.is_none());
            free.map(|gpu| (node, gpu)).collect()
        };
        let mut candidates: Vec<_> = (self.node_indexes.iter().map(list_free))
            .filter(|free| free.len() >= per_node)
            .collect();
        candidates.sort_by_key(Vec::len);
        let gpus: Vec<_> = (candidates
            .into_iter()
            .flat_map(|free| free.into_iter().take(per_node)))
        .take(gpu_count)
        .collect();
        (gpus.len() == gpu_count).then_some(gpus)
    }

    /// Takes the first job that fits off the queue, and gives it its GPUs.
    pub fn start_next_job(&mut self, nodes: &mut [SimulatedNode]) -> Option<Job<'a>> {
        while self.pending.len() < QUEUE_DEPTH {
            let job = self.generate_job();
            self.pending.push_back(job);
        }
        let depth = if self.overtake_count < MAX_OVERTAKE_COUNT {
            QUEUE_DEPTH
        } else {
            1
        };
        let (index, gpus) = (0..depth).find_map(|index| {
            Some((index, self.find_gpus(self.pending[index].gpu_count, nodes)?))
        })?;
        self.overtake_count = if index == 0 {
            0
        } else {
            self.overtake_count + 1
        };
        let job = Job {
            gpus,
            ..self.pending.remove(index)?
        };
        job.set_gpu_owner(nodes, Some(job.id));
        Some(job)
    }
}

impl Job<'_> {
    pub fn set_gpu_owner(&self, nodes: &mut [SimulatedNode], owner: Option<u32>) {
        for &(node, gpu) in &self.gpus {
            nodes[node].gpus[gpu].state.job = owner;
        }
    }
}
