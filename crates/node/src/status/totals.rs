//! Watts summed over GPUs and nodes.

use std::iter::Sum;

use serde::{Deserialize, Serialize};

use super::model::GpuState;

/// A sum is `None` where no GPU has reported the value. The field names are the JSON keys.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PowerTotals {
    pub gpu_count: usize,
    /// The GPUs that one of the sums lacks.
    pub unread_gpu_count: usize,
    pub power_w: Option<f64>,
    pub enforced_limit_w: Option<f64>,
    pub default_limit_w: Option<f64>,
}

impl From<&GpuState> for PowerTotals {
    fn from(gpu: &GpuState) -> Self {
        let enforced_limit_w = gpu.enforced_limit_w.or(gpu.limit_w);
        let values = [gpu.power_w, enforced_limit_w, gpu.default_limit_w];
        Self {
            gpu_count: 1,
            unread_gpu_count: usize::from(values.contains(&None)),
            power_w: gpu.power_w,
            enforced_limit_w,
            default_limit_w: gpu.default_limit_w,
        }
    }
}

impl Sum for PowerTotals {
    fn sum<I: Iterator<Item = Self>>(totals: I) -> Self {
        let add = |a: Option<f64>, b| a.into_iter().chain(b).reduce(|a, b| a + b);
        totals.fold(Self::default(), |a, b| Self {
            gpu_count: a.gpu_count + b.gpu_count,
            unread_gpu_count: a.unread_gpu_count + b.unread_gpu_count,
            power_w: add(a.power_w, b.power_w),
            enforced_limit_w: add(a.enforced_limit_w, b.enforced_limit_w),
            default_limit_w: add(a.default_limit_w, b.default_limit_w),
        })
    }
}
