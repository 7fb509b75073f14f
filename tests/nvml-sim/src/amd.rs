//! What an AMD board and its driver have beyond the common state. `amd-sim` shows it as sysfs.

use crate::Gpu;
use serde::{Deserialize, Serialize};

const FIRST_RENDER_MINOR: u32 = 128;

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AmdFamily {
    Mi200,
    /// Each simulated GPU is one die. Those at indexes 0 and 1 form a module, and so on.
    Mi250,
    Mi300,
}

/// The committed clock range is [`Gpu::gpu_lock`].
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AmdState {
    pub performance_level: String,
    /// The floor and the ceiling that the next commit applies.
    pub pending_mhz: [Option<u32>; 2],
    /// The revision of `gpu_metrics`. One above 9 has the content of 8.
    pub metrics_revision: u8,
    pub compute_partition: String,
}

impl AmdFamily {
    /// An MI300 takes eight minors, one for each partition that it may have.
    pub fn to_render_minor(self, minor: u32) -> u32 {
        FIRST_RENDER_MINOR + minor * if self == Self::Mi300 { 8 } else { 1 }
    }

    /// card0 is the BMC's display adapter.
    pub fn to_card_minor(self, minor: u32) -> u32 {
        self.to_render_minor(minor) - FIRST_RENDER_MINOR + 1
    }
}

impl AmdState {
    pub(crate) fn new(family: AmdFamily) -> Self {
        Self {
            performance_level: "auto".into(),
            pending_mhz: [None; 2],
            metrics_revision: if family == AmdFamily::Mi300 { 9 } else { 3 },
            compute_partition: "SPX".into(),
        }
    }
}

impl Gpu {
    #[track_caller]
    pub fn amd_mut(&mut self) -> &mut AmdState {
        self.amd.as_mut().expect("an AMD board")
    }

    /// `None` on an NVIDIA board.
    pub fn performance_level(&self) -> Option<&str> {
        Some(&self.amd.as_ref()?.performance_level)
    }
}
