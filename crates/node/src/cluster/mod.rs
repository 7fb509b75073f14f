//! Requests from one host to many nodes, through Slurm or through a remote shell.

mod channel;
mod error;
mod message;
mod partition;
mod query;
mod remote_shell;
mod server;

pub use channel::{Channel, NodeResults};
pub use error::{ClusterError, NodeFailure};
pub use partition::list_partition_nodes;
pub use query::{NodeQuery, RemoteOptions, query_nodes};
pub(crate) use server::{run_admin_hook, start_admin_server};
