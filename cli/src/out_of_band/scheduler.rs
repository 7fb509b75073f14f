//! The background process that starts and ends timed out-of-band limits, and retries failures.

use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, io};

use gpupower_base::process::detach;
use gpupower_base::store::{LockGuard, Store};
use gpupower_base::time::get_current_time;
use gpupower_config::Config;
use gpupower_node::try_start_unit;
use gpupower_redfish::{BmcFleet, StateStore, run_scheduler};
use gpupower_slurm::hostlist;

use crate::context::Context;

pub const COMMAND: &str = "bmc-scheduler";

/// Has the key of the lock that the scheduler's starter holds during its action.
const START_LOCK_VARIABLE: &str = "GPUPOWER_START_LOCK";

/// Only a stopped command holds that lock for so long.
const START_LOCK_TIMEOUT: Duration = Duration::from_secs(24 * 3600);

/// The scheduler begins once the result is dropped or this process is killed, so call this before
/// an action. It exits as soon as nothing is scheduled.
pub fn start_scheduler(context: &Context, config: &Config) -> io::Result<LockGuard> {
    // Unique, since a running scheduler may be about to exit.
    let (pid, time_us) = (std::process::id(), get_current_time().as_microsecond());
    let unit = format!("gpupower-{COMMAND}-{pid}-{time_us}");
    let lock = Store::open_read_only(&config.state_dir).lock(&unit, Instant::now())?;
    let mut command = Command::new(env::current_exe()?);
    if let Some(path) = &context.config.0 {
        command.arg("--config").arg(std::path::absolute(path)?);
    }
    command.arg(COMMAND).env(START_LOCK_VARIABLE, &unit);
    // In this process's cgroup it would be killed when the caller's unit or job ends.
    if !try_start_unit(&command, &unit, &["--description=gpupower BMC scheduler"]) {
        detach(&mut command)?;
    }
    Ok(lock)
}

pub fn run(context: &Context) -> anyhow::Result<ExitCode> {
    gpupower_node::log_to_syslog();
    let load_config = || Config::load_or_fall_back(&context.config).0;
    let store = Store::open_read_only(&load_config().state_dir);
    if let Ok(key) = env::var(START_LOCK_VARIABLE)
        && let Err(error) = store.lock(&key, Instant::now() + START_LOCK_TIMEOUT)
    {
        log::warn!("{error}");
    }
    let store = StateStore::new(store);
    run_scheduler(&store, || BmcFleet::open(&load_config()));
    Ok(ExitCode::SUCCESS)
}

/// For `gpupower restore`, as after a reboot. Returns its failures. With `must_be_empty`, as before
/// gpupower is removed, a limit that remains is one.
pub fn resume_limits(context: &Context, config: &Config, must_be_empty: bool) -> Vec<String> {
    let store = StateStore::open_read_only(&config.state_dir);
    if store.list_all_nodes().is_empty() {
        return Vec::new();
    }
    // Here as well, so that a limit that has ended is no failure below.
    let result = BmcFleet::open(config).map(|fleet| fleet.resume_due_nodes());
    let mut failures = Vec::from_iter(result.err().map(|error| error.to_string()));
    failures.extend(
        start_scheduler(context, config)
            .err()
            .map(|error| error.to_string()),
    );
    let nodes = store.list_all_nodes();
    if must_be_empty && !nodes.is_empty() {
        let nodes = hostlist::fold(nodes.iter().map(String::as_str));
        failures.push(format!("this host holds out-of-band limits; run gpupower limit clear --out-of-band --nodes '{nodes}'"));
    }
    failures
}
