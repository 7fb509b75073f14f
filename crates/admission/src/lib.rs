//! Slurm's side of admission: the license count for a budget, and the job_submit script.
#![forbid(unsafe_code)]

mod plan;
mod script;

pub use plan::{AdmissionPlan, PartitionPlan, PlanError};
pub use script::{SCRIPT_NAME, render_script};
