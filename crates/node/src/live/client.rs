//! Asking agents for a running job's usage.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use gpupower_base::process::{ChildProcess, CommandError};
use gpupower_slurm::{Slurm, hostlist};

use super::message::{JobRequest, NodeUsage, get_request_socket, get_socket_directory};

/// The hidden subcommand of `gpupower` that prints `query_local_usage` as one line of JSON.
pub const NODE_USAGE_COMMAND: &str = "node-usage";

const AGENT_TIMEOUT: Duration = Duration::from_secs(35);
const STEP_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum LiveError {
    #[error("the agent on this node does not answer: {0}")]
    AgentUnreachable(#[from] io::Error),
    /// In the agent's words.
    #[error("{0}")]
    Rejected(String),
    #[error(transparent)]
    Slurm(#[from] CommandError),
    #[error("job {0} is not running")]
    NotRunning(String),
    #[error("{id} names {count} running jobs; give one array task or component, like {example}")]
    Ambiguous {
        id: String,
        count: usize,
        example: String,
    },
}

/// Where a host runs one slurmd, its socket is the only one.
fn find_request_socket() -> io::Result<PathBuf> {
    if let Ok(node) = env::var("SLURMD_NODENAME") {
        return Ok(get_request_socket(&node));
    }
    let mut paths = fs::read_dir(get_socket_directory())?
        .flatten()
        .map(|entry| entry.path());
    paths
        .find(|path| {
            path.extension()
                .is_some_and(|extension| extension == "sock")
        })
        .ok_or(io::ErrorKind::NotFound.into())
}

/// The usage on this node of the job with this raw ID. It makes no call to Slurm.
pub fn query_local_usage(job: u32) -> Result<NodeUsage, LiveError> {
    let payload = serde_json::to_vec(&JobRequest::Measure { job }).map_err(io::Error::from)?;
    let header = [nix::unistd::geteuid().as_raw(), payload.len() as u32].map(u32::to_be_bytes);
    let mut stream = UnixStream::connect(find_request_socket()?)?;
    stream.set_read_timeout(Some(AGENT_TIMEOUT))?;
    stream.write_all(&[header.as_flattened(), &payload].concat())?;
    let mut json = Vec::new();
    stream.read_to_end(&mut json)?;
    serde_json::from_slice::<Result<NodeUsage, String>>(&json)
        .map_err(io::Error::from)?
        .map_err(LiveError::Rejected)
}

/// The usage on each node of `node_list` that answers. A login node cannot receive a message from
/// slurmd, so the answers return as the output of one overlapping step.
pub fn query_job_usage(
    slurm: &Slurm,
    job: u32,
    owner: &str,
    node_list: &str,
) -> Result<Vec<NodeUsage>, LiveError> {
    let node_count = hostlist::expand(node_list).map_or(1, |nodes| nodes.len());
    if node_count == 1
        && let Ok(usage) = query_local_usage(job)
    {
        return Ok(vec![usage]);
    }
    let mut command = slurm.command("srun");
    // Inside a job these describe the caller's own step.
    for (name, _) in env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if [&b"SLURM_"[..], b"SRUN_", b"_SLURM"]
            .iter()
            .any(|prefix| bytes.starts_with(prefix))
            && !bytes.starts_with(b"SLURM_CONF")
        {
            command.env_remove(name);
        }
    }
    // slurmctld lets only the job's owner create a step, so root runs srun as that user, and
    // without its own environment.
    if nix::unistd::geteuid().is_root()
        && let Ok(Some(user)) = nix::unistd::User::from_name(owner)
    {
        for (name, _) in env::vars_os() {
            if name != "PATH" && !name.as_encoded_bytes().starts_with(b"SLURM_CONF") {
                command.env_remove(name);
            }
        }
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        command.current_dir("/");
    }
    command.args([
        format!("--jobid={job}"),
        format!("--nodes={node_count}"),
        format!("--ntasks={node_count}"),
    ]);
    command.args([
        "--overlap",
        "--ntasks-per-node=1",
        "--gres=none",
        "--mpi=none",
        "--cpu-bind=none",
        "--kill-on-bad-exit=0",
    ]);
    command.args(["--immediate=10", "--chdir=/", "--job-name=gpupower"]);
    command
        .arg(env::current_exe()?)
        .args([NODE_USAGE_COMMAND, &job.to_string()]);
    let mut step = ChildProcess::spawn(&mut command, Some(STEP_TIMEOUT))?;
    let (status, output) = step.wait()?;
    let usages: Vec<NodeUsage> = output
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect();
    if usages.is_empty() {
        Err(step.failure(status).into())
    } else {
        Ok(usages)
    }
}
