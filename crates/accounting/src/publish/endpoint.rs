//! The publisher's sockets and sending threads, which all report through one channel.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Instant;

use gpupower_slurm::transport::{Listener, Message, Transport};

use super::collection::RoutingOutcome;
use super::message::{EntryId, PeerMessage, get_collector_socket, get_control_socket};
use super::routing::{RoutingTask, send_notifications};

/// Beyond this, senders wait in the sockets' backlogs.
const MAX_QUEUED_EVENTS: usize = 4096;
/// Each task has one helper process at a time.
const MAX_TASKS: usize = 8;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {}: {source}", path.display())]
pub struct ListenError {
    path: PathBuf,
    source: io::Error,
}

pub(super) enum Event {
    Received(PeerMessage),
    Routed {
        job: u32,
        node_list: String,
        sent: Vec<EntryId>,
        outcome: RoutingOutcome,
    },
    Notified,
}

pub(super) struct Endpoint {
    sender: SyncSender<Event>,
    receiver: Receiver<Event>,
    node: String,
    control: Option<Listener>,
    collector: Option<Listener>,
    task_count: usize,
}

impl Endpoint {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::sync_channel(MAX_QUEUED_EVENTS);
        Self {
            sender,
            receiver,
            node: String::new(),
            control: None,
            collector: None,
            task_count: 0,
        }
    }

    /// Opens the sockets that are missing, and closes the collector's unless `can_collect`.
    pub fn update_sockets(&mut self, node: &str, can_collect: bool) -> Result<(), ListenError> {
        for listener in [&mut self.control, &mut self.collector] {
            listener.take_if(|listener| self.node != node || !listener.is_reachable());
        }
        node.clone_into(&mut self.node);
        self.collector.take_if(|_| !can_collect);
        if self.collector.is_none() && can_collect {
            self.collector = Some(self.bind_listener(&get_collector_socket(node))?);
        }
        if self.control.is_none() {
            self.control = Some(self.bind_listener(&get_control_socket(node))?);
        }
        Ok(())
    }

    fn bind_listener(&self, path: &Path) -> Result<Listener, ListenError> {
        let sender = self.sender.clone();
        let on_message = move |payload: Vec<u8>| match PeerMessage::decode(&payload) {
            Ok(message) => sender.send(Event::Received(message)).is_ok(),
            Err(error) => {
                log::warn!("ignoring a malformed message to the publisher: {error}");
                true
            }
        };
        Listener::bind(path, on_message).map_err(|source| ListenError {
            path: path.to_owned(),
            source,
        })
    }

    /// Blocks until an event or `deadline`, and returns all queued events.
    pub fn receive_events(&mut self, deadline: Instant) -> Vec<Event> {
        let timeout = deadline.saturating_duration_since(Instant::now());
        let first = self.receiver.recv_timeout(timeout).into_iter();
        let events: Vec<Event> = first
            .chain(self.receiver.try_iter().take(MAX_QUEUED_EVENTS))
            .collect();
        self.task_count -= events
            .iter()
            .filter(|event| !matches!(event, Event::Received(_)))
            .count();
        events
    }

    pub fn has_tasks(&self) -> bool {
        self.task_count > 0
    }

    pub fn can_start_task(&self) -> bool {
        self.task_count < MAX_TASKS
    }

    pub fn start_routing(&mut self, transport: Transport, task: RoutingTask, sent: Vec<EntryId>) {
        self.start_task(move || {
            let outcome = task.run(&transport);
            Event::Routed {
                job: task.job,
                node_list: task.node_list,
                sent,
                outcome,
            }
        });
    }

    pub fn start_notifications(&mut self, transport: Transport, messages: Vec<Message>) {
        self.start_task(move || {
            send_notifications(&transport, &messages);
            Event::Notified
        });
    }

    fn start_task(&mut self, task: impl FnOnce() -> Event + Send + 'static) {
        let sender = self.sender.clone();
        self.task_count += 1;
        thread::spawn(move || drop(sender.send(task())));
    }
}
