//! The main job: a profile is applied, read back, undone and accounted to the joule.

use gpupower_sandbox::{ClusterSpec, NodeSpec, run_in_sandbox};

use crate::common::*;

#[test]
fn one_node_caps_the_jobs_gpus_and_records_their_joules() {
    let build_spec = |board: &str| ClusterSpec::default().gpus(NodeSpec::new(board, 8));
    run_on_both_vendors(build_spec, |cluster| {
        let (default_w, training_w) = get_board_limits(cluster);
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=3"));
        assert_eq!(
            read_power_limits(cluster, "n1"),
            [&[training_w; 3][..], &[default_w; 5]].concat()
        );
        unblock_job(cluster, job);
        assert_default_settings(cluster);
        assert_eq!(list_written_minors(cluster, "n1"), [0, 1, 2]);
        let joules = meter.joules(cluster);
        let expected = format!(
            "profile=MAX-Q-Training energy_j={joules} gpus=3 nodes=1/1 limit_w={training_w} status=ok"
        );
        assert_record_matches(&cluster.wait_for_record(job), &expected);
        let output = cluster.read_job_output(job);
        let lines: Vec<&str> = output
            .lines()
            .filter(|line| line.starts_with("gpupower"))
            .collect();
        assert_eq!(lines.len(), 3, "{output}");
        assert_text_contains(
            output.lines().next().unwrap(),
            &format!("profile MAX-Q-Training on n1 (3 GPUs): limit {training_w} W"),
        );
        assert_text_contains(lines[1], &format!("GPU energy on n1: {joules} J"));
    });
}

#[test]
fn four_nodes_give_one_total() {
    for (board, expected) in [
        ("H100", "limit_w=595 wpps="),
        ("B200", "limit_w=1000 wpps=1+7"),
        ("MI355X", "limit_w=1260 wpps="),
    ]
    .into_iter()
    .filter(|(board, _)| *board != "MI355X" || is_amd_suite())
    {
        run_in_sandbox(
            ClusterSpec::default()
                .nodes(4)
                .gpus(NodeSpec::new(board, 8)),
            |cluster| {
                let meter = EnergyMeter::start(cluster);
                let job = submit_blocking_job(
                    cluster,
                    &format!("{TRAINING_OPTION} --nodes=4 --gpus-per-node=8"),
                );
                assert!(
                    cluster
                        .nodes()
                        .iter()
                        .flat_map(|node| cluster.sim(node).gpus())
                        .all(|gpu| !gpu.is_stock())
                );
                unblock_job(cluster, job);
                assert_default_settings(cluster);
                let joules = meter.joules(cluster);
                assert_record_matches(
                    &cluster.wait_for_record(job),
                    &format!("energy_j={joules} gpus=32 nodes=4/4 status=ok {expected}"),
                );
                assert_text_contains(
                    &cluster.read_job_output(job),
                    "GPU energy on n1 only (1 of 4 nodes)",
                );
                wait_until_published(cluster);
                // The second field has the total too, and then the per-GPU detail.
                assert_text_contains(
                    &cluster.query_sacct(job, "systemcomment"),
                    &format!("{} detail=", cluster.query_sacct(job, "admincomment")),
                );
            },
        );
    }
}

#[test]
fn a_b200_gets_workload_profiles_through_either_interface() {
    for (driver, call) in [
        ("570.86.16", "SetRequestedProfiles"),
        ("590.48", "UpdateProfiles"),
    ] {
        run_in_sandbox(
            ClusterSpec::default().gpus(NodeSpec::new("B200", 2).driver(driver)),
            |cluster| {
                let meter = EnergyMeter::start(cluster);
                let job = submit_blocking_job(
                    cluster,
                    &format!("{TRAINING_OPTION},max_gpu_clock=1900MHz --gpus=1"),
                );
                let gpu = cluster.sim("n1").gpu(0);
                // That step lies beyond the 128 that nvml-wrapper can list.
                assert_eq!(
                    (gpu.enforced_wpps(), gpu.gpu_lock),
                    (vec![1, 7], Some((120, 1897)))
                );
                unblock_job(cluster, job);
                assert_default_settings(cluster);
                assert!(
                    cluster
                        .sim("n1")
                        .writes()
                        .iter()
                        .any(|write| write.call.contains(call) && write.result == 0)
                );
                assert_record_matches(
                    &cluster.wait_for_record(job),
                    &format!(
                        "energy_j={} wpps=1+7 clock_mhz=120-1897 status=ok",
                        meter.joules(cluster)
                    ),
                );
                assert_text_contains(
                    &cluster.read_job_output(job),
                    "max_gpu_clock 1900 MHz is not a step of this board, so 1897 MHz is used",
                );
            },
        );
    }
}

