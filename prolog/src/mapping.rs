//! Which GPUs the job holds whole on this node. What cannot be known is left alone.

use gpupower_base::Status;
use gpupower_base::store::compute_stable_hash;
use gpupower_device::GpuRef;
use gpupower_node::inventory::{InventoryCache, enumerate_gpus};
use gpupower_node::{Job, JobGpu, Node};
use gpupower_slurm::gres::{Device, GpuInfo, Inventory, find_amd_device};
use gpupower_slurm::{GpuAllocation, JobEnv, NodeConf, Slurm};

/// Why one of a job's GPUs gets no profile and no energy reading.
#[derive(Clone, Debug, thiserror::Error)]
pub enum SkipReason {
    #[error("it is shared through MIG, shard or MPS")]
    Shared,
    #[error(
        "it is a partition of a GPU, and all partitions share one power cap and energy counter"
    )]
    Partition,
    #[error("it is one die of an MI250X, and both dies share one power cap and energy counter")]
    SingleDie,
    #[error("gres.conf lists its device twice")]
    DuplicateDevice,
    #[error("gres.conf gives it no device file")]
    NoDeviceFile,
    #[error("it is not a GPU that gpupower manages")]
    OtherVendor,
    #[error("no GPU with {0} answers NVML; it may be lost")]
    NotFound(String),
    /// Slurm's configuration, the controller or the driver could not say.
    #[error("{0}")]
    Unidentified(String),
}

impl SkipReason {
    pub(crate) fn from_error(error: impl ToString) -> Self {
        Self::Unidentified(error.to_string())
    }

    pub fn get_status(&self) -> Status {
        match self {
            Self::Shared | Self::Partition | Self::SingleDie | Self::DuplicateDevice => {
                Status::SHARED_GPU
            }
            _ => Status::UNAVAILABLE,
        }
    }
}

type Mapping = Result<GpuInfo, SkipReason>;

struct MappedGpu {
    /// Slurm's number.
    id: u32,
    second_die_id: Option<u32>,
    mapping: Mapping,
}

/// The node's `Gres=`.
pub fn find_declared_gres(conf: &NodeConf, slurm: &Slurm) -> Result<String, SkipReason> {
    let ask_controller = || {
        let describe = |error| {
            SkipReason::Unidentified(format!(
                "slurm.conf does not list node {}, and {error}",
                conf.node
            ))
        };
        slurm.query_declared_gres(&conf.node).map_err(describe)
    };
    conf.declared_gres.clone().map_or_else(ask_controller, Ok)
}

/// The GPU that an entry of Slurm's list stands for.
pub fn map_device(device: &Device, inventory: &Inventory) -> Mapping {
    match device {
        Device::Minor(minor) | Device::Die { minor, .. } => {
            find_gpu(inventory, &format!("minor {minor}"), |gpu| {
                gpu.minor == *minor
            })
        }
        Device::MigInstance => Err(SkipReason::Shared),
        Device::OtherVendor => Err(SkipReason::OtherVendor),
        Device::Unknown(reason) => Err(SkipReason::from_error(reason)),
    }
}

fn find_gpu(
    inventory: &Inventory,
    description: &str,
    is_match: impl Fn(&GpuInfo) -> bool,
) -> Mapping {
    match inventory.iter().flatten().find(|gpu| is_match(gpu)) {
        Some(gpu) if gpu.instances > 0 => Err(SkipReason::Shared),
        Some(gpu) => Ok(gpu.clone()),
        None => Err(SkipReason::NotFound(description.to_owned())),
    }
}

