//! Policy and limits hold when files are unreadable, hooks fail or other programs interfere.

use std::fs;
use std::path::Path;
use std::process::Command;

use gpupower_sandbox::nvml_sim::{Calls, Fault, code};
use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, PLUGIN, run_in_sandbox, wait_until, write_file,
};

use crate::common::*;

const CONFIG_PATH: &str = "/etc/gpupower/gpupower.toml";
const REQUIRED_PROFILE: &str = "[profiles.strict]\npower_limit = '60%'\nrequired = true\n";
const FIXED_DEFAULT: &str =
    "[[defaults]]\nprofile = 'strict'\npartitions = ['gpu']\nfixed = true\n";
const REFUSAL: &str = "the site requires this profile";

fn build_spec() -> ClusterSpec {
    ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2))
        .profiles_toml(REQUIRED_PROFILE)
}

/// The limits on n1 while a job with these arguments runs on GPU 0.
fn read_limits_during_job(cluster: &Cluster, args: &str) -> Vec<u32> {
    let job = cluster.submit_job(&format!("--gpus=1 {args}"), BLOCKING_SCRIPT);
    wait_until_started(job);
    let limits = read_power_limits(cluster, "n1");
    unblock_job(cluster, job);
    limits
}

#[track_caller]
fn assert_job_is_refused(cluster: &Cluster, args: &str, script: &str) {
    let job = cluster.run_job(
        &format!("--gpus=1 {args}"),
        &format!("{script} touch /tmp/ran"),
    );
    assert_text_contains(&cluster.read_job_output(job), REFUSAL);
    assert!(!Path::new("/tmp/ran").exists());
    assert_eq!(cluster.wait_for_final_state(job), "FAILED");
}

#[test]
fn policy_and_limit_hold_through_a_config_error_a_reboot_and_corruption() {
    run_in_sandbox(build_spec().gpupower_toml(FIXED_DEFAULT), |cluster| {
        write_file(
            CONFIG_PATH,
            &format!("{FIXED_DEFAULT}[report]\nprice_per_kwh = 0,18\n"),
            0o644,
        );
        assert_eq!(read_limits_during_job(cluster, ""), [420, 700]);

        let node = cluster.node_shell("n1");
        node.run("gpupower limit set 60%").assert_success();
        cluster.boot_node("n1");
        wait_until("the limit after the reboot", 30, || {
            read_power_limits(cluster, "n1") == [420, 420]
        });

        let corrupt =
            "find /var/lib/gpupower /run/gpupower -name 'limit.*' -exec cp -v /etc/hosts {} ';'";
        assert_eq!(
            node.run(corrupt)
                .assert_success()
                .matches("limit.json")
                .count(),
            1
        );
        node.run("gpupower restore");
        assert_eq!(read_power_limits(cluster, "n1"), [420, 420]);
        assert_eq!(
            read_limits_during_job(cluster, "-p night --power-profile=300W"),
            [300, 420]
        );
        assert_eq!(read_power_limits(cluster, "n1"), [420, 420]);
    });
}

#[test]
fn last_valid_settings_apply_while_a_symlink_has_no_target() {
    let spec = build_spec()
        .file(
            "/srv/mount/gpupower.toml",
            "state_dir = '/srv/state'\n",
            0o644,
        )
        .before_start(|| {
            std::os::unix::fs::symlink("/srv/mount/gpupower.toml", CONFIG_PATH).unwrap()
        });
    run_in_sandbox(spec, |cluster| {
        let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
        assert_eq!(read_power_limits(cluster, "n1"), [595, 700]);
        fs::rename("/srv/mount", "/srv/unmounted").unwrap();
        unblock_job(cluster, job);
        assert_default_settings(cluster);

        write_file(
            "/srv/mount/gpupower.toml",
            "state_dir = '/srv/state'\nmode = 'measure'\n",
            0o644,
        );
        cluster.sim("n1").clear_logs();
        assert_eq!(read_limits_during_job(cluster, TRAINING_OPTION), [700, 700]);
        // Submitted first, since the login node has no last valid copy.
        let job = cluster.submit_job(&format!("--hold --gpus=1 {TRAINING_OPTION}"), "true");
        fs::remove_dir_all("/srv/mount").unwrap();
        cluster
            .run_as_root(&format!("scontrol release {job}"))
            .assert_success();
        cluster.wait_until_finished(job);
        assert_text_contains(
            &cluster.read_job_output(job),
            "MAX-Q-Training was not applied",
        );
        assert_eq!(cluster.sim("n1").writes().len(), 0);
        assert_text_contains(
            &cluster
                .node_shell("n1")
                .run("gpupower check")
                .assert_failure(),
            CONFIG_PATH,
        );
    });
}

