//! What the coordinator and a node send each other.

use std::collections::BTreeMap;

use gpupower_base::Milliwatts;
use serde::{Deserialize, Serialize};

/// Orders all grants. A coordinator that takes nodes over from another has a higher `epoch`.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Version {
    pub epoch: u64,
    /// The coordinator's host name.
    pub coordinator: String,
    pub sequence: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub version: Version,
    /// The ceiling of each GPU, by UUID. `None` releases the node from the budget.
    pub limits: Option<BTreeMap<String, Milliwatts>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Report,
    /// Store and apply the grant, then report.
    Grant(Grant),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    /// Of the grant that the node has stored durably.
    pub version: Option<Version>,
    pub is_enforcing: bool,
    /// The GPUs that the driver lists, including those that are missing from `gpus`.
    pub device_count: u32,
    /// The GPUs whose limit was read back.
    pub gpus: Vec<GpuReport>,
    pub uptime_ms: u64,
    pub failures: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuReport {
    pub uuid: String,
    pub min: Milliwatts,
    pub default: Milliwatts,
    pub max: Milliwatts,
    /// The limit without a budget: the lowest of baseline, profile, site limits and windows.
    pub requested: Milliwatts,
    /// The ceiling under the node's stored grant.
    pub granted: Option<Milliwatts>,
    /// As read back from the GPU.
    pub limit: Milliwatts,
    pub job: Option<u32>,
    pub draw: Option<Milliwatts>,
    /// Under the online controller: the estimated draw without it.
    pub untuned_draw: Option<Milliwatts>,
    /// The driver's counter of time throttled by the power limit.
    pub throttled_ms: Option<u64>,
}

impl NodeReport {
    pub fn has_allocation(&self) -> bool {
        self.gpus.iter().any(|gpu| gpu.granted.is_some())
    }
}

impl Grant {
    /// Messages can arrive late, so a node stores a grant only if this holds.
    pub fn supersedes(&self, stored: Option<&Self>) -> bool {
        stored.is_none_or(|stored| self.version > stored.version)
    }

    /// A GPU that the grant does not name stays at `minimum`, its board's.
    pub fn get_ceiling(&self, uuid: &str, minimum: Milliwatts) -> Option<Milliwatts> {
        let limits = self.limits.as_ref()?;
        Some(
            limits
                .get(uuid)
                .map_or(minimum, |&limit| limit.max(minimum)),
        )
    }
}
