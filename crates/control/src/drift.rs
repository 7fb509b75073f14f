//! Comparing a GPU with its journal entry, and deciding whose value a difference is. Pure.
//!
//! - Another program's value becomes the baseline, and the claims yield to it. A required claim,
//!   or one whose job's site prolog is still to run, does not yield.
//! - A return to the driver's default is what a reload or a reset script leaves. The claims stay.
//! - With proof of a reload the old baseline stays too, since nobody chose the default.

use std::fmt;

use gpupower_base::{ClockModes, SettingKind, SettingValue, Status, WorkloadProfileSet};

use crate::error::ControlError;
use crate::journal::{Claim, JournalEntry, SettingState};
use crate::observe::{Observation, exceeds_ceiling};
use crate::plan::SitePolicy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConvergeTrigger {
    /// A claim or a site limit changes.
    Edit,
    /// The clock locks are written again, since another program may have removed them.
    Relock,
    /// Time can be spent looking for drift.
    Periodic,
    /// An admin confirms that a GPU whose journal is lost is at its baseline.
    Accept,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drift {
    ForeignValue {
        actual: SettingValue,
        expected: Option<SettingValue>,
    },
    ClockAboveLock,
    DriverReloaded,
}

impl fmt::Display for Drift {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::ForeignValue { actual, expected } => {
                write!(f, "the {} is {actual}", actual.get_kind())?;
                expected.map_or(Ok(()), |expected| write!(f, " where {expected} was set"))
            }
            Self::ClockAboveLock => f.write_str("the clock is above its lock"),
            Self::DriverReloaded => f.write_str("the driver has been reloaded"),
        }
    }
}

pub fn detect_drift(entry: &JournalEntry, observation: &Observation) -> Vec<Drift> {
    let to_drift = |actual: SettingValue| Drift::ForeignValue {
        actual,
        expected: entry.settings[&actual.get_kind()].get_known_value(),
    };
    let mut drift: Vec<Drift> = observation
        .list_foreign_values(entry)
        .map(to_drift)
        .collect();
    if entry
        .get_known_settings()
        .gpu_clock
        .is_some_and(|lock| exceeds_ceiling(observation.clock, lock.max))
    {
        drift.push(Drift::ClockAboveLock);
    }
    let counter_decreased = observation
        .energy_counter
        .zip(entry.energy_counter)
        .is_some_and(|(now, before)| now < before);
    let instance_changed = observation.driver_instance.is_some()
        && observation.driver_instance != entry.driver_instance;
    if counter_decreased || instance_changed {
        drift.push(Drift::DriverReloaded);
    }
    drift
}

fn get_default_value(kind: SettingKind, observation: &Observation) -> Option<SettingValue> {
    match kind {
        SettingKind::PowerLimit => observation.default_limit.map(SettingValue::PowerLimit),
        SettingKind::WorkloadProfiles => {
            Some(SettingValue::WorkloadProfiles(WorkloadProfileSet::default()))
        }
        SettingKind::GpuClock => Some(SettingValue::ClockModes(ClockModes::default())),
        _ => None,
    }
}

/// `actual`, with the mode of `replacement` on each die that no other program has changed.
fn replace_unchanged_dies(
    state: &SettingState,
    actual: SettingValue,
    replacement: SettingValue,
) -> SettingValue {
    use SettingValue::ClockModes;
    match (actual, state.get_known_value(), replacement) {
        (ClockModes(actual), Some(ClockModes(expected)), ClockModes(replacement)) => {
            ClockModes(actual.replace_unchanged(expected, replacement))
        }
        _ => actual,
    }
}

