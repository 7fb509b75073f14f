//! This crate against real Slurm daemons.

use std::path::Path;

use gpupower_sandbox::{ClusterSpec, NodeSpec, Plugin, run_in_sandbox, write_file};
use gpupower_slurm::gres::{Device, GpuInfo};
use gpupower_slurm::{NodeConf, Slurm, find_node_name, hostlist};

const MINORS: [u32; 8] = [6, 3, 1, 2, 7, 0, 5, 4];

const CASES: [(&str, &str); 13] = [
    ("gpu:4", "Name=gpu File=/dev/nvidia[5,2-3],/dev/nvidia0"),
    ("gpu:2", "Name=gpu Type=a100 File=/dev/nvidia[4-7]"),
    (
        "gpu:2",
        "NodeName=n1 Name=gpu File=/dev/nvidia0\nName=gpu File=/dev/nvidia1",
    ),
    (
        "gpu:b:1,gpu:a:2,gpu:b:1",
        "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=b File=/dev/nvidia[2-3]",
    ),
    ("gpu:4", "Name=gpu AutoDetect=nvml File=/dev/nvidia[0-3]"),
    ("gpu:8", "AutoDetect=nvml"),
    ("gpu:3", "AutoDetect=nvml"),
    ("gpu:A100:5", "AutoDetect=nvml"),
    ("gpu:4", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[4-7]"),
    (
        "gpu:a100:4",
        "AutoDetect=nvml\nName=gpu Type=a100 File=/dev/nvidia[4-7]",
    ),
    (
        "gpu:a100:5",
        "AutoDetect=nvml\nName=gpu Type=a100 File=/dev/nvidia[2-6]",
    ),
    (
        "gpu:big:4",
        "AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia[3,2,1,0]",
    ),
    (
        "gpu:big:2",
        "AutoDetect=nvml\nName=gpu Type=big File=/dev/nvidia0 Links=0,-1\nName=gpu Type=big File=/dev/nvidia1 Links=-1,0",
    ),
];

#[test]
fn the_gpu_order_matches_slurmd() {
    let gpus = NodeSpec::new("A100", 8).minors(&MINORS);
    run_in_sandbox(
        ClusterSpec::default().plugin(Plugin::Off).gpus(gpus),
        |cluster| {
            let build_gpu = |(index, minor)| {
                Some(GpuInfo {
                    index,
                    minor,
                    uuid: String::new(),
                    name: "NVIDIA A100".into(),
                    instances: 0,
                })
            };
            let inventory: Vec<_> = (0..).zip(MINORS).map(build_gpu).collect();
            let slurm_conf = cluster
                .run_as_root("cp -R /etc/slurm /etc/trial; cat /etc/slurm/slurm.conf")
                .assert_success();
            let path = Path::new("/etc/trial/slurm.conf");
            let has_nvml_plugin = cluster
                .run_as_root("ls /usr/lib/*/slurm-wlm/gpu_nvml.so")
                .success();
            // Debian builds that plugin for 22.05 and 24.11, so those two run the AutoDetect cases.
            assert_eq!(has_nvml_plugin, cluster.slurm_release() < (26, 5));
            let can_run = |case: &(_, &str)| has_nvml_plugin || !case.1.starts_with("AutoDetect");
            for (gres, text) in CASES.into_iter().filter(can_run) {
                write_file(
                    path,
                    &slurm_conf.replace("Gres=gpu:8", &format!("Gres={gres}")),
                    0o644,
                );
                write_file("/etc/trial/gres.conf", &format!("{text}\n"), 0o644);
                let listing = cluster
                    .node_shell("n1")
                    .run("SLURM_CONF=/etc/trial/slurm.conf slurmd -G -N n1")
                    .text();
                let lines = listing
                    .lines()
                    .filter(|line| line.contains("Gres Name=gpu"));
                let files = lines
                    .flat_map(str::split_whitespace)
                    .filter_map(|word| word.strip_prefix("File="));
                let expected: Vec<_> = files
                    .flat_map(|list| hostlist::expand(list).unwrap())
                    .map(|file| Device::Minor(file["/dev/nvidia".len()..].parse().unwrap()))
                    .collect();
                let actual = NodeConf::read(path, "n1")
                    .unwrap()
                    .gres
                    .list_devices(gres, &inventory);
                assert_eq!(actual, Ok(expected), "Gres={gres} with\n{text}\n{listing}");
            }
        },
    );
}

#[test]
fn a_node_with_a_reason_is_drained_and_a_drained_node_keeps_its_reason() {
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .slurm_conf("RebootProgram=/bin/true");
    run_in_sandbox(spec, |cluster| {
        // A busy node that awaits a reboot has a reason, and still accepts jobs.
        cluster.submit_job("--gpus=1", "sleep 600");
        cluster.wait_until("the job to start", 30, || {
            cluster.query_node_state("n1").0 != "idle"
        });
        let command = "scontrol reboot reason=note n1";
        cluster.run_as_root(command).assert_success();
        let (state, reason) = cluster.query_node_state("n1");
        assert!(
            !state.contains("drain") && reason == "note",
            "{state}: {reason}"
        );
        for reason in ["first", "second"] {
            Slurm::default().drain("n1", reason).unwrap();
            let (state, reason) = cluster.query_node_state("n1");
            assert!(
                state.starts_with("draining") && reason == "first",
                "{state}: {reason}"
            );
        }
    });
}

/// With this variable the test only prints what this crate sees on its host.
const PRINT_VARIABLE: &str = "PRINT_NODE_NAME";

#[test]
fn the_node_is_found_by_its_slurmd_whatever_the_environment() {
    if std::env::var_os(PRINT_VARIABLE).is_some() {
        let slurm = Slurm::default();
        let name = find_node_name(&slurm).unwrap_or_else(|error| error.to_string());
        return println!("{name}: {:?}", slurm.query_declared_gres("n2"));
    }
    let spec = ClusterSpec::default().nodes(2).plugin(Plugin::Off);
    run_in_sandbox(spec, |cluster| {
        let rename = "echo ip-10-0-0-4 >/proc/sys/kernel/hostname";
        cluster.node_shell("n2").run(rename).assert_success();
        // Other users may be unable to traverse the build directory.
        std::fs::copy(std::env::current_exe().unwrap(), "/tmp/test").unwrap();
        let line = format!(
            "{PRINT_VARIABLE}=1 SLURM_CLUSTERS=other /tmp/test --nocapture the_node_is_found"
        );
        for user in ["root", "alice"] {
            let output = cluster.node_shell("n2").user(user).run(&line);
            output.assert_output_contains("n2: Ok(\"gpu:8\")");
            let output = cluster.login_shell().user(user).run(&line);
            output.assert_output_contains("host login is not a compute node");
        }
    });
}
