//! The coordinator's durable state: an upper bound on the limits of every node.

use std::collections::BTreeMap;

use gpupower_base::Milliwatts;
use serde::{Deserialize, Serialize};

use crate::account::{Member, NodeAccount, NodeState};
use crate::message::{NodeReport, Version};

/// For a board of a GRES type that no node has reported.
const MAX_BOARD_LIMIT: Milliwatts = Milliwatts(1_400_000);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ledger {
    /// The highest version that has been issued.
    pub(crate) version: Version,
    pub(crate) nodes: BTreeMap<String, NodeAccount>,
    /// For each GRES type, the highest maximum limit that has been reported.
    type_maximums: BTreeMap<String, Milliwatts>,
    /// Until `set_members`, an empty `nodes` says nothing. A ledger is saved only after that.
    #[serde(skip)]
    needs_members: bool,
}

impl Ledger {
    /// Nodes that have a grant with a higher `epoch` ignore this coordinator.
    pub fn new(coordinator: String, epoch: u64) -> Self {
        Self {
            version: Version {
                epoch,
                coordinator,
                sequence: 0,
            },
            nodes: BTreeMap::new(),
            type_maximums: BTreeMap::new(),
            needs_members: true,
        }
    }

    pub fn get_epoch(&self) -> u64 {
        self.version.epoch
    }

    pub fn has_node(&self, name: &str) -> bool {
        self.nodes.contains_key(name)
    }

    pub fn needs_members(&self) -> bool {
        self.needs_members
    }

    pub fn count_gpus(&self) -> u64 {
        (self.list_members().map(NodeAccount::count_gpus)).sum()
    }

    /// Nodes that are not in `members` are released, and leave the ledger once they confirm that.
    pub fn set_members(&mut self, members: &BTreeMap<String, Member>) {
        self.needs_members = false;
        for (name, member) in members {
            self.nodes.entry(name.clone()).or_default().member = member.clone();
        }
        for (name, node) in &mut self.nodes {
            if node.is_leaving == members.contains_key(name) {
                node.is_leaving = !node.is_leaving;
                node.reset_sequence();
            }
        }
    }

    /// Lets the nodes that were taken over join again, once the other coordinator releases them.
    pub fn readmit_taken_over_nodes(&mut self) {
        let nodes = self.nodes.values_mut();
        nodes
            .filter(|node| node.state == NodeState::TakenOver)
            .for_each(NodeAccount::reset_sequence);
    }

    /// Gives each joining node an epoch above the release that it has stored. The ledger's epoch
    /// stays, since a higher one would take nodes that are still under the later budget.
    pub(crate) fn adopt_released_nodes(&mut self) {
        let is_taken =
            |node: &NodeAccount| node.state == NodeState::TakenOver && !node.is_joining();
        let is_obeying = |node: &NodeAccount| node.state == NodeState::Responsive;
        // A coordinator that has been replaced must not revive its budget.
        if self.list_members().any(is_taken) && !self.list_members().any(is_obeying) {
            return;
        }
        for node in self.nodes.values_mut().filter(|node| node.is_joining()) {
            if let Some(epoch) = node.release_epoch.take() {
                node.epoch = Some(epoch.saturating_add(1));
            }
        }
    }

    /// Whether `remove_deleted_nodes` may remove any.
    pub fn has_removable_nodes(&self) -> bool {
        self.nodes.values().any(NodeAccount::is_removable)
    }

    /// Forgets the leaving nodes that Slurm no longer has, which can never confirm.
    pub fn remove_deleted_nodes(&mut self, is_in_slurm: impl Fn(&str) -> bool) {
        (self.nodes).retain(|name, node| !node.is_removable() || is_in_slurm(name));
    }

    /// `None` for a request that got no reply. A reply may be of any age.
    pub fn record_reply(&mut self, name: &str, report: Option<NodeReport>) {
        let Some(node) = self.nodes.get_mut(name) else {
            return;
        };
        let Some(report) = report else {
            return node.record_silence();
        };
        node.record_report(report, &self.version);
        if let Some(max) = node
            .board_max
            .filter(|max| Some(max) > self.type_maximums.get(&node.member.gpu_type))
        {
            self.type_maximums.insert(node.member.gpu_type.clone(), max);
        }
    }

    /// The node runs without an agent, so it may not keep to its grant. Returns whether a bound rose.
    pub fn record_missing_agent(&mut self, name: &str) -> bool {
        let gpus = (self.nodes.get_mut(name).into_iter()).flat_map(|node| &mut node.gpus);
        let mut has_risen = false;
        for gpu in gpus.filter(|gpu| gpu.bound < gpu.report.max) {
            (gpu.bound, has_risen) = (gpu.report.max, true);
        }
        has_risen
    }

    /// A rebalancing does not wait for these. The caller asks them for reports meanwhile.
    pub fn list_silent_nodes(&self) -> Vec<String> {
        let silent = self
            .nodes
            .iter()
            .filter(|(_, node)| node.state == NodeState::Silent || node.missed_count > 0);
        silent.map(|(name, _)| name.clone()).collect()
    }

    /// Whether every node has been released or taken over.
    pub fn is_finished(&self) -> bool {
        !self.needs_members
            && (self.nodes.values())
                .all(|node| node.state == NodeState::TakenOver && node.out_of_band.is_none())
    }

    /// Whether the sum of the members' limits is known to be at most `budget`.
    pub fn is_within(&self, budget: Milliwatts) -> bool {
        !self.needs_members && self.sum_bounds() <= budget
    }

    /// The sum of the members' limits is at most this.
    pub fn sum_bounds(&self) -> Milliwatts {
        Milliwatts(
            self.list_members()
                .map(|node| self.compute_bound(node).0)
                .sum(),
        )
    }

    /// The lowest possible budget. An unread GPU counts as the lowest board that has been read.
    pub fn sum_minimums(&self) -> Milliwatts {
        let list_minimums =
            || (self.list_members().flat_map(|node| &node.gpus)).map(|gpu| gpu.report.min.0);
        let unread_count: u64 = self
            .list_members()
            .map(NodeAccount::count_unread_gpus)
            .sum();
        Milliwatts(list_minimums().sum::<u64>() + unread_count * list_minimums().min().unwrap_or(0))
    }

    pub(crate) fn list_members(&self) -> impl Iterator<Item = &NodeAccount> {
        self.nodes.values().filter(|node| !node.is_leaving)
    }

    /// The highest sum of limits that `node` may have.
    pub(crate) fn compute_bound(&self, node: &NodeAccount) -> Milliwatts {
        let read: u64 = node.gpus.iter().map(|gpu| gpu.bound.0).sum();
        let unread = match node.count_unread_gpus() {
            0 => 0,
            count => {
                let of_type = self.type_maximums.get(&node.member.gpu_type).copied();
                count * node.board_max.or(of_type).unwrap_or(MAX_BOARD_LIMIT).0
            }
        };
        let in_band = Milliwatts(read + unread);
        node.get_out_of_band_bound()
            .map_or(in_band, |bound| bound.min(in_band))
    }
}
