//! Starting, killing and waiting for the product's processes.

use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;

const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// The sandbox's daemons. Every later child of this process belongs to the product.
static INITIAL_PIDS: LazyLock<Vec<i32>> = LazyLock::new(list_pids);

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum KillTarget {
    /// The first command's process, but not its children.
    Process,
    /// Every process that serves a request, whoever started it.
    Hooks,
    Agent,
}

pub struct RoundResult {
    /// Parallel to the commands.
    pub outputs: Vec<Output>,
    /// Whether the kill found its target.
    pub has_killed: bool,
}

/// Makes orphaned hooks and the agent this process's children, so that it can wait for them.
pub fn become_subreaper() {
    nix::sys::prctl::set_child_subreaper(true).expect("PR_SET_CHILD_SUBREAPER");
    LazyLock::force(&INITIAL_PIDS);
}

fn list_pids() -> Vec<i32> {
    let entries = fs::read_dir("/proc").expect("/proc").flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

fn read_proc_file(pid: Pid, name: &str) -> String {
    fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default()
}

fn list_new_processes() -> impl Iterator<Item = Pid> {
    list_pids()
        .into_iter()
        .filter(|pid| !INITIAL_PIDS.contains(pid))
        .map(Pid::from_raw)
}

fn list_children() -> Vec<Pid> {
    let parent_line = format!("\nPPid:\t{}\n", process::id());
    list_new_processes()
        .filter(|&pid| read_proc_file(pid, "status").contains(&parent_line))
        .collect()
}

fn is_agent(pid: Pid) -> bool {
    let command = read_proc_file(pid, "cmdline");
    command.starts_with(crate::HOOK) && command.ends_with("\0agent\0")
}

pub fn kill_children() {
    while let Some(&pid) = list_children().first() {
        let _ = kill(pid, Signal::SIGKILL).and_then(|()| waitpid(pid, None));
    }
}

/// Whether only the agent is left, blocked on its socket. A second agent waits for its lock.
fn is_node_idle() -> bool {
    let (agents, others): (Vec<Pid>, Vec<Pid>) =
        list_children().into_iter().partition(|&pid| is_agent(pid));
    for &pid in &others {
        let _ = waitpid(pid, Some(WaitPidFlag::WNOHANG));
    }
    let receive_call = format!("{} ", libc::SYS_recvfrom);
    let is_receiving = |&pid: &Pid| read_proc_file(pid, "syscall").starts_with(&receive_call);
    others.is_empty() && (agents.is_empty() || agents.iter().any(is_receiving))
}

fn kill_target(target: KillTarget, children: &[Child]) -> bool {
    let is_hook = |pid| read_proc_file(pid, "cmdline").contains("\0--request\0");
    let pids: Vec<Pid> = match target {
        KillTarget::Process => children
            .iter()
            .take(1)
            .map(|child| Pid::from_raw(child.id() as i32))
            .collect(),
        KillTarget::Hooks => list_new_processes().filter(|&pid| is_hook(pid)).collect(),
        KillTarget::Agent => list_children()
            .into_iter()
            .filter(|&pid| is_agent(pid))
            .collect(),
    };
    let kill_count = pids
        .into_iter()
        .filter(|&pid| kill(pid, Signal::SIGKILL).is_ok())
        .count();
    kill_count > 0
}

/// Runs `commands` at once, kills the target after its delay, and waits for background work.
pub fn run_concurrently(
    commands: Vec<Command>,
    kill: Option<(KillTarget, Duration)>,
) -> Result<RoundResult, String> {
    let spawn = |mut command: Command| {
        command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.spawn().expect("the product starts")
    };
    let children: Vec<Child> = commands.into_iter().map(spawn).collect();
    let has_killed = kill.is_some_and(|(target, delay)| {
        thread::sleep(delay);
        kill_target(target, &children)
    });
    let outputs = children
        .into_iter()
        .map(|child| child.wait_with_output().expect("a child"))
        .collect();
    let start = Instant::now();
    while !is_node_idle() {
        if start.elapsed() > IDLE_TIMEOUT {
            return Err(format!(
                "background work is still running after {IDLE_TIMEOUT:?}"
            ));
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(RoundResult {
        outputs,
        has_killed,
    })
}
