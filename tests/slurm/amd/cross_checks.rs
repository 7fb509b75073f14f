//! gpupower and the simulator against programs of others: Slurm's rsmi plugin and amd-smi.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox};
use serde_json::Value;

use super::query_node_json;
use crate::common::*;

/// In PCI order. The last two are swapped against the order of their device files.
const MINORS: [u32; 4] = [0, 1, 3, 2];

/// The render minor behind each of Slurm's numbers, as slurmd itself lists them.
fn query_slurmd_minors(cluster: &Cluster) -> Vec<u64> {
    let output = cluster.node_shell("n1").run("slurmd -G -N n1").text();
    let parse_minor = |line: &str| {
        let text = line.split_once(" File=/dev/dri/renderD")?.1;
        text.split(|c: char| !c.is_ascii_digit())
            .next()?
            .parse()
            .ok()
    };
    let lines = output.lines().filter(|line| line.contains("Gres Name=gpu"));
    lines.filter_map(parse_minor).collect()
}

#[test]
fn numbering_agrees_with_slurms_rsmi_plugin() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("MI210", 4).minors(&MINORS))
        .gres_conf("AutoDetect=rsmi")
        .rocm_tools();
    run_in_sandbox(spec, |cluster| {
        // ROCm 5 lists by card number, and ROCm 6 by PCI address.
        let last_minors = if cluster.slurm_release() < (24, 11) {
            [130, 131]
        } else {
            [131, 130]
        };
        assert_eq!(
            query_slurmd_minors(cluster),
            [[128, 129], last_minors].concat()
        );
        let report = query_node_json(cluster, "n1", "check");
        let mappings = report["mapping"].as_array().expect("mappings").iter();
        let minors: Vec<_> = mappings.map(|gpu| gpu["minor"].as_u64()).collect();
        assert_eq!(minors, [Some(128), Some(129), None, None], "{report}");
        assert_text_contains(&report["findings"].to_string(), "set ConstrainDevices=yes");

        let job = submit_blocking_job(
            cluster,
            "--power-profile MAX-Q-HPC,max_gpu_clock=1200MHz --gpus=4",
        );
        assert_eq!(read_power_limits(cluster, "n1"), [270, 270, 300, 300]);
        // Slurm 22.05 writes the level `auto` at the end of each step.
        gpupower_sandbox::wait_until("the clock ceiling", 30, || {
            cluster.sim("n1").gpu(0).gpu_lock == Some((500, 1200))
        });
        unblock_job(cluster, job);
        assert_text_contains(&cluster.read_job_output(job), "depends on ROCm's release");
        assert_default_settings(cluster);
    });
}

/// One object for each GPU.
fn query_amd_smi(cluster: &Cluster, arguments: &str) -> Vec<Value> {
    let output = cluster
        .node_shell("n1")
        .run(&format!("amd-smi {arguments} --json"));
    let json: Value =
        serde_json::from_str(&output.assert_success()).unwrap_or_else(|_| panic!("{output}"));
    json["gpu_data"]
        .as_array()
        .unwrap_or_else(|| panic!("{output}"))
        .clone()
}

fn read_amd_smi_joules(cluster: &Cluster) -> Vec<f64> {
    let gpus = query_amd_smi(cluster, "metric --energy");
    let get_joules = |gpu: &Value| gpu["energy"]["total_energy_consumption"]["value"].as_f64();
    gpus.iter()
        .map(|gpu| get_joules(gpu).unwrap_or_else(|| panic!("{gpu}")))
        .collect()
}

#[test]
fn every_metrics_layout_is_measured_as_amd_smi_reads_it() {
    let spec = ClusterSpec::default().gpus(NodeSpec::new("MI300X", 7));
    let spec = if is_amd_suite() {
        spec.rocm_tools()
    } else {
        spec
    };
    run_in_sandbox(spec, |cluster| {
        super::simulator::check_refusals(cluster);
        let sim = cluster.sim("n1");
        sim.edit_all(|gpu| gpu.amd_mut().metrics_revision = 3 + gpu.minor as u8);
        // amd-smi has no options for energy and limits where the CPU shows a hypervisor.
        cluster
            .node_shell("n1")
            .run("sed s/hypervisor// /proc/cpuinfo >/tmp/cpuinfo && mount -n --bind /tmp/cpuinfo /proc/cpuinfo")
            .assert_success();
        let before = sim.gpus();
        let amd_smi_before = is_amd_suite().then(|| read_amd_smi_joules(cluster));
        let job = cluster.submit_job(
            &format!("{TRAINING_OPTION} --gpus=7"),
            &format!("{BLOCKING_SCRIPT}\ngpu-load --seconds 2"),
        );
        wait_until_started(job);
        if is_amd_suite() {
            for gpu in query_amd_smi(cluster, "static --limit") {
                assert_eq!(
                    gpu["limit"]["ppt0"]["socket_power_limit"]["value"], 675,
                    "{gpu}"
                );
            }
        }
        unblock_job(cluster, job);
        assert_record_matches(&cluster.wait_for_record(job), "gpus=7 status=ok");
        wait_until_published(cluster);
        let json = query_job_json(cluster, job);
        let amd_smi_after = is_amd_suite().then(|| read_amd_smi_joules(cluster));
        for (index, (first, last)) in before.iter().zip(sim.gpus()).enumerate() {
            let gpu = &json["detail"]["gpus"][index];
            let joules = (last.energy_mj - first.energy_mj + 500) / 1000;
            assert_eq!(gpu["energy_j"], joules, "{gpu}");
            // Layouts before 1.6 have no residency counters.
            assert_eq!(
                gpu["cap_pct"].as_u64().map(|pct| pct > 0),
                (index >= 3).then_some(true),
                "{gpu}"
            );
            if let Some((first, last)) = amd_smi_before.as_ref().zip(amd_smi_after.as_ref()) {
                // amd-smi rounds the counter's unit to 15.3 µJ, which is 0.27% too high.
                let ratio = (last[index] - first[index]) / joules as f64;
                assert!((1.0017..1.0037).contains(&ratio), "{ratio} for {gpu}");
            }
        }

        sim.edit_all(|gpu| gpu.amd_mut().metrics_revision = 10);
        let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), LOAD_COMMAND);
        assert_record_matches(
            &cluster.wait_for_record(job),
            "energy_j= limit_w=675 status=unavailable",
        );
        assert_text_contains(&cluster.read_syslog(), "gpu_metrics has layout 1.10");
        assert_default_settings(cluster);
    });
}
