//! Call times measured on an H100. The setters' is a third party's figure for locking clocks.

use crate::Node;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

const SETTER_US: u64 = 4500;

/// Call, microseconds the first time, and microseconds after that. Others are too quick to matter.
const CALL_TIMES: [(&str, u64, u64); 15] = [
    ("Init", 12590, 0),
    ("GetMigMode", 209, 131),
    ("GetPowerManagementLimit", 400, 84),
    ("GetPowerManagementDefaultLimit", 678, 0),
    ("GetEnforcedPowerLimit", 1110, 0),
    ("GetTotalEnergyConsumption", 2561, 2400),
    ("GetSupportedMemoryClocks", 2063, 10),
    ("GetSupportedGraphicsClocks", 88, 15),
    ("GetCurrentClocksEventReasons", 811, 0),
    ("GetMaxClockInfo", 1047, 1011),
    ("GetClockInfo", 166, 0),
    ("GetApplicationsClock", 2277, 657),
    ("GetViolationStatus", 694, 396),
    ("GetTemperature", 249, 0),
    ("GpmSampleGet", 350, 350),
];

/// The calls made so far. Held while sleeping: threads gain nothing on the real driver either.
static PREVIOUS_CALLS: Mutex<BTreeSet<(&str, usize)>> = Mutex::new(BTreeSet::new());

pub fn delay_call(node: &Node, call: &str, slot: usize, setter: bool) {
    if setter {
        sleep_serialized(node, SETTER_US);
    } else if let Some(&(call, first, later)) = CALL_TIMES.iter().find(|time| time.0 == call) {
        let new = PREVIOUS_CALLS
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .insert((call, slot));
        sleep_serialized(node, if new { first } else { later });
    }
}

pub fn delay_field(node: &Node, field: u32) {
    let micros = match field {
        74 => 280,
        75 | 270 => 550,
        83 | 191 => 2400,
        253 | 271 => 350,
        _ => 0,
    };
    sleep_serialized(node, micros);
}

fn sleep_serialized(node: &Node, micros: u64) {
    if node.realistic_timing && micros > 0 {
        let _guard = PREVIOUS_CALLS.lock();
        thread::sleep(Duration::from_micros(micros));
    }
}
