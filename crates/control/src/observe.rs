//! Reading what the drift detector and the planner need to know about a GPU.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use gpupower_base::{
    ClockRange, GpuSettings, Megahertz, Millijoules, Milliwatts, SettingKind, SettingValue,
};
use gpupower_device::{Device, DeviceError, TelemetryFields as Fields};

use crate::journal::JournalEntry;

/// A locked clock reads up to two steps away from its lock.
pub const CLOCK_TOLERANCE: Megahertz = Megahertz(30);

/// A clock change takes up to 500 ms to show.
const CLOCK_CHANGE_DELAY: Duration = Duration::from_millis(600);

/// From this utilization on, an unlocked GPU runs at its maximum clock or gives a reason.
const BUSY_PCT: u32 = 90;

#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// The settings that were read and that the board has.
    pub values: BTreeMap<SettingKind, SettingValue>,
    /// The settings that could not be read.
    pub errors: BTreeMap<SettingKind, DeviceError>,
    /// The remaining fields are read only where they can show drift.
    pub default_limit: Option<Milliwatts>,
    pub energy_counter: Option<Millijoules>,
    pub driver_instance: Option<u64>,
    pub clock: Option<Megahertz>,
}

impl Observation {
    /// Reads those of `kinds` that can be read and have not been.
    pub fn read_settings(
        &mut self,
        device: &dyn Device,
        kinds: impl IntoIterator<Item = SettingKind>,
    ) {
        for kind in kinds {
            if self.values.contains_key(&kind) || self.errors.contains_key(&kind) {
                continue;
            }
            match device.read_setting(kind) {
                Ok(value) => self.values.extend(value.map(|value| (kind, value))),
                Err(error) => self.errors.extend([(kind, error)]),
            }
        }
    }

    pub fn get_settings(&self) -> GpuSettings {
        self.values.values().copied().collect()
    }

    /// The values that `entry` does not account for.
    pub(crate) fn list_foreign_values(
        &self,
        entry: &JournalEntry,
    ) -> impl Iterator<Item = SettingValue> {
        let is_foreign = |value: &SettingValue| {
            entry
                .settings
                .get(&value.get_kind())
                .is_some_and(|state| !state.accounts_for(*value))
        };
        self.values.values().copied().filter(is_foreign)
    }
}

pub(crate) fn exceeds_ceiling(clock: Option<Megahertz>, ceiling: Megahertz) -> bool {
    clock.is_some_and(|clock| clock.0 > ceiling.0 + CLOCK_TOLERANCE.0)
}

/// `is_thorough` adds the slow reads that show a reloaded driver or a removed clock lock.
pub fn read_observation(
    device: &dyn Device,
    entry: &JournalEntry,
    is_thorough: bool,
) -> Observation {
    let mut observation = Observation::default();
    observation.read_settings(device, entry.settings.keys().copied());
    if entry.is_baseline_lost {
        observation.read_settings(device, SettingKind::REQUESTABLE);
    }
    let has_foreign_value = observation.list_foreign_values(entry).next().is_some();
    if has_foreign_value || entry.is_baseline_lost {
        match device.read_capabilities(&[SettingKind::PowerLimit]) {
            Ok(capabilities) => {
                observation.default_limit = capabilities.power_range.map(|range| range.default)
            }
            Err(error) => {
                observation.values.remove(&SettingKind::PowerLimit);
                observation.errors.insert(SettingKind::PowerLimit, error);
            }
        }
    }
    if entry.energy_counter.is_some() {
        let mut fields = Fields::DRIVER_INSTANCE;
        fields.set(Fields::ENERGY, has_foreign_value || is_thorough);
        let telemetry = device.read_telemetry(fields);
        (observation.energy_counter, observation.driver_instance) =
            (telemetry.energy, telemetry.driver_instance);
    }
    let infers_lock = is_thorough && !observation.values.contains_key(&SettingKind::GpuClock);
    if let Some(lock) = entry.get_known_settings().gpu_clock.filter(|_| infers_lock) {
        observation.clock = device.read_telemetry(Fields::CLOCK).clock;
        if exceeds_ceiling(observation.clock, lock.max) {
            sleep(CLOCK_CHANGE_DELAY);
            observation.clock = device.read_telemetry(Fields::CLOCK).clock;
        }
    }
    observation
}

/// A clock lock that another program has set. NVIDIA's driver cannot report a lock, but
/// a busy GPU that stays below its maximum clock without being throttled has one. `known` is the
/// earlier result, which stands until the GPU shows otherwise.
pub fn detect_site_clock_lock(
    device: &dyn Device,
    known: Option<ClockRange>,
) -> Option<ClockRange> {
    // A lock that can be read is part of the baseline, and needs no inference.
    if device.read_setting(SettingKind::GpuClock) != Ok(None) {
        return known;
    }
    let read_unthrottled_clock = || {
        let is_busy = device.read_telemetry(Fields::UTILIZATION).utilization_pct >= Some(BUSY_PCT);
        let telemetry =
            is_busy.then(|| device.read_telemetry(Fields::CLOCK | Fields::THROTTLE_REASONS))?;
        // Application clocks give a reason too. They are no lock, and must not be restored as one.
        let reasons = telemetry.throttle_reasons?;
        telemetry.clock.filter(|_| reasons.is_empty())
    };
    let known =
        known.filter(|lock| !exceeds_ceiling(device.read_telemetry(Fields::CLOCK).clock, lock.max));
    let Some(clock) = read_unthrottled_clock() else {
        return known;
    };
    // A workload profile may hold the clock down without a throttle reason.
    if matches!(
        device.read_effective_setting(SettingKind::WorkloadProfiles),
        Ok(Some(SettingValue::WorkloadProfiles(profiles))) if !profiles.is_empty()
    ) {
        return known;
    }
    let Ok(capabilities) = device.read_capabilities(&[SettingKind::GpuClock]) else {
        return known;
    };
    if !exceeds_ceiling(capabilities.max_gpu_clock, clock) {
        return None;
    }
    if known.is_some_and(|lock| !exceeds_ceiling(Some(lock.max), clock)) {
        return known;
    }
    // A lock that was just removed, or a load that just began, shows a clock in transit.
    sleep(CLOCK_CHANGE_DELAY);
    if read_unthrottled_clock() != Some(clock) {
        return known;
    }
    // The reading can be a step above the lock, and the result must not exceed the lock.
    let steps = capabilities.gpu_clocks;
    let max = steps
        .iter()
        .copied()
        .rfind(|&step| step < clock)
        .unwrap_or(clock);
    Some(ClockRange {
        min: steps.first().copied().unwrap_or_default(),
        max,
    })
}