/// Fills in `job.gpus`, and returns the reason for each GPU that is skipped.
pub(crate) fn map_job_gpus(
    node: &Node,
    job: &mut Job,
    conf: Result<&NodeConf, &SkipReason>,
) -> Vec<(u32, SkipReason)> {
    let mappings = conf
        .map_err(Clone::clone)
        .and_then(|conf| map_all_gpus(node, &job.env, conf, &node.prepare_slurm(&job.slurm)));
    let mappings = mappings.unwrap_or_else(|reason| {
        job.env
            .gpus
            .iter()
            .map(|&id| MappedGpu {
                id,
                second_die_id: None,
                mapping: Err(reason.clone()),
            })
            .collect()
    });
    let mut skipped = Vec::new();
    for MappedGpu {
        id,
        second_die_id,
        mapping,
    } in mappings
    {
        job.gpus.push(match mapping {
            Ok(GpuInfo {
                uuid, index, name, ..
            }) => {
                job.model.get_or_insert(name);
                JobGpu {
                    id,
                    second_die_id,
                    gpu: Some(GpuRef { uuid, index }),
                    ..JobGpu::default()
                }
            }
            Err(reason) => {
                let status = reason.get_status();
                skipped.push((id, reason));
                JobGpu {
                    id,
                    status,
                    ..JobGpu::default()
                }
            }
        });
    }
    skipped
}

/// The job's GPUs among a step's `ids`. An MI250X with only one die among them is left alone.
pub(crate) fn select_step_gpus(job: &Job, ids: &[u32]) -> Vec<JobGpu> {
    let select = |gpu: &JobGpu| {
        let mut die_ids = [gpu.id].into_iter().chain(gpu.second_die_id);
        let id = die_ids.clone().find(|id| ids.contains(id))?;
        let is_whole = die_ids.all(|id| ids.contains(&id));
        Some(JobGpu {
            id,
            gpu: gpu.gpu.clone().filter(|_| is_whole),
            status: if is_whole {
                gpu.status
            } else {
                Status::SHARED_GPU
            },
            ..JobGpu::default()
        })
    };
    job.gpus.iter().filter_map(select).collect()
}

/// Slurm's numbers for the job's GPUs, from the controller where the environment can mislead.
fn find_gpu_ids(
    env: &JobEnv,
    conf: &NodeConf,
    declared_gres: &str,
    slurm: &Slurm,
) -> Result<Vec<u32>, SkipReason> {
    // A prolog that a step starts, or that runs inside the job, may be given another node's GPUs.
    let may_be_misled = env.nodes.is_some_and(|count| count != 1)
        && (!conf.has_prolog_at_allocation() || conf.runs_in_job());
    if !may_be_misled && !conf.gres.needs_controller(declared_gres) {
        return Ok(env.gpus.clone());
    }
    match slurm.query_gpu_allocation(env.id, &env.node) {
        Ok(GpuAllocation::Whole(ids)) => Ok(ids),
        Ok(GpuAllocation::Shared) => Err(SkipReason::Shared),
        Err(error) => Err(SkipReason::Unidentified(format!(
            "the controller must confirm its GPUs: {error}"
        ))),
    }
}

