//! slurm.conf and its includes, and the controller's answer on a job's GPUs.

use std::fs;
use std::time::Duration;

use gpupower_slurm::conf::{ConfError, Line, lines};
use gpupower_slurm::{GpuAllocation, NodeConf, hostlist};
use nix::time::{ClockId, clock_gettime};
use tempfile::TempDir;

fn create_conf_directory(files: &[(&str, &str)]) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    for (name, text) in files {
        fs::write(directory.path().join(name), text).unwrap();
    }
    directory
}

fn read_node_conf(directory: &TempDir, node: &str) -> Result<NodeConf, ConfError> {
    NodeConf::read(&directory.path().join("slurm.conf"), node)
}

#[test]
fn comments_continuations_and_quotes() {
    let mut visited = Vec::new();
    let text = "\u{feff}A=1 # no\r\nB=2 \\ # no\n C=x\\#y\nD=z\\\\# no\nE=5\\";
    lines(text, |line| {
        visited.push(line.to_owned());
        Ok(())
    })
    .unwrap();
    assert_eq!(visited, ["A=1", "B=2  C=x\\#y", "D=z\\\\", "E=5"]);
    let line = Line::parse("Reason=\"a b=c\"\tgres = gpu:2");
    assert_eq!((line.get("GRES"), line.get("b")), (Some("gpu:2"), None));
}

#[test]
fn includes_and_node_defaults_are_followed() {
    let directory = create_conf_directory(&[
        (
            "slurm.conf",
            "ClusterName=Big\ninclude %c.nodes\nPrologFlags=x11,RunInJob\nProlog=/a\nProlog=/b\nPlugStackConfig=spank.conf\nAccountingStorageType=accounting_storage/slurmdbd",
        ),
        (
            "big.nodes",
            "NodeName=cpu1\nNodeName=DEFAULT Gres=gpu:4\nNodeName=n[1-2]\nNodeName=n3 Gres=gpu:2",
        ),
        ("gres.conf", "Include more.conf"),
        ("more.conf", "NodeName=n2 Name=shard Count=8"),
        ("cgroup.conf", "constraindevices=YES"),
    ]);
    let gres = ["cpu1", "n2", "n3", "n4"]
        .map(|node| read_node_conf(&directory, node).unwrap().declared_gres);
    assert_eq!(
        gres.each_ref().map(Option::as_deref),
        [Some(""), Some("gpu:4"), Some("gpu:2"), None]
    );
    let conf = read_node_conf(&directory, "n2").unwrap();
    assert!(conf.gres.needs_controller("gpu:4") && conf.uses_slurmdbd);
    assert!(conf.runs_in_job() && conf.has_prolog_at_allocation() && conf.constrains_devices);
    assert_eq!(conf.prologs, ["/a", "/b"]);
    assert_eq!(conf.plugstack, directory.path().join("spank.conf"));
}

#[test]
fn a_missing_or_looping_include_is_an_error() {
    let error = |text| {
        read_node_conf(&create_conf_directory(&[("slurm.conf", text)]), "n1")
            .unwrap_err()
            .to_string()
    };
    assert!(error("Include gone.conf").contains("gone.conf"));
    assert!(error("Include slurm.conf\nInclude slurm.conf").contains("loop"));
}

/// Processor time of this thread, which a busy machine does not stretch.
fn measure_cpu_time(work: impl Fn()) -> Duration {
    let now = || Duration::from(clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap());
    let once = |_| {
        let start = now();
        work();
        now() - start
    };
    (0..3).map(once).min().unwrap()
}

/// Ten times the input: linear is 10 times the cost, quadratic 100.
#[track_caller]
fn assert_linear(size: usize, cost_of: impl Fn(usize) -> Duration) {
    let (small, large) = (cost_of(size / 10), cost_of(size));
    assert!(large < small * 30, "{small:?} grew to {large:?}");
}

#[test]
fn a_long_gres_conf_takes_linear_time() {
    assert_linear(10_000, |size| {
        let line = |n| format!("NodeName=r{n}n[1-999] Name=gpu File=/dev/nvidia[0-7]\n");
        let text: String = (0..size).map(line).collect();
        let directory = create_conf_directory(&[("slurm.conf", ""), ("gres.conf", &text)]);
        measure_cpu_time(|| {
            assert_eq!(
                read_node_conf(&directory, "r7n5")
                    .unwrap()
                    .gres
                    .gpu_count("gpu:8"),
                8
            )
        })
    });
}

#[test]
fn a_long_node_list_takes_linear_time() {
    assert_linear(5_000, |size| {
        let names: Vec<String> = (0..size).map(|n| format!("n{}", 2 * n)).collect();
        measure_cpu_time(|| {
            for list in [
                hostlist::fold(names.iter().map(String::as_str)),
                names.join(","),
            ] {
                assert_eq!(hostlist::expand(&list).unwrap(), names);
                assert!(hostlist::contains(&list, &names[size - 1]));
            }
        })
    });
}

#[test]
fn the_controllers_answer_gives_this_nodes_gpus() {
    let held = |gres: &str| {
        let text = format!(
            "JobId=7 JobName=x\n   NumNodes=3 NodeList=n[1-3]\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:7)\n     Nodes=n[2-3] CPU_IDs=0-1 Mem=0 GRES={gres}\n"
        );
        GpuAllocation::parse(&text, "n2")
    };
    let whole = |ids: &[u32]| Some(GpuAllocation::Whole(ids.to_vec()));
    assert_eq!(held("gpu:3(IDX:0,2-3)"), whole(&[0, 2, 3]));
    assert_eq!(
        held("gpu:a100:1(IDX:1),nic(CNT:1),gpu:v100:1(IDX:4)"),
        whole(&[1, 4])
    );
    assert_eq!(held("shard:2(0/4,2/4)"), Some(GpuAllocation::Shared));
    assert_eq!(
        held("gpu:1(IDX:0),mps:50(IDX:1)"),
        Some(GpuAllocation::Shared)
    );
    for unclear in ["", "gpu(CNT:2)", "gpu:0(IDX:)", "nic:1(IDX:0)"] {
        assert_eq!(held(unclear), None, "{unclear}");
    }
    // A job's comment can imitate the line.
    assert_eq!(
        held("gpu:1(IDX:0)\nComment=\n Nodes=n2 GRES=gpu:8(IDX:0-7)"),
        None
    );
}
