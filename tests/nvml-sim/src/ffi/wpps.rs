//! Workload power profiles.

use super::call::Device;
use super::session::current_attachment;
use super::{InOut, NvmlResult, check_version, ensure, required, version_word};
use crate::{Gpu, code};
use nvml_wrapper_sys::bindings::{
    nvmlMask255_t as Mask, nvmlWorkloadPowerProfileCurrentProfiles_v1_t as Current,
    nvmlWorkloadPowerProfileInfo_v1_t as Info, nvmlWorkloadPowerProfileProfilesInfo_v1_t as Table,
    nvmlWorkloadPowerProfileRequestedProfiles_v1_t as Requested,
};

const CLEAR: u32 = 0;
const ADD: u32 = 1;
const OVERWRITE: u32 = 2;

/// Newer than the bindings, and the only one without a version word.
#[repr(C)]
struct Update {
    operation: u32,
    mask: Mask,
}

fn encode_mask(ids: &[u32]) -> Mask {
    let mut mask = [0; 8];
    for id in ids {
        mask[*id as usize / 32] |= 1 << (id % 32);
    }
    Mask { mask }
}

fn decode_mask(mask: &Mask) -> Vec<u32> {
    (0..255)
        .filter(|id| mask.mask[*id as usize / 32] >> (id % 32) & 1 == 1)
        .collect()
}

fn list_supported(gpu: &Gpu) -> NvmlResult<Vec<u32>> {
    ensure(!gpu.board().wpps.is_empty(), code::NOT_SUPPORTED)?;
    Ok(gpu.board().wpps.iter().map(|profile| profile.id).collect())
}

fn apply_operation(gpu: &mut Gpu, operation: u32, ids: &[u32]) -> NvmlResult {
    let supported = list_supported(gpu)?;
    // Clearing takes any bits: DCGM clears with a mask of all ones.
    let known = operation == CLEAR || ids.iter().all(|id| supported.contains(id));
    ensure(known && operation <= OVERWRITE, code::INVALID_ARGUMENT)?;
    gpu.wpps
        .retain(|id| operation != OVERWRITE && !ids.contains(id));
    if operation != CLEAR {
        gpu.wpps.extend(ids);
        gpu.wpps.sort_unstable();
    }
    Ok(())
}

fn apply_request(device: Device, name: &str, operation: u32, request: &Requested) -> NvmlResult {
    let ids = decode_mask(&request.requestedProfilesMask);
    device.set(name, &ids, |gpu| {
        check_version::<Requested>(request.version)?;
        apply_operation(gpu, operation, &ids)
    })
}

export! {
    fn nvmlDeviceWorkloadPowerProfileGetProfilesInfo(device: Device, table: InOut<Table>) {
        let table = required(table)?;
        device.get("WorkloadPowerProfileGetProfilesInfo", |gpu| {
            check_version::<Table>(table.version)?;
            table.perfProfilesMask = encode_mask(&list_supported(gpu)?);
            for profile in &gpu.board().wpps {
                table.perfProfile[profile.id as usize] = Info {
                    version: version_word::<Info>(),
                    profileId: profile.id,
                    priority: profile.priority,
                    conflictingMask: encode_mask(&profile.conflicts),
                };
            }
            Ok(())
        })
    }

    fn nvmlDeviceWorkloadPowerProfileGetCurrentProfiles(device: Device, current: InOut<Current>) {
        let current = required(current)?;
        device.get("WorkloadPowerProfileGetCurrentProfiles", |gpu| {
            check_version::<Current>(current.version)?;
            current.perfProfilesMask = encode_mask(&list_supported(gpu)?);
            current.requestedProfilesMask = encode_mask(&gpu.wpps);
            current.enforcedProfilesMask = encode_mask(&gpu.enforced_wpps());
            Ok(())
        })
    }

    fn nvmlDeviceWorkloadPowerProfileSetRequestedProfiles(device: Device, profiles: Option<&Requested>) {
        apply_request(device, "WorkloadPowerProfileSetRequestedProfiles", ADD, required(profiles)?)
    }

    fn nvmlDeviceWorkloadPowerProfileClearRequestedProfiles(device: Device, profiles: Option<&Requested>) {
        apply_request(device, "WorkloadPowerProfileClearRequestedProfiles", CLEAR, required(profiles)?)
    }

    fn nvmlDeviceWorkloadPowerProfileUpdateProfiles_v1(device: Device, update: Option<&Update>) {
        // An older library lacks the symbol, so the attempt is no write.
        ensure(current_attachment()?.node.driver_at_least(&[590]), code::FUNCTION_NOT_FOUND)?;
        let update = required(update)?;
        let ids = decode_mask(&update.mask);
        let value = [&[update.operation], &ids[..]].concat();
        device.set("WorkloadPowerProfileUpdateProfiles", &value, |gpu| apply_operation(gpu, update.operation, &ids))
    }
}
