//! The invariants, kept independently of the product:
//!
//! - No GPU exceeds a site limit that was set successfully, or the required profile of a job that
//!   was allowed to start a step.
//! - No operation writes to the GPU of a job that it does not concern.
//! - When all jobs and limits have ended, each GPU has the settings that the site gave it.

use nvml_sim::{Gpu, Sim, code};

use super::environment::REQUIRED_CAP_W;
use super::operation::{Action, Job, Operation};
use super::{GPU_COUNT, Summary};

#[derive(Debug, Clone, PartialEq)]
pub struct GpuSettings {
    pub limit_mw: u32,
    pub workload_profiles: Vec<u32>,
    pub locks: [Option<(u32, u32)>; 2],
    pub performance_level: Option<String>,
    pub persistence: bool,
}

impl From<Gpu> for GpuSettings {
    fn from(mut gpu: Gpu) -> Self {
        gpu.wpps.sort_unstable();
        Self {
            limit_mw: gpu.limit_mw,
            performance_level: gpu.performance_level().map(Into::into),
            workload_profiles: gpu.wpps,
            locks: [gpu.gpu_lock, gpu.memory_lock],
            persistence: gpu.persistence,
        }
    }
}

#[derive(Debug)]
pub struct ExpectedGpu {
    pub baseline: GpuSettings,
    /// Limits that site prologs wrote. One may remain, as undoing it is the site epilog's task.
    pub site_prolog_limits_mw: Vec<u32>,
    /// Another writer or a reboot has changed the limit, and gpupower has not yet had a fault-free
    /// opportunity to correct it.
    pub awaits_repair: bool,
}

pub struct Oracle {
    /// By minor.
    pub gpus: Vec<ExpectedGpu>,
    /// The highest value that the site limit can have; `None` if there may be no limit.
    site_limit_w: Option<u32>,
    /// A fault or another writer may have left work for the agent on any GPU.
    pub has_pending_repairs: bool,
}

impl Oracle {
    pub fn new(sim: &Sim) -> Self {
        let mut oracle = Self {
            gpus: Vec::new(),
            site_limit_w: None,
            has_pending_repairs: false,
        };
        oracle.reset_baselines(sim);
        oracle
    }

    pub fn reset_baselines(&mut self, sim: &Sim) {
        let to_expected = |gpu: Gpu| ExpectedGpu {
            baseline: gpu.into(),
            site_prolog_limits_mw: Vec::new(),
            awaits_repair: true,
        };
        self.gpus = sim.gpus().into_iter().map(to_expected).collect();
    }

    /// An operation may take effect from its start, whatever its result.
    pub fn record_start(&mut self, operations: &[Operation]) {
        self.site_limit_w = operations.iter().fold(self.site_limit_w, relax_limit);
    }

    /// `succeeded` is parallel to `operations`.
    pub fn record_results(
        &mut self,
        operations: &[Operation],
        succeeded: &[bool],
        is_fault_free: bool,
    ) {
        if let [
            Operation {
                action: Action::Restore,
                visible_gpus: None,
                ..
            },
        ] = operations
        {
            self.has_pending_repairs &= !is_fault_free;
        }
        for (operation, &succeeded) in operations.iter().zip(succeeded) {
            let is_repair = match operation.action {
                Action::SetLimit { watts } if succeeded => {
                    self.site_limit_w = operations.iter().fold(Some(watts), relax_limit);
                    is_fault_free
                }
                Action::StartSlurmd | Action::Restore | Action::Prolog { .. } => is_fault_free,
                Action::StartStep {
                    follows_site_prolog,
                    ..
                } => is_fault_free && succeeded && follows_site_prolog,
                _ => false,
            };
            let repaired =
                |minor: &u32| is_repair && operation.may_write(*minor) && operation.can_see(*minor);
            for minor in (0..GPU_COUNT).filter(repaired) {
                self.gpus[minor as usize].awaits_repair = false;
            }
        }
    }

    fn ceiling_mw(&self, minor: u32, jobs: &[Job]) -> u32 {
        let required_w = has_required_profile(minor, jobs).then_some(REQUIRED_CAP_W);
        let lowest_w = self.site_limit_w.into_iter().chain(required_w).min();
        lowest_w.map_or(u32::MAX, |watts| watts * 1000)
    }

    /// Checks the writes made while `operations` ran, so that a brief excess counts too.
    pub fn check_writes(
        &self,
        sim: &Sim,
        operations: &[Operation],
        jobs: &[Job],
    ) -> Result<(), String> {
        let sessions = sim.sessions();
        let is_repair = |pid: u32| {
            sessions
                .iter()
                .any(|session| session.pid == pid && session.argv.concat().contains("repair"))
        };
        for write in sim.writes() {
            let ceiling_mw = self.ceiling_mw(write.minor, jobs);
            let sets_limit =
                write.call == "SetPowerManagementLimit" && write.result == code::SUCCESS;
            if sets_limit && write.value[0] > ceiling_mw {
                return Err(format!("a write exceeds {ceiling_mw} mW: {write:?}"));
            }
            let is_held = jobs
                .iter()
                .any(|job| job.is_tracked && job.gpus.contains(&write.minor));
            let may_write = operations
                .iter()
                .any(|operation| operation.may_write(write.minor));
            if is_held && !may_write && !(self.has_pending_repairs && is_repair(write.pid)) {
                return Err(format!("a write to another job's GPU: {write:?}"));
            }
        }
        Ok(())
    }

    pub fn check_ceilings(
        &self,
        gpus: &[Gpu],
        jobs: &[Job],
        summary: &mut Summary,
    ) -> Result<(), String> {
        for gpu in gpus
            .iter()
            .filter(|gpu| !self.gpus[gpu.minor as usize].awaits_repair)
        {
            summary.limit_checks += usize::from(self.site_limit_w.is_some());
            summary.profile_checks += usize::from(has_required_profile(gpu.minor, jobs));
            let (minor, limit_mw, ceiling_mw) =
                (gpu.minor, gpu.limit_mw, self.ceiling_mw(gpu.minor, jobs));
            if limit_mw > ceiling_mw {
                return Err(format!(
                    "GPU {minor} is at {limit_mw} mW, above {ceiling_mw} mW"
                ));
            }
        }
        Ok(())
    }

    pub fn check_restored(&self, sim: &Sim) -> Result<(), String> {
        for (gpu, expected) in sim.gpus().into_iter().zip(&self.gpus) {
            let (minor, mut actual) = (gpu.minor, GpuSettings::from(gpu));
            if expected.site_prolog_limits_mw.contains(&actual.limit_mw) {
                actual.limit_mw = expected.baseline.limit_mw;
            }
            if actual != expected.baseline {
                return Err(format!(
                    "GPU {minor} leaks {actual:?}; expected {:?}",
                    expected.baseline
                ));
            }
        }
        Ok(())
    }
}

fn relax_limit(limit_w: Option<u32>, operation: &Operation) -> Option<u32> {
    match operation.action {
        Action::SetLimit { watts } => limit_w.map(|limit_w| limit_w.max(watts)),
        Action::ClearLimit => None,
        _ => limit_w,
    }
}

fn has_required_profile(minor: u32, jobs: &[Job]) -> bool {
    jobs.iter()
        .any(|job| job.is_capped && job.is_admitted && job.gpus.contains(&minor))
}
