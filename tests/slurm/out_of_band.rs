//! Limits and workload profiles through simulated BMCs.

use std::fs;
use std::path::Path;

use bmc_sim::{Bmc, BmcState, Fault, Identity, Outcome, PASSWORD, write_client_files};
use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, Output, PLUGIN, run_in_sandbox, wait_until, write_file,
};

use crate::common::{
    HOOK_PATH, assert_default_settings, assert_record_matches, submit_blocking_job, unblock_job,
};

/// `NODE-bmc` for each node, on the node's simulated GPUs, with a pinned certificate.
pub fn start_bmcs(cluster: &Cluster) -> Vec<Bmc> {
    let identity = Identity::self_sign();
    let table = write_client_files(Path::new("/etc/gpupower"), "{node}");
    let table = table.replace("127.0.0.1:{node}", "{node}-bmc");
    let table = table.replace("ca_file", "pinned_certificate");
    write_file("/etc/gpupower/bmc.pem", &identity.trusted_pem, 0o644);
    let config = fs::read_to_string("/etc/gpupower/gpupower.toml").unwrap_or_default();
    write_file(
        "/etc/gpupower/gpupower.toml",
        &format!("{config}\n{table}"),
        0o644,
    );
    let start_bmc = |(index, node): (u8, &str)| {
        let hosts = fs::read_to_string("/etc/hosts").unwrap();
        write_file(
            "/etc/hosts",
            &format!("{hosts}\n127.0.9.{index} {node}-bmc\n"),
            0o644,
        );
        let state = BmcState::from_sim(cluster.sim(node));
        Bmc::start_at(([127, 0, 9, index], 443).into(), identity.clone(), state)
    };
    (1..).zip(cluster.nodes()).map(start_bmc).collect()
}

fn run_limit(cluster: &Cluster, arguments: &str) -> Output {
    cluster.run_as_root(&format!("gpupower limit {arguments}"))
}

fn read_enforced_limits(cluster: &Cluster, node: &str) -> Vec<u32> {
    let gpus = cluster.sim(node).gpus();
    gpus.iter()
        .map(|gpu| gpu.enforced_limit_mw() / 1000)
        .collect()
}

fn check_limit_during_a_job(cluster: &Cluster, bmcs: &[Bmc]) {
    let job = submit_blocking_job(cluster, "-w n1 --gpus=1");
    let set = "set 50% --workload-profile max-q --out-of-band --partition gpu";
    let output = cluster.run_as_alice(&format!("gpupower limit {set}"));
    output.assert_output_contains("only root can run");
    let output = run_limit(cluster, set);
    output.assert_output_contains("n[1-2]  confirmed  50% per GPU and max-q (default)");
    output.assert_success();
    assert_eq!(read_enforced_limits(cluster, "n2"), [500; 2]);
    let output = run_limit(cluster, "show --out-of-band --nodes n1");
    output.assert_output_contains("GPU_1       500 W             -      500 W  max-q");
    output.assert_success();
    let output = cluster.run_as_root("gpupower restore --all");
    output.assert_output_contains("clear --out-of-band --nodes 'n[1-2]'");
    assert!(!output.success());

    // What the agent does every 40 seconds.
    cluster
        .node_shell("n1")
        .run("gpupower restore")
        .assert_success();
    run_limit(cluster, "clear --out-of-band --partition gpu").assert_success();
    assert_eq!(read_enforced_limits(cluster, "n1"), [1000; 2]);
    assert!(bmcs[0].lock_state().slots[0].requested_profiles.is_empty());
    unblock_job(cluster, job);
    assert_record_matches(
        &cluster.wait_for_record(job),
        "status=bmc-limit limit_w=1000",
    );
}

fn check_killed_command(cluster: &Cluster, bmc: &Bmc) {
    let baseline = [(None, Some(800)), (Some(900), None)];
    for (index, requests) in baseline.into_iter().enumerate() {
        bmc.set_requests(index, requests);
    }
    bmc.inject_fault(
        Fault::new("PATCH", "", Outcome::Hang)
            .with_effect()
            .with_count(1),
    );
    let line = "exec gpupower limit set 400W --out-of-band --nodes n1";
    let mut command = cluster.login_shell().command(line).spawn().unwrap();
    wait_until("the first write", 60, || bmc.list_requests() != baseline);
    let processes = cluster.run_as_root("cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ");
    assert!(processes.stdout.contains("bmc-scheduler") && !processes.stdout.contains(PASSWORD));
    command.kill().unwrap();
    command.wait().unwrap();
    wait_until("the scheduler to finish the command's work", 60, || {
        read_enforced_limits(cluster, "n1") == [400; 2]
    });
    run_limit(cluster, "clear --out-of-band --nodes n1").assert_success();
    assert_eq!(bmc.list_requests(), baseline);
}

fn check_timed_limit(cluster: &Cluster, bmc: &Bmc) {
    let write_count = bmc.count_writes();
    // On a busy host the limit can end before it is written.
    wait_until("the limit to be written", 60, || {
        run_limit(cluster, "set 400W --for 3s --out-of-band --nodes n2").assert_success();
        bmc.count_writes() > write_count
    });
    wait_until("the limit to end", 60, || {
        bmc.count_writes() == write_count + 4
    });
    assert_eq!(read_enforced_limits(cluster, "n2"), [1000; 2]);
}

fn check_fallback(cluster: &Cluster, bmcs: &[Bmc]) {
    cluster.crash_node("n2");
    let write_count = bmcs[0].count_writes();
    let output = run_limit(cluster, "set 60% --partition gpu");
    output.assert_output_contains("through its BMC: 60% per GPU (default)");
    output
        .assert_output_contains("2 of 2 nodes confirmed")
        .assert_success();
    for node in ["n1", "n2"] {
        assert_eq!(read_enforced_limits(cluster, node), [600; 2]);
    }
    assert_eq!(bmcs[0].count_writes(), write_count);

    cluster.boot_node("n2");
    wait_until("n2 to confirm a higher limit in band", 60, || {
        let output = run_limit(cluster, "set 70% --nodes n2");
        output.success() && bmcs[1].list_requests() == [(None, None); 2]
    });
    assert_eq!(read_enforced_limits(cluster, "n2"), [700; 2]);
    run_limit(cluster, "clear --partition gpu").assert_success();
    assert_default_settings(cluster);

    cluster.crash_node("n2");
    run_limit(cluster, "set 60% --nodes n2").assert_success();
    run_limit(cluster, "clear --nodes n2").assert_output_contains("unconfirmed: n2");
    assert_eq!(bmcs[1].list_requests(), [(None, None); 2]);
}

#[test]
fn limits_reach_busy_and_dead_nodes_through_their_bmcs_and_are_undone() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .gpus(NodeSpec::new("B200", 2));
    run_in_sandbox(spec, |cluster| {
        let has_tls = |path| {
            fs::read(path)
                .unwrap()
                .windows(6)
                .any(|bytes| bytes == b"rustls")
        };
        assert_eq!([PLUGIN, HOOK_PATH].map(has_tls), [false; 2]);
        let bmcs = start_bmcs(cluster);
        check_limit_during_a_job(cluster, &bmcs);
        check_killed_command(cluster, &bmcs[0]);
        check_timed_limit(cluster, &bmcs[1]);
        check_fallback(cluster, &bmcs);
        let syslog = cluster.read_syslog();
        assert!(syslog.contains("n2: out-of-band limits [60%") && !syslog.contains(PASSWORD));
    });
}
