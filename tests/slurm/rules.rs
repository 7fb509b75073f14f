//! Rules for accounts, QOS and users, the last valid policy, and the messages at submission.

use gpupower_sandbox::nvml_sim::build_confinement_prefix;
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, write_file};

use crate::common::*;

const PROFILES: &str = "[profiles]
cap = { power_limit = '60%', required = true }
physics = { power_limit = '400W', allow_accounts = ['physics'] }
urgent = { power_limit = '650W', allow_qos = ['high'] }
";

const PHYSICS_RULE: &str = "[[defaults]]\naccounts = ['physics']\nprofile = 'cap'\nfixed = true\n";

/// physics > hep > atlas, and physics > vip. alice can use each, and everyone the QOS high and low.
fn create_accounts(cluster: &Cluster) {
    let commands = "sacctmgr -i <<END
add qos high,low
add account hep,vip parent=physics
add account atlas parent=hep
add user alice account=atlas,vip,chem
modify user alice,bob set qos+=high,low
exit
END";
    cluster.run_as_root(commands).assert_success();
    cluster.wait_until("slurmctld to know the accounts", 30, || {
        let query = "scontrol -o show assoc_mgr flags=assoc accounts=atlas";
        cluster.run_as_root(query).stdout.contains("UserName=alice")
    });
}

/// Submits all jobs at once. Each case is a user, arguments and the expected record fields.
#[track_caller]
fn assert_records(cluster: &Cluster, cases: &[(&str, &str, &str)]) {
    let submit = |&(user, args, _): &(&str, &str, &str)| {
        cluster.submit_job_as(user, &format!("--gpus=1 {args}"), "true")
    };
    let jobs: Vec<u32> = cases.iter().map(submit).collect();
    for (job, (.., expected)) in jobs.into_iter().zip(cases) {
        assert_record_matches(&cluster.wait_for_record(job), expected);
    }
}

/// The power limit of GPU 0 while a job with `args` runs, which needs no slurmdbd.
#[track_caller]
fn read_limit_during_job(cluster: &Cluster, args: &str) -> u32 {
    let job = cluster.submit_job(&format!("--gpus=1 {args}"), BLOCKING_SCRIPT);
    wait_until_started(job);
    let limit = read_power_limits(cluster, "n1")[0];
    unblock_job(cluster, job);
    limit
}

#[test]
fn rules_match_sub_accounts_qos_and_users_and_survive_outages() {
    let settings = format!(
        "{PHYSICS_RULE}
        [[defaults]]\naccounts = ['vip']\nexempt = true
        [[defaults]]\nqos = ['low']\nprofile = 'MAX-Q-HPC-Memory'
        [[defaults]]\nusers = ['bob']\nprofile = 'MAX-Q-Training'"
    );
    let spec = ClusterSpec::default().slurm_conf("AccountingStorageEnforce=associations,qos");
    run_in_sandbox(
        spec.gpupower_toml(&settings).profiles_toml(PROFILES),
        |cluster| {
            create_accounts(cluster);
            assert_records(
                cluster,
                &[
                    ("alice", "-A atlas", "profile=cap limit_w=420 status=ok"),
                    (
                        "alice",
                        "-A atlas --power-profile none",
                        "profile=cap requested=none limit_w=420",
                    ),
                    (
                        "alice",
                        "-A atlas --power-profile 300W",
                        "profile=cap limit_w=300 status=ok",
                    ),
                    ("alice", "-A vip", "profile=none limit_w=700 status=ok"),
                    (
                        "alice",
                        "-A vip --power-profile physics",
                        "limit_w=400 status=ok",
                    ),
                    (
                        "alice",
                        "-A chem --power-profile physics",
                        "limit_w=700 status=not-applied",
                    ),
                    (
                        "alice",
                        "-A chem --power-profile 80%",
                        "profile=custom limit_w=560 status=ok",
                    ),
                    ("alice", "-A chem -q low", "limit_w=490 status=ok"),
                    ("bob", "", "profile=MAX-Q-Training limit_w=595 status=ok"),
                    (
                        "bob",
                        "-q high --power-profile urgent",
                        "limit_w=650 status=ok",
                    ),
                    (
                        "bob",
                        "--power-profile urgent",
                        "limit_w=595 status=not-applied",
                    ),
                ],
            );

            cluster.slurmdbd().stop();
            assert_eq!(read_limit_during_job(cluster, "-A atlas"), 420);
            assert_eq!(read_limit_during_job(cluster, "-A chem"), 700);
            cluster.slurmdbd().start();

            // Without scontrol the node uses the hierarchy that it last saw, or else the restriction.
            let node = cluster.node_shell("n1");
            node.run("mount --bind /bin/false /usr/bin/scontrol")
                .assert_success();
            assert_eq!(read_limit_during_job(cluster, "-A atlas"), 420);
            assert_eq!(read_limit_during_job(cluster, "-A chem"), 700);
            node.run("rm -r /var/lib/gpupower/accounts")
                .assert_success();
            assert_eq!(read_limit_during_job(cluster, "-A chem"), 420);
            cluster.assert_no_drain();
        },
    );
}

