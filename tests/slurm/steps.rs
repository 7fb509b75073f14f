//! `srun --power-profile` inside an allocation.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox};

use crate::common::*;

/// A step that says it has started, and stays until `end` or for good.
fn build_blocking_step(name: &str, args: &str) -> String {
    format!(
        "srun {args} bash -c '{LOAD_COMMAND}; touch /tmp/{name}-$SLURM_NODEID; until [ -e /tmp/end-{name} ]; do sleep 0.05; done'"
    )
}

#[track_caller]
fn wait_until_step_started(cluster: &Cluster, name: &str) {
    cluster.wait_until(&format!("step {name}"), 60, || {
        std::path::Path::new(&format!("/tmp/{name}-0")).exists()
    });
}

fn unblock_step(cluster: &Cluster, name: &str) {
    cluster
        .run_as_root(&format!("touch /tmp/end-{name}"))
        .assert_success();
}

fn build_two_gpu_spec() -> ClusterSpec {
    ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2).minors(&[1, 0]))
        .profiles_toml(CAP_AND_LOCK_PROFILE)
}

#[test]
fn step_profile_applies_on_all_its_nodes_and_job_profile_is_restored() {
    run_in_sandbox(build_two_gpu_spec().nodes(2), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let script = [
            build_blocking_step("a", "--power-profile both --gpus-per-node=1"),
            build_blocking_step("b", "--power-profile none"),
            BLOCKING_SCRIPT.into(),
        ];
        let job = cluster.submit_job(
            &format!("{TRAINING_OPTION} -N2 --gpus-per-node=2"),
            &script.join("\n"),
        );
        wait_until_step_started(cluster, "a");
        cluster.wait_until("both nodes", 30, || {
            std::path::Path::new("/tmp/a-1").exists()
        });
        assert_eq!(
            [
                read_power_limits(cluster, "n1"),
                read_power_limits(cluster, "n2")
            ],
            [[500, 595]; 2]
        );
        let in_step: f64 = meter.joules(cluster).parse().unwrap();
        unblock_step(cluster, "a");
        wait_until_step_started(cluster, "b");
        assert_eq!(
            (
                read_power_limits(cluster, "n1"),
                cluster.sim("n1").gpu(0).gpu_lock
            ),
            (vec![700, 700], None)
        );
        unblock_step(cluster, "b");
        wait_until_started(job);
        assert_eq!(
            [
                read_power_limits(cluster, "n1"),
                read_power_limits(cluster, "n2")
            ],
            [[595, 595]; 2]
        );
        unblock_job(cluster, job);
        assert_default_settings(cluster);
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={} steps=2 status=ok", meter.joules(cluster)),
        );
        assert_text_contains(
            &cluster.read_job_output(job),
            "step 0: profile both on n1 (1 GPU): limit 500 W, clock 345-1410 MHz",
        );
        let shown = cluster
            .run_as_alice(&format!("gpupower job {job}"))
            .assert_success();
        assert!(
            shown
                .lines()
                .any(|line| line.contains("both") && line.contains("1410")),
            "{shown}"
        );
        let logged = cluster.query_database("select info from txn_table where info like '%step=%'");
        let step_mj = |text: &str| {
            text.split_once("mj:")?
                .1
                .split(',')
                .next()?
                .parse::<f64>()
                .ok()
        };
        let total: f64 = logged.split("step=id:0,").skip(1).filter_map(step_mj).sum();
        assert_eq!((total / 1000.0).round(), in_step);
    });
}

#[test]
fn job_profile_is_restored_after_step_is_killed() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        let both = "--power-profile both";
        let script = [
            build_blocking_step("a", both),
            BLOCKING_SCRIPT.into(),
            build_blocking_step("b", both) + " &",
            BLOCKING_SCRIPT.into(),
            "srun --overlap true".into(),
            BLOCKING_SCRIPT.into(),
        ];
        let job = cluster.submit_job(&format!("{TRAINING_OPTION} --gpus=2"), &script.join("\n"));
        wait_until_step_started(cluster, "a");
        cluster
            .run_as_alice(&format!("scancel -s KILL {job}.0"))
            .assert_success();
        wait_until_started(job);
        assert_eq!(read_power_limits(cluster, "n1"), [595, 595]);
        cluster
            .run_as_alice(&format!("touch /tmp/finish-{job}"))
            .assert_success();

        // With its slurmstepd killed nothing runs at the step's end, so the next step tidies up.
        wait_until_step_started(cluster, "b");
        wait_until_started(job);
        let is_stepd = |pid: &u32| {
            std::fs::read_to_string(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|l| l.contains(&format!("[{job}.1")))
        };
        let stepd = cluster
            .list_pids("n1")
            .into_iter()
            .find(is_stepd)
            .expect("the step's slurmstepd");
        cluster
            .run_as_root(&format!("kill -9 {stepd}; touch /tmp/end-b"))
            .assert_success();
        cluster
            .run_as_alice(&format!("touch /tmp/finish-{job}"))
            .assert_success();
        wait_until_started(job);
        assert_eq!(
            (
                read_power_limits(cluster, "n1"),
                cluster.sim("n1").gpu(0).gpu_lock
            ),
            (vec![595, 595], None)
        );
        cluster
            .run_as_root(&format!("scancel {job}"))
            .assert_success();
        cluster.wait_until("the epilog", 60, || {
            read_power_limits(cluster, "n1") == [700, 700]
        });
    });
}

