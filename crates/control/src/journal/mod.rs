//! The journal: one file for each GPU that gpupower has claimed or changed in this boot.

mod entry;
mod format;

use std::io;
use std::time::Instant;

use gpupower_base::store::{LockGuard, Store};
use gpupower_device::GpuRef;

pub use self::entry::{Claim, JournalEntry, SettingState, TuningOverride};
use crate::error::ControlError;

fn get_file_name(store: &Store, uuid: &str) -> String {
    format!("{}/{}.json", store.boot_id, uuid.replace('/', "_"))
}

fn load_entry(store: &Store, gpu: &GpuRef) -> io::Result<JournalEntry> {
    let name = get_file_name(store, &gpu.uuid);
    match store.load::<JournalEntry>(&name)? {
        Some(entry) if get_file_name(store, &entry.gpu.uuid) == name => Ok(entry),
        Some(entry) => Err(io::Error::other(format!(
            "{name} holds the entry of {}",
            entry.gpu.uuid
        ))),
        None => Ok(JournalEntry {
            gpu: gpu.clone(),
            ..JournalEntry::default()
        }),
    }
}

impl JournalEntry {
    /// Takes no lock, so the result must not decide what is written.
    pub fn load(store: &Store, gpu: &GpuRef) -> Self {
        load_entry(store, gpu)
            .inspect_err(|error| log::error!("{error}"))
            .unwrap_or_else(|_| Self::with_lost_baseline(gpu))
    }

    pub fn load_all(store: &Store) -> Vec<Self> {
        let uuids = store.list(&store.boot_id).into_iter();
        uuids
            .map(|uuid| Self::load(store, &GpuRef { uuid, index: 0 }))
            .collect()
    }
}

/// A GPU's entry, locked against other gpupower processes.
pub struct LockedJournalEntry<'a> {
    pub entry: JournalEntry,
    /// `None` while the file is one that could not be read.
    saved: Option<JournalEntry>,
    store: &'a Store,
    _guard: LockGuard,
}

impl<'a> LockedJournalEntry<'a> {
    pub fn open(store: &'a Store, gpu: &GpuRef, deadline: Instant) -> Result<Self, ControlError> {
        let guard = store
            .lock(&gpu.uuid, deadline)
            .map_err(ControlError::JournalLock)?;
        let saved = load_entry(store, gpu)
            .inspect_err(|error| log::error!("{error}"))
            .ok();
        let entry = saved
            .clone()
            .unwrap_or_else(|| JournalEntry::with_lost_baseline(gpu));
        Ok(Self {
            entry: JournalEntry {
                gpu: gpu.clone(),
                ..entry
            },
            saved,
            store,
            _guard: guard,
        })
    }

    pub fn save(&mut self) -> io::Result<()> {
        let name = get_file_name(self.store, &self.entry.gpu.uuid);
        match &self.saved {
            // The unreadable file stays in place, and keeps marking the baseline as lost.
            None if self.entry.is_baseline_lost => return Ok(()),
            // Copied, not moved: the GPU must not be without an entry if this process is killed.
            None => drop(std::fs::copy(
                self.store.path(&name),
                self.store.path(&name).with_extension("unreadable"),
            )),
            Some(saved) if *saved == self.entry => return Ok(()),
            Some(_) => {}
        }
        if self.entry.is_blank() {
            self.store.remove(&name);
        } else {
            self.store.save(&name, &self.entry)?;
        }
        self.saved = Some(self.entry.clone());
        Ok(())
    }
}
