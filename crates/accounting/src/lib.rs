//! Job records: their format, the spool on a node, and publishing to slurmdbd.
#![forbid(unsafe_code)]

pub mod publish;
mod record;
mod spool;
mod stored;

pub use record::*;
pub use spool::{RunIdentity, SavedComment, Spool, SpoolEntry};
pub use stored::select_record;
