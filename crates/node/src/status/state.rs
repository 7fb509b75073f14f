//! The part of the state directory that describes jobs. Only its owner can read it, so other
//! users get it from the agent, without what squeue would hide from them.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use gpupower_control::JournalEntry;
use gpupower_profiles::Profile;
use gpupower_slurm::conf::Reader;
use serde::{Deserialize, Serialize};

use super::model::{JobNodeEnergy, Owner};
use crate::job::Job;
use crate::lifecycle::read_node_energy;
use crate::node::Node;
use crate::recovery::is_unclaimed;
use crate::tuning::{TuningStatus, read_gpu_status};
use crate::wake::STATUS_SOCKET;
use gpupower_base::Millijoules;

const AGENT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default, Serialize, Deserialize)]
pub struct NodeState {
    /// By UUID.
    pub gpus: BTreeMap<String, GpuRecord>,
    pub spool_length: usize,
    pub node_energy: Option<JobNodeEnergy>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct GpuRecord {
    pub entry: JournalEntry,
    pub is_claimed: bool,
    pub owner: Option<Owner>,
    pub tuning: Option<TuningStatus>,
}

/// Whether slurm.conf has `PrivateData=jobs`. One that cannot be read counts as having it.
pub(crate) fn hides_other_users_jobs(slurm_conf: &Path) -> bool {
    let mut is_private = false;
    let result =
        Reader::new(slurm_conf.parent().unwrap_or(slurm_conf)).read(slurm_conf, &mut |line| {
            let value = line
                .get("PrivateData")
                .unwrap_or_default()
                .to_ascii_lowercase();
            is_private |= value.contains("job") || value.contains("all");
        });
    is_private || result.is_err()
}

fn describe_owner(job: &Job, entry: &JournalEntry) -> Owner {
    let step = entry.find_active_claim().and_then(|claim| claim.step);
    let step = job.open_steps.iter().find(|open| Some(open.id) == step);
    let profile = step.map(|step| &step.profile).or(job.profile.as_ref());
    Owner {
        job: job.env.id,
        step: step.map(|step| step.id),
        profile: profile.map_or(Profile::NONE, String::as_str).to_owned(),
        user: job.env.user.clone(),
    }
}

fn describe_node_energy(node: &Node, job: &Job) -> Option<JobNodeEnergy> {
    let energy = read_node_energy(node, job)?;
    Some(JobNodeEnergy {
        job: job.env.id,
        node_energy_j: energy.total.map(Millijoules::joules),
        node_energy_source: energy.source,
        cpu_energy_j: energy.cpu.map(Millijoules::joules),
        memory_energy_j: energy.memory.map(Millijoules::joules),
    })
}

impl NodeState {
    /// From the files. With `viewer`, the ID of another user, only what that user may see.
    pub fn load(node: &Node, viewer: Option<u32>) -> Self {
        let to_record = |entry: JournalEntry| {
            (
                entry.gpu.uuid.clone(),
                GpuRecord {
                    is_claimed: !is_unclaimed(node, &entry),
                    tuning: read_gpu_status(&node.store, &entry),
                    entry,
                    owner: None,
                },
            )
        };
        let mut gpus: BTreeMap<_, _> = JournalEntry::load_all(&node.store)
            .into_iter()
            .map(to_record)
            .collect();
        // From the jobs' files, since a job that is only measured has no claim. The newest wins.
        let mut jobs = node.load_jobs();
        jobs.retain(|job| job.boot_id == node.store.boot_id);
        jobs.sort_by_key(|job| job.start_time);
        let mut node_energy = None;
        for job in &jobs {
            let is_visible = viewer.is_none_or(|uid| {
                uid == job.env.uid || !hides_other_users_jobs(&job.slurm.find_conf_path())
            });
            if is_visible && !job.is_ending {
                node_energy = describe_node_energy(node, job).or(node_energy);
            }
            for gpu in job.gpus.iter().filter_map(|gpu| gpu.gpu.as_ref()) {
                let record = gpus.entry(gpu.uuid.clone()).or_default();
                record.tuning.take_if(|_| !is_visible);
                record.owner = is_visible.then(|| describe_owner(job, &record.entry));
            }
        }
        for claim in gpus
            .values_mut()
            .filter(|_| viewer.is_some())
            .flat_map(|record| &mut record.entry.claims)
        {
            claim.job = 0;
        }
        Self {
            gpus,
            node_energy,
            spool_length: node.get_spool().list_entries().len(),
        }
    }

    /// From the files where this process may read them, and otherwise from the agent.
    pub fn fetch(node: &Node) -> io::Result<Self> {
        let is_denied = |name: &&str| {
            node.store
                .path(name)
                .read_dir()
                .is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
        };
        if !["jobs", "spool", &node.store.boot_id].iter().any(is_denied) {
            return Ok(Self::load(node, None));
        }
        let mut stream = UnixStream::connect(node.store.path(STATUS_SOCKET))?;
        stream.set_read_timeout(Some(AGENT_TIMEOUT))?;
        let mut json = Vec::new();
        stream.read_to_end(&mut json)?;
        Ok(serde_json::from_slice(&json)?)
    }

    pub fn get_record(&self, uuid: &str) -> GpuRecord {
        self.gpus.get(uuid).cloned().unwrap_or_default()
    }
}
