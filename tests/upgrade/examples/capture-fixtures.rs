//! Drives a released build through every state that it stores, and writes the resulting files to
//! standard output as a tar archive. `make fixtures` unpacks it into `tests/formats/fixtures`.

#[expect(dead_code, reason = "only some of the shared helpers are used")]
#[path = "../../slurm/common.rs"]
mod common;

use std::collections::BTreeMap;
use std::path::Path;

use common::*;
use gpupower_sandbox::nvml_sim::{Calls, DriverModel, Fault, code};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_main_in_sandbox, write_file};

const OUTPUT_DIRECTORY: &str = "/tmp/fixtures";
const CONFIG_PATH: &str = "/etc/gpupower/gpupower.toml";
const CONFIG: &str = "slurm_bin_dir = \"/usr/local/bin\"\n";

const PROFILES: &str = r#"
[profiles.full]
power_limit = "800W"
min_gpu_clock = "600MHz"
max_gpu_clock = "1500MHz"
memory_clock = "3402MHz"
wpps = ["max-q"]

[profiles.step]
power_limit = "600W"
max_gpu_clock = "1200MHz"
wpps = ["max-p"]
may_raise = true
"#;

/// Logs the arguments of every descendant, which include each hook request.
const STRACE: &str = "strace -D -ff -qq --seccomp-bpf -e trace=execve -s 4096 -o /tmp/trace/pid";

