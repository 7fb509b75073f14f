//! Starts the agent after a tuner has been killed, in case the agent was killed with it.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use gpupower_autotune::{SETTING_EXPIRY_WINDOWS, WINDOW_SECONDS};
use gpupower_protocol::{Hook, Request};

/// `read` returns when the tuner's end of the pipe closes. The request comes only after the last
/// override has expired, so an agent that it finds alive has already had to end that override.
const SCRIPT: &str = r#"read -r line; sleep "$DELAY_S"; exec "$HOOK_PROGRAM" "$@""#;
const DELAY_S: u32 = SETTING_EXPIRY_WINDOWS * WINDOW_SECONDS + 2;

/// A shell that sleeps until this process dies, or until it is dropped.
///
/// It has its own process group and does not name the hook on its command line, so a signal to
/// every `gpupower-hook` misses it.
pub(super) struct Watchdog(Child);

impl Watchdog {
    pub fn start(hook: &Hook) -> Option<Self> {
        let request = hook.build_request_command(&Request::StartAgent);
        Command::new("/bin/sh")
            .args(["-c", SCRIPT, "tuner-watchdog"])
            .args(request.get_args())
            .env("HOOK_PROGRAM", request.get_program())
            .env("DELAY_S", DELAY_S.to_string())
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .inspect_err(|error| log::warn!("cannot start the tuner's watchdog: {error}"))
            .ok()
            .map(Self)
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // A panic leaves overrides behind, as a kill does.
        if !std::thread::panicking() {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }
}
