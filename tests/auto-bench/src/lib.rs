//! Runs the online controller against simulated GPUs in virtual time.

pub mod data;
pub mod job;
pub mod noise;
pub mod program;
pub mod scenario;
pub mod score;
pub mod simulate;