#[test]
fn required_profile_fails_the_job_or_step_whatever_prevents_it() {
    run_in_sandbox(
        build_spec().gpupower_toml(FIXED_DEFAULT).state_kib(256),
        |cluster| {
            let sim = cluster.sim("n1");
            sim.inject_fault(0, Fault::fail(Calls::Setters, code::UNKNOWN));
            // The login node lacks the rule, so that the option reaches the compute node.
            write_file(CONFIG_PATH, "", 0o644);
            let job = cluster.submit_job("--hold --gpus=1 --power-profile none", "touch /tmp/ran");
            write_file(CONFIG_PATH, FIXED_DEFAULT, 0o644);
            cluster
                .run_as_root(&format!("scontrol release {job}"))
                .assert_success();
            assert_eq!(cluster.wait_for_final_state(job), "FAILED");
            cluster.wait_until_finished(job);
            assert_text_contains(&cluster.read_job_output(job), REFUSAL);

            sim.clear_faults();
            sim.inject_fault(0, Fault::kill(Calls::Setters).times(2));
            assert_job_is_refused(cluster, "-p night", "srun --power-profile strict");

            sim.clear_faults();
            wait_until_published(cluster);
            cluster
                .node_shell("n1")
                .run("cat /dev/zero >/var/lib/gpupower/filler")
                .assert_failure();
            assert_job_is_refused(cluster, "", "");
            for options in ["--power-profile strict srun", "srun --power-profile strict"] {
                let line = format!("salloc -p night --gpus=1 {options} touch /tmp/ran");
                let output = cluster.login_shell().user("alice").run(&line);
                assert_text_contains(&output.text(), REFUSAL);
            }
            assert!(!Path::new("/tmp/ran").exists());
            assert_default_settings(cluster);
        },
    );
}

#[test]
fn window_limit_begins_and_ends_on_a_full_disk() {
    run_in_sandbox(build_spec().state_kib(256), |cluster| {
        let node = cluster.node_shell("n1");
        (node.run("cat /dev/zero >/var/lib/gpupower/filler")).assert_failure();
        for (config, expected_watts) in [
            ("[[windows]]\nfrom='00:00'\nto='24:00'\nlimit='450W'", 450),
            ("", 700),
        ] {
            write_file(CONFIG_PATH, config, 0o644);
            wait_until(&format!("limits of {expected_watts} W"), 60, || {
                read_power_limits(cluster, "n1") == [expected_watts; 2]
            });
        }
    });
}

#[test]
fn profile_overrides_a_site_prolog_in_an_allocation_without_steps() {
    let prolog =
        "#!/bin/sh\ntouch /tmp/in-prolog\nuntil [ -e /tmp/prolog-done ]; do sleep 0.05; done\n";
    let spec = build_spec()
        .file("/etc/slurm/prolog", prolog, 0o755)
        .slurm_conf("Prolog=/etc/slurm/prolog");
    run_in_sandbox(spec, |cluster| {
        let line = "salloc --no-shell --gpus=1 --power-profile 400W";
        let mut salloc = cluster
            .login_shell()
            .user("alice")
            .command(line)
            .spawn()
            .unwrap();
        wait_until("the site prolog", 60, || {
            Path::new("/tmp/in-prolog").exists()
        });
        assert_eq!(read_power_limits(cluster, "n1"), [400, 700]);
        cluster.sim("n1").edit(0, |gpu| gpu.limit_mw = 680_000);
        write_file("/tmp/prolog-done", "", 0o644);
        assert!(salloc.wait().unwrap().success());
        wait_until("the agent's repair", 60, || {
            read_power_limits(cluster, "n1") == [400, 700]
        });

        cluster.sim("n1").edit(0, |gpu| gpu.limit_mw = 680_000);
        cluster
            .node_shell("n1")
            .run("gpupower restore")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [400, 700]);
        cluster.run_as_root("scancel 1").assert_success();
        cluster.wait_until_finished(1);
        assert_eq!(read_power_limits(cluster, "n1"), [680, 700]);
    });
}

/// `plugin_version` is a placeholder for the release of Slurm under test.
const CHROOT_PLUGIN: &str = r#"
const char plugin_name[] = "chroot", plugin_type[] = "spank";
const unsigned plugin_version = 0x7e57ab1e;
int spank_remote(void *), chroot(const char *), chdir(const char *);
int slurm_spank_init_post_opt(void *spank, int count, char **arguments) {
    return spank_remote(spank) == 1 && (chroot(arguments[0]) || chdir("/")) ? -1 : 0;
}
"#;