/// A spool entry holds a saved comment only between two calls of sacctmgr.
const SACCTMGR_WRAPPER: &str = r#"#!/bin/sh
PATH=/usr/bin:/bin
for file in $(grep -ls '"loan":{' /var/lib/gpupower/spool/*.json); do
    install -D -m 644 -t /tmp/fixtures/saved-comment/spool "$file"
done
exec /usr/bin/sacctmgr "$@"
"#;

fn main() {
    let slurmd_wrapper = format!("#!/bin/sh\nexec {STRACE} /usr/sbin/slurmd \"$@\"\n");
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("B200", 4).driver_model(DriverModel::IDEAL))
        .gpupower_toml(CONFIG)
        .profiles_toml(PROFILES)
        .file("/tmp/trace/.keep", "", 0o644)
        .file("/usr/local/bin/sacctmgr", SACCTMGR_WRAPPER, 0o755)
        .file(
            "/usr/local/bin/sacct",
            "#!/bin/sh\nexec /usr/bin/sacct \"$@\"",
            0o755,
        )
        .before_start(move || write_file("/usr/local/sbin/slurmd", &slurmd_wrapper, 0o755));
    run_main_in_sandbox(spec, |cluster| {
        capture_running_job_and_spool(cluster);
        capture_saved_comment(cluster);
        capture_failed_profile(cluster);
        capture_ramp(cluster);
        capture_interrupted_restore(cluster);
        capture_records(cluster);
        capture_requests(cluster);
        let archive = format!("tar -c -C {OUTPUT_DIRECTORY} .");
        let status = cluster.login_shell().command(&archive).status();
        assert!(status.expect("tar").success());
    });
}

/// Copies n1's state directory to the fixture directory `name`.
fn copy_state(cluster: &Cluster, name: &str) {
    let line =
        format!("mkdir -p {OUTPUT_DIRECTORY} && cp -R /var/lib/gpupower {OUTPUT_DIRECTORY}/{name}");
    cluster.node_shell("n1").run(&line).assert_success();
}

fn run_gpupower(cluster: &Cluster, args: &str) {
    let line = format!("{STRACE} gpupower {args}");
    cluster.node_shell("n1").run(&line).assert_success();
}

fn capture_running_job_and_spool(cluster: &Cluster) {
    cluster.sim("n1").edit(0, |gpu| gpu.persistence = false);
    cluster.sim("n2").edit(0, |gpu| gpu.limit_mw = 750_000);
    run_gpupower(cluster, "limit set 70% --for 1h");
    let step = "srun --power-profile step";
    let script = format!(
        "srun --gpu-freq=high {LOAD_COMMAND}
         SLURM_GPUPOWER_REPORT=1 {step} {LOAD_COMMAND}
         {step} -N1 -n1 -w n1 bash -c '{BLOCKING_SCRIPT}'"
    );
    let job = cluster.submit_job("-N2 --gpus-per-node=2 --power-profile full", &script);
    wait_until_started(job);
    copy_state(cluster, "running");

    cluster.sim("n1").edit(1, |gpu| {
        gpu.thermal_ns += 400_000_000;
        gpu.brake_ns += 200_000_000;
    });
    cluster.slurmdbd().stop();
    unblock_job(cluster, job);
    copy_state(cluster, "spooled");
    cluster.slurmdbd().start();
    wait_until_published(cluster);

    run_gpupower(cluster, "limit set 3kW --total");
    copy_state(cluster, "total-limit");
    run_gpupower(cluster, "limit clear");
}

fn capture_saved_comment(cluster: &Cluster) {
    let job = submit_blocking_job(cluster, "-w n1 --gpus=1 --power-profile full");
    cluster.wait_until("the job's row", 60, || {
        cluster.query_sacct(job, "state") == "RUNNING"
    });
    cluster.query_database(&format!(
        "update sandbox_job_table set admin_comment='other tool', system_comment='other tool',
         derived_es='other tool' where id_job={job}"
    ));
    unblock_job(cluster, job);
    wait_until_published(cluster);
    assert!(Path::new(OUTPUT_DIRECTORY).join("saved-comment").exists());
}

fn capture_failed_profile(cluster: &Cluster) {
    let fault = Fault::fail(Calls::Setters, code::NO_PERMISSION);
    cluster.sim("n1").inject_fault(0, fault);
    let job = submit_blocking_job(cluster, "-w n1 --gpus=1 --power-profile full");
    copy_state(cluster, "not-applied");
    cluster.sim("n1").clear_faults();
    unblock_job(cluster, job);
    wait_until_published(cluster);
}

fn capture_ramp(cluster: &Cluster) {
    let ramp = format!("{CONFIG}[ramp]\nspread = \"10m\"\njob_nodes = 2\n");
    write_file(CONFIG_PATH, &ramp, 0o644);
    run_gpupower(cluster, "limit set 900W");
    run_gpupower(cluster, "limit set 850W --for 1h");
    let job = submit_blocking_job(cluster, "-N2 --gpus-per-node=2 --power-profile full");
    copy_state(cluster, "ramp");
    unblock_job(cluster, job);
    write_file(CONFIG_PATH, CONFIG, 0o644);
    run_gpupower(cluster, "limit clear --now");
    wait_until_published(cluster);
}

/// Both attempts of the epilog are killed during a write.
fn capture_interrupted_restore(cluster: &Cluster) {
    let job = submit_blocking_job(cluster, "-w n1 --gpus=1 --power-profile full");
    cluster
        .sim("n1")
        .inject_fault(0, Fault::kill(Calls::Setters));
    unblock_job(cluster, job);
    copy_state(cluster, "interrupted");
    cluster.sim("n1").clear_faults();
    run_gpupower(cluster, "restore");
    wait_until_published(cluster);
}

fn capture_records(cluster: &Cluster) {
    let job = cluster.run_job("-w n2 --gpus=2", LOAD_COMMAND);
    cluster.wait_for_record(job);
    let records =
        "select admin_comment from sandbox_job_table where admin_comment like 'gpupower%'";
    let node_records = "select regexp_substr(info, 'gpupower-part/1[^\\']*') from txn_table
                        where info like '%gpupower-part/1%'";
    for (name, query) in [("records.txt", records), ("node-records.txt", node_records)] {
        let rows = cluster.query_database(query) + "\n";
        write_file(Path::new(OUTPUT_DIRECTORY).join(name), &rows, 0o644);
    }
}

/// Keeps one request of each shape: digits do not count as a difference.
fn capture_requests(cluster: &Cluster) {
    let extract = r#"sed -n 's/.*"--task", \(".*"\)\], .*/\1/p' /tmp/trace/pid.*"#;
    let mut requests = BTreeMap::new();
    for literal in cluster.run_as_root(extract).assert_success().lines() {
        let request: String = serde_json::from_str(literal).expect("a quoted string");
        requests.insert(request.replace(char::is_numeric, ""), request + "\n");
    }
    let lines: String = requests.into_values().collect();
    write_file(
        Path::new(OUTPUT_DIRECTORY).join("requests.jsonl"),
        &lines,
        0o644,
    );
}
