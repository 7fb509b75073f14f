//! The agent's socket for requests about running jobs. The hook checks each against the job's
//! owner and the site's policy.

use std::collections::VecDeque;
use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use gpupower_base::trust;
use gpupower_config::Config;
use gpupower_protocol::{Hook, Outcome, Request};
use gpupower_slurm::{Slurm, find_node_name};
use nix::sys::socket::{getsockopt, sockopt};

use super::measure::MeasuringHooks;
use super::message::{
    JobRequest, MAX_REQUEST_BYTES, get_receipt_socket, get_request_socket, get_socket_directory,
};
use crate::node::Node;

/// A client that stalls must not hold up the next one for long.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(500);

/// The receipts of this many updates are kept.
const MAX_RECEIPTS: usize = 64;

struct JobServer {
    hook: Hook,
    node_name: String,
    measuring_hooks: MeasuringHooks,
    receipts: VecDeque<(PathBuf, UnixListener)>,
}

fn bind_public_socket(path: &Path) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Serves requests on a new thread. It fails while the node's name is unknown.
pub(crate) fn start_job_server(node: &Node) -> io::Result<()> {
    let node_name = find_node_name(&Slurm::from_daemon(node.config.slurm_bin_dir.as_deref()))
        .map_err(io::Error::other)?;
    trust::check_path(&get_socket_directory())?;
    fs::create_dir_all(get_socket_directory())?;
    let listener = bind_public_socket(&get_request_socket(&node_name))?;
    let mut server = JobServer {
        hook: node.hook.clone(),
        node_name,
        measuring_hooks: MeasuringHooks::default(),
        receipts: VecDeque::new(),
    };
    std::thread::spawn(move || {
        listener
            .incoming()
            .flatten()
            .for_each(|client| drop(server.serve_client(client)))
    });
    Ok(())
}

impl JobServer {
    /// The frame is slurmd's: the sender's user ID and the length, then the payload.
    fn serve_client(&mut self, mut client: UnixStream) -> io::Result<()> {
        client.set_read_timeout(Some(CLIENT_TIMEOUT))?;
        client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
        let mut header = [[0; 4]; 2];
        client.read_exact(header.as_flattened_mut())?;
        let [claimed_uid, length] = header.map(u32::from_be_bytes);
        // slurmd connects as the sender. The frame's ID counts only if root has written it.
        let uid = match getsockopt(&client, sockopt::PeerCredentials)?.uid() {
            0 => claimed_uid,
            peer_uid => peer_uid,
        };
        let mut payload = vec![0; u64::from(length).min(MAX_REQUEST_BYTES) as usize];
        client.read_exact(&mut payload)?;
        match serde_json::from_slice(&payload)? {
            JobRequest::Measure { job } => {
                let usage = self.measuring_hooks.measure_job(&self.hook, job, uid);
                client.write_all(&serde_json::to_vec(&usage)?)
            }
            JobRequest::Update { job, option, token } => {
                drop(client);
                let has_succeeded = self.has_hook_succeeded(&Request::Update { job, option, uid });
                self.add_receipt(get_receipt_socket(&self.node_name, token, has_succeeded))
            }
        }
    }

    fn has_hook_succeeded(&self, request: &Request) -> bool {
        let timeout = Hook::get_timeout(&Config::load_or_fall_back(&self.hook.config).0);
        Hook::run_command(&mut self.hook.build_request_command(request), timeout)
            .is_ok_and(|response| response.outcome == Outcome::Success)
    }

    fn add_receipt(&mut self, path: PathBuf) -> io::Result<()> {
        let listener = bind_public_socket(&path)?;
        self.receipts.push_back((path, listener));
        if self.receipts.len() > MAX_RECEIPTS {
            self.receipts
                .pop_front()
                .map_or(Ok(()), |(path, _)| fs::remove_file(path))?;
        }
        Ok(())
    }
}