#[test]
fn job_and_step_profiles_apply_after_another_plugin_changes_the_root() {
    let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/spank_chroot.so");
    // The sandbox has no compiler, but sees what the run outside it has built.
    if !Path::new("/run/gpupower-sandbox").exists() {
        let script =
            r#"echo "$1" | cc -shared -fPIC -nostdlib -x c -o "$0.$$" - && mv "$0.$$" "$0""#;
        assert!(
            Command::new("sh")
                .args(["-c", script, library, CHROOT_PLUGIN])
                .status()
                .unwrap()
                .success()
        );
    }
    run_in_sandbox(build_spec(), |cluster| {
        let ((major, minor), mut bytes) = (cluster.slurm_release(), fs::read(library).unwrap());
        let offset = bytes
            .windows(4)
            .position(|word| word == 0x7e57_ab1e_u32.to_ne_bytes())
            .unwrap();
        bytes[offset..offset + 4].copy_from_slice(&(major << 16 | minor << 8).to_ne_bytes());
        fs::write("/usr/local/lib/spank_chroot.so", bytes).unwrap();
        // The image has neither the state directory, nor the configuration, nor the hook.
        let create_image = "mkdir /srv/image && cd /srv/image && cp -P /bin /lib* /sbin . &&
            for name in dev etc home proc run tmp usr var; do
                mkdir $name && mount --rbind /$name $name; done &&
            for path in var/lib etc/gpupower usr/local/lib/gpupower; do
                mount -t tmpfs -o mode=755 image $path; done";
        cluster.node_shell("n1").run(create_image).assert_success();
        let plugstack =
            format!("required /usr/local/lib/spank_chroot.so /srv/image\nrequired {PLUGIN}\n");
        write_file("/etc/slurm/plugstack.conf", &plugstack, 0o644);
        cluster.slurmd("n1").restart();

        let job = cluster.run_job(
            &format!("--gpus=1 {TRAINING_OPTION}"),
            "test -e /var/lib/gpupower || echo 'in the image'",
        );
        for expected in ["in the image", "(1 GPU): limit 595 W", "GPU energy on n1"] {
            assert_text_contains(&cluster.read_job_output(job), expected);
        }
        let output = cluster.run_as_alice(
            "salloc --gpus=1 --power-profile strict srun --power-profile 300W echo ran",
        );
        assert_eq!(output.assert_success(), "ran");
        output
            .assert_output_contains("limit 420 W")
            .assert_output_contains("limit 300 W");
        cluster.wait_until_idle();
        assert_default_settings(cluster);
    });
}

#[test]
fn repeated_epilog_spares_a_requeued_job_and_a_missed_one_is_repaired_in_measure_mode() {
    run_in_sandbox(build_spec(), |cluster| {
        let node = cluster.node_shell("n1");
        let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
        cluster
            .run_as_root(&format!("scontrol requeue {job}"))
            .assert_success();
        start_requeued_job(cluster, job);
        wait_until_started(job);
        for variables in ["", "SLURM_JOB_RESTART_COUNT=1"] {
            node.run(&format!(
                "{variables} {}",
                build_hook_command("epilog", job, "0", "")
            ))
            .assert_success();
            assert_eq!(read_power_limits(cluster, "n1"), [595, 700]);
        }
        unblock_job(cluster, job);
        assert_record_matches(&cluster.wait_for_record(job), "limit_w=595 status=ok");

        cluster.slurmctld().pause();
        node.run(&build_hook_command("prolog", 900, "0", "400W"))
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [400, 700]);
        write_file(CONFIG_PATH, "mode = 'measure'", 0o644);
        cluster.slurmctld().resume();
        assert_eq!(read_limits_during_job(cluster, ""), [700, 700]);
        assert_default_settings(cluster);
    });
}

#[test]
fn nodes_that_share_a_state_dir_keep_separate_journals() {
    let spec = build_spec()
        .nodes(2)
        .gpupower_toml("state_dir = '/srv/shared'");
    run_in_sandbox(spec, |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("-N2 --gpus-per-node=1 {TRAINING_OPTION}"));
        for node in ["n1", "n2"] {
            cluster
                .node_shell(node)
                .run("gpupower restore")
                .assert_success();
            assert_eq!(read_power_limits(cluster, node), [595, 700]);
        }
        unblock_job(cluster, job);
        assert_default_settings(cluster);
        let expected = format!("nodes=2/2 energy_j={} status=ok", meter.joules(cluster));
        assert_record_matches(&cluster.wait_for_record(job), &expected);
    });
}

#[test]
fn private_data_hides_a_job_from_other_users_on_its_node() {
    run_in_sandbox(
        build_spec().slurm_conf("PrivateData=jobs\nFirstJobId=731945"),
        |cluster| {
            let job =
                submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}")).to_string();
            let run_as = |user: &str, line: &str| cluster.node_shell("n1").user(user).run(line);
            let list_state = "find /var/lib/gpupower /run/gpupower -print -type f -exec cat {} +";
            for line in [
                "gpupower status",
                "gpupower --format json status",
                "gpupower metrics",
                list_state,
            ] {
                assert_text_contains(&run_as("root", line).stdout, &job);
                let text = run_as("bob", line).text();
                for identifier in [&job, "alice", "physics"] {
                    assert!(
                        !text.contains(identifier),
                        "{identifier} in `{line}`:\n{text}"
                    );
                }
            }
            run_as("bob", "gpupower status")
                .assert_output_contains("595")
                .assert_success();
            run_as("alice", "gpupower status")
                .assert_output_contains(&job)
                .assert_success();
        },
    );
}
