//! The node's share of a cluster budget, as the coordinator granted it.

use std::io;

use gpupower_base::store::{LockGuard, Store};
use gpupower_base::time::get_current_time;
use gpupower_budget::{Grant, Version};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::node::Node;

const FILE_NAME: &str = "allocation.json";
const BACKUP_NAME: &str = "allocation.backup";

/// It outlives reboots and an absent coordinator. A released one is kept for its version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub grant: Grant,
    /// When the node was released. `grant` keeps the last limits, for GPUs to ramp up from.
    pub until: Option<Timestamp>,
}

impl Allocation {
    /// Held while the allocation is changed, applied and read back.
    pub(crate) fn lock(node: &Node) -> io::Result<LockGuard> {
        node.store.lock("allocation", node.get_lock_deadline())
    }

    pub fn load(store: &Store) -> io::Result<Option<Self>> {
        let load_backup = |error| {
            store
                .load(BACKUP_NAME)
                .ok()
                .flatten()
                .map(Some)
                .ok_or(error)
        };
        store.load(FILE_NAME).or_else(load_backup)
    }

    fn save(&self, store: &Store) -> io::Result<()> {
        store.save_durably(FILE_NAME, self)?;
        store.save_durably(BACKUP_NAME, self)
    }

    /// Stores `grant` unless the node has a later one. The caller holds the lock.
    pub(crate) fn store_grant(store: &Store, grant: Grant) -> io::Result<()> {
        let stored = Self::load(store).ok().flatten();
        if !grant.supersedes(stored.as_ref().map(|stored| &stored.grant)) {
            return Ok(());
        }
        match stored.filter(|_| grant.limits.is_none()) {
            Some(stored) => stored.release(grant.version).save(store),
            None => Self { grant, until: None }.save(store),
        }
    }

    fn release(mut self, version: Version) -> Self {
        self.grant.version = version;
        self.until.get_or_insert_with(get_current_time);
        self
    }

    /// Ends the allocation without a ramp, and returns whether there was one. A coordinator that is
    /// still running sends another.
    pub(crate) fn remove_limits(node: &Node) -> io::Result<bool> {
        let _lock = Self::lock(node)?;
        let version = match Self::load(&node.store) {
            Ok(Some(stored)) if stored.grant.limits.is_some() => stored.grant.version,
            Ok(_) => return Ok(false),
            Err(_) => Version::default(),
        };
        let grant = Grant {
            version,
            limits: None,
        };
        Self { grant, until: None }.save(&node.store).map(|()| true)
    }

    pub fn is_active_at(&self, time: Timestamp) -> bool {
        self.grant.limits.is_some() && self.until.is_none_or(|until| time < until)
    }
}
