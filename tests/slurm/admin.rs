//! `check`, `status`, `restore` and `self-test` on a node of a real cluster.

use std::fs;
use std::time::{Duration, Instant};

use gpupower_sandbox::nvml_sim::{Action, code};
use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, Output, PLUGIN, run_in_sandbox, write_file,
};
use serde_json::{Value, json};

use crate::common::{
    BLOCKING_SCRIPT, CAP_AND_LOCK_PROFILE, HOOK_PATH, assert_default_settings,
    build_plugin_for_other_release, list_spool_entries, read_power_limits, submit_blocking_job,
    unblock_job, wait_until_published, wait_until_started,
};

fn build_spec() -> ClusterSpec {
    let gpus = NodeSpec::new("H100", 4);
    ClusterSpec::default()
        .gpus(gpus)
        .profiles_toml(CAP_AND_LOCK_PROFILE)
}

fn run_gpupower_as_root(cluster: &Cluster, args: &str) -> Output {
    cluster.node_shell("n1").run(&format!("gpupower {args}"))
}

fn run_gpupower_as_alice(cluster: &Cluster, args: &str) -> Output {
    cluster
        .node_shell("n1")
        .user("alice")
        .run(&format!("gpupower {args}"))
}

fn parse_json(output: &Output) -> Value {
    serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("no JSON from {output}"))
}

/// `check` against a copy of Slurm's configuration, which the daemons never see.
fn run_check_with_config(cluster: &Cluster, lines: &str, plugstack: &str) -> Output {
    cluster
        .run_as_root("mkdir -p /opt/slurm && cp /etc/slurm/*.conf /opt/slurm")
        .assert_success();
    let conf = fs::read_to_string("/etc/slurm/slurm.conf").unwrap();
    let conf = conf.replace("PrologFlags=Alloc\n", "") + lines + "\n";
    write_file("/opt/slurm/slurm.conf", &conf, 0o644);
    write_file("/opt/slurm/plugstack.conf", plugstack, 0o644);
    (cluster.node_shell("n1")).run("SLURM_CONF=/opt/slurm/slurm.conf gpupower check")
}

#[test]
fn check_passes_on_valid_cluster_and_prints_gpu_mapping() {
    let gpus = NodeSpec::new("H100", 4).minors(&[2, 3, 0, 1]);
    run_in_sandbox(build_spec().gpus(gpus), |cluster| {
        let (major, minor) = cluster.slurm_release();
        let check = run_gpupower_as_alice(cluster, "check");
        check
            .assert_output_contains("0 errors, 0 warnings")
            .assert_output_contains("/dev/nvidia3")
            .assert_success();
        check.assert_output_contains(&format!("is built for Slurm {major}.{minor:02}"));
        cluster
            .run_as_alice("gpupower check")
            .assert_output_contains("login node")
            .assert_success();
        assert_eq!(cluster.sim("n1").writes(), []);

        let first = parse_json(&run_gpupower_as_alice(cluster, "check --format json"))["mapping"]
            [0]
        .clone();
        submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
        assert_eq!(read_power_limits(cluster, "n1"), [500, 700, 700, 700]);
        assert_eq!(first["uuid"], cluster.sim("n1").gpu(0).uuid);
        assert_eq!(first["index"], 2);

        cluster.sim("n1").edit(1, |gpu| gpu.lost = true);
        run_gpupower_as_root(cluster, "check")
            .assert_output_contains("Slurm's GPU 1: no GPU with minor 1")
            .assert_failure();
        (cluster.sim("n1")).inject_init_fault(Action::Fail(code::DRIVER_NOT_LOADED));
        run_gpupower_as_root(cluster, "check")
            .assert_output_contains("Slurm expects 4 GPUs here")
            .assert_failure();
    });
}

#[test]
fn check_reads_config_of_configless_node() {
    run_in_sandbox(build_spec().configless(), |cluster| {
        run_gpupower_as_root(cluster, "check")
            .assert_output_contains("0 errors, 0 warnings")
            .assert_success();
    });
}

