//! Setting, clearing and showing site limits, on this node or on many.

mod action;
mod error;
mod local;
mod pending;
mod queue;
mod remote;
mod report;
mod sequence;
mod shares;
mod time;

pub use action::{LimitAction, LimitEnd, LimitRequest};
pub use error::LimitError;
pub use local::{count_unrestored_gpus, prune_site_limits};
pub(crate) use pending::is_pending_check_due;
pub use pending::{
    apply_pending_before_job, apply_pending_limits, forget_pending_check, perform_limit_action,
};
pub use queue::NodeComment;
pub use remote::{NodeReply, run_on_nodes};
pub use report::{GpuLimitReport, LimitReport};
pub use shares::divide_limit;
pub use time::{LimitPeriod, TimeError, TimeValue, resolve_period};
