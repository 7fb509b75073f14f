//! The node as it is now. Nothing here changes it.

mod limits;
mod model;
mod plugin;
mod preview;
mod request;
mod snapshot;
mod state;
mod totals;

pub use limits::LimitState;
pub use model::{
    GpuState, Owner, RequestedSettings, Snapshot, ThrottleSeconds, WorkloadProfileState,
};
pub use plugin::{find_registered_slurm, is_plugin_loaded, register_slurmd};
pub use preview::{ProfilePreview, preview_on_model, preview_on_node};
pub use request::StatusRequest;
pub(crate) use state::{NodeState, hides_other_users_jobs};
pub use totals::PowerTotals;
