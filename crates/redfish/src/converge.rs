//! Brings one node's GPUs to its limits: read, plan, save, write, read back.

use std::time::Duration;

use gpupower_base::time::get_current_time;
use jiff::Timestamp;

use crate::change::{Change, Effect, Gpu, GpuChange, Intent, apply_changes};
use crate::error::BmcError;
use crate::http::Client;
use crate::limit::{Limit, Origin};
use crate::power::{compute_shares, compute_targets, plan_power_change, read_power};
use crate::power_plan::PlanOptions;
use crate::report::GpuReport;
use crate::resources::{Collection, Processor, ResourcePath};
use crate::state::{NodeState, SavedGpu};
use crate::workload::{ProfileTableCache, WorkloadReading, plan_workload_change};

/// A GPU tray has about ten.
const MAX_PROCESSOR_COUNT: usize = 128;

/// How long the BMC goes on with a write after its client has gone. A write also shows in the
/// requests within this time.
const LATE_WRITE_DELAY: Duration = Duration::from_secs(65);

pub(crate) struct Convergence<'a> {
    pub client: &'a Client,
    pub state: &'a mut NodeState,
    pub save_state: &'a dyn Fn(&NodeState) -> std::io::Result<()>,
    pub intent: Intent,
    pub is_exclusive: bool,
    pub now: Timestamp,
}

/// A processor that cannot be read is kept with its failure, since it may be a GPU.
fn discover_gpus(client: &Client, state: &NodeState) -> Result<Vec<Gpu>, BmcError> {
    let mut members = match client.get::<Collection>(&ResourcePath::get_processors()) {
        Err(BmcError::Status { status: 404, .. }) => Vec::new(),
        result => Vec::from_iter(result?.members.into_iter().map(|link| link.path)),
    };
    if members.len() > MAX_PROCESSOR_COUNT {
        return Err(BmcError::InvalidResponse("it lists over 128 processors"));
    }
    members.sort();
    members.dedup();
    let unlisted = state.gpus.keys().filter(|path| !members.contains(path));
    let unlisted = unlisted.map(|path| (path, Err(BmcError::GpuMissing)));
    let listed = members
        .iter()
        .map(|path| (path, client.get::<Processor>(path)));
    let mut gpus = Vec::new();
    for (path, result) in listed.chain(unlisted) {
        let (processor, failures) = match result {
            Ok(processor) if processor.may_be_gpu() => (processor, Vec::new()),
            Ok(_) => continue,
            Err(error) => (Processor::default(), vec![error]),
        };
        let (uuid, saved) = (processor.uuid.clone(), state.gpus.get(path).cloned());
        // What was saved for a board does not apply to its replacement.
        let is_same_board =
            |saved: &SavedGpu| uuid.is_none() || saved.uuid.is_none() || saved.uuid == uuid;
        let mut saved = saved.filter(is_same_board).unwrap_or_default();
        saved.uuid = uuid.clone().or(saved.uuid);
        let (id, path) = (path.get_id().to_owned(), path.clone());
        let report = GpuReport {
            id,
            uuid,
            ..GpuReport::default()
        };
        gpus.push(Gpu {
            path,
            processor,
            saved,
            report,
            failures,
        });
    }
    if gpus.is_empty() {
        return Err(BmcError::NoGpus);
    }
    Ok(gpus)
}

