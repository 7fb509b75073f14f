//! The one place where the coordinator reaches a node without Slurm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use gpupower_base::Milliwatts;
use gpupower_base::parallel::run_parallel;
use gpupower_budget::{Ledger, OutOfBandAction};
use gpupower_config::Config;

/// BMCs that are contacted at once.
const FANOUT: usize = 64;

pub trait OutOfBandControl: Send + Sync {
    fn is_configured(&self, config: &Config) -> bool;

    /// May block for minutes. Returns the sum of the limits that `action` has set if the BMC has
    /// read them back, and otherwise the delay before that BMC may be contacted again.
    fn perform_action(
        &self,
        config: &Config,
        action: &OutOfBandAction,
    ) -> Result<Milliwatts, Duration>;
}

type ActionResult = (OutOfBandAction, Result<Milliwatts, Duration>);

/// Runs one batch of actions at a time, off the coordinator's thread.
pub(super) struct OutOfBandWorker {
    control: Arc<dyn OutOfBandControl>,
    batch: Option<JoinHandle<Vec<ActionResult>>>,
    /// By node, after an action has failed.
    retry_times: BTreeMap<String, Instant>,
}

impl OutOfBandWorker {
    pub fn new(control: Arc<dyn OutOfBandControl>) -> Self {
        Self {
            control,
            batch: None,
            retry_times: BTreeMap::new(),
        }
    }

    pub fn is_ready(&self, config: &Config) -> bool {
        self.batch.is_none() && self.control.is_configured(config)
    }

    pub fn start_batch(&mut self, config: &Config, mut actions: Vec<OutOfBandAction>) {
        self.retry_times.retain(|_, time| *time > Instant::now());
        actions.retain(|action| !self.retry_times.contains_key(&action.node));
        let (control, config, is_empty) =
            (self.control.clone(), config.clone(), actions.is_empty());
        let run_batch = move || {
            let perform = |action: &OutOfBandAction| {
                (action.clone(), control.perform_action(&config, action))
            };
            actions
                .chunks(FANOUT)
                .flat_map(|chunk| run_parallel(chunk, perform))
                .collect()
        };
        self.batch = (!is_empty).then(|| thread::spawn(run_batch));
    }

    /// Enters a finished batch in `ledger`, and returns whether there was one.
    pub fn collect_results(&mut self, ledger: &mut Ledger) -> bool {
        let Some(batch) = self.batch.take_if(|batch| batch.is_finished()) else {
            return false;
        };
        for (action, result) in batch.join().unwrap_or_default() {
            match result {
                Ok(total) => ledger.record_out_of_band(&action, total),
                Err(delay) => {
                    self.retry_times.insert(action.node, Instant::now() + delay);
                }
            }
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// Records each action's node, whose name is the retry delay in seconds.
    #[derive(Default)]
    struct FailingControl(Mutex<Vec<String>>);

    impl OutOfBandControl for FailingControl {
        fn is_configured(&self, _: &Config) -> bool {
            true
        }

        fn perform_action(
            &self,
            _: &Config,
            action: &OutOfBandAction,
        ) -> Result<Milliwatts, Duration> {
            self.0.lock().unwrap().push(action.node.clone());
            Err(Duration::from_secs(action.node.parse().unwrap()))
        }
    }

    #[test]
    fn each_bmc_is_retried_after_its_own_delay() {
        let (control, config) = (Arc::new(FailingControl::default()), Config::default());
        let mut worker = OutOfBandWorker::new(control.clone());
        let build_action = |node: &str| OutOfBandAction {
            node: node.to_owned(),
            per_gpu: None,
        };
        let mut ledger = Ledger::new("head".to_owned(), 1);
        for _ in 0..2 {
            assert!(worker.is_ready(&config));
            worker.start_batch(&config, ["0", "900"].map(build_action).into());
            while worker.batch.is_some() && !worker.collect_results(&mut ledger) {
                thread::yield_now();
            }
        }
        let mut nodes = control.0.lock().unwrap();
        nodes.sort();
        assert_eq!(*nodes, ["0", "0", "900"]);
    }
}
