//! A BMC has no timer, so the host that set a limit starts and ends it, and retries what failed.

use std::thread;
use std::time::{Duration, Instant};

use gpupower_base::time::get_current_time;

use crate::error::FleetError;
use crate::fleet::BmcFleet;
use crate::state::StateStore;

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The files are read again after this long even if their directory looks unchanged. It is also the
/// delay for a node that stays due because its state cannot be saved.
const RESCAN_INTERVAL: Duration = Duration::from_secs(30);

/// Returns when no node has a check scheduled, or at once if another scheduler is running.
/// `open_fleet` is called for each pass, so that a corrected configuration applies.
pub fn run_scheduler(store: &StateStore, open_fleet: impl Fn() -> Result<BmcFleet, FleetError>) {
    // Tested again without the lock, since a scheduler that started meanwhile has left.
    while !store.list_checks().is_empty() {
        let Some(_lock) = store.try_lock_scheduler() else {
            return;
        };
        while run_pass(store, &open_fleet) {}
    }
}

/// Acts on the nodes that are due, or waits until some may be. Returns false if none ever will.
fn run_pass(store: &StateStore, open_fleet: impl Fn() -> Result<BmcFleet, FleetError>) -> bool {
    let (modification_time, now) = (store.read_modification_time(), get_current_time());
    let checks = store.list_checks();
    if checks.is_empty() {
        return false;
    }
    let times = || checks.iter().map(|&(time, _)| time);
    if times().any(|time| time <= now) {
        match open_fleet() {
            Ok(fleet) => fleet.resume_due_nodes(),
            Err(error) => log::error!("cannot update out-of-band limits: {error}"),
        }
    }
    let next_check = times().filter(|&time| time > now).min();
    let rescan_time = Instant::now() + RESCAN_INTERVAL;
    loop {
        thread::sleep(POLL_INTERVAL);
        if store.read_modification_time() != modification_time
            || next_check.is_some_and(|time| time <= get_current_time())
            || Instant::now() >= rescan_time
        {
            return true;
        }
    }
}
