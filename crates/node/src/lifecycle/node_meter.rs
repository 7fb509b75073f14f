//! The energy of the whole node, for a job that has the node to itself.
//!
//! The prolog starts a meter once Slurm no longer waits for it, and the agent samples it. Hooks
//! only read its file and the fast counters.

use std::path::Path;
use std::time::Duration;

use gpupower_accounting::{GpuUsage, NodeEnergy, NodeRecord};
use gpupower_base::time::get_uptime_ms;
use gpupower_base::{Millijoules, Status};
use gpupower_config::EnergySource;
use gpupower_sensors::NodeMeter;
use gpupower_slurm::NodeConf;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::step_sockets::list_jobs_with_steps;
use crate::job::Job;
use crate::job_store::get_meter_file_name;
use crate::node::Node;

const SYSFS_ROOT: &str = "/sys";

/// The values of `AcctGatherEnergyType` that measure a whole node, unlike `rapl` and `gpu`.
const SLURM_NODE_PLUGINS: [&str; 4] = ["ipmi", "pm_counters", "xcc", "ibmaem"];

/// A sampled meter lags the GPUs' counters, so its total may be this much below theirs.
const MAX_DEFICIT_PERCENT: u64 = 10;

#[derive(Serialize, Deserialize)]
struct MeterFile {
    /// Identifies the run, since a requeued job keeps its ID.
    #[serde(with = "jiff::fmt::serde::timestamp::millisecond::required")]
    start_time: Timestamp,
    meter: NodeMeter,
    is_metered_by_slurm: bool,
}

/// False for a list, since Slurm adds up its plugins' energy.
fn is_node_plugin(plugin: &str) -> bool {
    SLURM_NODE_PLUGINS.contains(&plugin.trim_start_matches("acct_gather_energy/"))
}

/// Without extern steps, Slurm adds up the energy of steps that overlap.
pub fn is_metered_by_slurm(conf: &NodeConf, sources: &[EnergySource]) -> bool {
    let plugin = conf.energy_plugin.as_deref().unwrap_or_default();
    sources.contains(&EnergySource::Slurm) && is_node_plugin(plugin) && conf.has_extern_steps()
}

/// A meter on this node's sensors that starts now.
pub fn create_node_meter(sources: &[EnergySource]) -> NodeMeter {
    NodeMeter::start(Path::new(SYSFS_ROOT), sources, get_uptime_ms())
}

/// Does nothing on a node that the job may share, or that has no sensor.
pub fn start_node_meter(node: &Node, job: &Job, conf: &NodeConf) {
    if !job.env.holds_whole_node(conf.cpu_count) {
        return;
    }
    let sources = &node.config.node_energy_sources;
    let file = MeterFile {
        start_time: job.start_time,
        meter: create_node_meter(sources),
        is_metered_by_slurm: is_metered_by_slurm(conf, sources),
    };
    if file.meter.get_source().is_some() || file.meter.has_rapl() || file.is_metered_by_slurm {
        save_meter_file(node, job, &file);
    }
}

fn save_meter_file(node: &Node, job: &Job, file: &MeterFile) {
    if let Err(error) = node.store.save(&get_meter_file_name(job.env.id), file) {
        log::error!("job {}: {error}", job.env.id);
    }
}

fn load_meter_file(node: &Node, job: &Job) -> Option<MeterFile> {
    let file: MeterFile = node.store.load(&get_meter_file_name(job.env.id)).ok()??;
    (file.start_time == job.start_time && job.boot_id == node.store.boot_id).then_some(file)
}

/// The energy since the job's start. `None` for a job whose end was missed, since a reading would
/// include what has run since.
pub fn read_node_energy(node: &Node, job: &Job) -> Option<NodeEnergy> {
    let file = load_meter_file(node, job).filter(|_| !job.status.contains(Status::LATE))?;
    let reading = file.meter.read_energy(get_uptime_ms());
    // Users can poll a running job, and fine RAPL readings are a side channel.
    let round_to_joules = |energy: Millijoules| Millijoules(energy.joules().saturating_mul(1000));
    Some(NodeEnergy {
        total: reading.node,
        source: (reading.node.and(file.meter.get_source())).map(|source| source.to_string()),
        cpu: reading.cpu.map(round_to_joules),
        memory: reading.memory.map(round_to_joules),
        is_metered_by_slurm: file.is_metered_by_slurm,
    })
}

/// Whether `total` can include the energy of `gpus`. Firmware decides what an ACPI meter covers.
pub(super) fn includes_gpus(total: Millijoules, gpus: &[GpuUsage]) -> bool {
    let gpu_energy: Millijoules = gpus.iter().filter_map(|gpu| gpu.energy).sum();
    total.0 >= gpu_energy.0 / 100 * (100 - MAX_DEFICIT_PERCENT)
}

/// `energy` is from `read_node_energy`, at the time of the GPUs' last readings.
pub(super) fn add_node_energy(
    mut record: NodeRecord,
    mut energy: Option<NodeEnergy>,
) -> NodeRecord {
    if let Some(energy) = &mut energy
        && energy
            .total
            .is_some_and(|total| !includes_gpus(total, &record.gpus))
    {
        (energy.total, energy.source) = (None, None);
    }
    record.node_energy = energy.and_then(NodeEnergy::into_known);
    record
}

pub fn has_node_meter(node: &Node) -> bool {
    let mut ids = node.list_job_ids().into_iter();
    ids.any(|id| node.store.exists(&get_meter_file_name(id)))
}

/// Returns the time until the next sample, or `None` if the job needs no more.
fn sample_job_meter(node: &Node, id: u32) -> Option<Duration> {
    let load_running_job = || node.load_job(id).filter(|job| !job.is_ending);
    let job = load_running_job()?;
    let mut file = load_meter_file(node, &job)?;
    file.meter.take_sample(get_uptime_ms);
    // Oversubscription and preemption by suspension put other jobs on an allocated node.
    let is_shared = (list_jobs_with_steps(&job.env.node).iter()).any(|&other| other != id);
    // Checked after the steps were listed, so none of them is the next job's.
    load_running_job().filter(|current| current.start_time == job.start_time)?;
    if is_shared {
        log::info!("job {id}: another job runs on its node, so it gets no node energy");
    } else {
        save_meter_file(node, &job, &file);
    }
    // The epilog may have removed the file just before it was saved.
    if is_shared || !node.has_job(id) {
        node.store.remove(&get_meter_file_name(id));
        return None;
    }
    Some(file.meter.get_sample_interval())
}

/// For a thread of the agent. Returns when no running job has a meter.
pub fn run_node_sampler(node: &Node) {
    let sample_all = || {
        let ids = node.list_job_ids().into_iter();
        ids.filter_map(|id| sample_job_meter(node, id)).min()
    };
    while let Some(interval) = sample_all() {
        std::thread::sleep(interval);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_energy_plugins_is_not_a_node_meter() {
        for (plugin, expected) in [
            ("acct_gather_energy/ipmi", true),
            ("pm_counters", true),
            ("acct_gather_energy/gpu", false),
            ("acct_gather_energy/gpu,acct_gather_energy/ipmi", false),
            ("ipmi,xcc", false),
        ] {
            assert_eq!(is_node_plugin(plugin), expected, "{plugin}");
        }
    }
}
