//! From Slurm's number for a GPU to the device.
//!
//! The number is a position in the list that slurmd builds from slurm.conf, gres.conf and
//! autodetection. This repeats `_merge_config` (gres.c), and refuses where its outcome cannot be
//! known.

mod amd;
mod detect;
mod device;

use std::time::Duration;

use gpupower_base::instinct::{self, InstinctGpu};

pub use self::amd::find_amd_device;
use self::amd::{order_amd_devices, read_drm_minor};
use self::detect::{Detector, order_detected_devices};
pub use self::device::{Device, GetMinor, GetRelease, GpuInfo, GresError, Inventory};
use self::device::{
    GresEntry, MAX_GPUS, MIG_LAST_SINCE, identify_numbered_device, names_drm_file,
    read_nvidia_minor,
};
use crate::commands::Slurm;
use crate::conf::Line;
use crate::hostlist;

/// One node's lines of gres.conf.
#[derive(Debug, Default)]
pub struct GresConf {
    global_detector: Option<String>,
    node_detector: Option<String>,
    gpus: Vec<GresEntry>,
    has_shared_gres: bool,
    error: Option<GresError>,
}

/// The `(name, type, count)` items of a node's `Gres=`.
fn parse_declared_gres(text: &str) -> impl Iterator<Item = (String, Option<&str>, usize)> {
    // sinfo adds sockets in brackets: gpu:4(S:0,1).
    let outside = text.split(['(', ')']).step_by(2);
    outside
        .flat_map(|part| part.split(','))
        .filter(|item| !item.is_empty())
        .map(|item| {
            let mut words: Vec<&str> = item
                .split(':')
                .filter(|word| *word != "no_consume")
                .collect();
            let count = words
                .last()
                .and_then(|word| word.parse().ok())
                .filter(|_| words.len() > 1);
            words.truncate(words.len() - usize::from(count.is_some()));
            let name = words
                .first()
                .copied()
                .unwrap_or_default()
                .to_ascii_lowercase();
            (
                name,
                words.get(1).copied(),
                count.unwrap_or(1).min(MAX_GPUS),
            )
        })
}

/// Slurm drops a list of links unless it is all numbers, with exactly one -1.
fn parse_link_rank(links: &str) -> Option<usize> {
    let items = links.split(',').filter(|item| !item.is_empty());
    let number = |item: &str| item.parse().ok().filter(|n| (-2..=1023).contains(n));
    let links: Vec<i32> = items.map(number).collect::<Option<_>>()?;
    let rank = links.iter().position(|&link| link == -1)?;
    (!links[rank + 1..].contains(&-1)).then_some(rank)
}

fn is_same_type(a: Option<&str>, b: Option<&str>) -> bool {
    a.zip(b).map_or(a == b, |(a, b)| a.eq_ignore_ascii_case(b))
}

/// The node's GPU types in the order of their first mention, each with its whole count.
fn list_declared_types(text: &str) -> Vec<(Option<&str>, usize)> {
    let mut types: Vec<(Option<&str>, usize)> = Vec::new();
    for (_, kind, count) in parse_declared_gres(text)
        .filter(|item| item.0 == "gpu")
        .take(MAX_GPUS)
    {
        match types.iter_mut().find(|known| is_same_type(known.0, kind)) {
            Some(known) => known.1 += count,
            None => types.push((kind, count)),
        }
    }
    types
}

impl GresConf {
    pub fn add_line(&mut self, line: &Line, node: &str) {
        let names = line.get("NodeName");
        if names.is_some_and(|names| !hostlist::contains(names, node)) {
            return;
        }
        // Slurm ignores AutoDetect on a line that starts with Name=.
        let inline = line
            .0
            .first()
            .is_some_and(|pair| pair.0.eq_ignore_ascii_case("Name"));
        let detect = line.get("AutoDetect").filter(|_| !inline);
        if let Some(detect) = detect.map(str::to_ascii_lowercase) {
            *if names.is_some() {
                &mut self.node_detector
            } else {
                &mut self.global_detector
            } = Some(detect);
        }
        let name = line.get("Name").unwrap_or_default().to_ascii_lowercase();
        self.has_shared_gres |= name == "shard" || name == "mps";
        if name != "gpu" || self.error.is_some() {
            return;
        }
        let files = match (
            line.get("MultipleFiles"),
            line.get("File").or(line.get("Files")),
        ) {
            (Some(files), _) => Ok(vec![Some(files.to_owned())]),
            (_, Some(files)) => {
                hostlist::expand(files).map(|all| all.into_iter().map(Some).collect())
            }
            _ => {
                let count = line
                    .get("Count")
                    .and_then(|count| count.parse().ok())
                    .unwrap_or(1);
                Ok(vec![None; count.min(MAX_GPUS + 1)])
            }
        };
        let entry = |file| GresEntry {
            kind: line.get("Type").map(str::to_owned),
            file,
            rank: line
                .get("Link")
                .or(line.get("Links"))
                .and_then(parse_link_rank),
            has_node_name: names.is_some(),
        };
        match files {
            Ok(files) if self.gpus.len() + files.len() > MAX_GPUS => {
                self.error = Some(GresError::TooManyGpus);
            }
            Ok(files) => self.gpus.extend(files.into_iter().map(entry)),
            Err(error) => self.error = Some(GresError::FileList(error)),
        }
    }

    fn get_detector(&self) -> Option<&str> {
        self.node_detector
            .as_deref()
            .or(self.global_detector.as_deref())
            .filter(|name| *name != "off")
    }

    pub fn uses_rsmi(&self) -> bool {
        self.get_detector() == Some("rsmi")
    }

