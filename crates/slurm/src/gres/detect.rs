//! The order of GPUs under `AutoDetect`, as `_merge_system_gres_conf` (gres_gpu.c) makes it.
//!
//! Configured GPUs are matched to detected ones. The result is sorted by file, then by each
//! GPU's own position in its links, which NVML detection sets to the index. GPUs without links go
//! last: MIG instances, and those that gres.conf names but that match nothing.

use std::cmp::Reverse;

use super::device::{
    Device, GetMinor, GetRelease, GpuInfo, GresEntry, GresError, Inventory,
    identify_numbered_device, is_mig_file,
};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Detector {
    Nvml,
    /// Reads /proc, so it knows neither links nor MIG.
    Nvidia,
}

/// A whole GPU or a MIG instance, as detection lists it.
struct DetectedDevice<'a> {
    gpu: &'a GpuInfo,
    kind: String,
    is_instance: bool,
}

/// An item of slurmd's final list.
struct OrderedDevice {
    rank: Option<usize>,
    file: String,
    device: Device,
}

/// MIG types look like `1g.10gb` or `a100_3g.20gb`.
fn is_mig_entry(entry: &GresEntry) -> bool {
    let kind = entry
        .kind
        .as_deref()
        .unwrap_or_default()
        .to_ascii_lowercase();
    let after_digit = |(index, _)| kind[..index].ends_with(|c: char| c.is_ascii_digit());
    kind.match_indices("g.").any(after_digit) || entry.file.as_deref().is_some_and(is_mig_file)
}

/// Slurm's natural order, for names that differ in their last number only.
fn build_sort_key(file: &str) -> (&str, Option<u64>) {
    let stem = file.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem, file[stem.len()..].parse().ok())
}

/// `_normalize_sys_gres_types`: each detected device takes the first unused configured type that
/// is part of its name, whatever file that entry has. So of four A100, of which gres.conf names
/// the last two as `a100`, the first two get the type, and the two entries match nothing.
fn assign_configured_types(detected: &mut [DetectedDevice], entries: &[&GresEntry]) {
    let mut kinds: Vec<&str> = entries.iter().filter_map(|e| e.kind.as_deref()).collect();
    kinds.sort_by_key(|kind| (Reverse(kind.len()), *kind));
    detected.sort_by_key(|f| (Reverse(f.kind.len()), f.kind.clone(), f.gpu.minor));
    for device in detected {
        let is_match = |kind: &&str| device.kind.contains(&kind.to_ascii_lowercase());
        if let Some(index) = kinds.iter().position(is_match) {
            kinds.remove(index).clone_into(&mut device.kind);
        }
    }
}

fn list_detected_devices<'a>(
    inventory: &'a Inventory,
    instances: impl Fn(&GpuInfo) -> usize,
) -> Vec<DetectedDevice<'a>> {
    let devices = |gpu: &'a GpuInfo| {
        let (count, name) = (
            instances(gpu),
            gpu.name.to_ascii_lowercase().replace(' ', "_"),
        );
        // An instance's profile is not known here, only that it makes the name longer.
        let kind = if count > 0 { name + "_?g.?gb" } else { name };
        (0..count.max(1)).map(move |_| DetectedDevice {
            gpu,
            kind: kind.clone(),
            is_instance: count > 0,
        })
    };
    inventory.iter().flatten().flat_map(devices).collect()
}

