//! Noticing that slurmd runs without the plugin. After an upgrade Slurm silently skips an
//! `optional` plugin that was built for another release.

use std::{fs, io};

use gpupower_base::process::ProcessIdentity;
use gpupower_base::store::Store;
use gpupower_base::time::get_uptime_ms;
use gpupower_slurm::Slurm;
use serde::{Deserialize, Serialize};

const FILE_NAME: &str = "slurmd.json";

/// slurmd loads its SPANK plugins within this time of its start.
const STARTUP_MS: u64 = 10_000;

/// /proc counts time in hundredths of a second.
const MS_PER_TICK: u64 = 10;

/// The slurmd that loaded the plugin last.
#[derive(Serialize, Deserialize)]
struct SlurmdRegistration {
    boot_id: String,
    process: ProcessIdentity,
    /// Where its commands and configuration are.
    slurm: Option<Slurm>,
}

/// For a hook that slurmd has started from the plugin.
pub fn register_slurmd(store: &Store) -> io::Result<()> {
    let process = ProcessIdentity::from_pid(std::os::unix::process::parent_id());
    process.map_or(Ok(()), |process| {
        store.save(
            FILE_NAME,
            &SlurmdRegistration {
                boot_id: store.boot_id.clone(),
                process,
                slurm: Some(Slurm::from_daemon(None)),
            },
        )
    })
}

/// For the agent and its children, which have neither slurmd as an ancestor nor a user's PATH.
pub fn find_registered_slurm(store: &Store) -> Slurm {
    let registration = store.load::<SlurmdRegistration>(FILE_NAME);
    let slurm = registration.ok().flatten().and_then(|found| found.slurm);
    slurm.unwrap_or_else(|| Slurm::from_daemon(None))
}

fn list_slurmd_processes() -> impl Iterator<Item = ProcessIdentity> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let slurmds = entries
        .filter(|entry| fs::read(entry.path().join("comm")).is_ok_and(|name| name == b"slurmd\n"));
    slurmds.filter_map(|entry| ProcessIdentity::from_pid(entry.file_name().to_str()?.parse().ok()?))
}

/// `None` where no slurmd has ever loaded the plugin, or none is running.
pub fn is_plugin_loaded(store: &Store) -> Option<bool> {
    let registration: SlurmdRegistration = store.load(FILE_NAME).ok()??;
    let is_same_boot = registration.boot_id == store.boot_id;
    if is_same_boot && registration.process.is_alive() {
        return Some(true);
    }
    let is_successor = |slurmd: ProcessIdentity| {
        let start_ticks = slurmd.get_start_ticks();
        (!is_same_boot || start_ticks > registration.process.get_start_ticks())
            && start_ticks * MS_PER_TICK + STARTUP_MS < get_uptime_ms()
    };
    list_slurmd_processes().any(is_successor).then_some(false)
}
