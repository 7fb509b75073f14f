//! A node's AMD Instinct GPUs in sysfs, and what the driver does not report about them.

use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use crate::{Megahertz, Milliwatts, PowerRange};

const DRM_DIRECTORY: &str = "/sys/class/drm";
const AMD_VENDOR_ID: u16 = 0x1002;

/// The lowest GPU clock of every model. The driver does not report it while a floor is set.
pub const MIN_CLOCK: Megahertz = Megahertz(500);

/// The driver accepts any whole MHz. This step keeps the list of clocks short.
const CLOCK_STEP_MHZ: usize = 5;

/// Reading a cap takes the driver's lock for that die, and a hung die must not block the others.
const ROLE_READ_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Model {
    Mi210,
    Mi250x,
    /// An MI250 or an MI250X, which share this PCI ID.
    Mi250,
    Mi300a,
    Mi300x,
    Mi325x,
    Mi355x,
}

impl Model {
    fn from_device_id(id: u16) -> Option<Self> {
        Some(match id {
            0x740f => Self::Mi210,
            0x7408 => Self::Mi250x,
            0x740c => Self::Mi250,
            0x74a0 => Self::Mi300a,
            0x74a1 | 0x74a9 | 0x74b5 => Self::Mi300x,
            0x74a5 => Self::Mi325x,
            0x75a3 | 0x75b3 => Self::Mi355x,
            _ => return None,
        })
    }

    pub fn get_name(self) -> &'static str {
        match self {
            Self::Mi210 => "AMD Instinct MI210",
            Self::Mi250x => "AMD Instinct MI250X",
            Self::Mi250 => "AMD Instinct MI250X/MI250",
            Self::Mi300a => "AMD Instinct MI300A",
            Self::Mi300x => "AMD Instinct MI300X",
            Self::Mi325x => "AMD Instinct MI325X",
            Self::Mi355x => "AMD Instinct MI355X",
        }
    }

    /// The number of PCI devices that share one power cap and one energy counter.
    pub fn count_dies(self) -> usize {
        match self {
            Self::Mi250x | Self::Mi250 => 2,
            _ => 1,
        }
    }
}

/// How many of Slurm's GPUs share the power limit of the board named `board_name`, of any vendor.
pub fn count_board_dies(board_name: &str) -> u64 {
    let models = [Model::Mi250x, Model::Mi250].into_iter();
    let mut matching = models.filter(|model| model.get_name() == board_name);
    matching.next().map_or(1, |model| model.count_dies() as u64)
}

/// One PCI device, which Slurm counts as one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Die {
    pub directory: PathBuf,
    /// For example `0000:c1:00.0`.
    pub bus_id: String,
    /// The numbers of `/dev/dri/renderDN` and `/dev/dri/cardN`.
    pub render_minor: u32,
    pub card_minor: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InstinctGpu {
    pub model: Model,
    /// In PCI order, and never empty. The first has the power cap and the energy counter.
    pub dies: Vec<Die>,
}

/// Of a module's two dies, only the primary one has a power cap.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DieRole {
    Primary,
    Secondary,
}

impl Die {
    pub fn find_hwmon_directory(&self) -> io::Result<PathBuf> {
        let entry = fs::read_dir(self.directory.join("hwmon"))?.next();
        Ok(entry.ok_or(io::ErrorKind::NotFound)??.path())
    }

    fn read_role(&self) -> Option<DieRole> {
        let path = self.find_hwmon_directory().ok()?.join("power1_cap_default");
        Some(match fs::read_to_string(path).ok()?.trim().parse().ok()? {
            0_u64 => DieRole::Secondary,
            _ => DieRole::Primary,
        })
    }

    /// `GPU-` and the unique ID, as ROCm and Slurm spell it, or the PCI address without one.
    pub fn read_uuid(&self) -> io::Result<String> {
        let text = match fs::read_to_string(self.directory.join("unique_id")) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
            result => result?,
        };
        Ok(match u64::from_str_radix(text.trim(), 16) {
            Ok(id @ 1..) => format!("GPU-{id:016x}"),
            _ => format!("GPU-{}", self.bus_id),
        })
    }
}

/// The `N` of a file named `{prefix}N`.
fn parse_minor(path: &Path, prefix: &str) -> Option<u32> {
    let name = path.file_name()?.to_str()?;
    name.strip_prefix(prefix)?.parse().ok()
}

