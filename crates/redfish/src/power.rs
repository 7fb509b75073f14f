//! A node's power limits: each GPU's target, and the requests that reach it.

use gpupower_base::{Milliwatts, PowerRange};
use gpupower_node::limit::divide_limit;
use jiff::Timestamp;
use serde_json::json;

use crate::change::{Change, Effect, Gpu, Intent};
use crate::error::BmcError;
use crate::http::Client;
use crate::limit::Limit;
use crate::power_plan::{Lifetime, PlanOptions, PowerPlan, PowerWrite, plan_power};
use crate::report::GpuReport;
use crate::resources::{PowerReading, ResourcePath};
use crate::state::SavedGpu;

const METRICS: &str = "EnvironmentMetrics";

pub(crate) fn read_power(client: &Client, gpu: &ResourcePath) -> Result<PowerReading, BmcError> {
    PowerReading::from_metrics(&client.get(&gpu.join(METRICS))?).ok_or(BmcError::NoPowerLimit)
}

/// Each GPU's share of `limit`, which must be within every range that is known.
pub(crate) fn compute_shares(
    limit: &Limit,
    ranges: &[Option<PowerRange>],
) -> Result<Vec<Option<Milliwatts>>, BmcError> {
    let Some(value) = limit.value else {
        return Ok(vec![None; ranges.len()]);
    };
    let known_ranges: Vec<PowerRange> = ranges.iter().flatten().copied().collect();
    if limit.is_total && known_ranges.len() < ranges.len() {
        return Err(BmcError::TotalNeedsEveryGpu);
    }
    let mut shares = divide_limit(value, limit.is_total, &known_ranges)?.into_iter();
    let get_share = |range: &Option<PowerRange>| range.and_then(|_| shares.next());
    Ok(ranges.iter().map(get_share).collect())
}

/// The lowest active limit of each GPU. One that was valid when it was set, but cannot be divided
/// now, is approximated: a GPU that fails must not keep the others unlimited.
pub(crate) fn compute_targets(
    limits: &[Limit],
    ranges: &[Option<PowerRange>],
    now: Timestamp,
) -> Vec<Option<u32>> {
    let mut targets = vec![None; ranges.len()];
    for limit in limits.iter().filter(|limit| limit.is_active_at(now)) {
        let shares = compute_shares(limit, ranges).unwrap_or_else(|_| {
            let share_count = if limit.is_total { ranges.len() } else { 1 } as u64;
            let approximate = |range: &Option<PowerRange>| {
                let PowerRange { min, default, max } = (*range)?;
                let whole = limit
                    .value?
                    .to_milliwatts(Milliwatts(default.0 * share_count));
                Some(Milliwatts(whole.0 / share_count).clamp(min, max))
            };
            ranges.iter().map(approximate).collect()
        });
        for (target, share) in targets.iter_mut().zip(shares) {
            let share_w = share.map(|share| (share.0 / 1000) as u32);
            *target = share_w.into_iter().chain(*target).min();
        }
    }
    targets
}

struct PowerChange {
    gpu: ResourcePath,
    reading: PowerReading,
    plan: PowerPlan,
}

/// Updates `gpu.saved` with what must be stored before the change is written.
pub(crate) fn plan_power_change(
    gpu: &mut Gpu,
    reading: PowerReading,
    target_w: Option<u32>,
    (intent, options): (Intent, PlanOptions),
) -> Result<Option<Box<dyn Change>>, BmcError> {
    (gpu.report.site_limit_w, gpu.report.limit_w) = (target_w, reading.enforced_w);
    gpu.report.range = Some(reading.range);
    let saved = gpu.saved.power.clone().unwrap_or_default();
    if gpu.saved.power.is_none() && target_w.is_none() && reading.requests.is_none() {
        return Ok(None);
    }
    let was_confirmed = target_w.is_some() && saved.confirmed_w == target_w;
    let plan = plan_power(saved, &reading, target_w, options)?;
    let baseline = plan.saved.baseline;
    let other_request_w = baseline
        .one_shot_w
        .into_iter()
        .chain(baseline.persistent_w)
        .min();
    gpu.report.other_request_w = other_request_w.filter(|&watts| watts < reading.get_default_w());
    if intent == Intent::Preview || gpu.saved.power.is_none() && target_w.is_none() {
        return Ok(None);
    }
    let is_satisfied = plan.is_satisfied_by(&reading, was_confirmed || plan.writes.is_empty())
        || options.has_late_write && plan.is_at_target(&reading)
        || target_w.is_some_and(|watts| reading.is_held_at_or_below(watts));
    if intent == Intent::Inspect || intent == Intent::Continue && was_confirmed {
        return match (is_satisfied, target_w) {
            (true, _) => Ok(None),
            (false, Some(_)) => Err(BmcError::NotInEffect),
            (false, None) => Err(BmcError::NotRestored),
        };
    }
    gpu.saved.power = Some(plan.saved.clone());
    let gpu = gpu.path.clone();
    Ok(Some(Box::new(PowerChange { gpu, reading, plan })))
}

impl Change for PowerChange {
    fn has_writes(&self) -> bool {
        !self.plan.writes.is_empty()
    }

    fn write(&self, client: &Client) -> Result<(), BmcError> {
        let send = |write: &PowerWrite| match *write {
            PowerWrite::Set(lifetime, watts) => {
                let mut body = json!({"PowerLimitWatts": {"SetPoint": watts}});
                // Only when it is true, since older firmware lacks the member.
                if lifetime == Lifetime::Persistent {
                    body["Oem"] = json!({"Nvidia": {"PowerLimitPersistency": true}});
                }
                client.patch(&self.gpu.join(METRICS), body)
            }
            PowerWrite::Clear => {
                let action = self.reading.clear_action.as_ref();
                client.post(action.ok_or(BmcError::NoPowerLimit)?, json!({}))
            }
        };
        self.plan.writes.iter().try_for_each(send)
    }

    fn read_back(
        &self,
        client: &Client,
        report: &mut GpuReport,
        was_accepted: bool,
    ) -> Result<Effect, BmcError> {
        if !self.has_writes() && self.plan.is_satisfied_by(&self.reading, true) {
            return Ok(Effect::Confirmed);
        }
        report.limit_w = None;
        let reading = read_power(client, &self.gpu)?;
        report.limit_w = reading.enforced_w;
        // An unchanged reading is no evidence for a write that failed.
        if !was_accepted && reading == self.reading {
            return Ok(Effect::Absent);
        }
        let is_at_target = self.plan.is_at_target(&reading);
        let was_written = was_accepted || is_at_target;
        Ok(if self.plan.is_satisfied_by(&reading, was_written) {
            Effect::Confirmed
        } else if was_accepted && is_at_target {
            // A write refreshes only the enforced limit. Waiting for the BMC's next poll would
            // delay the limits of the nodes beyond `fanout`.
            Effect::Provisional
        } else {
            Effect::Absent
        })
    }

    fn commit(self: Box<Self>, saved: &mut SavedGpu) {
        saved.power = self.plan.into_confirmed();
    }
}