#[test]
fn a_moved_account_gets_the_rule_of_its_new_parent() {
    let spec = ClusterSpec::default().gpupower_toml(PHYSICS_RULE);
    run_in_sandbox(spec.profiles_toml(PROFILES), |cluster| {
        create_accounts(cluster);
        assert_eq!(read_limit_during_job(cluster, "-A chem"), 700);
        let command = "sacctmgr -i modify account chem set parent=physics";
        cluster.run_as_root(command).assert_success();
        cluster.wait_until("slurmctld to know the parent", 30, || {
            let query = "scontrol -o show assoc_mgr flags=assoc accounts=chem";
            cluster
                .run_as_root(query)
                .stdout
                .contains("ParentAccount=physics")
        });
        assert_eq!(read_limit_during_job(cluster, "-A chem"), 420);
    });
}

#[test]
fn a_required_default_holds_through_file_errors_and_a_reboot() {
    let settings = format!("{PHYSICS_RULE}[report]\nprice_per_kwh = 0,18\n");
    let spec = ClusterSpec::default().gpupower_toml(&settings);
    run_in_sandbox(spec.profiles_toml(PROFILES), |cluster| {
        assert_records(
            cluster,
            &[
                ("alice", "", "profile=cap limit_w=420 status=ok"),
                (
                    "bob",
                    "--power-profile MAX-Q-Training",
                    "limit_w=595 status=ok",
                ),
            ],
        );
        let command = "ln -sf /unmounted/gpupower.toml /etc/gpupower/gpupower.toml";
        cluster.run_as_root(command).assert_success();
        write_file("/etc/gpupower/profiles.toml", "[profiles", 0o644);
        cluster.boot_node("n1");
        assert_records(
            cluster,
            &[("alice", "", "profile=cap limit_w=420 status=ok")],
        );
        assert_text_contains(
            &cluster.read_syslog(),
            "symlink to /unmounted/gpupower.toml",
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn submission_warns_about_a_profile_that_will_not_apply() {
    let settings = format!("{PHYSICS_RULE}partitions = ['gpu']");
    let spec = ClusterSpec::default().gpupower_toml(&settings);
    run_in_sandbox(spec.profiles_toml(PROFILES), |cluster| {
        create_accounts(cluster);
        let script = "#!/bin/sh\n#SBATCH -A chem --gres=gpu:1 --power-profile=physics\n";
        write_file("/tmp/script", script, 0o755);
        let (fixed, not_allowed) = (
            "fixes this job's profile to cap",
            "it is for accounts [physics] only",
        );
        for (args, expected) in [
            ("--gpus=1 --power-profile auto --wrap true", fixed),
            ("--gpus=1 -A atlas --power-profile none --wrap true", fixed),
            ("/tmp/script", not_allowed),
            ("-A atlas -p night /tmp/script", ""),
            ("--gpus=1 -p gpu,night --power-profile auto --wrap true", ""),
            ("--gpus-per-node=1 --power-profile 300W --wrap true", ""),
            ("--exclusive -p night --power-profile auto --wrap true", ""),
            (
                "-p night --power-profile auto --wrap true",
                "requests no GPU",
            ),
            ("-p night --power-profile none --wrap true", ""),
        ] {
            let output = cluster.run_as_alice(&format!("sbatch --hold {args}"));
            output.assert_success();
            let has_message = output.stderr.contains("gpupower");
            assert!(
                has_message != expected.is_empty() && output.stderr.contains(expected),
                "{output}"
            );
        }
        for program in ["srun", "salloc"] {
            let command = format!("{program} -p night --power-profile auto true");
            cluster
                .run_as_alice(&command)
                .assert_output_contains("requests no GPU")
                .assert_success();
        }
    });
}

#[test]
fn arguments_of_the_users_program_are_not_read_as_options() {
    let spec = ClusterSpec::default().profiles_toml(CAP_AND_LOCK_PROFILE);
    run_in_sandbox(spec, |cluster| {
        let command = "srun --gpus=1 --power-profile both echo --jobid 5 --gpu-freq=high";
        let output = cluster.run_as_alice(command);
        assert_eq!(output.assert_success(), "--jobid 5 --gpu-freq=high");
        assert_text_contains(&output.stderr, "profile both on n1");
        assert!(
            !output.stderr.contains("step 0") && !output.stderr.contains("--gpu-freq"),
            "{output}"
        );

        let job = submit_blocking_job(cluster, "--gpus=1");
        let command = format!("srun --jobid {job} --overlap --power-profile both true");
        cluster
            .run_as_alice(&command)
            .assert_output_contains("step 1: profile both");
        unblock_job(cluster, job);

        write_file("/tmp/script", "#!/bin/sh\necho \"$@\"", 0o755);
        let command = "sbatch --hold /tmp/script --power-profile list";
        cluster
            .run_as_alice(command)
            .assert_output_contains("Submitted batch job");
    });
}

#[test]
fn list_shows_the_default_and_the_effect_on_the_clusters_boards() {
    let settings = format!("{PHYSICS_RULE}partitions = ['night']");
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .gres("gpu:h100:2")
        .gres_conf("Name=gpu Type=h100 File=/dev/nvidia[0-1]");
    run_in_sandbox(
        spec.gpupower_toml(&settings).profiles_toml(PROFILES),
        |cluster| {
            // Standard input stays open, as a terminal does.
            let open_input = "mkfifo /tmp/input-$$ && exec <>/tmp/input-$$ &&";
            for command in [
                "gpupower list",
                "sbatch --power-profile list",
                "sbatch -A physics --power-profile=LIST",
                "srun --power-profile list",
            ] {
                let text = cluster
                    .run_as_alice(&format!("{open_input} {command}"))
                    .assert_success();
                let row = text.lines().find(|line| line.starts_with("MAX-Q-Training"));
                assert_text_contains(row.unwrap_or(&text), "limit 595 W");
                assert_text_contains(&text, "H100 80GB HBM3");
                assert_text_contains(&text, "Default: none in gpu; cap (fixed) in night");
            }
            cluster
                .run_as_bob("gpupower list")
                .assert_output_contains("Default: none\n");
        },
    );
}

#[test]
fn check_validates_names_against_slurm() {
    let spec = ClusterSpec::default().gpupower_toml(PHYSICS_RULE);
    run_in_sandbox(spec.profiles_toml(PROFILES), |cluster| {
        create_accounts(cluster);
        let run_check = || cluster.node_shell("n1").run("gpupower check");
        let output = run_check();
        output.assert_output_contains("every name in the rules and allow lists exists");
        output
            .assert_output_contains("0 errors, 0 warnings")
            .assert_success();

        let rule = "[[defaults]]\nprofile = 'cap'\nfixed = true\naccounts = ['phisics', 'Atlas']
            partitions = ['nihgt']\nqos = ['hgih', 'low']\nusers = ['carol', 'bob']";
        write_file("/etc/gpupower/gpupower.toml", rule, 0o644);
        let profiles = format!("{PROFILES}staff.allow_groups = ['nonexistent']");
        write_file("/etc/gpupower/profiles.toml", &profiles, 0o644);
        let text = run_check().assert_failure();
        for expected in [
            "account \"phisics\" does not exist; did you mean \"physics\"?",
            "partition \"nihgt\" does not exist",
            "QOS \"hgih\" does not exist",
            "user \"carol\" does not exist",
            "profile staff: group \"nonexistent\" does not exist",
            "4 errors, 1 warning",
        ] {
            assert_text_contains(&text, expected);
        }
    });
}

#[test]
fn check_gives_a_partial_view_inside_a_job_and_finds_a_renamed_host() {
    let spec = ClusterSpec::default().gpus(NodeSpec::new("H100", 4));
    run_in_sandbox(spec, |cluster| {
        let prefix = build_confinement_prefix(&[1, 2]).join(" ");
        let command = format!("srun --gpus=4 {prefix} gpupower check");
        let text = cluster.run_as_alice(&command).assert_success();
        assert_text_contains(&text, "partial view: GPU 0,3 is outside this job");
        assert_text_contains(&text, "4 of Slurm's 4 are whole GPUs");

        let node = cluster.node_shell("n1");
        let command = "echo cloud-host.example.test >/proc/sys/kernel/hostname && gpupower check";
        let text = node.run(command).assert_success();
        assert_text_contains(&text, "/dev/nvidia3");
        assert_text_contains(&text, "slurmd forwards messages between nodes");
        let text = node.run("gpupower limit set 60% && gpupower limit clear");
        assert_text_contains(&text.assert_success(), "n1: limited to 60% per GPU");
        let text = node.run("gpupower self-test --change-gpus");
        assert_text_contains(&text.assert_success(), "set 450 W, read 450 W");
    });
}
