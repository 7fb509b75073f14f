//! Running the hook executable under a timeout.

use std::cell::LazyCell;
use std::env;
use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use gpupower_base::cgroup::run_outside_job_cgroups;
use gpupower_base::process::{ChildProcess, CommandError};
use gpupower_base::store::Store;
use gpupower_config::Config;
use gpupower_profiles::ConfigPath;

use crate::message::{Outcome, Request, Response};
use crate::notice::get_job_file_name;

pub const PROGRAM: &str = "gpupower-hook";

/// The hook keeps its own deadline. This much later it counts as hung.
const GRACE_PERIOD: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    /// It could not be started, crashed or timed out.
    #[error(transparent)]
    Process(#[from] CommandError),
    #[error("{PROGRAM}: exited without a valid response")]
    NoResponse,
    #[error("{PROGRAM}: {0}")]
    Failed(String),
}

impl HookError {
    pub fn is_timeout(&self) -> bool {
        matches!(self, Self::Process(error) if error.timed_out)
    }
}

#[derive(Clone, Debug)]
pub struct Hook {
    pub program: PathBuf,
    pub config: ConfigPath,
}

impl Hook {
    /// The hook is installed in the directory of the plugin.
    pub fn from_sibling(file: &Path, config: ConfigPath) -> Self {
        let file = file.canonicalize().unwrap_or_else(|_| file.to_owned());
        Self {
            program: file.with_file_name(PROGRAM),
            config,
        }
    }

    /// The program with its `--config` argument.
    pub fn build_command(&self) -> Command {
        let mut command = Command::new(&self.program);
        if let Some(config) = &self.config.0 {
            command
                .arg("--config")
                .arg(std::path::absolute(config).unwrap_or(config.clone()));
        }
        command
    }

    pub fn build_request_command(&self, request: &Request) -> Command {
        let mut command = self.build_command();
        command
            .arg("--request")
            .arg(serde_json::to_string(request).expect("a request is plain data"));
        // Slurm kills a prolog's process group when it returns, and the hook may still be running.
        command.stdin(Stdio::null()).process_group(0);
        command
    }

    /// The time that a hook gets for its response under `config`.
    pub fn get_timeout(config: &Config) -> Duration {
        config.deadline() + GRACE_PERIOD
    }

    /// Runs a command from `build_request_command` until it exits.
    pub fn run_command(command: &mut Command, timeout: Duration) -> Result<Response, HookError> {
        let (response, mut child) = read_response(command, || timeout)?;
        child.wait()?;
        Ok(response)
    }

    /// Runs a prolog or epilog. Slurm drains the node when one fails, so this returns false only
    /// for a GPU that is left changed, when the hook could not drain with a better reason.
    /// It returns at the response, so that Slurm does not wait for the hook's slow reads and exit.
    pub fn supervise(&self, request: &Request, log_error: impl Fn(&str)) -> bool {
        let has_gpus = env::var_os("SLURM_JOB_GPUS").is_some_and(|gpus| !gpus.is_empty());
        if !has_gpus && *request == Request::Prolog {
            return true;
        }
        // Lazy, so that it is parsed while the hook starts.
        let config = LazyCell::new(|| Config::load_or_fall_back(&self.config).0);
        // A repeated kill request brings an epilog with no GPUs in its environment.
        let job = env::var("SLURM_JOB_ID").ok().and_then(|id| id.parse().ok());
        if !has_gpus
            && !job.is_some_and(|job| {
                Store::open_read_only(&config.state_dir).exists(&get_job_file_name(job))
            })
        {
            return true;
        }
        let run = |request| {
            let result = read_response(&mut self.build_request_command(request), || {
                Self::get_timeout(&config)
            });
            let (response, child) = result.inspect_err(|error| log_error(&error.to_string()))?;
            child.release();
            Ok::<_, HookError>(response.outcome)
        };
        // Both hooks are idempotent, so one that was killed gets a second attempt.
        let mut result = run(request).or_else(|error| {
            if error.is_timeout() {
                Err(error)
            } else {
                run(request)
            }
        });
        if result.is_err() && *request == Request::Epilog {
            result = run(&Request::Abandon);
        }
        !matches!(result, Ok(Outcome::NeedsDrain))
    }
}

/// Reads up to the next response, which is one line of JSON. A GPU library may print other lines.
pub fn scan_for_response(output: impl BufRead) -> io::Result<Option<Response>> {
    for line in output.split(b'\n') {
        if let Ok(response) = serde_json::from_slice(&line?) {
            return Ok(Some(response));
        }
    }
    Ok(None)
}

fn read_response(
    command: &mut Command,
    get_timeout: impl FnOnce() -> Duration,
) -> Result<(Response, ChildProcess), HookError> {
    let mut child = run_outside_job_cgroups(|| ChildProcess::spawn(command, None))?;
    child.set_timeout(get_timeout());
    match scan_for_response(BufReader::new(&mut child)).map_err(|error| child.error(&error))? {
        Some(response) if response.outcome == Outcome::Failed => {
            Err(HookError::Failed(response.join_messages()))
        }
        Some(response) => Ok((response, child)),
        None => {
            child.finish()?;
            Err(HookError::NoResponse)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run_script(script: &str) -> Result<Outcome, String> {
        let result = Hook::run_command(
            Command::new("sh").args(["-c", script]),
            Duration::from_secs(30),
        );
        result
            .map(|response| response.outcome)
            .map_err(|error| error.to_string())
    }

    #[test]
    fn only_a_valid_response_is_a_success() {
        assert_eq!(
            run_script(r#"echo warning; echo '{"outcome":"refused","messages":[]}'"#),
            Ok(Outcome::Refused)
        );
        for (script, cause) in [
            ("true", "without a valid response"),
            (
                r#"echo '{"outcome":"success","mess'"#,
                "without a valid response",
            ),
            ("kill -KILL $$", "SIGKILL"),
            (
                r#"echo '{"outcome":"failed","messages":[{"text":"disk full","is_failure":true}]}'"#,
                "disk full",
            ),
        ] {
            let error = run_script(script).unwrap_err();
            assert!(error.contains(cause), "{script}: {error}");
        }
    }
}
