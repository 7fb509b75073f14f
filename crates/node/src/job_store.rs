//! Loading, saving and locking job files.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use gpupower_accounting::SpoolEntry;
use gpupower_base::store::LockGuard;
use gpupower_base::trust;
use gpupower_protocol::{get_announcement_marker, get_gpu_freq_marker, get_job_file_name};
use serde::{Deserialize, Serialize};

use crate::job::Job;
use crate::node::Node;
use crate::tuning::remove_job_state;

/// The table of ended jobs is one block of 32-bit IDs.
const ENDED_TABLE_LENGTH: u32 = 1024;

/// At its end a job's file is overwritten with its spool entry and then moved to the spool, which
/// takes no free space and can neither lose nor duplicate the record.
#[derive(Serialize, Deserialize)]
#[serde(
    untagged,
    expecting = "the file is neither a complete job nor a spool entry"
)]
pub enum JobFile {
    Finalized {
        #[serde(rename = "parcel")]
        entry: Box<SpoolEntry>,
    },
    Open(Box<Job>),
}

/// The file with the whole node's meter, for a job that has the node to itself.
pub(crate) fn get_meter_file_name(job: u32) -> String {
    format!("jobs/{job}.meter")
}

impl Node {
    pub fn list_job_ids(&self) -> Vec<u32> {
        self.store
            .list("jobs")
            .iter()
            .filter_map(|name| name.parse().ok())
            .collect()
    }

    /// The jobs whose file can be read.
    pub fn load_jobs(&self) -> Vec<Job> {
        self.list_job_ids()
            .into_iter()
            .filter_map(|id| self.load_job(id))
            .collect()
    }

    pub fn has_job(&self, job: u32) -> bool {
        self.store.exists(&get_job_file_name(job))
    }

    pub fn lock_job(&self, job: u32) -> io::Result<LockGuard> {
        self.store
            .lock(&get_job_file_name(job), self.get_lock_deadline())
    }

    pub fn try_lock_job(&self, job: u32) -> Option<LockGuard> {
        self.store.try_lock(&get_job_file_name(job))
    }

    pub fn load_job_file(&self, job: u32) -> io::Result<Option<JobFile>> {
        match self.store.load(&get_job_file_name(job))? {
            Some(JobFile::Open(stored)) if stored.env.id != job => Err(io::Error::other(format!(
                "{} holds job {}",
                get_job_file_name(job),
                stored.env.id
            ))),
            file => Ok(file),
        }
    }

    pub fn load_job(&self, job: u32) -> Option<Job> {
        match self.load_job_file(job) {
            Ok(Some(JobFile::Open(stored))) => Some(*stored),
            _ => None,
        }
    }

    pub fn save_job(&self, job: &mut Job) -> io::Result<()> {
        let mut gpus = job
            .gpus
            .iter()
            .chain(job.open_steps.iter().flat_map(|step| &step.gpus));
        job.notice.locks_clocks = gpus.any(|gpu| {
            gpu.target.max_slowdown.is_some()
                || gpu.target.settings.list_kinds().any(|kind| kind.is_lock())
        });
        job.notice.step_owners = job
            .open_steps
            .iter()
            .filter_map(|step| step.owner)
            .collect();
        self.store.save(&get_job_file_name(job.env.id), job)
    }

    /// For a caller that goes on whether or not the file is written.
    pub fn save_job_or_log(&self, job: &mut Job) {
        if let Err(error) = self.save_job(job) {
            log::error!("job {}: {error}", job.env.id);
        }
    }

    pub fn remove_job(&self, job: u32) {
        self.store.remove(&get_job_file_name(job));
        self.store.remove(&get_announcement_marker(job));
        self.store.remove(&get_meter_file_name(job));
        remove_job_state(&self.store, job);
        self.store.remove(&get_gpu_freq_marker(job));
    }

    /// Moves a file that is not understood out of the way, which also ends the job's claims.
    pub fn quarantine_job(&self, job: u32) {
        match self.store.quarantine(&get_job_file_name(job)) {
            Ok(()) => self.remove_job(job),
            Err(error) => log::error!("job {job}: {error}"),
        }
    }

    /// Notes that a job has ended here, and returns whether that was known. An old entry may be
    /// overwritten; publishing catches the repeats that this misses.
    pub fn mark_job_ended(&self, job: u32) -> bool {
        let (path, offset) = (
            self.store.path("ended"),
            u64::from(job % ENDED_TABLE_LENGTH) * 4,
        );
        let swap_entry = || {
            trust::check_path(&path)?;
            let table = File::options()
                .read(true)
                .write(true)
                .create(true)
                .truncate(false)
                .mode(0o600)
                .open(&path)?;
            let mut previous = [0; 4];
            table.read_at(&mut previous, offset)?;
            table.write_all_at(&job.to_le_bytes(), offset)?;
            io::Result::Ok(u32::from_le_bytes(previous) == job)
        };
        swap_entry().unwrap_or(false)
    }
}
