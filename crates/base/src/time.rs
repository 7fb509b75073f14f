//! The two clocks that state files use.

use std::time::Duration;

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};

/// The wall clock in whole milliseconds, which is the precision that state files store.
pub fn get_current_time() -> Timestamp {
    Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default()
}

/// Milliseconds since boot. Setting the wall clock does not affect it.
pub fn get_uptime_ms() -> u64 {
    let uptime = clock_gettime(ClockId::CLOCK_BOOTTIME).map(Duration::from);
    uptime.unwrap_or_default().as_millis() as u64
}
