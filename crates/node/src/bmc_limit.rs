//! Notices an out-of-band limit that holds a running job down. It may have ended by the epilog.

use gpupower_base::{SettingKind, SettingValue, Status};
use gpupower_control::{Claim, JournalEntry, is_limited_out_of_band};
use gpupower_device::Device;

use crate::node::Node;

fn is_held_down(device: &dyn Device) -> bool {
    match device.read_effective_setting(SettingKind::PowerLimit) {
        Ok(Some(SettingValue::PowerLimit(limit))) => is_limited_out_of_band(device, Some(limit)),
        _ => false,
    }
}

/// Flags the claims on every such GPU, for their records.
pub(crate) fn observe_bmc_limits(node: &Node) {
    let is_unflagged = |claim: &Claim| !claim.status.contains(Status::BMC_LIMIT);
    let entries = JournalEntry::load_all(&node.store).into_iter();
    let entries = entries.filter(|entry| entry.claims.iter().any(is_unflagged));
    node.run_on_gpus(entries.map(|entry| (entry.gpu, ())), |device, ()| {
        // Under the lock, so that no write comes between the two reads.
        node.with_locked_gpu(device, |gpu| {
            if is_held_down(device) {
                for claim in &mut gpu.journal.entry.claims {
                    claim.status |= Status::BMC_LIMIT;
                }
                let _ = gpu.journal.save();
            }
            Ok(())
        })
    });
}
