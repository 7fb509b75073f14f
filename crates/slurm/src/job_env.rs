//! The environment that slurmd gives a prolog or epilog.

use std::str::FromStr;
use std::{env, iter};

use nix::unistd::{Gid, Group, User, getgrouplist};
use serde::{Deserialize, Serialize};

use crate::node_name::node_name;

#[derive(Debug, thiserror::Error)]
#[error("SLURM_JOB_ID is not set; slurmd runs this program")]
pub struct MissingJobId;

/// All but `option` comes from the controller and can be trusted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobEnv {
    pub id: u32,
    pub node: String,
    pub uid: u32,
    pub gid: u32,
    pub user: String,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub nodes: Option<u32>,
    /// A host list. Before 23.02 it can be a step's, or only the nodes that a kill affects.
    pub node_list: Option<String>,
    pub restarts: Option<u32>,
    /// Seconds since the epoch on the controller's clock, from Slurm 23.02.
    pub start_time: Option<i64>,
    pub gpus: Vec<u32>,
    /// `CUDA_VISIBLE_DEVICES` or ROCm's, which matches `gpus` item by item and may hold UUIDs.
    pub visible: Vec<String>,
    pub option: Option<String>,
    /// In an epilog.
    pub exit_code: Option<u32>,
    /// The job's license request, from Slurm 23.02. This and the next two are for the prolog alone.
    #[serde(skip)]
    pub licenses: Option<String>,
    /// Like `32(x2),16`, in the order of the job's nodes.
    #[serde(skip)]
    pub cpus_per_node: Option<String>,
    /// `None` before Slurm 23.02, and where the job's resources decide.
    #[serde(skip)]
    pub is_exclusive: Option<bool>,
}

/// The counts of a list like `32(x2),16`, each with its number of repeats.
fn parse_cpu_counts(list: &str) -> Option<Vec<(u32, usize)>> {
    let parse_item = |item: &str| {
        let (count, repeats) = item.split_once("(x").unwrap_or((item, "1)"));
        Some((
            count.parse().ok()?,
            repeats.strip_suffix(')')?.parse().ok()?,
        ))
    };
    list.split(',').map(parse_item).collect()
}

/// Up to Slurm 25.11 there is no `exclusive`, and `oversubscribe` is `NO` for an exclusive job.
fn parse_exclusive(exclusive: Option<&str>, oversubscribe: Option<&str>) -> Option<bool> {
    match (exclusive, oversubscribe) {
        (_, Some("YES")) => Some(false),
        (Some("NODE"), _) | (None, Some("NO")) => Some(true),
        _ => None,
    }
}

/// Reads `0,1,4` or `0-1,4`. Anything else is no GPU at all.
pub fn parse_gpu_ids(list: &str) -> Vec<u32> {
    let ids = crate::hostlist::expand(&format!("[{list}]")).unwrap_or_default();
    ids.iter()
        .map(|id| id.parse())
        .collect::<Result<_, _>>()
        .unwrap_or_default()
}

