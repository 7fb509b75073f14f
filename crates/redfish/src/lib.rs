//! Power limits and workload profiles through each node's BMC, over Redfish. Only the `gpupower`
//! command links this crate, so the plugin and the hook have no HTTP or TLS code.
#![forbid(unsafe_code)]

mod budget;
mod change;
mod converge;
mod credentials;
mod error;
mod fleet;
mod http;
mod limit;
mod power;
mod power_plan;
mod report;
pub mod resources;
mod scheduler;
mod state;
mod tls;
mod workload;

pub use error::FleetError;
pub use fleet::{BmcFleet, RETRY_DELAY};
pub use limit::{Action, Limit, Origin, Selector};
pub use report::{GpuReport, NodeReport};
pub use scheduler::run_scheduler;
pub use state::StateStore;
