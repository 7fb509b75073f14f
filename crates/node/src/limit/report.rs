//! A node's answer to a limit action.

use gpupower_control::ControlError;
use serde::{Deserialize, Serialize};

use crate::status::{LimitState, Snapshot};

/// For a person, or for the command on another host. The field names are the JSON keys.
#[derive(Serialize, Deserialize)]
pub struct LimitReport {
    pub node: String,
    pub action: String,
    pub dry_run: bool,
    /// The action has taken effect on every GPU. In a dry run: the value suits every GPU.
    pub confirmed: bool,
    /// The lowest of the active limits.
    pub limit: Option<LimitState>,
    /// The active limits from the lowest, and then the coming ones by their start.
    pub limits: Vec<LimitState>,
    /// An open window's limit, where it is lower than `limit`.
    pub window_limit: Option<String>,
    pub windows: Vec<String>,
    pub gpus: Vec<GpuLimitReport>,
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct GpuLimitReport {
    pub index: u32,
    pub uuid: Option<String>,
    pub job: Option<u32>,
    /// The lowest of the limits, open windows, and limits that the GPU is still ramping up from.
    pub site_limit_w: Option<f64>,
    pub limit_w: Option<f64>,
}

/// Adds what keeps the GPUs from being under their limits to `failures`.
pub(super) fn add_read_back_failures(
    snapshot: &Snapshot,
    is_enforcing: bool,
    failures: &mut Vec<String>,
) {
    failures.extend(snapshot.site_limit_error.clone());
    if !snapshot.site_limits.is_empty() && !is_enforcing {
        failures.push(format!("mode \"{}\" applies no limit", snapshot.mode));
    }
    if snapshot.site_limit.is_none() && snapshot.window_limit.is_none() {
        return;
    }
    failures.extend(snapshot.error.clone());
    for gpu in &snapshot.gpus {
        let reason = match (&gpu.error, gpu.limit_w, gpu.site_limit_w) {
            (Some(error), ..) => error.clone(),
            (_, None, _) => ControlError::PowerLimitUnsupported.to_string(),
            (_, Some(limit), Some(ceiling)) if limit > ceiling => {
                format!("it is at {limit} W, above the site limit of {ceiling} W")
            }
            _ => continue,
        };
        let prefix = format!("GPU {}: ", gpu.index);
        if !failures.iter().any(|failure| failure.starts_with(&prefix)) {
            failures.push(prefix + &reason);
        }
    }
}
