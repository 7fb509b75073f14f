//! The .deb and `make install`, each in a Debian root that has nothing else of gpupower.
//! run.sh builds what these tests install.

use std::os::unix::fs::MetadataExt;
use std::process::Command;
use std::{env, fs};

use gpupower_sandbox::{Cluster, ClusterSpec, Plugin, run_in_sandbox};

const INSTALL: &str = "dpkg -i $GPUPOWER_PACKAGES/gpupower_*-1_*.deb";
const ACTIVATE: &str = "cat /usr/share/gpupower/plugstack.conf >>/etc/slurm/plugstack.conf";
const TRAINING_OPTIONS: &str = "--power-profile MAX-Q-Training --gpus-per-node=2";
const BLOCKING_SCRIPT: &str = "touch started; until [ -e go ]; do sleep 0.1; done";

fn build_spec_with_setup(lines: &[&str]) -> ClusterSpec {
    let script = lines.join("\n");
    ClusterSpec::default()
        .plugin(Plugin::Off)
        .before_start(move || {
            let status = Command::new("sh").args(["-ec", &script]).status();
            assert!(status.unwrap().success(), "{script}");
        })
}

fn read_power_limits(cluster: &Cluster) -> Vec<u32> {
    cluster
        .sim("n1")
        .gpus()
        .iter()
        .map(|gpu| gpu.limit_w())
        .collect()
}

fn assert_default_settings(cluster: &Cluster) {
    assert!(
        cluster.sim("n1").gpus().iter().all(|gpu| gpu.is_stock()),
        "{:?}",
        read_power_limits(cluster)
    );
}

fn submit_training_job(cluster: &Cluster) -> u32 {
    cluster.run_as_alice("rm -f started go").assert_success();
    let job = cluster.submit_job(
        TRAINING_OPTIONS,
        &format!("gpu-load --seconds 0.2; {BLOCKING_SCRIPT}"),
    );
    cluster.wait_until("the job's start", 60, || {
        cluster.run_as_alice("test -e started").success()
    });
    assert_eq!(
        read_power_limits(cluster),
        [595, 595, 700, 700, 700, 700, 700, 700]
    );
    job
}

fn unblock_job(cluster: &Cluster, job: u32) {
    cluster.run_as_alice("touch go").assert_success();
    assert_eq!(cluster.wait_for_final_state(job), "COMPLETED");
    cluster.wait_until_idle();
    assert_default_settings(cluster);
}

fn assert_recorded(cluster: &Cluster, job: u32) {
    let record = cluster.wait_for_record(job);
    // Slurm 22.05 lower-cases what it stores.
    let values = ["profile", "limit_w", "gpus", "status"].map(|key| record[key].to_lowercase());
    assert_eq!(values, ["max-q-training", "595", "2", "ok"]);
    assert!(record["energy_j"].parse::<u64>().unwrap() > 0);
}

/// The inode of the executable of each agent on n1.
fn list_agent_executables(cluster: &Cluster) -> Vec<u64> {
    let read_inode = |pid: u32| {
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).ok()?;
        let executable = fs::metadata(format!("/proc/{pid}/exe")).ok()?;
        arguments.ends_with(b"\0agent\0").then(|| executable.ino())
    };
    cluster
        .list_pids("n1")
        .into_iter()
        .filter_map(read_inode)
        .collect()
}

/// Waits until n1 has one agent, which runs the installed executable. Returns that file's inode.
#[track_caller]
fn wait_for_agent(cluster: &Cluster) -> u64 {
    let installed = fs::metadata("/usr/lib/gpupower/gpupower-hook")
        .unwrap()
        .ino();
    cluster.wait_until("the agent to run the installed executable", 60, || {
        list_agent_executables(cluster) == [installed]
    });
    installed
}

fn assert_plain_jobs_run(cluster: &Cluster) {
    let job = cluster.run_job("--gpus-per-node=2", "srun true");
    assert_eq!(cluster.wait_for_final_state(job), "COMPLETED");
    cluster.assert_no_drain();
}

#[test]
#[ignore = "run by make test-packages"]
fn the_deb_runs_the_main_job_and_an_upgrade_disturbs_nothing() {
    run_in_sandbox(build_spec_with_setup(&[INSTALL, ACTIVATE]), |cluster| {
        let (major, minor) = cluster.slurm_release();
        cluster
            .run_as_root("dpkg-query -W gpupower")
            .assert_output_contains(&format!("+slurm{major}.{minor:02}-1"));
        cluster
            .run_as_root("echo 'job_summary = false' >>/etc/gpupower/gpupower.toml")
            .assert_success();
        let job = submit_training_job(cluster);
        let previous_agent = wait_for_agent(cluster);
        let package_directory = env::var("GPUPOWER_PACKAGES").unwrap();
        cluster
            .node_shell("n1")
            .run(&format!("dpkg -i {package_directory}/gpupower_*-2_*.deb"))
            .assert_success();
        assert_ne!(wait_for_agent(cluster), previous_agent);
        assert_eq!(read_power_limits(cluster)[0], 595);
        cluster
            .run_as_root("grep -x 'job_summary = false' /etc/gpupower/gpupower.toml")
            .assert_success();
        unblock_job(cluster, job);
        assert_recorded(cluster, job);
    });
}

