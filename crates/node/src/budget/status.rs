//! What the coordinator publishes after each rebalancing.

use std::io::{self, ErrorKind};

use gpupower_base::store::Store;
use gpupower_budget::Summary;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

const PRIVATE_FILE: &str = "budget/status.json";

/// Readable by all, and so without the jobs under `PrivateData=jobs`.
const PUBLIC_FILE: &str = "budget.json";

/// Several rebalancings, each of which may wait for nodes that have just died.
const MAX_AGE: SignedDuration = SignedDuration::from_secs(60);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ScheduledBudget {
    pub budget_w: f64,
    pub start: Timestamp,
    pub end: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BudgetStatus {
    pub coordinator: String,
    pub partitions: Vec<String>,
    /// `None` before the first scheduled budget starts, and while the nodes are released.
    pub budget_w: Option<f64>,
    /// The sum of the limits is known to be within the budget.
    pub in_force: bool,
    /// Empty once the budget has been cleared or has ended.
    pub schedule: Vec<ScheduledBudget>,
    pub updated: Timestamp,
    /// Of the settings that it reflects.
    pub revision: u64,
    #[serde(flatten)]
    pub summary: Summary,
}

impl BudgetStatus {
    /// `None` on a host that coordinates no budget.
    pub fn load(store: &Store) -> io::Result<Option<Self>> {
        match store.load(PRIVATE_FILE) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => store.load(PUBLIC_FILE),
            result => result,
        }
    }

    pub fn is_stale(&self, now: Timestamp) -> bool {
        now.duration_since(self.updated) > MAX_AGE
    }

    pub(super) fn save(mut self, store: &Store, hides_jobs: bool) -> io::Result<()> {
        store.save_durably(PRIVATE_FILE, &self)?;
        self.summary.jobs.retain(|_| !hides_jobs);
        store.save_durably(PUBLIC_FILE, &self)
    }

    pub(super) fn remove(store: &Store) {
        store.remove(PRIVATE_FILE);
        store.remove(PUBLIC_FILE);
    }
}
