//! A job's file: all that its epilog needs, so the epilog trusts nothing in its environment.

use gpupower_accounting::{StepUsage, UsageSegment};
use gpupower_base::process::ProcessIdentity;
use gpupower_base::time::{get_current_time, get_uptime_ms};
use gpupower_base::{GpuSettings, Millijoules, Milliwatts, Status, Target};
use gpupower_control::Reading;
use gpupower_device::GpuRef;
use gpupower_protocol::JobNotice;
use gpupower_slurm::{JobEnv, Slurm};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::node::Node;

/// Later steps are summed into the last entry, which keeps a node record under 16 KiB.
const MAX_STEPS: usize = 100;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Job {
    pub env: JobEnv,
    pub slurm: Slurm,
    #[serde(rename = "boot")]
    pub boot_id: String,
    #[serde(
        rename = "started",
        with = "jiff::fmt::serde::timestamp::millisecond::required"
    )]
    pub start_time: Timestamp,
    /// A job ends in the mode that it began in.
    #[serde(rename = "enforcing")]
    pub is_enforcing: bool,
    #[serde(rename = "prolog_done")]
    pub is_prolog_done: bool,
    /// It has ended, so whoever finds the file unlocked may finalize it.
    #[serde(rename = "ending")]
    pub is_ending: bool,
    /// The cluster has no slurmdbd, so the node record goes to syslog alone.
    #[serde(rename = "unaccounted")]
    pub lacks_slurmdbd: bool,
    /// `PrologFlags=RunInJob`.
    pub runs_in_job: bool,
    pub requeues_on_exit: bool,
    pub requested: Option<String>,
    #[serde(rename = "required")]
    pub is_required: bool,
    /// What the job runs under, if any GPU got it or part of it.
    pub profile: Option<String>,
    /// Arbitrations, for the job's output.
    pub remarks: Vec<String>,
    pub failures: Vec<String>,
    pub status: Status,
    pub gpus: Vec<JobGpu>,
    pub open_steps: Vec<OpenStep>,
    pub steps: Vec<StepUsage>,
    #[serde(rename = "note")]
    pub notice: JobNotice,
    /// The node's uptime when the job was last known to be running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_seen_uptime_ms: Option<u64>,
    /// The name of its first GPU's board.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// The usage under profiles that `gpupower update` has replaced.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub segments: Vec<UsageSegment>,
    /// `None` without admission.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub license: Option<JobLicense>,
}

/// What a job's license covers on this node.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct JobLicense {
    /// The power above its minimum limit for each GPU. `None` until slurmctld has answered.
    pub share: Option<Milliwatts>,
    pub confirmed_uptime_ms: u64,
    /// slurmctld has not confirmed it within the lease.
    pub is_expired: bool,
}

impl JobLicense {
    pub fn get_valid_share(self) -> Milliwatts {
        self.share.filter(|_| !self.is_expired).unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobGpu {
    /// Slurm's number.
    pub id: u32,
    /// Slurm's number for the second die of an MI250X.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub second_die_id: Option<u32>,
    /// `None` for a GPU that is shared or could not be identified.
    #[serde(deserialize_with = "Option::deserialize")]
    pub gpu: Option<GpuRef>,
    pub target: Target,
    pub start: Option<Reading>,
    #[serde(rename = "in_force")]
    pub effective: GpuSettings,
    pub status: Status,
    /// Set once the GPU is released, so that a job can be finalized one GPU at a time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<GpuEnd>,
}

/// What was read when a job or a step released a GPU.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GpuEnd {
    pub reading: Reading,
    pub celsius: Option<u32>,
    /// The board's maximum power limit.
    pub max_limit: Option<Milliwatts>,
    /// The lowest site limit that held the GPU down.
    pub site_limit: Option<Milliwatts>,
    /// For how long site limits held it down.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limited_ms: Option<u64>,
}

/// A running step with a profile of its own.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenStep {
    pub id: u32,
    pub profile: String,
    pub owner: Option<ProcessIdentity>,
    pub gpus: Vec<JobGpu>,
    /// The job's whole-node energy at the step's start, if the step has all of the job's GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub start_node_energy: Option<Millijoules>,
}

impl JobGpu {
    /// Pairs each GPU that is held whole with its reference, for `Node::run_on_gpus`.
    pub fn select_whole<'a>(
        gpus: impl IntoIterator<Item = &'a mut Self>,
    ) -> impl Iterator<Item = (GpuRef, &'a mut Self)> {
        gpus.into_iter()
            .filter_map(|job_gpu| Some((job_gpu.gpu.clone()?, job_gpu)))
    }
}

impl Job {
    pub fn new(node: &Node, env: JobEnv) -> Self {
        Self {
            env,
            slurm: Slurm::from_daemon(node.config.slurm_bin_dir.as_deref()),
            boot_id: node.store.boot_id.clone(),
            start_time: get_current_time(),
            is_enforcing: node.is_enforcing(),
            last_seen_uptime_ms: Some(get_uptime_ms()),
            ..Self::default()
        }
    }

    pub fn get_license_share(&self) -> Option<Milliwatts> {
        self.license.map(JobLicense::get_valid_share)
    }

    pub fn holds_gpu(&self, uuid: &str) -> bool {
        self.gpus
            .iter()
            .filter_map(|job_gpu| job_gpu.gpu.as_ref())
            .any(|gpu| gpu.uuid == uuid)
    }

    pub fn add_step(&mut self, step: StepUsage) {
        let Some(overflow) = self.steps.get_mut(MAX_STEPS) else {
            return self.steps.push(step);
        };
        overflow.count += 1;
        overflow.duration_ms += step.duration_ms;
        overflow.gpus = overflow.gpus.max(step.gpus);
        overflow.energy = overflow
            .energy
            .into_iter()
            .chain(step.energy)
            .reduce(|a, b| [a, b].into_iter().sum());
        overflow.node_energy = [overflow.node_energy, step.node_energy].into_iter().sum();
        overflow.status |= step.status;
        if (&overflow.profile, overflow.effective) != (&step.profile, step.effective) {
            (overflow.profile, overflow.effective) = ("various".to_owned(), GpuSettings::default());
        }
    }
}
