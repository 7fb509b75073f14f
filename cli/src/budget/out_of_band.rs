//! The coordinator's access to BMCs.

use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_budget::OutOfBandAction;
use gpupower_config::Config;
use gpupower_node::budget::OutOfBandControl;
use gpupower_redfish::{BmcFleet, RETRY_DELAY};

pub struct BmcControl;

impl OutOfBandControl for BmcControl {
    fn is_configured(&self, config: &Config) -> bool {
        config.bmc.is_some()
    }

    /// The coordinator repeats a failed action, so the BMC scheduler is not needed.
    fn perform_action(
        &self,
        config: &Config,
        action: &OutOfBandAction,
    ) -> Result<Milliwatts, Duration> {
        let fleet = BmcFleet::open(config)
            .inspect_err(|error| log::error!("budget: {error}"))
            .or(Err(RETRY_DELAY))?;
        let total = match action.per_gpu {
            Some(per_gpu) => fleet.limit_for_budget(&action.node, per_gpu),
            None => fleet
                .release_for_budget(&action.node)
                .map(|()| Milliwatts::default()),
        };
        let limit = action.per_gpu.map_or("no limit".to_owned(), |per_gpu| {
            format!("{per_gpu} per GPU")
        });
        match total {
            Ok(_) => log::info!("budget: the BMC of {} has confirmed {limit}", action.node),
            Err(_) => log::warn!(
                "budget: the BMC of {} has not confirmed {limit}",
                action.node
            ),
        }
        total
    }
}