pub(super) fn order_detected_devices(
    entries: &[GresEntry],
    inventory: &Inventory,
    detector: Detector,
    get_minor: GetMinor,
    get_release: GetRelease,
) -> Result<Vec<Device>, GresError> {
    let by_nvml = detector == Detector::Nvml;
    let report_mismatch = || {
        Err(GresError::CountMismatch {
            configured_count: entries.len(),
            detected_count: inventory.iter().flatten().count(),
        })
    };
    let mut detected =
        list_detected_devices(
            inventory,
            |gpu| if by_nvml { gpu.instances as usize } else { 0 },
        );
    let instances = detected.iter().filter(|device| device.is_instance).count();
    let (for_mig, mut plain): (Vec<&GresEntry>, Vec<&GresEntry>) =
        entries.iter().partition(|entry| is_mig_entry(entry));
    if plain.is_empty() {
        return Ok(vec![Device::MigInstance; entries.len()]);
    }
    if inventory.contains(&None) {
        let is_plain = for_mig.is_empty() && instances == 0;
        return order_with_lost_gpus(entries, inventory, by_nvml)
            .filter(|_| is_plain)
            .map_or_else(report_mismatch, Ok);
    }
    // Such an entry would sort among the whole GPUs.
    if for_mig.len() > instances || for_mig.iter().any(|entry| entry.rank.is_some()) {
        return report_mismatch();
    }
    if for_mig.len() == instances {
        detected.retain(|device| !device.is_instance);
    }
    assign_configured_types(&mut detected, &plain);
    detected.sort_by_key(|device| device.gpu.minor);
    // Entries with a file choose first.
    plain.sort_by_key(|entry| entry.file.is_none());
    let (mut ordered, mut unranked_count) = (Vec::new(), for_mig.len());
    for entry in plain {
        let is_match = |device: &DetectedDevice| {
            let is_its_file =
                |file: &String| !device.is_instance && *file == device.gpu.format_device_path();
            entry.kind.as_ref().is_none_or(|kind| *kind == device.kind)
                && entry.file.as_ref().is_none_or(is_its_file)
        };
        match (
            detected
                .iter()
                .position(is_match)
                .map(|index| detected.remove(index)),
            &entry.file,
        ) {
            (
                Some(DetectedDevice {
                    is_instance: false,
                    gpu,
                    ..
                }),
                _,
            ) => ordered.push(OrderedDevice {
                rank: by_nvml.then_some(gpu.index as usize),
                file: gpu.format_device_path(),
                device: Device::Minor(gpu.minor),
            }),
            // With MIG types too, it is not known which instances were left for this entry.
            (Some(_), _) if for_mig.is_empty() => unranked_count += 1,
            (None, Some(file)) if instances == 0 && !is_missing_from_inventory(file, inventory) => {
                let device = identify_numbered_device(file, get_minor, get_release)?;
                ordered.extend(device.map(|device| OrderedDevice {
                    rank: entry.rank,
                    file: file.clone(),
                    device,
                }));
            }
            _ => return report_mismatch(),
        }
    }
    let has_inner_number =
        |item: &OrderedDevice| build_sort_key(&item.file).0.contains(char::is_numeric);
    if ordered.iter().any(has_inner_number) {
        return Err(GresError::FileOrder);
    }
    ordered.sort_by(|a, b| build_sort_key(&a.file).cmp(&build_sort_key(&b.file)));
    ordered.sort_by_key(|item| (item.rank.is_none(), item.rank));
    let last = std::iter::repeat_n(Device::MigInstance, unranked_count);
    Ok(ordered
        .into_iter()
        .map(|item| item.device)
        .chain(last)
        .collect())
}

/// slurmd may have detected the GPU, and numbered it, before NVML stopped listing it.
fn is_missing_from_inventory(file: &str, inventory: &Inventory) -> bool {
    build_sort_key(file).0 == "/dev/nvidia"
        && !inventory
            .iter()
            .flatten()
            .any(|gpu| gpu.format_device_path() == file)
}

/// With a GPU lost, the order is known only on a plain node where Slurm has them all.
fn order_with_lost_gpus(
    entries: &[GresEntry],
    inventory: &Inventory,
    by_nvml: bool,
) -> Option<Vec<Device>> {
    let count = inventory.len();
    let dense = inventory
        .iter()
        .flatten()
        .all(|gpu| (gpu.minor as usize) < count);
    let device = |(position, gpu): (u32, &Option<GpuInfo>)| match gpu {
        _ if !by_nvml => Device::Minor(position),
        Some(gpu) => Device::Minor(gpu.minor),
        None => Device::Unknown("the GPU does not answer NVML".to_owned()),
    };
    (entries.len() == count && dense && entries.iter().all(|entry| entry.file.is_none()))
        .then(|| (0..).zip(inventory).map(device).collect())
}
