//! The scenarios run in sequence on one node, which each must leave idle and at default settings.

mod agent;
mod commands;
mod confinement;
mod jobs;
mod reboot;
mod run_in_job;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Instant;

use gpupower_sandbox::{Record, parse_record};

use crate::Node;
use confinement::*;

const CONFIG_PATH: &str = "/etc/gpupower/gpupower.toml";
const TRAINING_OPTION: &str = "--power-profile MAX-Q-Training";
const TIMED_LIMIT_COMMAND: &str = "gpupower limit set 60% --for 8s";
const LOAD_COMMAND: &str = "gpu-load --seconds 0.3";

struct Scenario {
    name: &'static str,
    confinement: Confinement,
    run: fn(&Node),
}

macro_rules! list_scenarios {
    ($($confinement:ident: $module:ident :: $function:ident,)*) => {
        [$(Scenario {
            name: concat!(
                stringify!($module), "::", stringify!($function),
                " (", stringify!($confinement), ")"
            ),
            confinement: $confinement,
            run: $module::$function,
        }),*]
    };
}

/// Grouped by Slurm's configuration, since each change restarts the daemons.
const SCENARIOS: &[Scenario] = &list_scenarios![
    CONTAIN: agent::agent_survives_slurmd_restart_kill_and_upgrade,
    CONTAIN: agent::agent_ends_on_removal_and_a_command_starts_it_again,
    CONTAIN: jobs::job_and_step_get_their_profiles_and_a_record,
    CONTAIN: commands::commands_in_a_job_use_node_indexes,
    CONTAIN: commands::timed_limit_expires_after_its_unit_has_ended,
    CONTAIN: commands::out_of_band_limit_expires_after_its_unit_has_ended,
    CONTAIN: jobs::job_that_fills_its_memory_ends_and_is_restored,
    NAMESPACES: jobs::job_and_step_get_their_profiles_and_a_record,
    RUN_IN_JOB: jobs::job_and_step_get_their_profiles_and_a_record,
    RUN_IN_JOB: run_in_job::lost_epilog_is_repaired_although_the_next_prolog_sees_other_gpus,
    RUN_IN_JOB: run_in_job::ramps_of_two_jobs_both_finish,
    RUN_IN_JOB: jobs::job_that_fills_its_memory_ends_and_is_restored,
    RUN_IN_JOB: run_in_job::job_cgroup_is_removed_while_slurmdbd_is_down,
    RUN_IN_JOB: agent::jobs_are_served_while_the_agent_is_stopped_or_hung,
    RUN_IN_JOB: reboot::limit_and_policy_survive_a_reboot_with_a_broken_config,
    CGROUP_V1: jobs::clock_lock_survives_gpu_freq_in_a_step_on_one_gpu,
];

/// Stops at the first failure, which leaves the node in an unknown state, and prints the logs.
pub fn run_scenarios(node: &Node, filters: &[String]) -> bool {
    let is_selected = |scenario: &&Scenario| {
        filters.is_empty() || filters.iter().any(|filter| scenario.name.contains(filter))
    };
    let selected: Vec<_> = SCENARIOS.iter().filter(is_selected).collect();
    assert!(!selected.is_empty(), "no scenario matches {filters:?}");
    run_stage(node, "start", || node.prepare())
        && selected.iter().all(|scenario| {
            run_stage(node, scenario.name, || {
                node.run_as_root(RESET_SCRIPT).assert_success();
                scenario.confinement.apply(node);
                node.take_written_limits();
                (scenario.run)(node);
                assert_node_is_restored(node);
                agent::assert_only_the_idle_agent_runs(node);
            })
        })
}

/// A deleted file would keep its last valid content. The marker is where the log of a failure starts.
const RESET_SCRIPT: &str = "truncate --no-create --size=0 /etc/gpupower/*; rm -f /home/alice/*
    echo $EPOCHSECONDS >/var/tmp/scenario-start";

const DIAGNOSTICS_SCRIPT: &str = "exec 2>&1; set -x
    start=$(cat /var/tmp/scenario-start || echo 0)
    journalctl --no-pager --no-hostname -o short-precise --since=@$start |
        grep -vP ' kernel: (?!.*(oom-killer|Killed process))' | tail -n 200
    systemctl --failed
    ps -N --ppid 2 -o pid,stat,rss,cgroup:70,args:100
    timeout 20 sinfo -o '%T %E'; timeout 20 squeue
    tail -v /home/alice/*.out";

fn run_stage(node: &Node, name: &str, body: impl FnOnce()) -> bool {
    let start = Instant::now();
    let has_passed = catch_unwind(AssertUnwindSafe(body)).is_ok();
    let verdict = if has_passed { "ok" } else { "FAILED" };
    let result_line = format!("vm {name} ... {verdict} in {:.0?}", start.elapsed());
    if !has_passed {
        node.print_console_tail();
        println!("---- power limits ----\n{:?}", node.read_power_limits());
        let diagnostics = node.run_as_root(DIAGNOSTICS_SCRIPT);
        println!("---- guest ----\n{}", diagnostics.stdout);
    }
    println!("{result_line}");
    has_passed
}

#[track_caller]
fn assert_node_is_restored(node: &Node) {
    for gpu in node.read_gpus() {
        assert!(gpu.is_stock(), "not at default settings: {gpu:?}");
    }
    let state = node.run_as_root("sinfo -h -o '%T %E'").assert_success();
    assert_eq!(state, "idle none", "the node's state and reason");
}

/// Runs `line`, which sets a timed limit of 60%, and waits until that has expired.
#[track_caller]
fn assert_timed_limit_expires(node: &Node, line: &str) {
    node.run_as_root(line).assert_success();
    node.wait_for_power_limits([700; 4]);
    assert_eq!(node.take_written_limits(), [[420, 700]; 4]);
}

/// `expected` is `key=value` words.
#[track_caller]
fn assert_record_matches(record: &Record, expected: &str) {
    for (key, value) in parse_record(expected) {
        assert_eq!(record.get(&key), Some(&value), "key {key} of {record:?}");
    }
}

#[track_caller]
fn assert_text_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// The energy that the GPUs have used since their counters summed to `start_mj`.
#[track_caller]
fn read_joules_since(node: &Node, start_mj: u64) -> u64 {
    let used_mj = node.read_energy_mj() - start_mj;
    assert!(used_mj > 0, "no load has run");
    (used_mj + 500) / 1000
}
