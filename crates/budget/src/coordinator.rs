//! One rebalancing: collect reports, lower and read back, and only then raise.

use std::collections::BTreeMap;
use std::time::Duration;

use gpupower_base::Milliwatts;

use crate::account::{GpuAccount, NodeAccount, NodeState};
use crate::ledger::Ledger;
use crate::message::{Grant, NodeReport, Request};
use crate::plan::{Plan, compute_plan};

pub const REBALANCE_INTERVAL: Duration = Duration::from_secs(10);

/// A node that fails to lower keeps its watts, which the next attempt takes from the others.
const MAX_LOWERING_ATTEMPTS: usize = 3;

/// The coordinator's I/O. After an error the ledger is still valid, and so is its last saved copy.
pub trait Cluster {
    type Error;

    /// Returns the replies by node. A request without one may still be carried out, at any time.
    fn exchange(
        &mut self,
        requests: Vec<(String, Request)>,
    ) -> Result<BTreeMap<String, NodeReport>, Self::Error>;

    /// Whether the last request to `node` found it running without an agent.
    fn lacks_agent(&self, _node: &str) -> bool {
        false
    }

    /// Must be durable when it returns.
    fn save_ledger(&mut self, ledger: &Ledger) -> Result<(), Self::Error>;
}

/// A node's name and its GPUs' limits; `None` releases it.
type PendingGrant = (String, Option<Vec<Milliwatts>>);

pub fn rebalance<C: Cluster>(
    ledger: &mut Ledger,
    budget: Milliwatts,
    cluster: &mut C,
) -> Result<(), C::Error> {
    ledger.adopt_released_nodes();
    // A lower budget does not wait for fresh reports.
    if ledger.sum_bounds() > budget {
        lower_limits(ledger, budget, cluster)?;
    }
    let answering = (ledger.nodes.iter())
        .filter(|(_, node)| node.state != NodeState::Silent && node.missed_count == 0);
    let requests = answering.map(|(name, _)| (name.clone(), Request::Report));
    send_requests(requests.collect(), ledger, cluster)?;
    if let Some(plan) = lower_limits(ledger, budget, cluster)? {
        raise_limits(ledger, plan, budget, cluster)?;
    }
    release_leaving_nodes(ledger, cluster)
}

/// The grants for the nodes where `is_needed` holds for some GPU and its planned limit, and for
/// those that have not confirmed their latest one. `get_limit` gives the limit to send.
fn select_grants(
    ledger: &Ledger,
    plan: &Plan,
    is_needed: impl Fn(&GpuAccount, Milliwatts) -> bool,
    get_limit: impl Fn(&GpuAccount, Milliwatts) -> Milliwatts,
) -> Vec<PendingGrant> {
    let select = |((name, node), limits): ((&String, &NodeAccount), &Option<Vec<Milliwatts>>)| {
        let mut pairs = node.gpus.iter().zip(limits.as_ref()?);
        let limits = pairs.clone().map(|(gpu, &limit)| get_limit(gpu, limit));
        (!node.is_confirmed || pairs.any(|(gpu, &limit)| !gpu.is_stuck() && is_needed(gpu, limit)))
            .then(|| (name.clone(), Some(limits.collect())))
    };
    ledger
        .nodes
        .iter()
        .zip(&plan.limits)
        .filter_map(select)
        .collect()
}

/// Returns the plan once no bound is above it.
fn lower_limits<C: Cluster>(
    ledger: &mut Ledger,
    budget: Milliwatts,
    cluster: &mut C,
) -> Result<Option<Plan>, C::Error> {
    for attempt in 0..=MAX_LOWERING_ATTEMPTS {
        let plan = compute_plan(ledger, budget);
        let grants = select_grants(
            ledger,
            &plan,
            |gpu, limit| limit < gpu.bound,
            |gpu, limit| limit.min(gpu.last_sent),
        );
        if grants.is_empty() {
            return Ok(Some(plan));
        }
        if attempt < MAX_LOWERING_ATTEMPTS {
            send_grants(grants, ledger, cluster)?;
        }
    }
    Ok(None)
}

fn raise_limits<C: Cluster>(
    ledger: &mut Ledger,
    plan: Plan,
    budget: Milliwatts,
    cluster: &mut C,
) -> Result<(), C::Error> {
    let increase: u64 = (ledger.nodes.values().zip(&plan.limits))
        .flat_map(|(node, limits)| node.gpus.iter().zip(limits.iter().flatten()))
        .map(|(gpu, limit)| limit.0.saturating_sub(gpu.bound.0))
        .sum();
    // The plan implies this. It is checked here so that safety does not rest on the allocator.
    if ledger.sum_bounds().0 + increase > budget.0 {
        return Ok(());
    }
    let grants = select_grants(
        ledger,
        &plan,
        |gpu, limit| limit > gpu.bound,
        |_, limit| limit,
    );
    send_grants(grants, ledger, cluster)
}

fn release_leaving_nodes<C: Cluster>(ledger: &mut Ledger, cluster: &mut C) -> Result<(), C::Error> {
    let is_due = |node: &NodeAccount| {
        node.is_leaving
            && !node.is_confirmed
            && !matches!(node.state, NodeState::Silent | NodeState::TakenOver)
    };
    let due = ledger.nodes.iter().filter(|(_, node)| is_due(node));
    send_grants(
        due.map(|(name, _)| (name.clone(), None)).collect(),
        ledger,
        cluster,
    )?;
    ledger.nodes.retain(|_, node| {
        let is_released = node.is_confirmed || node.state == NodeState::TakenOver;
        !(node.is_leaving && is_released && node.out_of_band.is_none())
    });
    Ok(())
}

fn send_grants<C: Cluster>(
    grants: Vec<PendingGrant>,
    ledger: &mut Ledger,
    cluster: &mut C,
) -> Result<(), C::Error> {
    if grants.is_empty() {
        return Ok(());
    }
    ledger.version.sequence += 1;
    let mut requests = Vec::new();
    for (name, limits) in grants {
        if let Some(node) = ledger.nodes.get_mut(&name) {
            let version = node.adapt_version(&ledger.version);
            let limits = node.record_grant(version.sequence, limits.as_deref());
            requests.push((name, Request::Grant(Grant { version, limits })));
        }
    }
    cluster.save_ledger(ledger)?;
    send_requests(requests, ledger, cluster)?;
    for node in ledger.nodes.values_mut() {
        let is_refusing = node.sequence == ledger.version.sequence && !node.is_confirmed;
        if is_refusing && node.state == NodeState::Responsive {
            node.state = NodeState::Failing;
        }
    }
    Ok(())
}

fn send_requests<C: Cluster>(
    requests: Vec<(String, Request)>,
    ledger: &mut Ledger,
    cluster: &mut C,
) -> Result<(), C::Error> {
    if requests.is_empty() {
        return Ok(());
    }
    let names: Vec<String> = requests.iter().map(|(name, _)| name.clone()).collect();
    let mut replies = cluster.exchange(requests)?;
    for name in names {
        ledger.record_reply(&name, replies.remove(&name));
        if cluster.lacks_agent(&name) {
            ledger.record_missing_agent(&name);
        }
    }
    Ok(())
}
