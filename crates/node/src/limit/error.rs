//! Why a site limit is refused.

use gpupower_base::Milliwatts;
use gpupower_base::process::CommandError;
use gpupower_profiles::Power;
use jiff::Timestamp;

use crate::error::{GpuError, NodeError};

#[derive(Debug, thiserror::Error)]
pub enum LimitError {
    #[error(transparent)]
    Node(#[from] NodeError),
    #[error("cannot reach the limits that may be queued for this node: {0}")]
    QueueUnavailable(CommandError),
    #[error("the limit would end at {0}, which is in the past on this node")]
    AlreadyEnded(Timestamp),
    #[error("this node has {0} limits already; clear some")]
    TooManyLimits(usize),
    #[error("no GPU can be limited: GPU {0}: {1}")]
    NoGpuAnswers(usize, GpuError),
    #[error("a total needs every GPU; give a limit per GPU: GPU {0}: {1}")]
    TotalNeedsEveryGpu(usize, GpuError),
    #[error("{0} is over 100%; a site limit only lowers")]
    OverFullPower(Power),
    #[error("{value} is below the minimum of GPU {index}, which is {min}")]
    BelowMinimum {
        value: String,
        index: u32,
        min: Milliwatts,
    },
    #[error(
        "{value} is above the maximum of GPU {index}, which is {max}; for the whole node add --total"
    )]
    AboveMaximum {
        value: String,
        index: u32,
        max: Milliwatts,
    },
    #[error("a total of {total} is impossible: the boards' minimums add up to {min}")]
    TotalBelowMinimum { total: Milliwatts, min: Milliwatts },
    #[error("a total of {total} is above the boards' maximums, which add up to {max}")]
    TotalAboveMaximum { total: Milliwatts, max: Milliwatts },
}

impl LimitError {
    /// The same request may succeed once the driver or the disk has recovered.
    pub(super) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Node(_) | Self::NoGpuAnswers(..) | Self::TotalNeedsEveryGpu(..)
        )
    }
}
