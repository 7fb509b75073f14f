//! Persistence, the power limit and clocks.

use super::call::Device;
use super::session::current_attachment;
use super::{InOut, NvmlResult, Out, ensure, required};
use crate::{Feature, Gpu, code};
use std::ffi::c_uint;

/// Selects the graphics or the memory clock by NVML's clock type.
fn select_clock(kind: c_uint, graphics: u32, memory: u32) -> NvmlResult<u32> {
    match kind {
        0 | 1 => Ok(graphics),
        2 => Ok(memory),
        3 => Ok(graphics.min(1545)),
        _ => Err(code::INVALID_ARGUMENT),
    }
}

fn max_memory_mhz(gpu: &Gpu) -> u32 {
    gpu.board().memory_mhz[0]
}

fn write_list(list: &[u32], count: InOut<c_uint>, out: Out<c_uint>) -> NvmlResult {
    let capacity = std::mem::replace(required(count)?, list.len() as c_uint);
    ensure(capacity as usize >= list.len(), code::INSUFFICIENT_SIZE)?;
    out.write_all(list)
}

/// Checks a lock against clocks in descending order. A minimum below them all means "any".
fn validate_lock(min: u32, max: u32, supported: &[u32]) -> NvmlResult<Option<(u32, u32)>> {
    let range = supported[supported.len() - 1]..=supported[0];
    ensure(min <= max && range.contains(&max), code::INVALID_ARGUMENT)?;
    Ok(Some((min, max)))
}

