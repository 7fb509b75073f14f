//! Changing a running job's profile on all of its nodes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use gpupower_base::process::CommandError;
use gpupower_slurm::transport::{Message, Transport};
use gpupower_slurm::{Slurm, hostlist};
use nix::unistd::User;
use serde::Serialize;

use super::client::LiveError;
use super::message::{JobRequest, get_receipt_socket, get_request_socket};

/// slurmd gives up on a node that is down after `MessageTimeout`, 10 s by default.
const SEND_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct RunningJob {
    pub raw_id: u32,
    pub uid: u32,
    pub gid: u32,
    pub node_list: String,
}

#[derive(Debug, Default, Serialize)]
pub struct UpdateReport {
    /// The nodes that have read the new settings back.
    pub confirmed: BTreeSet<String>,
    /// The nodes that refused the profile or could not apply all of it.
    pub failed: BTreeSet<String>,
    /// The nodes that did not answer. They may still apply it.
    pub unconfirmed: BTreeSet<String>,
}

/// `id` is a job's ID as users write it.
pub fn find_running_job(slurm: &Slurm, id: &str) -> Result<RunningJob, LiveError> {
    let output = slurm.run_command(
        "squeue",
        &[
            "--noheader",
            "--all",
            "--states=RUNNING,SUSPENDED",
            &format!("--jobs={id}"),
            "--format=%i %A %U %G %N",
        ],
    )?;
    let parse_line = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [name, raw_id, uid, gid, nodes] => Some((
            name.to_owned(),
            RunningJob {
                raw_id: raw_id.parse().ok()?,
                uid: uid.parse().ok()?,
                gid: gid.parse().ok()?,
                node_list: nodes.to_owned(),
            },
        )),
        _ => None,
    };
    let mut jobs: Vec<_> = output.lines().filter_map(parse_line).collect();
    match jobs.len() {
        0 => Err(LiveError::NotRunning(id.to_owned())),
        1 => Ok(jobs.remove(0).1),
        count => Err(LiveError::Ambiguous {
            id: id.to_owned(),
            count,
            example: jobs.remove(0).0,
        }),
    }
}

/// Whether user `uid` may change a job of `owner_uid`, by the controller's copy of the user table.
pub fn is_job_owner_or_operator(
    slurm: &Slurm,
    uid: u32,
    owner_uid: u32,
) -> Result<bool, CommandError> {
    if uid == 0 || uid == owner_uid {
        return Ok(true);
    }
    let Ok(Some(user)) = User::from_uid(uid.into()) else {
        return Ok(false);
    };
    let output = slurm.run_command(
        "scontrol",
        &[
            "show",
            "assoc_mgr",
            "flags=users",
            &format!("users={}", user.name),
        ],
    )?;
    let name = format!("UserName={}({uid})", user.name);
    let is_operator = |line: &str| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        fields.first() == Some(&name.as_str())
            && matches!(
                fields.last(),
                Some(&"AdminLevel=Operator" | &"AdminLevel=Administrator")
            )
    };
    Ok(output.lines().any(is_operator))
}

/// Returns those of `nodes` on which slurmd delivered `payload` to `socket`.
fn send_to_nodes(
    transport: &Transport,
    nodes: &BTreeSet<String>,
    socket: PathBuf,
    payload: Vec<u8>,
) -> Result<BTreeSet<String>, CommandError> {
    if nodes.is_empty() {
        return Ok(BTreeSet::new());
    }
    let message = Message {
        nodes: hostlist::fold(nodes.iter().map(String::as_str)),
        socket: socket.display().to_string(),
        payload,
    };
    let failures = transport
        .send_messages(&[message], SEND_TIMEOUT)?
        .into_iter()
        .filter_map(Result::err);
    Ok(nodes - &failures.flat_map(|failure| failure.nodes).collect())
}

/// One message reaches every node, so the update does not depend on the caller after that.
/// `timeout` bounds the wait for the nodes' receipts.
pub fn update_job(
    slurm: &Slurm,
    hook_program: &Path,
    job: &RunningJob,
    option: &str,
    timeout: Duration,
) -> Result<UpdateReport, CommandError> {
    let (transport, token) = (Transport::new(slurm, hook_program), fastrand::u64(..));
    let nodes = BTreeSet::from_iter(hostlist::expand(&job.node_list).unwrap_or_default());
    let request = JobRequest::Update {
        job: job.raw_id,
        option: option.to_owned(),
        token,
    };
    let payload = serde_json::to_vec(&request).expect("a request is plain data");
    let mut pending = send_to_nodes(&transport, &nodes, get_request_socket("%n"), payload)?;
    let (mut report, started) = (UpdateReport::default(), Instant::now());
    while !pending.is_empty() && started.elapsed() < timeout {
        std::thread::sleep(POLL_INTERVAL.max(started.elapsed() / 4));
        for (has_succeeded, answered) in
            [(true, &mut report.confirmed), (false, &mut report.failed)]
        {
            answered.extend(send_to_nodes(
                &transport,
                &pending,
                get_receipt_socket("%n", token, has_succeeded),
                vec![0],
            )?);
            pending = &pending - answered;
        }
    }
    report.unconfirmed = &(&nodes - &report.confirmed) - &report.failed;
    Ok(report)
}
