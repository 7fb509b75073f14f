//! Random driver faults.

use fastrand::Rng;
use nvml_sim::{Calls, Fault, code};

pub fn generate_fault(rng: &mut Rng) -> Fault {
    let (calls, skip_count) = if rng.bool() {
        (Calls::Any, rng.u32(..25))
    } else {
        (Calls::Setters, rng.u32(..3))
    };
    let error_code = [code::UNKNOWN, code::GPU_IS_LOST, code::TIMEOUT][rng.usize(..3)];
    let fault = match rng.u8(..9) {
        0..=2 => Fault::kill(calls),
        3 | 4 => Fault::kill(calls).after_effect(),
        5 | 6 => Fault::fail(calls, error_code),
        7 => Fault::fail(calls, error_code).after_effect().times(1),
        _ => Fault::fail(calls, code::NO_PERMISSION),
    };
    fault.skip(skip_count)
}
