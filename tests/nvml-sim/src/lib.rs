//! A stateful simulator of `libnvidia-ml.so.1`, and the handle through which tests control it.
//!
//! A node is a directory of small files that every process using the library shares. The library
//! looks for it in its own directory (see [`Sim::library`]), then in `$NVML_SIM_DIR`, then in
//! `/run/nvml-sim`. Without one it reports that the driver is not loaded.
//!
//! A node of AMD boards has the same state and handle, and `amd-sim` is its driver.

mod activity;
mod amd;
mod board;
mod call;
mod driver;
mod fault;
mod ffi;
mod filter;
mod gpu;
pub mod model;
mod node;
mod sim;
pub mod store;

pub use activity::{Activity, DutyCycle};
pub use amd::{AmdFamily, AmdState};
pub use board::{Board, Feature, Module, WorkloadProfile};
pub use call::Call;
pub use driver::DriverModel;
pub use fault::{Action, Calls, Fault, code};
pub use filter::build_confinement_prefix;
pub use gpu::{Gpu, Load};
pub use node::{Node, NodeSpec};
pub use sim::{Client, Session, Sim, Write};
