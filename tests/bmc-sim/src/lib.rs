//! A BMC that serves NVIDIA's Redfish resources on a loopback port, over TLS. Its GPUs can be
//! those of a simulated NVML node, which then enforce its limits.

mod fault;
mod identity;
mod server;
mod service;
mod state;

pub use fault::{Fault, Outcome};
pub use identity::{Identity, PASSWORD, USER, write_client_files};
pub use server::Bmc;
pub use state::{BmcState, LoggedRequest, Requests, Slot};
