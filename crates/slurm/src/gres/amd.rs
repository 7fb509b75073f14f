//! From Slurm's number for an AMD GPU to its die.
//!
//! Under `AutoDetect`, slurmd sorts the GPUs as its detector lists them. ROCm's library lists them
//! by card number up to release 5.7 and by PCI address from 6.0, and a `File=` that matches no
//! detected GPU is sorted by name. A number is known only where all possible orders agree.

use gpupower_base::instinct::{Die, InstinctGpu};

use super::device::{Device, GetMinor, GresEntry, GresError, Inventory, read_minor};
use crate::hostlist;

const DRM_MAJOR: u64 = 226;
const AMBIGUOUS_ORDER: &str = "its number under AutoDetect depends on ROCm's release, since the \
    GPUs' device files are not in PCI order; list them in gres.conf with AutoDetect=off";

pub(super) fn read_drm_minor(file: &str) -> Option<u32> {
    read_minor(file, DRM_MAJOR)
}

/// Every die in PCI order, with the device that it is to Slurm.
fn list_dies(gpus: &[InstinctGpu]) -> impl Iterator<Item = (&Die, Device)> {
    gpus.iter().flat_map(|gpu| {
        let minor = gpu.dies[0].render_minor;
        let dies = gpu.dies.iter().enumerate();
        dies.map(move |(index, die)| match gpu.model.count_dies() {
            1 => (die, Device::Minor(minor)),
            _ => (die, Device::Die { minor, index }),
        })
    })
}

/// A GPU's further partitions have device files and unique IDs that belong to no PCI device.
fn classify_unlisted_device(inventory: &Inventory, otherwise: Device) -> Device {
    if inventory.iter().flatten().any(|gpu| gpu.instances > 1) {
        Device::MigInstance
    } else {
        otherwise
    }
}

/// The device with the `GPU-` identifier that Slurm gives under `Flags=env_uuid`.
pub fn find_amd_device(uuid: &str, inventory: &Inventory, gpus: &[InstinctGpu]) -> Device {
    let is_match = |die: &Die| {
        die.read_uuid()
            .is_ok_and(|id| id.eq_ignore_ascii_case(uuid))
    };
    match list_dies(gpus).find(|(die, _)| is_match(die)) {
        Some((_, device)) => device,
        None => {
            let reason = format!("no GPU has the unique ID {uuid}; it may be lost");
            classify_unlisted_device(inventory, Device::Unknown(reason))
        }
    }
}

/// The die that `files` stand for, or `None` for DRM devices that are no Instinct GPU.
fn find_die<'a>(
    files: &str,
    gpus: &'a [InstinctGpu],
    get_minor: GetMinor,
) -> Result<Option<(&'a Die, Device)>, GresError> {
    let paths = hostlist::expand(files).unwrap_or_default();
    let minors: Vec<u32> = paths.iter().filter_map(|path| get_minor(path)).collect();
    let is_named = |die: &Die| {
        minors.contains(&die.render_minor) || die.card_minor.is_some_and(|n| minors.contains(&n))
    };
    let mut dies = list_dies(gpus).filter(|(die, _)| is_named(die));
    match (dies.next(), dies.next()) {
        _ if minors.is_empty() => Err(GresError::NotDrmFile(files.to_owned())),
        (Some((die, _)), Some(_)) => {
            let reason = format!("{files} in gres.conf names several GPUs");
            Ok(Some((die, Device::Unknown(reason))))
        }
        (die, _) => Ok(die),
    }
}

pub(super) fn order_amd_devices(
    entries: &[GresEntry],
    detector: Option<&str>,
    inventory: &Inventory,
    gpus: &[InstinctGpu],
    get_minor: GetMinor,
) -> Result<Vec<Device>, GresError> {
    let files = entries.iter().filter_map(|entry| entry.file.as_deref());
    let named: Vec<_> = files
        .map(|files| find_die(files, gpus, get_minor))
        .collect::<Result<_, _>>()?;
    let Some(detector) = detector else {
        let unlisted = classify_unlisted_device(inventory, Device::OtherVendor);
        let to_device = |die: Option<(_, Device)>| die.map_or(unlisted.clone(), |die| die.1);
        return Ok(named.into_iter().map(to_device).collect());
    };
    if !matches!(detector, "rsmi" | "amd" | "full") {
        return Err(GresError::UnknownDetector(detector.to_owned()));
    }
    if (inventory.iter()).all(|gpu| gpu.as_ref().is_some_and(|gpu| gpu.instances > 1)) {
        return Ok(vec![Device::MigInstance; entries.len()]);
    }

    let mut dies: Vec<_> = list_dies(gpus).collect();
    let mismatch = GresError::CountMismatch {
        configured_count: entries.len(),
        detected_count: dies.len(),
    };
    // Slurm gives a type to the first GPUs that it detects, whichever files gres.conf names.
    let is_untyped = entries.iter().all(|entry| entry.kind.is_none());
    let is_uniform = entries.iter().all(|entry| entry.kind == entries[0].kind);
    if is_untyped && named.len() == entries.len() {
        dies.retain(|die| named.iter().flatten().any(|named| named.0 == die.0));
    }
    let is_partitioned = inventory.iter().flatten().any(|gpu| gpu.instances > 1);
    if dies.len() != entries.len() || named.contains(&None) || is_partitioned {
        return Err(mismatch);
    }
    if !is_uniform || !is_untyped && entries.iter().any(|entry| entry.rank.is_some()) {
        return Err(GresError::FileOrder);
    }
    let mut orders = Vec::new();
    let mut add_order = |get_key: fn(&Die) -> Option<u32>| {
        let mut order = dies.clone();
        order.sort_by_key(|(die, _)| get_key(die));
        orders.push(order);
    };
    if detector != "amd" || !named.is_empty() {
        add_order(|die| die.card_minor);
    }
    if !named.is_empty() {
        add_order(|die| Some(die.render_minor));
    }
    let select_if_agreed = |(position, die): (usize, &(&Die, Device))| {
        if orders.iter().all(|order| order[position] == *die) {
            die.1.clone()
        } else {
            Device::Unknown(AMBIGUOUS_ORDER.to_owned())
        }
    };
    Ok(dies.iter().enumerate().map(select_if_agreed).collect())
}
