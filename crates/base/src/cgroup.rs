//! Leaving a job's cgroups, so that the hook is under neither its memory limit nor its device filter.
//!
//! A job can fill its memory with /dev/shm, which outlives its tasks. A process that is then started
//! in its cgroup makes the kernel kill slurmstepd, and the job never ends. Even `exec` needs more
//! memory than is left, so the parent leaves before the spawn.

use std::fs;
use std::path::{Path, PathBuf};

const MOUNT_POINT: &str = "/sys/fs/cgroup";

/// Moves this process out of the cgroups that Slurm has made for a slurmstepd, if it is in any.
/// Returns those that it has left. If a move fails, the process stays, and hidden GPUs stay hidden.
pub fn leave_job_cgroups() -> Vec<PathBuf> {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let moves = memberships.lines().filter_map(find_exit);
    moves
        .filter_map(|(step_cgroup, destination)| enter_cgroup(&destination).then_some(step_cgroup))
        .collect()
}

/// For slurmstepd, which Slurm expects back in the step's cgroups. A child of `spawn` stays outside.
pub fn run_outside_job_cgroups<T>(spawn: impl FnOnce() -> T) -> T {
    let step_cgroups = leave_job_cgroups();
    let result = spawn();
    for step_cgroup in step_cgroups {
        enter_cgroup(&step_cgroup);
    }
    result
}

/// Whether this process is in a job's cgroup, as a task or as a child of slurmstepd.
pub fn is_in_job_cgroup() -> bool {
    let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    memberships
        .lines()
        .any(|membership| membership.contains("/step_"))
}

fn enter_cgroup(cgroup: &Path) -> bool {
    fs::write(cgroup.join("cgroup.procs"), "0").is_ok()
}

/// For a line of /proc/self/cgroup that names a slurmstepd's cgroup: that cgroup, and the one to
/// which slurmstepd itself moves when its step ends.
fn find_exit(membership: &str) -> Option<(PathBuf, PathBuf)> {
    let (controllers, path) = membership.split_once(':')?.1.split_once(":/")?;
    let hierarchy = Path::new(MOUNT_POINT).join(controllers);
    let components: Vec<&str> = path.split('/').collect();
    let destination = match components[..] {
        // cgroup v2
        [ref scope @ .., _job, step, "slurm"] if step.starts_with("step_") => {
            hierarchy.join(scope.join("/")).join("system")
        }
        // cgroup v1
        [.., job, step] if job.starts_with("job_") && step.starts_with("step_") => {
            hierarchy.clone()
        }
        _ => return None,
    };
    Some((hierarchy.join(path), destination))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_cgroups_of_slurmstepd_are_left() {
        for (membership, expected) in [
            (
                "0::/a.slice/b.scope/job_7/step_0/slurm",
                Some("a.slice/b.scope/system"),
            ),
            (
                "0::/b.scope/sCWNMBSPKAGF00/step_extern/slurm",
                Some("b.scope/system"),
            ),
            ("4:devices:/slurm/uid_1/job_7/step_batch", Some("devices")),
            ("0::/b.scope/job_7/step_0/user/task_0", None),
            ("0::/system.slice/slurmd.service", None),
            ("0::/", None),
        ] {
            let destination = find_exit(membership).map(|(_, destination)| destination);
            assert_eq!(
                destination,
                expected.map(|path| Path::new(MOUNT_POINT).join(path))
            );
        }
    }
}
