//! What to check on one host, and the result.

use gpupower_node::cluster::NodeQuery;
use gpupower_node::status::PowerTotals;
use gpupower_protocol::Service;
use serde::{Deserialize, Serialize};

use crate::finding::Findings;
use crate::mapping::GpuMapping;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct CheckRequest {
    pub is_files_only: bool,
    /// Leave out the checks that query slurmctld and slurmdbd about the whole cluster.
    pub skips_shared_services: bool,
    /// The node's name in Slurm. `None` detects it.
    pub node_name: Option<String>,
}

/// The field names are the JSON keys.
#[derive(Default, Serialize, Deserialize)]
pub struct CheckReport {
    pub findings: Findings,
    pub mapping: Vec<GpuMapping>,
    pub totals: PowerTotals,
}

impl NodeQuery for CheckRequest {
    type Reply = CheckReport;
    const SERVICE: Service = Service::Check;

    fn to_arguments(&self) -> Vec<String> {
        let flags = [
            Some("check".to_owned()),
            self.is_files_only.then(|| "--files-only".to_owned()),
            (self.skips_shared_services).then(|| "--node-only".to_owned()),
            self.node_name.as_ref().map(|name| format!("--node={name}")),
        ];
        flags.into_iter().flatten().collect()
    }
}
