//! From the site's configuration and limits to the policy for one GPU.

use std::io;
use std::time::Duration;

use gpupower_base::store::{Store, compute_stable_hash};
use gpupower_base::time::get_current_time;
use gpupower_base::{Capabilities, Milliwatts, PowerRange, SettingKind};
use gpupower_config::Config;
use gpupower_control::{ControlError, JournalEntry, SiteCeiling, SitePolicy};
use gpupower_device::{Device, DeviceError};
use gpupower_profiles::{Power, Profile, Resolution, Values, resolve_profile};
use jiff::Timestamp;

use super::allocation::Allocation;
use super::limits::SiteLimit;

/// A window has no stored end time, so a GPU that is ramping up from one is checked this often.
const WINDOW_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub struct Site<'a> {
    config: &'a Config,
    pub limits: Vec<SiteLimit>,
    /// Why the limits could not be read. `limits` is then their backup, if that is readable.
    pub error: Option<io::Error>,
    /// The node's share of the cluster's budget.
    pub allocation: Option<Allocation>,
    /// Neither copy of the limits, or of the allocation, could be read.
    pub(crate) is_incomplete: bool,
    /// While `is_incomplete`, the ceilings that GPUs had before a reboot, with their UUIDs.
    earlier_ceilings: Vec<(String, Milliwatts)>,
    pub now: Timestamp,
    applies_windows: bool,
}

/// Resolves a profile on a GPU, and reads only the capabilities that the profile can need there.
pub fn resolve_on_device(
    profile: &Profile,
    user_values: &Values,
    device: &dyn Device,
) -> Result<Resolution, DeviceError> {
    let name = device.read_capabilities(&[])?.name;
    let mut kinds = Vec::new();
    for values in [
        Some(profile.get_values(&name)),
        profile.get_fallback_values(&name),
        Some(*user_values),
    ]
    .into_iter()
    .flatten()
    {
        kinds.extend(values.power_limit.map(|_| SettingKind::PowerLimit));
        kinds.extend(
            values
                .min_gpu_clock
                .or(values.max_gpu_clock)
                .map(|_| SettingKind::GpuClock),
        );
        kinds.extend(values.memory_clock.map(|_| SettingKind::MemoryClock));
        kinds.extend((!values.wpps.is_empty()).then_some(SettingKind::WorkloadProfiles));
    }
    Ok(resolve_profile(
        profile,
        user_values,
        &device.read_capabilities(&kinds)?,
    ))
}

impl<'a> Site<'a> {
    pub fn load(config: &'a Config, store: &Store) -> Self {
        let (limits, error) = match SiteLimit::load_all(store) {
            Ok(limits) => (Some(limits), None),
            Err(error) => (SiteLimit::load_backup(store), Some(error)),
        };
        let allocation = Allocation::load(store);
        let is_incomplete = limits.is_none() || allocation.is_err();
        let earlier_boots = is_incomplete.then(|| store.list_earlier_boots());
        let earlier_ceilings = (earlier_boots.iter().flatten())
            .flat_map(JournalEntry::load_all)
            .filter_map(|entry| Some((entry.gpu.uuid, entry.site_ceiling?)));
        Self {
            config,
            is_incomplete,
            earlier_ceilings: earlier_ceilings.collect(),
            allocation: allocation.ok().flatten(),
            limits: limits.unwrap_or_default(),
            error,
            now: get_current_time(),
            applies_windows: true,
        }
    }

    /// With no limit and no window: only the declared baseline is left.
    pub fn without_limits(config: &'a Config) -> Self {
        Self {
            config,
            limits: Vec::new(),
            error: None,
            allocation: None,
            is_incomplete: false,
            earlier_ceilings: Vec::new(),
            now: get_current_time(),
            applies_windows: false,
        }
    }

    /// Ends the selected limits at `time`. GPUs still ramp up from those that have begun.
    pub fn end_limits(&mut self, time: Timestamp, is_selected: impl Fn(&SiteLimit) -> bool) {
        let now = self.now;
        self.limits.retain(|limit| {
            !is_selected(limit) || limit.has_begun_at(now) || limit.start < Some(time)
        });
        for limit in self.limits.iter_mut().filter(|limit| is_selected(limit)) {
            limit.until = Some(limit.until.map_or(time, |until| until.min(time)));
        }
        self.remove_ended_limits();
    }

    /// The limits that hold a GPU which steps up `delay` after their end.
    fn list_holding_limits(&self, delay: Duration) -> impl Iterator<Item = &SiteLimit> {
        let limits = self.limits.iter();
        limits.filter(move |limit| {
            limit.has_begun_at(self.now) && !limit.has_ended_at(self.now - delay)
        })
    }

    pub fn list_active_limits(&self) -> impl Iterator<Item = &SiteLimit> {
        self.list_holding_limits(Duration::ZERO)
    }

    /// Drops the limits that no GPU is ramping up from any more, and returns whether there were any.
    pub fn remove_ended_limits(&mut self) -> bool {
        let (count, earliest) = (self.limits.len(), self.now - self.get_ramp_spread());
        self.limits.retain(|limit| !limit.has_ended_at(earliest));
        self.limits.len() < count
    }

    fn get_ramp_spread(&self) -> Duration {
        self.config
            .ramp
            .map_or(Duration::ZERO, |ramp| ramp.spread.0)
    }

