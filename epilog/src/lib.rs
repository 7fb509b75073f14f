//! The end of a job or a step, and its summary.
#![forbid(unsafe_code)]

mod job;
mod step;
mod summary;

pub use job::{abandon_epilog, run_epilog};
pub use step::finish_step;
pub use summary::summarize_job;
