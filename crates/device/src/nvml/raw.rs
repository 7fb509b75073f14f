//! The NVML calls that nvml-wrapper lacks or gets wrong.
#![allow(unsafe_code)]

use std::ffi::c_uint;

use gpupower_base::{WorkloadProfileInfo, WorkloadProfileSet};
use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper_sys::bindings::{
    field_id::NVML_FI_DEV_POWER_INSTANT, nvmlDevice_t, nvmlFieldValue_t, nvmlMask255_t,
    nvmlReturn_t, nvmlWorkloadPowerProfileCurrentProfiles_v1_t as CurrentProfiles,
    nvmlWorkloadPowerProfileProfilesInfo_v1_t as ProfilesInfo,
    nvmlWorkloadPowerProfileRequestedProfiles_v1_t as RequestedProfiles,
};

pub struct WorkloadProfileMasks {
    pub requested: WorkloadProfileSet,
    pub enforced: WorkloadProfileSet,
}

#[derive(Clone, Copy)]
pub enum PowerScope {
    Gpu = 0,
    Module = 1,
}

/// Added in R590. Unlike the others, its first word is the operation, not a version.
#[repr(C)]
struct UpdateProfiles {
    operation: c_uint,
    mask: nvmlMask255_t,
}

const OVERWRITE: c_uint = 2;

const fn compute_version<T>() -> c_uint {
    size_of::<T>() as c_uint | 1 << 24
}

const _: () = assert!(
    compute_version::<ProfilesInfo>() == 0x0100_2BF8
        && compute_version::<CurrentProfiles>() == 0x0100_0064
        && compute_version::<RequestedProfiles>() == 0x0100_0024
        && size_of::<UpdateProfiles>() == 36
);

/// nvml-wrapper passes a buffer of 128 and treats INSUFFICIENT_SIZE as success; a B200 has 247.
pub fn list_graphics_clocks(device: &Device, memory_clock: u32) -> Result<Vec<u32>, NvmlError> {
    let call = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceGetSupportedGraphicsClocks
            .as_ref(),
    )?;
    let mut clocks = vec![0; 4096];
    let mut count = clocks.len() as c_uint;
    // SAFETY: the handle is live while `device` is, and `count` is the buffer's length.
    nvml_try(unsafe {
        call(
            device.handle(),
            memory_clock,
            &mut count,
            clocks.as_mut_ptr(),
        )
    })?;
    clocks.truncate(count as usize);
    Ok(clocks)
}

pub fn list_workload_profiles(device: &Device) -> Result<Vec<WorkloadProfileInfo>, NvmlError> {
    let call = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceWorkloadPowerProfileGetProfilesInfo
            .as_ref(),
    )?;
    // SAFETY: the struct holds integers only, so all zeros is a value.
    let mut info: ProfilesInfo = unsafe { std::mem::zeroed() };
    info.version = compute_version::<ProfilesInfo>();
    // SAFETY: the handle is live, and the struct has the size that its version word gives.
    nvml_try(unsafe { call(device.handle(), &mut info) })?;
    // The array is sparse: element n counts when bit n is set.
    let entry = |id: u8| {
        let profile = info.perfProfile.get(usize::from(id))?;
        Some(WorkloadProfileInfo {
            id,
            priority: profile.priority,
            conflicts: WorkloadProfileSet(profile.conflictingMask.mask),
        })
    };
    Ok(WorkloadProfileSet(info.perfProfilesMask.mask)
        .ids()
        .filter_map(entry)
        .collect())
}

pub fn read_workload_profile_masks(device: &Device) -> Result<WorkloadProfileMasks, NvmlError> {
    let call = nvml_sym(
        device
            .nvml()
            .lib()
            .nvmlDeviceWorkloadPowerProfileGetCurrentProfiles
            .as_ref(),
    )?;
    let empty = nvmlMask255_t { mask: [0; 8] };
    let mut current = CurrentProfiles {
        version: compute_version::<CurrentProfiles>(),
        perfProfilesMask: empty,
        requestedProfilesMask: empty,
        enforcedProfilesMask: empty,
    };
    // SAFETY: the handle is live, and the struct has the size that its version word gives.
    nvml_try(unsafe { call(device.handle(), &mut current) })?;
    Ok(WorkloadProfileMasks {
        requested: WorkloadProfileSet(current.requestedProfilesMask.mask),
        enforced: WorkloadProfileSet(current.enforcedProfilesMask.mask),
    })
}

/// One call from R590; before that, a clear and then an add.
pub fn request_workload_profiles(device: &Device, to: WorkloadProfileSet) -> Result<(), NvmlError> {
    match overwrite_profiles(device, to) {
        Err(NvmlError::FunctionNotFound | NvmlError::NotSupported) => {}
        result => return result,
    }
    let from = read_workload_profile_masks(device)?.requested;
    let lib = device.nvml().lib();
    let clear = (
        &lib.nvmlDeviceWorkloadPowerProfileClearRequestedProfiles,
        from - to,
    );
    let add = (
        &lib.nvmlDeviceWorkloadPowerProfileSetRequestedProfiles,
        to - from,
    );
    for (symbol, bits) in [clear, add]
        .into_iter()
        .filter(|(_, bits)| !bits.is_empty())
    {
        let call = nvml_sym(symbol.as_ref())?;
        let mut request = RequestedProfiles {
            version: compute_version::<RequestedProfiles>(),
            requestedProfilesMask: nvmlMask255_t { mask: bits.0 },
        };
        // SAFETY: the handle is live, and the struct has the size that its version word gives.
        nvml_try(unsafe { call(device.handle(), &mut request) })?;
    }
    Ok(())
}

fn overwrite_profiles(device: &Device, mask: WorkloadProfileSet) -> Result<(), NvmlError> {
    type Update = unsafe extern "C" fn(nvmlDevice_t, *mut UpdateProfiles) -> nvmlReturn_t;
    let name = c"nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1".to_bytes_with_nul();
    // SAFETY: `Update` is this function's signature in nvml.h.
    let call = unsafe { device.nvml().lib().__library.get::<Update>(name) };
    let call = call.map_err(|_| NvmlError::FunctionNotFound)?;
    let mut update = UpdateProfiles {
        operation: OVERWRITE,
        mask: nvmlMask255_t { mask: mask.0 },
    };
    // SAFETY: the handle is live, and the struct's layout is asserted above.
    nvml_try(unsafe { call(device.handle(), &mut update) })
}

/// A second wrapper for the same handle, since nvml-wrapper's setters need exclusive access.
pub fn clone_handle<'nvml>(device: &Device<'nvml>) -> Device<'nvml> {
    // SAFETY: the handle is live while its `Nvml` is, and NVML's calls are thread-safe.
    unsafe { Device::new(device.handle(), device.nvml()) }
}

/// In milliwatts. nvml-wrapper always sends scope 0.
pub fn read_scoped_power(device: &Device, scope: PowerScope) -> Result<u32, NvmlError> {
    let call = nvml_sym(device.nvml().lib().nvmlDeviceGetFieldValues.as_ref())?;
    // SAFETY: the struct holds numbers only, so all zeros is a value.
    let mut field: nvmlFieldValue_t = unsafe { std::mem::zeroed() };
    (field.fieldId, field.scopeId) = (NVML_FI_DEV_POWER_INSTANT, scope as c_uint);
    // SAFETY: the handle is live, and the count is that of the one struct.
    nvml_try(unsafe { call(device.handle(), 1, &mut field) })?;
    nvml_try(field.nvmlReturn)?;
    // SAFETY: this field is an unsigned int, and every bit pattern is one.
    Ok(unsafe { field.value.uiVal })
}
