//! Running work on a node's GPUs, and converging one under its lock.

use gpupower_base::GpuSettings;
use gpupower_base::parallel::run_parallel;
use gpupower_base::time::get_current_time;
use gpupower_control::{
    Claim, ConvergeReport, ConvergeTrigger, JournalEntry, LockedJournalEntry, converge,
    read_effective_settings, release_persistence,
};
use gpupower_device::{Device, DeviceError, GpuRef};
use gpupower_protocol::get_gpu_freq_marker;

use crate::error::GpuError;
use crate::node::Node;
use crate::site::Site;

/// A GPU with its journal entry, locked against other gpupower processes.
pub struct LockedGpu<'a> {
    node: &'a Node,
    pub device: &'a dyn Device,
    pub journal: LockedJournalEntry<'a>,
}

impl LockedGpu<'_> {
    /// Drops the claims of jobs that have left the node, applies `edit_claims` and converges.
    pub fn converge(
        &mut self,
        trigger: ConvergeTrigger,
        edit_claims: impl FnOnce(&mut Vec<Claim>),
    ) -> ConvergeReport {
        let node = self.node;
        // Loaded under the lock, so a limit that is set meanwhile is seen here or applied after this.
        self.converge_under(&Site::load(&node.config, &node.store), trigger, |claims| {
            claims.retain(|claim| node.has_job(claim.job));
            edit_claims(claims);
        })
    }

    pub(crate) fn converge_under(
        &mut self,
        site: &Site,
        trigger: ConvergeTrigger,
        edit_claims: impl FnOnce(&mut Vec<Claim>),
    ) -> ConvergeReport {
        let (mut policy, errors) = site.read_policy(self.device);
        policy.has_gpu_freq_job = self.node.has_gpu_freq_job(&self.journal.entry);
        let mut report = converge(
            self.device,
            &mut self.journal,
            &policy,
            get_current_time(),
            trigger,
            edit_claims,
        );
        report.failures.extend(errors);
        for drift in &report.drift {
            log::warn!("{}: {drift}", self.device.get_ref().uuid);
        }
        report
    }

    pub fn read_effective_settings(&self) -> GpuSettings {
        read_effective_settings(self.device, &self.journal.entry)
    }
}

/// Turns a report's failures into an error.
pub(crate) fn check_report(mut report: ConvergeReport) -> Result<ConvergeReport, GpuError> {
    match std::mem::take(&mut report.failures) {
        failures if failures.is_empty() => Ok(report),
        failures => Err(GpuError::Control(failures)),
    }
}

impl Node {
    /// From Slurm 26.05, `--gpu-freq` sets a clock lock, which is the job's and not the site's.
    pub(crate) fn has_gpu_freq_job(&self, entry: &JournalEntry) -> bool {
        (entry.claims.iter()).any(|claim| self.store.exists(&get_gpu_freq_marker(claim.job)))
    }

    /// Runs `work` on each GPU in parallel. The results are in the order of `items`.
    pub fn run_on_gpus<I: Send, T: Send>(
        &self,
        items: impl IntoIterator<Item = (GpuRef, I)>,
        work: impl Fn(&dyn Device, I) -> Result<T, GpuError> + Sync,
    ) -> Vec<Result<T, GpuError>> {
        run_parallel(items, |(gpu, item)| {
            work(&*self.get_session()?.find_device(&gpu)?, item)
        })
    }

    /// Runs `work` on every GPU that this process can see. The results are in index order.
    pub fn run_on_all_gpus<T: Send>(
        &self,
        work: impl Fn(&dyn Device) -> Result<T, GpuError> + Sync,
    ) -> Result<Vec<Result<T, GpuError>>, DeviceError> {
        let session = self.get_session()?;
        Ok(run_parallel(0..session.count_devices()?, |index| {
            work(&*session.open_device(index)?)
        }))
    }

    /// Runs `work` under the GPU's lock, and then restores its persistence mode if it is free.
    pub fn with_locked_gpu<T>(
        &self,
        device: &dyn Device,
        work: impl FnOnce(&mut LockedGpu) -> Result<T, GpuError>,
    ) -> Result<T, GpuError> {
        let journal =
            LockedJournalEntry::open(&self.store, device.get_ref(), self.get_lock_deadline())?;
        let mut gpu = LockedGpu {
            node: self,
            device,
            journal,
        };
        let result = work(&mut gpu);
        let released = release_persistence(device, &mut gpu.journal);
        result.and_then(|value| Ok(released.map(|()| value)?))
    }
}
