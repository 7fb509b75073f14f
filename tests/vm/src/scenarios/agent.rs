//! The agent as the transient systemd unit `gpupower-agent`.

use gpupower_sandbox::{wait_for, wait_until};

use super::*;
use crate::node::TIMEOUT_S;

const HOOK_PATH: &str = "/usr/local/lib/gpupower/gpupower-hook";
const UNIT_PROCESSES_PATH: &str = "/sys/fs/cgroup/system.slice/gpupower-agent.service/cgroup.procs";
const MAX_IDLE_RSS_KIB: u32 = 15 * 1024;

fn list_unit_pids(node: &Node) -> Vec<u32> {
    let text = node.read_file(UNIT_PROCESSES_PATH).unwrap_or_default();
    text.lines().map(|pid| pid.parse().unwrap()).collect()
}

/// Waits until the agent is the only process of its unit, and returns its PID.
#[track_caller]
fn wait_for_idle_agent(node: &Node) -> u32 {
    wait_for("an agent without child processes", TIMEOUT_S, || {
        let [pid] = list_unit_pids(node)[..] else {
            return None;
        };
        let command_line = node.read_file(&format!("/proc/{pid}/cmdline"))?;
        let is_agent = command_line.starts_with(HOOK_PATH) && command_line.contains("\0agent");
        is_agent.then_some(pid)
    })
}

/// Checks that no other process of gpupower remains, and that the agent holds no GPU and no port.
#[track_caller]
pub fn assert_only_the_idle_agent_runs(node: &Node) {
    let pid = wait_for_idle_agent(node);
    node.wait_for_output("pgrep ^gpupower", |pids| pids == pid.to_string());
    let read_proc = |name| node.read_file(&format!("/proc/{pid}/{name}")).unwrap();
    let maps = read_proc("maps");
    assert!(!maps.contains("libnvidia-ml"), "NVML is loaded:\n{maps}");

    let listing = node.run_as_root(&format!("ls -l /proc/{pid}/fd; ss -Hanptuw"));
    let listing = listing.assert_success();
    for forbidden in ["/dev/nvidia", "/run/nvml-sim", &format!("pid={pid},")] {
        assert!(!listing.contains(forbidden), "{forbidden} in:\n{listing}");
    }
    assert_text_contains(&listing, "\"slurmd\",pid=");

    // The limit is for the release build; unoptimized code takes several times the space.
    if std::env::var("GPUPOWER_BUILD_PROFILE").is_ok_and(|profile| profile == "dev") {
        return;
    }
    let status = read_proc("status");
    let mut words = status
        .split_whitespace()
        .skip_while(|word| *word != "VmRSS:");
    let rss_kib: u32 = words.nth(1).unwrap().parse().unwrap();
    assert!(
        rss_kib < MAX_IDLE_RSS_KIB,
        "the agent's RSS is {rss_kib} KiB"
    );
}

/// Runs `body` while the agent is stopped by SIGSTOP.
pub fn run_with_hung_agent<T>(node: &Node, body: impl FnOnce() -> T) -> T {
    wait_for_idle_agent(node);
    let send_signal = |signal| {
        let line = format!("systemctl kill --kill-whom=main --signal={signal} gpupower-agent");
        node.run_as_root(&line).assert_success()
    };
    send_signal("STOP");
    let result = body();
    send_signal("CONT");
    result
}

/// Only a working agent can end a timed limit.
pub fn agent_survives_slurmd_restart_kill_and_upgrade(node: &Node) {
    let first_pid = wait_for_idle_agent(node);
    node.run_as_root("systemctl restart slurmd")
        .assert_success();
    assert_eq!(wait_for_idle_agent(node), first_pid);

    assert_timed_limit_expires(
        node,
        &format!("{TIMED_LIMIT_COMMAND} && kill -KILL {first_pid}"),
    );
    assert_ne!(wait_for_idle_agent(node), first_pid);

    let upgrade = format!("cp {HOOK_PATH} {HOOK_PATH}.new && mv {HOOK_PATH}.new {HOOK_PATH}");
    assert_timed_limit_expires(node, &format!("{TIMED_LIMIT_COMMAND} && {upgrade}"));
    node.wait_for_output(
        &format!("readlink /proc/$(head -n 1 {UNIT_PROCESSES_PATH})/exe"),
        |executable| executable == HOOK_PATH,
    );
}

pub fn agent_ends_on_removal_and_a_command_starts_it_again(node: &Node) {
    wait_for_idle_agent(node);
    node.run_as_root(&format!("cp {HOOK_PATH} /run/hook && rm {HOOK_PATH}"))
        .assert_success();
    // Not merely inactive: systemd must neither retry the unit nor keep it as failed.
    node.wait_for_output(
        "systemctl show --value --property=LoadState gpupower-agent",
        |state| state == "not-found",
    );
    node.run_as_root(&format!("mv /run/hook {HOOK_PATH} && gpupower restore"))
        .assert_success();
}

pub fn jobs_are_served_while_the_agent_is_stopped_or_hung(node: &Node) {
    let options = format!("--gpus=1 {TRAINING_OPTION}");
    let start_mj = node.read_energy_mj();
    node.run_as_root("systemctl stop gpupower-agent")
        .assert_success();
    wait_until("the agent to end", TIMEOUT_S, || {
        list_unit_pids(node).is_empty()
    });
    let first_job_id = node.submit_blocking_job(&options, LOAD_COMMAND);
    assert_eq!(node.read_power_limits(), [595, 700, 700, 700]);
    let joules = read_joules_since(node, start_mj);

    // The prolog has started it from the job's cgroup, and it must be in its own.
    run_with_hung_agent(node, || {
        let second_job_id = node.submit_blocking_job(&options, "");
        assert_eq!(node.read_power_limits(), [595, 595, 700, 700]);
        node.release_barrier(first_job_id, "end");
        node.unblock_job(second_job_id);
        node.wait_until_finished(first_job_id);
        assert_node_is_restored(node);
    });
    assert_record_matches(
        &node.wait_for_record(first_job_id),
        &format!("energy_j={joules} status=ok"),
    );
}
