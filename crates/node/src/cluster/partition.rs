//! The nodes of a partition.

use gpupower_slurm::{Slurm, query_gpu_nodes};

use super::error::ClusterError;

/// The nodes with GPUs in a comma-separated list of partitions.
pub fn list_partition_nodes(slurm: &Slurm, partitions: &str) -> Result<Vec<String>, ClusterError> {
    let (gpu_nodes, mut nodes) = (query_gpu_nodes(slurm)?, Vec::new());
    for name in partitions.split(',') {
        let previous_count = nodes.len();
        let members = (gpu_nodes.iter())
            .filter(|(_, node)| node.partitions.iter().any(|partition| partition == name));
        nodes.extend(members.map(|(node, _)| node.clone()));
        if nodes.len() == previous_count {
            return Err(ClusterError::EmptyPartition(name.to_owned()));
        }
    }
    Ok(nodes)
}
