//! The right GPU. The load picks its GPUs by the simulator's own account of Slurm's list, so
//! profile, load and record agree only if the mapping is right.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, run_in_sandbox};

use crate::common::*;

/// Minors in NVML order, from a real node. It is not its own inverse.
const SHUFFLED: [u32; 4] = [0, 3, 1, 2];

/// Gives each GPU in turn to a job with a limit of its own.
#[track_caller]
fn assert_gpu_order(cluster: &Cluster, gres: &[&str], order: &[u32]) {
    let mut jobs = Vec::new();
    for (at, gres) in (0..).zip(gres) {
        let (watts, meter) = (300 + at * 10, EnergyMeter::start(cluster));
        let script = format!("echo $SLURM_JOB_GPUS >/tmp/gpu\n{LOAD_COMMAND}\n{BLOCKING_SCRIPT}");
        let job = cluster.submit_job(
            &format!("--gres={gres} --power-profile none,power_limit={watts}W"),
            &script,
        );
        wait_until_started(job);
        let id: usize = std::fs::read_to_string("/tmp/gpu")
            .unwrap()
            .trim()
            .parse()
            .unwrap();
        let capped: Vec<u32> = cluster
            .sim("n1")
            .gpus()
            .iter()
            .filter(|g| g.limit_w() == watts)
            .map(|g| g.minor)
            .collect();
        assert_eq!(
            capped,
            [order[id]],
            "Slurm's GPU {id}: {}",
            cluster.read_job_output(job)
        );
        jobs.push((job, watts, meter.joules(cluster)));
    }
    for (job, watts, joules) in jobs {
        unblock_job(cluster, job);
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={joules} limit_w={watts} status=ok"),
        );
    }
    assert_default_settings(cluster);
}

fn build_shuffled_spec(order: &[u32]) -> ClusterSpec {
    ClusterSpec::default().gpus(NodeSpec::new("H100", 4).minors(&SHUFFLED).gres_order(order))
}

/// The minors in the order of slurmd's own list.
fn query_slurmd_gpu_order(cluster: &Cluster) -> Vec<u32> {
    let listing = cluster.node_shell("n1").run("slurmd -G -N n1").text();
    let files = listing
        .split_whitespace()
        .filter_map(|word| word.strip_prefix("File=/dev/nvidia"));
    files.map(|minor| minor.parse().unwrap()).collect()
}

#[test]
fn files_keep_the_order_of_gres_conf() {
    for (conf, order) in [
        (
            "Name=gpu File=/dev/nvidia2,/dev/nvidia3,/dev/nvidia0",
            [2, 3, 0],
        ),
        (
            "NodeName=other-[1-9] Name=gpu File=/dev/nvidia[0-2]\nNodeName=n[1-2] name=gpu FILE=/dev/nvidia[0,2-3] # 1 is dead",
            [0, 2, 3],
        ),
        (
            "AutoDetect=nvml\nNodeName=n1 AutoDetect=off Name=gpu File=/dev/nvidia3 Cores=0-15,16-31\nInclude more.conf",
            [3, 1, 2],
        ),
        ("Name=gpu File=/dev/card[0-2]", [3, 0, 2]),
    ] {
        let spec = build_shuffled_spec(&order).gres_conf(conf).before_start(|| {
            let make =
                "mknod /dev/card0 c 195 3 && mknod /dev/card1 c 195 0 && mknod /dev/card2 c 195 2";
            assert!(
                std::process::Command::new("sh")
                    .args(["-c", make])
                    .status()
                    .unwrap()
                    .success()
            );
        });
        let spec = spec.file(
            "/etc/slurm/more.conf",
            "NodeName=n1 Name=gpu File=/dev/nvidia[1-2]\n",
            0o644,
        );
        run_in_sandbox(spec, |cluster| {
            assert_gpu_order(cluster, &["gpu:1"; 3], &order)
        });
    }
}

#[test]
fn a_configless_node_maps_by_its_cached_files() {
    run_in_sandbox(build_shuffled_spec(&[3, 1]).configless(), |cluster| {
        assert_gpu_order(cluster, &["gpu:1"; 2], &[3, 1])
    });
}

#[test]
fn types_follow_slurm_conf_and_a_job_can_hold_two() {
    let node = NodeSpec::mixed(&["A100", "A100", "H100", "H100"]).gres_order(&[2, 3, 0, 1]);
    let conf = "Name=gpu Type=a100 File=/dev/nvidia[0-1]\nName=gpu File=/dev/nvidia[2-3] Type=h100";
    run_in_sandbox(
        ClusterSpec::default()
            .gpus(node)
            .gres("gpu:h100:2,gpu:a100:2")
            .gres_conf(conf),
        |cluster| {
            assert_gpu_order(cluster, &["gpu:a100:1", "gpu:h100:1"], &[2, 3, 0, 1]);
            // The prolog's environment names only one type's GPUs. An array's leader is the hard case.
            let meter = EnergyMeter::start(cluster);
            let args =
                "--gres=gpu:a100:2,gpu:h100:2 --array=0 --power-profile none,power_limit=300W";
            let job = cluster.run_job(args, &format!("{LOAD_COMMAND} --minors 0,1,2,3"));
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!(
                    "gpus=4 energy_j={} limit_w=300 limit_max_w= status=ok",
                    meter.joules(cluster)
                ),
            );
        },
    );
}

