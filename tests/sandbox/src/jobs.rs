//! Submits jobs and queries their state and accounting rows.

use crate::shell::allocate_temp_path;
use crate::{Cluster, wait_for, wait_until, write_file};
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs;

/// A job's record. Slurm 22.05 stores it in lower case.
pub type Record = BTreeMap<String, String>;

const TIMEOUT_S: u64 = 60;

/// A `job` is an ID, or a text such as `7_2` for a task of an array.
impl Cluster {
    /// Submits as alice. A script without a `#!` line runs under bash.
    #[track_caller]
    pub fn submit_job(&self, args: &str, script: &str) -> u32 {
        self.submit_job_as("alice", args, script)
    }

    #[track_caller]
    pub fn submit_job_as(&self, user: &str, args: &str, script: &str) -> u32 {
        let path = allocate_temp_path();
        let shebang = if script.starts_with("#!") {
            ""
        } else {
            "#!/bin/bash\n"
        };
        write_file(&path, &format!("{shebang}{script}\n"), 0o755);
        let id = self
            .login_shell()
            .user(user)
            .run(&format!("sbatch --parsable {args} {path}"))
            .assert_success();
        id.parse()
            .unwrap_or_else(|_| panic!("sbatch printed {id:?}"))
    }

    /// Submits as alice and waits until the job has left the queue.
    #[track_caller]
    pub fn run_job(&self, args: &str, script: &str) -> u32 {
        let job = self.submit_job(args, script);
        self.wait_until_finished(job);
        job
    }

    /// What the job has written to its default output file so far.
    pub fn read_job_output(&self, job: impl Display) -> String {
        let read = |home| fs::read_to_string(format!("{home}/slurm-{job}.out")).ok();
        ["/home/alice", "/home/bob", "/root"]
            .into_iter()
            .find_map(read)
            .unwrap_or_default()
    }

    /// Waits until the job is running and its nodes' prologs have finished.
    #[track_caller]
    pub fn wait_until_running(&self, job: impl Display) {
        wait_until(&format!("job {job} to run"), TIMEOUT_S, || {
            let state = self
                .run_as_root(&format!("squeue -h -j {job} -o '%T %r'"))
                .stdout;
            state
                .lines()
                .any(|line| line.starts_with("RUNNING") && !line.contains("Prolog"))
        });
    }

    /// Waits until the job has left the queue, which is after its epilogs.
    #[track_caller]
    pub fn wait_until_finished(&self, job: impl Display) {
        wait_until(&format!("job {job} to leave the queue"), TIMEOUT_S, || {
            let queue = self.run_as_root(&format!("squeue -h -j {job} -o %i"));
            queue.success() && queue.stdout.is_empty() || queue.stderr.contains("Invalid job id")
        });
    }

    /// `sacct -X` for the job, with `|` between the fields. It lags behind the queue.
    #[track_caller]
    pub fn query_sacct(&self, job: impl Display, fields: &str) -> String {
        self.run_as_root(&format!("sacct -X -n -P -j {job} -o {fields}"))
            .assert_success()
    }

    /// Waits until sacct shows how the job ended, and returns that state.
    #[track_caller]
    pub fn wait_for_final_state(&self, job: impl Display) -> String {
        wait_for(
            &format!("sacct to show the end of job {job}"),
            TIMEOUT_S,
            || {
                let state = self.query_sacct(&job, "state");
                (!["", "PENDING", "RUNNING", "REQUEUED"].contains(&state.as_str())).then_some(state)
            },
        )
    }

    /// Waits until the job's AdminComment starts with a total, and returns its keys and values.
    #[track_caller]
    pub fn wait_for_record(&self, job: impl Display) -> Record {
        let mut last = String::new();
        let text = wait_for(&format!("the record of job {job}"), TIMEOUT_S, || {
            let comment = self.query_sacct(&job, "admincomment");
            if comment != last {
                eprintln!("AdminComment of job {job}: {comment}");
                last.clone_from(&comment);
            }
            comment.starts_with("gpupower/1").then_some(comment)
        });
        parse_record(&text)
    }
}

/// Parses the `key=value` words of `text`.
pub fn parse_record(text: &str) -> Record {
    let pairs = text
        .split_whitespace()
        .filter_map(|word| word.split_once('='));
    pairs
        .map(|(key, value)| (key.into(), value.into()))
        .collect()
}
