//! The result of an action on one node.

use std::time::Duration;

use gpupower_base::PowerRange;
use serde::Serialize;

use crate::limit::Limit;

#[derive(Clone, Debug, Default, Serialize)]
pub struct NodeReport {
    pub node: String,
    pub address: String,
    /// Every GPU was read back with `limits` in effect. In a dry run: the action would be accepted.
    pub confirmed: bool,
    /// Active and coming.
    pub limits: Vec<Limit>,
    pub gpus: Vec<GpuReport>,
    pub failures: Vec<String>,
    /// This host attempts the action again in the background.
    pub retrying: bool,
    /// The minimum time until the next attempt, for a failure that one can fix.
    #[serde(skip)]
    pub retry_delay: Option<Duration>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct GpuReport {
    /// The BMC's name for the slot, such as `GPU_0`.
    pub id: String,
    pub uuid: Option<String>,
    #[serde(skip)]
    pub range: Option<PowerRange>,
    /// The lowest of the active limits.
    pub site_limit_w: Option<u32>,
    /// The BMC's lowest request that is not this host's, if it reports one below the default.
    pub other_request_w: Option<u32>,
    /// The enforced limit, which includes in-band limits.
    pub limit_w: Option<u32>,
    /// The enforced ones. Only `show` and an action with workload profiles read them.
    pub workload_profiles: Option<Vec<String>>,
}
