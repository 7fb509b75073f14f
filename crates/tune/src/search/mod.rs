//! The search for the setting with the lowest cost within a bound on the slowdown.
//!
//! The caller runs the program: [`Search::next_trial`] selects a setting and [`Search::record_run`]
//! takes its measurement. This module does no I/O, reads no clock and is deterministic.

mod curves;
mod objective;
mod posterior;
mod setting;
mod stats;
mod strategy;
mod verdict;

pub use objective::{Goal, Objective, WorkSize};
pub use setting::{BASELINE, Level, Parameter, Sample, Setting};
pub use stats::Interval;
pub use strategy::{Phase, Run, Search, Trial};
pub use verdict::{Comparison, Selection, Verdict, find_pareto_front};
