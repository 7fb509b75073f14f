//! Who gets which profile, the modes, and the other writers of a GPU's settings.

use gpupower_sandbox::{ClusterSpec, NodeSpec, Plugin, run_in_sandbox, write_file};

use crate::common::*;

const SCRIPTS: &str =
    "Prolog=/usr/local/lib/gpupower/gpupower-hook\nEpilog=/usr/local/lib/gpupower/gpupower-hook";

#[test]
fn a_value_that_skips_the_check_at_submission_is_checked_on_the_node() {
    run_in_sandbox(
        ClusterSpec::default()
            .profiles_toml("[profiles.mine]\npower_limit = \"400W\"\nallow_users = [\"bob\"]"),
        |cluster| {
            // Nothing stops users from submitting with a configuration of their own.
            let plugin = gpupower_sandbox::PLUGIN;
            cluster
                .run_as_alice(&format!(
                "mkdir /tmp/own && cd /tmp/own && cp /etc/slurm/slurm.conf . && touch gpupower.toml
             printf '[profiles.mine]\\n[profiles.invented]\\n' >profiles.toml
             echo 'required {plugin} config=/tmp/own/gpupower.toml' >plugstack.conf"
            ))
                .assert_success();
            for (job, (name, cause)) in
                (1..).zip([("mine", "is not allowed"), ("invented", "unknown profile")])
            {
                let output = cluster.run_as_alice(&format!(
                    "SLURM_CONF=/tmp/own/slurm.conf srun --power-profile {name} --gpus=1 echo ran"
                ));
                assert_eq!(output.assert_output_contains(cause).assert_success(), "ran");
                assert_record_matches(
                    &cluster.wait_for_record(job),
                    &format!("profile=none requested={name} limit_w=700 status=not-applied"),
                );
            }
            // Through the REST API the value can be any text.
            for (job, value) in (900..).zip([
                "../../etc/passwd",
                "x\" energy_j=1\n$(id)",
                "none,power_limit=-5W",
                "x\" y\n$(id)",
            ]) {
                cluster
                    .node_shell("n1")
                    .run(&build_hook_command("prolog", job, "0", value))
                    .assert_success();
                cluster
                    .node_shell("n1")
                    .run(&build_hook_command("epilog", job, "0", value))
                    .assert_success();
            }
            cluster.wait_until("the sanitized record in syslog", 20, || {
                cluster
                    .read_syslog()
                    .contains("requested=x__y___id_ status=not-applied")
            });
            assert!(!cluster.read_syslog().contains("energy_j=1"));
            assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
            cluster.assert_no_drain();
        },
    );
}

#[test]
fn allow_lists_apply_to_all_users_including_root() {
    let profile = |name, list| format!("[profiles.{name}]\npower_limit = \"400W\"\n{list}\n");
    let profiles = profile("user", "allow_users = [\"alice\"]")
        + &profile("group", "allow_groups = [\"physics\"]")
        + &profile("account", "allow_accounts = [\"Physics\"]")
        + &profile("partition", "allow_partitions = [\"night\"]");
    run_in_sandbox(ClusterSpec::default().profiles_toml(&profiles), |cluster| {
        let submit = |user, args| {
            cluster.submit_job_as(user, &format!("--gpus=1 --power-profile {args}"), "true")
        };
        let allowed =
            ["user", "group", "account", "partition -p night"].map(|args| submit("alice", args));
        let denied = [
            submit("bob", "account"),
            submit("root", "account"),
            submit("alice", "partition"),
        ];
        for (user, name) in [("bob", "user"), ("root", "user"), ("bob", "group")] {
            let refusal = cluster
                .login_shell()
                .user(user)
                .run(&format!("sbatch --power-profile {name} --wrap true"))
                .assert_failure();
            assert_text_contains(&refusal, "is not allowed");
        }
        allowed.iter().for_each(|job| {
            assert_record_matches(&cluster.wait_for_record(job), "limit_w=400 status=ok")
        });
        for job in denied {
            assert_record_matches(
                &cluster.wait_for_record(job),
                "profile=none limit_w=700 status=not-applied",
            );
            assert_text_contains(&cluster.read_job_output(job), "is not allowed");
        }
    });
}

