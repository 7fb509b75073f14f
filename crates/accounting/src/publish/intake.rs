//! The records that a publisher holds: its own spool's, and those that other nodes have sent.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use gpupower_slurm::Slurm;
use jiff::{SignedDuration, Timestamp};

use super::collection::{Collection, Origin};
use super::message::{EntryId, Submission};
use crate::spool::{Spool, SpoolEntry};

/// For an entry whose row the database, although it answers, does not have.
const MAX_ENTRY_AGE: SignedDuration = SignedDuration::from_hours(30 * 24);

/// A job ID and a node list.
pub(super) type CollectionKey = (u32, Option<String>);

struct LocalEntry {
    key: CollectionKey,
    id: EntryId,
    enqueued_at: Timestamp,
    is_spooled: bool,
}

pub(super) struct Intake<'a> {
    spool: Spool<'a>,
    /// The newest entry's, since it knows best how this node is named and where Slurm is today.
    pub local_node: String,
    pub slurm: Slurm,
    pub collections: BTreeMap<CollectionKey, Collection>,
    /// By name.
    local_entries: BTreeMap<String, LocalEntry>,
}

impl<'a> Intake<'a> {
    pub fn new(spool: Spool<'a>, local_node: String, slurm: Slurm) -> Self {
        Self {
            spool,
            local_node,
            slurm,
            collections: BTreeMap::new(),
            local_entries: BTreeMap::new(),
        }
    }

    /// Loads new entries, forgets deleted ones, and discards the oldest beyond `max_entries`.
    pub fn scan_spool(&mut self, max_entries: usize) {
        let mut names = self.spool.list_entries();
        for name in names.drain(..names.len().saturating_sub(max_entries)) {
            self.discard_entry(
                &name,
                &format!("the spool exceeds spool_max_parts = {max_entries}"),
            );
        }
        let present: BTreeSet<&String> = names.iter().collect();
        let deleted = self
            .local_entries
            .iter()
            .filter(|(name, entry)| entry.is_spooled && !present.contains(name));
        let deleted: Vec<String> = deleted.map(|(name, _)| name.clone()).collect();
        deleted
            .iter()
            .for_each(|name| self.remove_local_entry(name));
        for name in names {
            if !self.local_entries.contains_key(&name) {
                self.load_entry(name);
            }
        }
    }

    fn load_entry(&mut self, name: String) {
        match self.spool.load_entry(&name) {
            Ok(Some(entry)) => {
                let _ = self.spool.flush_entry(&name);
                self.add_local_entry(name, entry, true);
            }
            Ok(None) => self.spool.remove_entry(&name),
            Err(error) => {
                log::error!("cannot read spool entry {name}: {error}");
                let _ = self.spool.quarantine_entry(&name);
            }
        }
    }

    pub fn add_local_entry(&mut self, name: String, entry: SpoolEntry, is_spooled: bool) {
        (self.local_node, self.slurm) = (entry.record.node.clone(), entry.slurm);
        let submission = Submission {
            name: name.clone(),
            run: entry.run,
            record: entry.record,
        };
        let local_entry = LocalEntry {
            key: (submission.record.job, entry.node_list),
            id: submission.get_id(),
            enqueued_at: entry.enqueued_at,
            is_spooled,
        };
        let collection = self.get_collection(local_entry.key.clone());
        collection.add_record(submission, Origin::Local, Instant::now());
        collection.saved_comment = collection.saved_comment.take().or(entry.saved_comment);
        self.local_entries.insert(name, local_entry);
    }

    pub fn add_submission(&mut self, sender: &str, node_list: &str, submission: Submission) {
        let is_direct = submission.record.node == sender;
        let origin = if is_direct {
            Origin::Direct
        } else {
            Origin::Relayed
        };
        let collection = self.get_collection((submission.record.job, Some(node_list.to_owned())));
        collection.add_record(submission, origin, Instant::now());
    }

    fn get_collection(&mut self, key: CollectionKey) -> &mut Collection {
        let create = |key: &CollectionKey| {
            Collection::new(key.0, key.1.clone(), &self.local_node, Instant::now())
        };
        self.collections.entry(key).or_insert_with_key(create)
    }

    pub fn list_job_collections(&mut self, job: u32) -> impl Iterator<Item = &mut Collection> {
        let collections = self.collections.range_mut((job, None)..).map(|(_, c)| c);
        collections.take_while(move |collection| collection.job == job)
    }

    /// Moves the records of `job` that lack a node list, all of which are local, to `node_list`.
    pub fn set_node_list(&mut self, job: u32, node_list: String) {
        let Some(unresolved) = self.collections.remove(&(job, None)) else {
            return;
        };
        let key = (job, Some(node_list));
        for ((_, name), pending) in unresolved.records {
            self.local_entries
                .entry(name)
                .and_modify(|entry| entry.key = key.clone());
            let collection = self.get_collection(key.clone());
            collection.add_record(pending.submission, Origin::Local, Instant::now());
        }
    }

    /// Removes entries that the total includes, and returns those of other nodes.
    pub fn remove_stored_entries(&mut self, job: u32, mut entries: Vec<EntryId>) -> Vec<EntryId> {
        entries.retain(|id| {
            let is_local = self
                .local_entries
                .get(&id.1)
                .is_some_and(|entry| entry.id == *id);
            if is_local {
                self.remove_local_entry(&id.1);
            }
            for collection in self.list_job_collections(job) {
                collection.records.remove(id);
            }
            !is_local
        });
        entries
    }

    /// Call it after slurmdbd has answered and the collection could not be written.
    pub fn discard_expired_entries(&mut self, key: &CollectionKey) {
        let is_expired = |name: &&String| {
            let entry = self
                .local_entries
                .get(*name)
                .filter(|entry| entry.key == *key);
            entry.is_some_and(|entry| {
                Timestamp::now().duration_since(entry.enqueued_at) > MAX_ENTRY_AGE
            })
        };
        let ids = self
            .collections
            .get(key)
            .into_iter()
            .flat_map(|c| c.records.keys());
        let names: Vec<String> = ids
            .map(|(_, name)| name)
            .filter(is_expired)
            .cloned()
            .collect();
        for name in names {
            self.discard_entry(
                &name,
                &format!("job {} has no writable row after 30 days", key.0),
            );
        }
    }

    fn discard_entry(&mut self, name: &str, reason: &str) {
        let entry = self.spool.load_entry(name).ok().flatten();
        let record = entry.map_or(String::new(), |entry| entry.record.to_string());
        log::error!("discarding spool entry {name}: {reason}: {record}");
        self.remove_local_entry(name);
    }

    fn remove_local_entry(&mut self, name: &str) {
        self.spool.remove_entry(name);
        if let Some(entry) = self.local_entries.remove(name)
            && let Some(collection) = self.collections.get_mut(&entry.key)
        {
            collection.records.remove(&entry.id);
        }
    }

    /// A collection whose routing task is running stays, so that the task's result finds it.
    pub fn remove_empty_collections(&mut self) {
        self.collections
            .retain(|_, c| c.is_routing || !c.records.is_empty());
    }
}
