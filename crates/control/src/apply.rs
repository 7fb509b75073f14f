//! Writing a plan to a GPU. The journal names every value before it is written, so a kill at any
//! point can be undone. Each setting succeeds or fails on its own.

use gpupower_base::{SettingKind, SettingValue};
use gpupower_device::{Device, DeviceErrorKind, TelemetryFields};

use crate::error::ControlError;
use crate::journal::{JournalEntry, LockedJournalEntry, SettingState};
use crate::observe::Observation;
use crate::plan::{Plan, PlanNote};

struct PendingWrite {
    value: SettingValue,
    /// The entry's state for the setting before the write was recorded.
    previous: SettingState,
    is_restore: bool,
}

#[derive(Default)]
pub(crate) struct ApplyResult {
    pub notes: Vec<PlanNote>,
    pub failures: Vec<ControlError>,
    pub wrote: bool,
}

/// The value that a readable setting is to have, in the form in which `device` reads it back.
fn select_value(
    device: &dyn Device,
    plan: &Plan,
    planned: SettingValue,
    baseline: SettingValue,
) -> SettingValue {
    let keeps_baseline = match baseline {
        // The baseline has a performance level too, which the plan's range does not express.
        SettingValue::ClockModes(modes) => {
            !plan.requested_kinds.contains(&SettingKind::GpuClock)
                || (modes.0.iter()).all(|mode| mode.range == plan.settings.gpu_clock)
        }
        _ => planned == baseline,
    };
    if keeps_baseline {
        baseline
    } else {
        device.normalize_setting(planned)
    }
}

/// Enters the write that `kind` needs as possibly done, or returns `None` if it needs none.
fn record_pending_write(
    device: &dyn Device,
    entry: &mut JournalEntry,
    plan: &Plan,
    observation: &Observation,
    kind: SettingKind,
) -> Option<PendingWrite> {
    let is_requested = plan.requested_kinds.contains(&kind);
    if !is_requested && !entry.settings.contains_key(&kind)
        || observation.errors.contains_key(&kind)
    {
        return None;
    }
    let value = plan.get_value(kind)?;
    let current = observation.values.get(&kind).copied();
    let baseline = current.or(kind.get_unlocked_value())?;
    let state = entry
        .settings
        .entry(kind)
        .or_insert_with(|| SettingState::from_baseline(baseline));
    let previous = state.clone();
    let Some(current) = current else {
        // Restoring a lock takes a write even where the site's lock equals the claim's.
        if is_requested && state.get_known_value() == Some(value) {
            return None;
        }
        state.possible_values.clear();
        return Some(PendingWrite {
            value,
            previous,
            is_restore: !is_requested,
        });
    };
    let value = select_value(device, plan, value, state.baseline);
    state.possible_values = vec![current];
    (current != value).then(|| {
        if kind.is_lock() {
            // The write takes several calls, and each leaves another mode.
            state.possible_values.clear();
        } else {
            state.possible_values.push(value);
            state
                .possible_values
                .extend(value.get_intermediate_value(current));
        }
        PendingWrite {
            value,
            previous,
            is_restore: value == state.baseline,
        }
    })
}

