//! The cluster budget's I/O: the commands, the coordinator's process and a node's service. The
//! allocator and the protocol are in `gpupower_budget`.

mod command;
mod coordinator;
mod error;
mod exchange;
mod members;
mod out_of_band;
mod process;
mod service;
mod settings;
mod status;

pub use command::{SetRequest, clear_budget, set_budget};
pub use coordinator::run_coordinator;
pub use error::BudgetError;
pub use out_of_band::OutOfBandControl;
pub(crate) use process::start_coordinator;
pub use process::{enable_boot_unit, resume_coordinator};
pub use service::serve_budget_request;
pub use status::{BudgetStatus, ScheduledBudget};
