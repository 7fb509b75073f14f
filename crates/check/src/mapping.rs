//! Which GPU each of Slurm's GPU numbers stands for.

use gpupower_base::Status;
use gpupower_base::text::format_count;
use gpupower_node::status::{GpuState, Snapshot};
use gpupower_prolog::{find_declared_gres, map_device};
use gpupower_slurm::gres::GpuInfo;
use gpupower_slurm::{NodeConf, Slurm};
use serde::{Deserialize, Serialize};

use crate::finding::Findings;

const GRES_REMEDY: &str = "give each GPU one File= in gres.conf, or use AutoDetect=nvml";

#[derive(Debug, Serialize, Deserialize)]
pub struct GpuMapping {
    pub slurm_id: usize,
    #[serde(flatten)]
    pub gpu: Option<GpuInfo>,
    /// Why gpupower does not change this GPU.
    #[serde(rename = "left_alone")]
    pub skip_reason: Option<String>,
}

/// In the node's order, with `None` for a GPU that does not respond.
fn build_inventory(snapshot: &Snapshot) -> Vec<Option<GpuInfo>> {
    let to_info = |gpu: &GpuState| {
        Some(GpuInfo {
            index: gpu.index,
            minor: gpu.minor?,
            uuid: gpu.uuid.clone()?,
            name: gpu.name.clone()?,
            instances: gpu.mig_instances?,
        })
    };
    let visible = snapshot.gpus.iter().map(|gpu| (gpu.index, to_info(gpu)));
    let hidden = snapshot
        .hidden_gpus
        .iter()
        .map(|gpu| (gpu.index, Some(gpu.clone())));
    let mut gpus: Vec<_> = visible.chain(hidden).collect();
    gpus.sort_by_key(|(index, _)| *index);
    gpus.into_iter().map(|(_, info)| info).collect()
}

pub(crate) fn check_mapping(
    snapshot: &Snapshot,
    slurm: &Slurm,
    conf: &NodeConf,
    findings: &mut Findings,
) -> Option<Vec<GpuMapping>> {
    let inventory = build_inventory(snapshot);
    let declared = find_declared_gres(conf, slurm)
        .inspect_err(|error| {
            findings.add_error("mapping", error, "give the node's name with --node")
        })
        .ok()?;
    let devices = (conf.gres.list_devices(&declared, &inventory))
        .inspect_err(|error| findings.add_error("mapping", error, GRES_REMEDY))
        .ok()?;
    let declared_count = conf.gres.gpu_count(&declared);
    if declared_count == 0 {
        let message = format!("Slurm has no GPU on a node named {}", conf.node);
        findings.add_warning("mapping", message, "add Gres=gpu to it, or use --node");
        return None;
    }
    if devices.len() < declared_count {
        let missing = format_count(declared_count - devices.len(), "GPU");
        findings.add_error(
            "mapping",
            format!("gres.conf gives no device file for {missing}"),
            GRES_REMEDY,
        );
    }
    let mut mappings = Vec::new();
    for (slurm_id, device) in devices.iter().enumerate() {
        let is_duplicate = devices.iter().filter(|other| *other == device).count() > 1;
        let (result, is_shared) = match map_device(device, &inventory) {
            Ok(_) if is_duplicate => (Err("its device is listed twice".to_owned()), false),
            Ok(gpu) => (Ok(gpu), false),
            Err(reason) => (
                Err(reason.to_string()),
                reason.get_status() == Status::SHARED_GPU,
            ),
        };
        if let (Err(reason), false) = (&result, is_shared) {
            findings.add_error(
                "mapping",
                format!("Slurm's GPU {slurm_id}: {reason}"),
                GRES_REMEDY,
            );
        }
        mappings.push(GpuMapping {
            slurm_id,
            skip_reason: result.as_ref().err().cloned(),
            gpu: result.ok(),
        });
    }
    let mapped_count = mappings
        .iter()
        .filter(|mapping| mapping.gpu.is_some())
        .count();
    findings.add_ok(
        "mapping",
        format!("{mapped_count} of Slurm's {declared_count} are whole GPUs that the driver knows"),
    );
    Some(mappings)
}
