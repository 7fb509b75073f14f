//! A node's workload profiles. They are found by name, since a BMC's ID is NVML's plus 3 for some
//! profiles only.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpupower_base::WorkloadProfileSet;
use gpupower_base::text::is_same_name;
use gpupower_base::wpps::NAMES;
use gpupower_profiles::substitute_equivalents;
use serde_json::json;

use crate::change::{Change, Effect, Gpu, Intent};
use crate::error::BmcError;
use crate::http::Client;
use crate::report::GpuReport;
use crate::resources::{Collection, ProfileMasks, ResourcePath, WorkloadProfile, format_mask};
use crate::state::SavedGpu;

const WORKLOAD_POWER: &str = "Oem/Nvidia/WorkloadPowerProfile";

/// A GPU's profile names, by the BMC's ID.
#[derive(Default)]
struct ProfileTable(BTreeMap<u8, String>);

fn find_nvml_id(name: &str) -> Option<u8> {
    let index = NAMES.iter().position(|known| is_same_name(known, name))?;
    Some(index as u8)
}

impl ProfileTable {
    fn read(client: &Client, path: &ResourcePath, masks: ProfileMasks) -> Result<Self, BmcError> {
        let mut table = Self::default();
        for link in client.get::<Collection>(&path.join("Profiles"))?.members {
            let id = link.path.get_id().parse().ok();
            if let Some(id) = id.filter(|&id| masks.supported.contains(id)) {
                let profile: WorkloadProfile = client.get(&link.path)?;
                table.0.insert(id, profile.get_short_name());
            }
        }
        Ok(table)
    }

    /// As in band, `max-q` stands for `max-q-1` on a board that lists only that.
    fn find_id(&self, name: &str) -> Result<u8, BmcError> {
        let offered = self
            .0
            .values()
            .filter_map(|name| find_nvml_id(name))
            .collect();
        let equivalent = substitute_equivalents(find_nvml_id(name).into_iter().collect(), offered);
        let listed_name = equivalent
            .ids()
            .next()
            .map_or(name, |id| NAMES[usize::from(id)]);
        let entry = self
            .0
            .iter()
            .find(|entry| is_same_name(entry.1, listed_name));
        entry
            .map(|entry| *entry.0)
            .ok_or_else(|| match self.0.is_empty() {
                true => BmcError::NoWorkloadProfiles,
                false => BmcError::UnknownWorkloadProfile {
                    name: name.to_owned(),
                    choices: Vec::from_iter(self.0.values().cloned()).join(", "),
                },
            })
    }

    fn list_names(&self, mask: WorkloadProfileSet) -> Vec<String> {
        let get_name = |id: u8| self.0.get(&id).cloned().unwrap_or_else(|| id.to_string());
        mask.ids().map(get_name).collect()
    }
}

/// A table takes a request for each profile, so GPUs with equal firmware and profiles share one.
#[derive(Default)]
pub(crate) struct ProfileTableCache(BTreeMap<(Option<String>, [u32; 8]), Rc<ProfileTable>>);

pub(crate) struct WorkloadReading {
    masks: ProfileMasks,
    /// Empty if no name is needed.
    table: Rc<ProfileTable>,
}

impl WorkloadReading {
    /// A GPU without the resource reads as one that supports no profile.
    pub fn read(
        client: &Client,
        gpu: &Gpu,
        cache: &mut ProfileTableCache,
        needs_names: bool,
    ) -> Result<Self, BmcError> {
        let path = gpu.path.join(WORKLOAD_POWER);
        let masks = match client.get(&path) {
            Err(BmcError::Status { status: 404, .. }) if gpu.saved.added_profiles.is_empty() => {
                ProfileMasks::default()
            }
            result => result?,
        };
        let key = (gpu.processor.firmware_version.clone(), masks.supported.0);
        let is_needed = !masks.supported.is_empty() && (needs_names || !masks.enforced.is_empty());
        if is_needed && !cache.0.contains_key(&key) {
            let table = ProfileTable::read(client, &path, masks)?;
            cache.0.insert(key.clone(), Rc::new(table));
        }
        let table = cache.0.get(&key).cloned().unwrap_or_default();
        Ok(Self { masks, table })
    }

