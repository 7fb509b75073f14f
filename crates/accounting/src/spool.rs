//! Node records that wait on their node until the run's total includes them.

use std::io;

use gpupower_base::store::Store;
use gpupower_slurm::{JobEnv, Slurm, hostlist};
use jiff::Timestamp;
use jiff::fmt::serde::timestamp::second::required as unix_seconds;
use serde::{Deserialize, Serialize};

use crate::record::NodeRecord;

const DIRECTORY: &str = "spool";

/// A node's spool directory.
#[derive(Clone, Copy)]
pub struct Spool<'a> {
    store: &'a Store,
}

#[derive(Serialize, Deserialize)]
struct SpoolFile<Entry> {
    #[serde(rename = "parcel")]
    entry: Entry,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SpoolEntry {
    #[serde(rename = "part")]
    pub record: NodeRecord,
    pub slurm: Slurm,
    #[serde(flatten)]
    pub run: RunIdentity,
    /// On the node's clock.
    #[serde(rename = "ended", with = "unix_seconds")]
    pub enqueued_at: Timestamp,
    /// The run's nodes. Without it the publisher reads them from the run's row.
    pub node_list: Option<String>,
    /// Only release 0.1.0 sets it.
    #[serde(rename = "loan")]
    pub saved_comment: Option<SavedComment>,
}

/// What distinguishes a run from the others with its job ID.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RunIdentity {
    pub uid: u32,
    /// Slurm's restart count at the prolog.
    pub restarts: u32,
    #[serde(rename = "started", with = "unix_seconds")]
    pub started_at: Timestamp,
    /// Before 23.02 a prolog is not told the start time, so `started_at` is on the node's clock.
    pub by_node_clock: bool,
}

/// Another tool's comment, which a node record has replaced and which must be written back.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedComment {
    pub row: u64,
    pub field: String,
    pub text: String,
}

impl SpoolEntry {
    /// `env` and `prolog_time` are those of the run's prolog on this node.
    pub fn new(record: NodeRecord, env: &JobEnv, slurm: Slurm, prolog_time: Timestamp) -> Self {
        let start_time = env.start_time.map(Timestamp::from_second);
        let start_time = start_time.and_then(Result::ok);
        let is_complete = |list: &String| {
            let names = hostlist::expand(list).unwrap_or_default();
            Some(names.len() as u32) == env.nodes && names.contains(&record.node)
        };
        Self {
            slurm,
            run: RunIdentity {
                uid: env.uid,
                restarts: env.restarts.unwrap_or(0),
                started_at: start_time.unwrap_or(prolog_time),
                by_node_clock: start_time.is_none(),
            },
            enqueued_at: Timestamp::now(),
            node_list: match env.nodes {
                Some(1) => Some(record.node.clone()),
                _ => env.node_list.clone().filter(is_complete),
            },
            saved_comment: None,
            record,
        }
    }

    /// Unique on the node, and sorts by age.
    pub fn name(&self) -> String {
        let (job, duration_ms) = (self.record.job, self.record.duration_ms);
        let (enqueued_at, restarts) = (self.enqueued_at.as_second(), self.run.restarts);
        format!("{enqueued_at:011}-{job}-{restarts}-{duration_ms}")
    }
}

fn format_file_name(name: &str) -> String {
    format!("{DIRECTORY}/{name}.json")
}

impl<'a> Spool<'a> {
    pub fn new(store: &'a Store) -> Self {
        Self { store }
    }

    /// The entries' names, oldest first.
    pub fn list_entries(&self) -> Vec<String> {
        self.store.list(DIRECTORY)
    }

    pub fn contains_entry(&self, name: &str) -> bool {
        self.store.exists(&format_file_name(name))
    }

    /// Overwrites `job_file` with `entry` and moves it to the spool. That needs no free space, and
    /// a crash can neither lose nor duplicate the entry.
    pub fn enqueue(&self, entry: &SpoolEntry, job_file: &str) -> io::Result<()> {
        self.store.save(job_file, &SpoolFile { entry })?;
        self.store.create_directory(DIRECTORY)?;
        self.store
            .rename(job_file, &format_file_name(&entry.name()))
    }

    pub fn load_entry(&self, name: &str) -> io::Result<Option<SpoolEntry>> {
        let file = self.store.load(&format_file_name(name))?;
        Ok(file.map(|SpoolFile { entry }| entry))
    }

    /// `enqueue` does not wait for the disk, so that the epilog does not.
    pub(crate) fn flush_entry(&self, name: &str) -> io::Result<()> {
        self.store.flush(&format_file_name(name))
    }

    pub(crate) fn remove_entry(&self, name: &str) {
        self.store.remove(&format_file_name(name));
    }

    /// Renames an unreadable entry, so that an administrator can inspect it.
    pub(crate) fn quarantine_entry(&self, name: &str) -> io::Result<()> {
        let new_name = format!("{DIRECTORY}/{name}.unreadable");
        self.store.rename(&format_file_name(name), &new_name)
    }
}
