//! Enumeration and identity of GPUs and MIG instances.

use super::call::Device;
use super::session::current_attachment;
use super::{NvmlResult, Out, ensure, required};
use crate::{Feature, Gpu, code};
use nvml_wrapper_sys::bindings::{nvmlDeviceAttributes_t, nvmlPciInfo_t};
use std::ffi::{CStr, c_char, c_uint, c_ulong, c_void};

const MAX_MIG_INSTANCES: u32 = 7;

/// A string that the caller passes in.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn read(&self) -> NvmlResult<String> {
        ensure(!self.0.is_null(), code::INVALID_ARGUMENT)?;
        // SAFETY: not null, and terminated by NVML's contract.
        Ok(unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into())
    }
}

fn format_uuid(gpu: &Gpu, instance: Option<u32>) -> String {
    instance.map_or(gpu.uuid.clone(), |n| {
        format!("MIG-{n:02x}{}", &gpu.uuid[6..])
    })
}

/// Domain and bus; the domain may be written with four digits or eight.
fn parse_bus_id(text: &str) -> Option<(u32, u32)> {
    let mut numbers = text
        .split(':')
        .map(|part| u32::from_str_radix(part, 16).ok());
    numbers.next()?.zip(numbers.next()?)
}

fn to_c_chars<const N: usize>(text: &str) -> [c_char; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).map_or(0, |&byte| byte as c_char))
}

fn write_handle(name: &str, device: Device, handle: Out<Device>) -> NvmlResult {
    device.get_any(name, |_| handle.write(device))
}

