//! Re-executes the current program inside a sandbox.

use crate::{Cluster, ClusterSpec, logs};
use std::cell::Cell;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsRawFd;
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};
use std::{env, thread};

const SCRIPT_DIRECTORY: &str = env!("CARGO_MANIFEST_DIR");
/// Set inside: which of the test's calls of [`run_in_sandbox`] this run is for.
const CALL_INDEX_VARIABLE: &str = "GPUPOWER_SANDBOX_CALL";
/// Time for the inner run to report its own timeout.
const GRACE_PERIOD: Duration = Duration::from_secs(15);

thread_local! {
    static CALL_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Runs `test` against a new cluster. Call it from a `#[test]`'s own thread, once or several
/// times. The test function runs again inside the sandbox, up to this call.
pub fn run_in_sandbox(spec: ClusterSpec, test: impl FnOnce(&Cluster)) {
    let name = thread::current()
        .name()
        .expect("a test's thread")
        .to_owned();
    let call = CALL_COUNT.replace(CALL_COUNT.get() + 1).to_string();
    let passed = format!("sandbox: {name} passed in cluster {call}");
    if is_inside_sandbox() {
        if env::var(CALL_INDEX_VARIABLE).is_ok_and(|expected| expected == call) {
            let timeout = spec.timeout;
            thread::spawn(move || {
                thread::sleep(timeout);
                exit_with_logs(&format!("sandbox: the test timed out after {timeout:?}"));
            });
            start_cluster_and_run(&spec, test);
            println!("{passed}");
            process::exit(0);
        }
        return;
    }

    let (mut command, keepalive_pipe) = build_enter_command(&call);
    let (mut reader, writer) = io::pipe().expect("a pipe");
    command.args([
        &name,
        "--exact",
        "--include-ignored",
        "--nocapture",
        "--quiet",
    ]);
    command
        .stdin(Stdio::null())
        .stdout(writer.try_clone().expect("a pipe"))
        .stderr(writer);
    let mut child = command.spawn().expect("enter.sh");
    drop(command);
    let (done, waiting) = mpsc::channel::<()>();
    thread::spawn(move || {
        let _ = waiting.recv_timeout(spec.timeout + GRACE_PERIOD);
        drop(keepalive_pipe);
    });
    let mut output = Vec::new();
    reader
        .read_to_end(&mut output)
        .expect("the sandbox's output");
    let status = child.wait().expect("enter.sh");
    drop(done);

    let output = String::from_utf8_lossy(&output);
    print!("{output}");
    assert!(
        status.success(),
        "the test failed in its {} sandbox ({status})",
        get_suite()
    );
    assert!(output.contains(&passed), "the sandbox did not run {name}");
}

/// Like [`run_in_sandbox`], for a program's `main`: same arguments, same terminal, no timeout.
pub fn run_main_in_sandbox(spec: ClusterSpec, main: impl FnOnce(&Cluster)) -> ! {
    if is_inside_sandbox() {
        start_cluster_and_run(&spec, main);
        process::exit(0);
    }
    let (mut command, _keepalive_pipe) = build_enter_command("main");
    let status = command
        .args(env::args_os().skip(1))
        .status()
        .expect("enter.sh");
    process::exit(status.code().unwrap_or(1));
}

/// The variable alone must not be enough to have the host's `/etc` rewritten.
pub(crate) fn is_inside_sandbox() -> bool {
    env::var_os(CALL_INDEX_VARIABLE).is_some() && Path::new("/run/gpupower-sandbox").exists()
}

fn start_cluster_and_run(spec: &ClusterSpec, body: impl FnOnce(&Cluster)) {
    let start = Instant::now();
    let start_and_run = || {
        let cluster = Cluster::start(spec);
        eprintln!("sandbox: the cluster started in {:.1?}", start.elapsed());
        body(&cluster);
    };
    if panic::catch_unwind(AssertUnwindSafe(start_and_run)).is_err() {
        exit_with_logs("sandbox: failed; the panic is above the logs");
    }
}

fn exit_with_logs(message: &str) -> ! {
    eprintln!("{}{message}", logs::format_log_tails());
    process::exit(101);
}

/// The command that runs this program inside, and the pipe whose closing ends the sandbox.
fn build_enter_command(call: &str) -> (Command, (PipeReader, PipeWriter)) {
    let exe = env::current_exe().expect("this program's path");
    let repo = Path::new(SCRIPT_DIRECTORY)
        .ancestors()
        .nth(2)
        .expect("the repository");
    let target = exe.ancestors().find(|dir| dir.join("stage/sim").is_dir());
    let target = target.expect("the simulator is not staged: run tests/sandbox/stage-sim.sh");
    let stage = env::var_os("GPUPOWER_STAGE").map(|stage| repo.join(stage));
    let stage = stage.unwrap_or_else(|| target.join("stage").join(get_suite()));

    let script = Path::new(SCRIPT_DIRECTORY).join("enter.sh");
    let mut command = Command::new(&script);
    if !nix::unistd::geteuid().is_root() {
        command = Command::new("sudo");
        command.arg(script);
    }
    // Passed by path, because sudo closes inherited descriptors.
    let keepalive_pipe = io::pipe().expect("a pipe");
    command.arg(format!(
        "/proc/{}/fd/{}",
        process::id(),
        keepalive_pipe.0.as_raw_fd()
    ));
    command
        .arg(prepare_root())
        .arg(stage)
        .arg(target.join("stage/sim"));
    command
        .arg(env::current_dir().unwrap_or("/".into()))
        .args([repo, target])
        .arg("--");
    let prefixes = ["GPUPOWER_", "RUST_BACKTRACE", "PROPTEST_", "TERM"];
    let inherited = env::vars().filter(|(name, _)| prefixes.iter().any(|p| name.starts_with(p)));
    command.args(inherited.map(|(name, value)| format!("{name}={value}")));
    command
        .arg(format!("{CALL_INDEX_VARIABLE}={call}"))
        .arg(&exe);
    (command, keepalive_pipe)
}

/// The Debian release that sandboxes run in.
pub fn get_suite() -> String {
    env::var("GPUPOWER_SUITE").unwrap_or("bookworm".into())
}

fn prepare_root() -> &'static Path {
    static ROOT: OnceLock<PathBuf> = OnceLock::new();
    ROOT.get_or_init(|| {
        let mut command = Command::new(Path::new(SCRIPT_DIRECTORY).join("root.sh"));
        let output = command
            .arg(get_suite())
            .stderr(Stdio::inherit())
            .output()
            .expect("root.sh");
        assert!(output.status.success(), "root.sh {} failed", get_suite());
        String::from_utf8_lossy(&output.stdout).trim().into()
    })
}
