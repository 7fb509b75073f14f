//! Admission: a license counted in watts, the job_submit script, and the nodes' enforcement.

use gpupower_sandbox::nvml_sim::{Calls, Fault, code};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox, wait_until};

use crate::common::*;

const BUDGET_W: u32 = 2800;

/// Eight H100 have 1600 W of minimum limits, which leaves 1200 W for the license.
const SLURM_CONF: &str = "Licenses=gpu_watts:1200,matlab:9,ansys:9
    JobSubmitPlugins=lua
    SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0,bf_licenses,bf_interval=1
    PartitionName=whole Nodes=ALL OverSubscribe=EXCLUSIVE";

const SITE_SCRIPT: &str = r#"
function slurm_job_submit(job_desc)
    job_desc.comment = "site"
    return job_desc.name == "rejected" and slurm.ERROR or slurm.SUCCESS
end
function slurm_job_modify()
    return slurm.SUCCESS
end
"#;

/// `settings` are further keys of `[admission]`.
fn build_spec(settings: &str) -> ClusterSpec {
    ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("H100", 4))
        .slurm_conf(SLURM_CONF)
        .gpupower_toml(&format!(
            "[admission]\nbudget = \"{BUDGET_W}W\"\n{settings}"
        ))
        .profiles_toml("[profiles.low_power]\npower_limit = \"300W\"")
        .file("/etc/slurm/job_submit.lua", SITE_SCRIPT, 0o644)
}

/// As the manual says. slurmctld loads the file again when its time, in seconds, is later.
fn install_script(cluster: &Cluster) {
    let command = "cd /etc/slurm && gpupower admission --script >gpupower.lua &&
        echo 'dofile(\"/etc/slurm/gpupower.lua\")' >>job_submit.lua &&
        touch -d '+1 minute' job_submit.lua";
    cluster.node_shell("n1").run(command).assert_success();
}

fn query_job_field(cluster: &Cluster, job: u32, field: &str) -> String {
    let command = format!("squeue -h -j {job} -o {field}");
    cluster.run_as_root(&command).assert_success()
}

fn read_all_limits(cluster: &Cluster) -> Vec<u32> {
    let nodes = cluster.nodes().into_iter();
    nodes
        .flat_map(|node| read_power_limits(cluster, node))
        .collect()
}

/// The limits of n1 and then n2.
#[track_caller]
fn assert_limits(cluster: &Cluster, expected: [u32; 8]) {
    assert_eq!(read_all_limits(cluster), expected);
    assert!(expected.iter().sum::<u32>() <= BUDGET_W);
}

fn wait_until_at_minimum(cluster: &Cluster) {
    wait_until("every GPU to be at its minimum limit", 60, || {
        read_all_limits(cluster) == [200; 8]
    });
}