    pub fn resolve_names(&self, names: &[String]) -> Result<WorkloadProfileSet, BmcError> {
        names.iter().map(|name| self.table.find_id(name)).collect()
    }
}

struct WorkloadChange {
    path: ResourcePath,
    reading: WorkloadReading,
    target: WorkloadProfileSet,
    to_enable: WorkloadProfileSet,
    to_disable: WorkloadProfileSet,
}

/// Only profiles that gpupower added are ever disabled. Updates `gpu.saved` with what must be
/// stored before the change is written.
pub(crate) fn plan_workload_change(
    gpu: &mut Gpu,
    reading: WorkloadReading,
    names: &[String],
    intent: Intent,
) -> Result<Option<Box<dyn Change>>, BmcError> {
    gpu.report.workload_profiles = Some(reading.table.list_names(reading.masks.enforced));
    let (target, requested) = (reading.resolve_names(names)?, reading.masks.requested);
    let change = WorkloadChange {
        path: gpu.path.join(WORKLOAD_POWER),
        to_enable: target - requested,
        to_disable: (gpu.saved.added_profiles - target) & requested,
        reading,
        target,
    };
    let was_confirmed = !target.is_empty() && gpu.saved.confirmed_profiles == target;
    if intent == Intent::Preview {
        return Ok(None);
    }
    if intent == Intent::Inspect || intent == Intent::Continue && was_confirmed {
        return match (change.to_enable.is_empty(), change.to_disable.is_empty()) {
            (false, _) => Err(BmcError::NotInEffect),
            (_, false) => Err(BmcError::NotRestored),
            _ => change.check_masks(change.reading.masks).map(|_| None),
        };
    }
    gpu.saved.added_profiles = gpu.saved.added_profiles | change.to_enable;
    gpu.saved.confirmed_profiles = WorkloadProfileSet::default();
    Ok(Some(Box::new(change)))
}

impl WorkloadChange {
    /// Whether the requests are as planned. It fails if they are, and the GPU overrules one.
    fn check_masks(&self, masks: ProfileMasks) -> Result<bool, BmcError> {
        let differences = (self.target - masks.requested) | (self.to_disable & masks.requested);
        let overruled = self.reading.table.list_names(self.target - masks.enforced);
        if differences.is_empty() && !overruled.is_empty() {
            return Err(BmcError::WorkloadProfileConflict(overruled.join("+")));
        }
        Ok(differences.is_empty())
    }
}

impl Change for WorkloadChange {
    fn has_writes(&self) -> bool {
        !(self.to_enable | self.to_disable).is_empty()
    }

    fn write(&self, client: &Client) -> Result<(), BmcError> {
        let actions = [
            (
                "Actions/NvidiaWorkloadPower.DisableProfiles",
                self.to_disable,
            ),
            ("Actions/NvidiaWorkloadPower.EnableProfiles", self.to_enable),
        ];
        for (action, mask) in actions.into_iter().filter(|(_, mask)| !mask.is_empty()) {
            let body = json!({"ProfileMask": format_mask(mask)});
            client.post(&self.path.join(action), body)?;
        }
        Ok(())
    }

    fn read_back(
        &self,
        client: &Client,
        report: &mut GpuReport,
        _: bool,
    ) -> Result<Effect, BmcError> {
        let masks = match self.has_writes() {
            true => client.get(&self.path)?,
            false => self.reading.masks,
        };
        report.workload_profiles = Some(self.reading.table.list_names(masks.enforced));
        Ok(match self.check_masks(masks)? {
            true => Effect::Confirmed,
            false => Effect::Absent,
        })
    }

    fn commit(self: Box<Self>, saved: &mut SavedGpu) {
        saved.added_profiles = saved.added_profiles & self.target;
        saved.confirmed_profiles = self.target;
    }
}