#[test]
fn earlier_of_two_overlapping_steps_keeps_its_profile() {
    run_in_sandbox(build_two_gpu_spec(), |cluster| {
        let wait = "until [ -e /tmp/a-0 ]; do sleep 0.05; done";
        let (a, b) = (
            build_blocking_step("a", "--overlap --power-profile both"),
            build_blocking_step("b", "--overlap --power-profile none,power_limit=300W"),
        );
        let job = cluster.submit_job("--gpus=2", &format!("{a} &\n{wait}\n{b}\nwait"));
        wait_until_step_started(cluster, "b");
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500]);
        unblock_step(cluster, "a");
        cluster.wait_until("the second step's turn", 30, || {
            read_power_limits(cluster, "n1") == [300, 300]
        });
        unblock_step(cluster, "b");
        cluster.wait_until_finished(job);
        assert_text_contains(
            &cluster.read_job_output(job),
            "step 0 has this GPU under its own profile until it ends",
        );
        assert_record_matches(&cluster.wait_for_record(job), "steps=2 status=ok");
        assert_eq!(
            cluster
                .query_database("select info from txn_table where info like '%step=%'")
                .matches("status:overlap")
                .count(),
            2
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn a_step_is_under_the_same_policy_and_stays_within_its_job() {
    let profiles = format!(
        "{CAP_AND_LOCK_PROFILE}allow_accounts = [\"chem\"]\n[profiles.must]\nrequired = true\nallow_accounts = []"
    );
    run_in_sandbox(build_two_gpu_spec().profiles_toml(&profiles), |cluster| {
        let script = "srun --power-profile both echo ran; srun --power-profile must echo never; srun --power-profile bothh true
                      SLURM_STEP_GPUS=0,1 srun --gres=none --power-profile none,power_limit=300W echo step without GPUs";
        let job = cluster.run_job("--gpus=1", script);
        let output = cluster.read_job_output(job);
        assert_text_contains(&output, "step 0: profile both was not applied");
        assert_text_contains(&output, "did you mean \"both\"?");
        assert!(
            output.contains("\nran\n") && !output.contains("never"),
            "{output}"
        );
        assert_text_contains(&output, "\nstep without GPUs\n");
        assert!(!list_written_minors(cluster, "n1").contains(&1));
        assert_default_settings(cluster);
    });
}

#[test]
fn inheriting_steps_open_no_nvml_and_record_size_is_bounded() {
    run_in_sandbox(
        build_two_gpu_spec()
            .gpupower_toml("job_summary = false")
            .timeout(400),
        |cluster| {
            let job = cluster.run_job(
                &format!("{TRAINING_OPTION} --gpus=1"),
                "for i in 1 2 3 4 5; do srun true; done",
            );
            let mut sessions = cluster.sim("n1").sessions();
            sessions.retain(|session| !session.argv.concat().contains("repair"));
            assert_eq!(
                sessions.len(),
                2,
                "the prolog and the epilog, besides the agent"
            );
            assert_record_matches(&cluster.wait_for_record(job), "steps=");

            let job = submit_blocking_job(cluster, "--gpus=1");
            let task = |kind: &str, more: &str| {
                format!(
                    "{HOOK_PATH} --task '{{\"step-{kind}\":{{\"job\":{job},\"step\":'$i',{more}}}}}'"
                )
            };
            let (start, stop) = (
                task("start", "\"option\":\"both\",\"gpus\":[0]"),
                task("end", "\"report\":false"),
            );
            cluster
                .node_shell("n1")
                .timeout(300)
                .run(&format!("for i in $(seq 1000); do {start} && {stop}; done"))
                .assert_success();
            unblock_job(cluster, job);
            assert_record_matches(&cluster.wait_for_record(job), "steps=1000 status=ok");
            assert!(cluster.query_sacct(job, "admincomment").len() < 400);
            assert!(
                cluster
                    .query_database("select max(length(info)) from txn_table")
                    .parse::<u32>()
                    .unwrap()
                    < 16 << 10
            );
        },
    );
}