    /// How long this GPU waits before it steps up. UUIDs are random, so nodes need not coordinate.
    pub fn get_ramp_delay(&self, uuid: &str) -> Duration {
        let fraction = compute_stable_hash(uuid).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        Duration::from_millis(
            ((u128::from(fraction) * self.get_ramp_spread().as_millis()) >> 32) as u64,
        )
    }

    pub(crate) fn list_window_limits(&self, time: Timestamp) -> Vec<Power> {
        self.config
            .window_limits(time)
            .filter(|_| self.applies_windows)
            .collect()
    }

    pub fn find_budget_coordinator(&self) -> Option<String> {
        let allocation = self
            .allocation
            .as_ref()
            .filter(|stored| stored.is_active_at(self.now));
        allocation.map(|stored| stored.grant.version.coordinator.clone())
    }

    /// Then every GPU is at its minimum limit, unless a job's license covers more.
    fn has_admission(&self) -> bool {
        self.applies_windows && self.config.admission.is_some()
    }

    /// Whether any limit, window, license or budget may hold a GPU now.
    pub fn is_limiting(&self) -> bool {
        let earliest = self.now - self.get_ramp_spread();
        self.has_admission()
            || !self.earlier_ceilings.is_empty()
            || self
                .list_holding_limits(self.get_ramp_spread())
                .next()
                .is_some()
            || (self.allocation.as_ref()).is_some_and(|stored| stored.is_active_at(earliest))
            || [self.now, earliest]
                .iter()
                .any(|&time| !self.list_window_limits(time).is_empty())
    }

    /// The lowest limit on the GPU with this UUID and power range.
    pub fn compute_ceiling(&self, uuid: &str, range: PowerRange) -> SiteCeiling {
        let delay = self.get_ramp_delay(uuid);
        let list_limits = || self.list_holding_limits(delay);
        let (open, ramping) = (
            self.list_window_limits(self.now),
            self.list_window_limits(self.now - delay),
        );
        let next_poll = ramping
            .iter()
            .any(|limit| !open.contains(limit))
            .then(|| self.now + WINDOW_POLL_INTERVAL);
        let earlier_ceilings = (self.earlier_ceilings.iter())
            .filter(|(limited_uuid, _)| limited_uuid == uuid)
            .map(|&(_, ceiling)| Power::Absolute(ceiling));
        let powers = list_limits()
            .filter_map(|limit| limit.value.get_power_for_gpu(uuid))
            .chain(open)
            .chain(ramping)
            .chain(earlier_ceilings);
        let limit = powers
            .map(|power| power.to_milliwatts(range.default).max(range.min))
            .min();
        let allocation =
            (self.allocation.as_ref()).filter(|stored| stored.is_active_at(self.now - delay));
        let share = allocation.and_then(|stored| stored.grant.get_ceiling(uuid, range.min));
        SiteCeiling {
            limit: limit.into_iter().chain(share).min(),
            is_budget: share.is_some_and(|share| limit.is_none_or(|limit| share < limit)),
            next_change: list_limits()
                .filter_map(|limit| Some(limit.until? + delay))
                .chain(allocation.and_then(|stored| Some(stored.until? + delay)))
                .chain(next_poll)
                .min(),
            is_incomplete: self.is_incomplete,
        }
    }

    fn build_policy(
        &self,
        uuid: &str,
        range: Option<PowerRange>,
        declared: Option<Resolution>,
    ) -> SitePolicy {
        let without_range = SiteCeiling {
            is_incomplete: self.is_incomplete || self.is_limiting(),
            ..SiteCeiling::default()
        };
        SitePolicy {
            ceiling: range.map_or(without_range, |range| self.compute_ceiling(uuid, range)),
            declared: declared.unwrap_or_default().target.settings,
            unlicensed_limit: range
                .filter(|_| self.has_admission())
                .map(|range| range.min),
            ramp: range
                .filter(|_| self.config.ramp.is_some())
                .map(|range| (range.min, self.get_ramp_spread())),
            ..SitePolicy::default()
        }
    }

    /// The policy for a board that is not here.
    pub fn compute_model_policy(&self, board: &Capabilities) -> SitePolicy {
        let declared = self
            .config
            .baseline()
            .map(|baseline| resolve_profile(baseline, &Values::default(), board));
        SitePolicy {
            // The job would hold a license for its profile.
            unlicensed_limit: None,
            ..self.build_policy("", board.power_range, declared)
        }
    }

    /// The policy for `device`, and why it is incomplete. What can be read of it still applies.
    pub fn read_policy(&self, device: &dyn Device) -> (SitePolicy, Vec<ControlError>) {
        let mut errors: Vec<ControlError> = Vec::new();
        let mut range = None;
        if self.is_limiting() || self.config.ramp.is_some() {
            match device.read_capabilities(&[SettingKind::PowerLimit]) {
                Ok(capabilities) => range = capabilities.power_range,
                Err(error) => errors.push(error.into()),
            }
        }
        let declared = self
            .config
            .baseline()
            .map(|baseline| resolve_on_device(baseline, &Values::default(), device));
        let declared = declared
            .transpose()
            .map_err(|error| errors.push(error.into()))
            .unwrap_or_default();
        (
            self.build_policy(&device.get_ref().uuid, range, declared),
            errors,
        )
    }
}
