//! Creating an allocation, and the time that remains in one.
//!
//! Outside an allocation, the outer process has salloc run the same command line as an inner process.
//! On a signal salloc would release the allocation and return before the results are written, so it
//! runs in its own process group, and a socket on standard input forwards the interruption: the inner
//! process writes one byte when it starts, and stops when the outer process closes its end.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::time::Duration;
use std::{env, thread};

use gpupower_slurm::Slurm;
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::error::TuneError;
use super::interrupt::InterruptFlag;
use super::options::Options;
use super::script::Script;

/// Set for the inner process.
const OWN_ALLOCATION_VARIABLE: &str = "GPUPOWER_TUNE_ALLOCATED";
/// The time reserved for writing the results before Slurm ends the job.
const SHUTDOWN_MARGIN: Duration = Duration::from_secs(10);
const SQUEUE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub fn get_current_job_id() -> Option<u32> {
    env::var("SLURM_JOB_ID").ok()?.parse().ok()
}

/// Whether [`run_in_new_allocation`] started this process.
pub fn is_own_allocation() -> bool {
    env::var_os(OWN_ALLOCATION_VARIABLE).is_some()
}

/// Runs this process's command line under salloc, and returns salloc's exit status.
pub fn run_in_new_allocation(slurm: &Slurm, options: &Options) -> Result<ExitStatus, TuneError> {
    let script = Script::read(&options.command);
    let directives = script.map(|script| script.parse_directives()).transpose()?;
    let mut salloc = Command::new(slurm.program("salloc"));
    salloc.args(build_salloc_options(
        options,
        directives.unwrap_or_default(),
    ));
    let interrupt = InterruptFlag::register_handlers()?;
    run_salloc(salloc, &interrupt).map_err(|source| TuneError::Subprocess {
        program: "salloc",
        source,
    })
}

/// salloc takes the last of repeated options, so the command line overrides `directives`.
pub(super) fn build_salloc_options(options: &Options, mut directives: Vec<String>) -> Vec<String> {
    // `--gpus` does not override `--gres`, so only one source may request GPUs.
    if options
        .salloc_options
        .iter()
        .any(|option| requests_gpus(option))
    {
        directives.retain(|option| !requests_gpus(option));
    }
    let mut arguments = vec![
        "--job-name=gpupower-tune".to_owned(),
        format!("--time={}", options.budget.as_secs().div_ceil(60)),
    ];
    arguments.extend(directives);
    arguments.extend_from_slice(&options.salloc_options);
    if !arguments.iter().any(|option| requests_gpus(option)) {
        arguments.push("--gpus-per-node=1".to_owned());
    }
    arguments
}

fn requests_gpus(option: &str) -> bool {
    let has_prefix = |prefixes: [&str; 2]| prefixes.iter().any(|prefix| option.starts_with(prefix));
    has_prefix(["--gpus", "-G"])
        || has_prefix(["--gres", "--tres-per-task"]) && option.contains("gpu")
}

fn run_salloc(mut command: Command, interrupt: &InterruptFlag) -> io::Result<ExitStatus> {
    let (outer_socket, inner_socket) = UnixStream::pair()?;
    outer_socket.set_nonblocking(true)?;
    let mut salloc = command
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(OWN_ALLOCATION_VARIABLE, "1")
        .stdin(OwnedFd::from(inner_socket))
        .process_group(0)
        .spawn()?;
    let mut outer_socket = Some(outer_socket);
    loop {
        if let Some(status) = salloc.try_wait()? {
            return Ok(status);
        }
        // Without the inner process's byte the job is still pending, and salloc must cancel it.
        if let Some(mut socket) = outer_socket.take_if(|_| interrupt.is_set())
            && socket.read_exact(&mut [0]).is_err()
        {
            let _ = kill(Pid::from_raw(salloc.id() as i32), Signal::SIGINT);
        }
        thread::sleep(POLL_INTERVAL);
    }
}

/// In the inner process, sets `interrupt` when the outer process is interrupted or exits.
pub(super) fn watch_outer_process(interrupt: InterruptFlag) -> io::Result<()> {
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // A site's wrapper around salloc may have replaced standard input.
    if socket.write_all(b".").is_ok() {
        thread::spawn(move || {
            let _ = socket.read_exact(&mut [0]);
            interrupt.set();
        });
    }
    Ok(())
}

/// `None` for a job without a time limit, or if squeue fails.
pub(super) fn query_remaining_time(slurm: &Slurm, job_id: u32) -> Option<Duration> {
    let arguments = ["-h", "-j", &job_id.to_string(), "-o", "%e"];
    let output = (slurm.with_timeout(SQUEUE_TIMEOUT)).run_command("squeue", &arguments);
    let end_time =
        Timestamp::from_second(output.ok()?.lines().next()?.trim().parse().ok()?).ok()?;
    let remaining = Duration::try_from(end_time.duration_since(Timestamp::now()));
    Some(
        remaining
            .unwrap_or_default()
            .saturating_sub(SHUTDOWN_MARGIN),
    )
}
