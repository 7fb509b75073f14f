//! The cost function and the constraint of a search.

use serde::Serialize;

use super::setting::Sample;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Goal {
    Energy,
    /// Energy-delay product: energy times run time.
    Edp,
    /// Work per joule of the whole nodes.
    PerfPerWatt,
}

/// Whether `Sample::seconds` is known to be the time for a fixed amount of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkSize {
    Fixed,
    /// The program may stop after a fixed duration, so that a slowdown does not change its run time.
    Unverified,
}

#[derive(Clone, Copy, Debug)]
pub struct Objective {
    pub goal: Goal,
    /// 0.03 lets a run take 3% longer.
    pub max_slowdown: f64,
    /// The power of all nodes together, without their GPUs.
    pub non_gpu_watts: f64,
    pub work_size: WorkSize,
}

impl Objective {
    /// Lower is better.
    pub fn compute_cost(&self, sample: Sample) -> f64 {
        match self.goal {
            Goal::Energy => sample.joules(),
            Goal::Edp => sample.joules() * sample.seconds,
            Goal::PerfPerWatt => self.compute_node_joules(sample),
        }
    }

    pub(super) fn compute_node_joules(&self, sample: Sample) -> f64 {
        (sample.watts + self.non_gpu_watts) * sample.seconds
    }

    /// `max_slowdown` on the log scale.
    pub(super) fn log_bound(&self) -> f64 {
        self.max_slowdown.ln_1p()
    }
}
