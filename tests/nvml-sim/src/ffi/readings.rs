//! Sensors and counters.

use super::call::Device;
use super::session::current_attachment;
use super::{InOut, NvmlResult, Out, ensure, required, timing};
use crate::activity::sample_noise;
use crate::driver::now_ms;
use crate::{Feature, Gpu, Node, code};
use nvml_wrapper_sys::bindings::{
    NVML_POWER_SCOPE_GPU, NVML_POWER_SCOPE_MODULE, nvmlFieldValue_t, nvmlTemperature_t,
    nvmlUtilization_t, nvmlValue_t, nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_INT as U32,
    nvmlValueType_enum_NVML_VALUE_TYPE_UNSIGNED_LONG_LONG as U64, nvmlViolationTime_t,
};
use std::ffi::{c_int, c_uint};

const REASON_IDLE: u64 = 0x1;
const REASON_APPLICATION_CLOCKS: u64 = 0x2;
const REASON_POWER_CAP: u64 = 0x4;
const REASON_THERMAL: u64 = 0x20;
/// Memory utilisation over DRAM bandwidth, as measured on an H200.
const MEMORY_UTILIZATION_RATIO: f64 = 1.28;

/// A GPU, and the others on its module.
struct ModuleSnapshot {
    gpu: Gpu,
    siblings: Vec<Gpu>,
}

impl ModuleSnapshot {
    fn read(device: Device, call: &str) -> NvmlResult<Self> {
        let gpu = device.get(call, |gpu| Ok(gpu.clone()))?;
        let gpu_count = gpu
            .board()
            .module
            .as_ref()
            .map_or(1, |module| module.gpu_count);
        let (attachment, own_slot) = (current_attachment()?, device.slot());
        let siblings = (attachment.node.slots.iter())
            .filter(|&&slot| slot != own_slot && slot / gpu_count == own_slot / gpu_count)
            .map(|&slot| {
                attachment
                    .sim
                    .update(slot, |gpu| gpu.clone())
                    .or(Err(code::UNKNOWN))
            })
            .collect::<NvmlResult<_>>()?;
        Ok(Self { gpu, siblings })
    }

    fn energy_mj(&self) -> NvmlResult<u64> {
        ensure(!self.gpu.energy_unsupported, code::NOT_SUPPORTED)?;
        if !self.gpu.counter_covers_module {
            return Ok(self.gpu.energy_mj);
        }
        let siblings_mj: u64 = self.siblings.iter().map(|gpu| gpu.energy_mj).sum();
        Ok(self.gpu.energy_mj + self.gpu.cpu_energy_mj + siblings_mj)
    }

    /// Fields 185 to 190 and 192, in milliwatts.
    fn read_power_field(&self, id: u32, scope: u32) -> NvmlResult<u32> {
        let (gpu, board) = (&self.gpu, self.gpu.board());
        ensure(
            id <= 186 || board.supports(Feature::PowerLimit),
            code::NOT_SUPPORTED,
        )?;
        match (scope, &board.module) {
            (NVML_POWER_SCOPE_GPU, _) => Ok(match id {
                185 | 186 => gpu.power_mw(),
                187 => board.min_w * 1000,
                188 => board.max_w * 1000,
                189 => board.default_w * 1000,
                190 => gpu.reported_limit_mw(),
                _ => gpu.limit_mw,
            }),
            (NVML_POWER_SCOPE_MODULE, Some(module)) => Ok(match id {
                185 | 186 => {
                    let gpus_mw: u32 = self.siblings.iter().chain([gpu]).map(Gpu::power_mw).sum();
                    gpus_mw + module.cpu_w * 1000
                }
                187 => module.min_w * 1000,
                _ => module.max_w * 1000,
            }),
            _ => Err(code::NOT_SUPPORTED),
        }
    }

    /// A field's type and value.
    fn read_field(&self, node: &Node, id: u32, scope: u32) -> NvmlResult<(c_uint, u64)> {
        // NVIDIA renumbered the slowdown fields within the 580 branch.
        let sw_thermal = if node.driver_at_least(&[580, 82]) {
            269
        } else {
            251
        };
        match id {
            74 => Ok((U64, self.gpu.power_cap_ns)),
            75 => Ok((U64, self.gpu.thermal_ns)),
            83 | 191 => Ok((U64, self.energy_mj()?)),
            185..=192 => Ok((U32, self.read_power_field(id, scope)?.into())),
            _ if id == sw_thermal => Ok((U64, self.gpu.thermal_ns)),
            _ if id == sw_thermal + 1 => Ok((U64, 0)),
            _ if id == sw_thermal + 2 => Ok((U64, self.gpu.brake_ns)),
            300.. => Err(code::INVALID_ARGUMENT),
            _ => Err(code::NOT_SUPPORTED),
        }
    }
}