impl Convergence<'_> {
    /// Adds `new_limit` unless it is invalid for a GPU, in which case nothing changes.
    pub fn run(mut self, new_limit: Option<&Limit>) -> Result<Vec<Gpu>, BmcError> {
        let mut gpus = discover_gpus(self.client, self.state)?;
        let mut limits = self.state.limits.clone();
        limits.retain(|old| !new_limit.is_some_and(|new| new.replaces(old)));
        limits.extend(new_limit.cloned());
        let is_readable: Vec<bool> = gpus.iter().map(|gpu| gpu.failures.is_empty()).collect();
        let mut changes = self.plan_power(&mut gpus, &is_readable, &limits, new_limit)?;
        changes.extend(self.plan_workload(&mut gpus, &is_readable, &limits, new_limit)?);
        self.state.limits = limits;
        if matches!(self.intent, Intent::Apply | Intent::Continue) {
            self.apply(&mut gpus, changes)?;
        }
        Ok(gpus)
    }

    fn has_late_write(&self) -> bool {
        self.state
            .late_write_until
            .is_some_and(|until| self.now < until)
    }

    fn plan_power(
        &self,
        gpus: &mut [Gpu],
        is_readable: &[bool],
        limits: &[Limit],
        new_limit: Option<&Limit>,
    ) -> Result<Vec<GpuChange>, BmcError> {
        let read = |(gpu, &is_readable): (&Gpu, &bool)| {
            is_readable.then(|| read_power(self.client, &gpu.path))
        };
        let readings: Vec<_> = gpus.iter().zip(is_readable).map(read).collect();
        let ranges = Vec::from_iter(
            readings
                .iter()
                .map(|r| Some(r.as_ref()?.as_ref().ok()?.range)),
        );
        // The budget cannot know a silent node's boards, so its limit is clamped, not refused.
        if let Some(new) = new_limit.filter(|new| new.origin != Origin::Budget) {
            compute_shares(new, &ranges)?;
        }
        let targets = compute_targets(limits, &ranges, self.now);
        let has_limit = limits.iter().any(|limit| limit.value.is_some());
        let options = PlanOptions {
            is_exclusive: self.is_exclusive,
            has_late_write: self.has_late_write(),
        };
        let mut changes = Vec::new();
        for (index, (gpu, reading)) in gpus.iter_mut().zip(readings).enumerate() {
            let result = match reading {
                Some(Ok(reading)) => {
                    plan_power_change(gpu, reading, targets[index], (self.intent, options))
                }
                Some(Err(BmcError::NoPowerLimit)) if !has_limit && gpu.saved.power.is_none() => {
                    continue;
                }
                Some(Err(error)) => Err(error),
                None => continue,
            };
            changes.extend(collect_change(gpu, index, result));
        }
        Ok(changes)
    }

    fn plan_workload(
        &self,
        gpus: &mut [Gpu],
        is_readable: &[bool],
        limits: &[Limit],
        new_limit: Option<&Limit>,
    ) -> Result<Vec<GpuChange>, BmcError> {
        let active_limits = limits.iter().filter(|limit| limit.is_active_at(self.now));
        let names = Vec::from_iter(active_limits.flat_map(|l| l.workload_profiles.clone()));
        let new_names = new_limit.map_or(&[][..], |new| &new.workload_profiles);
        let needs_names = !names.is_empty() || !new_names.is_empty();
        let (mut cache, mut changes) = (ProfileTableCache::default(), Vec::new());
        for (index, gpu) in gpus.iter_mut().enumerate() {
            let is_relevant =
                needs_names || gpu.saved.has_profiles() || self.intent == Intent::Inspect;
            if !is_readable[index] || !is_relevant {
                continue;
            }
            let result = match WorkloadReading::read(self.client, gpu, &mut cache, needs_names) {
                Ok(reading) => {
                    reading.resolve_names(new_names)?;
                    plan_workload_change(gpu, reading, &names, self.intent)
                }
                Err(error) => Err(error),
            };
            changes.extend(collect_change(gpu, index, result));
        }
        Ok(changes)
    }

    fn apply(&mut self, gpus: &mut [Gpu], changes: Vec<GpuChange>) -> Result<(), BmcError> {
        let had_late_write = self.has_late_write();
        let earlier_late_write = self.state.late_write_until.filter(|_| had_late_write);
        if changes.iter().any(|planned| planned.change.has_writes()) {
            let mut state = self.state.clone();
            copy_saved_gpus(gpus, &mut state);
            // If this process is killed, the scheduler finishes its work.
            state.next_check = Some(self.now);
            state.late_write_until =
                Some(get_current_time() + self.client.get_remaining_time() + LATE_WRITE_DELAY);
            (self.save_state)(&state)?;
        }
        let results = apply_changes(self.client, gpus, &changes);
        self.state.late_write_until = earlier_late_write;
        for (GpuChange { index, change }, result) in changes.into_iter().zip(results) {
            match result {
                Ok(Effect::Provisional) => {
                    self.state.late_write_until = Some(get_current_time() + LATE_WRITE_DELAY);
                }
                Ok(_) if had_late_write => {}
                Ok(_) => change.commit(&mut gpus[index].saved),
                Err(error) => {
                    if error.may_have_written() {
                        self.state.late_write_until = Some(get_current_time() + LATE_WRITE_DELAY);
                    }
                    gpus[index].failures.push(error);
                }
            }
        }
        copy_saved_gpus(gpus, self.state);
        Ok(())
    }
}

fn collect_change(
    gpu: &mut Gpu,
    index: usize,
    result: Result<Option<Box<dyn Change>>, BmcError>,
) -> Option<GpuChange> {
    let change = result.map_err(|error| gpu.failures.push(error)).ok()??;
    Some(GpuChange { index, change })
}

fn copy_saved_gpus(gpus: &[Gpu], state: &mut NodeState) {
    let changed = gpus.iter().filter(|gpu| !gpu.saved.is_empty());
    state.gpus = changed
        .map(|gpu| (gpu.path.clone(), gpu.saved.clone()))
        .collect();
}