#[test]
fn defaults_depend_on_partition_and_account_and_users_can_only_lower() {
    let settings = "[[defaults]]\npartitions = [\"night\"]\nprofile = \"both\"\n\
                    [[defaults]]\naccounts = [\"chem\"]\nprofile = \"MAX-Q-Training\"\nfixed = true";
    run_in_sandbox(
        ClusterSpec::default()
            .gpupower_toml(settings)
            .profiles_toml(CAP_AND_LOCK_PROFILE),
        |cluster| {
            let cases = [
                ("alice", "", "profile=none limit_w=700 status=ok"),
                ("alice", "-p night", "profile=both limit_w=500 status=ok"),
                (
                    "alice",
                    "-p night --power-profile none",
                    "profile=none limit_w=700 status=ok",
                ),
                (
                    "alice",
                    "--power-profile both,power_limit=100%,max_gpu_clock=1.2GHz",
                    "limit_w=500 clock_mhz=345-1200",
                ),
                ("bob", "", "profile=MAX-Q-Training limit_w=595 status=ok"),
                (
                    "bob",
                    "--power-profile none",
                    "profile=MAX-Q-Training requested=none limit_w=595 status=not-applied",
                ),
                (
                    "bob",
                    "--power-profile MAX-Q-Training,power_limit=400W",
                    "limit_w=400 status=ok",
                ),
            ];
            let jobs = cases.map(|(user, args, _)| {
                cluster.submit_job_as(user, &format!("--gpus=1 {args}"), "true")
            });
            for (job, (.., expected)) in jobs.iter().zip(cases) {
                assert_record_matches(&cluster.wait_for_record(job), expected);
            }
        },
    );
}

#[test]
fn measure_calls_no_setter_and_off_does_nothing() {
    let node = NodeSpec::new("H100", 2);
    run_in_sandbox(
        ClusterSpec::default()
            .gpus(node)
            .gpupower_toml("mode = \"Measure\""),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job(
                &format!("{TRAINING_OPTION} --gpus=2"),
                &format!("srun --power-profile MAX-Q-HPC {LOAD_COMMAND}"),
            );
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "profile=none energy_j={} status=not-applied",
                    meter.joules(cluster)
                ),
            );
            assert_text_contains(&cluster.read_job_output(job), "this node only measures");
            cluster.sim("n1").edit_all(|gpu| gpu.persistence = false);
            assert_record_matches(
                &cluster.wait_for_record(cluster.run_job("--gpus=1", LOAD_COMMAND)),
                "energy_j= status=no-persistence",
            );
            assert!(cluster.sim("n1").writes().is_empty());

            write_file("/etc/gpupower/gpupower.toml", "mode = \"off\"", 0o644);
            cluster.sim("n1").clear_logs();
            let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), "true");
            assert_text_contains(&cluster.read_job_output(job), "gpupower is off");
            assert!(
                cluster.sim("n1").sessions().is_empty()
                    && list_spool_entries(cluster, "n1").is_empty()
            );
        },
    );
}

#[test]
fn a_job_that_began_under_enforce_is_restored_in_any_mode() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1"));
        assert_eq!(read_power_limits(cluster, "n1")[..2], [595, 700]);
        write_file("/etc/gpupower/gpupower.toml", "mode = \"off\"", 0o644);
        unblock_job(cluster, job);
        assert_default_settings(cluster);
    });
}

#[test]
fn invalid_or_writable_config_is_refused_at_submission_and_nodes_use_the_last_valid_one() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        // The node has a last valid copy after its first job. The login host has none.
        cluster.run_job("--gpus=1", "true");
        for (damage, cause) in [
            (
                "echo 'mdoe = 1' >gpupower.toml",
                "gpupower.toml:1: unknown key \"mdoe\"; did you mean \"mode\"?",
            ),
            ("echo '[profiles' >profiles.toml", "profiles.toml:1:"),
            (
                "touch profiles.toml; chmod 666 profiles.toml",
                "is writable by other users",
            ),
            (
                "touch gpupower.toml; chown bob gpupower.toml",
                "belongs to user 2002",
            ),
        ] {
            let waiting = cluster.submit_job(&format!("{TRAINING_OPTION} --gpus=1 --hold"), "true");
            cluster
                .run_as_root(&format!("cd /etc/gpupower && {damage}"))
                .assert_success();
            assert_text_contains(
                &cluster
                    .run_as_alice(&format!("sbatch {TRAINING_OPTION} --wrap true"))
                    .assert_failure(),
                cause,
            );
            cluster
                .run_as_root(&format!("scontrol release {waiting}"))
                .assert_success();
            let plain = cluster.run_job("--gpus=1", LOAD_COMMAND);
            assert_record_matches(&cluster.wait_for_record(plain), "profile=none status=ok");
            assert_record_matches(
                &cluster.wait_for_record(waiting),
                "profile=MAX-Q-Training limit_w=595 status=ok",
            );
            assert_text_contains(&cluster.read_syslog(), cause);
            cluster.run_as_root("rm /etc/gpupower/*").assert_success();
        }
        assert_default_settings(cluster);
    });
}

#[test]
fn state_that_a_user_can_write_is_not_used() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        cluster
            .node_shell("n1")
            .run("chown alice /var/lib/gpupower")
            .assert_success();
        let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), "true");
        assert_text_contains(&cluster.read_job_output(job), "was not applied");
        assert_text_contains(
            &cluster.read_syslog(),
            "/var/lib/gpupower belongs to user 2001",
        );
        assert_eq!(
            cluster
                .node_shell("n1")
                .run("find /var/lib/gpupower -mindepth 2 -name '*.json'")
                .assert_success(),
            ""
        );
        assert_default_settings(cluster);
    });
}

