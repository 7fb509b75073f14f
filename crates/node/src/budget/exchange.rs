//! The coordinator's requests to nodes, which run off its thread so that it can stop waiting.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use gpupower_budget::{NodeReport, Request};
use gpupower_protocol::Service;

use crate::cluster::{Channel, ClusterError, NodeResults};

/// While a lower budget waits. With a node that has just died, two passes still fit in 5 s.
pub(super) const URGENT_TIMEOUT: Duration = Duration::from_millis(2500);

/// Longer than one driver call's timeout, so that a hung GPU does not silence its node.
pub(super) const NORMAL_TIMEOUT: Duration = Duration::from_secs(8);

/// Added to a timeout for each request, since slurmd takes them one by one.
const TIME_PER_REQUEST: Duration = Duration::from_millis(2);

pub(super) type Replies = Result<NodeResults<NodeReport>, ClusterError>;

pub(super) fn send_requests(
    channel: &Channel,
    requests: Vec<(String, Request)>,
    timeout: Duration,
) -> Replies {
    let timeout = timeout + TIME_PER_REQUEST * requests.len() as u32;
    channel.exchange(Service::Budget, requests, timeout)
}

pub(super) fn build_report_requests(
    nodes: impl IntoIterator<Item = String>,
) -> Vec<(String, Request)> {
    nodes
        .into_iter()
        .map(|node| (node, Request::Report))
        .collect()
}

pub(super) struct PendingExchange(Receiver<Replies>);

impl PendingExchange {
    pub fn start(channel: &Channel, requests: Vec<(String, Request)>, timeout: Duration) -> Self {
        let (channel, (sender, receiver)) = (channel.clone(), mpsc::channel());
        thread::spawn(move || sender.send(send_requests(&channel, requests, timeout)));
        Self(receiver)
    }

    /// `None` if the exchange has not ended within `timeout`. After an error of the channel
    /// itself, no node has a result.
    pub fn wait_for_replies(&self, timeout: Duration) -> Option<NodeResults<NodeReport>> {
        match self.0.recv_timeout(timeout) {
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(BTreeMap::new()),
            Ok(replies) => Some(
                replies
                    .inspect_err(|error| log::error!("budget: {error}"))
                    .unwrap_or_default(),
            ),
        }
    }
}
