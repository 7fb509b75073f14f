//! Commands that systemd runs in a transient unit, outside their starter's cgroups and namespaces.

use std::env;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use gpupower_base::process::ChildProcess;

const SYSTEMD_RUN_TIMEOUT: Duration = Duration::from_secs(5);

/// What the hook needs of its starter's environment.
const INHERITED_VARIABLES: [&str; 4] = ["SLURM_CONF", "SLURMD_NODENAME", "LD_LIBRARY_PATH", "PATH"];

pub(crate) fn can_start_units() -> bool {
    nix::unistd::geteuid().is_root() && Path::new("/run/systemd/system").exists()
}

pub(crate) fn has_transient_unit(name: &str) -> bool {
    Path::new("/run/systemd/transient")
        .join(format!("{name}.service"))
        .exists()
}

/// systemd expands variables in a unit's arguments.
fn escape_argument(argument: &OsStr) -> OsString {
    let parts = Vec::from_iter(argument.as_bytes().split(|&byte| byte == b'$'));
    OsString::from_vec(parts.join(&b"$$"[..]))
}

/// The unit gets `command`'s arguments and the variables that were set on it.
pub(crate) fn wrap_in_systemd_run(command: &Command, options: &[&str]) -> Command {
    let mut wrapper = Command::new("/usr/bin/systemd-run");
    wrapper.args(["--quiet", "--collect"]).args(options);
    let inherited = INHERITED_VARIABLES.map(|name| (OsStr::new(name), env::var_os(name)));
    let explicit = command
        .get_envs()
        .map(|(name, value)| (name, value.map(OsStr::to_owned)));
    for (name, value) in inherited.into_iter().chain(explicit) {
        wrapper.args(value.map(|value| {
            OsString::from_iter([OsStr::new("--setenv="), name, OsStr::new("="), &value])
        }));
    }
    wrapper
        .arg(command.get_program())
        .args(command.get_args().map(escape_argument))
        .stdin(Stdio::null());
    wrapper
}

/// Starts `command` as the service `unit`, without waiting for it. Returns false if the caller must
/// start it another way.
pub fn try_start_unit(command: &Command, unit: &str, options: &[&str]) -> bool {
    if !can_start_units() {
        return false;
    }
    let options = [options, &["--no-block", "--unit", unit]].concat();
    let mut wrapper = wrap_in_systemd_run(command, &options);
    match ChildProcess::spawn(&mut wrapper, Some(SYSTEMD_RUN_TIMEOUT))
        .and_then(|mut child| child.finish())
    {
        // The unit exists while systemd is starting or restarting it.
        Err(error) if !has_transient_unit(unit) => {
            log::warn!("{error}");
            false
        }
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_and_variables_reach_the_unit_as_text() {
        let mut command = Command::new("/hook");
        command.arg("${HOME} $$").env("SPANK_X", "$a");
        let wrapper = wrap_in_systemd_run(&command, &[]);
        let arguments = Vec::from_iter(wrapper.get_args());
        let expected = ["--setenv=SPANK_X=$a", "/hook", "$${HOME} $$$$"].map(OsStr::new);
        assert!(arguments.ends_with(&expected), "{arguments:?}");
    }
}
