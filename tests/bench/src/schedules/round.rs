//! Running one round of a schedule, and checking its effects against the oracle.

use std::time::Duration;

use super::environment;
use super::operation::{Action, Operation};
use super::processes::{KillTarget, run_concurrently};
use super::schedule::Schedule;

impl Schedule<'_> {
    pub fn run_round(
        &mut self,
        operations: &[Operation],
        kill: Option<(KillTarget, Duration)>,
    ) -> Result<(), String> {
        environment::write_running_jobs(self.running_jobs.iter().map(|job| job.id));
        self.oracle.record_start(operations);
        let (succeeded, has_killed) = self.run_operations(operations, kill)?;

        let gpus = self.sim.gpus();
        let faults = gpus.iter().flat_map(|gpu| &gpu.faults);
        let fault_count = faults.filter(|fault| fault.fired > 0).count();
        let is_fault_free = fault_count == 0 && !has_killed;
        let writes = self.sim.writes();
        self.summary.driver_faults += fault_count;
        self.summary.writes += writes.len();
        let writes: Vec<_> = writes
            .iter()
            .map(|write| {
                (
                    write.pid,
                    write.minor,
                    &write.call,
                    &write.value,
                    write.result,
                )
            })
            .collect();
        self.log
            .push(format!("  {fault_count} faults fired; writes: {writes:?}"));

        self.oracle.has_pending_repairs |= !is_fault_free;
        self.oracle
            .check_writes(&self.sim, operations, &self.running_jobs)?;
        self.sim.clear_faults();
        self.sim.clear_logs();
        self.oracle
            .record_results(operations, &succeeded, is_fault_free);
        for (operation, succeeded) in operations.iter().zip(succeeded) {
            let job_id = operation.job.as_ref().map(|job| job.id);
            let job = self
                .running_jobs
                .iter_mut()
                .find(|job| Some(job.id) == job_id);
            match (&operation.action, job) {
                (Action::Prolog { .. }, Some(job)) => {
                    (job.has_started, job.is_tracked) = (true, is_fault_free)
                }
                (Action::StartStep { .. }, Some(job)) => job.is_admitted |= succeeded,
                _ => {}
            }
        }
        self.oracle
            .check_ceilings(&gpus, &self.running_jobs, self.summary)
    }

    /// Returns whether each operation succeeded, and whether the kill found its target.
    fn run_operations(
        &mut self,
        operations: &[Operation],
        kill: Option<(KillTarget, Duration)>,
    ) -> Result<(Vec<bool>, bool), String> {
        let notices: Vec<_> = operations.iter().map(Operation::load_notice).collect();
        let inputs = || operations.iter().zip(notices.iter().map(Option::as_ref));
        let commands = inputs().map(|(operation, notice)| operation.build_command(notice));
        let result = run_concurrently(commands.collect(), kill)?;
        if let Some((target, delay)) = kill.filter(|_| result.has_killed) {
            self.log.push(format!("kill of {target:?} after {delay:?}"));
            self.summary.agent_kills += usize::from(target == KillTarget::Agent);
            self.summary.kills += usize::from(target != KillTarget::Agent);
        }
        let mut succeeded = Vec::new();
        for ((operation, notice), output) in inputs().zip(&result.outputs) {
            let text =
                String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
            self.log
                .push(format!("{operation}: {}: {text:?}", output.status));
            if text.contains("panicked") {
                return Err("a panic".into());
            }
            self.summary.operations += 1;
            self.summary.confined_operations += usize::from(operation.visible_gpus.is_some());
            succeeded.push(operation.has_succeeded(notice, output));
        }
        Ok((succeeded, result.has_killed))
    }
}