#[test]
fn autodetect_nvml_agrees_with_slurms_own_plugin() {
    for (gres, order) in [("gpu:4", &SHUFFLED[..]), ("gpu:h100:4", &SHUFFLED)] {
        // 26.05 detects the same list through /proc, as Debian has no NVML plugin for it.
        if std::env::var("GPUPOWER_SUITE").as_deref() == Ok("forky") {
            return assert_autodetect_nvidia_order();
        }
        run_in_sandbox(
            build_shuffled_spec(order)
                .gres(gres)
                .gres_conf("AutoDetect=nvml"),
            |cluster| {
                assert_eq!(query_slurmd_gpu_order(cluster), order);
                assert_gpu_order(cluster, &vec!["gpu:1"; order.len()], order);
            },
        );
    }
}

#[test]
fn autodetect_nvidia_orders_by_minor() {
    if std::env::var("GPUPOWER_SUITE")
        .as_deref()
        .is_ok_and(|suite| suite != "bookworm")
    {
        assert_autodetect_nvidia_order();
    }
}

/// Slurm has had it since 24.11. 26.05 then gives the prolog UUIDs.
fn assert_autodetect_nvidia_order() {
    let spec = build_shuffled_spec(&[0, 1, 2, 3])
        .gres_conf("AutoDetect=nvidia")
        .before_start(|| {
            let sim = gpupower_sandbox::Sim::create(
                "/tmp/twin",
                &NodeSpec::new("H100", 4).minors(&SHUFFLED).name("n1"),
            );
            for gpu in sim.gpus() {
                let bus = format!("0000:{:02x}:00.0", gpu.pci_bus);
                let text = format!(
                    "Model: \t\t NVIDIA H100 80GB HBM3\nGPU UUID: \t {}\nDevice Minor: \t {}\n",
                    gpu.uuid, gpu.minor
                );
                gpupower_sandbox::write_file(
                    format!("/proc/driver/nvidia/gpus/{bus}/information"),
                    &text,
                    0o644,
                );
                gpupower_sandbox::write_file(
                    format!("/sys/bus/pci/drivers/nvidia/{bus}/local_cpulist"),
                    "0-1\n",
                    0o644,
                );
            }
        });
    run_in_sandbox(spec, |cluster| {
        assert_eq!(query_slurmd_gpu_order(cluster), [0, 1, 2, 3]);
        assert_gpu_order(cluster, &["gpu:1"; 4], &[0, 1, 2, 3]);
    });
}

#[test]
fn uuid_from_slurm_takes_precedence_over_index() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let uuid = cluster.sim("n1").gpu(5).uuid;
        cluster
            .node_shell("n1")
            .run(&format!(
                "CUDA_VISIBLE_DEVICES={uuid} {}",
                build_hook_command("prolog", 900, "0", "MAX-Q-Training")
            ))
            .assert_success();
        assert_eq!(list_written_minors(cluster, "n1"), [5]);
    });
}

#[test]
fn mig_instances_are_skipped_alongside_whole_gpus() {
    let conf = "Name=gpu Type=h100 File=/dev/nvidia[0,2]
        Name=gpu Type=1g.10gb MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap12
        Name=gpu Type=1g.10gb MultipleFiles=/dev/nvidia1,/dev/nvidia-caps/nvidia-cap21";
    let spec = ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 3).mig(1, 2).gres_order(&[0, 2, 1, 1]))
        .gres("gpu:h100:2,gpu:1g.10gb:2")
        .gres_conf(conf)
        .file("/dev/nvidia-caps/nvidia-cap12", "", 0o644)
        .file("/dev/nvidia-caps/nvidia-cap21", "", 0o644);
    run_in_sandbox(spec, |cluster| {
        let job = cluster.run_job(
            &format!("{TRAINING_OPTION} --gres=gpu:1g.10gb:1"),
            LOAD_COMMAND,
        );
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=none requested=MAX-Q-Training energy_j= status=shared-gpu+not-applied",
        );
        assert_text_contains(
            &cluster.read_job_output(job),
            "it is shared through MIG, shard or MPS",
        );
        assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
        assert_gpu_order(cluster, &["gpu:h100:1"; 2], &[0, 2]);
    });
}

