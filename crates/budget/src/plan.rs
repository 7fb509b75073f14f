//! From the ledger to the limit that each GPU should get.

use std::collections::HashMap;

use gpupower_base::Milliwatts;

use crate::account::{GpuAccount, NodeAccount, NodeState};
use crate::allocator::{JobDemand, Level, LimitRange, MAX_LEVEL, allocate};
use crate::ledger::Ledger;

/// A change of limit can restart the online controller's search, so a tuned job that has its
/// guaranteed share is not raised by less than this.
const TUNED_DEADBAND: Level = 100;

pub(crate) struct Plan {
    /// For each node of the ledger, in order: its GPUs' limits, or `None` if they cannot be changed.
    pub limits: Vec<Option<Vec<Milliwatts>>>,
    pub guaranteed_level: Level,
}

#[derive(Default)]
struct Demands {
    job_indexes: HashMap<u32, usize>,
    jobs: Vec<JobDemand>,
    /// For each job that is tuned, the highest level that its GPUs have.
    tuned_levels: Vec<Option<Level>>,
    idle: Vec<LimitRange>,
}

impl Demands {
    fn add_gpu(&mut self, gpu: &GpuAccount) {
        let range = LimitRange::from(&gpu.report);
        let Some(id) = gpu.report.job else {
            return self.idle.push(range);
        };
        let index = *self.job_indexes.entry(id).or_insert_with(|| {
            self.jobs.push(JobDemand::default());
            self.tuned_levels.push(None);
            self.jobs.len() - 1
        });
        let (job, demand) = (&mut self.jobs[index], gpu.estimator.get_demand());
        job.gpus.push(range);
        let to_level =
            |limit: Option<Milliwatts>| limit.map_or(MAX_LEVEL, |limit| range.find_level(limit));
        job.mean_level = job.mean_level.max(to_level(demand.mean));
        job.peak_level = job.peak_level.max(to_level(demand.peak));
        let tuned_limit = gpu.report.untuned_draw.and(gpu.report.granted);
        let level = tuned_limit.map(|limit| range.find_level(limit));
        self.tuned_levels[index] = self.tuned_levels[index].max(level);
    }
}

fn is_adjustable(node: &NodeAccount) -> bool {
    node.state == NodeState::Responsive && !node.is_leaving
}

/// Divides what is left of `budget` after the bounds of the GPUs that cannot be changed.
pub(crate) fn compute_plan(ledger: &Ledger, budget: Milliwatts) -> Plan {
    let (mut demands, mut reserved) = (Demands::default(), ledger.sum_bounds().0);
    let gpus =
        (ledger.nodes.values().filter(|node| is_adjustable(node))).flat_map(|node| &node.gpus);
    for gpu in gpus.filter(|gpu| !gpu.is_stuck()) {
        demands.add_gpu(gpu);
        reserved -= gpu.bound.0;
    }
    let available = Milliwatts(budget.0.saturating_sub(reserved));
    let mut allocation = allocate(available, &demands.jobs, &demands.idle);
    for (level, present) in allocation.job_levels.iter_mut().zip(demands.tuned_levels) {
        let is_kept = |present: &Level| {
            *present >= allocation.guaranteed_level
                && (*present..present + TUNED_DEADBAND).contains(level)
        };
        *level = present.filter(is_kept).unwrap_or(*level);
    }
    let get_limit = |gpu: &GpuAccount| {
        let stuck_grant = gpu.report.granted.filter(|_| gpu.is_stuck());
        stuck_grant.unwrap_or_else(|| {
            let get_job_level = |job| allocation.job_levels[demands.job_indexes[&job]];
            LimitRange::from(&gpu.report)
                .get_limit(gpu.report.job.map_or(allocation.idle_level, get_job_level))
        })
    };
    let plan_node =
        |node: &NodeAccount| is_adjustable(node).then(|| node.gpus.iter().map(get_limit).collect());
    Plan {
        limits: ledger.nodes.values().map(plan_node).collect(),
        guaranteed_level: allocation.guaranteed_level,
    }
}
