//! What the hook leaves for the plugin in a job's file.

use std::io;

use gpupower_base::process::ProcessIdentity;
use gpupower_base::store::Store;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct JobNotice {
    /// For the job's output.
    pub lines: Vec<String>,
    pub has_profile: bool,
    /// The lines report a failure, so every node prints its own.
    #[serde(rename = "trouble")]
    pub has_failures: bool,
    /// A required profile is not in effect.
    #[serde(rename = "refused")]
    pub is_refused: bool,
    /// A site prolog runs after the plugin's and may undo it.
    #[serde(rename = "recheck")]
    pub awaits_site_prolog: bool,
    pub locks_clocks: bool,
    pub gpu_freq_def: bool,
    /// The slurmstepd of each running step with a profile of its own.
    #[serde(rename = "steps")]
    pub step_owners: Vec<ProcessIdentity>,
    /// The job's profile is required, so a step must not run if the hook fails.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_required: bool,
}

/// Relative to the state directory.
pub fn get_job_file_name(job: u32) -> String {
    format!("jobs/{job}.json")
}

/// The empty file that the first step to print the notice on this node creates.
pub fn get_announcement_marker(job: u32) -> String {
    format!("jobs/{job}.told")
}

/// The empty file that a step creates before Slurm's `--gpu-freq` code sets its clocks.
pub fn get_gpu_freq_marker(job: u32) -> String {
    format!("jobs/{job}.gpu-freq")
}

impl JobNotice {
    pub fn load(store: &Store, job: u32) -> io::Result<Option<Self>> {
        #[derive(Deserialize)]
        struct JobFile {
            note: JobNotice,
        }
        Ok(store
            .load_partial::<JobFile>(&get_job_file_name(job))?
            .map(|file| file.note))
    }
}
