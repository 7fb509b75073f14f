//! `gpupower update`: changing a running job's profile.

use gpupower_sandbox::{ClusterSpec, NodeSpec, run_in_sandbox};

use crate::common::*;

const PROFILES: &str = "[profiles.private]\npower_limit = \"300W\"\nallow_users = [\"bob\"]";

#[test]
fn update_reaches_every_node_under_the_policy_of_a_submission() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("H100", 2))
        .profiles_toml(PROFILES);
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} -N2 --gpus-per-node=1"));
        let run_update = |user: &str, value: &str| {
            cluster
                .login_shell()
                .user(user)
                .run(&format!("gpupower update {job} --power-profile {value}"))
        };
        let assert_limits = |watts: u32| {
            for node in ["n1", "n2"] {
                assert_eq!(read_power_limits(cluster, node), [watts, 700], "{node}");
            }
        };
        assert_text_contains(
            &run_update("alice", "450W").assert_success(),
            "confirmed on 2 of 2 nodes",
        );
        assert_limits(450);
        cluster
            .run_as_alice(&format!("srun --jobid={job} --overlap -N2 {LOAD_COMMAND}"))
            .assert_success();

        assert_text_contains(
            &run_update("alice", "private").assert_failure(),
            "is not allowed",
        );
        assert_text_contains(
            &run_update("bob", "none").assert_failure(),
            "only the owner",
        );
        assert_limits(450);

        cluster
            .run_as_root("sacctmgr -i modify user bob set AdminLevel=Operator")
            .assert_success();
        cluster.wait_until("the operator's update", 30, || {
            run_update("bob", "none").success()
        });
        assert_limits(700);

        cluster
            .node_shell("n2")
            .run(&format!("{HOOK_PATH} agent --stop"))
            .assert_success();
        assert_text_contains(
            &run_update("root", "400W").assert_failure(),
            "no confirmation from n2",
        );
        assert_eq!(read_power_limits(cluster, "n1"), [400, 700]);

        unblock_job(cluster, job);
        assert_default_settings(cluster);
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={} nodes=2/2 status=ok", meter.joules(cluster)),
        );
        let segments = &query_job_json(cluster, job)["segments"];
        let has_segment = |profile: &str, watts: u32| {
            let mut segments = segments.as_array().into_iter().flatten();
            segments.any(|segment| {
                segment["profile"]
                    .as_str()
                    .is_some_and(|name| name.eq_ignore_ascii_case(profile))
                    && segment["limit_w"] == watts
                    && segment["energy_j"].as_u64() > Some(0)
            })
        };
        assert!(
            has_segment("MAX-Q-Training", 595) && has_segment("custom", 450),
            "{segments}"
        );
        assert_text_contains(
            &run_update("alice", "none").assert_failure(),
            "is not running",
        );
    });
}

#[test]
fn node_checks_the_update_itself_and_a_step_keeps_its_own_profile() {
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 1))
        .profiles_toml(PROFILES);
    run_in_sandbox(spec, |cluster| {
        let script =
            format!("srun --power-profile 400W bash -c '{BLOCKING_SCRIPT}'\n{BLOCKING_SCRIPT}");
        let job = cluster.submit_job("--gpus=1", &script);
        wait_until_started(job);
        // A user's own configuration passes the command's check, but not the node's.
        let command = format!(
            "mkdir /tmp/own && cd /tmp/own && touch gpupower.toml && echo '[profiles.private]' >profiles.toml && gpupower --config gpupower.toml update {job} --power-profile private"
        );
        assert_text_contains(
            &cluster.run_as_alice(&command).assert_failure(),
            "not applied, or not in full, on n1",
        );
        cluster
            .run_as_alice(&format!("gpupower update {job} {TRAINING_OPTION}"))
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [400]);
        cluster
            .run_as_alice(&format!("touch /tmp/finish-{job}"))
            .assert_success();
        wait_until_started(job);
        assert_eq!(read_power_limits(cluster, "n1"), [595]);
        unblock_job(cluster, job);
        assert_default_settings(cluster);
        assert_record_matches(&cluster.wait_for_record(job), "status=ok");
    });
}

#[test]
fn plain_srun_ends_with_the_summary_and_a_step_in_a_job_does_not() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        cluster
            .run_as_alice(&format!("srun --gpus=1 {LOAD_COMMAND}"))
            .assert_output_contains("GPU energy on n1: ")
            .assert_success();
        let job = cluster.run_job("--gpus=1", &format!("srun {LOAD_COMMAND}"));
        assert_eq!(
            cluster
                .read_job_output(job)
                .matches("GPU energy on")
                .count(),
            1
        );
    });
}
