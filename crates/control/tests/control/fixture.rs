//! One fake GPU with a temporary journal.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpupower_base::store::Store;
use gpupower_base::{ClockRange, Megahertz, Milliwatts, SettingValue, Target};
use gpupower_control::{
    Claim, ConvergeTrigger, JournalEntry, LockedJournalEntry, SitePolicy, converge,
    release_persistence,
};
use gpupower_device::Device;
use gpupower_device::fake::{FakeBackend, FakeDevice};
use jiff::Timestamp;
use tempfile::TempDir;

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub fn build_limit(watts: u64) -> SettingValue {
    SettingValue::PowerLimit(Milliwatts::from_watts(watts))
}

pub fn build_clock_range(max_mhz: u32) -> ClockRange {
    ClockRange {
        min: Megahertz(345),
        max: Megahertz(max_mhz),
    }
}

pub fn build_lock(max_mhz: u32) -> SettingValue {
    SettingValue::GpuClock(Some(build_clock_range(max_mhz)))
}

pub fn build_profiles(ids: &[u8]) -> SettingValue {
    SettingValue::WorkloadProfiles(ids.to_vec().into())
}

/// The claim of job 1.
pub fn build_claim(values: &[SettingValue]) -> Claim {
    let settings = values.iter().copied().collect();
    Claim {
        job: 1,
        target: Target {
            settings,
            ..Target::default()
        },
        ..Claim::default()
    }
}

pub struct TestGpu {
    pub fake: Arc<FakeDevice>,
    pub policy: SitePolicy,
    pub store: Store,
    _directory: TempDir,
}

impl TestGpu {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        Self {
            fake: FakeDevice::new(0),
            policy: SitePolicy::default(),
            // A store that is opened before its directory exists has no mirror under /run.
            store: Store::open_read_only(&directory.path().join("state")),
            _directory: directory,
        }
    }

    /// Converges as a new process would, and returns a line for each write, drift, note and failure.
    pub fn converge(
        &self,
        trigger: ConvergeTrigger,
        edit_claims: impl FnOnce(&mut Vec<Claim>),
    ) -> String {
        let session = FakeBackend::open_session(std::slice::from_ref(&self.fake), CALL_TIMEOUT);
        let device = session.open_device(0).unwrap();
        let mut journal =
            LockedJournalEntry::open(&self.store, device.get_ref(), Instant::now()).unwrap();
        let report = converge(
            &*device,
            &mut journal,
            &self.policy,
            NOW,
            trigger,
            edit_claims,
        );
        release_persistence(&*device, &mut journal).unwrap();
        let mut text = self.fake.take_writes();
        text.extend(report.drift.iter().map(|drift| format!("drift: {drift}\n")));
        text.extend(report.notes.iter().map(|note| format!("note: {note}\n")));
        text.extend(
            report
                .failures
                .iter()
                .map(|error| format!("failure: {error}\n")),
        );
        text
    }

    pub fn add_claim(&self, claim: Claim) -> String {
        self.converge(ConvergeTrigger::Edit, |claims| claims.push(claim))
    }

    pub fn remove_last_claim(&self) -> String {
        self.converge(ConvergeTrigger::Edit, |claims| {
            claims.pop();
        })
    }

    pub fn repair_drift(&self) -> String {
        self.converge(ConvergeTrigger::Periodic, |_| {})
    }

    pub fn load_entry(&self) -> JournalEntry {
        JournalEntry::load(&self.store, self.fake.get_ref())
    }

    pub fn get_journal_path(&self) -> PathBuf {
        self.store
            .path(&format!("{}/GPU-fake-0.json", self.store.boot_id))
    }
}