pub(crate) fn apply_plan(
    device: &dyn Device,
    journal: &mut LockedJournalEntry,
    plan: &Plan,
    observation: &Observation,
) -> ApplyResult {
    let mut result = ApplyResult::default();
    let before = journal.entry.clone();
    let entry = &mut journal.entry;
    let kinds = SettingKind::REQUESTABLE.into_iter();
    let mut writes: Vec<_> = kinds
        .filter_map(|kind| record_pending_write(device, entry, plan, observation, kind))
        .collect();
    let departs_from_baseline =
        plan.is_site_limited || writes.iter().any(|write| !write.is_restore);

    // Without persistence the settings and the energy counter end with this process. That includes
    // a baseline below the site's ceiling, which the driver would replace with its default.
    let mut enables_persistence = false;
    if departs_from_baseline || !entry.claims.is_empty() || plan.site_ceiling.is_some() {
        match device.read_setting(SettingKind::Persistence) {
            Ok(mode) => enables_persistence = mode == Some(SettingValue::Persistence(false)),
            Err(error) => result
                .failures
                .push(ControlError::PersistenceNotEnabled(error)),
        }
    }
    entry.enabled_persistence |= enables_persistence;
    if departs_from_baseline && entry.energy_counter.is_none() {
        let telemetry =
            device.read_telemetry(TelemetryFields::ENERGY | TelemetryFields::DRIVER_INSTANCE);
        (entry.energy_counter, entry.driver_instance) =
            (telemetry.energy, telemetry.driver_instance);
    }
    // A restore goes ahead without the journal; nothing else does.
    if let Err(error) = journal.save()
        && (enables_persistence || writes.iter().any(|write| !write.is_restore))
    {
        result.failures.push(ControlError::JournalWrite(error));
        journal.entry = before.clone();
        writes.retain(|write| write.is_restore);
        enables_persistence = false;
    }

    let entry = &mut journal.entry;
    if enables_persistence && let Err(error) = device.write_setting(SettingValue::Persistence(true))
    {
        entry.enabled_persistence = before.enabled_persistence || !error.is_rejection();
        result
            .failures
            .push(ControlError::PersistenceNotEnabled(error));
    }
    result.wrote = !writes.is_empty();
    for write in writes {
        let outcome = if write.previous.is_write_only() {
            write_lock(device, entry, write).map(|note| result.notes.extend(note))
        } else {
            write_and_read_back(device, entry, write.value)
                .and_then(|()| verify_enforcement(device, write.value, plan))
        };
        result.failures.extend(outcome.err());
    }
    let has_claims = !entry.claims.is_empty();
    entry.settings.retain(|kind, state| {
        let is_monitored =
            !kind.is_lock() || !state.is_write_only() && plan.requested_kinds.contains(kind);
        state.differs_from_baseline() || has_claims && is_monitored
    });
    result
}

fn write_and_read_back(
    device: &dyn Device,
    entry: &mut JournalEntry,
    expected: SettingValue,
) -> Result<(), ControlError> {
    let written = device.write_setting(expected);
    let read_back = device.read_setting(expected.get_kind());
    if let (Ok(Some(actual)), Some(state)) =
        (&read_back, entry.settings.get_mut(&expected.get_kind()))
    {
        state.possible_values = vec![*actual];
    }
    written?;
    match read_back? {
        Some(actual) if actual != expected => {
            Err(ControlError::ReadBackMismatch { expected, actual })
        }
        _ => Ok(()),
    }
}

/// The driver accepts workload profiles that it then drops in its own arbitration.
fn verify_enforcement(
    device: &dyn Device,
    written: SettingValue,
    plan: &Plan,
) -> Result<(), ControlError> {
    if written.get_kind() == SettingKind::WorkloadProfiles
        && let Some(SettingValue::WorkloadProfiles(enforced)) =
            device.read_effective_setting(written.get_kind())?
        && !(plan.enforced_profiles - enforced).is_empty()
    {
        return Err(ControlError::WorkloadProfilesNotEnforced(
            plan.enforced_profiles - enforced,
        ));
    }
    Ok(())
}

fn write_lock(
    device: &dyn Device,
    entry: &mut JournalEntry,
    write: PendingWrite,
) -> Result<Option<PlanNote>, ControlError> {
    let (kind, unlocked) = (write.value.get_kind(), write.previous.baseline);
    let was_locked = write
        .previous
        .get_known_value()
        .is_some_and(|value| value != unlocked);
    let (possible_values, result) = match device.write_setting(write.value) {
        Ok(()) => (
            vec![if write.is_restore {
                unlocked
            } else {
                write.value
            }],
            Ok(None),
        ),
        // As for the memory clock on Hopper. Such a board has no lock to remove either.
        Err(error) if error.kind == DeviceErrorKind::Unsupported && !was_locked => (
            vec![unlocked],
            Ok((!write.is_restore).then_some(PlanNote::UnsupportedLock(kind))),
        ),
        Err(error) if error.is_rejection() => (write.previous.possible_values, Err(error.into())),
        Err(error) => (Vec::new(), Err(error.into())),
    };
    entry.settings.insert(
        kind,
        SettingState {
            baseline: unlocked,
            possible_values,
        },
    );
    result
}
