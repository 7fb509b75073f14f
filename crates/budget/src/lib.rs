//! One power budget for many nodes: the allocator and the coordinator's protocol. The crate does
//! no I/O and reads no clock, so simulations run the shipped code in virtual time.
//!
//! The [`Ledger`] holds an upper bound on every GPU's power limit. Three rules keep the sum of the
//! limits within the budget, whatever is lost, delayed or killed:
//!
//! 1. A bound rises, and is saved, before the grant that raises the limit is sent.
//! 2. A bound falls only when the node reports the latest grant and the limit that it read back.
//! 3. A node ignores a grant that is older than the one it has.
#![forbid(unsafe_code)]

mod account;
mod allocator;
mod coordinator;
mod demand;
mod ledger;
mod message;
mod out_of_band;
mod plan;
mod schedule;
mod summary;

pub use account::{Member, NodeState};
pub use coordinator::{Cluster, REBALANCE_INTERVAL, rebalance};
pub use ledger::Ledger;
pub use message::{GpuReport, Grant, NodeReport, Request, Version};
pub use out_of_band::{OutOfBandAction, plan_out_of_band};
pub use schedule::{Schedule, ScheduleEntry};
pub use summary::{GroupSummary, JobSummary, NodeSummary, Summary};
