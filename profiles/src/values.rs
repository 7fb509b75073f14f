//! GPU settings as a profile or a user states them, before they are resolved for a board.

use std::fmt;

use gpupower_base::{WorkloadProfileSet, wpps};

use crate::quantity::{Clock, Power, Slowdown};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Values {
    pub power_limit: Option<Power>,
    pub min_gpu_clock: Option<Clock>,
    pub max_gpu_clock: Option<Clock>,
    pub memory_clock: Option<Clock>,
    pub wpps: WorkloadProfileSet,
    pub max_slowdown: Option<Slowdown>,
}

impl Values {
    /// As option keys: `power_limit=60%`.
    pub fn to_pairs(&self) -> Vec<String> {
        fn format_pair(key: &str, value: Option<impl fmt::Display>) -> Option<String> {
            value.map(|value| format!("{key}={value}"))
        }
        let wpps = (!self.wpps.is_empty()).then(|| wpps::format_names(self.wpps));
        let pairs = [
            format_pair("power_limit", self.power_limit),
            format_pair("min_gpu_clock", self.min_gpu_clock),
            format_pair("max_gpu_clock", self.max_gpu_clock),
            format_pair("memory_clock", self.memory_clock),
            format_pair("wpps", wpps),
            format_pair("max_slowdown", self.max_slowdown),
        ];
        pairs.into_iter().flatten().collect()
    }
}

impl fmt::Display for Values {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.to_pairs().join(","))
    }
}