#[test]
fn check_reports_each_plugstack_error() {
    run_in_sandbox(build_spec(), |cluster| {
        let check =
            |plugstack: &str| run_check_with_config(cluster, "PrologFlags=Alloc", plugstack);
        let line = format!("required {PLUGIN}");
        check(&format!("#{line}"))
            .assert_output_contains(&format!("add the line: {line}"))
            .assert_failure();
        write_file("/opt/slurm/stack.d/a.conf", &line, 0o644);
        check("include stack.d/*.conf")
            .assert_output_contains("0 warnings")
            .assert_success();
        check(&format!("include stack.d/*\n{line}"))
            .assert_output_contains("twice")
            .assert_failure();
        check("include plugstack.conf")
            .assert_output_contains("loop")
            .assert_failure();
        check(&format!("{line} cofnig=/x"))
            .assert_output_contains("unknown argument")
            .assert_failure();
        check(&format!("{line} config=/opt/g.toml"))
            .assert_output_contains("config=/opt/g.toml")
            .assert_failure();
        write_file("/opt/g.toml", "", 0o644);
        check(&format!("{line} config=/opt/g.toml"))
            .assert_output_contains("--config /opt/g.toml")
            .assert_success();

        // Wherever the file has this release's number, the copy has that of 21.08.
        fs::write("/opt/spank_gpupower.so", build_plugin_for_other_release()).unwrap();
        let old = check("optional /opt/spank_gpupower.so");
        old.assert_output_contains("is built for Slurm 21.08, and this is")
            .assert_failure();
        old.assert_output_contains("/opt/gpupower-hook is missing");
    });
}

#[test]
fn check_reads_prolog_flags_and_gpu_freq_def() {
    run_in_sandbox(build_spec(), |cluster| {
        let check =
            |lines: &str| run_check_with_config(cluster, lines, &format!("required {PLUGIN}"));
        let lax = check("GpuFreqDef=high");
        lax.assert_output_contains("add Alloc")
            .assert_output_contains("remove GpuFreqDef")
            .assert_success();
        let in_job = format!("PrologFlags=RunInJob\nProlog={HOOK_PATH}");
        check(&in_job)
            .assert_output_contains(&format!("set Epilog={HOOK_PATH}"))
            .assert_failure();
        write_file("/opt/epilog", &format!("#!/bin/sh\n{HOOK_PATH}"), 0o755);
        let whole = check(&format!("{in_job}\nEpilog=/opt/epi*"));
        whole.assert_output_contains("Epilog= runs the hook");
        assert!(!whole.stdout.contains("skips the plugin's"), "{whole}");
    });
}

#[test]
fn check_detects_foreign_comments_and_times_out_on_stopped_daemons() {
    run_in_sandbox(build_spec(), |cluster| {
        let job = cluster.run_job("--gpus=1", "true");
        cluster.wait_for_record(job);
        wait_until_published(cluster);
        run_gpupower_as_root(cluster, "check")
            .assert_output_contains("AdminComment is free in the 1 job")
            .assert_success();
        cluster.query_database("update sandbox_job_table set admin_comment = 'JS1:Short'");
        let check = run_gpupower_as_root(cluster, "check");
        check
            .assert_output_contains("Jobstats")
            .assert_output_contains("record_field = \"SystemComment\"")
            .assert_success();

        cluster.slurmctld().pause();
        cluster.slurmdbd().pause();
        let began = Instant::now();
        let check = run_gpupower_as_root(cluster, "check");
        check
            .assert_output_contains("sacctmgr: no answer in time")
            .assert_failure();
        assert!(began.elapsed() < Duration::from_secs(20));
    });
}

#[test]
fn status_names_the_job_or_step_on_each_gpu() {
    run_in_sandbox(build_spec().gpus(NodeSpec::new("B200", 3)), |cluster| {
        cluster.sim("n1").edit(0, |gpu| gpu.limit_mw = 900_000);
        let job = submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
        let step = format!("srun --power-profile=max-q-training bash -c '{BLOCKING_SCRIPT}'");
        let stepping = cluster.submit_job("--gpus=1", &step);
        wait_until_started(stepping);
        run_gpupower_as_alice(cluster, "status")
            .assert_output_contains("500 W, 120-1410 MHz")
            .assert_output_contains("alice")
            .assert_success();
        let gpus = &parse_json(&run_gpupower_as_alice(cluster, "status --format json"))["gpus"];
        let owner = json!({"job": job, "step": null, "user": "alice", "profile": "both"});
        assert_eq!(gpus[0]["owner"], owner);
        assert_eq!(gpus[0]["baseline_limit_w"], 900.0);
        assert_eq!(gpus[0]["requested"]["limit_w"], 500.0);
        assert_eq!(gpus[1]["owner"]["step"], 0);
        assert_eq!(gpus[1]["owner"]["profile"], "MAX-Q-Training");
        assert_eq!(gpus[1]["wpps"]["enforced"], json!([1, 7]));
        assert!(gpus[2]["owner"].is_null());
    });
}

