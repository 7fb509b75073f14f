//! A journal entry as format 1 stores it. A key of that format that is missing is an error.

use gpupower_base::{
    ClockModes, ClockRange, Megahertz, Millijoules, Milliwatts, SettingKind, SettingValue,
    WorkloadProfileSet,
};
use gpupower_device::GpuRef;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::entry::{Claim, JournalEntry, SettingState};

#[derive(Serialize, Deserialize)]
struct StoredEntry {
    gpu: GpuRef,
    claims: Vec<Claim>,
    #[serde(deserialize_with = "Option::deserialize")]
    limit: Option<StoredSetting<Milliwatts>>,
    #[serde(deserialize_with = "Option::deserialize")]
    wpps: Option<StoredSetting<WorkloadProfileSet>>,
    gpu_clock: StoredLock<ClockRange>,
    memory_clock: StoredLock<Megahertz>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    clock_modes: Option<StoredSetting<ClockModes>>,
    turned_persistence_on: bool,
    #[serde(deserialize_with = "Option::deserialize")]
    counter: Option<Millijoules>,
    #[serde(deserialize_with = "Option::deserialize")]
    driver_load: Option<u64>,
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::optional")]
    next_change: Option<Timestamp>,
    baseline_lost: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    site_ceiling: Option<Milliwatts>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    site_clock_lock: Option<ClockRange>,
}

#[derive(Serialize, Deserialize)]
struct StoredSetting<T> {
    baseline: T,
    #[serde(rename = "ours")]
    possible_values: Vec<T>,
}

#[derive(Serialize, Deserialize)]
enum StoredLock<T> {
    Untouched,
    #[serde(rename = "Unsure")]
    Unknown,
    On(T),
}

impl<T> StoredSetting<T> {
    fn from_state(
        state: Option<&SettingState>,
        unwrap_value: fn(SettingValue) -> Option<T>,
    ) -> Option<Self> {
        let state = state?;
        let possible_values = state
            .possible_values
            .iter()
            .copied()
            .filter_map(unwrap_value)
            .collect();
        Some(Self {
            baseline: unwrap_value(state.baseline)?,
            possible_values,
        })
    }

    fn into_state(self, wrap_value: fn(T) -> SettingValue) -> SettingState {
        SettingState {
            baseline: wrap_value(self.baseline),
            possible_values: self.possible_values.into_iter().map(wrap_value).collect(),
        }
    }
}

impl<T> StoredLock<T> {
    fn from_state(state: Option<&SettingState>, known_value: Option<T>) -> Self {
        let state = state.filter(|state| state.is_write_only());
        state.map_or(Self::Untouched, |_| {
            known_value.map_or(Self::Unknown, Self::On)
        })
    }

    fn into_state(self, wrap_value: fn(Option<T>) -> SettingValue) -> Option<SettingState> {
        let possible_values = match self {
            Self::Untouched => return None,
            Self::Unknown => Vec::new(),
            Self::On(value) => vec![wrap_value(Some(value))],
        };
        Some(SettingState {
            baseline: wrap_value(None),
            possible_values,
        })
    }
}

impl Serialize for JournalEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (get_state, known) = (|kind| self.settings.get(&kind), self.get_known_settings());
        StoredEntry {
            gpu: self.gpu.clone(),
            claims: self.claims.clone(),
            limit: StoredSetting::from_state(
                get_state(SettingKind::PowerLimit),
                |value| match value {
                    SettingValue::PowerLimit(limit) => Some(limit),
                    _ => None,
                },
            ),
            wpps: StoredSetting::from_state(get_state(SettingKind::WorkloadProfiles), |value| {
                match value {
                    SettingValue::WorkloadProfiles(profiles) => Some(profiles),
                    _ => None,
                }
            }),
            gpu_clock: StoredLock::from_state(get_state(SettingKind::GpuClock), known.gpu_clock),
            memory_clock: StoredLock::from_state(
                get_state(SettingKind::MemoryClock),
                known.memory_clock,
            ),
            clock_modes: StoredSetting::from_state(get_state(SettingKind::GpuClock), |value| {
                match value {
                    SettingValue::ClockModes(modes) => Some(modes),
                    _ => None,
                }
            }),
            turned_persistence_on: self.enabled_persistence,
            counter: self.energy_counter,
            driver_load: self.driver_instance,
            next_change: self.next_change,
            baseline_lost: self.is_baseline_lost,
            site_ceiling: self.site_ceiling,
            site_clock_lock: self.site_clock_lock,
        }
        .serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for JournalEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = StoredEntry::deserialize(deserializer)?;
        let states = [
            stored
                .limit
                .map(|setting| setting.into_state(SettingValue::PowerLimit)),
            stored
                .wpps
                .map(|setting| setting.into_state(SettingValue::WorkloadProfiles)),
            stored.gpu_clock.into_state(SettingValue::GpuClock),
            stored.memory_clock.into_state(SettingValue::MemoryClock),
            stored
                .clock_modes
                .map(|setting| setting.into_state(SettingValue::ClockModes)),
        ];
        Ok(Self {
            gpu: stored.gpu,
            claims: stored.claims,
            settings: states
                .into_iter()
                .flatten()
                .map(|state| (state.baseline.get_kind(), state))
                .collect(),
            enabled_persistence: stored.turned_persistence_on,
            energy_counter: stored.counter,
            driver_instance: stored.driver_load,
            next_change: stored.next_change,
            is_baseline_lost: stored.baseline_lost,
            site_ceiling: stored.site_ceiling,
            site_clock_lock: stored.site_clock_lock,
        })
    }
}