/// Runs the repair that the agent runs every 40 s.
fn run_repair(cluster: &Cluster, node: &str) {
    let command = format!(r#"{HOOK_PATH} --request '{{"repair":"everything"}}'"#);
    cluster.node_shell(node).run(&command).assert_success();
}

#[test]
fn script_requests_the_watts_of_every_kind_of_request_and_check_verifies_it() {
    run_in_sandbox(build_spec(""), |cluster| {
        let run_check = || cluster.node_shell("n1").user("alice").run("gpupower check");
        assert_text_contains(
            &run_check().assert_failure(),
            "is not gpupower's script and does not load it",
        );
        let instructions = cluster.node_shell("n1").run("gpupower admission");
        instructions.assert_output_contains("Licenses=gpu_watts:1200");
        install_script(cluster);
        let report = run_check().assert_success();
        assert_text_contains(&report, "allow 2800 W, and the budget is 2800 W");
        assert_text_contains(&report, "gpupower.lua is up to date");
        assert!(!report.contains("warning  admission"), "{report}");

        let submit = |args: &str| cluster.submit_job(&format!("--hold {args}"), "true");
        let low = "--power-profile=Low-Power";
        for (args, expected) in [
            ("", "(null)"),
            ("-L gpu_watts:900,matlab", "matlab"),
            ("--gpus=2", "gpu_watts:1000"),
            (
                "--gres=gpu -L matlab:2,gpu_watts:1",
                "matlab:2,gpu_watts:500",
            ),
            ("--gpus=2 --power-profile=max-q-training", "gpu_watts:790"),
            ("--gpus=2 --power-profile=450W", "gpu_watts:500"),
            (
                "--gpus=1 --power-profile=auto,power_limit=50%",
                "gpu_watts:150",
            ),
            ("--gpus=1 --power-profile=200W", "(null)"),
            ("--gpus=8", "gpu_watts:1200"),
            (&format!("{low} -N2 --gres=gpu:3"), "gpu_watts:600"),
            (&format!("{low} -N1-2 --gpus-per-node=1"), "gpu_watts:200"),
            (
                &format!("{low} -w n[1-2] --gpus-per-node=1"),
                "gpu_watts:200",
            ),
            (&format!("{low} -n40 --gpus-per-node=1"), "gpu_watts:200"),
            (&format!("{low} -n5 --gpus-per-task=1"), "gpu_watts:500"),
            (&format!("{low} -n6 --ntasks-per-gpu=2"), "gpu_watts:300"),
            (
                &format!("{low} --sockets-per-node=1 --gpus-per-socket=3"),
                "gpu_watts:300",
            ),
            (&format!("{low} --exclusive --gpus=1"), "gpu_watts:400"),
            (&format!("{low} -p gpu,whole -N2"), "gpu_watts:800"),
        ] {
            let licenses = query_job_field(cluster, submit(args), "%W");
            assert_eq!(licenses.replace("matlab:1", "matlab"), expected, "{args}");
        }

        let components = query_job_field(cluster, submit("--gpus=1 : --gpus=2"), "%W");
        let mut components: Vec<_> = components.lines().collect();
        components.sort_unstable();
        assert_eq!(components, ["(null)", "gpu_watts:500"]);

        let job = submit(&format!("{low} --gres=gpu:1"));
        assert_eq!(query_job_field(cluster, job, "%k"), "site");
        cluster
            .run_as_alice("sbatch -J rejected --gpus=1 --wrap true")
            .assert_failure();
        for (update, expected) in [
            ("licenses=", "gpu_watts:100"),
            ("licenses=gpu_watts:1,ansys:2", "ansys:2,gpu_watts:100"),
            ("numnodes=2", "ansys:2,gpu_watts:200"),
            ("gres=gpu:3", "ansys:2,gpu_watts:600"),
            ("name=other", "ansys:2,gpu_watts:600"),
        ] {
            cluster
                .run_as_alice(&format!("scontrol update job={job} {update}"))
                .assert_success();
            assert_eq!(query_job_field(cluster, job, "%W"), expected, "{update}");
        }

        let edit = "sed -i s/2800W/2000W/ /etc/gpupower/gpupower.toml";
        cluster.run_as_root(edit).assert_success();
        let report = run_check().assert_failure();
        assert_text_contains(&report, "give license gpu_watts a count of 400");
        assert_text_contains(
            &report,
            "differs from the output of gpupower admission --script",
        );
    });
}

/// With a license that slurmdbd keeps.
#[test]
fn jobs_queue_for_watts_and_no_step_or_update_exceeds_them() {
    run_in_sandbox(build_spec("license = 'watts@slurmdb'"), |cluster| {
        wait_until_at_minimum(cluster);
        let add_license =
            "gpupower admission | sed -n '/sacctmgr/{s/sacctmgr/& -i/;s/CLUSTER/sandbox/;p}' | sh";
        cluster.node_shell("n1").run(add_license).assert_success();
        wait_until("slurmctld to list the license", 30, || {
            cluster
                .run_as_root("scontrol show licenses")
                .stdout
                .contains("watts@slurmdb")
        });
        install_script(cluster);
        let first = submit_blocking_job(cluster, "-t 60 -w n1 --gpus=2 --power-profile=500W");
        assert_limits(cluster, [500, 500, 200, 200, 200, 200, 200, 200]);

        // Backfill keeps the free 600 W for the large job, except for a job that ends in time.
        let large = cluster.submit_job("-t 60 -w n2 --gpus=2", BLOCKING_SCRIPT);
        let long = cluster.submit_job("-t 600 -w n2 --gpus=1", "true");
        let short = submit_blocking_job(cluster, "-t 5 -w n2 --gpus=1");
        assert_limits(cluster, [500, 500, 200, 200, 700, 200, 200, 200]);
        unblock_job(cluster, short);
        assert_eq!(query_job_field(cluster, large, "%T"), "PENDING");
        assert_eq!(query_job_field(cluster, long, "%T"), "PENDING");
        cluster
            .run_as_root(&format!("scancel {long}"))
            .assert_success();

        cluster.sim("n1").clear_logs();
        let step = format!("srun --jobid={first} --overlap --gpus=2 --power-profile=none true");
        let held = "the job's license holds the GPU at 500 W";
        cluster.run_as_alice(&step).assert_output_contains(held);
        cluster
            .run_as_alice(&format!("gpupower update {first} --power-profile none"))
            .assert_success();
        cluster
            .run_as_alice(&format!("scontrol update job={first} licenses="))
            .assert_failure();
        assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
        assert_limits(cluster, [500, 500, 200, 200, 200, 200, 200, 200]);

        unblock_job(cluster, first);
        wait_until_started(large);
        assert_limits(cluster, [200, 200, 200, 200, 700, 700, 200, 200]);
        unblock_job(cluster, large);
        assert_limits(cluster, [200; 8]);
        assert_record_matches(&cluster.wait_for_record(large), "limit_w=700 status=ok");

        // More than the pool, and unevenly spread: 1200 W over five GPUs.
        let reserve = "scontrol create reservation reservationname=curtail starttime=now \
            duration=3:00:00 users=root flags=license_only licenses=watts@slurmdb:400";
        cluster.run_as_root(reserve).assert_success();
        let uneven = cluster.submit_job("-N2 --gpus=5", BLOCKING_SCRIPT);
        wait_until("the job to wait for the reserved watts", 30, || {
            query_job_field(cluster, uneven, "%r") == "Licenses"
        });
        cluster
            .run_as_root("scontrol delete reservationname=curtail")
            .assert_success();
        wait_until_started(uneven);
        wait_until("both nodes' prologs", 60, || {
            let mut limits = read_all_limits(cluster);
            limits.sort_unstable();
            limits == [200, 200, 200, 440, 440, 440, 440, 440]
        });
        unblock_job(cluster, uneven);
        assert_text_contains(
            &cluster.read_job_output(uneven),
            "license holds the GPU at 440 W",
        );
        assert_record_matches(
            &cluster.wait_for_record(uneven),
            "limit_w=440 status=site-limit",
        );
        cluster.assert_no_drain();
    });
}

/// Without the script, users choose their own licenses.
#[test]
fn nodes_enforce_what_a_job_holds_without_the_script() {
    run_in_sandbox(build_spec(""), |cluster| {
        wait_until_at_minimum(cluster);
        let unlicensed = submit_blocking_job(cluster, "-w n1 --gpus=1 --power-profile=MAX-P-HPC");
        let job = submit_blocking_job(cluster, "-w n2 --exclusive --gpus=1 -L gpu_watts:400");
        let assert_job_limit =
            |watts| assert_limits(cluster, [200, 200, 200, 200, watts, watts, watts, watts]);
        assert_job_limit(300);
        let check = cluster.node_shell("n1").run("gpupower check");
        check.assert_output_contains("1 GPU job without license gpu_watts");
        unblock_job(cluster, unlicensed);

        let edit_settings = |script: &str| {
            let command = format!("sed -i '{script}' /etc/gpupower/gpupower.toml");
            cluster.run_as_root(&command).assert_success();
        };
        edit_settings("/^budget/a lease = \"1s\"");
        cluster.slurmctld().pause();
        wait_until("the lease to expire", 60, || {
            run_repair(cluster, "n2");
            read_all_limits(cluster) == [200; 8]
        });
        cluster.slurmctld().resume();
        edit_settings("/^lease/d");
        for (user, licenses, expected_w) in [
            ("root", "gpu_watts:1200", 300),
            ("root", "gpu_watts:200", 250),
            ("alice", "", 200),
        ] {
            let update = format!("scontrol update job={job} licenses={licenses}");
            cluster
                .login_shell()
                .user(user)
                .run(&update)
                .assert_success();
            wait_until(&format!("a limit of {expected_w} W"), 60, || {
                run_repair(cluster, "n2");
                read_power_limits(cluster, "n2") == [expected_w; 4]
            });
            assert_job_limit(expected_w);
        }
        unblock_job(cluster, job);

        // Slurm frees the license of a job whose node is down, though its processes may still run.
        let orphan = submit_blocking_job(cluster, "--no-requeue -w n1 --gpus=1 -L gpu_watts:500");
        assert_eq!(read_power_limits(cluster, "n1"), [700, 200, 200, 200]);
        cluster.slurmd("n1").kill();
        cluster
            .run_as_root("scontrol update node=n1 state=down reason=test")
            .assert_success();
        wait_until("the orphan's GPU to be lowered", 60, || {
            run_repair(cluster, "n1");
            read_all_limits(cluster) == [200; 8]
        });
        signal_blocking_script(orphan);

        // A GPU that stays above what the job holds must not run it.
        cluster
            .sim("n2")
            .inject_fault(0, Fault::fail(Calls::Setters, code::UNKNOWN));
        cluster.sim("n2").edit(0, |gpu| gpu.limit_mw = 700_000);
        let refused = cluster.run_job("-w n2 --gpus=1", "echo started");
        assert_eq!(cluster.wait_for_final_state(refused), "FAILED");
        let output = cluster.read_job_output(refused);
        assert!(
            output.contains("cannot be held to the watts") && !output.contains("started"),
            "{output}"
        );
    });
}

/// Slurm counts two GPUs on each board. Its minimum limit is 187 W, and its default 560 W.
#[test]
fn both_dies_of_an_mi250x_share_one_limit() {
    let spec = build_spec("")
        .nodes(1)
        .gpus(NodeSpec::new("MI250X", 4))
        .gres_conf("Name=gpu File=/dev/dri/renderD[128-131]");
    run_in_sandbox(spec, |cluster| {
        let instructions = cluster.node_shell("n1").run("gpupower admission");
        instructions.assert_output_contains("4 GPUs take 374 W");
        install_script(cluster);
        let job = submit_blocking_job(cluster, "--gpus=2 --power-profile=387W");
        assert_eq!(query_job_field(cluster, job, "%W"), "gpu_watts:200");
        let update = format!("gpupower update {job} --power-profile none");
        let output = cluster.run_as_alice(&update);
        output.assert_success();
        // The simulator shows half of a board's limit on each die.
        wait_until("the idle board's minimum limit", 60, || {
            read_power_limits(cluster, "n1") == [193, 193, 93, 93]
        });
        unblock_job(cluster, job);
        assert_record_matches(
            &cluster.wait_for_record(job),
            "limit_w=387 status=site-limit",
        );
    });
}