#[test]
fn measure_mode_allows_unprivileged_queries_and_calls_no_setter() {
    let gpus = NodeSpec::new("H100", 2).permissive(true);
    run_in_sandbox(
        build_spec().gpus(gpus).gpupower_toml("mode = 'measure'"),
        |cluster| {
            let job = submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
            // The agent renews the sockets in `publish` by itself.
            let listing =
                "find /var/lib/gpupower /run/gpupower -name publish -prune -o -printf '%p %T@\n'";
            let before = cluster.node_shell("n1").run(listing).assert_success();
            for command in ["status", "show both", "check", "metrics", "list"] {
                run_gpupower_as_alice(cluster, command).assert_success();
                run_gpupower_as_root(cluster, command).assert_success();
            }
            assert_eq!(
                cluster.node_shell("n1").run(listing).assert_success(),
                before
            );
            let status = parse_json(&run_gpupower_as_alice(cluster, "status --format json"));
            assert_eq!(status["gpus"][0]["owner"]["job"], job);
            run_gpupower_as_root(cluster, "restore").assert_success();
            assert_eq!(cluster.sim("n1").writes(), []);
        },
    );
}

#[test]
fn restore_finalizes_stale_job_and_skips_running_job() {
    run_in_sandbox(build_spec(), |cluster| {
        let running = submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
        let ended = submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
        // For this one epilog, the hook does nothing.
        fs::rename(HOOK_PATH, format!("{HOOK_PATH}.real")).unwrap();
        write_file(HOOK_PATH, "#!/bin/sh\n", 0o755);
        unblock_job(cluster, ended);
        fs::rename(format!("{HOOK_PATH}.real"), HOOK_PATH).unwrap();
        assert_eq!(read_power_limits(cluster, "n1"), [500, 500, 700, 700]);

        cluster.slurmdbd().pause();
        let restore = run_gpupower_as_root(cluster, "restore");
        restore
            .assert_output_contains(&format!("closed job {ended}"))
            .assert_output_contains("1 part in the spool")
            .assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [500, 700, 700, 700]);
        assert_eq!(list_spool_entries(cluster, "n1").len(), 1);
        cluster.slurmdbd().resume();
        assert_eq!(cluster.wait_for_record(ended)["profile"], "both");
        unblock_job(cluster, running);
        assert_eq!(cluster.wait_for_record(running)["status"], "ok");
    });
}

#[test]
fn restore_all_permanently_removes_profile_of_running_job() {
    run_in_sandbox(build_spec(), |cluster| {
        let script = format!("{BLOCKING_SCRIPT}\nsrun true\n{BLOCKING_SCRIPT}");
        let job = cluster.submit_job("--gpus=2 --power-profile=both", &script);
        wait_until_started(job);
        run_gpupower_as_root(cluster, "limit set 600W").assert_success();
        run_gpupower_as_root(cluster, "restore --all").assert_success();
        assert_default_settings(cluster);
        cluster
            .run_as_alice(&format!("touch /tmp/finish-{job}"))
            .assert_success();
        wait_until_started(job);
        run_gpupower_as_root(cluster, "restore")
            .assert_output_contains("nothing to repair")
            .assert_success();
        assert_default_settings(cluster);
        unblock_job(cluster, job);
        assert_eq!(cluster.wait_for_record(job)["status"], "changed");
    });
}

#[test]
fn restore_accepts_lost_journal_only_with_accept_flag() {
    run_in_sandbox(build_spec(), |cluster| {
        run_gpupower_as_root(cluster, "limit set 600W").assert_success();
        let spoil = "find /var/lib/gpupower /run/gpupower -name 'GPU-*.json' |
                     while read -r file; do echo junk >$file; done";
        cluster.node_shell("n1").run(spoil).assert_success();
        run_gpupower_as_root(cluster, "status")
            .assert_output_contains("baseline is unknown")
            .assert_failure();
        run_gpupower_as_root(cluster, "limit clear").assert_failure();
        run_gpupower_as_root(cluster, "restore")
            .assert_output_contains("restore --accept")
            .assert_failure();
        run_gpupower_as_root(cluster, "restore --accept").assert_success();
        run_gpupower_as_root(cluster, "status").assert_success();
        assert_eq!(read_power_limits(cluster, "n1"), [600; 4]);
    });
}

#[test]
fn self_test_requires_root_and_idle_node() {
    run_in_sandbox(build_spec(), |cluster| {
        // It has no GPU, so only the controller knows of it.
        let job = cluster.submit_job("", BLOCKING_SCRIPT);
        wait_until_started(job);
        run_gpupower_as_alice(cluster, "self-test --change-gpus")
            .assert_output_contains("only root")
            .assert_failure();
        run_gpupower_as_root(cluster, "self-test --change-gpus")
            .assert_output_contains("the node has jobs")
            .assert_failure();
        assert_eq!(cluster.sim("n1").writes(), []);
        unblock_job(cluster, job);
        run_gpupower_as_root(cluster, "self-test --change-gpus")
            .assert_output_contains("set 450 W, read 450 W")
            .assert_success();
        assert_default_settings(cluster);
    });
}
