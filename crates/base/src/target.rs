//! The settings that a job or a step requests for one GPU.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{BasisPoints, GpuSettings, WorkloadProfileSet};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    /// An absent setting is left unchanged.
    #[serde(flatten)]
    pub settings: GpuSettings,
    /// Workload profiles that conflict with the requested ones.
    pub displaces: WorkloadProfileSet,
    /// The settings may exceed the GPU's baseline.
    pub may_raise: bool,
    /// Enables the online controller, with this bound.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_slowdown: Option<BasisPoints>,
}

impl Target {
    pub fn is_empty(&self) -> bool {
        self.settings == GpuSettings::default()
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_empty() && self.max_slowdown.is_none() {
            f.write_str("no change")
        } else {
            let tuning = self
                .max_slowdown
                .map(|bound| format!("self-tuning within a {bound} slowdown"));
            let parts = [self.settings.to_string()]
                .into_iter()
                .chain(tuning)
                .filter(|part| !part.is_empty());
            f.write_str(&parts.collect::<Vec<_>>().join(", "))
        }
    }
}
