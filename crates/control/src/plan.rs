//! What a GPU's settings should be, given its baseline, its claims and the site. Pure.

use std::collections::BTreeSet;
use std::fmt;
use std::time::Duration;

use gpupower_base::{
    ClockRange, GpuSettings, Megahertz, Milliwatts, SettingKind, SettingValue, Target,
    WorkloadProfileSet, wpps,
};
use jiff::Timestamp;

use crate::journal::{JournalEntry, TuningOverride};

/// The lowest of the site's limits and open windows on one GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SiteCeiling {
    pub limit: Option<Milliwatts>,
    /// When it may next change without a command.
    pub next_change: Option<Timestamp>,
    /// Some limit could not be read, so the one that was applied last holds too.
    pub is_incomplete: bool,
    /// `limit` is the GPU's share of the cluster's budget.
    pub is_budget: bool,
}

/// What the site imposes on one GPU.
#[derive(Clone, Debug, Default)]
pub struct SitePolicy {
    pub ceiling: SiteCeiling,
    /// The `[baseline]` table: what the site sets outside gpupower.
    pub declared: GpuSettings,
    /// The board's minimum power limit and the ramp's duration, where the site has a ramp.
    pub ramp: Option<(Milliwatts, Duration)>,
    /// Under admission, the board's minimum power limit, which only a job's license raises.
    pub unlicensed_limit: Option<Milliwatts>,
    /// A job on the GPU uses `--gpu-freq`, so a clock lock that shows there is not the site's.
    pub has_gpu_freq_job: bool,
}

/// Why the plan differs from what the active claim requests.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum PlanNote {
    BaselineLimit(Milliwatts),
    SiteLimit(Milliwatts),
    License(Milliwatts),
    Budget(Milliwatts),
    Ramp(Duration),
    SiteMaxQ,
    Displaced(WorkloadProfileSet),
    SiteClock(Megahertz),
    UnsupportedLock(SettingKind),
}

impl fmt::Display for PlanNote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BaselineLimit(limit) => write!(
                f,
                "the limit stays at the baseline of {limit} that the site had set"
            ),
            Self::SiteLimit(limit) => write!(f, "a site limit holds the GPU at {limit}"),
            Self::License(limit) => write!(f, "the job's license holds the GPU at {limit}"),
            Self::Budget(limit) => write!(
                f,
                "the cluster's power budget holds the GPU at {limit}, until it moves watts here"
            ),
            Self::Ramp(spread) => write!(
                f,
                "the GPUs start low and step up within {} s",
                spread.as_secs()
            ),
            Self::SiteMaxQ => f.write_str("the site's WPPS max-q stays in place of the profile's"),
            Self::Displaced(profiles) => write!(
                f,
                "WPPS {} is set aside meanwhile",
                wpps::format_names(*profiles)
            ),
            Self::SiteClock(clock) => write!(f, "the clock stays under the site's {clock}"),
            Self::UnsupportedLock(kind) => {
                write!(f, "cannot lock the {kind}: the board does not support it")
            }
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Every setting's value, with the baseline's or the site's lock where nothing else applies.
    pub settings: GpuSettings,
    /// The kinds that a claim or a site limit requests. The others are restored or left alone.
    pub requested_kinds: BTreeSet<SettingKind>,
    /// The workload profiles that must show in the enforced set.
    pub enforced_profiles: WorkloadProfileSet,
    pub site_ceiling: Option<Milliwatts>,
    /// The site limit is below what the GPU would otherwise have.
    pub is_site_limited: bool,
    pub next_change: Option<Timestamp>,
    pub notes: Vec<PlanNote>,
}

/// The kinds whose current value `compute_plan` needs.
pub(crate) fn list_relevant_kinds(
    entry: &JournalEntry,
    policy: &SitePolicy,
    now: Timestamp,
) -> BTreeSet<SettingKind> {
    compute_plan(entry, GpuSettings::default(), policy, now).requested_kinds
}

/// `current` supplies the baseline of the settings that `entry` does not manage yet.
pub fn compute_plan(
    entry: &JournalEntry,
    current: GpuSettings,
    policy: &SitePolicy,
    now: Timestamp,
) -> Plan {
    let claim = entry.find_active_claim();
    let target = claim.map(|claim| claim.target).unwrap_or_default();
    let tuning = claim
        .and_then(|claim| claim.tuning)
        .filter(|tuning| tuning.expires_at > now);
    let mut plan = Plan {
        settings: entry.get_baseline_settings(current),
        requested_kinds: target.settings.list_kinds().collect(),
        ..Plan::default()
    };
    plan.plan_power_limit(entry, &target, policy, now);
    plan.plan_workload_profiles(&target);
    plan.plan_clocks(entry, &target, policy);
    tuning.inspect(|tuning| plan.apply_tuning(tuning));
    plan
}

impl Plan {
    /// The value to write for `kind`.
    pub(crate) fn get_value(&self, kind: SettingKind) -> Option<SettingValue> {
        match kind {
            SettingKind::WorkloadProfiles => {
                Some(SettingValue::WorkloadProfiles(self.settings.wpps))
            }
            _ => self.settings.get_value(kind).or(kind.get_unlocked_value()),
        }
    }

