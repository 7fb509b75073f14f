//! Installs the current build over a released one on a running cluster. Run by `make test-upgrade`.

#[expect(dead_code, reason = "only some of the shared helpers are used")]
#[path = "../slurm/common.rs"]
mod common;

use std::{env, fs};

use common::*;
use gpupower_sandbox::nvml_sim::DriverModel;
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_until};

const PROFILES: &str = r#"
[profiles.job]
power_limit = "800W"
max_gpu_clock = "1500MHz"
memory_clock = "3402MHz"
wpps = ["max-q"]

[profiles.step]
power_limit = "600W"
"#;

/// The released build mistakes a driver's delayed read-back for another program's change.
fn build_spec() -> ClusterSpec {
    ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("B200", 3).driver_model(DriverModel::IDEAL))
        .profiles_toml(PROFILES)
}

/// Runs the project's installer. Running processes keep the released plugin and hook.
fn install_current_build(cluster: &Cluster) {
    let build = env::var("GPUPOWER_UPGRADE_TO").expect("GPUPOWER_UPGRADE_TO");
    let installer = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/install.sh");
    let released_hook = fs::read(HOOK_PATH).unwrap();
    cluster
        .run_as_root(&format!("{installer} {build} '' /usr/local"))
        .assert_success();
    assert!(fs::read(HOOK_PATH).unwrap() != released_hook);
}

fn run_gpupower(cluster: &Cluster, args: &str) -> String {
    let output = cluster.node_shell("n1").run(&format!("gpupower {args}"));
    output.assert_success()
}

#[track_caller]
fn wait_for_power_limits(cluster: &Cluster, node: &str, expected: [u32; 3]) {
    wait_until(&format!("the limits {expected:?} on {node}"), 90, || {
        read_power_limits(cluster, node) == expected
    });
}

#[test]
#[ignore = "run by make test-upgrade"]
fn running_job_step_limit_and_spool_survive_an_upgrade() {
    run_in_sandbox(build_spec().timeout(300), |cluster| {
        let job_option = "-N2 --gpus-per-node=2 --power-profile job";
        // A baseline that is not the board's default is known from the journal alone.
        cluster.sim("n2").edit_all(|gpu| gpu.limit_mw = 950_000);
        run_gpupower(cluster, "limit set 900W");

        cluster.slurmdbd().stop();
        let meter = EnergyMeter::start(cluster);
        let spooled_job = cluster.run_job(job_option, &format!("srun {LOAD_COMMAND}"));
        let spooled_joules = meter.joules(cluster);

        let meter = EnergyMeter::start(cluster);
        let step = format!(
            "srun --power-profile step -N1 -n1 -w n1 bash -c '{LOAD_COMMAND}; {BLOCKING_SCRIPT}'"
        );
        let script = format!("{step}\n{BLOCKING_SCRIPT}\n{step}\nsrun {LOAD_COMMAND}");
        let running_job = cluster.submit_job(job_option, &script);
        wait_until_started(running_job);
        assert_eq!(read_power_limits(cluster, "n1"), [600, 600, 900]);
        assert_eq!(read_power_limits(cluster, "n2"), [800, 800, 950]);
        assert_eq!(list_spool_entries(cluster, "n1").len(), 1);

        install_current_build(cluster);
        assert_text_contains(&run_gpupower(cluster, "limit show"), "900");
        run_gpupower(cluster, "restore");
        assert_eq!(read_power_limits(cluster, "n1"), [600, 600, 900]);

        // The released slurmstepd ends its step through the current hook.
        signal_blocking_script(running_job);
        wait_until_started(running_job);
        assert_eq!(read_power_limits(cluster, "n1"), [800, 800, 900]);
        // The current plugin starts a step of the job that the released prolog started.
        signal_blocking_script(running_job);
        wait_until_started(running_job);
        assert_eq!(read_power_limits(cluster, "n1"), [600, 600, 900]);
        unblock_job(cluster, running_job);
        let running_joules = meter.joules(cluster);
        assert_eq!(read_power_limits(cluster, "n1"), [900; 3]);
        assert_eq!(read_power_limits(cluster, "n2"), [950; 3]);
        assert_text_contains(&cluster.read_job_output(running_job), "GPU energy");

        cluster.slurmdbd().start();
        let settings = "profile=job gpus=4 nodes=2/2 limit_w=800 mem_mhz=3402 wpps=1 status=ok";
        for (job, expected) in [
            (spooled_job, format!("{settings} energy_j={spooled_joules}")),
            (
                running_job,
                format!("{settings} energy_j={running_joules} steps=2"),
            ),
        ] {
            wait_until(
                &format!("both nodes in the record of job {job}"),
                120,
                || {
                    cluster
                        .query_sacct(job, "admincomment")
                        .contains("nodes=2/2")
                },
            );
            assert_record_matches(&cluster.wait_for_record(job), &expected);
        }
        wait_until_published(cluster);

        run_gpupower(cluster, "limit clear");
        cluster.sim("n2").edit_all(|gpu| gpu.limit_mw = 1_000_000);
        assert_default_settings(cluster);
    });
}

#[test]
#[ignore = "run by make test-upgrade"]
fn current_build_reads_records_and_takes_over_background_work() {
    run_in_sandbox(build_spec().timeout(300), |cluster| {
        let job_option = "-N2 --gpus-per-node=2 --power-profile job";
        let script = format!("srun --power-profile step {LOAD_COMMAND}");
        let recorded_job = cluster.run_job(job_option, &script);
        wait_until_published(cluster);
        let released_json = query_job_json(cluster, recorded_job);
        assert_eq!(released_json["status"], "ok");

        cluster.slurmdbd().stop();
        let meter = EnergyMeter::start(cluster);
        let spooled_job = cluster.run_job(job_option, &script);
        run_gpupower(cluster, "limit set 700W --for 10s");
        assert_eq!(read_power_limits(cluster, "n1"), [700; 3]);

        // Without the released background processes, only the current build can do their work.
        for node in cluster.nodes() {
            cluster.crash_node(node);
        }
        install_current_build(cluster);
        cluster.slurmdbd().start();
        for node in cluster.nodes() {
            cluster.slurmd(node).start();
        }

        wait_for_power_limits(cluster, "n1", [1000; 3]);
        wait_until_published(cluster);
        let expected = format!(
            "energy_j={} nodes=2/2 steps=1 status=ok",
            meter.joules(cluster)
        );
        assert_record_matches(&cluster.wait_for_record(spooled_job), &expected);
        assert_json_contains(&query_job_json(cluster, recorded_job), &released_json, "");
        assert_default_settings(cluster);
    });
}

/// Asserts that every key of `expected` has the same value in `actual`, except for advice text.
fn assert_json_contains(actual: &serde_json::Value, expected: &serde_json::Value, path: &str) {
    match expected {
        serde_json::Value::Object(keys) => {
            for (key, value) in keys.iter().filter(|(key, _)| *key != "findings") {
                assert_json_contains(&actual[key], value, &format!("{path}.{key}"));
            }
        }
        serde_json::Value::Array(items) => {
            for (index, item) in items.iter().enumerate() {
                assert_json_contains(&actual[index], item, &format!("{path}[{index}]"));
            }
        }
        _ => assert_eq!(actual, expected, "{path}"),
    }
}
