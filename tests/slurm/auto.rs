//! The `auto` profile and `max_slowdown`.

use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, Record, run_in_sandbox, wait_for, wait_until,
};
use serde_json::Value;

use crate::common::*;

/// The controller needs about half a minute to lower a memory-bound load's clock this far.
const TUNED_CLOCK_MHZ: u32 = 1700;
const TUNING_TIMEOUT_S: u64 = 240;

/// Runs `load` on each task until the test ends the job's blocking script.
fn build_script(srun_options: &str, load_options: &str) -> String {
    format!(
        "srun {srun_options} gpu-load --seconds 600 {load_options} &\n{BLOCKING_SCRIPT}\nkill $!; wait"
    )
}

fn read_ceiling(cluster: &Cluster, node: &str, minor: u32) -> Option<u32> {
    cluster.sim(node).gpu(minor).gpu_lock.map(|lock| lock.1)
}

#[track_caller]
fn wait_until_tuned(cluster: &Cluster, node: &str, minor: u32, max_mhz: u32) {
    wait_until(
        &format!("a ceiling of {max_mhz} MHz or less on {node}"),
        TUNING_TIMEOUT_S,
        || read_ceiling(cluster, node, minor).is_some_and(|mhz| mhz <= max_mhz),
    );
}

/// In the middle of a window, the tuner holds no lock and is not about to change the setting.
#[track_caller]
fn wait_for_ceiling_in_mid_window(cluster: &Cluster, node: &str) {
    wait_until(
        "the middle of a window with a ceiling",
        TUNING_TIMEOUT_S,
        || jiff::Timestamp::now().as_second() % 4 == 1 && read_ceiling(cluster, node, 0).is_some(),
    );
}

fn read_tuning_status(cluster: &Cluster, node: &str, index: usize) -> Value {
    let output = cluster
        .node_shell(node)
        .user("alice")
        .run("gpupower --format json status");
    let status: Value = serde_json::from_str(&output.stdout).expect("JSON");
    status["gpus"][index]["tuning"].clone()
}

/// The processes on `node` whose command line contains `word` after the hook's name.
fn list_hook_pids(cluster: &Cluster, node: &str, word: &str) -> Vec<u32> {
    let is_match = |pid: &u32| {
        let line = std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        line.split_once("gpupower-hook\0")
            .is_some_and(|(_, arguments)| arguments.contains(word))
    };
    cluster
        .list_pids(node)
        .into_iter()
        .filter(is_match)
        .collect()
}

/// Returns the ID of the process that it has signalled.
fn signal_hook(cluster: &Cluster, node: &str, word: &str, signal: &str) -> u32 {
    let pid = wait_for(&format!("the {word} process on {node}"), 60, || {
        list_hook_pids(cluster, node, word).pop()
    });
    cluster
        .run_as_root(&format!("kill -{signal} {pid}"))
        .assert_success();
    pid
}

#[track_caller]
fn assert_saving_within_bound(record: &Record, bound_pct: f64) {
    let read_number = |key: &str| record.get(key).and_then(|text| text.parse::<f64>().ok());
    assert_eq!(
        read_number("max_slowdown_pct"),
        Some(bound_pct),
        "{record:?}"
    );
    assert!(read_number("saved_j") > Some(0.0), "{record:?}");
    // The estimate of so short a job is good to about one point.
    assert!(
        read_number("slowdown_pct").is_some_and(|pct| pct <= bound_pct + 1.0),
        "{record:?}"
    );
}