/// Updates `entry` to what is on the GPU.
pub(crate) fn adopt_drift(
    entry: &mut JournalEntry,
    observation: &Observation,
    drift: &[Drift],
    trigger: ConvergeTrigger,
) {
    let is_reloaded = drift.contains(&Drift::DriverReloaded);
    if is_reloaded || observation.energy_counter.is_some() {
        (entry.energy_counter, entry.driver_instance) =
            (observation.energy_counter, observation.driver_instance);
    }
    let awaits_site_prolog = entry.claims.iter().any(|claim| claim.awaits_site_prolog);
    let mut are_locks_in_doubt = is_reloaded
        || drift.contains(&Drift::ClockAboveLock)
        || trigger == ConvergeTrigger::Relock
        || awaits_site_prolog;
    let foreign_values: Vec<_> = observation.list_foreign_values(entry).collect();
    for actual in foreign_values {
        let state = entry
            .settings
            .get_mut(&actual.get_kind())
            .expect("only a managed setting has a foreign value");
        let is_default = get_default_value(actual.get_kind(), observation)
            .is_some_and(|default| replace_unchanged_dies(state, actual, default) == default);
        are_locks_in_doubt |= is_default;
        let yielding = entry
            .claims
            .iter_mut()
            .filter(|claim| !is_default && !awaits_site_prolog && !claim.is_required);
        let baseline = adopt_value(state, actual, yielding);
        state.baseline = if is_reloaded && is_default {
            state.baseline
        } else {
            baseline
        };
        state.possible_values = vec![actual];
    }
    for lock in entry
        .settings
        .values_mut()
        .filter(|state| state.is_write_only() && are_locks_in_doubt)
    {
        lock.possible_values.clear();
    }
    for claim in &mut entry.claims {
        if is_reloaded {
            claim.status |= Status::COUNTER_RESET;
        }
        if !drift.is_empty() && !awaits_site_prolog {
            claim.status |= Status::CHANGED;
        }
    }
}

/// Drops from the `yielding` claims what `actual` contradicts, and returns the new baseline.
fn adopt_value<'a>(
    state: &SettingState,
    actual: SettingValue,
    yielding: impl Iterator<Item = &'a mut Claim>,
) -> SettingValue {
    use SettingValue::WorkloadProfiles;
    if actual.get_kind() == SettingKind::GpuClock {
        yielding.for_each(|claim| claim.target.settings.gpu_clock = None);
        return replace_unchanged_dies(state, actual, state.baseline);
    }
    let (WorkloadProfiles(actual), WorkloadProfiles(baseline)) = (actual, state.baseline) else {
        yielding.for_each(|claim| claim.target.settings.limit = None);
        return actual;
    };
    // Only the profiles that the other program added or removed change the baseline.
    let expected = || {
        state
            .possible_values
            .iter()
            .filter_map(|value| match value {
                WorkloadProfiles(profiles) => Some(*profiles),
                _ => None,
            })
    };
    let added = expected().fold(actual, |added, expected| added - expected);
    let removed = expected().reduce(|a, b| a & b).unwrap_or_default() - actual;
    for claim in yielding {
        claim.target.settings.wpps = claim.target.settings.wpps - removed;
        claim.target.displaces = claim.target.displaces - added;
    }
    WorkloadProfiles((baseline - removed) | added)
}

/// The GPU's present values may be those of a job that has ended, so they are the baseline only
/// if they are the driver's defaults or an admin accepts them.
pub(crate) fn rebuild_baseline(
    entry: &mut JournalEntry,
    observation: &Observation,
    policy: &SitePolicy,
    trigger: ConvergeTrigger,
) -> Result<(), ControlError> {
    if let Some(error) = observation.errors.values().next() {
        return Err(error.clone().into());
    }
    for (&kind, &current) in &observation.values {
        // A lock that can be read is not in the unknown state that the entry gave it.
        entry.settings.remove(&kind);
        if trigger == ConvergeTrigger::Accept {
            continue;
        }
        let default = get_default_value(kind, observation).unwrap_or(current);
        if policy.declared.limit.is_some() {
            let baseline = match policy.declared.get_value(kind) {
                Some(SettingValue::GpuClock(range)) => {
                    SettingValue::ClockModes(ClockModes::from_lock(range))
                }
                declared => declared.unwrap_or(default),
            };
            entry.settings.insert(
                kind,
                SettingState {
                    baseline,
                    possible_values: vec![current],
                },
            );
        } else if current != default {
            return Err(ControlError::BaselineUnknown { current, default });
        }
    }
    entry.is_baseline_lost = false;
    Ok(())
}
