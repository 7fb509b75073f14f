//! What `status`, `check` and `metrics` report. The field names are the JSON keys.

use gpupower_base::{ClockRange, WorkloadProfileSet};
use gpupower_slurm::gres::GpuInfo;
use serde::{Deserialize, Serialize};

use super::limits::LimitState;
use crate::tuning::TuningStatus;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    pub node: String,
    pub mode: String,
    pub driver: Option<String>,
    /// Why no GPU could be listed.
    pub error: Option<String>,
    pub config_error: Option<String>,
    /// The lowest of the active limits.
    pub site_limit: Option<LimitState>,
    /// The active limits from the lowest, and then the coming ones by their start.
    pub site_limits: Vec<LimitState>,
    /// An open window's limit, where it is lower than `site_limit`.
    pub window_limit: Option<String>,
    pub site_limit_error: Option<String>,
    /// The time windows that are open.
    pub windows: Vec<String>,
    /// The host that coordinates the budget which the node is under.
    pub budget_coordinator: Option<String>,
    pub spool_parts: usize,
    /// Why the journal, which only root can read, is missing from this snapshot.
    pub state_error: Option<String>,
    /// False when slurmd runs without the plugin that it had loaded before.
    pub plugin_loaded: Option<bool>,
    pub agent_running: bool,
    /// Of the job that has the node to itself.
    pub node_energy: Option<JobNodeEnergy>,
    /// The node's GPUs that a job's device filter hides from this process.
    pub hidden_gpus: Vec<GpuInfo>,
    pub gpus: Vec<GpuState>,
}

/// `None` is unknown or not supported.
#[derive(Default, Serialize, Deserialize)]
pub struct GpuState {
    pub index: u32,
    pub error: Option<String>,
    pub uuid: Option<String>,
    pub minor: Option<u32>,
    pub name: Option<String>,
    pub bus_id: Option<String>,
    pub persistence: Option<bool>,
    pub mig_instances: Option<u32>,
    pub owner: Option<Owner>,
    /// What the GPU is restored to.
    pub baseline_limit_w: Option<f64>,
    pub baseline_wpps: Option<WorkloadProfileSet>,
    /// What its owner's profile requests.
    pub requested: Option<RequestedSettings>,
    /// The online controller, while the owner's profile has `max_slowdown`.
    pub tuning: Option<TuningStatus>,
    pub site_limit_w: Option<f64>,
    /// The limit that software has set; `enforced_limit_w` includes the BMC's too.
    pub limit_w: Option<f64>,
    pub enforced_limit_w: Option<f64>,
    pub min_limit_w: Option<f64>,
    pub default_limit_w: Option<f64>,
    pub max_limit_w: Option<f64>,
    /// gpupower's own locks, as the driver cannot read one back.
    pub gpu_clock_lock_mhz: Option<ClockRange>,
    pub memory_clock_lock_mhz: Option<u32>,
    pub wpps: Option<WorkloadProfileState>,
    pub clock_mhz: Option<u32>,
    pub max_clock_mhz: Option<u32>,
    pub memory_clocks_mhz: Option<Vec<u32>>,
    pub power_w: Option<f64>,
    pub energy_mj: Option<u64>,
    pub temperature_c: Option<u32>,
    pub throttle_reasons: Option<Vec<String>>,
    pub throttled_s: ThrottleSeconds,
    /// How the GPU differs from what it should be.
    pub drift: Vec<String>,
}

/// Since the job's start. The CPU and memory energy are parts of the node's.
#[derive(Clone, Serialize, Deserialize)]
pub struct JobNodeEnergy {
    pub job: u32,
    pub node_energy_j: Option<u64>,
    pub node_energy_source: Option<String>,
    pub cpu_energy_j: Option<u64>,
    pub memory_energy_j: Option<u64>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Owner {
    pub job: u32,
    pub step: Option<u32>,
    pub user: String,
    pub profile: String,
}

#[derive(Serialize, Deserialize)]
pub struct RequestedSettings {
    pub limit_w: Option<f64>,
    pub gpu_clock_mhz: Option<ClockRange>,
    pub memory_clock_mhz: Option<u32>,
    pub wpps: WorkloadProfileSet,
}

#[derive(Serialize, Deserialize)]
pub struct WorkloadProfileState {
    pub supported: WorkloadProfileSet,
    pub requested: WorkloadProfileSet,
    pub enforced: WorkloadProfileSet,
}

/// Since the driver was loaded.
#[derive(Default, Serialize, Deserialize)]
pub struct ThrottleSeconds {
    pub power_cap: Option<f64>,
    pub thermal: Option<f64>,
    pub power_brake: Option<f64>,
}
