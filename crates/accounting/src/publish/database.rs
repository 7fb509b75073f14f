//! The publisher's queries to slurmdbd and slurmctld.

use std::path::PathBuf;
use std::time::Duration;

use gpupower_base::process::CommandError;
use gpupower_slurm::{
    FieldWrite, JobEdit, MAX_CLOCK_SKEW_SECONDS, NodeConf, Release, Row, Slurm, get_current_user,
};

use super::message::get_socket_directory;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(20);
/// The controller is asked only for hints, so it is not waited for.
const CONTROLLER_TIMEOUT: Duration = Duration::from_secs(2);

/// Facts that change only with Slurm's installation, read once for many queries.
pub(super) struct Database {
    slurm: Slurm,
    pub release: Release,
    /// The users whose writes to the transaction log are believed.
    trusted_actors: Vec<String>,
    script_path: PathBuf,
}

impl Database {
    pub fn open(slurm: &Slurm, local_node: &str) -> Result<Self, CommandError> {
        let slurm = slurm.with_timeout(COMMAND_TIMEOUT);
        let conf = NodeConf::read(&slurm.find_conf_path(), "").unwrap_or_default();
        let actors = [
            Some("root".to_owned()),
            Some(get_current_user().0),
            conf.slurm_user,
        ];
        let actors = actors.into_iter().flatten().filter(|name| !name.is_empty());
        Ok(Self {
            release: slurm.release()?,
            trusted_actors: actors.collect(),
            script_path: get_socket_directory().join(format!("{local_node}.sacctmgr")),
            slurm,
        })
    }

    pub fn modify_jobs(&self, edits: &[JobEdit]) -> Result<(), CommandError> {
        self.slurm.modify_jobs(edits, &self.script_path)
    }

    /// Runs both commands that publishing needs.
    pub fn test_connection(&self) -> Result<(), CommandError> {
        self.slurm
            .stream_job_fields(&["--jobs=1".to_owned()], &["JobIDRaw"], |_| {})?;
        let arguments = ["--noheader", "show", "cluster", "format=cluster"];
        self.slurm.run_command("sacctmgr", &arguments).map(drop)
    }

    /// The rows of `jobs`, and the other rows that a write to one of them would select.
    pub fn list_job_rows(&self, jobs: &[u32]) -> Result<Vec<Row>, CommandError> {
        let mut ids: Vec<String> = jobs.iter().map(u32::to_string).collect();
        let list_rows = |ids: &[String]| {
            let filter = format!("--jobs={}", ids.join(","));
            self.slurm.list_rows(&[filter], self.release)
        };
        let rows = list_rows(&ids)?;
        // After a reuse of IDs, `7_2` can also name an earlier job with another raw ID.
        let members = rows
            .iter()
            .filter(|row| jobs.contains(&row.raw_id) && row.sluid.is_none());
        let members = members.filter(|row| row.id.contains(['_', '+']) && !row.id.contains('['));
        ids.extend(members.map(|row| row.id.clone()));
        if ids.len() == jobs.len() {
            Ok(rows)
        } else {
            list_rows(&ids)
        }
    }

    /// The rows of the jobs that ran on `node` in the last week.
    pub fn list_recent_rows(&self, node: &str) -> Result<Vec<Row>, CommandError> {
        let filter = [
            "--allusers",
            "--starttime=now-7days",
            &format!("--nodelist={node}"),
        ];
        self.slurm
            .list_rows(&filter.map(str::to_owned), self.release)
    }

    /// `since` is on the controller's clock, which `allow_skew` lets differ from slurmdbd's.
    pub fn list_writes(
        &self,
        rows: &[&Row],
        since: i64,
        allow_skew: bool,
    ) -> Result<Vec<FieldWrite>, CommandError> {
        let margin = if allow_skew {
            MAX_CLOCK_SKEW_SECONDS
        } else {
            0
        };
        self.slurm
            .list_field_writes(rows, since - margin, &self.trusted_actors)
    }

    /// A controller that does not answer sends nothing to slurmdbd either.
    pub fn has_controller_backlog(&self) -> bool {
        let backlog = self
            .slurm
            .with_timeout(CONTROLLER_TIMEOUT)
            .get_accounting_backlog();
        backlog.is_ok_and(|message_count| message_count > 0)
    }

    /// True unless the controller answers that `job` does not hold `node`.
    pub fn may_be_running(&self, job: u32, node: &str) -> bool {
        let jobs = self
            .slurm
            .with_timeout(CONTROLLER_TIMEOUT)
            .list_jobs_on_node(node);
        !jobs.is_ok_and(|jobs| !jobs.contains(&job))
    }
}