export! {
    fn nvmlDeviceGetPersistenceMode(device: Device, mode: Out<c_uint>) {
        device.get("GetPersistenceMode", |gpu| mode.write(gpu.persistence.into()))
    }

    fn nvmlDeviceSetPersistenceMode(device: Device, mode: c_uint) {
        device.set("SetPersistenceMode", &[mode], |gpu| {
            ensure(mode <= 1, code::INVALID_ARGUMENT)?;
            gpu.persistence = mode == 1;
            // nvml.h: this invalidates the handle of a GPU that has its own NUMA memory.
            if mode == 0 && gpu.board().module.is_some() {
                current_attachment()?.invalidate_handles(device.slot());
            }
            Ok(())
        })
    }

    fn nvmlDeviceGetPowerManagementLimit(device: Device, limit: Out<c_uint>) {
        device.get_feature(Feature::PowerLimit, "GetPowerManagementLimit", |gpu| limit.write(gpu.limit_mw))
    }

    fn nvmlDeviceGetPowerManagementDefaultLimit(device: Device, limit: Out<c_uint>) {
        device.get_feature(Feature::PowerLimit, "GetPowerManagementDefaultLimit", |gpu| limit.write(gpu.board().default_w * 1000))
    }

    fn nvmlDeviceGetPowerManagementLimitConstraints(device: Device, min: Out<c_uint>, max: Out<c_uint>) {
        let board = device.get_feature(Feature::PowerLimit, "GetPowerManagementLimitConstraints", |gpu| Ok(gpu.board()))?;
        min.write(board.min_w * 1000).and(max.write(board.max_w * 1000))
    }

    fn nvmlDeviceGetEnforcedPowerLimit(device: Device, limit: Out<c_uint>) {
        device.get_feature(Feature::PowerLimit, "GetEnforcedPowerLimit", |gpu| limit.write(gpu.reported_limit_mw()))
    }

    fn nvmlDeviceSetPowerManagementLimit(device: Device, limit: c_uint) {
        device.set("SetPowerManagementLimit", &[limit], |gpu| {
            ensure(gpu.board().supports(Feature::PowerLimit), code::NOT_SUPPORTED)?;
            let range = gpu.board().min_w * 1000..=gpu.board().max_w * 1000;
            ensure(range.contains(&limit), code::INVALID_ARGUMENT)?;
            gpu.write_limit(limit);
            Ok(())
        })
    }

    fn nvmlDeviceGetSupportedMemoryClocks(device: Device, count: InOut<c_uint>, clocks: Out<c_uint>) {
        device.get_feature(Feature::ClockTable, "GetSupportedMemoryClocks", |gpu| write_list(&gpu.board().memory_mhz, count, clocks))
    }

    fn nvmlDeviceGetSupportedGraphicsClocks(
        device: Device,
        memory: c_uint,
        count: InOut<c_uint>,
        clocks: Out<c_uint>,
    ) {
        device.get_feature(Feature::ClockTable, "GetSupportedGraphicsClocks", |gpu| {
            ensure(gpu.board().memory_mhz.contains(&memory), code::NOT_FOUND)?;
            write_list(&gpu.board().graphics_mhz(), count, clocks)
        })
    }

    fn nvmlDeviceGetClockInfo(device: Device, kind: c_uint, mhz: Out<c_uint>) {
        device.get("GetClockInfo", |gpu| {
            let memory = gpu.memory_lock.map_or(max_memory_mhz(gpu), |lock| lock.1);
            mhz.write(select_clock(kind, gpu.reported_clock_mhz(), memory)?)
        })
    }

    fn nvmlDeviceGetMaxClockInfo(device: Device, kind: c_uint, mhz: Out<c_uint>) {
        device.get("GetMaxClockInfo", |gpu| {
            mhz.write(select_clock(kind, gpu.board().max_mhz, max_memory_mhz(gpu))?)
        })
    }

    fn nvmlDeviceSetGpuLockedClocks(device: Device, min: c_uint, max: c_uint) {
        device.set("SetGpuLockedClocks", &[min, max], |gpu| {
            let lock = validate_lock(min, max, &gpu.board().graphics_mhz())?;
            gpu.write_clocks(|gpu| gpu.gpu_lock = lock);
            Ok(())
        })
    }

    fn nvmlDeviceResetGpuLockedClocks(device: Device) {
        device.set("ResetGpuLockedClocks", &[], |gpu| {
            gpu.write_clocks(|gpu| gpu.gpu_lock = None);
            Ok(())
        })
    }

    fn nvmlDeviceSetMemoryLockedClocks(device: Device, min: c_uint, max: c_uint) {
        device.set("SetMemoryLockedClocks", &[min, max], |gpu| {
            ensure(gpu.board().locks_memory, code::NOT_SUPPORTED)?;
            gpu.memory_lock = validate_lock(min, max, &gpu.board().memory_mhz)?;
            Ok(())
        })
    }

    fn nvmlDeviceResetMemoryLockedClocks(device: Device) {
        device.set("ResetMemoryLockedClocks", &[], |gpu| {
            ensure(gpu.board().locks_memory, code::NOT_SUPPORTED)?;
            gpu.memory_lock = None;
            Ok(())
        })
    }

    fn nvmlDeviceGetApplicationsClock(device: Device, kind: c_uint, mhz: Out<c_uint>) {
        device.get("GetApplicationsClock", |gpu| {
            let stock = (max_memory_mhz(gpu), gpu.board().max_mhz);
            let (memory, graphics) = gpu.application_clocks.unwrap_or(stock);
            mhz.write(select_clock(kind, graphics, memory)?)
        })
    }

    fn nvmlDeviceSetApplicationsClocks(device: Device, memory: c_uint, graphics: c_uint) {
        device.set("SetApplicationsClocks", &[memory, graphics], |gpu| {
            ensure(gpu.board().memory_mhz.contains(&memory), code::INVALID_ARGUMENT)?;
            ensure(gpu.board().graphics_mhz().contains(&graphics), code::INVALID_ARGUMENT)?;
            gpu.write_clocks(|gpu| gpu.application_clocks = Some((memory, graphics)));
            Ok(())
        })
    }

    fn nvmlDeviceResetApplicationsClocks(device: Device) {
        device.set("ResetApplicationsClocks", &[], |gpu| {
            gpu.write_clocks(|gpu| gpu.application_clocks = None);
            Ok(())
        })
    }
}
