//! The tuner: the agent's child that drives the online controller, and the estimates that it stores.

mod gpu;
mod process;
mod sampler;
mod self_test;
mod setting;
mod state;
#[cfg(test)]
mod tests;
mod watchdog;

pub use gpupower_autotune::{Setting, SignalQuality, TuningSummary};
pub(crate) use process::needs_tuning;
pub use process::run_tuner;
pub use sampler::{get_window, sample_window};
pub use self_test::{WindowReport, run_auto_test};
pub(crate) use setting::convert_summary;
pub use state::{
    TuningState, TuningStatus, read_baseline_power, read_gpu_status, read_job_summary,
    remove_job_state,
};
