//! AMD Instinct GPUs. The main job, the restore tests and the random schedules cover them too.

mod cross_checks;
mod simulator;

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_until};
use serde_json::Value;

use crate::common::*;

/// Runs `gpupower` with `arguments` on `node`, whatever its exit status.
fn query_node_json(cluster: &Cluster, node: &str, arguments: &str) -> Value {
    let command = format!("gpupower --format json {arguments}");
    let output = cluster.node_shell(node).run(&command);
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"))
}

fn list_clock_ranges(cluster: &Cluster, node: &str) -> Vec<Option<(u32, u32)>> {
    let gpus = cluster.sim(node).gpus();
    gpus.iter().map(|gpu| gpu.gpu_lock).collect()
}

fn check_job_on_both_vendors(cluster: &Cluster) {
    let meter = EnergyMeter::start(cluster);
    let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} -N2 --gpus-per-node=2"));
    assert_eq!(read_power_limits(cluster, "n1"), [595, 595]);
    assert_eq!(read_power_limits(cluster, "n2"), [675, 675]);
    unblock_job(cluster, job);
    let joules = meter.joules(cluster);
    assert_record_matches(
        &cluster.wait_for_record(job),
        &format!(
            "energy_j={joules} gpus=4 nodes=2/2 limit_w=595 limit_max_w=675 model=mixed status=ok"
        ),
    );
}

fn check_floor_steps_and_site_limit(cluster: &Cluster) {
    // The step's percentage is of the board's peak clock, not of the job's ceiling.
    let step = format!(
        "srun --power-profile none,max_gpu_clock=50%,power_limit=300.5W bash -c '{BLOCKING_SCRIPT}'"
    );
    let job = cluster.submit_job(
        "--power-profile MAX-Q-Inference,power_limit=10W -w n2 --gpus=1",
        &format!("{BLOCKING_SCRIPT}\n{step}"),
    );
    for (limit_w, ceiling_mhz) in [(250, 1890), (300, 1050)] {
        wait_until_started(job);
        assert_eq!(read_power_limits(cluster, "n2"), [limit_w, 750]);
        assert_eq!(
            list_clock_ranges(cluster, "n2"),
            [Some((500, ceiling_mhz)), None]
        );
        signal_blocking_script(job);
    }
    cluster.wait_until_finished(job);
    let output = cluster.read_job_output(job);
    assert_text_contains(&output, "below the board's minimum, so 250 W is used");
    assert!(!output.contains("not applied"), "{output}");

    let shell = cluster.node_shell("n2");
    shell.run("gpupower limit set 60%").assert_success();
    assert_eq!(read_power_limits(cluster, "n2"), [450, 450]);
    shell.run("gpupower limit clear").assert_success();
}

fn check_self_test(cluster: &Cluster) {
    let sim = cluster.sim("n2");
    sim.edit_all(|gpu| gpu.idle_draw = true);
    sim.edit(1, |gpu| gpu.energy_stalled = true);
    let report = query_node_json(cluster, "n2", "self-test --change-gpus");
    let tests = report["tests"].as_array().expect("tests").iter();
    let not_passed: Vec<_> = tests
        .filter(|test| test["result"] != "passed")
        .map(|test| format!("{} {} {}", test["gpu"], test["test"], test["result"]).replace('"', ""))
        .collect();
    assert_eq!(
        not_passed,
        ["0 wpps skipped", "1 wpps skipped", "1 energy failed"],
        "{report}"
    );
}

#[test]
fn one_cluster_holds_both_vendors() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("H100", 2))
        .node_gpus("n2", NodeSpec::new("MI300X", 2));
    run_in_sandbox(spec, |cluster| {
        check_job_on_both_vendors(cluster);
        check_floor_steps_and_site_limit(cluster);
        let status = query_node_json(cluster, "n2", "status");
        assert_eq!(status["gpus"][1]["name"], "AMD Instinct MI300X");
        assert_eq!(status["gpus"][1]["uuid"], cluster.sim("n2").gpu(1).uuid);
        assert_eq!(status["gpus"][1]["max_clock_mhz"], 2100);
        check_self_test(cluster);
        assert_default_settings(cluster);
    });
}