export! {
    fn nvmlDeviceGetCount_v2(count: Out<c_uint>) { count.write(current_attachment()?.gpus.len() as c_uint) }

    fn nvmlDeviceGetHandleByIndex_v2(index: c_uint, handle: Out<Device>) {
        let slot = required(current_attachment()?.gpus.get(index as usize))?.0;
        write_handle("GetHandleByIndex", Device::from_slot(slot)?, handle)
    }

    fn nvmlDeviceGetHandleByUUID(query: Text, handle: Out<Device>) {
        let (query, session) = (query.read()?, current_attachment()?);
        for (slot, gpu) in &session.gpus {
            // Like the driver's search, this one fails at the first lost GPU.
            ensure(!session.sim.update(*slot, |gpu| gpu.lost).unwrap_or(true), code::GPU_IS_LOST)?;
            let device = Device::from_slot(*slot)?;
            let instances = (0..gpu.mig_instances).map(|n| device.with_instance(n));
            if let Some(found) = instances.chain([device]).find(|d| format_uuid(gpu, d.instance()) == query) {
                return write_handle("GetHandleByUUID", found, handle);
            }
        }
        Err(code::NOT_FOUND)
    }

    fn nvmlDeviceGetHandleByPciBusId_v2(query: Text, handle: Out<Device>) {
        let (query, session) = (required(parse_bus_id(&query.read()?))?, current_attachment()?);
        let found = session.gpus.iter().find(|(_, gpu)| (0, gpu.pci_bus) == query);
        write_handle("GetHandleByPciBusId", Device::from_slot(found.ok_or(code::NOT_FOUND)?.0)?, handle)
    }

    fn nvmlDeviceGetIndex(device: Device, index: Out<c_uint>) {
        let position = current_attachment()?.gpus.iter().position(|gpu| gpu.0 == device.slot());
        device.get("GetIndex", |_| index.write(required(position)? as c_uint))
    }

    fn nvmlDeviceGetUUID(device: Device, text: Out<c_char>, capacity: c_uint) {
        device.get_any("GetUUID", |gpu| text.write_text(&format_uuid(gpu, device.instance()), capacity))
    }

    fn nvmlDeviceGetName(device: Device, text: Out<c_char>, capacity: c_uint) {
        let suffix = device.instance().map_or("", |_| " MIG 1g.10gb");
        device.get_any("GetName", |gpu| text.write_text(&(gpu.board().name.clone() + suffix), capacity))
    }

    fn nvmlDeviceGetMinorNumber(device: Device, minor: Out<c_uint>) {
        device.get("GetMinorNumber", |gpu| minor.write(gpu.minor))
    }

    fn nvmlDeviceGetArchitecture(device: Device, architecture: Out<c_uint>) {
        device.get("GetArchitecture", |gpu| architecture.write(gpu.board().architecture))
    }

    fn nvmlDeviceGetPciInfo_v3(device: Device, info: Out<nvmlPciInfo_t>) {
        device.get("GetPciInfo", |gpu| {
            info.write(nvmlPciInfo_t {
                busIdLegacy: to_c_chars(&gpu.bus_id()[4..]),
                domain: 0,
                bus: gpu.pci_bus,
                device: 0,
                pciDeviceId: gpu.board().pci_device << 16 | 0x10DE,
                pciSubSystemId: 0x16C1_10DE,
                busId: to_c_chars(&gpu.bus_id()),
            })
        })
    }

    fn nvmlDeviceGetMigMode(device: Device, current: Out<c_uint>, pending: Out<c_uint>) {
        let mode = device.get_feature(Feature::Mig, "GetMigMode", |gpu| Ok(c_uint::from(gpu.mig_instances > 0)))?;
        current.write(mode).and(pending.write(mode))
    }

    fn nvmlDeviceGetMaxMigDeviceCount(device: Device, count: Out<c_uint>) {
        device.get("GetMaxMigDeviceCount", |gpu| {
            count.write(if gpu.mig_instances == 0 { 0 } else { MAX_MIG_INSTANCES })
        })
    }

    fn nvmlDeviceGetMigDeviceHandleByIndex(device: Device, index: c_uint, handle: Out<Device>) {
        device.get("GetMigDeviceHandleByIndex", |gpu| {
            ensure(index < MAX_MIG_INSTANCES, code::INVALID_ARGUMENT)?;
            ensure(index < gpu.mig_instances, code::NOT_FOUND)?;
            handle.write(device.with_instance(index))
        })
    }

    fn nvmlDeviceIsMigDeviceHandle(device: Device, answer: Out<c_uint>) {
        device.get_any("IsMigDeviceHandle", |_| answer.write(device.instance().is_some().into()))
    }

    fn nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device: Device, handle: Out<Device>) {
        required(device.instance())?;
        write_handle("GetDeviceHandleFromMigDeviceHandle", Device::from_slot(device.slot())?, handle)
    }

    // The rest is here for Slurm's own NVML plugin.

    fn nvmlDeviceGetGpuInstanceId(device: Device, id: Out<c_uint>) {
        id.write(7 + device.instance().ok_or(code::NOT_SUPPORTED)?)
    }

    fn nvmlDeviceGetComputeInstanceId(device: Device, id: Out<c_uint>) {
        device.instance().ok_or(code::NOT_SUPPORTED).and_then(|_| id.write(0))
    }

    fn nvmlDeviceGetAttributes_v2(device: Device, attributes: Out<nvmlDeviceAttributes_t>) {
        device.instance().ok_or(code::NOT_SUPPORTED)?;
        attributes.write(nvmlDeviceAttributes_t {
            multiprocessorCount: 16,
            sharedCopyEngineCount: 1,
            sharedDecoderCount: 1,
            sharedEncoderCount: 0,
            sharedJpegCount: 1,
            sharedOfaCount: 0,
            gpuInstanceSliceCount: 1,
            computeInstanceSliceCount: 1,
            memorySizeMB: 9984,
        })
    }

    fn nvmlDeviceGetCpuAffinity(device: Device, words: c_uint, set: Out<c_ulong>) {
        // Slurm 22.05 drops a GPU that names a CPU which the machine lacks.
        // SAFETY: `sysconf` has no preconditions.
        let online = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.clamp(1, 32);
        let cpus = (0..words).map(|word| if word == 0 { (1 << online) - 1 } else { 0 });
        device.get("GetCpuAffinity", |_| set.write_all(&cpus.collect::<Vec<_>>()))
    }

    fn nvmlDeviceGetNvLinkState(_device: Device, _link: c_uint, _state: *mut c_void) {
        Err(code::NOT_SUPPORTED)
    }

    fn nvmlDeviceGetNvLinkRemotePciInfo_v2(_device: Device, _link: c_uint, _info: *mut c_void) {
        Err(code::NOT_SUPPORTED)
    }

    fn nvmlDeviceGetProcessUtilization(_device: Device, _samples: *mut c_void, _count: *mut c_uint, _since: u64) {
        Err(code::NOT_FOUND)
    }

    fn nvmlDeviceGetComputeRunningProcesses_v3(device: Device, count: Out<c_uint>, _list: *mut c_void) {
        device.get_any("GetComputeRunningProcesses", |_| count.write(0))
    }

    fn nvmlDeviceGetGraphicsRunningProcesses_v3(device: Device, count: Out<c_uint>, _list: *mut c_void) {
        device.get_any("GetGraphicsRunningProcesses", |_| count.write(0))
    }
}
