//! A daemon that runs in the foreground as a child process.

use crate::{Shell, logs, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Child;
use std::sync::{Mutex, MutexGuard};

pub(crate) enum Endpoint {
    Port(u16),
    Socket(&'static str),
}

pub struct Daemon {
    name: String,
    shell: Shell,
    command_line: String,
    endpoint: Endpoint,
    child: Mutex<Option<Child>>,
}

impl Daemon {
    pub(crate) fn new(name: &str, shell: Shell, command_line: &str, endpoint: Endpoint) -> Self {
        Self {
            name: name.into(),
            shell,
            command_line: command_line.into(),
            endpoint,
            child: Mutex::new(None),
        }
    }

    /// Starts the daemon and waits until it listens.
    pub fn start(&self) {
        self.spawn();
        self.wait_until_ready();
    }

    /// Sends SIGTERM and waits for the exit.
    pub fn stop(&self) {
        self.terminate(Signal::SIGTERM);
    }

    /// Sends SIGKILL and waits for the exit. Child processes keep running.
    pub fn kill(&self) {
        self.terminate(Signal::SIGKILL);
    }

    pub fn restart(&self) {
        self.stop();
        self.start();
    }

    /// Sends SIGSTOP.
    pub fn pause(&self) {
        self.send_signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.send_signal(Signal::SIGCONT);
    }

    /// `None` unless it is running.
    pub fn pid(&self) -> Option<u32> {
        let mut child = self.lock_child();
        let child = child.as_mut()?;
        child
            .try_wait()
            .expect("a child")
            .is_none()
            .then(|| child.id())
    }

    pub fn log(&self) -> String {
        logs::read_log(&self.name)
    }

    pub(crate) fn spawn(&self) {
        assert!(self.pid().is_none(), "{} is running already", self.name);
        let path = format!("{}/{}.out", logs::DIR, self.name);
        let log_file = File::options()
            .create(true)
            .append(true)
            .open(path)
            .expect("a log file");
        let mut command = self.shell.command(&format!("exec {}", self.command_line));
        command
            .stdout(log_file.try_clone().expect("a log file"))
            .stderr(log_file)
            .process_group(0);
        *self.lock_child() = Some(command.spawn().expect("bash"));
    }

    pub(crate) fn wait_until_ready(&self) {
        wait_until(&format!("{} to listen", self.name), 60, || {
            assert!(self.pid().is_some(), "{} exited", self.name);
            match self.endpoint {
                Endpoint::Socket(path) => Path::new(path).exists(),
                // Read from /proc, without connecting: Slurm logs an error for each empty connection.
                Endpoint::Port(port) => fs::read_to_string("/proc/net/tcp")
                    .is_ok_and(|table| table.contains(&format!(":{port:04X} 00000000:0000 0A"))),
            }
        });
    }

    fn terminate(&self, signal: Signal) {
        self.send_signal(signal);
        self.resume();
        wait_until(&format!("{} to exit", self.name), 60, || {
            self.pid().is_none()
        });
        if let Endpoint::Socket(path) = self.endpoint {
            let _ = fs::remove_file(path);
        }
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(pid) = self.pid() {
            kill(Pid::from_raw(pid as i32), signal).expect("a signal to our own child");
        }
    }

    fn lock_child(&self) -> MutexGuard<'_, Option<Child>> {
        self.child.lock().expect("a daemon's lock")
    }
}
