//! The ledger as `gpupower budget show` and the metrics present it, in watts.

use std::collections::BTreeMap;

use gpupower_base::Milliwatts;
use serde::{Deserialize, Serialize};

use crate::account::{GpuAccount, NodeAccount, NodeState};
use crate::allocator::{Level, LimitRange};
use crate::ledger::Ledger;
use crate::plan::compute_plan;

/// Sums over some GPUs of the nodes that answer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct GroupSummary {
    pub gpu_count: u64,
    pub allocated_w: f64,
    /// `None` if a GPU's draw is unknown.
    pub draw_w: Option<f64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobSummary {
    pub job: u32,
    #[serde(flatten)]
    pub usage: GroupSummary,
    /// What the job gets within one rebalancing whenever it can use it.
    pub guaranteed_w: f64,
    /// What it would have without a budget.
    pub requested_w: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeSummary {
    pub node: String,
    pub state: NodeState,
    /// It is outside the budget and has not yet confirmed its release.
    pub is_leaving: bool,
    /// The highest sum of limits that it may have.
    pub allocated_w: f64,
    pub is_limited_out_of_band: bool,
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The sum of all limits is at most this.
    pub allocated_w: f64,
    /// The part of it that is held for silent nodes and unread GPUs.
    pub reserved_w: f64,
    /// Of the nodes that answer.
    pub draw_w: Option<f64>,
    pub minimum_w: f64,
    pub idle: GroupSummary,
    pub jobs: Vec<JobSummary>,
    pub nodes: Vec<NodeSummary>,
}

fn sum_watts(gpus: &[&GpuAccount], get_power: impl Fn(&GpuAccount) -> Milliwatts) -> f64 {
    Milliwatts(gpus.iter().map(|gpu| get_power(gpu).0).sum()).as_watts_f64()
}

fn summarize_group(gpus: &[&GpuAccount]) -> GroupSummary {
    let draw: Option<u64> = gpus.iter().map(|gpu| Some(gpu.report.draw?.0)).sum();
    GroupSummary {
        gpu_count: gpus.len() as u64,
        allocated_w: sum_watts(gpus, |gpu| gpu.bound),
        draw_w: draw.map(|draw| Milliwatts(draw).watts() as f64),
    }
}

fn summarize_job(job: u32, gpus: &[&GpuAccount], guaranteed_level: Level) -> JobSummary {
    JobSummary {
        job,
        usage: summarize_group(gpus),
        guaranteed_w: sum_watts(gpus, |gpu| {
            LimitRange::from(&gpu.report).get_limit(guaranteed_level)
        }),
        requested_w: sum_watts(gpus, |gpu| gpu.report.requested),
    }
}

impl Ledger {
    pub fn summarize(&self, budget: Milliwatts) -> Summary {
        let answering = self
            .list_members()
            .filter(|node| node.state != NodeState::Silent);
        let gpus: Vec<&GpuAccount> = answering.flat_map(|node| &node.gpus).collect();
        let mut by_job = BTreeMap::<Option<u32>, Vec<&GpuAccount>>::new();
        for gpu in &gpus {
            by_job.entry(gpu.report.job).or_default().push(gpu);
        }
        let guaranteed_level = compute_plan(self, budget).guaranteed_level;
        let summarize_node = |(name, node): (&String, &NodeAccount)| NodeSummary {
            node: name.clone(),
            state: node.state,
            is_leaving: node.is_leaving,
            allocated_w: self.compute_bound(node).as_watts_f64(),
            is_limited_out_of_band: node.get_out_of_band_bound().is_some(),
            failures: node.failures.clone(),
        };
        let (total, allocated) = (summarize_group(&gpus), self.sum_bounds());
        let read_bounds: u64 = gpus.iter().map(|gpu| gpu.bound.0).sum();
        Summary {
            allocated_w: allocated.as_watts_f64(),
            reserved_w: Milliwatts(allocated.0 - read_bounds).as_watts_f64(),
            draw_w: total.draw_w.filter(|_| !gpus.is_empty()),
            minimum_w: self.sum_minimums().as_watts_f64(),
            idle: summarize_group(&by_job.remove(&None).unwrap_or_default()),
            jobs: (by_job.iter())
                .filter_map(|(job, gpus)| Some(summarize_job((*job)?, gpus, guaranteed_level)))
                .collect(),
            nodes: self.nodes.iter().map(summarize_node).collect(),
        }
    }
}