fn map_ids(
    ids: &[u32],
    env: &JobEnv,
    conf: &NodeConf,
    declared_gres: &str,
    inventory: &Inventory,
) -> Vec<MappedGpu> {
    let devices = conf.gres.list_devices(declared_gres, inventory);
    let get_device = |id: u32| {
        let devices = devices.as_ref().map_err(SkipReason::from_error)?;
        match devices.get(id as usize).ok_or(SkipReason::NoDeviceFile)? {
            // Placeholder lines can name one device twice.
            device @ (Device::Minor(_) | Device::Die { .. })
                if devices.iter().filter(|other| *other == device).count() > 1 =>
            {
                Err(SkipReason::DuplicateDevice)
            }
            device => Ok(device.clone()),
        }
    };
    let instinct_gpus = conf.gres.list_instinct_gpus();
    if !instinct_gpus.is_empty() {
        let identify_device = |&id: &u32| match env.get_unique_id(id) {
            Some(uuid) => (id, Ok(find_amd_device(uuid, inventory, &instinct_gpus))),
            None => (id, get_device(id)),
        };
        let devices: Vec<_> = ids.iter().map(identify_device).collect();
        return map_amd_devices(&devices, inventory);
    }
    // Behind a job's device filter, NVML lists that job's GPUs and no others.
    let is_confined = conf.constrains_devices && inventory.len() == ids.len();
    let map_id = |position: usize, id: u32| match (env.get_unique_id(id), &devices) {
        (Some(mig), _) if mig.starts_with("MIG-") => Err(SkipReason::Shared),
        (Some(uuid), _) => find_gpu(inventory, uuid, |gpu| gpu.uuid.eq_ignore_ascii_case(uuid)),
        (None, Err(_)) if is_confined => {
            find_gpu(inventory, "its index", |gpu| gpu.index as usize == position)
        }
        (None, _) => map_device(&get_device(id)?, inventory),
    };
    (ids.iter().enumerate())
        .map(|(position, &id)| MappedGpu {
            id,
            second_die_id: None,
            mapping: map_id(position, id),
        })
        .collect()
}

/// Both dies of an MI250X give one GPU, under Slurm's number for the first.
fn map_amd_devices(
    devices: &[(u32, Result<Device, SkipReason>)],
    inventory: &Inventory,
) -> Vec<MappedGpu> {
    let find_other_die = |minor, index: usize| {
        let other = Device::Die {
            minor,
            index: 1 - index,
        };
        let mut devices = devices.iter();
        devices.find_map(|(id, device)| (device.as_ref().ok() == Some(&other)).then_some(*id))
    };
    let map_entry = |(id, device): &(u32, Result<Device, SkipReason>)| {
        let mapping = match device {
            &Ok(Device::Die { minor, index }) if find_other_die(minor, index).is_none() => {
                Err(SkipReason::SingleDie)
            }
            Ok(Device::Die { index: 1, .. }) => return None,
            Ok(device) => map_device(device, inventory).map_err(|reason| match reason {
                SkipReason::Shared => SkipReason::Partition,
                SkipReason::NotFound(minor) => SkipReason::Unidentified(format!(
                    "amdgpu does not answer for the GPU with {minor}; it may be lost"
                )),
                other => other,
            }),
            Err(reason) => Err(reason.clone()),
        };
        let second_die_id = match device {
            &Ok(Device::Die { minor, index }) => find_other_die(minor, index),
            _ => None,
        };
        Some(MappedGpu {
            id: *id,
            second_die_id,
            mapping,
        })
    };
    devices.iter().filter_map(map_entry).collect()
}

fn map_all_gpus(
    node: &Node,
    env: &JobEnv,
    conf: &NodeConf,
    slurm: &Slurm,
) -> Result<Vec<MappedGpu>, SkipReason> {
    let declared_gres = find_declared_gres(conf, slurm)?;
    let ids = find_gpu_ids(env, conf, &declared_gres, slurm)?;
    let key = format!(
        "{} {:x}",
        node.store.boot_id,
        compute_stable_hash(&format!("{declared_gres} {:?}", conf.gres))
    );
    if let Some(cache) =
        InventoryCache::load(node).filter(|cache| cache.key == key && !conf.constrains_devices)
    {
        let mappings = map_ids(
            &ids,
            env,
            conf,
            &declared_gres,
            &cache.gpus.iter().cloned().map(Some).collect::<Vec<_>>(),
        );
        let gpus: Option<Vec<GpuInfo>> = mappings
            .iter()
            .map(|gpu| gpu.mapping.clone().ok())
            .collect();
        if gpus.is_some_and(|gpus| !cache.is_outdated(node, gpus)) {
            return Ok(mappings);
        }
    }
    let inventory =
        enumerate_gpus(node, key, conf.constrains_devices).map_err(SkipReason::from_error)?;
    Ok(map_ids(&ids, env, conf, &declared_gres, &inventory))
}
