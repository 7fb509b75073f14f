//! Acquiring and releasing a job's GPUs, and turning a finished job into a node record.

mod acquire;
mod finalize;
mod license;
mod node_meter;
mod record;
mod release;
mod segments;
mod step_sockets;
mod steps;

pub use acquire::{
    AcquireResult, ClaimRequest, acquire_gpus, complete_start_readings, reapply_claims,
};
pub use finalize::{
    DrainFailed, drain_if_changed, drain_node, evict_job, finalize_stale_job, publish_entry,
    release_job, spool_job,
};
pub use license::{find_job_license, renew_licenses};
pub use node_meter::{
    create_node_meter, has_node_meter, is_metered_by_slurm, read_node_energy, run_node_sampler,
    start_node_meter,
};
pub use record::{build_node_record, measure_running_job};
pub use segments::close_segment;
pub use step_sockets::{list_jobs_with_steps, list_steps_on_node};
pub use steps::{end_dead_steps, end_step};
