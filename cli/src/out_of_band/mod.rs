//! `gpupower limit` through each node's BMC.

mod command;
mod fallback;
mod render;
mod request;
pub mod scheduler;

pub use command::run;
pub use fallback::fall_back;
pub use request::{Request, build_limit};
