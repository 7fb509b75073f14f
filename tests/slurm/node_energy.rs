//! Whole-node energy. Each node's `/sys` is replaced by a directory of plain files.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_until, write_file};
use serde_json::Value;

use crate::common::*;

const RAPL_RANGE_J: u64 = 262_143;
const ACPI_WATTS: u64 = 20_000;
const ACPI_DIRECTORY: &str = "class/hwmon/hwmon0/device";
const CRAY_ENERGY_FILE: &str = "cray/pm_counters/energy";

fn get_sysfs_path(node: &str, path: &str) -> String {
    format!("/run/sysfs/{node}/{path}")
}

/// Atomically, as a reader of sysfs never sees half of a value.
fn write_attribute(node: &str, path: &str, value: impl ToString) {
    let path = get_sysfs_path(node, path);
    write_file(format!("{path}.new"), &(value.to_string() + "\n"), 0o666);
    std::fs::rename(format!("{path}.new"), path).unwrap();
}

fn write_cray_energy(node: &str, joules: u64) {
    write_attribute(node, "cray/pm_counters/startup", 1);
    write_attribute(node, "cray/pm_counters/power", "500 W 1734094386309238 us");
    write_attribute(
        node,
        CRAY_ENERGY_FILE,
        format!("{joules} J 1734094386309238 us"),
    );
}

fn write_rapl_energy(node: &str, package_j: u64, memory_j: u64) {
    for (zone, name, joules) in [("0", "package-0", package_j), ("0:0", "dram", memory_j)] {
        let directory = format!("class/powercap/intel-rapl:{zone}");
        let write = |file, value| write_attribute(node, &format!("{directory}/{file}"), value);
        write("name", name.to_owned());
        write("max_energy_range_uj", format!("{RAPL_RANGE_J}000000"));
        write("energy_uj", format!("{}000000", joules % RAPL_RANGE_J));
    }
}

fn mount_simulated_sysfs(cluster: &Cluster, node: &str) {
    let root = get_sysfs_path(node, "");
    let command = format!(
        "mkdir -p {root}module {root}devices && mount -n --bind /sys/module {root}module &&
         mount -n --bind /sys/devices {root}devices && mount -n --rbind {root} /sys"
    );
    cluster.node_shell(node).run(&command).assert_success();
}

fn has_meter_file(cluster: &Cluster, node: &str, job: u32) -> bool {
    let path = cluster.state_dir(node).join(format!("jobs/{job}.meter"));
    path.exists()
}

fn submit_metered_job(cluster: &Cluster, args: &str) -> u32 {
    let job = submit_blocking_job(cluster, args);
    wait_until("the meter on n1", 30, || has_meter_file(cluster, "n1", job));
    job
}

/// Each run adds 5000 J to the counter of n1.
fn assert_tune_measures_non_gpu_watts(cluster: &Cluster) {
    let program = format!(
        "{LOAD_COMMAND}; read joules _ </sys/{CRAY_ENERGY_FILE};
         echo $((joules + 5000)) J 1<>/sys/{CRAY_ENERGY_FILE}"
    );
    let command = format!(
        "salloc -Q -w n1 --exclusive --gpus=2 gpupower --format json tune --goal perf-per-watt \
         --max-runs 10 -- sh -c '{program}'"
    );
    let output = cluster
        .login_shell()
        .user("alice")
        .timeout(150)
        .run(&command);
    let results: Value =
        serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
    // The simulated counter has not advanced when the first run starts, so that run has no reading.
    let runs = &results["runs"].as_array().unwrap()[1..];
    let sum_runs = |key: &str| {
        runs.iter()
            .map(|run| run[key].as_f64().unwrap())
            .sum::<f64>()
    };
    let expected_w = (5000.0 * runs.len() as f64 - sum_runs("energy_j")) / sum_runs("seconds");
    assert_eq!(results["non_gpu_watts_measured"], true);
    let measured_w = results["non_gpu_watts"].as_f64().unwrap();
    assert!((measured_w - expected_w).abs() <= 1.0, "{results}");
}

