//! Serving a step's request outside the job's user namespace.
//!
//! Under namespace/linux with `CLONE_NEWUSER`, slurmstepd is root only in that namespace, and
//! NVIDIA's setters need `CAP_SYS_ADMIN` in the initial one.

use std::os::unix::fs::MetadataExt;
use std::{env, fs};

use gpupower_config::Config;
use gpupower_protocol::{Hook, HookError, Request, Response};

use crate::systemd::{can_start_units, wrap_in_systemd_run};
use crate::wake::is_job_variable;

/// The kernel's `PROC_USER_INIT_INO`.
const INITIAL_USER_NAMESPACE: u64 = 0xefff_fffd;

/// Set for the relayed hook, since a container's systemd is itself in a user namespace.
const RELAYED_VARIABLE: &str = "GPUPOWER_RELAYED";

fn needs_relay(request: &Request) -> bool {
    use Request::{Prolog, Relock, StepEnd, StepStart};
    matches!(
        request,
        Prolog | StepStart(_) | StepEnd { .. } | Relock { .. }
    ) && fs::metadata("/proc/self/ns/user")
        .is_ok_and(|namespace| namespace.ino() != INITIAL_USER_NAMESPACE)
        && env::var_os(RELAYED_VARIABLE).is_none()
        && can_start_units()
}

/// `None` if this process must serve `request` itself.
pub fn relay_request(hook: &Hook, request: &Request) -> Option<Result<Response, HookError>> {
    if !needs_relay(request) {
        return None;
    }
    let mut command = hook.build_request_command(request);
    command
        .envs(env::vars_os().filter(|(name, _)| is_job_variable(name)))
        .env(RELAYED_VARIABLE, "1");
    let options = ["--pipe", "--description=gpupower step hook"];
    let timeout = Hook::get_timeout(&Config::load_or_fall_back(&hook.config).0);
    match Hook::run_command(&mut wrap_in_systemd_run(&command, &options), timeout) {
        // Measuring needs no privilege, and a setter that fails reports its own cause.
        Err(HookError::Process(error)) if !error.timed_out => {
            log::warn!("cannot leave the job's user namespace: {error}");
            None
        }
        result => Some(result),
    }
}