fn read_variable(name: &str) -> Option<String> {
    env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

fn parse_variable<T: FromStr>(name: &str) -> Option<T> {
    read_variable(name)?.parse().ok()
}

impl JobEnv {
    /// `option_variables` are the SPANK variables that may hold the option, in order of precedence.
    pub fn read(option_variables: &[&str]) -> Result<Self, MissingJobId> {
        let read_spank_variable = |name| read_variable(&format!("SPANK_{name}"));
        let start_time = parse_variable("SLURM_JOB_START_TIME");
        Ok(Self {
            // The release that added the start time sets this for every job that has a license.
            licenses: read_variable("SLURM_JOB_LICENSES").or(start_time.map(|_| String::new())),
            cpus_per_node: read_variable("SLURM_JOB_CPUS_PER_NODE"),
            is_exclusive: parse_exclusive(
                read_variable("SLURM_JOB_EXCLUSIVE").as_deref(),
                read_variable("SLURM_JOB_OVERSUBSCRIBE").as_deref(),
            ),
            id: parse_variable("SLURM_JOB_ID").ok_or(MissingJobId)?,
            node: node_name(),
            uid: parse_variable("SLURM_JOB_UID").unwrap_or(0),
            gid: parse_variable("SLURM_JOB_GID").unwrap_or(u32::MAX),
            user: read_variable("SLURM_JOB_USER").unwrap_or_default(),
            account: read_variable("SLURM_JOB_ACCOUNT"),
            partition: read_variable("SLURM_JOB_PARTITION"),
            nodes: parse_variable("SLURM_JOB_NUM_NODES"),
            node_list: read_variable("SLURM_JOB_NODELIST")
                .or_else(|| read_variable("SLURM_NODELIST")),
            restarts: parse_variable("SLURM_JOB_RESTART_COUNT"),
            start_time,
            gpus: parse_gpu_ids(&read_variable("SLURM_JOB_GPUS").unwrap_or_default()),
            visible: read_variable("CUDA_VISIBLE_DEVICES")
                .or_else(|| read_variable("ROCR_VISIBLE_DEVICES"))
                .map_or(Vec::new(), |list| {
                    list.split(',').map(str::to_owned).collect()
                }),
            exit_code: parse_variable("SLURM_JOB_EXIT_CODE"),
            option: option_variables.iter().find_map(read_spank_variable),
        })
    }

    /// The job's CPUs on this node or, without its whole node list, the fewest on any node.
    fn count_local_cpus(&self) -> Option<u32> {
        let counts = parse_cpu_counts(self.cpus_per_node.as_deref()?)?;
        let find_own_count = || {
            let names = crate::hostlist::expand(self.node_list.as_deref()?).ok()?;
            let index = names.iter().position(|name| *name == self.node)?;
            let expanded = counts.iter();
            let mut expanded =
                expanded.flat_map(|&(count, repeats)| iter::repeat_n(count, repeats));
            expanded
                .nth(index)
                .filter(|_| self.nodes == Some(names.len() as u32))
        };
        find_own_count().or(counts.iter().map(|item| item.0).min())
    }

    /// Whether Slurm can give no other job a part of this node, which has `node_cpu_count` CPUs.
    pub fn holds_whole_node(&self, node_cpu_count: Option<u32>) -> bool {
        (self.is_exclusive).unwrap_or_else(|| {
            node_cpu_count.is_some() && self.count_local_cpus() >= node_cpu_count
        })
    }

    /// The `GPU-` or `MIG-` identifier that Slurm gave for one of its numbers.
    pub fn get_unique_id(&self, gpu: u32) -> Option<&str> {
        let index = self.gpus.iter().position(|&id| id == gpu)?;
        let id = self
            .visible
            .get(index)
            .filter(|_| self.visible.len() == self.gpus.len())?;
        (id.starts_with("GPU-") || id.starts_with("MIG-")).then_some(id)
    }
}

/// By the job's group, or by the user's groups as this machine knows them.
pub fn in_group(uid: u32, gid: u32, name: &str) -> bool {
    let Ok(Some(group)) = Group::from_name(name) else {
        return false;
    };
    let groups = || {
        let user = User::from_uid(uid.into()).ok()??;
        getgrouplist(&std::ffi::CString::new(user.name).ok()?, user.gid).ok()
    };
    group.gid == Gid::from_raw(gid) || groups().is_some_and(|groups| groups.contains(&group.gid))
}

/// The name and ID of whoever runs this process.
pub fn get_current_user() -> (String, u32, u32) {
    let uid = nix::unistd::getuid();
    let name = User::from_uid(uid)
        .ok()
        .flatten()
        .map_or(String::new(), |user| user.name);
    (name, uid.as_raw(), nix::unistd::getgid().as_raw())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_node_needs_an_exclusive_job_or_every_cpu() {
        for (exclusive, oversubscribe, node_list, cpus, expected) in [
            (None, None, "n[1-3]", "16(x2),32", true),
            (None, None, "n[1-3]", "32(x2),16", false),
            // A step's node list does not give the node's index in the job.
            (None, None, "n3", "32(x2),16", false),
            (None, None, "n3", "32(x3)", true),
            (None, Some("NO"), "n[1-3]", "16(x3)", true),
            (None, Some("YES"), "n[1-3]", "32(x3)", false),
            (Some("NO"), Some("NO"), "n[1-3]", "16(x3)", false),
            (Some("USER"), Some("OK"), "n[1-3]", "16(x3)", false),
            (Some("NODE"), Some("NO"), "n[1-3]", "16(x3)", true),
        ] {
            let env = JobEnv {
                node: "n3".to_owned(),
                nodes: Some(3),
                node_list: Some(node_list.to_owned()),
                cpus_per_node: Some(cpus.to_owned()),
                is_exclusive: parse_exclusive(exclusive, oversubscribe),
                ..JobEnv::default()
            };
            assert_eq!(env.holds_whole_node(Some(32)), expected, "{env:?}");
        }
        assert!(!JobEnv::default().holds_whole_node(None));
    }
}
