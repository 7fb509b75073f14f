//! A GPU's settings together: those that a claim requests, or those in effect.

use serde::{Deserialize, Serialize};

use crate::{
    ClockRange, Megahertz, Milliwatts, SettingKind, SettingValue, WorkloadProfileSet, wpps,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuSettings {
    pub limit: Option<Milliwatts>,
    pub gpu_clock: Option<ClockRange>,
    pub memory_clock: Option<Megahertz>,
    pub wpps: WorkloadProfileSet,
}

impl GpuSettings {
    pub fn get_value(&self, kind: SettingKind) -> Option<SettingValue> {
        match kind {
            SettingKind::PowerLimit => self.limit.map(SettingValue::PowerLimit),
            SettingKind::WorkloadProfiles => {
                (!self.wpps.is_empty()).then_some(SettingValue::WorkloadProfiles(self.wpps))
            }
            SettingKind::GpuClock => self
                .gpu_clock
                .map(|range| SettingValue::GpuClock(Some(range))),
            SettingKind::MemoryClock => self
                .memory_clock
                .map(|clock| SettingValue::MemoryClock(Some(clock))),
            SettingKind::Persistence => None,
        }
    }

    pub fn set_value(&mut self, value: SettingValue) {
        match value {
            SettingValue::PowerLimit(limit) => self.limit = Some(limit),
            SettingValue::WorkloadProfiles(profiles) => self.wpps = profiles,
            SettingValue::GpuClock(range) => self.gpu_clock = range,
            SettingValue::ClockModes(modes) => self.gpu_clock = modes.get_lock(),
            SettingValue::MemoryClock(clock) => self.memory_clock = clock,
            SettingValue::Persistence(_) => {}
        }
    }

    /// The kinds that have a value.
    pub fn list_kinds(&self) -> impl Iterator<Item = SettingKind> {
        SettingKind::REQUESTABLE
            .into_iter()
            .filter(|&kind| self.get_value(kind).is_some())
    }

    /// The tightest of each setting over several GPUs.
    pub fn combine_tightest(all: impl Iterator<Item = Self> + Clone) -> Self {
        Self {
            limit: all.clone().filter_map(|settings| settings.limit).min(),
            gpu_clock: all
                .clone()
                .filter_map(|settings| settings.gpu_clock)
                .min_by_key(|range| range.max),
            memory_clock: all
                .clone()
                .filter_map(|settings| settings.memory_clock)
                .min(),
            wpps: all.fold(WorkloadProfileSet::default(), |mask, settings| {
                mask | settings.wpps
            }),
        }
    }
}

/// `limit 595 W, clock 345-1590 MHz`; empty without any setting.
impl std::fmt::Display for GpuSettings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let words = [
            self.limit.map(|limit| format!("limit {limit}")),
            self.gpu_clock.map(|range| format!("clock {range} MHz")),
            self.memory_clock
                .map(|clock| format!("memory clock {clock}")),
            (!self.wpps.is_empty()).then(|| format!("WPPS {}", wpps::format_names(self.wpps))),
        ];
        f.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

/// A later value replaces an earlier one of its kind.
impl FromIterator<SettingValue> for GpuSettings {
    fn from_iter<I: IntoIterator<Item = SettingValue>>(values: I) -> Self {
        let mut settings = Self::default();
        values
            .into_iter()
            .for_each(|value| settings.set_value(value));
        settings
    }
}
