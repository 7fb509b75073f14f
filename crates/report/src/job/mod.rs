//! One job: its runs, their detail and their sum.

mod advice;
mod comparison;
mod error;
mod findings;
mod id;
mod live;
mod load;
mod summary;
mod total;
mod wait;

pub use comparison::{Difference, compute_change_percent, list_differences};
pub use error::{JobError, JobNote};
pub use findings::{Finding, FindingKind, compute_gpu_watts, compute_time_percent, list_findings};
pub use id::{JobId, JobIdError};
pub use live::{find_own_job, is_own_job_local, load_local_summary};
pub use load::Detail;
pub use summary::{JobRun, JobSummary};
pub use wait::{WaitMode, wait_for_job};
