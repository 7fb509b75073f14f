//! Runs command lines and polls conditions, always with a timeout.

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use std::fs::{self, File};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fmt, thread};

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The user and node for a command line. Lines run under bash, in the user's home, in a clean environment.
#[derive(Debug, Clone)]
pub struct Shell {
    user: String,
    /// The process that holds a node's namespaces; the login side if `None`.
    node: Option<u32>,
    timeout: Duration,
}

impl Shell {
    pub(crate) fn new(node: Option<u32>) -> Self {
        Self {
            user: "root".into(),
            node,
            timeout: Duration::from_secs(60),
        }
    }

    pub fn user(self, user: &str) -> Self {
        Self {
            user: user.into(),
            ..self
        }
    }

    /// Replaces the timeout of 60 s, after which the line is killed and [`Output::status`] is `None`.
    pub fn timeout(self, seconds: u64) -> Self {
        Self {
            timeout: Duration::from_secs(seconds),
            ..self
        }
    }

    /// The command that would run `line`, for callers that want to spawn it themselves.
    pub fn command(&self, line: &str) -> Command {
        let user = &self.user;
        let home = if user == "root" {
            "/root".into()
        } else {
            format!("/home/{user}")
        };
        let mut words = Vec::new();
        if let Some(pid) = self.node {
            words.push(format!(
                "nsenter --target={pid} --mount --uts env --chdir={home}"
            ));
        }
        if user != "root" {
            words.push(format!(
                "setpriv --reuid={user} --regid={user} --init-groups"
            ));
        }
        words.push("bash --norc -c".into());
        let words = words.join(" ");
        let mut words = words.split(' ');
        let mut command = Command::new(words.next().expect("a program"));
        command
            .args(words)
            .arg(line)
            .current_dir(&home)
            .stdin(Stdio::null())
            .env_clear();
        command.envs([
            ("PATH", PATH),
            ("HOME", &home),
            ("USER", user),
            ("LOGNAME", user),
        ]);
        command
    }

    pub fn run(&self, line: &str) -> Output {
        // Files, not pipes: a process left in the background must not block the caller.
        let [stdout, stderr] = [(); 2].map(|()| allocate_temp_path());
        let mut command = self.command(line);
        command.stdout(File::create(&stdout).expect("a temporary file"));
        command.stderr(File::create(&stderr).expect("a temporary file"));
        let mut child = command.process_group(0).spawn().expect("bash");
        let status = poll(self.timeout, 0, || child.try_wait().expect("a child"));
        if status.is_none() {
            let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
        }
        child.wait().expect("a child");
        let [stdout, stderr] = [stdout, stderr].map(|path| {
            let bytes = fs::read(&path).expect("a temporary file");
            let _ = fs::remove_file(path);
            String::from_utf8_lossy(&bytes).into_owned()
        });
        let status = status.and_then(|status| status.code().or(status.signal().map(|n| 128 + n)));
        Output {
            line: line.into(),
            status,
            stdout,
            stderr,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Output {
    pub line: String,
    /// `None` if the command timed out.
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn success(&self) -> bool {
        self.status == Some(0)
    }

    /// Asserts success and returns the standard output without trailing white space.
    #[track_caller]
    pub fn assert_success(&self) -> String {
        assert!(self.success(), "expected success of {self}");
        self.stdout.trim_end().into()
    }

    /// Asserts a failure before the timeout and returns [`Output::text`].
    #[track_caller]
    pub fn assert_failure(&self) -> String {
        assert!(
            self.status.is_some_and(|status| status != 0),
            "expected failure of {self}"
        );
        self.text()
    }

    /// Asserts that either stream contains `text`.
    #[track_caller]
    pub fn assert_output_contains(&self, text: &str) -> &Self {
        assert!(self.text().contains(text), "expected {text:?} from {self}");
        self
    }

    /// Standard output, then standard error.
    pub fn text(&self) -> String {
        format!("{}{}", self.stdout, self.stderr)
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let end = self
            .status
            .map_or("timed out".into(), |status| format!("status {status}"));
        write!(f, "`{}` ({end})\n{}", self.line, self.text())
    }
}

/// Polls until `probe` returns a value. Panics after `timeout_s` seconds.
#[track_caller]
pub fn wait_for<T>(description: &str, timeout_s: u64, probe: impl FnMut() -> Option<T>) -> T {
    match poll(Duration::from_secs(timeout_s), 20, probe) {
        Some(value) => value,
        None => panic!("timed out after {timeout_s} s waiting for {description}"),
    }
}

#[track_caller]
pub fn wait_until(description: &str, timeout_s: u64, mut probe: impl FnMut() -> bool) {
    wait_for(description, timeout_s, || probe().then_some(()));
}

/// The interval grows with the elapsed time: short waits have low latency, long ones use little CPU.
fn poll<T>(
    timeout: Duration,
    min_interval_ms: u64,
    mut probe: impl FnMut() -> Option<T>,
) -> Option<T> {
    let start = Instant::now();
    loop {
        let (timed_out, value) = (start.elapsed() > timeout, probe());
        if timed_out || value.is_some() {
            return value;
        }
        let interval = (start.elapsed() / 20).min(Duration::from_millis(200));
        thread::sleep(interval + Duration::from_millis(min_interval_ms.max(1)));
    }
}

pub(crate) fn allocate_temp_path() -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("/run/temp-{}", NEXT.fetch_add(1, Ordering::Relaxed))
}