/// A clock lock has no reason of its own.
fn write_event_reasons(device: Device, mask: Out<u64>) -> NvmlResult {
    device.get("GetCurrentClocksEventReasons", |gpu| {
        let at_application_clock = (gpu.application_clocks)
            .is_some_and(|(_, mhz)| mhz == gpu.clock_mhz() && mhz < gpu.board().max_mhz);
        let reasons = [
            (gpu.is_clocked_down(), REASON_IDLE),
            (at_application_clock, REASON_APPLICATION_CLOCKS),
            (
                gpu.load.is_some_and(|load| load.power_capped),
                REASON_POWER_CAP,
            ),
            (gpu.hot && gpu.load.is_some(), REASON_THERMAL),
        ];
        mask.write(
            reasons
                .iter()
                .map(|&(active, bit)| u64::from(active) * bit)
                .sum(),
        )
    })
}

export! {
    fn nvmlDeviceGetPowerUsage(device: Device, milliwatts: Out<c_uint>) {
        device.get("GetPowerUsage", |gpu| milliwatts.write(gpu.power_mw()))
    }

    fn nvmlDeviceGetTotalEnergyConsumption(device: Device, millijoules: Out<u64>) {
        millijoules.write(ModuleSnapshot::read(device, "GetTotalEnergyConsumption")?.energy_mj()?)
    }

    fn nvmlDeviceGetTemperature(device: Device, sensor: c_uint, celsius: Out<c_uint>) {
        ensure(sensor == 0, code::INVALID_ARGUMENT)?;
        device.get("GetTemperature", |gpu| celsius.write(gpu.temperature_c()))
    }

    fn nvmlDeviceGetTemperatureV(device: Device, reading: InOut<nvmlTemperature_t>) {
        let reading = required(reading)?;
        super::check_version::<nvmlTemperature_t>(reading.version)?;
        ensure(reading.sensorType == 0, code::INVALID_ARGUMENT)?;
        reading.temperature = device.get("GetTemperature", |gpu| Ok(gpu.temperature_c()))? as c_int;
        Ok(())
    }

    fn nvmlDeviceGetUtilizationRates(device: Device, rates: Out<nvmlUtilization_t>) {
        device.get("GetUtilizationRates", |gpu| {
            ensure(gpu.mig_instances == 0, code::NOT_SUPPORTED)?;
            let activity = gpu.load.map(|load| load.activity).unwrap_or_default();
            let memory = MEMORY_UTILIZATION_RATIO * activity.dram * (1.0 + sample_noise(gpu.signal_noise));
            let to_percent = |share: f64| (100.0 * share.clamp(0.0, 1.0)).round() as c_uint;
            rates.write(nvmlUtilization_t { gpu: to_percent(activity.kernel), memory: to_percent(memory) })
        })
    }

    fn nvmlDeviceGetCurrentClocksEventReasons(device: Device, mask: Out<u64>) { write_event_reasons(device, mask) }

    fn nvmlDeviceGetCurrentClocksThrottleReasons(device: Device, mask: Out<u64>) { write_event_reasons(device, mask) }

    fn nvmlDeviceGetViolationStatus(device: Device, policy: c_uint, time: Out<nvmlViolationTime_t>) {
        device.get("GetViolationStatus", |gpu| {
            let times = [gpu.power_cap_ns, gpu.thermal_ns];
            let violationTime = *times.get(policy as usize).ok_or(code::NOT_SUPPORTED)?;
            time.write(nvmlViolationTime_t { referenceTime: now_ms() * 1000, violationTime })
        })
    }

    fn nvmlDeviceGetFieldValues(device: Device, count: c_int, values: *mut nvmlFieldValue_t) {
        ensure(count > 0 && !values.is_null(), code::INVALID_ARGUMENT)?;
        // SAFETY: not null, and by NVML's contract an array of `count` values.
        let values = unsafe { std::slice::from_raw_parts_mut(values, count as usize) };
        let node = &current_attachment()?.node;
        let snapshot = ModuleSnapshot::read(device, "GetFieldValues")?;
        for value in values {
            timing::delay_field(node, value.fieldId);
            let result = snapshot.read_field(node, value.fieldId, value.scopeId);
            let (value_type, number) = result.unwrap_or((U32, 0));
            value.nvmlReturn = result.err().unwrap_or(code::SUCCESS);
            (value.timestamp, value.latencyUsec) = (now_ms() as i64 * 1000, 0);
            (value.valueType, value.value) = (value_type, nvmlValue_t { ullVal: number });
        }
        Ok(())
    }
}
