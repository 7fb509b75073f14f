//! The baseline for the hooks: one NVML session that makes only the calls named.
//!
//!     bare-nvml GPU[,GPU...] CALL...

use nvml_wrapper::Nvml;
use nvml_wrapper::enums::device::GpuLockedClocksSetting::Numeric;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::*;

const THROTTLE_FIELDS: [u32; 3] = [
    NVML_FI_DEV_PERF_POLICY_POWER,
    NVML_FI_DEV_PERF_POLICY_THERMAL,
    NVML_FI_DEV_CLOCKS_EVENT_REASON_HW_POWER_BRAKE_SLOWDOWN,
];

fn main() -> Result<(), NvmlError> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    let simulated = std::path::Path::new("/run/gpupower-sandbox").exists();
    let nvml = Nvml::init()?;
    for index in args[0].split(',') {
        let mut gpu = nvml.device_by_index(index.parse().expect("an index"))?;
        for call in &args[1..] {
            match call.as_str() {
                "energy" => drop(gpu.total_energy_consumption()?),
                "limit" => drop(gpu.power_management_limit()?),
                "default" => drop(gpu.power_management_limit_default()?),
                "enforced" => drop(gpu.enforced_power_limit()?),
                "steps" => drop(gpu.supported_graphics_clocks(gpu.supported_memory_clocks()?[0])?),
                "throttle" => drop(gpu.field_values_for(&THROTTLE_FIELDS.map(FieldId))?),
                _ if !simulated => {
                    panic!("{call} is a setter or unknown, and this is not a sandbox")
                }
                "cap" => gpu.set_power_management_limit(595_000)?,
                "uncap" => gpu.set_power_management_limit(700_000)?,
                "lock" => gpu.set_gpu_locked_clocks(Numeric {
                    min_clock_mhz: 345,
                    max_clock_mhz: 1410,
                })?,
                "unlock" => gpu.reset_gpu_locked_clocks()?,
                _ => panic!("unknown call {call}"),
            }
        }
    }
    Ok(())
}
