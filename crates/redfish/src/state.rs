//! Each node's limits and earlier requests, in `state_dir` of the host that set them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::time::{Instant, SystemTime};

use gpupower_base::WorkloadProfileSet;
use gpupower_base::store::{LockGuard, Store};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::limit::{Limit, Selector};
use crate::power_plan::SavedPower;
use crate::resources::ResourcePath;

const DIRECTORY: &str = "bmc";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct NodeState {
    pub limits: Vec<Limit>,
    pub gpus: BTreeMap<ResourcePath, SavedGpu>,
    /// Until then, a write that was not confirmed may still take effect, or may not show yet.
    pub late_write_until: Option<Timestamp>,
    /// When a limit starts or ends, or unfinished work is attempted again.
    pub next_check: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SavedGpu {
    pub uuid: Option<String>,
    pub power: Option<SavedPower>,
    /// The BMC's IDs of the workload profiles that gpupower may have added to the earlier request.
    pub added_profiles: WorkloadProfileSet,
    /// The workload profiles that were last read back, while no other write has been attempted.
    pub confirmed_profiles: WorkloadProfileSet,
}

impl SavedGpu {
    pub fn is_empty(&self) -> bool {
        self.power.is_none() && !self.has_profiles()
    }

    pub fn has_profiles(&self) -> bool {
        !(self.added_profiles | self.confirmed_profiles).is_empty()
    }
}

impl NodeState {
    pub fn is_empty(&self) -> bool {
        self.limits.is_empty() && self.gpus.values().all(SavedGpu::is_empty)
    }
}

pub struct StateStore(Store);

fn get_file_name(node: &str) -> String {
    format!("{DIRECTORY}/{node}.json")
}

impl StateStore {
    pub fn new(store: Store) -> Self {
        Self(store)
    }

    /// Creates nothing.
    pub fn open_read_only(state_directory: &Path) -> Self {
        Self(Store::open_read_only(state_directory))
    }

    /// The nodes that have a limit, or an earlier request that is not restored yet.
    pub fn list_all_nodes(&self) -> Vec<String> {
        self.0.list(DIRECTORY)
    }

    /// Includes a node whose file is unreadable, so that acting on it reports the error.
    pub fn list_nodes(&self, selector: &Selector) -> Vec<String> {
        let is_selected = |state: NodeState| state.limits.iter().any(|l| selector.matches(l));
        let mut nodes = self.list_all_nodes();
        nodes.retain(|node| self.load(node).map_or(true, is_selected));
        nodes
    }

    pub(crate) fn list_checks(&self) -> Vec<(Timestamp, String)> {
        let get_check = |node: String| {
            let state = self.load(&node).inspect_err(|error| log::error!("{error}"));
            Some((state.ok()?.next_check?, node))
        };
        let nodes = self.list_all_nodes().into_iter();
        nodes.filter_map(get_check).collect()
    }

    /// Changes with every save.
    pub(crate) fn read_modification_time(&self) -> Option<SystemTime> {
        self.0.path(DIRECTORY).metadata().ok()?.modified().ok()
    }

    pub(crate) fn lock_node(&self, node: &str, deadline: Instant) -> io::Result<LockGuard> {
        self.0.lock(&get_file_name(node), deadline)
    }

    pub(crate) fn try_lock_scheduler(&self) -> Option<LockGuard> {
        self.0.try_lock("bmc-scheduler")
    }

    pub(crate) fn load(&self, node: &str) -> io::Result<NodeState> {
        Ok(self.0.load(&get_file_name(node))?.unwrap_or_default())
    }

    /// Durable, since a BMC's request outlives this host's power failure.
    pub(crate) fn save(&self, node: &str, state: &NodeState) -> io::Result<()> {
        if state.is_empty() {
            self.0.remove(&get_file_name(node));
            return Ok(());
        }
        self.0.save_durably(&get_file_name(node), state)
    }
}
