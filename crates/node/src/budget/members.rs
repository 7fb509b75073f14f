//! The nodes that a budget covers, according to Slurm.

use std::collections::BTreeMap;

use gpupower_budget::Member;
use gpupower_slurm::GpuNode;

/// Those of `nodes` that are in any of `partitions`.
pub(super) fn select_members(
    nodes: &BTreeMap<String, GpuNode>,
    partitions: &[String],
) -> BTreeMap<String, Member> {
    let is_member = |node: &GpuNode| node.partitions.iter().any(|name| partitions.contains(name));
    let to_member = |node: &GpuNode| Member {
        gpu_count: node.gpu_count as u32,
        gpu_type: node.gpu_type.clone(),
    };
    let members = nodes.iter().filter(|(_, node)| is_member(node));
    members
        .map(|(name, node)| (name.clone(), to_member(node)))
        .collect()
}
