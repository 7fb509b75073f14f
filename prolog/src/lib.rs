//! The start of a job or a step: selecting its profile, mapping its GPUs and acquiring them.
#![forbid(unsafe_code)]

mod announcement;
mod job;
mod mapping;
mod step;
mod update;

pub use job::run_prolog;
pub use mapping::{SkipReason, find_declared_gres, map_device};
pub use step::{relock_clocks, start_step};
pub use update::update_job_profile;
