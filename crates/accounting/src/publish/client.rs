//! What the hooks and commands on a node ask of its publisher.

use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpupower_config::Config;
use gpupower_slurm::transport::{ProbeError, Transport, send_local_message};
use gpupower_slurm::{Release, Slurm, hostlist};

use super::matching::find_matching_run;
use super::message::{CONTROL_EXTENSION, PeerMessage, get_socket_directory};
use crate::spool::{Spool, SpoolEntry};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// For a publisher that has just been started.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A stalled slurmdbd delays an epilog by this much.
const EPILOG_QUERY_TIMEOUT: Duration = Duration::from_millis(1200);
const REQUEUE_TIMEOUT: Duration = Duration::from_secs(5);
/// The collector, and the node that replaces it if its failure caused the requeue.
const WAITING_NODE_COUNT: usize = 2;
/// Longer than Slurm's default `MessageTimeout`, so that Slurm's own error is reported.
const PROBE_TIMEOUT: Duration = Duration::from_secs(15);

fn notify_publisher(message: &PeerMessage) -> bool {
    let entries = fs::read_dir(get_socket_directory()).into_iter().flatten();
    let paths = entries.flatten().map(|entry| entry.path());
    let sockets = paths.filter(|path| path.extension().is_some_and(|e| e == CONTROL_EXTENSION));
    let payload = message.encode();
    let results = sockets.map(|socket| send_local_message(&socket, &payload));
    results.filter(Result::is_ok).count() > 0
}

fn wait_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + timeout;
    while !condition() {
        if Instant::now() >= deadline {
            return false;
        }
        sleep(POLL_INTERVAL);
    }
    true
}

/// Makes the publisher scan the spool. Returns false if no publisher is listening.
pub fn wake_publisher() -> bool {
    notify_publisher(&PeerMessage::Wake)
}

/// Hands the publisher an entry that the spool could not store. It is lost if the publisher dies.
pub fn submit_unspooled(entry: &SpoolEntry) {
    let message = PeerMessage::Unspooled(Box::new(entry.clone()));
    if !wait_until(STARTUP_TIMEOUT, || notify_publisher(&message)) {
        log::error!("no publisher is listening; discarding {}", entry.record);
    }
}

/// Makes the publisher retry now, and returns the number of entries that remain after `timeout`.
pub fn flush_spool(spool: &Spool, timeout: Duration) -> usize {
    notify_publisher(&PeerMessage::Flush);
    wait_until(timeout, || spool.list_entries().is_empty());
    spool.list_entries().len()
}

/// Delays the epilog of a requeued run until its total is written. Before 26.05 only a job's
/// newest row can be written, and Slurm adds a row as soon as all of the run's epilogs have ended.
///
/// After a node failure the restart count does not yet show the requeue, so the row of a
/// multi-node run is checked even if `is_requeued` is false.
pub fn wait_before_requeue(spool: &Spool, entry: &SpoolEntry, config: &Config, is_requeued: bool) {
    let node_list = entry.node_list.as_deref().unwrap_or(&entry.record.node);
    let nodes = hostlist::expand(node_list).unwrap_or_default();
    let mut waiting_nodes = nodes.iter().take(WAITING_NODE_COUNT);
    if !waiting_nodes.any(|node| *node == entry.record.node) || nodes.len() == 1 && !is_requeued {
        return;
    }
    let slurm = entry.slurm.with_bin_dir(config.slurm_bin_dir.as_deref());
    let slurm = slurm.with_timeout(EPILOG_QUERY_TIMEOUT);
    if !slurm.release().is_ok_and(|r| r < Release::WITH_SLUID) {
        return;
    }
    if is_row_about_to_be_replaced(&slurm, entry, is_requeued) {
        let (job, name) = (entry.record.job, entry.name());
        let mut is_expedited = false;
        wait_until(REQUEUE_TIMEOUT, || {
            is_expedited = is_expedited || notify_publisher(&PeerMessage::Expedite { job });
            !spool.contains_entry(&name)
        });
    }
}

/// False if slurmdbd does not answer, since waiting for the total is then useless.
fn is_row_about_to_be_replaced(slurm: &Slurm, entry: &SpoolEntry, is_requeued: bool) -> bool {
    let mut answer = None;
    wait_until(EPILOG_QUERY_TIMEOUT / 2, || {
        answer = match slurm.list_rows(&[format!("--jobs={}", entry.record.job)], Release::OLDEST) {
            Ok(_) if is_requeued => Some(true),
            Ok(rows) => find_matching_run(&rows, &entry.record, &entry.run, &[])
                .filter(|found| found.run.end().is_some())
                .map(|found| found.run.may_requeue()),
            Err(_) => Some(false),
        };
        answer.is_some()
    });
    answer == Some(true)
}

/// Proves that a message can reach this host, whose Slurm name is `node`, through its slurmd.
/// The totals of multi-node jobs depend on that. It needs root.
pub fn probe_channel(slurm: &Slurm, hook_program: &Path, node: &str) -> Result<(), ProbeError> {
    let transport = Transport::new(slurm, hook_program);
    transport.probe_channel(node, &get_socket_directory(), PROBE_TIMEOUT)
}
