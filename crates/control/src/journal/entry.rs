//! One GPU's claims, its baseline, and every value that gpupower may have written.

use std::collections::BTreeMap;

use gpupower_base::{
    ClockRange, GpuSettings, Millijoules, Milliwatts, SettingKind, SettingValue, Status, Target,
};
use gpupower_device::GpuRef;
use jiff::Timestamp;
use jiff::fmt::serde::timestamp::millisecond;
use serde::{Deserialize, Serialize};

/// A job's or a step's hold on a GPU.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Claim {
    pub job: u32,
    /// `None` for the job's own claim.
    pub step: Option<u32>,
    pub target: Target,
    /// A ramp keeps the GPU at its minimum power limit until then.
    #[serde(rename = "held_until", with = "millisecond::optional")]
    pub ramp_until: Option<Timestamp>,
    /// What has happened to the claim, for its record.
    pub status: Status,
    /// The lowest site limit that held the claim down.
    pub site_limit: Option<Milliwatts>,
    /// The start of the present period under a site limit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limited_since: Option<Timestamp>,
    /// The sum of the earlier periods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limited_ms: Option<u64>,
    /// The profile is required, so the claim does not yield to another program's change.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_required: bool,
    /// A site prolog runs after gpupower's, and the job's first step has not started yet.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_site_prolog: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tuning: Option<TuningOverride>,
    /// Under admission, the power above the GPU's minimum limit that the job's license covers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license_share: Option<Milliwatts>,
}

/// The online controller's present setting. It can only lower a claim's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TuningOverride {
    pub limit: Option<Milliwatts>,
    pub gpu_clock: Option<ClockRange>,
    /// The override ends when the planned power limit rises above this, since it was chosen for
    /// the slower clock under that limit.
    pub max_baseline_limit: Option<Milliwatts>,
    #[serde(with = "millisecond::required")]
    pub expires_at: Timestamp,
}

/// A setting that gpupower manages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SettingState {
    /// What a restore returns to. For a write-only lock this is "unlocked", which stands for the
    /// site's lock.
    pub baseline: SettingValue,
    /// One value once it is known; during a write, every value that the write may leave. Any other
    /// value on the GPU is another program's. Empty for a lock whose state is unknown.
    pub possible_values: Vec<SettingValue>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JournalEntry {
    pub gpu: GpuRef,
    pub claims: Vec<Claim>,
    pub settings: BTreeMap<SettingKind, SettingState>,
    pub enabled_persistence: bool,
    /// With `driver_instance`, the evidence that the driver has been reloaded.
    pub energy_counter: Option<Millijoules>,
    pub driver_instance: Option<u64>,
    /// When a site limit, a ramp or a tuning override ends.
    pub next_change: Option<Timestamp>,
    /// Both copies of the entry were unreadable, so the GPU's present values may be stale ones.
    pub is_baseline_lost: bool,
    /// The site limit that was applied last. It holds while the limits are unreadable.
    pub site_ceiling: Option<Milliwatts>,
    /// A clock lock that the site has set but not declared, as observed under load.
    pub site_clock_lock: Option<ClockRange>,
}

impl Claim {
    /// For how long site limits have held the claim down until `now`; `None` if they never have.
    pub fn compute_limited_ms(&self, now: Timestamp) -> Option<u64> {
        let to_ms = |since| now.duration_since(since).as_millis().max(0) as u64;
        let periods = self
            .limited_since
            .map(to_ms)
            .into_iter()
            .chain(self.limited_ms);
        periods.reduce(u64::saturating_add)
    }

    pub(crate) fn update_limited_time(&mut self, is_limited: bool, now: Timestamp) {
        if is_limited {
            self.limited_since.get_or_insert(now);
        } else {
            (self.limited_ms, self.limited_since) = (self.compute_limited_ms(now), None);
        }
    }
}

impl SettingState {
    pub fn from_baseline(baseline: SettingValue) -> Self {
        Self {
            baseline,
            possible_values: vec![baseline],
        }
    }

    /// Whether this is a lock that the driver cannot read back.
    pub fn is_write_only(&self) -> bool {
        self.baseline.get_kind().get_unlocked_value() == Some(self.baseline)
    }

    /// Whether `value` on the GPU may be gpupower's own.
    pub(crate) fn accounts_for(&self, value: SettingValue) -> bool {
        self.possible_values.is_empty() || self.possible_values.contains(&value)
    }

    /// `None` after an interrupted write.
    pub fn get_known_value(&self) -> Option<SettingValue> {
        self.possible_values
            .first()
            .copied()
            .filter(|_| self.possible_values.len() == 1)
    }

    pub fn differs_from_baseline(&self) -> bool {
        self.possible_values.is_empty()
            || self
                .possible_values
                .iter()
                .any(|value| *value != self.baseline)
    }
}

impl JournalEntry {
    /// Stands for an entry that cannot be read. Any lock may be gpupower's.
    pub(crate) fn with_lost_baseline(gpu: &GpuRef) -> Self {
        let to_unknown_lock = |kind: SettingKind| {
            Some((
                kind,
                SettingState {
                    baseline: kind.get_unlocked_value()?,
                    possible_values: Vec::new(),
                },
            ))
        };
        Self {
            gpu: gpu.clone(),
            settings: SettingKind::REQUESTABLE
                .into_iter()
                .filter_map(to_unknown_lock)
                .collect(),
            is_baseline_lost: true,
            ..Self::default()
        }
    }

    /// The claim whose settings apply: that of the earliest running step, else the job's.
    pub fn find_active_claim(&self) -> Option<&Claim> {
        self.claims
            .iter()
            .find(|claim| claim.step.is_some())
            .or(self.claims.first())
    }

    /// The managed settings whose value is known.
    pub fn get_known_settings(&self) -> GpuSettings {
        self.settings
            .values()
            .filter_map(SettingState::get_known_value)
            .collect()
    }

    /// `current`, with each readable setting that gpupower manages at its baseline.
    pub fn get_baseline_settings(&self, current: GpuSettings) -> GpuSettings {
        let mut baseline = current;
        self.settings
            .values()
            .for_each(|state| baseline.set_value(state.baseline));
        baseline
    }

    /// Entries of release 0.1.0 lack `site_ceiling`. There it shows in the claims or, without any,
    /// as the GPU's changed limit.
    pub(crate) fn find_last_ceiling(&self) -> Option<Milliwatts> {
        let claimed_limit = self
            .claims
            .iter()
            .filter_map(|claim| claim.site_limit)
            .min();
        let unclaimed_limit = self
            .get_known_settings()
            .limit
            .filter(|_| self.claims.is_empty());
        self.site_ceiling.or(claimed_limit).or(unclaimed_limit)
    }

    pub fn has_lock(&self) -> bool {
        self.settings.keys().any(|kind| kind.is_lock())
    }

    /// Whether any setting may differ from its baseline.
    pub fn is_changed(&self) -> bool {
        self.is_baseline_lost
            || self
                .settings
                .values()
                .any(SettingState::differs_from_baseline)
    }

    pub(crate) fn is_blank(&self) -> bool {
        self.claims.is_empty()
            && !self.is_changed()
            && !self.enabled_persistence
            && self.site_clock_lock.is_none()
    }
}