#[test]
fn salloc_srun_and_a_script_line_work_alike() {
    run_in_sandbox(ClusterSpec::default().nodes(4), |cluster| {
        write_script(&format!(
            "#SBATCH --power-profile=max_q_training\n#SBATCH -N4 --gpus-per-node=2\nsrun {LOAD_COMMAND}"
        ));
        let lines = [
            format!("srun {TRAINING_OPTION} --gpus=2 {LOAD_COMMAND}"),
            format!("srun {TRAINING_OPTION} -N4 --gpus-per-node=2 {LOAD_COMMAND}"),
            format!("salloc {TRAINING_OPTION} --gpus=2 srun {LOAD_COMMAND}"),
            format!(
                "salloc {TRAINING_OPTION} -N4 --gpus-per-node=2 sh -c 'srun {LOAD_COMMAND}; srun {LOAD_COMMAND}'"
            ),
            "sbatch --wait -o /tmp/out /tmp/script && cat /tmp/out".to_owned(),
        ];
        for (job, line) in (1..).zip(lines) {
            let meter = EnergyMeter::start(cluster);
            let output = cluster.run_as_alice(&line);
            output.assert_success();
            assert_eq!(
                output.text().matches("profile MAX-Q-Training on").count(),
                1,
                "{}",
                output.text()
            );
            cluster.wait_until_finished(job);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "profile=MAX-Q-Training energy_j={} limit_w=595 status=ok steps=",
                    meter.joules(cluster)
                ),
            );
            assert_default_settings(cluster);
        }
    });
}

fn write_script(text: &str) {
    gpupower_sandbox::write_file("/tmp/script", &format!("#!/bin/sh\n{text}\n"), 0o755);
}

#[test]
fn a_job_without_the_option_is_measured_and_one_without_gpus_never_opens_nvml() {
    run_in_sandbox(
        ClusterSpec::default().gpupower_toml("job_summary = false"),
        |cluster| {
            let plain = cluster.run_job(TRAINING_OPTION, "srun true");
            assert_eq!(cluster.read_job_output(plain), "");
            assert!(cluster.sim("n1").sessions().is_empty());

            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job("--gpus=2", LOAD_COMMAND);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "profile=none energy_j={} limit_w=700 status=ok",
                    meter.joules(cluster)
                ),
            );
            assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
            assert!(
                !cluster.read_job_output(job).contains("GPU energy"),
                "{}",
                cluster.read_job_output(job)
            );
            assert_eq!(cluster.query_sacct(plain, "admincomment"), "");
        },
    );
}

#[test]
fn the_record_has_the_limit_that_the_bmc_enforces_and_the_restore_does_not() {
    run_in_sandbox(
        ClusterSpec::default().gpus(NodeSpec::new("H100", 1).bmc_limit_w(500)),
        |cluster| {
            let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), LOAD_COMMAND);
            assert_record_matches(
                &cluster.wait_for_record(job),
                "limit_w=500 status=bmc-limit",
            );
            assert_text_contains(&cluster.read_job_output(job), "by the BMC");
            assert_eq!(read_power_limits(cluster, "n1"), [700]);
        },
    );
}

#[test]
fn arbitrator_reports_selected_settings() {
    let profiles =
        "[profiles.odd]\npower_limit = \"50W\"\nwpps_oob_ids = [4, 16]\nmemory_clock = \"1593MHz\"";
    let node = NodeSpec::mixed(&["B200", "H100"]);
    run_in_sandbox(
        ClusterSpec::default().gpus(node).profiles_toml(profiles),
        |cluster| {
            let job = submit_blocking_job(cluster, "--power-profile odd --gpus=2");
            assert_eq!(
                (
                    read_power_limits(cluster, "n1"),
                    cluster.sim("n1").gpu(0).wpps
                ),
                (vec![200, 200], vec![13])
            );
            unblock_job(cluster, job);
            let output = cluster.read_job_output(job);
            assert_text_contains(
                &output,
                "power_limit 50 W is below the board's minimum, so 200 W is used",
            );
            assert_text_contains(
                &output,
                "GPU 0: WPPS max-q is dropped: it conflicts with hpc, which has priority",
            );
            assert_text_contains(&output, "GPU 1: the board does not offer WPPS max-q+hpc");
            assert_text_contains(&output, "GPU 1: cannot lock the memory clock");
            assert_default_settings(cluster);
        },
    );
}