#[test]
fn mi250x_is_managed_whole_and_dies_and_partitions_are_left_alone() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("MI250X", 4))
        .node_gpus("n2", NodeSpec::new("MI300X", 4))
        .gres_conf(
            "NodeName=n1 Name=gpu File=/dev/dri/renderD[128-131]\n\
             NodeName=n2 Name=gpu File=/dev/dri/renderD[128,129,136,144]",
        )
        .profiles_toml(CAP_AND_LOCK_PROFILE);
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let step = format!("srun --gpus=1 --power-profile none,power_limit=300W {LOAD_COMMAND}");
        let script = format!("{LOAD_COMMAND}\n{step}\n{BLOCKING_SCRIPT}");
        let module_job = cluster.submit_job("--power-profile both -w n1 --gpus=2", &script);
        wait_until_started(module_job);
        assert_text_contains(
            &cluster.read_job_output(module_job),
            "it is left alone (shared-gpu)",
        );
        let joules = meter.joules(cluster);
        let die_job = submit_blocking_job(cluster, "--power-profile both -w n1 --gpus=1");
        // The simulator shows half of a module's cap on each die.
        assert_eq!(read_power_limits(cluster, "n1"), [250, 250, 280, 280]);
        let range = Some((500, 1410));
        assert_eq!(list_clock_ranges(cluster, "n1"), [range, range, None, None]);
        unblock_job(cluster, die_job);
        assert_text_contains(&cluster.read_job_output(die_job), "one die of an MI250X");
        unblock_job(cluster, module_job);
        assert_eq!(list_written_minors(cluster, "n1"), [0, 1]);
        assert_record_matches(
            &cluster.wait_for_record(module_job),
            &format!("energy_j={joules} gpus=1 limit_w=500 clock_mhz=500-1410 cap_pct="),
        );

        let sim = cluster.sim("n2");
        sim.edit(0, |gpu| gpu.amd_mut().compute_partition = "DPX".into());
        let partition_job = cluster.run_job("--power-profile both -w n2 --gpus=2", "true");
        assert_text_contains(
            &cluster.read_job_output(partition_job),
            "a partition of a GPU",
        );
        assert_eq!(sim.writes(), []);
        for job in [die_job, partition_job] {
            let record = cluster.wait_for_record(job);
            assert_record_matches(&record, "energy_j= status=shared-gpu+not-applied");
        }
        assert_default_settings(cluster);
    });
}

#[test]
fn auto_lowers_the_clock_within_the_bound_and_claims_no_signal() {
    if !is_amd_suite() {
        return;
    }
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("MI300X", 1))
        .timeout(400);
    run_in_sandbox(spec, |cluster| {
        let script = format!(
            "srun gpu-load --seconds 600 --kind memory &\n{BLOCKING_SCRIPT}\nkill $!; wait"
        );
        let job = cluster.submit_job("--power-profile auto,max_slowdown=10% --gpus=1", &script);
        let (sim, mut lowest_mhz) = (cluster.sim("n1"), 2100);
        wait_until("a saving", 240, || {
            lowest_mhz = lowest_mhz.min(sim.gpu(0).load.map_or(2100, |load| load.mhz));
            let tuning = &query_node_json(cluster, "n1", "status")["gpus"][0]["tuning"];
            lowest_mhz < 2100 && tuning["estimate"]["saved_j"]["value"].as_f64() > Some(0.0)
        });
        unblock_job(cluster, job);
        let record = cluster.wait_for_record(job);
        assert_record_matches(&record, "profile=auto signal=unavailable status=ok");
        assert!(
            record["slowdown_pct"].parse::<f64>().unwrap() <= 10.0,
            "{record:?}"
        );
        assert_default_settings(cluster);
    });
}
