//! Decides what to write to one GPU's power limit. It is pure.

use serde::{Deserialize, Serialize};

use crate::error::BmcError;
use crate::resources::{PowerReading, Requests};

/// One of the two members of [`Requests`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Lifetime {
    OneShot,
    Persistent,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PowerWrite {
    Set(Lifetime, u32),
    /// Removes both requests.
    Clear,
}

/// What is saved before the first write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SavedPower {
    /// The requests that a restore returns to.
    pub baseline: Requests,
    /// Every request of gpupower's that the GPU may have. Any other is another client's.
    pub written: Vec<(Lifetime, u32)>,
    /// The limit that was last read back, while no other write has been attempted.
    pub confirmed_w: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PlanOptions {
    /// `exclusive` in `[bmc]`.
    pub is_exclusive: bool,
    /// An earlier write may still take effect, or may not show yet.
    pub has_late_write: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PowerPlan {
    pub saved: SavedPower,
    pub target_w: Option<u32>,
    pub desired: Requests,
    pub writes: Vec<PowerWrite>,
}

/// The persistent request comes first, in case writing it also replaces the one-shot limit.
const LIFETIMES: [Lifetime; 2] = [Lifetime::Persistent, Lifetime::OneShot];

impl Lifetime {
    fn get(self, mut requests: Requests) -> Option<u32> {
        *self.get_mut(&mut requests)
    }

    fn get_mut(self, requests: &mut Requests) -> &mut Option<u32> {
        match self {
            Self::OneShot => &mut requests.one_shot_w,
            Self::Persistent => &mut requests.persistent_w,
        }
    }
}

impl SavedPower {
    fn list_written_watts(&self) -> impl DoubleEndedIterator<Item = u32> {
        self.written.iter().map(|&(_, watts)| watts)
    }

    /// For firmware that reports the enforced limit only. `None` if that is below the default for
    /// an unknown reason: it may be an in-band limit, which must not become a baseline.
    fn infer_requests(
        &self,
        enforced_w: u32,
        default_w: u32,
        is_exclusive: bool,
    ) -> Option<Requests> {
        let has_no_foreign_request = is_exclusive || enforced_w >= default_w;
        let is_own =
            |&watts: &u32| watts == enforced_w || watts > enforced_w && has_no_foreign_request;
        let one_shot_w = self.list_written_watts().rfind(is_own);
        (one_shot_w.is_some() || has_no_foreign_request).then_some(Requests {
            one_shot_w,
            persistent_w: None,
        })
    }
}

/// `target_w` is `None` for a restore. The plan never raises another client's request.
pub(crate) fn plan_power(
    mut saved: SavedPower,
    reading: &PowerReading,
    target_w: Option<u32>,
    options: PlanOptions,
) -> Result<PowerPlan, BmcError> {
    let current = match reading.requests {
        Some(requests) => requests,
        None => {
            let enforced_w = reading.enforced_w.ok_or(BmcError::NoPowerLimit)?;
            match saved.infer_requests(enforced_w, reading.get_default_w(), options.is_exclusive) {
                Some(requests) => requests,
                None => return plan_without_requests(saved, enforced_w, target_w),
            }
        }
    };
    for lifetime in LIFETIMES {
        let watts = lifetime.get(current);
        if !watts.is_some_and(|watts| saved.written.contains(&(lifetime, watts))) {
            *lifetime.get_mut(&mut saved.baseline) = watts;
        }
    }

    // Writing over the existing request keeps the other one null, so the restore is exact.
    let own_lifetime = match (reading.requests, saved.baseline.one_shot_w) {
        (Some(_), None) => Lifetime::Persistent,
        _ => Lifetime::OneShot,
    };
    let mut desired = saved.baseline;
    let own_w = target_w.filter(|&watts| own_lifetime.get(desired).is_none_or(|w| watts < w));
    if let Some(watts) = own_w {
        *own_lifetime.get_mut(&mut desired) = Some(watts);
    }

    let is_stale = |lifetime: Lifetime| {
        let is_uncertain = options.has_late_write || reading.requests.is_none() && own_w.is_some();
        lifetime.get(current) != lifetime.get(desired)
            || is_uncertain && saved.written.iter().any(|entry| entry.0 == lifetime)
    };
    let mut writes = Vec::new();
    if desired == Requests::default() && reading.clear_action.is_some() {
        writes.extend(
            LIFETIMES
                .into_iter()
                .any(is_stale)
                .then_some(PowerWrite::Clear),
        );
    } else {
        for lifetime in LIFETIMES {
            // Only Clear can make a request null. The default limit has the same effect.
            let watts = lifetime.get(desired);
            if is_stale(lifetime) || !writes.is_empty() && watts.is_some() {
                let watts = watts.unwrap_or(reading.get_default_w());
                writes.push(PowerWrite::Set(lifetime, watts));
            }
        }
    }
    if let Some(entry) = own_w.map(|watts| (own_lifetime, watts)) {
        saved.written.retain(|&other| other != entry);
        saved.written.push(entry);
    }
    saved.confirmed_w = None;
    Ok(PowerPlan {
        saved,
        target_w,
        desired,
        writes,
    })
}

/// Writes nothing, since a write could destroy another client's request.
fn plan_without_requests(
    saved: SavedPower,
    enforced_w: u32,
    target_w: Option<u32>,
) -> Result<PowerPlan, BmcError> {
    let own_w = saved
        .list_written_watts()
        .rfind(|&watts| watts > enforced_w);
    // `written` also has the writes that the BMC refused.
    if own_w != target_w || target_w.is_some() && saved.confirmed_w != target_w {
        return Err(BmcError::UnknownRequest(enforced_w));
    }
    Ok(PowerPlan {
        saved,
        target_w,
        desired: Requests {
            one_shot_w: own_w,
            persistent_w: None,
        },
        writes: Vec::new(),
    })
}

impl PowerPlan {
    pub fn is_at_target(&self, reading: &PowerReading) -> bool {
        self.target_w.is_some() && reading.enforced_w == self.target_w
    }

    /// `was_written` says that the writes are known to have reached the GPU. Where the firmware
    /// reports no requests, an in-band limit gives the same reading as they do.
    pub fn is_satisfied_by(&self, reading: &PowerReading, was_written: bool) -> bool {
        let default_w = reading.get_default_w();
        let is_enforced = |target_w| reading.enforced_w.is_some_and(|watts| watts <= target_w);
        let has_requests = match (reading.requests, reading.enforced_w, self.target_w) {
            (Some(requests), ..) => LIFETIMES.into_iter().all(|lifetime| {
                let get_watts = |requests| lifetime.get(requests).unwrap_or(default_w);
                get_watts(requests) == get_watts(self.desired)
            }),
            (None, None, _) => false,
            (None, Some(_), Some(_)) => was_written,
            (None, Some(watts), None) => was_written || watts >= default_w,
        };
        has_requests && self.target_w.is_none_or(is_enforced)
    }

    /// What to keep once the plan is confirmed and no earlier write can take effect any more.
    pub fn into_confirmed(mut self) -> Option<SavedPower> {
        let desired = self.desired;
        (self.saved.written).retain(|&(lifetime, watts)| lifetime.get(desired) == Some(watts));
        self.saved.confirmed_w = self.target_w;
        self.target_w.map(|_| self.saved)
    }
}
