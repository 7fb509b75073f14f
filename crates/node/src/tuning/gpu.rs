//! One GPU's tuner: at the end of each window it steps the controller and edits the active claim.

use gpupower_autotune::{
    Account, Controller, JobParameters, SETTING_EXPIRY_WINDOWS, Sample, Setting, SettingRange,
};
use gpupower_base::store::Store;
use gpupower_base::{BasisPoints, Capabilities, GpuSettings, Milliwatts, SettingKind};
use gpupower_control::{Claim, ConvergeTrigger, JournalEntry, Observation, PlanNote};
use gpupower_control::{TuningOverride, compute_plan, detect_site_clock_lock};
use gpupower_device::{Device, DeviceError};

use super::sampler::get_window_start;
use super::setting::{compute_range, create_override};
use super::state::{ClaimAccount, GpuTuningFile, Progress};
use crate::gpus::LockedGpu;
use crate::node::Node;
use crate::site::Site;

/// An unchanged override is renewed when it has this many windows left.
const RENEWAL_WINDOWS: u64 = 4;
/// After this many failed writes of one kind of setting, the claim does without that kind.
const MAX_FAILURE_COUNT: u32 = 3;

pub(super) struct GpuTuner {
    capabilities: Capabilities,
    active: Option<TunedClaim>,
}

struct TunedClaim {
    job: u32,
    step: Option<u32>,
    max_slowdown: Option<BasisPoints>,
    controller: Controller,
    file: GpuTuningFile,
    /// The settings without the override, and the choices below them, that `controller` assumes.
    baseline: (GpuSettings, SettingRange),
    /// Whether the GPU has the controller's setting.
    is_applied: bool,
    has_checked_site_lock: bool,
    ceiling_failure_count: u32,
    cap_failure_count: u32,
}

pub(super) fn to_fraction(bound: BasisPoints) -> f64 {
    bound.as_percent() / 100.0
}

impl GpuTuner {
    pub fn new(device: &dyn Device) -> Result<Self, DeviceError> {
        let capabilities =
            device.read_capabilities(&[SettingKind::PowerLimit, SettingKind::GpuClock])?;
        Ok(Self {
            capabilities,
            active: None,
        })
    }

    pub fn has_failed_write(&self) -> bool {
        self.active
            .as_ref()
            .is_some_and(|active| active.ceiling_failure_count + active.cap_failure_count > 0)
    }

    /// Takes the `sample` of the window before `window`, and applies the setting for `window`.
    pub fn start_window(
        &mut self,
        node: &Node,
        gpu: &mut LockedGpu,
        window: u64,
        sample: Option<Sample>,
        read_parameters: impl FnOnce(&Claim) -> Option<JobParameters>,
    ) {
        let (store, journal) = (&node.store, &mut gpu.journal);
        let claim = journal
            .entry
            .find_active_claim()
            .filter(|claim| claim.target.max_slowdown.is_some())
            .cloned();
        let is_ended = |active: &mut TunedClaim| {
            claim
                .as_ref()
                .is_none_or(|claim| !active.is_for_claim(claim))
        };
        if let Some(mut ended) = self.active.take_if(is_ended)
            && journal
                .entry
                .claims
                .iter()
                .any(|claim| claim.job == ended.job)
        {
            let account = ended.controller.get_account();
            ended.save_account(store, account, &journal.entry, window);
        }
        let Some(claim) = claim else { return };
        let Some(mut active) = self.active.take().or_else(|| {
            Some(TunedClaim::resume(
                store,
                &journal.entry,
                &claim,
                read_parameters(&claim)?,
                window,
            ))
        }) else {
            return;
        };

        let is_applied = active.is_applied
            && claim
                .tuning
                .is_some_and(|tuning| tuning.expires_at >= get_window_start(window));
        let site = Site::load(&node.config, store);
        let mut baseline = self.read_baseline(&active, gpu, &site);
        active.follow_power_limit(&baseline);
        let journal = &mut gpu.journal;
        let mut setting = active
            .controller
            .advance_window(window - 1, sample.filter(|_| is_applied));
        if matches!(setting, Setting::ClockCeiling { .. })
            && !active.has_checked_site_lock
            && !journal.entry.has_lock()
            && !node.has_gpu_freq_job(&journal.entry)
        {
            // The GPU is busy now, and the first ceiling would replace a lock that the site has set.
            journal.entry.site_clock_lock =
                detect_site_clock_lock(gpu.device, journal.entry.site_clock_lock);
            // Saved here, since this window may not converge.
            active.has_checked_site_lock = journal.save().is_ok();
            baseline = self.read_baseline(&active, gpu, &site);
        }
        if baseline != active.baseline {
            active.controller =
                Controller::new(active.controller.get_account(), baseline.1.clone());
            (active.baseline, setting) = (baseline, Setting::Baseline);
        }
        // The checkpoint charges the setting, so it is stored before the setting applies.
        let checkpoint = active.controller.create_checkpoint();
        active.save_account(store, checkpoint, &gpu.journal.entry, window);
        self.apply_setting(&mut active, &claim, gpu, &site, window, setting);
        self.active = Some(active);
    }

