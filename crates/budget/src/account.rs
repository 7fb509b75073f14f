//! What the coordinator knows of one node.

use std::collections::BTreeMap;

use gpupower_base::Milliwatts;
use serde::{Deserialize, Serialize};

use crate::demand::DemandEstimator;
use crate::message::{GpuReport, NodeReport, Version};

/// A node's GPUs according to Slurm.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub gpu_count: u32,
    /// The GRES type; empty where the site declares none.
    pub gpu_type: String,
}

/// Only a `Responsive` node's limits can be changed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum NodeState {
    Responsive,
    #[default]
    Silent,
    /// It answered a grant without storing it.
    Failing,
    /// Its mode is not `enforce`.
    NotEnforcing,
    /// It has a grant from a later coordinator.
    TakenOver,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct GpuAccount {
    pub report: GpuReport,
    /// The highest limit that the GPU may have, now or after any grant that is still in transit.
    pub bound: Milliwatts,
    /// Its ceiling in the latest grant. Any higher one is a raise, even below `bound`.
    pub last_sent: Milliwatts,
    #[serde(skip)]
    pub estimator: DemandEstimator,
}

/// The node's BMC may have a limit, which has to be removed in the end.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct OutOfBandLimit {
    /// As last read back. Other nodes may have been raised on its account, so it never rises.
    pub per_gpu: Option<Milliwatts>,
    /// The sum of the BMC's limits, which bounds the node as long as it stays silent.
    pub bound: Option<Milliwatts>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct NodeAccount {
    pub member: Member,
    pub state: NodeState,
    /// It is outside the budget, and stays in the ledger until it confirms its release.
    pub is_leaving: bool,
    pub gpus: Vec<GpuAccount>,
    /// The number of boards, once the node has reported.
    pub board_count: Option<u32>,
    /// The highest maximum limit of any board that the node has reported.
    pub board_max: Option<Milliwatts>,
    /// Replaces the ledger's epoch for a node that has joined with a later coordinator's release.
    pub epoch: Option<u64>,
    /// The epoch of the release that keeps the node `TakenOver`.
    #[serde(skip)]
    pub release_epoch: Option<u64>,
    /// Of the latest grant that was sent to the node.
    pub sequence: u64,
    /// The node has reported that grant, so it ignores all earlier ones.
    pub is_confirmed: bool,
    /// Consecutive requests without a reply.
    pub missed_count: u32,
    pub out_of_band: Option<OutOfBandLimit>,
    pub failures: Vec<String>,
}

impl GpuAccount {
    /// The node has failed to lower the limit to its grant.
    pub fn is_stuck(&self) -> bool {
        (self.report.granted).is_some_and(|granted| self.report.limit > granted)
    }
}

impl NodeAccount {
    /// Boards that have not been read, each of which counts at its maximum limit.
    pub fn count_unread_gpus(&self) -> u64 {
        let count = self.board_count.unwrap_or(self.member.gpu_count);
        u64::from(count).saturating_sub(self.gpus.len() as u64)
    }

    pub fn count_gpus(&self) -> u64 {
        self.gpus.len() as u64 + self.count_unread_gpus()
    }

    pub fn get_out_of_band_bound(&self) -> Option<Milliwatts> {
        self.out_of_band?.bound
    }

    /// No report can match this sequence, so the node gets a new grant first.
    pub fn reset_sequence(&mut self) {
        (self.sequence, self.is_confirmed) = (u64::MAX, false);
    }

    /// It has been sent no grant since it became a member.
    pub fn is_joining(&self) -> bool {
        !self.is_leaving && matches!(self.sequence, 0 | u64::MAX)
    }

    /// Its release is undelivered, and its BMC has no limit that must be removed first.
    pub fn is_removable(&self) -> bool {
        self.is_leaving && self.state == NodeState::Silent && self.out_of_band.is_none()
    }

    /// The ledger's `version`, with this node's epoch.
    pub fn adapt_version(&self, version: &Version) -> Version {
        Version {
            epoch: self.epoch.unwrap_or(version.epoch),
            ..version.clone()
        }
    }

    pub fn record_silence(&mut self) {
        self.missed_count = self.missed_count.saturating_add(1);
        if self.state != NodeState::TakenOver {
            self.state = NodeState::Silent;
        }
    }

    /// `latest` is the highest version that this coordinator has issued.
    pub fn record_report(&mut self, report: NodeReport, latest: &Version) {
        let latest = &self.adapt_version(latest);
        self.state = match &report.version {
            Some(version) if version > latest => NodeState::TakenOver,
            _ if !report.is_enforcing => NodeState::NotEnforcing,
            _ => NodeState::Responsive,
        };
        let is_released = !report.gpus.is_empty() && !report.has_allocation();
        self.release_epoch = (report.version.as_ref())
            .filter(|&version| is_released && version > latest)
            .map(|version| version.epoch);
        self.is_confirmed = report.version.is_some_and(|version| {
            (version.epoch, &version.coordinator, version.sequence)
                == (latest.epoch, &latest.coordinator, self.sequence)
        });
        let is_obeying = self.state == NodeState::Responsive;
        let earlier = std::mem::take(&mut self.gpus);
        for gpu in report.gpus {
            let known = earlier.iter().find(|known| known.report.uuid == gpu.uuid);
            let ceiling = gpu.granted.filter(|_| is_obeying).unwrap_or(gpu.max);
            let in_transit = known.map_or(gpu.max, |known| known.bound);
            let bound = if self.is_confirmed {
                ceiling
            } else {
                ceiling.max(in_transit)
            };
            let is_current = self.is_confirmed || self.sequence == 0;
            let last_sent = known.map_or(if is_current { ceiling } else { gpu.min }, |known| {
                known.last_sent
            });
            let mut estimator = known.map(|known| known.estimator).unwrap_or_default();
            estimator.add_report(&gpu, report.uptime_ms);
            self.board_max = self.board_max.max(Some(gpu.max));
            self.gpus.push(GpuAccount {
                bound: bound.max(gpu.limit),
                last_sent,
                report: gpu,
                estimator,
            });
        }
        // A board that has fallen off the bus counts until it is removed from Slurm too. Slurm's
        // count alone is too high where a board is several GPUs to it, as under MIG.
        let earlier_count = self
            .board_count
            .map(|count| count.min(self.member.gpu_count));
        self.board_count = earlier_count.max(Some(report.device_count).filter(|&count| count > 0));
        self.out_of_band
            .iter_mut()
            .for_each(|limit| limit.bound = None);
        (self.missed_count, self.failures) = (0, report.failures);
    }

    /// `limits` is in the order of `gpus`; `None` releases the node. Returns them by UUID.
    pub fn record_grant(
        &mut self,
        sequence: u64,
        limits: Option<&[Milliwatts]>,
    ) -> Option<BTreeMap<String, Milliwatts>> {
        (self.sequence, self.is_confirmed) = (sequence, false);
        for (index, gpu) in self.gpus.iter_mut().enumerate() {
            let limit = limits.map(|limits| limits[index]);
            gpu.bound = gpu.bound.max(limit.unwrap_or(gpu.report.max));
            gpu.last_sent = limit.unwrap_or(gpu.last_sent);
        }
        let uuids = self.gpus.iter().map(|gpu| gpu.report.uuid.clone());
        Some(uuids.zip(limits?.iter().copied()).collect())
    }
}
