//! The inputs of one invocation of `gpupower tune`.

use std::ffi::OsString;
use std::time::Duration;

use regex_lite::Regex;

use crate::search::Goal;

#[derive(Clone, Debug)]
pub struct Options {
    /// The program and its arguments.
    pub command: Vec<OsString>,
    pub goal: Goal,
    /// 0.03 lets a run take 3% longer.
    pub max_slowdown: f64,
    /// The first group of the last match in a run's output is its work per second.
    pub throughput: Option<Regex>,
    /// What `throughput` counts.
    pub unit: Option<String>,
    /// The user asserts that every run does the same amount of work.
    pub has_fixed_work: bool,
    /// A profile name in the catalog's spelling.
    pub baseline: Option<String>,
    /// Per node. The user's value comes first, then the nodes' own measurement, then the site's.
    pub non_gpu_watts: Option<f64>,
    pub site_non_gpu_watts: Option<f64>,
    pub budget: Duration,
    pub max_runs: usize,
    pub srun_options: Vec<String>,
    pub salloc_options: Vec<String>,
}