    fn read_baseline(
        &self,
        active: &TunedClaim,
        gpu: &LockedGpu,
        site: &Site,
    ) -> (GpuSettings, SettingRange) {
        let mut untuned = gpu.journal.entry.clone();
        untuned
            .claims
            .iter_mut()
            .for_each(|claim| claim.tuning = None);
        let mut observation = Observation::default();
        // An AMD GPU's clock range is readable, and part of the baseline.
        observation.read_settings(gpu.device, [SettingKind::PowerLimit, SettingKind::GpuClock]);
        let settings = compute_plan(
            &untuned,
            observation.get_settings(),
            &site.read_policy(gpu.device).0,
            site.now,
        )
        .settings;
        let mut range = compute_range(&self.capabilities, &settings);
        range
            .ceilings_mhz
            .retain(|_| active.ceiling_failure_count < MAX_FAILURE_COUNT);
        range
            .caps_w
            .take_if(|_| active.cap_failure_count >= MAX_FAILURE_COUNT);
        (settings, range)
    }

    fn apply_setting(
        &self,
        active: &mut TunedClaim,
        claim: &Claim,
        gpu: &mut LockedGpu,
        site: &Site,
        window: u64,
        setting: Setting,
    ) {
        let expires_at = get_window_start(window + u64::from(SETTING_EXPIRY_WINDOWS));
        let tuning = TuningOverride {
            max_baseline_limit: (active.baseline.0.limit)
                .filter(|limit| active.controller.depends_on_limit(limit.as_watts_f64())),
            ..create_override(setting, &self.capabilities, expires_at)
        };
        let renewal_time = get_window_start(window + RENEWAL_WINDOWS);
        let is_current = claim.tuning.is_some_and(|present| {
            TuningOverride {
                expires_at,
                ..present
            } == tuning
                && (renewal_time..=tuning.expires_at).contains(&present.expires_at)
        });
        if is_current && active.is_applied {
            return;
        }
        let set_override = |claims: &mut Vec<Claim>| {
            claims
                .iter_mut()
                .for_each(|claim| claim.tuning = active.is_for_claim(claim).then_some(tuning));
        };
        let report = gpu.converge_under(site, ConvergeTrigger::Edit, set_override);
        let is_lock_refused = tuning.gpu_clock.is_some()
            && report
                .notes
                .contains(&PlanNote::UnsupportedLock(SettingKind::GpuClock));
        active.is_applied = report.failures.is_empty() && !is_lock_refused;
        for failure in &report.failures {
            log::warn!(
                "job {}: cannot tune {} to {setting}: {failure}",
                active.job,
                gpu.journal.entry.gpu.uuid
            );
        }
        match setting {
            Setting::ClockCeiling { .. } if is_lock_refused => {
                active.ceiling_failure_count = MAX_FAILURE_COUNT
            }
            Setting::ClockCeiling { .. } => {
                active.ceiling_failure_count += u32::from(!active.is_applied)
            }
            Setting::PowerCap { .. } => active.cap_failure_count += u32::from(!active.is_applied),
            Setting::Baseline => {}
        }
    }
}

impl TunedClaim {
    fn resume(
        store: &Store,
        entry: &JournalEntry,
        claim: &Claim,
        parameters: JobParameters,
        window: u64,
    ) -> Self {
        let mut file = GpuTuningFile::load_or_quarantine(store, claim.job, &entry.gpu.uuid);
        let is_same = |stored: &ClaimAccount| {
            stored.step == claim.step
                && stored.account.get_job().max_slowdown == parameters.max_slowdown
        };
        file.close_accounts(|stored| stored.step != claim.step || is_same(stored));
        let stored = file.claims.iter().find(|stored| is_same(stored));
        let account = stored.map_or_else(
            || Account::new(parameters, window),
            |stored| stored.account.clone(),
        );
        Self {
            job: claim.job,
            step: claim.step,
            max_slowdown: claim.target.max_slowdown,
            controller: Controller::new(account, SettingRange::default()),
            file,
            baseline: Default::default(),
            is_applied: false,
            has_checked_site_lock: false,
            ceiling_failure_count: 0,
            cap_failure_count: 0,
        }
    }

    /// A budget moves the limit often, so the controller keeps the models that still hold.
    fn follow_power_limit(&mut self, (settings, range): &(GpuSettings, SettingRange)) {
        let limits = self.baseline.0.limit.zip(settings.limit);
        if let Some((from, to)) = limits.filter(|(from, to)| from != to) {
            let (from_w, to_w) = (from.as_watts_f64(), to.as_watts_f64());
            (self.controller).move_power_limit(from_w, to_w, range.caps_w.clone());
            self.baseline.0.limit = Some(to);
            self.baseline.1.caps_w.clone_from(&range.caps_w);
        }
    }

    fn save_account(&mut self, store: &Store, account: Account, entry: &JournalEntry, window: u64) {
        let file = &mut self.file;
        file.claims.retain(|stored| stored.step != self.step);
        file.claims.push(ClaimAccount {
            step: self.step,
            account,
        });
        file.close_accounts(|stored| {
            entry
                .claims
                .iter()
                .any(|claim| (claim.job, claim.step) == (self.job, stored.step))
        });
        let (state, setting) = (self.controller.get_state(), self.controller.get_setting());
        file.progress = Some(Progress {
            state,
            setting,
            baseline_power: (self.controller.get_baseline_power())
                .map(|watts| Milliwatts::from_watts(watts as u64)),
            time: get_window_start(window),
        });
        if let Err(error) = file.save(store, self.job, &entry.gpu.uuid) {
            log::warn!(
                "job {}: cannot store the tuner's estimates: {error}",
                self.job
            );
        }
    }

    fn is_for_claim(&self, claim: &Claim) -> bool {
        (self.job, self.step) == (claim.job, claim.step)
            && self.max_slowdown == claim.target.max_slowdown
    }
}
