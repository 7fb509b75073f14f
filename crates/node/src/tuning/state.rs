//! What the tuner stores for each job and GPU, and what others read from it.

use std::fmt;
use std::io;

use gpupower_autotune::{Account, ControllerState, GpuResult, Setting, TuningSummary};
use gpupower_base::Milliwatts;
use gpupower_base::store::Store;
use gpupower_control::{Claim, JournalEntry};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

const DIRECTORY: &str = "tuning";
/// A tuner that has not written for this long is not running.
const MAX_STATE_AGE: SignedDuration = SignedDuration::from_secs(20);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct GpuTuningFile {
    /// The accounts of the claims that may become active again.
    pub claims: Vec<ClaimAccount>,
    /// The combined result of the others.
    pub closed: Option<GpuResult>,
    pub progress: Option<Progress>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ClaimAccount {
    pub step: Option<u32>,
    pub account: Account,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub(super) struct Progress {
    pub state: ControllerState,
    pub setting: Setting,
    pub baseline_power: Option<Milliwatts>,
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")]
    pub time: Timestamp,
}

fn get_file_name(job: u32, uuid: &str) -> String {
    format!("{DIRECTORY}/{job}_{}.json", uuid.replace('/', "_"))
}

fn list_file_names(store: &Store, job: u32) -> impl Iterator<Item = String> {
    let prefix = format!("{job}_");
    let stems = store
        .list(DIRECTORY)
        .into_iter()
        .filter(move |stem| stem.starts_with(&prefix));
    stems.map(|stem| format!("{DIRECTORY}/{stem}.json"))
}

impl GpuTuningFile {
    fn load(store: &Store, job: u32, uuid: &str) -> io::Result<Self> {
        Ok(store.load(&get_file_name(job, uuid))?.unwrap_or_default())
    }

    /// An empty account is safe: it keeps the bound from now on.
    pub fn load_or_quarantine(store: &Store, job: u32, uuid: &str) -> Self {
        Self::load(store, job, uuid).unwrap_or_else(|error| {
            log::warn!("{error}");
            let _ = store.quarantine(&get_file_name(job, uuid));
            Self::default()
        })
    }

    /// The caller holds the GPU's journal lock and has seen the job's claim, so this cannot
    /// follow `remove_job_state`.
    pub fn save(&self, store: &Store, job: u32, uuid: &str) -> io::Result<()> {
        store.save(&get_file_name(job, uuid), self)
    }

    /// Moves the accounts for which `is_open` is false into `closed`.
    pub fn close_accounts(&mut self, is_open: impl Fn(&ClaimAccount) -> bool) {
        let ended = self.claims.extract_if(.., |claim| !is_open(claim));
        let results = ended.map(|claim| claim.account.get_result());
        self.closed = self
            .closed
            .into_iter()
            .chain(results)
            .reduce(GpuResult::append);
    }

    fn into_result(mut self) -> Option<GpuResult> {
        self.close_accounts(|_| false);
        self.closed
    }
}

/// The estimates for `job`'s GPUs on this node, after it has run for `run_time_ms`. `None` if it
/// was not tuned, or if any of its files is unreadable.
pub fn read_job_summary(store: &Store, job: u32, run_time_ms: u64) -> Option<TuningSummary> {
    let files = list_file_names(store, job).map(|name| store.load::<GpuTuningFile>(&name));
    let files: Vec<_> = files
        .collect::<io::Result<_>>()
        .inspect_err(|error| log::warn!("{error}"))
        .ok()?;
    let results = files
        .into_iter()
        .flatten()
        .filter_map(GpuTuningFile::into_result);
    let summaries = results.map(|result| result.summarize(run_time_ms as f64 / 1000.0));
    summaries.reduce(TuningSummary::merge)
}

/// Call it once `job` has no claims.
pub fn remove_job_state(store: &Store, job: u32) {
    list_file_names(store, job).for_each(|name| store.remove(&name));
}

/// The controller of one GPU, and its estimates so far.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TuningStatus {
    pub state: TuningState,
    pub setting: Setting,
    pub estimate: TuningSummary,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TuningState {
    Idle,
    Measuring,
    Tuning,
    /// No tuner is at work on the GPU.
    Stopped,
}

impl fmt::Display for TuningState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

fn load_tuned_claim<'a>(
    store: &Store,
    entry: &'a JournalEntry,
) -> Option<(&'a Claim, GpuTuningFile)> {
    let claim = entry
        .find_active_claim()
        .filter(|claim| claim.target.max_slowdown.is_some())?;
    let file = GpuTuningFile::load(store, claim.job, &entry.gpu.uuid).ok()?;
    Some((claim, file))
}

/// What the GPU would draw without the tuner. `None` unless a tuner has measured its present load.
///
/// A power limit that followed the tuned draw would lower the tuner's baseline with each step, and
/// so slow the job beyond its bound.
pub fn read_baseline_power(store: &Store, entry: &JournalEntry) -> Option<Milliwatts> {
    let progress = load_tuned_claim(store, entry)?.1.progress?;
    let age = Timestamp::now().duration_since(progress.time);
    progress.baseline_power.filter(|_| age <= MAX_STATE_AGE)
}

/// `None` unless the GPU's active claim is being tuned.
pub fn read_gpu_status(store: &Store, entry: &JournalEntry) -> Option<TuningStatus> {
    let (claim, file) = load_tuned_claim(store, entry)?;
    let (progress, now) = (file.progress?, Timestamp::now());
    let is_applied = claim.tuning.is_some_and(|tuning| tuning.expires_at > now);
    Some(TuningStatus {
        state: match progress.state {
            _ if now.duration_since(progress.time) > MAX_STATE_AGE => TuningState::Stopped,
            ControllerState::Idle => TuningState::Idle,
            ControllerState::Measuring => TuningState::Measuring,
            ControllerState::Tuning => TuningState::Tuning,
        },
        setting: if is_applied {
            progress.setting
        } else {
            Setting::Baseline
        },
        estimate: file.into_result()?.summarize(0.0),
    })
}
