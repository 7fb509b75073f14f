//! The files of a synthetic node: Slurm's configuration and commands, and gpupower's.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use gpupower_sandbox::{NodeSpec, Sim, amd_sim, write_file};

use super::{join_numbers, processes};
use crate::HOOK;

pub const SLURM_CONF: &str = "/opt/slurm/slurm.conf";
pub const STATE_DIRECTORY: &str = "/var/lib/gpupower";
const SIM_DIRECTORY: &str = "/run/nvml-sim";
/// Jobs in this partition have a fixed, required profile with this power limit.
pub const CAPPED_PARTITION: &str = "capped";
pub const REQUIRED_CAP_W: u32 = 310;

const CONFIG: &str = "/etc/gpupower/gpupower.toml";
const PROFILES: &str = "/etc/gpupower/profiles.toml";
const RUN_DIRECTORY: &str = "/run/gpupower";
const AMD_ATTRIBUTE_DIRECTORY: &str = "/run/amd-sim";
const BOOT_ID: &str = "/tmp/boot_id";

#[derive(Debug, Clone, Copy)]
pub enum ConfigError {
    InvalidReportValue,
    UnknownKey,
    TruncatedFile,
    DanglingSymlink,
    InvalidProfile,
}

impl ConfigError {
    pub const ALL: [Self; 5] = [
        Self::InvalidReportValue,
        Self::UnknownKey,
        Self::TruncatedFile,
        Self::DanglingSymlink,
        Self::InvalidProfile,
    ];
}

/// AMD GPUs answer until the result is dropped.
pub fn create_environment() -> impl Sized {
    processes::become_subreaper();
    write_file(
        "/opt/slurm/squeue",
        "#!/bin/sh\nexec cat /opt/slurm/running\n",
        0o755,
    );
    write_file("/opt/slurm/sinfo", "#!/bin/sh\necho drained\n", 0o755);
    // Like systemd, this starts the agent outside the caller's device filter and environment.
    let systemd_run = format!(
        "#!/bin/sh\nwhile [ \"$1\" != {HOOK} ]; do shift; done\n\
         exec env -i SLURM_CONF={SLURM_CONF} SLURMD_NODENAME=n1 \
         /usr/bin/prlimit --locks=unlimited /usr/bin/setsid -f \"$@\" >/dev/null 2>&1\n"
    );
    write_file("/usr/bin/systemd-run", &systemd_run, 0o755);
    fs::create_dir_all("/run/systemd/system").expect("systemd's directory");
    write_boot_id();
    let mut mount = Command::new("mount");
    mount.args(["-n", "--bind", BOOT_ID, "/proc/sys/kernel/random/boot_id"]);
    assert!(mount.status().expect("mount").success());
    amd_sim::mount_attributes(&Sim::open(SIM_DIRECTORY), AMD_ATTRIBUTE_DIRECTORY.as_ref())
}

/// Creates the GPUs of `spec` and lists them in gres.conf.
pub fn create_gpus(spec: &NodeSpec) -> Sim {
    let sim = Sim::create(SIM_DIRECTORY, spec);
    let mut files = "/dev/nvidia[0-3]";
    if sim.is_amd() {
        amd_sim::create_tree(
            &sim,
            "/sys/class".as_ref(),
            AMD_ATTRIBUTE_DIRECTORY.as_ref(),
        );
        files = "/dev/dri/renderD[128,136,144,152]";
    }
    write_file(
        "/opt/slurm/gres.conf",
        &format!("Name=gpu File={files}\n"),
        0o644,
    );
    sim
}

/// Removes all that an earlier schedule left.
pub fn reset_node(has_site_prolog: bool) {
    processes::kill_children();
    for directory in [
        STATE_DIRECTORY,
        RUN_DIRECTORY,
        SIM_DIRECTORY,
        "/sys/class/drm",
        "/sys/class/kfd",
    ] {
        let _ = fs::remove_dir_all(directory);
    }
    let prolog = if has_site_prolog {
        "Prolog=/bin/true\n"
    } else {
        ""
    };
    let conf = format!("{prolog}PrologFlags=Alloc\nNodeName=n1 Gres=gpu:4\n");
    write_file(SLURM_CONF, &conf, 0o644);
    write_config(None);
}

pub fn reboot_node() {
    processes::kill_children();
    let _ = fs::remove_dir_all(RUN_DIRECTORY);
    write_boot_id();
}

fn write_boot_id() {
    let id = fs::read("/proc/sys/kernel/random/uuid").expect("a random UUID");
    fs::write(BOOT_ID, id).expect("the boot ID");
}

pub fn write_running_jobs(job_ids: impl Iterator<Item = u32>) {
    write_file("/opt/slurm/running", &join_numbers(job_ids, "\n"), 0o644);
}

pub fn write_config(error: Option<ConfigError>) {
    let mut config = format!(
        "slurm_bin_dir = '/opt/slurm'\n\
         [[defaults]]\nprofile = 'site-cap'\npartitions = ['{CAPPED_PARTITION}']\nfixed = true\n"
    );
    let mut profiles =
        format!("[profiles.site-cap]\npower_limit = '{REQUIRED_CAP_W}W'\nrequired = true\n");
    let _ = fs::remove_file(CONFIG);
    match error {
        Some(ConfigError::InvalidReportValue) => config += "[report]\nprice_per_kwh = 0,18\n",
        Some(ConfigError::UnknownKey) => config = config.replace("partitions", "partitons"),
        Some(ConfigError::TruncatedFile) => config.truncate(config.find("-cap").expect("the rule")),
        Some(ConfigError::DanglingSymlink) => {
            return symlink("/unmounted/gpupower.toml", CONFIG).expect("a symlink");
        }
        Some(ConfigError::InvalidProfile) => profiles = profiles.replace("W'", "Wats'"),
        None => {}
    }
    write_file(CONFIG, &config, 0o644);
    write_file(PROFILES, &profiles, 0o644);
}

/// Truncates each state file that has an intact copy under /run. With both lost, the node drains.
pub fn corrupt_state_files() {
    let mirrors = list_directory(Path::new(RUN_DIRECTORY));
    let directories = list_directory(Path::new(STATE_DIRECTORY));
    for path in directories
        .iter()
        .flat_map(|directory| list_directory(directory))
    {
        let content = fs::read(&path).unwrap_or_default();
        let name = path.strip_prefix(STATE_DIRECTORY).expect("a state file");
        let is_copy =
            |mirror: &PathBuf| fs::read(mirror.join(name)).is_ok_and(|copy| copy == content);
        if !content.is_empty() && mirrors.iter().any(is_copy) {
            fs::write(&path, &content[..content.trim_ascii_end().len() / 2]).expect("a state file");
        }
    }
}

fn list_directory(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}
