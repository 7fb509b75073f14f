//! Runs a search on Slurm: the allocation, one job step per trial, and the results.

mod allocation;
mod candidates;
mod error;
mod interrupt;
mod options;
mod results;
mod runner;
mod script;
mod session;
mod snippet;
mod srun;
mod step;
mod step_log;
mod warnings;

#[cfg(test)]
mod tests;

pub use allocation::{get_current_job_id, is_own_allocation, run_in_new_allocation};
pub use candidates::{CandidateKind, SearchSpace, resolve_baseline};
pub use error::TuneError;
pub use options::Options;
pub use results::{Outcome, Recommendation, Results, SettingResult};
pub use script::LaunchMode;
pub use session::{Progress, Session};
pub use srun::SrunRunner;
pub use step::StopReason;