/// A program that has the test change the simulator, and waits until it has.
const SYNC_SCRIPT: &str = "#!/bin/sh\nPATH=/usr/bin:/bin\ntouch /tmp/started-$SLURM_JOB_ID\nuntil [ -e /tmp/done ]; do sleep 0.05; done\n";

#[test]
fn profile_is_reapplied_after_site_prolog_resets_gpus() {
    let spec = ClusterSpec::default()
        .profiles_toml(CAP_AND_LOCK_PROFILE)
        .slurm_conf("Prolog=/etc/slurm/reset")
        .file("/etc/slurm/reset", SYNC_SCRIPT, 0o755);
    run_in_sandbox(spec, |cluster| {
        let job = cluster.submit_job("--power-profile both --gpus=1", BLOCKING_SCRIPT);
        wait_until_started(job);
        cluster
            .sim("n1")
            .edit(0, |gpu| (gpu.limit_mw, gpu.gpu_lock) = (680_000, None));
        write_file("/tmp/done", "", 0o644);
        wait_until_started(job);
        let gpu = cluster.sim("n1").gpu(0);
        assert_eq!((gpu.limit_w(), gpu.gpu_lock), (500, Some((345, 1410))));
        unblock_job(cluster, job);
        assert_eq!(cluster.sim("n1").gpu(0).limit_w(), 680);
        assert_record_matches(&cluster.wait_for_record(job), "limit_w=500 status=ok");
    });
}

#[test]
fn clock_locks_persist_after_gpu_freq() {
    for (conf, option) in [("", "--gpu-freq=high"), ("GpuFreqDef=high", "")] {
        run_in_sandbox(
            ClusterSpec::default()
                .profiles_toml(CAP_AND_LOCK_PROFILE)
                .slurm_conf(conf),
            |cluster| {
                let job = cluster.submit_job(
                    "--power-profile both --gpus=1",
                    &format!("srun {option} bash -c '{BLOCKING_SCRIPT}'\n{BLOCKING_SCRIPT}"),
                );
                wait_until_started(job);
                let locks = || {
                    cluster
                        .sim("n1")
                        .writes()
                        .iter()
                        .filter(|write| write.call == "SetGpuLockedClocks")
                        .count()
                };
                assert_eq!(
                    locks(),
                    2,
                    "once by the prolog, and once after Slurm has set the step's clocks"
                );
                // What Slurm 26.05 does at the step's end.
                cluster.sim("n1").edit(0, |gpu| gpu.gpu_lock = None);
                cluster
                    .run_as_alice(&format!("touch /tmp/finish-{job}"))
                    .assert_success();
                wait_until_started(job);
                cluster.wait_until("the lock", 10, || {
                    cluster.sim("n1").gpu(0).gpu_lock == Some((345, 1410))
                });
                unblock_job(cluster, job);
                assert_eq!(
                    cluster
                        .read_job_output(job)
                        .contains("take precedence over --gpu-freq"),
                    conf.is_empty()
                );
                assert_default_settings(cluster);
            },
        );
    }
}

#[test]
fn scripts_combined_with_plugin_apply_profile_once() {
    run_in_sandbox(
        ClusterSpec::default()
            .profiles_toml(CAP_AND_LOCK_PROFILE)
            .slurm_conf(SCRIPTS),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job("--power-profile both --gpus=1", LOAD_COMMAND);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!("energy_j={} limit_w=500 status=ok", meter.joules(cluster)),
            );
            assert_eq!(
                cluster.sim("n1").writes().len(),
                4,
                "{:?}",
                cluster.sim("n1").writes()
            );
            wait_until_published(cluster);
            assert_eq!(
                cluster.query_database(
                    "select count(*) from txn_table where info like '%gpupower/1%'"
                ),
                "1"
            );
        },
    );
}

#[test]
fn scripts_alone_apply_default_profiles() {
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .slurm_conf(SCRIPTS)
        .gpupower_toml("[[defaults]]\nprofile = \"MAX-Q-Training\"");
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = cluster.run_job("--gpus=2", LOAD_COMMAND);
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={} limit_w=595 status=ok", meter.joules(cluster)),
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn the_option_reaches_the_scripts_when_slurm_skips_the_plugins_hooks() {
    // With RunInJob, from 24.05, only the scripts run. A missing hook has that effect here, where
    // there are no cgroups for the real flag.
    let scripts = SCRIPTS.replace("/usr/local/lib/gpupower", "/opt");
    let spec = ClusterSpec::default()
        .nodes(2)
        .slurm_conf(&scripts)
        .before_start(|| {
            std::fs::copy(HOOK_PATH, "/opt/gpupower-hook")
                .and_then(|_| std::fs::remove_file(HOOK_PATH))
                .unwrap();
        });
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = cluster.run_job(
            &format!("{TRAINING_OPTION} -N2 --gpus-per-node=1"),
            &format!("srun {LOAD_COMMAND}"),
        );
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!(
                "energy_j={} nodes=2/2 limit_w=595 status=ok",
                meter.joules(cluster)
            ),
        );
        assert_default_settings(cluster);
    });
}