#[test]
#[ignore = "run by make test-packages"]
fn the_deb_starts_inactive_and_can_be_purged_where_there_is_no_gpu() {
    run_in_sandbox(build_spec_with_setup(&[INSTALL]), |cluster| {
        assert!(
            !cluster
                .run_as_alice("sbatch --help")
                .assert_success()
                .contains("power-profile")
        );
        assert_eq!(
            cluster
                .run_as_root("find /etc/systemd -name 'gpupower*'")
                .assert_success()
                .trim(),
            ""
        );
        cluster
            .run_as_root("rm /usr/lib/libnvidia-ml.so*; dpkg --purge gpupower")
            .assert_success();
        cluster
            .run_as_root("! ls -d /etc/gpupower && ! ls -d /usr/lib/gpupower")
            .assert_success();
    });
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_during_a_job_restores_its_gpus_and_plain_jobs_still_run() {
    let required = "echo 'state_dir = \"/var/lib/gpupower/own\"' >/etc/own.toml
        echo required /usr/lib/gpupower/spank_gpupower.so config=/etc/own.toml \\
            >/etc/slurm/plugstack.conf";
    run_in_sandbox(build_spec_with_setup(&[INSTALL, required]), |cluster| {
        let job = submit_training_job(cluster);
        wait_for_agent(cluster);
        cluster
            .node_shell("n1")
            .run("touch /var/lib/gpupower/kept; dpkg --purge gpupower")
            .assert_output_contains("commented out line 1")
            .assert_success();
        assert_eq!(list_agent_executables(cluster), [0; 0]);
        assert_default_settings(cluster);
        cluster
            .node_shell("n1")
            .run("test -e /var/lib/gpupower/kept")
            .assert_success();
        unblock_job(cluster, job);
        assert_plain_jobs_run(cluster);
        cluster.slurmd("n1").restart();
        assert_plain_jobs_run(cluster);
    });
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_ends_a_hung_agent_and_lifts_an_open_window() {
    let window = "printf '[[windows]]\\nfrom = \"%s\"\\nto = \"%s\"\\nlimit = \"400W\"\\n' \\
        $(date -d -1hour +%H:%M) $(date -d +1hour +%H:%M) >/etc/gpupower/gpupower.toml";
    run_in_sandbox(
        build_spec_with_setup(&[INSTALL, ACTIVATE, window]),
        |cluster| {
            wait_for_agent(cluster);
            cluster.wait_until("the window's limit", 60, || {
                read_power_limits(cluster) == [400; 8]
            });
            // The agent is the only hook process whose parent is the sandbox's init.
            cluster
                .node_shell("n1")
                .run("kill -STOP $(pgrep -P 1 -f 'gpupower-hook agent$') && dpkg -r gpupower")
                .assert_success();
            assert_eq!(list_agent_executables(cluster), [0; 0]);
            assert_default_settings(cluster);
        },
    );
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_stops_the_timer() {
    // The sandbox has no systemd.
    let systemctl = "#!/bin/sh
        [ $1 != cat ] || exec cat /usr/lib/systemd/system/$2
        echo $* >>/tmp/systemctl";
    run_in_sandbox(
        build_spec_with_setup(&[INSTALL]).file("/usr/local/bin/systemctl", systemctl, 0o755),
        |cluster| {
            cluster
                .node_shell("n1")
                .run("dpkg -r gpupower")
                .assert_success();
            cluster
                .run_as_root("cat /tmp/systemctl")
                .assert_output_contains("disable --now gpupower-restore.timer");
        },
    );
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_deletes_links_and_keeps_other_plugins() {
    let links = "cd /etc/slurm; mkdir stack.d prolog.d
        ln -s /usr/share/gpupower/plugstack.conf stack.d/gpupower.conf
        ln -s /usr/lib/gpupower/gpupower-hook prolog.d/50-gpupower
        printf '#!/bin/sh\n' >prolog.d/10-site; chmod 755 prolog.d/10-site
        echo optional /opt/other.so >stack.d/other.conf
        echo 'include /etc/slurm/stack.d/*.conf' >plugstack.conf";
    run_in_sandbox(
        build_spec_with_setup(&[INSTALL, links]).slurm_conf("Prolog=/etc/slurm/prolog.d/*"),
        |cluster| {
            cluster
                .run_as_alice("sbatch --help")
                .assert_output_contains("power-profile");
            cluster
                .node_shell("n1")
                .run("dpkg -r gpupower")
                .assert_success();
            let remaining = cluster
                .run_as_root("cd /etc/slurm; echo *.d/*; cat stack.d/*")
                .assert_success();
            assert_eq!(
                remaining.trim(),
                "prolog.d/10-site stack.d/other.conf\noptional /opt/other.so"
            );
            assert_plain_jobs_run(cluster);
        },
    );
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_stops_while_slurm_conf_runs_the_hook() {
    let hooks = "Prolog=/usr/lib/gpupower/gpupower-hook\nEpilog=/usr/lib/gpupower/gpupower-hook";
    run_in_sandbox(
        build_spec_with_setup(&[INSTALL, ACTIVATE]).slurm_conf(hooks),
        |cluster| {
            cluster
                .node_shell("n1")
                .run("dpkg -r gpupower")
                .assert_output_contains("scontrol reconfigure")
                .assert_failure();
            cluster
                .run_as_root("grep ^optional /etc/slurm/plugstack.conf")
                .assert_success();
            assert_plain_jobs_run(cluster);
            cluster
                .node_shell("n1")
                .run("GPUPOWER_FORCE=1 dpkg -r gpupower")
                .assert_success();
        },
    );
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_stops_at_a_required_line_that_it_cannot_edit() {
    run_in_sandbox(build_spec_with_setup(&[INSTALL, ACTIVATE]), |cluster| {
        let set_requirement = |requirement| {
            cluster
                .run_as_root(&format!(
                    "sed -i -E 's/^(optional|required)/{requirement}/' /etc/slurm/plugstack.conf"
                ))
                .assert_success()
        };
        set_requirement("required");
        let remove =
            "unshare -m sh -c 'mount --bind -o ro /etc/slurm /etc/slurm && dpkg -r gpupower'";
        cluster
            .node_shell("n1")
            .run(remove)
            .assert_output_contains("make it optional")
            .assert_failure();
        set_requirement("optional");
        let deactivate = remove.replace("dpkg -r gpupower", "/usr/lib/gpupower/deactivate");
        (cluster.node_shell("n1").run(&deactivate))
            .assert_output_contains("jobs would change GPUs again")
            .assert_failure();
        cluster
            .node_shell("n1")
            .run(remove)
            .assert_output_contains("remove that line")
            .assert_success();
        assert_plain_jobs_run(cluster);
    });
}

#[test]
#[ignore = "run by make test-packages"]
fn removal_finds_a_slurm_conf_in_another_directory_or_stops() {
    run_in_sandbox(build_spec_with_setup(&[INSTALL, ACTIVATE]), |cluster| {
        let node = cluster.node_shell("n1");
        wait_for_agent(cluster);
        node.run("cp -aL /etc/slurm /tmp/etc").assert_success();
        let remove = "unshare -m sh -c 'mount -t tmpfs none /etc/slurm && env -u SLURM_CONF dpkg -r gpupower'";
        node.run(remove)
            .assert_output_contains("set SLURM_CONF")
            .assert_failure();
        node.run("sed -i s,/etc/slurm/,/tmp/etc/, /var/lib/gpupower/slurmd.json")
            .assert_success();
        node.run(remove)
            .assert_output_contains("of /tmp/etc/plugstack.conf")
            .assert_success();
    });
}

#[test]
#[ignore = "run by make test-packages"]
fn a_clone_installed_under_a_prefix_runs_the_main_job() {
    let unpack = "mkdir -p $GPUPOWER_PREFIX; cd $GPUPOWER_PREFIX
        tar --no-same-owner -xf $GPUPOWER_PACKAGES/prefix.tar
        cat share/gpupower/plugstack.conf >/etc/slurm/plugstack.conf";
    run_in_sandbox(build_spec_with_setup(&[unpack]), |cluster| {
        let job = submit_training_job(cluster);
        unblock_job(cluster, job);
        assert_recorded(cluster, job);

        assert_eq!(list_agent_executables(cluster).len(), 1);
        let uninstall = concat!(env!("CARGO_MANIFEST_DIR"), "/../../packaging/uninstall.sh");
        let prefix = env::var("GPUPOWER_PREFIX").unwrap();
        cluster
            .node_shell("n1")
            .run(&format!("{uninstall} '' {prefix}"))
            .assert_success();
        assert_eq!(list_agent_executables(cluster), [0; 0]);
        assert_plain_jobs_run(cluster);
    });
}
