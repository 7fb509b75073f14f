//! Commands that run in a cgroup which hides GPUs, or which ends with them.

use serde_json::{Value, json};

use super::*;

pub fn commands_in_a_job_use_node_indexes(node: &Node) {
    let first_job_id = node.submit_blocking_job("--gpus=1", "");
    let job_id = node.submit_blocking_job(
        &format!("--gpus=2 {TRAINING_OPTION}"),
        "gpupower status --format json >status.json; echo status exited with $?
        gpupower check; echo check exited with $?",
    );
    assert_eq!(node.read_power_limits(), [700, 595, 595, 700]);

    let output = node.read_job_output(job_id);
    assert_text_contains(&output, "status exited with 0");
    assert_text_contains(&output, "check exited with 0");
    assert!(!output.contains("lost"), "{output}");
    let status: Value = serde_json::from_str(&node.wait_for_home_file("status.json")).unwrap();
    let gpus = status["gpus"]
        .as_array()
        .expect("status has no gpus")
        .iter();
    let capped_gpus = gpus.filter(|gpu| gpu["limit_w"] == 595.0);
    let capped_indexes: Vec<_> = capped_gpus.map(|gpu| &gpu["index"]).collect();
    assert_eq!(capped_indexes, [1, 2], "{status:#}");

    node.release_barrier(first_job_id, "end");
    node.unblock_job(job_id);
    node.wait_until_finished(first_job_id);
}

/// systemd kills every process of a unit when the unit ends.
pub fn timed_limit_expires_after_its_unit_has_ended(node: &Node) {
    assert_timed_limit_expires(
        node,
        &format!("systemd-run --wait --pipe {TIMED_LIMIT_COMMAND}"),
    );
}

/// The BMC is port 1 of the loopback address, which is closed. So the limit is written as the file
/// that `limit set` leaves, and any `--out-of-band` command starts the scheduler.
pub fn out_of_band_limit_expires_after_its_unit_has_ended(node: &Node) {
    const STATE_PATH: &str = "/var/lib/gpupower/bmc/1.json";
    node.write_file(
        CONFIG_PATH,
        "[bmc]\naddress = '127.0.0.1:{node}'\ncredentials_file = '/absent'\nca_file = '/absent'\n",
    );
    let save_limit = |end: &str| {
        let limit = json!({
            "name": "default", "origin": "command", "value": "60%", "total": false,
            "workload_profiles": [], "start": null, "end": end,
        });
        let state = json!({
            "format": 1, "limits": [limit], "gpus": {}, "late_write_until": null, "next_check": end,
        });
        node.write_file("/var/lib/gpupower/bmc.draft", &state.to_string());
        let line = format!("cd /var/lib/gpupower; mkdir -p bmc; mv bmc.draft {STATE_PATH}");
        node.run_as_root(&line).assert_success();
    };
    save_limit("2200-01-01T00:00:00Z");
    let output =
        node.run_as_root("systemd-run --wait --pipe --collect gpupower limit show --out-of-band");
    output.assert_output_contains("/absent");
    save_limit("2001-01-01T00:00:00Z");
    node.wait_for_output("ls /var/lib/gpupower/bmc", str::is_empty);
}
