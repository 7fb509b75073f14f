//! What the agent keeps running: the sockets for users and for root, the publisher and the tuner.

use std::io::{self, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::{Child, Stdio};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use gpupower_accounting::publish::{PublisherOptions, run_publisher};
use gpupower_control::JournalEntry;
use gpupower_protocol::{Hook, Request, Service};
use gpupower_slurm::transport::Listener;
use nix::sys::socket::{getsockopt, sockopt};

use super::socket::bind_socket;
use crate::budget::start_coordinator;
use crate::cluster::{run_admin_hook, start_admin_server};
use crate::lifecycle::{has_node_meter, run_node_sampler};
use crate::limit::{forget_pending_check, is_pending_check_due};
use crate::live::start_job_server;
use crate::node::Node;
use crate::status::NodeState;
use crate::tuning::needs_tuning;
use crate::wake::STATUS_SOCKET;

/// A client that does not read must not hold up the next one.
const CLIENT_TIMEOUT: Duration = Duration::from_millis(200);

/// After a check for pending limits has failed, as when slurmctld is down.
const PENDING_RETRY_INTERVAL: Duration = Duration::from_secs(30);

pub(super) struct Services {
    publisher: Option<JoinHandle<()>>,
    node_sampler: Option<JoinHandle<()>>,
    tuner: Option<Child>,
    has_job_server: bool,
    admin_server: Option<Listener>,
    pending_check: Option<JoinHandle<()>>,
}

fn answer_status_client(hook: &Hook, mut client: UnixStream) -> io::Result<()> {
    let uid = getsockopt(&client, sockopt::PeerCredentials)?.uid();
    client.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    client.write_all(&serde_json::to_vec(&NodeState::load(
        &Node::open_read_only(hook.clone())?,
        Some(uid),
    ))?)
}

impl Services {
    pub fn start(node: &Node) -> io::Result<Self> {
        // While there was no agent, the node may have missed a limit.
        forget_pending_check(&node.store);
        let (listener, hook) = (
            bind_socket(node.store.path(STATUS_SOCKET), 0o666, UnixListener::bind)?,
            node.hook.clone(),
        );
        thread::spawn(move || {
            listener
                .incoming()
                .flatten()
                .for_each(|client| drop(answer_status_client(&hook, client)))
        });
        Ok(Self {
            publisher: None,
            node_sampler: None,
            tuner: None,
            has_job_server: false,
            admin_server: None,
            pending_check: None,
        })
    }

    /// Starts the publisher and the tuner where they are needed and not running.
    pub fn supervise(&mut self, node: &Node) {
        if self.publisher.as_ref().is_none_or(JoinHandle::is_finished) {
            let options = PublisherOptions {
                hook_program: node.hook.program.clone(),
                config_path: node.hook.config.clone(),
            };
            self.publisher = Some(thread::spawn(move || {
                run_publisher(&options).unwrap_or_else(|error| log::error!("{error}"))
            }));
        }
        if self
            .node_sampler
            .as_ref()
            .is_none_or(JoinHandle::is_finished)
            && has_node_meter(node)
        {
            let hook = node.hook.clone();
            self.node_sampler = Some(thread::spawn(move || match Node::open_read_only(hook) {
                Ok(node) => run_node_sampler(&node),
                Err(error) => log::error!("cannot start the node's energy sampler: {error}"),
            }));
        }
        self.has_job_server = self.has_job_server || start_job_server(node).is_ok();
        self.supervise_admin_server(node);
        if let Err(error) = start_coordinator(node) {
            log::error!("cannot start the budget's coordinator: {error}");
        }
        self.tuner
            .take_if(|tuner| !matches!(tuner.try_wait(), Ok(None)));
        let is_tuned = |entry: &JournalEntry| needs_tuning(node, entry);
        if self.tuner.is_none() && JournalEntry::load_all(&node.store).iter().any(is_tuned) {
            let result = node
                .hook
                .build_request_command(&Request::Tune)
                .stdout(Stdio::null())
                .spawn();
            self.tuner = result
                .inspect_err(|error| log::error!("cannot start the tuner: {error}"))
                .ok();
        }
    }

    /// The socket opens before the check, so an action that is queued meanwhile meets one of them.
    fn supervise_admin_server(&mut self, node: &Node) {
        self.admin_server.take_if(|server| !server.is_reachable());
        if self.admin_server.is_none() {
            self.admin_server = start_admin_server(node).ok();
        }
        self.pending_check.take_if(|check| check.is_finished());
        if self.admin_server.is_some() && self.pending_check.is_none() && is_pending_check_due(node)
        {
            let hook = node.hook.clone();
            self.pending_check = Some(thread::spawn(move || {
                if run_admin_hook(&hook, Service::PendingLimits, "null".to_owned()).is_err() {
                    thread::sleep(PENDING_RETRY_INTERVAL);
                }
            }));
        }
    }

    pub fn stop_tuner(&mut self) {
        if let Some(mut tuner) = self.tuner.take() {
            let _ = tuner.kill().and_then(|()| tuner.wait());
        }
    }
}
