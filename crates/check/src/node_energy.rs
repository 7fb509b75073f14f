//! Which source gives this node's energy.

use gpupower_config::{Config, EnergySource};
use gpupower_node::lifecycle::{create_node_meter, is_metered_by_slurm};
use gpupower_slurm::NodeConf;

use crate::finding::Findings;

pub(crate) fn check_node_energy(config: &Config, conf: &NodeConf, findings: &mut Findings) {
    let sources = &config.node_energy_sources;
    let meter = create_node_meter(sources);
    let slurm_source = is_metered_by_slurm(conf, sources).then_some(EnergySource::Slurm);
    let mut message = match meter.get_source().or(slurm_source) {
        Some(source) => format!("a job that holds this whole node gets its energy from {source}"),
        None if conf.energy_plugin.is_some() && !conf.has_extern_steps() => {
            "no sensor measures this whole node, and ConsumedEnergy is used only with PrologFlags=Contain".to_owned()
        }
        None => "no sensor measures this whole node".to_owned(),
    };
    if meter.has_rapl() {
        message += "; RAPL measures its CPUs";
    }
    findings.add_ok("node-energy", message);
}
