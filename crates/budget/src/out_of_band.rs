//! When a silent node is limited through its BMC, and when that limit is removed.

use gpupower_base::Milliwatts;

use crate::account::{NodeAccount, NodeState, OutOfBandLimit};
use crate::allocator::{LimitRange, divide_equally};
use crate::coordinator::Cluster;
use crate::ledger::Ledger;

/// While the budget holds, a node may miss this many requests before its BMC is used.
const MAX_MISSED_COUNT: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OutOfBandAction {
    pub node: String,
    /// The limit of each of its GPUs; `None` removes it.
    pub per_gpu: Option<Milliwatts>,
}

/// Silent nodes above an equal share of `budget` are limited to it, since they may still run jobs.
/// The caller records the result of every action before it calls this again.
pub fn plan_out_of_band<C: Cluster>(
    ledger: &mut Ledger,
    budget: Milliwatts,
    cluster: &mut C,
) -> Result<Vec<OutOfBandAction>, C::Error> {
    let list_ranges = |node: &NodeAccount| -> Vec<LimitRange> {
        node.gpus
            .iter()
            .map(|gpu| LimitRange::from(&gpu.report))
            .collect()
    };
    let ranges: Vec<LimitRange> = ledger.list_members().flat_map(list_ranges).collect();
    let unread_count: u64 = ledger
        .list_members()
        .map(NodeAccount::count_unread_gpus)
        .sum();
    let mean_share = budget.0 / ledger.count_gpus().max(1) / 1000 * 1000;
    let level = divide_equally(Milliwatts(budget.0 - unread_count * mean_share), &ranges);
    let is_over_budget = ledger.sum_bounds() > budget;
    let plan_action = |(name, node): (&String, &NodeAccount)| {
        let create_action = |per_gpu| OutOfBandAction {
            node: name.clone(),
            per_gpu,
        };
        if node.is_leaving || node.state != NodeState::Silent {
            // The node's own limits are within the budget, so the BMC's are no longer needed.
            return (node.out_of_band.is_some() && (node.is_leaving || !is_over_budget))
                .then(|| create_action(None));
        }
        let shares = list_ranges(node)
            .into_iter()
            .map(|range| range.get_limit(level).0);
        let total = shares.sum::<u64>() + mean_share * node.count_unread_gpus();
        let per_gpu = Milliwatts::from_watts(total.checked_div(node.count_gpus())? / 1000);
        let earlier = node.out_of_band.and_then(|limit| limit.per_gpu);
        let per_gpu = earlier.map_or(per_gpu, |earlier| earlier.min(per_gpu));
        let is_applied = earlier == Some(per_gpu) && node.get_out_of_band_bound().is_some();
        let is_due = node.missed_count > if is_over_budget { 0 } else { MAX_MISSED_COUNT };
        (is_due && !is_applied && total < ledger.compute_bound(node).0)
            .then(|| create_action(Some(per_gpu)))
    };
    let actions: Vec<OutOfBandAction> = ledger.nodes.iter().filter_map(plan_action).collect();
    for action in &actions {
        if let Some(node) = ledger.nodes.get_mut(&action.node) {
            let limit = node.out_of_band.get_or_insert_default();
            limit.bound = action.per_gpu.and(limit.bound);
        }
    }
    if !actions.is_empty() {
        cluster.save_ledger(ledger)?;
    }
    Ok(actions)
}

impl Ledger {
    /// The BMC has read back the result of `action`. After a limit, its limits add up to `total`.
    pub fn record_out_of_band(&mut self, action: &OutOfBandAction, total: Milliwatts) {
        if let Some(node) = self.nodes.get_mut(&action.node) {
            node.out_of_band = action.per_gpu.map(|per_gpu| OutOfBandLimit {
                per_gpu: Some(per_gpu),
                bound: (node.state == NodeState::Silent).then_some(total),
            });
        }
    }
}
