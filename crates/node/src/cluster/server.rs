//! The agent's end of the channel.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use gpupower_config::Config;
use gpupower_protocol::{Hook, HookError, Request, Service};
use gpupower_slurm::transport::Listener;
use gpupower_slurm::{Slurm, find_node_name};

use super::message::{ReplyMessage, RequestMessage, get_admin_socket};
use crate::node::Node;

/// Each driver call has its own timeout, so a request may take several deadlines.
const REQUEST_DEADLINE_COUNT: u32 = 4;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves each request on a thread of its own. It fails while the node's name is unknown.
pub(crate) fn start_admin_server(node: &Node) -> io::Result<Listener> {
    let slurm = Slurm::from_daemon(node.config.slurm_bin_dir.as_deref());
    let name = find_node_name(&slurm).map_err(io::Error::other)?;
    let hook = node.hook.clone();
    Listener::bind(&get_admin_socket(&name), move |payload| {
        let hook = hook.clone();
        let _ = thread::Builder::new().spawn(move || {
            if let Err(error) = serve_request(&hook, &payload) {
                log::warn!("cannot answer a request from another host: {error}");
            }
        });
        true
    })
}

fn has_caller_left(reply_address: SocketAddr) -> bool {
    TcpStream::connect_timeout(&reply_address, PROBE_TIMEOUT)
        .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn serve_request(hook: &Hook, payload: &[u8]) -> io::Result<()> {
    let started = Instant::now();
    let request: RequestMessage = serde_json::from_slice(payload)?;
    // A slurmd that was frozen delivers its backlog in any order, so an old limit could replace a
    // newer one. The caller has queued each in order.
    if request.service == Service::Limit && has_caller_left(request.reply_address) {
        return Err(io::Error::other("it has arrived after its timeout"));
    }
    let reply = ReplyMessage {
        token: request.token,
        result: run_admin_hook(hook, request.service, request.body),
    };
    // The port may belong to another program by now.
    if started.elapsed() > request.timeout {
        return Err(io::ErrorKind::TimedOut.into());
    }
    let address = request.reply_address;
    let mut stream = TcpStream::connect_timeout(&address, REPLY_TIMEOUT)
        .map_err(|error| io::Error::new(error.kind(), format!("{address}: {error}")))?;
    stream.set_write_timeout(Some(REPLY_TIMEOUT))?;
    stream.write_all(&serde_json::to_vec(&reply)?)
}

/// Returns the service's JSON, or an error message for the caller to print.
pub(crate) fn run_admin_hook(
    hook: &Hook,
    service: Service,
    body: String,
) -> Result<String, String> {
    let config = Config::load_or_fall_back(&hook.config).0;
    let timeout = Hook::get_timeout(&config) * REQUEST_DEADLINE_COUNT;
    let mut command = hook.build_request_command(&Request::Admin { service, body });
    match Hook::run_command(&mut command, timeout) {
        Ok(response) => Ok(response.join_messages()),
        Err(HookError::Failed(message)) => Err(message),
        Err(error) => Err(error.to_string()),
    }
}
