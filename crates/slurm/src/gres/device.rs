//! The entries of gres.conf, and the devices that their files stand for.

use std::os::unix::fs::{FileTypeExt, MetadataExt};

use nix::sys::stat::{major, minor};
use serde::{Deserialize, Serialize};

use crate::commands::Release;
use crate::hostlist::{self, HostlistError};

const NVIDIA_MAJOR: u64 = 195;
pub(super) const MAX_GPUS: usize = 4096;

/// A GPU as its driver lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuInfo {
    pub index: u32,
    pub minor: u32,
    pub uuid: String,
    pub name: String,
    /// The number of MIG instances or partitions; 0 for a whole GPU.
    pub instances: u32,
}

impl GpuInfo {
    pub fn format_device_path(&self) -> String {
        let stem = if self.name.starts_with("AMD ") {
            "dri/renderD"
        } else {
            "nvidia"
        };
        format!("/dev/{stem}{}", self.minor)
    }
}

/// The driver's list, in index order. `None` is a GPU that did not respond.
pub type Inventory = [Option<GpuInfo>];

/// What one of Slurm's numbers stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Device {
    Minor(u32),
    /// One die of the two-die GPU with this minor.
    Die {
        minor: u32,
        index: usize,
    },
    /// A MIG instance, or a partition of an AMD GPU.
    MigInstance,
    OtherVendor,
    Unknown(String),
}

/// The minor of the GPU that a file stands for.
pub type GetMinor<'a> = &'a dyn Fn(&str) -> Option<u32>;

/// Runs a command, so it is called only where the order depends on the release.
pub type GetRelease<'a> = &'a dyn Fn() -> Option<Release>;

/// From this release on, a `File=` that is not a device keeps its number.
const PLACEHOLDERS_NUMBERED_SINCE: Release = Release(26, 11);

/// From this release on, MIG instances are known to follow the whole GPUs. 22.05 mixes them.
pub(super) const MIG_LAST_SINCE: Release = Release(24, 11);

#[derive(Clone, Debug, Default)]
pub(super) struct GresEntry {
    pub kind: Option<String>,
    /// Several files, joined by commas, for one `MultipleFiles` device.
    pub file: Option<String>,
    /// Where `Links=` has its -1.
    pub rank: Option<usize>,
    pub has_node_name: bool,
}

/// Why slurmd's order of the GPUs cannot be known.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum GresError {
    #[error("gres.conf gives this node over {MAX_GPUS} GPUs")]
    TooManyGpus,
    #[error("gres.conf: {0}")]
    FileList(HostlistError),
    #[error("the node's Gres= has GPUs with and without a type")]
    MixedTypes,
    #[error(
        "under AutoDetect, the order of whole GPUs among MIG instances is known only where \
         sacct --version gives {MIG_LAST_SINCE} or later; list them in gres.conf with AutoDetect=off"
    )]
    MigOrder,
    #[error("the order of GPUs under AutoDetect={0} is not known")]
    UnknownDetector(String),
    #[error("under AutoDetect, the order of gres.conf's own files is not known")]
    FileOrder,
    #[error(
        "the {configured_count} GPUs configured in Slurm do not match the {detected_count} that \
         the driver shows, so their order under AutoDetect is not known"
    )]
    CountMismatch {
        configured_count: usize,
        detected_count: usize,
    },
    #[error("{0} in gres.conf is not a file of /dev/dri, so the numbers of AMD GPUs are not known")]
    NotDrmFile(String),
    #[error(
        "{0} in gres.conf is not a device file, and its effect on the numbering depends on Slurm's release, which sacct --version did not give"
    )]
    PlaceholderNumbering(String),
}

pub(super) fn names_drm_file(files: &str) -> bool {
    files.contains("/dev/dri/")
}

pub(super) fn is_mig_file(files: &str) -> bool {
    files.contains("nvidia-cap")
}

/// A device file's name need not give its minor, so this asks the file.
pub(super) fn read_minor(file: &str, expected_major: u64) -> Option<u32> {
    let metadata = std::fs::metadata(file).ok()?;
    (metadata.file_type().is_char_device() && major(metadata.rdev()) == expected_major)
        .then(|| minor(metadata.rdev()) as u32)
}

pub(super) fn read_nvidia_minor(file: &str) -> Option<u32> {
    // The two highest minors are the driver's control devices.
    read_minor(file, NVIDIA_MAJOR).filter(|&minor| minor < 254)
}

/// `None` if slurmd gives `files` no number, so that the next device takes that number.
pub(super) fn identify_numbered_device(
    files: &str,
    get_minor: GetMinor,
    get_release: GetRelease,
) -> Result<Option<Device>, GresError> {
    let file_type = std::fs::metadata(files).map(|metadata| metadata.file_type());
    let is_placeholder =
        file_type.is_ok_and(|kind| !kind.is_char_device() && !kind.is_block_device());
    let is_numbered = !is_placeholder
        || get_release().ok_or_else(|| GresError::PlaceholderNumbering(files.to_owned()))?
            >= PLACEHOLDERS_NUMBERED_SINCE;
    Ok(is_numbered.then(|| identify_device(files, get_minor)))
}

fn identify_device(files: &str, get_minor: GetMinor) -> Device {
    if is_mig_file(files) {
        return Device::MigInstance;
    }
    let paths = hostlist::expand(files).unwrap_or_default();
    let minors: Vec<u32> = paths.iter().filter_map(|file| get_minor(file)).collect();
    match minors[..] {
        [minor] => Device::Minor(minor),
        [] if names_drm_file(files) => Device::OtherVendor,
        _ => Device::Unknown(format!(
            "{files} in gres.conf is not one NVIDIA device file"
        )),
    }
}
