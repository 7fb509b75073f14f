//! Keeping the coordinator's process running. The agent restarts it, it restarts the agent, and
//! a systemd unit starts both at boot.

use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpupower_base::process::{ChildProcess, CommandError};
use gpupower_base::trust;

use super::settings::Settings;
use crate::node::Node;
use crate::wake::{WakeReason, wake_agent};

/// The running coordinator holds this lock.
pub(super) const LOCK_KEY: &str = "budget-coordinator";

const BOOT_UNIT: &str = "gpupower-budget.service";
const SYSTEMCTL_TIMEOUT: Duration = Duration::from_secs(30);

/// Starts the coordinator if this host has a budget and none is running.
pub(crate) fn start_coordinator(node: &Node) -> io::Result<()> {
    use std::os::unix::process::CommandExt;

    if !Settings::exists(&node.store) || node.store.try_lock(LOCK_KEY).is_none() {
        return Ok(());
    }
    let Some(settings) = Settings::load(&node.store)? else {
        return Ok(());
    };
    trust::check_path(&settings.program)?;
    let mut command = Command::new(&settings.program);
    if let Some(path) = &node.hook.config.0 {
        command.arg("--config").arg(std::path::absolute(path)?);
    }
    command
        .args(["budget", "coordinate"])
        .process_group(0)
        .current_dir("/");
    let mut child = command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    // The agent outlives its coordinators, which must not remain as zombies.
    std::thread::Builder::new()
        .spawn(move || child.wait())
        .map(drop)
}

/// Starts the coordinator and the agent, if this host has a budget.
pub fn resume_coordinator(node: &Node) -> io::Result<()> {
    start_coordinator(node)?;
    if Settings::exists(&node.store) {
        wake_agent(node, WakeReason::StateChanged);
    }
    Ok(())
}

/// On a host without slurmd, nothing else starts gpupower at boot. Without a budget the unit does
/// nothing, so it is never disabled.
pub fn enable_boot_unit() -> Result<(), CommandError> {
    if !Path::new("/run/systemd/system").exists() {
        return Ok(());
    }
    let mut command = Command::new("systemctl");
    command.args(["enable", "--quiet", "--no-reload", BOOT_UNIT]);
    ChildProcess::spawn(&mut command, Some(SYSTEMCTL_TIMEOUT))?
        .finish()
        .map(drop)
}
