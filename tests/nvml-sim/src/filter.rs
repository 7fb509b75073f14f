//! The device filter of a job's cgroup: a denied GPU is left out of NVML's enumeration, and the
//! others are renumbered.
//!
//! Without cgroups, the soft `RLIMIT_LOCKS` stands in for the filter. Linux does not use that
//! limit, and like a cgroup it is inherited across `fork`, `exec`, `setsid` and a new environment.

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};

/// The upper half of a limit whose lower half is a mask of visible minors.
const MASK_TAG: u64 = 1;

/// The arguments to put before a command so that it and its descendants see only `minors`.
pub fn build_confinement_prefix(minors: &[u32]) -> [String; 2] {
    let limit = minors
        .iter()
        .fold(MASK_TAG << 32, |mask, minor| mask | 1 << minor);
    ["prlimit".into(), format!("--locks={limit}:")]
}

pub(crate) fn is_denied(minor: u32) -> bool {
    let denied_by_limit = getrlimit(Resource::RLIMIT_LOCKS)
        .is_ok_and(|(limit, _)| limit >> 32 == MASK_TAG && limit >> minor & 1 == 0);
    // `access` passes through the same cgroup check as `open`, and cannot start a real GPU.
    let path = format!("/dev/nvidia{minor}");
    denied_by_limit
        || access(path.as_str(), AccessFlags::R_OK | AccessFlags::W_OK) == Err(Errno::EPERM)
}
