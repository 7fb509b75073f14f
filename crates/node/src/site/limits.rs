//! The limits that `gpupower limit set` stores.

use std::collections::BTreeMap;
use std::{fmt, io};

use gpupower_base::Milliwatts;
use gpupower_base::store::{LockGuard, Store};
use gpupower_profiles::Power;
use jiff::Timestamp;
use jiff::fmt::serde::timestamp::millisecond;
use serde::{Deserialize, Serialize};

use super::name::LimitName;
use crate::node::Node;

const FILE_NAME: &str = "limit.json";

/// The mirror under /run does not outlive a reboot, and a limit must.
const BACKUP_NAME: &str = "limit.backup";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum LimitValue {
    PerGpu(Power),
    /// For the node's GPUs together, with each UUID's share.
    Total(Milliwatts, BTreeMap<String, Milliwatts>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SiteLimit {
    /// Absent for `LimitName::default()`, which is what a limit from release 0.1.0 has.
    #[serde(default, skip_serializing_if = "LimitName::is_default")]
    pub name: LimitName,
    pub value: LimitValue,
    /// When it was set.
    #[serde(with = "millisecond::required")]
    pub since: Timestamp,
    /// Only a scheduled limit has one, so a clock that steps back suspends no other.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[serde(with = "millisecond::optional")]
    pub start: Option<Timestamp>,
    #[serde(with = "millisecond::optional")]
    pub until: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
struct LimitFile {
    limits: Vec<SiteLimit>,
}

/// Held while the limits are read, changed and written.
pub fn lock_site_limits(node: &Node) -> io::Result<LockGuard> {
    node.store.lock("site-limit", node.get_lock_deadline())
}

impl SiteLimit {
    /// In the order in which they were set. One that has ended is kept while GPUs ramp up from it.
    pub fn load_all(store: &Store) -> io::Result<Vec<Self>> {
        Ok(store
            .load::<LimitFile>(FILE_NAME)?
            .map_or(Vec::new(), |file| file.limits))
    }

    /// The limits as they were last saved, for when `load_all` fails.
    pub(super) fn load_backup(store: &Store) -> Option<Vec<Self>> {
        Some(store.load::<LimitFile>(BACKUP_NAME).ok()??.limits)
    }

    pub fn save_all(store: &Store, limits: Vec<Self>) -> io::Result<()> {
        if Self::load_all(store).is_err() {
            // Copied, not moved: the node must not be without the file if this process is killed.
            let _ = std::fs::copy(store.path(FILE_NAME), store.path("limit.unreadable"));
        }
        if limits.is_empty() {
            store.remove(FILE_NAME);
            store.remove(BACKUP_NAME);
            return store.flush("locks");
        }
        let file = LimitFile { limits };
        store.save_durably(FILE_NAME, &file)?;
        store.save_durably(BACKUP_NAME, &file)
    }

    /// Makes the backup of limits that release 0.1.0 stored without one.
    pub(crate) fn create_missing_backup(store: &Store) -> io::Result<()> {
        match Self::load_all(store)? {
            limits if limits.is_empty() || store.exists(BACKUP_NAME) => Ok(()),
            limits => store.save_durably(BACKUP_NAME, &LimitFile { limits }),
        }
    }

    pub fn has_begun_at(&self, time: Timestamp) -> bool {
        self.start.is_none_or(|start| start <= time)
    }

    pub fn has_ended_at(&self, time: Timestamp) -> bool {
        self.until.is_some_and(|until| until <= time)
    }
}

impl LimitValue {
    pub(crate) fn get_power_for_gpu(&self, uuid: &str) -> Option<Power> {
        match self {
            Self::PerGpu(power) => Some(*power),
            // A GPU that was installed after the limit was set gets the smallest share.
            Self::Total(_, shares) => shares
                .get(uuid)
                .or(shares.values().min())
                .copied()
                .map(Power::Absolute),
        }
    }
}

impl fmt::Display for LimitValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PerGpu(power) => write!(f, "{power} per GPU"),
            Self::Total(total, _) => write!(f, "{} in total", Power::Absolute(*total)),
        }
    }
}