    /// Whether gres.conf gives the node no GPU of NVIDIA's.
    pub fn excludes_nvidia(&self) -> bool {
        let is_drm_entry = |gpu: &GresEntry| {
            let files = gpu.file.as_deref().unwrap_or_default();
            names_drm_file(files) && !files.contains("nvidia")
        };
        matches!(self.get_detector(), Some("rsmi" | "amd" | "oneapi" | "nrt"))
            || (!self.gpus.is_empty() && self.gpus.iter().all(is_drm_entry))
    }

    /// Whether the node's GPUs are neither NVIDIA's nor AMD Instinct.
    pub fn is_other_vendor(&self) -> bool {
        self.excludes_nvidia() && !instinct::has_gpus()
    }

    /// The node's Instinct GPUs. sysfs is read only where gres.conf may refer to them.
    pub fn list_instinct_gpus(&self) -> Vec<InstinctGpu> {
        if self.excludes_nvidia() || self.get_detector() == Some("full") {
            instinct::list_gpus()
        } else {
            Vec::new()
        }
    }

    /// Whether `SLURM_JOB_GPUS` may mislead here: it is set for shard and MPS jobs too, and it
    /// names the GPUs of one type only.
    pub fn needs_controller(&self, declared_gres: &str) -> bool {
        self.has_shared_gres
            || parse_declared_gres(declared_gres).any(|item| item.0 == "shard" || item.0 == "mps")
            || list_declared_types(declared_gres).len() > 1
    }

    /// slurm.conf's types in their order, each filled from gres.conf's lines in theirs.
    fn merge_entries(&self, declared_gres: &str) -> Vec<GresEntry> {
        let mut unused = self.gpus.clone();
        // Slurm reads all lines without NodeName= first.
        unused.sort_by_key(|entry| entry.has_node_name);
        let mut merged_entries = Vec::new();
        for (kind, count) in list_declared_types(declared_gres) {
            let is_match =
                |entry: &mut GresEntry| kind.is_none() || is_same_type(entry.kind.as_deref(), kind);
            let entry_without_file = GresEntry {
                kind: kind.map(str::to_owned),
                ..GresEntry::default()
            };
            let entries = unused
                .extract_if(.., is_match)
                .chain(std::iter::repeat(entry_without_file));
            let count = count.min(MAX_GPUS - merged_entries.len());
            merged_entries.extend(entries.take(count).map(|entry| GresEntry {
                kind: kind.and(entry.kind),
                ..entry
            }));
        }
        merged_entries
    }

    pub fn gpu_count(&self, declared_gres: &str) -> usize {
        self.merge_entries(declared_gres).len()
    }

    /// slurmd's list: element n is what Slurm calls GPU n.
    pub fn list_devices(
        &self,
        declared_gres: &str,
        inventory: &Inventory,
    ) -> Result<Vec<Device>, GresError> {
        let instinct_gpus = self.list_instinct_gpus();
        if !instinct_gpus.is_empty() {
            return self.order_instinct_devices(
                declared_gres,
                inventory,
                &instinct_gpus,
                &read_drm_minor,
            );
        }
        let get_release = || {
            let slurm = Slurm::from_daemon(None);
            slurm.with_timeout(Duration::from_secs(5)).release().ok()
        };
        self.order_devices(declared_gres, inventory, &read_nvidia_minor, &get_release)
    }

    fn list_valid_entries(&self, declared_gres: &str) -> Result<Vec<GresEntry>, GresError> {
        if let Some(error) = &self.error {
            return Err(error.clone());
        }
        let types = list_declared_types(declared_gres);
        if types.len() > 1 && types.iter().any(|(kind, _)| kind.is_none()) {
            return Err(GresError::MixedTypes);
        }
        Ok(self.merge_entries(declared_gres))
    }

    /// `list_devices` on a node with Instinct GPUs, with the host's facts as parameters.
    pub fn order_instinct_devices(
        &self,
        declared_gres: &str,
        inventory: &Inventory,
        gpus: &[InstinctGpu],
        get_minor: GetMinor,
    ) -> Result<Vec<Device>, GresError> {
        let entries = self.list_valid_entries(declared_gres)?;
        order_amd_devices(&entries, self.get_detector(), inventory, gpus, get_minor)
    }

    /// `list_devices` on any other node, with the host's facts as parameters.
    pub fn order_devices(
        &self,
        declared_gres: &str,
        inventory: &Inventory,
        get_minor: GetMinor,
        get_release: GetRelease,
    ) -> Result<Vec<Device>, GresError> {
        let entries = self.list_valid_entries(declared_gres)?;
        let order_with = |detector| {
            let devices =
                order_detected_devices(&entries, inventory, detector, get_minor, get_release)?;
            let instances = devices
                .iter()
                .filter(|d| **d == Device::MigInstance)
                .count();
            if (1..devices.len()).contains(&instances) && get_release() < Some(MIG_LAST_SINCE) {
                return Err(GresError::MigOrder);
            }
            Ok(devices)
        };
        let build_unknown_error = |name: &str| GresError::UnknownDetector(name.to_owned());
        match self.get_detector() {
            None => {
                let files = entries.iter().filter_map(|entry| entry.file.as_deref());
                let devices = files.filter_map(|files| {
                    identify_numbered_device(files, get_minor, get_release).transpose()
                });
                devices.collect()
            }
            Some("nvml") => order_with(Detector::Nvml),
            Some("nvidia") => order_with(Detector::Nvidia),
            // slurmd takes whichever of the two it can load.
            Some("full") => order_with(Detector::Nvml).and_then(|devices| {
                let is_same_order = order_with(Detector::Nvidia)? == devices;
                is_same_order
                    .then_some(devices)
                    .ok_or_else(|| build_unknown_error("full"))
            }),
            Some(other) => Err(build_unknown_error(other)),
        }
    }
}
