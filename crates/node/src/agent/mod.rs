//! The agent: one process on each node for all background work. It keeps no state of its own and
//! never loads a GPU library; short-lived children make the driver calls.

mod scheduler;
mod services;
mod socket;

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixDatagram;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpupower_base::process::ProcessIdentity;
use gpupower_protocol::Hook;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::scheduler::Scheduler;
use self::services::Services;
use self::socket::{bind_socket, receive_wake_reasons};
use crate::node::Node;
use crate::systemd::has_transient_unit;
use crate::wake::{WAKE_SOCKET, get_unit_name};

/// Holds the running agent's `ProcessIdentity`.
const PROCESS_FILE: &str = "agent.json";

const LOCK_KEY: &str = "agent";

/// A predecessor that re-executes or exits releases its lock within this time.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// A package upgrade may remove the executable for a moment before it installs the new one.
const REMOVAL_GRACE_PERIOD: Duration = Duration::from_secs(3);

fn read_file_identity(path: &Path) -> io::Result<(u64, i64)> {
    (path.metadata()).map(|metadata| (metadata.ino(), metadata.mtime()))
}

/// Any other error, as from a network file system, may pass, and must not end the agent.
fn is_removed(path: &Path) -> bool {
    matches!(path.try_exists(), Ok(false))
}

/// Returns at once if the node has an agent, and otherwise when gpupower or its state is removed.
pub fn run_agent(hook: Hook) -> io::Result<()> {
    let mut node = Node::open(hook.clone())?;
    let lock = match node.store.lock(LOCK_KEY, Instant::now() + LOCK_TIMEOUT) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
        result => result?,
    };
    let (program_identity, lock_file) = (
        read_file_identity(&hook.program).ok(),
        node.store.path("locks"),
    );
    let lock_inode = lock_file.metadata()?.ino();
    node.store
        .restrict_directories(&["jobs", "spool", "ended", &node.store.boot_id]);
    let _ = ProcessIdentity::from_pid(std::process::id())
        .map(|process| node.store.save(PROCESS_FILE, &process));
    let socket = bind_socket(node.store.path(WAKE_SOCKET), 0o600, UnixDatagram::bind)?;
    let (mut services, mut scheduler) = (Services::start(&node)?, Scheduler::new());
    let mut reasons = Vec::new();
    loop {
        node.save_last_valid_config();
        services.supervise(&node);
        let timeout = scheduler.run_due_work(&node, &reasons);
        reasons = receive_wake_reasons(&socket, timeout)?;
        if is_removed(&hook.program) {
            std::thread::sleep(REMOVAL_GRACE_PERIOD);
        }
        if is_removed(&hook.program)
            || is_removed(&lock_file)
            || read_file_identity(&lock_file).is_ok_and(|(inode, _)| inode != lock_inode)
        {
            log::info!(
                "the agent exits, since {} or {} has been removed",
                hook.program.display(),
                lock_file.display()
            );
            services.stop_tuner();
            return Ok(());
        }
        node = Node::open_read_only(hook.clone())?;
        if read_file_identity(&hook.program)
            .is_ok_and(|identity| Some(identity) != program_identity)
            || node.store.path("locks") != lock_file
        {
            log::info!("the agent restarts, since its executable or state_dir has changed");
            services.stop_tuner();
            drop(lock);
            return Err(hook.build_command().arg("agent").exec());
        }
    }
}

/// Ends the node's agent, even a hung one, and returns once it is gone.
pub fn stop_agent(hook: Hook) -> io::Result<()> {
    let node = Node::open_read_only(hook)?;
    if has_transient_unit(&get_unit_name(&node)) {
        std::process::Command::new("systemctl")
            .args(["stop", "--no-block", &get_unit_name(&node)])
            .status()?;
    }
    let Some(process) = node
        .store
        .load::<ProcessIdentity>(PROCESS_FILE)?
        .filter(|process| process.is_alive())
    else {
        return Ok(());
    };
    // The identity may be from an earlier boot, in which case nothing holds the lock.
    if node.store.try_lock(LOCK_KEY).is_none() {
        kill(Pid::from_raw(process.get_id() as i32), Signal::SIGKILL)?;
    }
    node.store
        .lock(LOCK_KEY, node.get_lock_deadline())
        .map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_that_cannot_be_examined_is_not_removed() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("hook");
        assert!(is_removed(&path));
        std::os::unix::fs::symlink(&path, &path).unwrap();
        assert!(path.metadata().is_err() && !is_removed(&path));
    }
}
