//! Limits for the nodes that do not answer the budget's coordinator.

use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_profiles::Power;

use crate::fleet::{BmcFleet, RETRY_DELAY};
use crate::limit::{Action, Limit, Origin, Selector};

impl BmcFleet {
    /// Limits each GPU of `node` to `per_gpu`, or to the nearest value that its board accepts.
    /// Returns the sum of those limits if every GPU was read back under its own, and otherwise
    /// the delay before the next attempt.
    pub fn limit_for_budget(
        &self,
        node: &str,
        per_gpu: Milliwatts,
    ) -> Result<Milliwatts, Duration> {
        let limit = Limit {
            name: "budget".to_owned(),
            origin: Origin::Budget,
            value: Some(Power::Absolute(per_gpu)),
            ..Limit::default()
        };
        let report = self.perform_on_node(&Action::Set(limit), node);
        // Not the enforced or the lowest limit: the budget cannot tell when another one ends.
        let limits = report
            .gpus
            .iter()
            .map(|gpu| Some(per_gpu.0.clamp(gpu.range?.min.0, gpu.range?.max.0)));
        limits
            .sum::<Option<u64>>()
            .filter(|_| report.confirmed)
            .map(Milliwatts)
            .ok_or(report.retry_delay.unwrap_or(RETRY_DELAY))
    }

    /// Fails like `limit_for_budget`. It sends no request for a node without saved state.
    pub fn release_for_budget(&self, node: &str) -> Result<(), Duration> {
        let report = self.perform_on_node(&Action::Clear(Selector::budget()), node);
        (report.confirmed.then_some(())).ok_or(report.retry_delay.unwrap_or(RETRY_DELAY))
    }
}
