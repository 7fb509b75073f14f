//! Publishing node records to slurmdbd, with one writer for each job.
//!
//! Each node sends its record to the collector, which is the first reachable node of the job. The
//! collector writes the total and acknowledges the records that it includes. Until then each
//! record stays in its own node's spool, so the collector's state can be lost at any time.
//! docs/accounting.md explains why two collectors do not write at once.

mod backoff;
mod client;
mod collection;
mod database;
mod endpoint;
mod intake;
mod log_entry;
mod matching;
mod message;
mod pacing;
mod pass;
mod plan;
mod publisher;
mod routing;
mod target;
mod verify;
mod writer;

pub use client::{
    flush_spool, probe_channel, submit_unspooled, wait_before_requeue, wake_publisher,
};
pub use message::{PeerMessage, Submission, get_collector_socket};
pub use publisher::{PublisherError, PublisherOptions, run_publisher};
