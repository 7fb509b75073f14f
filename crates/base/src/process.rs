//! Child processes under a timeout. No threads: this also runs inside slurmstepd, which forks.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStderr, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

const MAX_STDERR: usize = 16 << 10;
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(20);

fn create_timeout_error() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "no answer in time")
}

#[derive(Debug, thiserror::Error)]
#[error("{program}: {cause}")]
pub struct CommandError {
    pub program: String,
    pub cause: String,
    pub timed_out: bool,
}

/// Reads as the child's standard output. Dropping it kills a child that still runs.
pub struct ChildProcess {
    program: String,
    child: Child,
    stdout: ChildStdout,
    stderr: Option<ChildStderr>,
    stderr_tail: Vec<u8>,
    deadline: Option<Instant>,
    is_released: bool,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command, timeout: Option<Duration>) -> Result<Self, CommandError> {
        let program = Path::new(command.get_program())
            .file_name()
            .unwrap_or_default();
        let program = program.to_string_lossy().into_owned();
        let mut child = match command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
        {
            Ok(child) => child,
            Err(error) => {
                return Err(CommandError {
                    program,
                    cause: format!("cannot run it: {error}"),
                    timed_out: false,
                });
            }
        };
        let stdout = child.stdout.take().expect("stdout is piped");
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        Ok(Self {
            program,
            stdout,
            stderr: child.stderr.take(),
            child,
            stderr_tail: Vec::new(),
            deadline,
            is_released: false,
        })
    }

    /// Replaces the timeout, which then counts from now.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.deadline = Some(Instant::now() + timeout);
    }

    pub fn error(&self, error: &io::Error) -> CommandError {
        let timed_out = error.kind() == io::ErrorKind::TimedOut;
        CommandError {
            program: self.program.clone(),
            cause: error.to_string(),
            timed_out,
        }
    }

    /// Reads the rest of the output and waits, whatever the exit status.
    pub fn wait(&mut self) -> Result<(ExitStatus, String), CommandError> {
        let mut output = Vec::new();
        let status = self
            .read_to_end(&mut output)
            .and_then(|_| self.wait_for_exit());
        let status = status.map_err(|error| self.error(&error))?;
        Ok((status, String::from_utf8_lossy(&output).into_owned()))
    }

    /// Lets the child run on after this is dropped. Whoever inherits it must reap it.
    pub fn release(mut self) {
        self.is_released = true;
    }

    /// A child can close its output and keep running, so this is under the deadline too.
    fn wait_for_exit(&mut self) -> io::Result<ExitStatus> {
        let Some(deadline) = self.deadline else {
            return self.child.wait();
        };
        let started = Instant::now();
        loop {
            match self.child.try_wait()? {
                Some(status) => return Ok(status),
                None if Instant::now() >= deadline => return Err(create_timeout_error()),
                None => std::thread::sleep((started.elapsed() / 16).min(MAX_POLL_INTERVAL)),
            }
        }
    }

    /// The rest of the output of a child that succeeds.
    pub fn finish(&mut self) -> Result<String, CommandError> {
        let (status, output) = self.wait()?;
        if status.success() {
            Ok(output)
        } else {
            Err(self.failure(status))
        }
    }

    /// The last line of the child's standard error, or its exit status.
    pub fn failure(&self, status: ExitStatus) -> CommandError {
        let stderr_tail = String::from_utf8_lossy(&self.stderr_tail);
        let last = stderr_tail
            .lines()
            .map(str::trim)
            .rfind(|line| !line.is_empty());
        let last = last.map(|line| line.trim_start_matches(&format!("{}: ", self.program)));
        self.error(&io::Error::other(
            last.map_or_else(|| status.to_string(), str::to_owned),
        ))
    }

    /// Which of stdout and stderr can be read.
    fn poll_pipes(&self) -> io::Result<(bool, bool)> {
        let pipes = [
            Some(self.stdout.as_fd()),
            self.stderr.as_ref().map(AsFd::as_fd),
        ];
        let mut pipes: Vec<_> = pipes
            .into_iter()
            .flatten()
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .collect();
        let remaining = self
            .deadline
            .map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = remaining.map_or(PollTimeout::NONE, |remaining| {
            remaining.try_into().unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut pipes, timeout) {
            // A child that never stops writing must time out too.
            Ok(count) if count == 0 || timeout == PollTimeout::ZERO => Err(create_timeout_error()),
            Ok(_) | Err(Errno::EINTR) => {
                let is_ready = |index: usize| pipes.get(index).and_then(PollFd::any) == Some(true);
                Ok((is_ready(0), is_ready(1)))
            }
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Read for ChildProcess {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match (self.poll_pipes()?, &mut self.stderr) {
                ((_, true), Some(stderr)) => {
                    let mut chunk = [0; 4096];
                    let count = stderr.read(&mut chunk)?;
                    self.stderr_tail.extend(&chunk[..count]);
                    self.stderr_tail
                        .drain(..self.stderr_tail.len().saturating_sub(MAX_STDERR));
                    self.stderr.take_if(|_| count == 0);
                }
                ((true, _), _) => return self.stdout.read(buffer),
                _ => {}
            }
        }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        if self.is_released {
            return;
        }
        let _ = self.child.kill();
        // A child stuck in the driver cannot be killed, and is left rather than waited for.
        let deadline = Instant::now() + Duration::from_millis(200);
        while matches!(self.child.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

/// slurmd waits for a hook's pipes to close and then kills its process group. This escapes both.
pub fn detach(command: &mut Command) -> io::Result<()> {
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.process_group(0).current_dir("/").spawn().map(drop)
}

/// A process, distinguished from a later one with the same ID by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct ProcessIdentity {
    id: u32,
    started: u64,
}

impl ProcessIdentity {
    pub fn from_pid(id: u32) -> Option<Self> {
        let fields = read_stat_fields(id)?;
        (fields.first()? != "Z").then_some(Self {
            id,
            started: fields.get(19)?.parse().ok()?,
        })
    }

    pub fn get_id(self) -> u32 {
        self.id
    }

    /// Clock ticks from boot to the process's start.
    pub fn get_start_ticks(self) -> u64 {
        self.started
    }

    pub fn is_alive(self) -> bool {
        Self::from_pid(self.id) == Some(self)
    }
}

/// The fields of /proc/PID/stat from the state on.
fn read_stat_fields(id: u32) -> Option<Vec<String>> {
    let text = std::fs::read_to_string(format!("/proc/{id}/stat")).ok()?;
    Some(
        text.rsplit_once(')')?
            .1
            .split_whitespace()
            .take(20)
            .map(str::to_owned)
            .collect(),
    )
}

pub fn list_ancestor_pids() -> impl Iterator<Item = u32> {
    let parent = |&id: &u32| read_stat_fields(id)?.get(1)?.parse().ok();
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeout_applies_whatever_the_child_does_with_its_output() {
        for script in [
            "exec sleep 60",
            "exec sleep 60 >&- 2>&-",
            "while :; do echo x; echo x >&2; done",
        ] {
            let timeout = Some(Duration::from_millis(200));
            let error = ChildProcess::spawn(Command::new("sh").args(["-c", script]), timeout)
                .unwrap()
                .wait()
                .unwrap_err();
            assert!(error.timed_out, "{script}: {error}");
        }
    }
}