fn list_paths(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

/// The entries of /sys/class/drm, or none under NVIDIA's driver: a node has one backend.
fn list_drm_nodes() -> impl Iterator<Item = PathBuf> {
    let has_nvidia_driver = Path::new("/sys/module/nvidia").exists();
    let nodes = (!has_nvidia_driver).then(|| list_paths(DRM_DIRECTORY.as_ref()));
    nodes.into_iter().flatten()
}

/// `None` also for the platform devices that stand for a GPU's further partitions.
fn read_model(drm_node: &Path) -> Option<Model> {
    let read_id = |name| {
        let text = fs::read_to_string(drm_node.join(name)).ok()?;
        u16::from_str_radix(text.get(2..6)?, 16).ok()
    };
    Model::from_device_id(read_id("device/device")?)
        .filter(|_| read_id("device/vendor") == Some(AMD_VENDOR_ID))
}

fn read_die(drm_node: PathBuf) -> Option<(Model, Die)> {
    let render_minor = parse_minor(&drm_node, "renderD")?;
    let (model, directory) = (read_model(&drm_node)?, drm_node.join("device"));
    let uevent = fs::read_to_string(directory.join("uevent")).ok()?;
    let mut lines = uevent.lines();
    let bus_id = lines.find_map(|line| line.strip_prefix("PCI_SLOT_NAME="))?;
    let die = Die {
        card_minor: list_paths(&directory.join("drm")).find_map(|path| parse_minor(&path, "card")),
        directory,
        bus_id: bus_id.to_owned(),
        render_minor,
    };
    Some((model, die))
}

/// Whether `list_gpus` finds any.
pub fn has_gpus() -> bool {
    list_drm_nodes().any(|node| read_model(&node).is_some())
}

/// In PCI order. No file names a die's partner, so neighbours are paired unless their roles
/// contradict it, as beside a missing die.
pub fn list_gpus() -> Vec<InstinctGpu> {
    let mut dies: Vec<(Model, Die)> = list_drm_nodes().filter_map(read_die).collect();
    // A PCI domain has four digits or more.
    dies.sort_by_cached_key(|(_, die)| (die.bus_id.len(), die.bus_id.clone()));
    group_dies(dies)
}

fn group_dies(dies: Vec<(Model, Die)>) -> Vec<InstinctGpu> {
    let roles = read_roles(&dies);
    let mut gpus: Vec<InstinctGpu> = Vec::new();
    for (index, (model, die)) in dies.into_iter().enumerate() {
        match gpus.last_mut() {
            Some(gpu)
                if gpu.model == model
                    && gpu.dies.len() < model.count_dies()
                    && roles[index - 1] != Some(DieRole::Secondary)
                    && roles[index] != Some(DieRole::Primary) =>
            {
                gpu.dies.push(die)
            }
            _ => gpus.push(InstinctGpu {
                model,
                dies: vec![die],
            }),
        }
    }
    gpus
}

/// Parallel to `dies`. `None` for a model with one die, and where the read fails or hangs.
fn read_roles(dies: &[(Model, Die)]) -> Vec<Option<DieRole>> {
    let start_read = |(model, die): &(Model, Die)| {
        let (sender, receiver) = mpsc::channel();
        if model.count_dies() > 1 {
            let die = die.clone();
            let _ = thread::Builder::new().spawn(move || sender.send(die.read_role()));
        }
        receiver
    };
    let receivers = Vec::from_iter(dies.iter().map(start_read));
    let deadline = Instant::now() + ROLE_READ_TIMEOUT;
    let receive = |receiver: mpsc::Receiver<_>| {
        let timeout = deadline.saturating_duration_since(Instant::now());
        receiver.recv_timeout(timeout).ok()?
    };
    receivers.into_iter().map(receive).collect()
}

/// The driver accepts any cap down to 1 W, far below idle power, so the minimum is gpupower's
/// own: a third of `default`.
pub fn build_power_range(default: Milliwatts, max: Milliwatts) -> PowerRange {
    PowerRange {
        min: Milliwatts::from_watts(default.watts().div_ceil(3)),
        default,
        max,
    }
}

/// The clocks that gpupower chooses from, in ascending order.
pub fn list_clock_steps(min: Megahertz, max: Megahertz) -> Vec<Megahertz> {
    let steps = (min.0..max.0).step_by(CLOCK_STEP_MHZ);
    steps.chain([max.0]).map(Megahertz).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `roles` has P for a die with a cap, S for one without, and ? for one whose read fails.
    fn format_modules(roles: &str) -> String {
        let root = tempfile::tempdir().unwrap();
        let build_die = |(render_minor, role): (u32, char)| {
            let directory = root.path().join(render_minor.to_string());
            let hwmon = directory.join("hwmon/hwmon3");
            fs::create_dir_all(&hwmon).unwrap();
            if role != '?' {
                let text = if role == 'P' { "560000000\n" } else { "0\n" };
                fs::write(hwmon.join("power1_cap_default"), text).unwrap();
            }
            let die = Die {
                directory,
                bus_id: role.to_string(),
                render_minor,
                card_minor: None,
            };
            (Model::Mi250x, die)
        };
        let gpus = group_dies((0..).zip(roles.chars()).map(build_die).collect());
        let format_gpu =
            |gpu: &InstinctGpu| String::from_iter(gpu.dies.iter().map(|die| &*die.bus_id));
        Vec::from_iter(gpus.iter().map(format_gpu)).join(" ")
    }

    #[test]
    fn a_missing_die_leaves_the_other_modules_paired() {
        for expected in ["PS PS", "P PS PS", "S PS PS", "PS S S PS", "?S P? ?? PS"] {
            assert_eq!(format_modules(&expected.replace(' ', "")), expected);
        }
    }
}
