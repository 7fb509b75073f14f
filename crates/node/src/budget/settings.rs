//! What the commands store for the coordinator, on its host.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_base::store::{LockGuard, Store};
use gpupower_budget::{Ledger, Member, NodeReport, Schedule};
use gpupower_config::Config;
use gpupower_slurm::Slurm;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::node::Node;

const SETTINGS_FILE: &str = "budget/settings.json";

/// Only the coordinator writes it.
pub(super) const LEDGER_FILE: &str = "budget/ledger.json";

/// A scheduled decrease is applied this early, so that it is in force at its start.
const LEAD_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Settings {
    /// Every command raises it.
    pub revision: u64,
    /// A ledger of an earlier epoch is discarded.
    pub epoch: u64,
    pub coordinator: String,
    pub partitions: Vec<String>,
    /// Once no entry remains, the nodes are released and the coordinator exits.
    pub schedule: Schedule,
    pub slurm: Slurm,
    /// The `gpupower` executable, which runs the coordinator.
    pub program: PathBuf,
    /// Empty unless a command has just queried them.
    pub members: BTreeMap<String, Member>,
    /// What the command learned from nodes that were not in the ledger; `None` for a silent one.
    pub survey: BTreeMap<String, Option<NodeReport>>,
}

impl Settings {
    /// Held while the settings are read, changed and written.
    pub fn lock(node: &Node) -> io::Result<LockGuard> {
        node.store.lock(SETTINGS_FILE, node.get_lock_deadline())
    }

    pub fn exists(store: &Store) -> bool {
        store.exists(SETTINGS_FILE)
    }

    pub fn load(store: &Store) -> io::Result<Option<Self>> {
        store.load(SETTINGS_FILE)
    }

    /// Cheaper than `load`.
    pub fn read_modification_time(store: &Store) -> Option<std::time::SystemTime> {
        store
            .path(SETTINGS_FILE)
            .metadata()
            .and_then(|metadata| metadata.modified())
            .ok()
    }

    pub fn save(&self, store: &Store) -> io::Result<()> {
        store.save_durably(SETTINGS_FILE, self)
    }

    pub fn remove(store: &Store) {
        store.remove(SETTINGS_FILE);
        store.remove(LEDGER_FILE);
    }

    pub fn has_ended(&self, now: Timestamp) -> bool {
        self.schedule.list_remaining(now).is_empty()
    }

    /// The lowest of the schedule and the open windows. `None` before the first entry starts.
    pub fn compute_total(&self, config: &Config, now: Timestamp) -> Option<Milliwatts> {
        let compute_at = |time| {
            let scheduled = self.schedule.get_total(time)?;
            Some(config.window_budgets(time).fold(scheduled, Milliwatts::min))
        };
        [now, now + LEAD_TIME]
            .into_iter()
            .filter_map(compute_at)
            .min()
    }

    /// The stored ledger. Without one, a new one, in which every node counts at its maximum.
    pub fn load_ledger(&self, store: &Store, now: Timestamp) -> Ledger {
        let epoch = match store.load::<Ledger>(LEDGER_FILE) {
            Ok(Some(ledger)) if ledger.get_epoch() >= self.epoch => return ledger,
            Ok(_) if !self.survey.is_empty() => self.epoch,
            // Nodes may hold sequence numbers of the lost ledger.
            result => {
                let cause = result
                    .err()
                    .map_or(format!("{LEDGER_FILE} is missing"), |error| {
                        error.to_string()
                    });
                log::warn!("{cause}; the budget's nodes count at their maximum until they answer");
                get_next_epoch(self.epoch, now)
            }
        };
        Ledger::new(self.coordinator.clone(), epoch)
    }

    pub fn add_survey_to(&self, ledger: &mut Ledger) {
        if !self.members.is_empty() {
            ledger.set_members(&self.members);
        }
        for (name, report) in &self.survey {
            ledger.record_reply(name, report.clone());
        }
    }
}

/// Above `epoch`, and by the clock above the epochs on nodes that did not answer.
pub(super) fn get_next_epoch(epoch: u64, now: Timestamp) -> u64 {
    epoch
        .saturating_add(1)
        .max(now.as_millisecond().unsigned_abs())
}
