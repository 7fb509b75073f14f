//! Generates the users, device files and Slurm configuration of a sandbox cluster.

use crate::spec::node_name;
use crate::{ClusterSpec, PLUGIN, Plugin, Shell, logs, write_file};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use std::fs;
use std::os::unix::fs::chown;
use std::path::Path;

pub const SLURMCTLD_PORT: u16 = 6817;
pub const SLURMDBD_PORT: u16 = 6819;
pub const DATABASE_PORT: u16 = 3306;
const NVIDIA_MAJOR: u64 = 195;
const DRM_MAJOR: u64 = 226;

const SLURM_CONF: &str = "\
ClusterName=sandbox
SlurmctldHost=login(127.0.0.1)
SlurmUser=slurm
AuthType=auth/munge
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/var/spool/slurmd
SlurmctldPidFile=/run/slurmctld/slurmctld.pid
SlurmdPidFile=/var/spool/slurmd/slurmd.pid
SlurmctldLogFile=/var/log/sandbox/slurmctld.log
SlurmdLogFile=/var/log/sandbox/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
GresTypes=gpu
PrologFlags=Alloc
JobRequeue=1
KillWait=2
ReturnToService=2
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStorageTRES=gres/gpu
AccountingStoreFlags=job_comment
PartitionName=gpu Nodes=ALL Default=YES MaxTime=INFINITE State=UP
PartitionName=night Nodes=ALL MaxTime=INFINITE State=UP
";

const SLURMDBD_CONF: &str = "\
AuthType=auth/munge
DbdHost=login
DbdAddr=127.0.0.1
SlurmUser=slurm
PidFile=/run/slurmdbd/slurmdbd.pid
LogFile=/var/log/sandbox/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
StorageLoc=slurm_acct_db
";

pub fn slurmd_port(index: usize) -> u16 {
    7001 + index as u16
}

pub fn write_all(spec: &ClusterSpec, release: (u32, u32)) {
    for dir in [
        "/etc/gpupower",
        "/run/munge",
        "/run/slurmctld",
        "/run/slurmdbd",
        logs::DIR,
    ] {
        fs::create_dir_all(dir).expect(dir);
    }
    add_users();
    create_device_files(spec);

    let hosts = (0..spec.nodes.len()).map(|i| format!("{} {}\n", node_address(i), node_name(i)));
    let hosts = format!("127.0.0.1 localhost login\n{}", hosts.collect::<String>());
    write_file("/etc/hosts", &hosts, 0o644);
    // A fixed key is safe: the network namespace is isolated.
    write_file("/run/munge/key", &"sandbox ".repeat(16), 0o600);

    let write_conf =
        |name: &str, text: &str, mode| write_file(format!("/etc/slurm/{name}"), text, mode);
    write_conf(
        "slurm.conf",
        &merge_conf_lines(&render_slurm_conf(spec), &spec.slurm_conf),
        0o644,
    );
    write_conf(
        "slurmdbd.conf",
        &merge_conf_lines(SLURMDBD_CONF, &spec.slurmdbd_conf),
        0o600,
    );
    write_conf(
        "gres.conf",
        &format!(
            "{}\n",
            spec.gres_conf.clone().unwrap_or(render_gres_conf(spec))
        ),
        0o644,
    );
    write_conf("plugstack.conf", &render_plugstack_conf(spec), 0o644);
    let cgroup = if release >= (24, 11) {
        "disabled"
    } else {
        "cgroup/v1"
    };
    write_conf("cgroup.conf", &format!("CgroupPlugin={cgroup}\n"), 0o644);
    let chown = format!(
        "chown slurm: /run/slurmctld /run/slurmdbd /etc/slurm/slurmdbd.conf {}",
        logs::DIR
    );
    Shell::new(None).run(&chown).assert_success();
}

fn node_address(index: usize) -> String {
    format!("127.0.1.{}", index + 1)
}

