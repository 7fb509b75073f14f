//! Which GPUs the driver lists. The list is cached for the boot, so that a job's prolog opens its
//! own GPUs only and is not delayed by another that hangs.

use gpupower_base::parallel::run_parallel;
use gpupower_device::{Device, DeviceError, GpuRef};
use gpupower_slurm::gres::GpuInfo;
use serde::{Deserialize, Serialize};

use crate::node::Node;

const FILE_NAME: &str = "inventory.json";

#[derive(Serialize, Deserialize)]
pub struct InventoryCache {
    /// The boot ID, a space, and a hash of the GRES configuration that the list was made under.
    pub key: String,
    pub gpus: Vec<GpuInfo>,
}

impl InventoryCache {
    /// `None` unless it is from this boot.
    pub fn load(node: &Node) -> Option<Self> {
        let cache: Self = node.store.load(FILE_NAME).ok()??;
        cache.key.starts_with(&node.store.boot_id).then_some(cache)
    }

    /// Whether any of `gpus`, or the number of GPUs, differs from the cache. A GPU that does not
    /// answer is no reason to doubt it.
    pub fn is_outdated(&self, node: &Node, gpus: Vec<GpuInfo>) -> bool {
        let has_moved = |cached: GpuInfo| {
            let session = node.get_session()?;
            Ok::<_, DeviceError>(
                session.count_devices()? as usize != self.gpus.len()
                    || read_gpu_info(&*session.open_device(cached.index)?)? != cached,
            )
        };
        run_parallel(gpus, has_moved).contains(&Ok(true))
    }
}

fn read_gpu_info(device: &dyn Device) -> Result<GpuInfo, DeviceError> {
    let (GpuRef { uuid, index }, info) = (device.get_ref().clone(), device.read_info()?);
    Ok(GpuInfo {
        index,
        uuid,
        minor: info.minor,
        name: info.name,
        instances: info.partition_count,
    })
}

/// In index order, with `None` for a GPU that does not answer. A complete list is cached under
/// `key`, except by a caller that a device filter may confine.
pub fn enumerate_gpus(
    node: &Node,
    key: String,
    may_be_confined: bool,
) -> Result<Vec<Option<GpuInfo>>, DeviceError> {
    let results = node
        .run_on_all_gpus(|device| Ok(read_gpu_info(device)?))?
        .into_iter()
        .enumerate();
    let inventory: Vec<_> = results
        .map(|(index, result)| {
            result
                .inspect_err(|error| log::warn!("GPU {index}: {error}"))
                .ok()
        })
        .collect();
    if may_be_confined
        && InventoryCache::load(node).is_some_and(|cache| cache.gpus.len() >= inventory.len())
    {
        return Ok(inventory);
    }
    // Two prologs may be here at once, and one list is enough.
    match (
        inventory.iter().cloned().collect(),
        node.store.try_lock(FILE_NAME),
    ) {
        (Some(gpus), Some(_lock)) => {
            drop(node.store.save(FILE_NAME, &InventoryCache { key, gpus }))
        }
        (Some(_), None) => {}
        (None, _) => node.store.remove(FILE_NAME),
    }
    Ok(inventory)
}