    fn schedule_change(&mut self, time: Option<Timestamp>) {
        self.next_change = self.next_change.into_iter().chain(time).min();
    }

    fn plan_power_limit(
        &mut self,
        entry: &JournalEntry,
        target: &Target,
        policy: &SitePolicy,
        now: Timestamp,
    ) {
        let last_ceiling = entry.site_ceiling.filter(|_| policy.ceiling.is_incomplete);
        let share = entry.claims.iter().find_map(|claim| claim.license_share);
        let licensed_limit = (policy.unlicensed_limit)
            .map(|minimum| Milliwatts(minimum.0.saturating_add(share.unwrap_or_default().0)));
        let ceilings = [policy.ceiling.limit, last_ceiling, licensed_limit];
        self.site_ceiling = ceilings.into_iter().flatten().min();
        let ramp_end = entry
            .claims
            .iter()
            .filter_map(|claim| claim.ramp_until)
            .find(|&end| end > now);
        self.schedule_change(policy.ceiling.next_change);
        self.schedule_change(ramp_end);
        if self.site_ceiling.is_some() || ramp_end.is_some() {
            self.requested_kinds.insert(SettingKind::PowerLimit);
        }
        let Some(baseline) = self.settings.limit else {
            return;
        };
        let mut limit = target.settings.limit.unwrap_or(baseline);
        if limit > baseline && !target.may_raise {
            self.notes.push(PlanNote::BaselineLimit(baseline));
            limit = baseline;
        }
        if let Some(ceiling) = self.site_ceiling.filter(|&ceiling| ceiling < limit) {
            self.notes.push(if licensed_limit == Some(ceiling) {
                PlanNote::License(ceiling)
            } else if policy.ceiling.is_budget {
                PlanNote::Budget(ceiling)
            } else {
                PlanNote::SiteLimit(ceiling)
            });
            (limit, self.is_site_limited) = (ceiling, true);
        }
        if let Some((minimum, spread)) = policy.ramp.filter(|_| ramp_end.is_some()) {
            self.notes.push(PlanNote::Ramp(spread));
            limit = limit.min(minimum);
        }
        self.settings.limit = Some(limit);
    }

    fn plan_workload_profiles(&mut self, target: &Target) {
        let displaced = self.settings.wpps & target.displaces;
        // Displacing the site's Max-Q would raise the power, like raising its limit.
        if wpps::MAX_Q_LEVELS.iter().any(|&id| displaced.contains(id)) && !target.may_raise {
            return self.notes.push(PlanNote::SiteMaxQ);
        }
        if !displaced.is_empty() {
            self.notes.push(PlanNote::Displaced(displaced));
        }
        self.settings.wpps = (self.settings.wpps - displaced) | target.settings.wpps;
        self.enforced_profiles = target.settings.wpps;
    }

    fn plan_clocks(&mut self, entry: &JournalEntry, target: &Target, policy: &SitePolicy) {
        // The baseline has a range only on a board that can read it back.
        let site_range = (policy
            .declared
            .gpu_clock
            .or(entry.site_clock_lock)
            .into_iter())
        .chain(self.settings.gpu_clock)
        .min_by_key(|range| range.max);
        let site_memory = policy.declared.memory_clock;
        self.settings.gpu_clock = target.settings.gpu_clock.or(site_range);
        self.settings.memory_clock = target.settings.memory_clock.or(site_memory);
        if target.may_raise {
            return;
        }
        if let Some((range, site)) = self
            .settings
            .gpu_clock
            .zip(site_range)
            .filter(|(range, site)| range.max > site.max)
        {
            self.notes.push(PlanNote::SiteClock(site.max));
            self.settings.gpu_clock = Some(lower_ceiling(range, site.max));
        }
        self.settings.memory_clock = self
            .settings
            .memory_clock
            .into_iter()
            .chain(site_memory)
            .min();
    }

    fn apply_tuning(&mut self, tuning: &TuningOverride) {
        self.schedule_change(Some(tuning.expires_at));
        let limits = self.settings.limit.zip(tuning.max_baseline_limit);
        if limits.is_some_and(|(planned, max)| planned > max) {
            return;
        }
        if let Some(limit) = tuning.limit {
            self.requested_kinds.insert(SettingKind::PowerLimit);
            self.settings.limit = self.settings.limit.map(|planned| planned.min(limit));
        }
        if let Some(range) = tuning.gpu_clock {
            self.requested_kinds.insert(SettingKind::GpuClock);
            self.settings.gpu_clock = Some(
                self.settings
                    .gpu_clock
                    .map_or(range, |planned| lower_ceiling(planned, range.max)),
            );
        }
    }
}

fn lower_ceiling(range: ClockRange, ceiling: Megahertz) -> ClockRange {
    ClockRange {
        min: range.min.min(ceiling),
        max: range.max.min(ceiling),
    }
}