#[test]
fn shards_and_mps_are_skipped_and_whole_gpus_on_their_node_are_not() {
    for kind in ["shard", "mps"] {
        let spec = ClusterSpec::default()
            .gpus(NodeSpec::new("H100", 2))
            .slurm_conf(&format!("GresTypes=gpu,{kind}"))
            .gres(&format!("gpu:2,{kind}:200"))
            .gres_conf(&format!(
                "Name=gpu File=/dev/nvidia[0-1]\nName={kind} Count=200"
            ));
        run_in_sandbox(spec, |cluster| {
            let job = cluster.run_job(
                &format!("{TRAINING_OPTION} --gres={kind}:10"),
                &format!("{LOAD_COMMAND} --minors 0"),
            );
            assert_record_matches(
                &cluster.wait_for_record(job),
                "profile=none energy_j= status=shared-gpu+not-applied",
            );
            assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
            assert_gpu_order(cluster, &["gpu:1"], &[0, 1]);

            // A job's name can imitate the controller's line for the node.
            cluster.sim("n1").clear_logs();
            let name =
                "$'x\\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)\\n\\nJobId=9 JobName=y'";
            let job = cluster.run_job(
                &format!("{TRAINING_OPTION} --gres={kind}:10 -J {name}"),
                "true",
            );
            assert_record_matches(&cluster.wait_for_record(job), "profile=none energy_j=");
            assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
        });
    }
}

#[test]
fn placeholder_file_gets_no_index() {
    let spec = build_shuffled_spec(&[2, 0])
        .gres_conf("Name=gpu File=/dev/fake0,/dev/nvidia2")
        .file("/dev/fake0", "", 0o644);
    run_in_sandbox(spec, |cluster| assert_gpu_order(cluster, &["gpu:1"], &[2]));
}

#[test]
fn ambiguous_mapping_is_skipped_with_reason() {
    let spec = build_shuffled_spec(&[0, 2]).gres_conf("Name=gpu File=/dev/null,/dev/nvidia2");
    run_in_sandbox(spec, |cluster| {
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=2"));
        assert_eq!(read_power_limits(cluster, "n1"), [700, 700, 595, 700]);
        unblock_job(cluster, job);
        assert_text_contains(
            &cluster.read_job_output(job),
            "GPU 0: /dev/null in gres.conf is not one NVIDIA device file",
        );
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=MAX-Q-Training gpus=2 status=unavailable+not-applied",
        );
        assert_default_settings(cluster);
    });
}

#[test]
fn two_jobs_on_one_node_do_not_affect_each_other() {
    run_in_sandbox(
        ClusterSpec::default().profiles_toml(CAP_AND_LOCK_PROFILE),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let first = submit_blocking_job(cluster, "--power-profile both --gpus=2");
            let joules = meter.joules(cluster);
            let second = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=3"));
            assert_eq!(
                read_power_limits(cluster, "n1"),
                [500, 500, 595, 595, 595, 700, 700, 700]
            );
            unblock_job(cluster, first);
            assert_eq!(
                read_power_limits(cluster, "n1"),
                [700, 700, 595, 595, 595, 700, 700, 700]
            );
            unblock_job(cluster, second);
            assert_record_matches(
                &cluster.wait_for_record(first),
                &format!("energy_j={joules} status=ok"),
            );
            assert_default_settings(cluster);
        },
    );
}

#[test]
fn without_prolog_at_allocation_step_environment_cannot_change_mapping() {
    run_in_sandbox(
        ClusterSpec::default().nodes(2).slurm_conf("PrologFlags="),
        |cluster| {
            let neighbour = submit_blocking_job(cluster, "--gpus=2 -w n2");
            // The step's only node is the job's second, whose GPUs are 2 and 3, not 0 and 1.
            let script = format!("srun -N1 -w n2 {LOAD_COMMAND}\n{BLOCKING_SCRIPT}");
            let job =
                cluster.submit_job(&format!("{TRAINING_OPTION} -N2 --gpus-per-node=2"), &script);
            wait_until_started(job);
            assert_eq!(read_power_limits(cluster, "n2")[..4], [700, 700, 595, 595]);
            unblock_job(cluster, job);
            unblock_job(cluster, neighbour);
            assert_default_settings(cluster);
        },
    );
}

#[test]
fn host_lists_expand_as_scontrol_does() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        for list in [
            "n[1-3,07-11],a",
            "dgx-a_1.ib[1-2]",
            "r[1-2]n[08-10]",
            "n[9-11],n10",
            "/dev/nvidia[0,2-3]",
        ] {
            let expected = cluster
                .run_as_root(&format!("scontrol show hostnames '{list}'"))
                .assert_success();
            assert_eq!(
                gpupower_slurm::hostlist::expand(list).unwrap().join("\n"),
                expected
            );
        }
    });
}
