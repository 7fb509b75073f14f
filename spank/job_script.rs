//! The job-script context: slurmd's prolog and epilog, as root.

use gpupower_protocol::Request;

use crate::{arguments, ffi};

/// False makes Slurm drain the node.
pub fn run_hook(request: &Request) -> bool {
    arguments::get_hook().supervise(request, ffi::log_error)
}
