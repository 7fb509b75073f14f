//! The typed interface between the plugin and the hook executable that it starts.
#![forbid(unsafe_code)]

mod hook;
mod message;
mod notice;

pub use hook::{Hook, HookError, PROGRAM, scan_for_response};
pub use message::{Message, Outcome, RepairScope, Request, Response, Service, StepStart};
pub use notice::{JobNotice, get_announcement_marker, get_gpu_freq_marker, get_job_file_name};

/// Where Slurm keeps the option's value.
pub const OPTION_VARIABLE: &str = "_SLURM_SPANK_OPTION_gpupower_power_profile";

/// Slurm hides that from `Prolog=` scripts, so the plugin repeats it here.
pub const SCRIPT_VARIABLE: &str = "GPUPOWER_PROFILE";

/// Set in a step's environment, it asks each of the step's nodes for a line on standard error
/// with `STEP_REPORT` and then the step's usage there. `gpupower tune` reads those.
pub const STEP_REPORT_VARIABLE: &str = "SLURM_GPUPOWER_REPORT";
pub const STEP_REPORT: &str = "step-report/1 ";
