//! `converge`, the one path by which a GPU's settings are written.

use gpupower_base::{GpuSettings, Milliwatts, SettingKind, SettingValue, Status, Target};
use gpupower_device::Device;
use jiff::Timestamp;

use crate::apply::apply_plan;
use crate::drift::{ConvergeTrigger, Drift, adopt_drift, detect_drift, rebuild_baseline};
use crate::error::ControlError;
use crate::journal::{Claim, JournalEntry, LockedJournalEntry};
use crate::observe::{Observation, detect_site_clock_lock, read_observation};
use crate::plan::{Plan, PlanNote, SitePolicy, compute_plan, list_relevant_kinds};

#[derive(Debug, Default)]
pub struct ConvergeReport {
    /// Why the plan differs from what the active claim requests.
    pub notes: Vec<PlanNote>,
    /// Why the GPU differs from the plan.
    pub failures: Vec<ControlError>,
    /// What another program had changed.
    pub drift: Vec<Drift>,
    pub wrote: bool,
}

/// Reads the GPU, brings `entry` up to date, applies `edit_claims` and computes the plan.
fn observe_and_plan(
    device: &dyn Device,
    entry: &mut JournalEntry,
    (policy, now): (&SitePolicy, Timestamp),
    trigger: ConvergeTrigger,
    edit_claims: impl FnOnce(&mut Vec<Claim>),
) -> Result<(Plan, Observation, Vec<Drift>), ControlError> {
    let mut observation = read_observation(device, entry, trigger == ConvergeTrigger::Periodic);
    if entry.is_baseline_lost {
        rebuild_baseline(entry, &observation, policy, trigger)?;
    }
    // Before the entry changes, after which a job's own limit could pass for the site's.
    if policy.ceiling.is_incomplete {
        entry.site_ceiling = entry.find_last_ceiling();
    }
    // Slurm's `--gpu-freq` code has replaced the clock, so its value is not the site's.
    if trigger == ConvergeTrigger::Relock
        && entry.claims.iter().all(|claim| !claim.awaits_site_prolog)
        && let Some(clock) = entry.settings.get_mut(&SettingKind::GpuClock)
    {
        clock.possible_values.clear();
    }
    let drift = detect_drift(entry, &observation);
    adopt_drift(entry, &observation, &drift, trigger);
    edit_claims(&mut entry.claims);
    let kinds = list_relevant_kinds(entry, policy, now);
    if trigger == ConvergeTrigger::Accept || drift.contains(&Drift::DriverReloaded) {
        entry.site_clock_lock = None;
    } else if kinds.contains(&SettingKind::GpuClock)
        && !entry.has_lock()
        && !policy.has_gpu_freq_job
        && entry.claims.iter().all(|claim| claim.tuning.is_none())
    {
        // The last chance: gpupower's own lock is about to replace the site's.
        entry.site_clock_lock = detect_site_clock_lock(device, entry.site_clock_lock);
    }
    observation.read_settings(device, kinds);
    Ok((
        compute_plan(entry, observation.get_settings(), policy, now),
        observation,
        drift,
    ))
}

/// Reads the GPU, lets `edit_claims` change the claims, writes what differs and reads it back.
/// Call `release_persistence` once nothing more is to be read from `device`.
pub fn converge(
    device: &dyn Device,
    journal: &mut LockedJournalEntry,
    policy: &SitePolicy,
    now: Timestamp,
    trigger: ConvergeTrigger,
    edit_claims: impl FnOnce(&mut Vec<Claim>),
) -> ConvergeReport {
    let entry = &mut journal.entry;
    let (mut plan, observation, drift) =
        match observe_and_plan(device, entry, (policy, now), trigger, edit_claims) {
            Ok(planned) => planned,
            Err(error) => {
                return ConvergeReport {
                    failures: vec![error],
                    ..ConvergeReport::default()
                };
            }
        };
    (entry.next_change, entry.site_ceiling) = (plan.next_change, plan.site_ceiling);
    let is_budget_limited = (plan.notes.iter()).any(|note| matches!(note, PlanNote::Budget(_)));
    for claim in &mut entry.claims {
        claim.update_limited_time(plan.is_site_limited, now);
        if is_budget_limited {
            claim.status |= Status::BUDGET;
        }
    }
    for claim in entry.claims.iter_mut().filter(|_| plan.is_site_limited) {
        claim.status |= Status::SITE_LIMIT;
        claim.site_limit = claim.site_limit.into_iter().chain(plan.site_ceiling).min();
    }
    let result = apply_plan(device, journal, &plan, &observation);
    if let Err(error) = journal.save() {
        log::error!("{error}");
    }
    plan.notes.extend(result.notes);
    let read_failures = observation.errors.into_values().map(ControlError::from);
    ConvergeReport {
        notes: plan.notes,
        failures: read_failures.chain(result.failures).collect(),
        drift,
        wrote: result.wrote,
    }
}

/// Turns persistence mode off again once the GPU has no claim, changed setting or site limit. This
/// comes last, since it invalidates the handle of a GPU with its own NUMA memory.
pub fn release_persistence(
    device: &dyn Device,
    journal: &mut LockedJournalEntry,
) -> Result<(), ControlError> {
    let entry = &mut journal.entry;
    // Without persistence the driver resets the power limit, which could exceed a site limit.
    let is_needed = !entry.claims.is_empty() || entry.is_changed() || entry.site_ceiling.is_some();
    if entry.enabled_persistence && !is_needed {
        device.write_setting(SettingValue::Persistence(false))?;
        entry.enabled_persistence = false;
        journal.save().map_err(ControlError::JournalWrite)?;
    }
    Ok(())
}

/// The plan that `converge` would apply for the next job with `target`. It only reads.
pub fn preview_settings(
    device: &dyn Device,
    mut entry: JournalEntry,
    policy: &SitePolicy,
    now: Timestamp,
    target: Target,
) -> Result<Plan, ControlError> {
    let set_claim = |claims: &mut Vec<Claim>| {
        *claims = vec![Claim {
            target,
            // Under admission the next job holds a license for its target.
            license_share: Some(Milliwatts(u64::MAX)),
            ..Claim::default()
        }]
    };
    let (_, mut observation, _) = observe_and_plan(
        device,
        &mut entry,
        (policy, now),
        ConvergeTrigger::Edit,
        set_claim,
    )?;
    observation.read_settings(device, SettingKind::REQUESTABLE);
    match observation.errors.pop_first() {
        Some((_, error)) => Err(error.into()),
        None => Ok(compute_plan(
            &entry,
            observation.get_settings(),
            policy,
            now,
        )),
    }
}

/// Whether `effective_limit` is below the limit that is requested in band.
pub fn is_limited_out_of_band(device: &dyn Device, effective_limit: Option<Milliwatts>) -> bool {
    effective_limit.is_some_and(|effective| {
        let requested = device.read_setting(SettingKind::PowerLimit);
        matches!(requested, Ok(Some(SettingValue::PowerLimit(limit))) if effective < limit)
    })
}

/// Read back from the GPU, except for write-only locks: those are the ones that the driver accepted.
pub fn read_effective_settings(device: &dyn Device, entry: &JournalEntry) -> GpuSettings {
    let known = entry.get_known_settings();
    let read_value = |kind: SettingKind| {
        let value = device.read_effective_setting(kind).ok().flatten();
        value.or(known.get_value(kind).filter(|_| kind.is_lock()))
    };
    SettingKind::REQUESTABLE
        .into_iter()
        .filter_map(read_value)
        .collect()
}