/// n1 has Cray's counters and n2 an ACPI meter. Both have RAPL.
#[test]
fn only_a_job_that_has_its_nodes_to_itself_gets_their_energy() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("H100", 2))
        .slurm_conf("PartitionName=night Nodes=ALL OverSubscribe=FORCE:2")
        .timeout(400);
    run_in_sandbox(spec, |cluster| {
        write_cray_energy("n1", 1_000_000);
        write_attribute("n2", &format!("{ACPI_DIRECTORY}/name"), "power_meter");
        let acpi_file = format!("{ACPI_DIRECTORY}/power1_average");
        write_attribute("n2", &acpi_file, ACPI_WATTS * 1_000_000);
        for node in cluster.nodes() {
            write_rapl_energy(node, RAPL_RANGE_J - 100, 0);
            mount_simulated_sysfs(cluster, node);
        }
        let check = cluster.node_shell("n2").run("gpupower check");
        check.assert_output_contains("gets its energy from acpi; RAPL measures its CPUs");

        // The package's counter wraps. A step with a profile reports its own part, for `tune`.
        let exclusive = submit_metered_job(cluster, "-w n1 --exclusive");
        write_cray_energy("n1", 1_030_000);
        write_rapl_energy("n1", RAPL_RANGE_J + 300, 50);
        let step = cluster.run_as_alice(&format!(
            "SLURM_GPUPOWER_REPORT=1 srun --jobid={exclusive} --overlap -n1 --gpus=2 --power-profile=none \
             sh -c 'echo 1036000 J 1<>/sys/{CRAY_ENERGY_FILE}'"
        ));
        step.assert_output_contains(",node_mj:6000000,");
        let metrics = cluster.node_shell("n1").user("bob").run("gpupower metrics");
        metrics.assert_output_contains(&format!(
            "gpupower_job_node_energy_joules_total{{slurm_job=\"{exclusive}\",source=\"cray\"}} 36000"
        ));
        assert_eq!(query_job_json(cluster, exclusive)["node_energy_j"], 36_000);
        unblock_job(cluster, exclusive);
        assert_record_matches(
            &cluster.wait_for_record(exclusive),
            "node_energy_j=36000 node_energy_source=cray cpu_energy_j=400 memory_energy_j=50 status=ok",
        );
        assert_text_contains(
            &cluster.read_job_output(exclusive),
            "whole-node energy on n1: 36000 J",
        );
        let text = cluster.run_as_alice(&format!("gpupower job {exclusive}"));
        text.assert_output_contains("(36000 J), GPUs included, source cray");

        // A job with every CPU holds its nodes too.
        let two_nodes = submit_metered_job(cluster, "-N2 -n2 -c32 --gpus-per-node=1");
        write_cray_energy("n1", 1_136_000);
        wait_until("the agent's first sample on n2", 30, || {
            query_job_json(cluster, two_nodes)["node_energy_source"] == "mixed"
        });
        unblock_job(cluster, two_nodes);
        let record = cluster.wait_for_record(two_nodes);
        assert_record_matches(&record, "node_energy_source=mixed cpu_energy_j=");
        let second_node = &query_job_json(cluster, two_nodes)["detail"]["nodes"][1];
        let acpi_j = second_node["node_energy_j"].as_u64().unwrap();
        assert_record_matches(&record, &format!("node_energy_j={}", 100_000 + acpi_j));
        // The meter and the GPUs' counters are read at different moments of each hook.
        let metered_s = acpi_j as f64 / ACPI_WATTS as f64;
        assert!(
            (metered_s - second_node["seconds"].as_f64().unwrap()).abs() < 3.0,
            "{second_node}"
        );

        let partial = submit_blocking_job(cluster, "-w n1 --gpus=2");
        write_cray_energy("n1", 2_000_000);
        unblock_job(cluster, partial);

        let oversubscribed = submit_blocking_job(cluster, "-w n1 -p night -c32 --gpus=2");
        let neighbor = cluster.submit_job("-w n1 -p night", BLOCKING_SCRIPT);
        wait_until_started(neighbor);
        wait_until("the agent to see the other job", 30, || {
            !has_meter_file(cluster, "n1", oversubscribed)
        });
        write_cray_energy("n1", 3_000_000);
        signal_blocking_script(neighbor);
        unblock_job(cluster, oversubscribed);

        // Opening a FIFO blocks, like a meter whose BMC hangs. No hook may wait for it.
        let acpi_path = get_sysfs_path("n2", &acpi_file);
        cluster
            .run_as_root(&format!("rm {acpi_path} && mkfifo {acpi_path}"))
            .assert_success();
        let hung = cluster.run_job(
            "-w n2 --exclusive",
            &format!("srun --power-profile=none {LOAD_COMMAND}"),
        );
        for job in [partial, oversubscribed, hung] {
            let record = cluster.wait_for_record(job);
            assert_record_matches(
                &record,
                "node_energy_j= node_energy_source= cpu_energy_j= status=ok",
            );
        }
        cluster.assert_no_drain();

        cluster.wait_for_final_state(hung);
        let report = cluster.run_as_root("gpupower report --start now-1hour --end now+1hour");
        report.assert_output_contains("kWh for 2 of 5 GPU jobs (40%), of which the GPUs drew");
        let report =
            cluster.run_as_root("gpupower --format json report --start now-1hour --end now+1hour");
        let report: Value = serde_json::from_str(&report.assert_success()).unwrap();
        assert_eq!(report["total"]["node_energy_j"], 136_000 + acpi_j);
        assert_eq!(report["total"]["cpu_energy_j"], 400);

        assert_tune_measures_non_gpu_watts(cluster);
    });
}

/// Slurm's own plugin reads the simulated counter, which gpupower is told not to use.
#[test]
fn consumed_energy_of_an_exclusive_job_is_its_node_energy() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .gpupower_toml("node_energy_sources = [\"slurm\"]")
        .slurm_conf(
            "AcctGatherEnergyType=acct_gather_energy/pm_counters
             JobAcctGatherType=jobacct_gather/linux
             JobAcctGatherFrequency=task=1,energy=1
             PrologFlags=Contain",
        );
    run_in_sandbox(spec, |cluster| {
        write_cray_energy("n1", 1_000_000);
        mount_simulated_sysfs(cluster, "n1");
        cluster.slurmd("n1").restart();
        let job = submit_metered_job(cluster, "--exclusive");
        write_cray_energy("n1", 1_050_000);
        wait_until("Slurm's sample of the extern step", 30, || {
            let command = format!("sstat -n -P -j {job}.extern -o consumedenergyraw");
            cluster.run_as_root(&command).stdout.trim() == "50000"
        });
        unblock_job(cluster, job);
        assert_record_matches(&cluster.wait_for_record(job), "node_energy_source=slurm");
        wait_until("the job's ConsumedEnergy", 30, || {
            cluster.query_sacct(job, "consumedenergyraw") == "50000"
        });
        assert_eq!(query_job_json(cluster, job)["node_energy_j"], 50_000);
    });
}
