//! The cluster's nodes, according to slurmctld.

use std::collections::{BTreeMap, BTreeSet};

use gpupower_base::process::CommandError;

use crate::commands::Slurm;
use crate::gres::GresConf;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GpuNode {
    pub gpu_count: u64,
    /// The GRES types, separated by commas; empty where the site declares none.
    pub gpu_type: String,
    pub partitions: Vec<String>,
}

/// By name, every node that has GPUs and is in a partition, whatever its state.
pub fn query_gpu_nodes(slurm: &Slurm) -> Result<BTreeMap<String, GpuNode>, CommandError> {
    let arguments = ["--noheader", "--all", "--Node", "--format=%N %R %G"];
    Ok(parse_gpu_nodes(&slurm.run_command("sinfo", &arguments)?))
}

fn parse_gpu_nodes(output: &str) -> BTreeMap<String, GpuNode> {
    let mut nodes = BTreeMap::<String, GpuNode>::new();
    for line in output.lines() {
        if let [name, partition, gres] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let gpu_count @ 1.. = GresConf::default().gpu_count(gres)
        {
            let node = nodes.entry(name.to_owned()).or_default();
            (node.gpu_count, node.gpu_type) = (gpu_count as u64, parse_gpu_type(gres));
            node.partitions.push(partition.to_owned());
        }
    }
    nodes
}

fn parse_gpu_type(gres: &str) -> String {
    let items = (gres.split(',')).filter_map(|item| item.strip_prefix("gpu:")?.split('(').next());
    let types = items.filter_map(|item| Some(item.rsplit_once(':')?.0));
    types.collect::<Vec<_>>().join(",")
}

/// Every node, including those in no partition, which sinfo omits.
pub fn query_node_names(slurm: &Slurm) -> Result<BTreeSet<String>, CommandError> {
    let output = slurm.run_command("scontrol", &["--all", "--oneliner", "show", "nodes"])?;
    let parse_name = |line: &str| {
        let mut fields = line.strip_prefix("NodeName=")?.split_whitespace();
        fields.next().map(str::to_owned)
    };
    Ok(output.lines().filter_map(parse_name).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_nodes_with_the_gpu_gres_are_listed() {
        let nodes = parse_gpu_nodes(
            "n1 gpu gpu:8\nn1 night gpu:8\nn2 night gpu:a100:2(S:0,2),gpu:v100:1(S:1),shard:64\n\
             n3 gpu (null)\nn4 gpu gpumem:4\nn5 gpu gpu:0\n",
        );
        let format_row = |(name, node): (&String, &GpuNode)| {
            let partitions = node.partitions.join(",");
            format!("{name} {} [{}] {partitions}", node.gpu_count, node.gpu_type)
        };
        let rows: Vec<_> = nodes.iter().map(format_row).collect();
        assert_eq!(rows, ["n1 8 [] gpu,night", "n2 3 [a100,v100] night"]);
    }
}