fn add_users() {
    let append = |path: &str, line: String| {
        write_file(
            path,
            &(fs::read_to_string(path).expect("a user database") + &line),
            0o644,
        );
    };
    for (user, id, group) in [("alice", 2001, "physics"), ("bob", 2002, "chem")] {
        let home = format!("/home/{user}");
        append(
            "/etc/passwd",
            format!("{user}:x:{id}:{id}::{home}:/bin/bash\n"),
        );
        append(
            "/etc/group",
            format!("{user}:x:{id}:\n{group}:x:{}:{user}\n", id + 1000),
        );
        fs::create_dir_all(&home)
            .and_then(|()| chown(&home, Some(id), Some(id)))
            .expect("a home");
    }
}

fn create_device_files(spec: &ClusterSpec) {
    let max_minor = spec
        .nodes
        .iter()
        .flat_map(|node| node.minors.clone())
        .max()
        .unwrap_or(0);
    let gpus = (0..=max_minor).map(|minor| (format!("/dev/nvidia{minor}"), minor));
    for (path, minor) in gpus.chain([("/dev/nvidiactl".into(), 255)]) {
        create_device_file(&path, NVIDIA_MAJOR, minor);
    }
    fs::create_dir("/dev/dri").expect("/dev/dri");
    for minor in 0..=64 {
        create_device_file(&format!("/dev/dri/card{minor}"), DRM_MAJOR, minor);
        create_device_file(
            &format!("/dev/dri/renderD{}", 128 + minor),
            DRM_MAJOR,
            128 + minor,
        );
    }
}

fn create_device_file(path: &str, major: u64, minor: u32) {
    let (mode, device) = (
        Mode::from_bits_truncate(0o666),
        makedev(major, minor.into()),
    );
    mknod(path, SFlag::S_IFCHR, mode, device).expect("a device file");
}

fn render_slurm_conf(spec: &ClusterSpec) -> String {
    let mut text = String::new();
    if spec.configless {
        text += "SlurmctldParameters=enable_configless\n";
    }
    for (index, node) in spec.nodes.iter().enumerate() {
        let gres = spec
            .gres
            .clone()
            .unwrap_or(format!("gpu:{}", node.slurm_minors().len()));
        text += &format!(
            "NodeName={} NodeAddr={} Port={} Sockets=1 CoresPerSocket=32 ThreadsPerCore=1 \
             RealMemory=1000 Gres={gres}\n",
            node_name(index),
            node_address(index),
            slurmd_port(index),
        );
    }
    format!("{SLURM_CONF}{text}")
}

fn render_gres_conf(spec: &ClusterSpec) -> String {
    let mut text = String::new();
    for (index, node) in spec.nodes.iter().enumerate() {
        let family = node.amd_family();
        let stem = family.map_or("/dev/nvidia", |_| "/dev/dri/renderD");
        let format_minor = |minor| {
            family
                .map_or(minor, |family| family.to_render_minor(minor))
                .to_string()
        };
        let minors: Vec<_> = node.slurm_minors().into_iter().map(format_minor).collect();
        let files = match &minors[..] {
            [] => continue,
            [only] => only.clone(),
            _ => format!("[{}]", minors.join(",")),
        };
        text += &format!(
            "NodeName={} Name=gpu File={stem}{files}\n",
            node_name(index)
        );
    }
    text
}

fn render_plugstack_conf(spec: &ClusterSpec) -> String {
    let requirement = match spec.plugin {
        Plugin::Required => "required",
        Plugin::Optional => "optional",
        Plugin::Off => return String::new(),
    };
    assert!(
        Path::new(PLUGIN).exists(),
        "the product is not staged for this suite"
    );
    format!("{requirement} {PLUGIN} {}\n", spec.plugin_args)
}

/// The lines of `defaults` whose key is not in `extra`, followed by the lines of `extra`.
fn merge_conf_lines(defaults: &str, extra: &str) -> String {
    let key = |line: &str| {
        let word = line.split_whitespace().next().unwrap_or("").to_lowercase();
        match word.split_once('=') {
            Some(("nodename" | "partitionname", _)) | None => word,
            Some((key, _)) => key.into(),
        }
    };
    let retained = defaults
        .lines()
        .filter(|line| extra.lines().all(|new| key(new) != key(line)));
    let added = extra
        .lines()
        .map(str::trim)
        .filter(|line| !line.ends_with('='));
    retained
        .chain(added)
        .map(|line| format!("{line}\n"))
        .collect()
}
