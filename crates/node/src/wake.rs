//! Waking the agent, and starting it if it is gone. Neither ever blocks a hook.

use std::env;
use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixDatagram;

use gpupower_base::cgroup::is_in_job_cgroup;
use gpupower_base::process;
use gpupower_base::store::{Store, compute_stable_hash};
use gpupower_config::{Config, Mode};
use serde::{Deserialize, Serialize};

use crate::node::Node;
use crate::systemd::try_start_unit;

/// A datagram socket that only the state directory's owner can write to.
pub(crate) const WAKE_SOCKET: &str = "agent.sock";

/// The agent writes a `NodeState` to whoever connects, and reads nothing.
pub(crate) const STATUS_SOCKET: &str = "status.sock";

const UNIT_NAME: &str = "gpupower-agent";

const UNIT_OPTIONS: [&str; 5] = [
    "--description=gpupower node agent",
    "--property=Restart=always",
    "--property=RestartSec=2",
    // The agent exits with 0 when gpupower has been removed.
    "--property=RestartPreventExitStatus=0",
    "--property=StartLimitIntervalSec=0",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum WakeReason {
    /// A claim, a limit or the spool has changed.
    StateChanged,
    JobStarted,
    /// The sender could not finish its work on some GPU.
    RepairNeeded,
}

/// Other users may not connect to the wake socket, so they try the status socket.
pub fn is_agent_running(store: &Store) -> bool {
    let can_wake =
        UnixDatagram::unbound().and_then(|socket| socket.connect(store.path(WAKE_SOCKET)));
    match can_wake {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            std::os::unix::net::UnixStream::connect(store.path(STATUS_SOCKET)).is_ok()
        }
        result => result.is_ok(),
    }
}

pub fn wake_agent(node: &Node, reason: WakeReason) {
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to(&serde_json::to_vec(&reason)?, node.store.path(WAKE_SOCKET))
    };
    // A full queue means that the agent is busy or hung, but there. A new one repairs everything.
    if send().is_err_and(|error| error.kind() != ErrorKind::WouldBlock)
        && !node.store.is_mirror
        && (node.config.mode != Mode::Off
            || !node.get_spool().list_entries().is_empty()
            || !node.list_job_ids().is_empty())
        && let Err(error) = start_agent(node)
    {
        log::error!(
            "cannot start the agent, {}: {error}",
            node.hook.program.display()
        );
    }
}

pub(crate) fn is_job_variable(name: &OsStr) -> bool {
    let prefixes = [
        "SLURM_JOB",
        "SLURM_STEP",
        "SLURM_SCRIPT",
        "SPANK_",
        "CUDA_VISIBLE",
    ];
    (prefixes.iter()).any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}

fn start_agent(node: &Node) -> io::Result<()> {
    let mut command = node.hook.build_command();
    command.arg("agent");
    // systemd gives it a cgroup and namespaces of its own, and restarts it after a kill.
    if try_start_unit(&command, &get_unit_name(node), &UNIT_OPTIONS) {
        return Ok(());
    }
    if is_in_job_cgroup() {
        return Err(io::Error::other(
            "this process is in a job's cgroup, where the agent must not run",
        ));
    }
    for (name, _) in env::vars_os().filter(|(name, _)| is_job_variable(name)) {
        command.env_remove(name);
    }
    process::detach(&mut command)
}

/// A second state directory on one host, as for a second slurmd, has an agent of its own.
pub(crate) fn get_unit_name(node: &Node) -> String {
    match &node.config.state_dir {
        directory if *directory == Config::default().state_dir => UNIT_NAME.to_owned(),
        directory => format!(
            "{UNIT_NAME}-{:08x}",
            compute_stable_hash(&directory.to_string_lossy()) as u32
        ),
    }
}
