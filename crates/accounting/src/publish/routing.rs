//! The messages that a publisher sends. These functions block, so each runs on its own thread.

use std::time::Duration;

use gpupower_base::process::CommandError;
use gpupower_slurm::hostlist;
use gpupower_slurm::transport::{DeliveryFailure, Message, Transport};

use super::collection::RoutingOutcome;
use super::message::{
    EntryId, NODE_PLACEHOLDER, PeerMessage, Submission, get_collector_socket, get_control_socket,
};

/// Giving up on a node early is safe: the next one relays the records, or confirms the failure.
const OFFER_TIMEOUT: Duration = Duration::from_secs(1);
/// Only a backstop: Slurm's own `MessageTimeout` ends each message sooner.
const HELPER_TIMEOUT: Duration = Duration::from_secs(300);
/// Keeps a message under the transport's limit, and the cost of acknowledgements linear.
const ENTRIES_PER_MESSAGE: usize = 256;

#[derive(Debug, thiserror::Error)]
enum RoutingError {
    #[error(transparent)]
    Helper(#[from] CommandError),
    #[error(transparent)]
    Delivery(#[from] DeliveryFailure),
}

/// One attempt to find the collector of a job's records.
pub(super) struct RoutingTask {
    pub job: u32,
    pub local_node: String,
    pub node_list: String,
    pub earlier_nodes: Vec<String>,
    pub submissions: Vec<Submission>,
    pub is_confirmation: bool,
}

impl RoutingTask {
    pub fn run(&self, transport: &Transport) -> RoutingOutcome {
        let outcome = match self.is_confirmation {
            true => self.confirm_candidacy(transport),
            false => self.offer_in_order(transport),
        };
        outcome.unwrap_or_else(|error| {
            log::warn!("job {}: cannot reach a collector: {error}", self.job);
            RoutingOutcome::Failed
        })
    }

    fn offer_in_order(&self, transport: &Transport) -> Result<RoutingOutcome, RoutingError> {
        for node in &self.earlier_nodes {
            let messages = self.build_messages(node, &self.submissions);
            match transport.send_messages(&messages, OFFER_TIMEOUT * messages.len() as u32) {
                Ok(results) if results.iter().all(Result::is_ok) => {
                    return Ok(RoutingOutcome::HandedOver);
                }
                Err(error) if !error.timed_out => return Err(error.into()),
                _ => {}
            }
        }
        self.test_own_socket(transport)?;
        Ok(RoutingOutcome::Elected {
            is_confirmed: false,
        })
    }

    fn confirm_candidacy(&self, transport: &Transport) -> Result<RoutingOutcome, RoutingError> {
        if !self.earlier_nodes.is_empty() {
            let nodes = hostlist::fold(self.earlier_nodes.iter().map(String::as_str));
            let messages = self.build_messages(&nodes, &[]);
            let result = transport
                .send_messages(&messages, HELPER_TIMEOUT)?
                .remove(0);
            let failed_nodes = result.err().map_or(Vec::new(), |failure| failure.nodes);
            let mut earlier_nodes = self.earlier_nodes.iter();
            if let Some(node) = earlier_nodes.find(|node| !failed_nodes.contains(node)) {
                let messages = self.build_messages(node, &self.submissions);
                for result in transport.send_messages(&messages, HELPER_TIMEOUT)? {
                    result?;
                }
                return Ok(RoutingOutcome::HandedOver);
            }
        }
        self.test_own_socket(transport)?;
        Ok(RoutingOutcome::Elected { is_confirmed: true })
    }

    /// Later nodes replace a collector that they cannot reach, so such a node must not write.
    fn test_own_socket(&self, transport: &Transport) -> Result<(), RoutingError> {
        let messages = self.build_messages(&self.local_node, &[]);
        Ok(transport
            .send_messages(&messages, HELPER_TIMEOUT)?
            .remove(0)?)
    }

    /// Returns at least one message.
    fn build_messages(&self, nodes: &str, submissions: &[Submission]) -> Vec<Message> {
        let socket = get_collector_socket(NODE_PLACEHOLDER);
        let build_message = |submissions: &[Submission]| Message {
            nodes: nodes.to_owned(),
            socket: socket.to_string_lossy().into_owned(),
            payload: PeerMessage::Submit {
                sender: self.local_node.clone(),
                node_list: self.node_list.clone(),
                submissions: submissions.to_vec(),
            }
            .encode(),
        };
        match submissions {
            [] => vec![build_message(&[])],
            _ => submissions
                .chunks(ENTRIES_PER_MESSAGE)
                .map(build_message)
                .collect(),
        }
    }
}

fn build_control_message<'a>(
    nodes: impl Iterator<Item = &'a String>,
    body: &PeerMessage,
) -> Message {
    Message {
        nodes: hostlist::fold(nodes.map(String::as_str)),
        socket: get_control_socket(NODE_PLACEHOLDER)
            .to_string_lossy()
            .into_owned(),
        payload: body.encode(),
    }
}

pub(super) fn build_acknowledgements(job: u32, entries: &[EntryId]) -> Vec<Message> {
    let build_message = |chunk: &[EntryId]| {
        let entries = chunk.to_vec();
        let nodes = chunk.iter().map(|(node, _)| node);
        build_control_message(nodes, &PeerMessage::Acknowledge { job, entries })
    };
    entries
        .chunks(ENTRIES_PER_MESSAGE)
        .map(build_message)
        .collect()
}

/// A missing node may have sent its record to a collector that has lost it since.
pub(super) fn build_resend_request(job: u32, missing_nodes: &[String]) -> Option<Message> {
    let message = PeerMessage::Resend { job };
    (!missing_nodes.is_empty()).then(|| build_control_message(missing_nodes.iter(), &message))
}

/// Failures need no handling: a node resends its record until it is acknowledged.
pub(super) fn send_notifications(transport: &Transport, messages: &[Message]) {
    if let Err(error) = transport.send_messages(messages, HELPER_TIMEOUT) {
        log::warn!("cannot acknowledge node records: {error}");
    }
}
