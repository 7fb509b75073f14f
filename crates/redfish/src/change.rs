//! Writes changes to a node's GPUs, and reads each back.

use std::time::Duration;

use crate::error::BmcError;
use crate::http::Client;
use crate::report::GpuReport;
use crate::resources::{Processor, ResourcePath};
use crate::state::SavedGpu;

/// Their sum exceeds the 30 seconds between the BMC's polls of a GPU's requests.
const READ_BACK_DELAYS_MS: [u64; 10] = [0, 250, 500, 1000, 2000, 4000, 8000, 8000, 8000, 8000];

/// One GPU during an action.
pub(crate) struct Gpu {
    pub path: ResourcePath,
    pub processor: Processor,
    pub saved: SavedGpu,
    pub report: GpuReport,
    pub failures: Vec<BmcError>,
}

/// How far an action may change the GPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Intent {
    /// Writes whatever differs, also over another client's higher request.
    Apply,
    /// Leaves a setting alone if it was confirmed and its target is the same.
    Continue,
    /// Reports whatever differs.
    Inspect,
    /// Reports only what `Apply` would refuse.
    Preview,
}

/// What a read-back shows of a change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    Absent,
    /// The GPU enforces it, but the BMC still reports the earlier requests.
    Provisional,
    Confirmed,
}

/// The planned change of one setting of one GPU.
pub(crate) trait Change {
    fn has_writes(&self) -> bool;

    fn write(&self, client: &Client) -> Result<(), BmcError>;

    /// `was_accepted` says that `write` succeeded.
    fn read_back(
        &self,
        client: &Client,
        report: &mut GpuReport,
        was_accepted: bool,
    ) -> Result<Effect, BmcError>;

    /// Drops from `saved` what the confirmed change has made obsolete.
    fn commit(self: Box<Self>, saved: &mut SavedGpu);
}

/// `index` is that of the GPU.
pub(crate) struct GpuChange {
    pub index: usize,
    pub change: Box<dyn Change>,
}

/// All writes come first, so that one slow read delays no GPU's limit. A write that failed is read
/// back too, and counts if it is in effect. No result is `Effect::Absent`.
pub(crate) fn apply_changes(
    client: &Client,
    gpus: &mut [Gpu],
    changes: &[GpuChange],
) -> Vec<Result<Effect, BmcError>> {
    let write_results: Vec<_> = changes.iter().map(|c| c.change.write(client)).collect();
    let mut read_results = Vec::from_iter(changes.iter().map(|_| Ok(Effect::Absent)));
    let mut pending = Vec::from_iter(0..changes.len());
    for delay_ms in READ_BACK_DELAYS_MS {
        if pending.is_empty() || !client.sleep_within_deadline(Duration::from_millis(delay_ms)) {
            break;
        }
        pending.retain(|&position| {
            let GpuChange { index, change } = &changes[position];
            let write_error = write_results[position].as_ref().err();
            let result = change.read_back(client, &mut gpus[*index].report, write_error.is_none());
            let may_follow = match &result {
                Ok(effect) => *effect == Effect::Absent,
                Err(error) => error.is_retryable(),
            };
            read_results[position] = result;
            may_follow && write_error.is_none_or(BmcError::may_have_written)
        });
    }
    let combine = |results| match results {
        (_, Ok(effect @ (Effect::Provisional | Effect::Confirmed))) => Ok(effect),
        (Err(error), _) => Err(error),
        (Ok(()), Err(error @ BmcError::WorkloadProfileConflict(_))) => Err(error),
        (Ok(()), Err(error)) => Err(BmcError::NotReadBack(Box::new(error))),
        (Ok(()), Ok(Effect::Absent)) => Err(BmcError::NotApplied),
    };
    write_results
        .into_iter()
        .zip(read_results)
        .map(combine)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_read_back_outlasts_the_bmcs_poll_interval() {
        assert!(READ_BACK_DELAYS_MS.iter().sum::<u64>() > 30_000);
    }
}