#[test]
fn synchronous_job_on_four_nodes_saves_energy_within_its_bound() {
    let spec = ClusterSpec::default()
        .nodes(4)
        .gpus(NodeSpec::new("H100", 1))
        .timeout(600);
    run_in_sandbox(spec, |cluster| {
        let script = "srun gpu-load --kind hpc --work 60 --sync /tmp/sync-$SLURM_JOB_ID --shares 1,0.95,0.9,1";
        let job = cluster.submit_job(
            "-N4 --gpus-per-node=1 --power-profile auto,max_slowdown=5%",
            script,
        );
        for node in cluster.nodes() {
            wait_until_tuned(cluster, node, 0, 1965);
        }
        let status = wait_for("the tuner to report", 60, || {
            Some(read_tuning_status(cluster, "n2", 0)).filter(|status| status["state"] == "tuning")
        });
        assert_eq!(status["estimate"]["max_slowdown_pct"], 5.0);
        let shell = cluster.node_shell("n3");
        shell
            .run("gpupower status")
            .assert_output_contains("GPU 0: auto: ");
        shell
            .run("gpupower metrics")
            .assert_output_contains("gpupower_gpu_tuning_saved_joules{");
        wait_until("the job to end", TUNING_TIMEOUT_S, || {
            cluster.read_job_output(job).contains("self-tuning on n1")
        });

        let record = cluster.wait_for_record(job);
        assert_record_matches(&record, "profile=auto nodes=4/4 status=ok");
        assert_saving_within_bound(&record, 5.0);
        let output = cluster.read_job_output(job);
        assert_text_contains(&output, "an estimated");
        println!("{output}{record:?}");
        let speeds = output
            .lines()
            .filter_map(|line| line.strip_prefix("tokens/s: ")?.parse::<f64>().ok());
        let slowdown = 30271.0 / speeds.reduce(f64::max).expect("a speed") - 1.0;
        assert!(
            slowdown > 0.0 && slowdown <= 0.05,
            "the true slowdown is {slowdown}"
        );

        // Each node removes its ceiling in the same windows.
        let list_unlock_windows = |node: &str| -> Vec<u64> {
            let writes = cluster.sim(node).writes().into_iter();
            writes
                .filter(|write| write.call == "ResetGpuLockedClocks")
                .map(|write| write.time_ms / 4000)
                .collect()
        };
        let windows: Vec<_> = cluster
            .nodes()
            .into_iter()
            .map(list_unlock_windows)
            .collect();
        let common = windows[0]
            .iter()
            .filter(|window| windows.iter().all(|other| other.contains(window)));
        assert!(common.count() >= 2, "{windows:?}");

        assert_default_settings(cluster);
        for node in cluster.nodes() {
            wait_until("the tuner to exit", 60, || {
                list_hook_pids(cluster, node, "tune").is_empty()
            });
            let files = std::fs::read_dir(cluster.state_dir(node).join("tuning")).unwrap();
            assert_eq!(files.count(), 0);
        }
    });
}

