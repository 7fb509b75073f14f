//! The steps that run on this host, by the sockets of their slurmstepds.

use std::collections::BTreeSet;

/// Under `PrologFlags=RunInJob` the extern step outlives the epilog.
const EXTERN_STEP: u32 = 0xffff_fffc;

/// The node name, job ID and step ID of each slurmstepd on this host. Each one listens on a
/// socket named `NODE_JOB.STEP`.
pub fn list_steps_on_node() -> BTreeSet<(String, u32, u32)> {
    let sockets = std::fs::read("/proc/net/unix").unwrap_or_default();
    let parse_line = |line: &str| {
        let (node, ids) = line.rsplit_once('/')?.1.rsplit_once('_')?;
        let mut ids = ids.split('.').map(|id| id.parse().ok());
        Some((node.to_owned(), ids.next()??, ids.next()??))
    };
    String::from_utf8_lossy(&sockets)
        .lines()
        .filter_map(parse_line)
        .collect()
}

/// The IDs of the jobs that have a step other than the extern one on `node`.
pub fn list_jobs_with_steps(node: &str) -> BTreeSet<u32> {
    let steps = list_steps_on_node().into_iter();
    let steps = steps.filter(|(name, _, step)| name == node && *step != EXTERN_STEP);
    steps.map(|(_, job, _)| job).collect()
}