#[test]
fn tunes_for_a_step_a_default_and_a_window_and_under_caps_limits_and_workload_profiles() {
    let config = r#"
[[defaults]]
profile = "auto"
users = ["bob"]
[[windows]]
from = "00:00"
to = "24:00"
profile = "night"
"#;
    let spec = ClusterSpec::default()
        .nodes(5)
        .gpus(NodeSpec::new("H100", 1))
        .node_gpus("n4", NodeSpec::new("A100", 1))
        .node_gpus("n5", NodeSpec::new("B200", 1))
        .profiles_toml("[profiles.night]\nmax_slowdown = \"10%\"\n")
        .gpupower_toml(config)
        .timeout(600);
    run_in_sandbox(spec, |cluster| {
        let script = build_script("", "--kind memory");
        let step_script = build_script("--power-profile auto", "--kind memory");
        let step_job = cluster.submit_job("-w n1 --gpus=1 --power-profile none", &step_script);
        let capped_job = cluster.submit_job(
            "-w n2 --gpus=1 --power-profile auto,power_limit=600W",
            &script,
        );
        let default_job = cluster.submit_job_as("bob", "-w n3 --gpus=1", &script);
        let window_job = cluster.submit_job("-w n4 --gpus=1", &script);
        let profile_job = cluster.submit_job(
            &format!("-w n5 --gpus=1 {TRAINING_OPTION},max_slowdown=3%"),
            &script,
        );

        wait_until_tuned(cluster, "n2", 0, 1965);
        assert_eq!(read_power_limits(cluster, "n2"), [600]);
        cluster
            .node_shell("n2")
            .run("gpupower limit set 550W")
            .assert_success();
        wait_until_tuned(cluster, "n2", 0, TUNED_CLOCK_MHZ);
        assert_eq!(read_power_limits(cluster, "n2"), [550]);
        cluster
            .node_shell("n2")
            .run("gpupower limit clear")
            .assert_success();
        wait_until_tuned(cluster, "n1", 0, TUNED_CLOCK_MHZ);
        wait_until_tuned(cluster, "n3", 0, TUNED_CLOCK_MHZ);
        wait_until_tuned(cluster, "n4", 0, 1320);
        wait_until_tuned(cluster, "n5", 0, TUNED_CLOCK_MHZ);
        assert_eq!(cluster.sim("n5").gpu(0).enforced_wpps(), [1, 7]);
        // The profiles are part of the baseline, so no baseline window has removed them.
        let writes = cluster.sim("n5").writes();
        let count_writes = |name: &str| writes.iter().filter(|w| w.call.contains(name)).count();
        assert_eq!(count_writes("Profiles"), 1, "{writes:?}");

        cluster
            .run_as_root(&format!("scancel {default_job}"))
            .assert_success();
        for job in [step_job, capped_job, window_job, profile_job] {
            unblock_job(cluster, job);
        }
        for job in [step_job, capped_job, default_job, profile_job] {
            assert_saving_within_bound(&cluster.wait_for_record(job), 3.0);
        }
        assert_record_matches(
            &cluster.wait_for_record(capped_job),
            "limit_w=600 clock_mhz=",
        );
        assert_record_matches(
            &cluster.wait_for_record(profile_job),
            "wpps=1+7 clock_mhz= status=ok",
        );
        // An A100 has no activity counters.
        let record = cluster.wait_for_record(window_job);
        assert_record_matches(
            &record,
            "profile=night max_slowdown_pct=10 signal=unavailable",
        );
        assert!(record["slowdown_ci_pct"].starts_with("0/"), "{record:?}");
        assert_text_contains(
            &cluster.read_job_output(window_job),
            "the progress signal is unavailable",
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn no_setting_outlasts_a_killed_or_hung_tuner_or_agent_by_a_minute() {
    let spec = ClusterSpec::default()
        .nodes(4)
        .gpus(NodeSpec::new("H100", 1))
        .timeout(600);
    run_in_sandbox(spec, |cluster| {
        let script = build_script("", "--kind memory");
        let submit_to =
            |node| cluster.submit_job(&format!("-w {node} --gpus=1 --power-profile auto"), &script);
        let jobs = ["n1", "n2", "n3", "n4"].map(submit_to);

        // Both at once, and this node has no systemd. A stopped process cannot restart the other.
        wait_for_ceiling_in_mid_window(cluster, "n4");
        let pids = ["tune", "agent"].map(|word| signal_hook(cluster, "n4", word, "STOP"));
        cluster
            .run_as_root(&format!("kill -KILL {} {}", pids[0], pids[1]))
            .assert_success();
        let kill_time = std::time::Instant::now();
        let write_count = cluster.sim("n4").writes().len();

        wait_for_ceiling_in_mid_window(cluster, "n1");
        let hung_tuner = signal_hook(cluster, "n1", "tune", "STOP");

        let hang_time = std::time::Instant::now();

        wait_until_tuned(cluster, "n2", 0, 1965);
        let killed_tuner = signal_hook(cluster, "n2", "tune", "KILL");
        wait_until_tuned(cluster, "n3", 0, 1965);
        let killed_agent = signal_hook(cluster, "n3", "agent", "KILL");
        for (node, word, killed) in [("n2", "tune", killed_tuner), ("n3", "agent", killed_agent)] {
            wait_until(&format!("a new {word} process"), 60, || {
                list_hook_pids(cluster, node, word)
                    .iter()
                    .any(|&pid| pid != killed)
            });
        }
        let remaining_s = 60_u64.saturating_sub(hang_time.elapsed().as_secs());
        wait_until("the hung tuner's ceiling to expire", remaining_s, || {
            read_ceiling(cluster, "n1", 0).is_none()
        });
        let remaining_s = 60_u64.saturating_sub(kill_time.elapsed().as_secs());
        wait_until(
            "a new agent to remove the ceiling on n4",
            remaining_s,
            || {
                let writes = cluster.sim("n4").writes();
                writes[write_count..]
                    .iter()
                    .any(|write| write.call == "ResetGpuLockedClocks")
            },
        );
        wait_until("status to show it", 60, || {
            read_tuning_status(cluster, "n1", 0)["state"] == "stopped"
        });
        cluster
            .run_as_root(&format!("kill -KILL {hung_tuner}"))
            .assert_success();

        for node in ["n2", "n3"] {
            wait_until_tuned(cluster, node, 0, TUNED_CLOCK_MHZ);
        }
        for job in jobs {
            unblock_job(cluster, job);
        }
        for job in &jobs[1..] {
            let record = cluster.wait_for_record(job);
            assert_record_matches(&record, "status=ok");
            assert_saving_within_bound(&record, 3.0);
        }
        assert_default_settings(cluster);
    });
}

#[test]
fn self_test_shows_the_controller_converge_and_restores() {
    run_in_sandbox(
        ClusterSpec::default().gpus(NodeSpec::new("H100", 2)),
        |cluster| {
            let shell = cluster.node_shell("n1").timeout(TUNING_TIMEOUT_S);
            let load = "gpu-load --minors 0 --kind memory --seconds 36";
            let output = shell.run(&format!(
                "gpupower self-test --change-gpus --auto -- {load}"
            ));
            let text = output.assert_success();
            println!("{text}");
            for expected in [
                "next: tuning at max_gpu_clock=",
                "passed",
                "an estimated",
                "it had no load",
            ] {
                assert_text_contains(&text, expected);
            }
            assert_default_settings(cluster);
            let output = cluster
                .node_shell("n1")
                .run("gpupower self-test --change-gpus --auto -- /missing");
            assert_text_contains(&output.assert_failure(), "cannot run /missing");
        },
    );
}

#[test]
fn tuner_exits_with_a_job_whose_gpu_is_lost() {
    run_in_sandbox(
        ClusterSpec::default().gpus(NodeSpec::new("H100", 1)),
        |cluster| {
            let job = submit_blocking_job(cluster, "--gpus=1 --power-profile auto");
            let has_tuner = || !list_hook_pids(cluster, "n1", "tune").is_empty();
            wait_until("the tuner's start", 60, has_tuner);
            cluster.sim("n1").edit(0, |gpu| gpu.lost = true);
            unblock_job(cluster, job);
            wait_until("the tuner's exit", 120, || !has_tuner());
        },
    );
}
