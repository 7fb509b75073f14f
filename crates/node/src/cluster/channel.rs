//! Root's requests to the agents of many nodes, and their replies.
//!
//! slurmd delivers each request but carries no reply, and the caller may have no slurmd. So, as
//! for srun, the nodes connect back to a port that is open only while the caller waits.
//! `srun --no-allocate` is no alternative: each launch runs the site's prolog, and no epilog.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, ErrorKind, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use gpupower_base::process::CommandError;
use gpupower_protocol::Service;
use gpupower_slurm::Slurm;
use gpupower_slurm::reply_port::bind_reply_port;
use gpupower_slurm::transport::{Message, ScatterFailure, Transport};
use nix::sys::socket::{Shutdown, shutdown};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::{ClusterError, NodeFailure};
use super::message::{ReplyMessage, RequestMessage, Token, get_admin_socket};

/// A status of 16 GPUs has about 20 kB.
const MAX_REPLY_BYTES: u64 = 4 << 20;
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// By node name.
pub type NodeResults<Reply> = BTreeMap<String, Result<Reply, NodeFailure>>;

enum Event {
    /// With the index of the request.
    Delivery(usize, Result<(), ScatterFailure>),
    HelperFailed(CommandError),
    Reply(ReplyMessage),
}

/// Accepts replies until it is dropped.
struct ReplyPort(TcpListener);

impl ReplyPort {
    fn start(listener: TcpListener, events: Sender<Event>) -> io::Result<Self> {
        let port = Self(listener.try_clone()?);
        thread::Builder::new().spawn(move || {
            for result in listener.incoming() {
                let events = events.clone();
                match result {
                    // A thread each, so that a connection which sends nothing delays no other.
                    Ok(stream) => drop(thread::Builder::new().spawn(move || {
                        read_reply(stream).and_then(|reply| events.send(Event::Reply(reply)).ok())
                    })),
                    // EINVAL, after `shutdown`.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => break,
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        Ok(port)
    }
}

impl Drop for ReplyPort {
    fn drop(&mut self) {
        let _ = shutdown(self.0.as_raw_fd(), Shutdown::Both);
    }
}

fn read_reply(stream: TcpStream) -> Option<ReplyMessage> {
    stream.set_read_timeout(Some(READ_TIMEOUT)).ok()?;
    let mut json = Vec::new();
    stream.take(MAX_REPLY_BYTES).read_to_end(&mut json).ok()?;
    serde_json::from_slice(&json).ok()
}

/// Returns a result for each of `tokens`, in their order.
fn collect_replies(
    events: &Receiver<Event>,
    tokens: &[Token],
    reply_address: SocketAddr,
    deadline: Instant,
) -> Result<Vec<Result<String, NodeFailure>>, CommandError> {
    let mut waiting: HashMap<Token, usize> = tokens.iter().copied().zip(0..).collect();
    let timed_out = NodeFailure::Unreachable("the request timed out".to_owned());
    let mut results = vec![Err(timed_out); tokens.len()];
    while !waiting.is_empty()
        && let Some(remaining) = deadline.checked_duration_since(Instant::now())
        && let Ok(event) = events.recv_timeout(remaining)
    {
        match event {
            Event::Reply(ReplyMessage { token, result }) => {
                if let Some(index) = waiting.remove(&token) {
                    results[index] = result.map_err(NodeFailure::Rejected);
                }
            }
            // The reply can overtake slurmd's acknowledgement.
            Event::Delivery(index, _) if !waiting.contains_key(&tokens[index]) => {}
            Event::Delivery(index, Ok(())) => {
                results[index] = Err(NodeFailure::NoReply(reply_address));
            }
            Event::Delivery(index, Err(failure)) => {
                waiting.remove(&tokens[index]);
                results[index] = Err(match failure {
                    ScatterFailure::NoListener => NodeFailure::NoAgent,
                    ScatterFailure::Undelivered(cause) => NodeFailure::Unreachable(cause),
                });
            }
            Event::HelperFailed(error) if error.timed_out => {}
            Event::HelperFailed(error) => return Err(error),
        }
    }
    Ok(results)
}

/// It works from any host that can run srun, whatever the nodes' states, and needs no slurmctld.
#[derive(Clone, Debug)]
pub struct Channel {
    slurm: Slurm,
    transport: Transport,
}

impl Channel {
    pub fn new(slurm: &Slurm, hook_program: &Path) -> Self {
        Self {
            slurm: slurm.clone(),
            transport: Transport::new(slurm, hook_program),
        }
    }

    /// Sends each node its body, of at most 100 kB, and returns when every node has replied or
    /// failed, or after `timeout`. After an error, some nodes may have got their request.
    pub fn exchange<Reply: DeserializeOwned>(
        &self,
        service: Service,
        requests: impl IntoIterator<Item = (String, impl Serialize)>,
        timeout: Duration,
    ) -> Result<NodeResults<Reply>, ClusterError> {
        let requests = BTreeMap::from_iter(requests);
        if requests.is_empty() {
            return Ok(NodeResults::new());
        }
        let listener = bind_reply_port(&self.slurm, requests.keys().map(String::as_str))?;
        let reply_address = listener.local_addr()?;
        let mut tokens = vec![Token::default(); requests.len()];
        getrandom::fill(tokens.as_flattened_mut())
            .map_err(|error| io::Error::other(error.to_string()))?;
        let build_message = |((node, body), &token): ((&String, _), &Token)| {
            let request = RequestMessage {
                service,
                body: serde_json::to_string(body)?,
                reply_address,
                token,
                timeout,
            };
            Ok(Message {
                nodes: node.clone(),
                socket: get_admin_socket("%n").display().to_string(),
                payload: serde_json::to_vec(&request)?,
            })
        };
        let messages = requests.iter().zip(&tokens).map(build_message);
        let messages = messages.collect::<io::Result<Vec<_>>>()?;

        let ((sender, events), transport) = (mpsc::channel(), self.transport.clone());
        let _port = ReplyPort::start(listener, sender.clone())?;
        thread::Builder::new().spawn(move || {
            let on_result = |index, result| drop(sender.send(Event::Delivery(index, result)));
            if let Err(error) = transport.scatter_messages(&messages, timeout, on_result) {
                let _ = sender.send(Event::HelperFailed(error));
            }
        })?;
        let results = collect_replies(&events, &tokens, reply_address, Instant::now() + timeout)?;
        let parse_reply = |json: String| {
            serde_json::from_str(&json)
                .map_err(|error| NodeFailure::InvalidReply(error.to_string()))
        };
        let replies = (results.into_iter()).map(|result| result.and_then(parse_reply));
        Ok(requests.into_keys().zip(replies).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn build_reply(token: u8, text: &str) -> ReplyMessage {
        ReplyMessage {
            token: [token; 16],
            result: Ok(text.to_owned()),
        }
    }

    #[test]
    fn each_node_gets_its_first_reply_or_the_cause_of_its_silence() {
        let (sender, events) = mpsc::channel();
        for event in [
            Event::Reply(build_reply(9, "unknown token")),
            Event::Reply(build_reply(0, "first")),
            Event::Reply(build_reply(0, "repeated")),
            Event::Delivery(0, Ok(())),
            Event::Delivery(1, Ok(())),
            Event::Delivery(2, Err(ScatterFailure::NoListener)),
        ] {
            sender.send(event).unwrap();
        }
        drop(sender);
        let (tokens, address) = (
            [0, 1, 2, 3].map(|byte| [byte; 16]),
            ([127, 0, 0, 1], 1).into(),
        );
        let deadline = Instant::now() + Duration::from_secs(60);
        let expected = [
            Ok("first".to_owned()),
            Err(NodeFailure::NoReply(address)),
            Err(NodeFailure::NoAgent),
            Err(NodeFailure::Unreachable("the request timed out".to_owned())),
        ];
        let results = collect_replies(&events, &tokens, address, deadline);
        assert_eq!(results.unwrap(), expected);
    }

    #[test]
    fn idle_and_malformed_connections_do_not_block_a_reply() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (sender, events)) = (listener.local_addr().unwrap(), mpsc::channel());
        let _port = ReplyPort::start(listener, sender).unwrap();
        let _idle = TcpStream::connect(address).unwrap();
        for bytes in [
            b"{".to_vec(),
            serde_json::to_vec(&build_reply(1, "ok")).unwrap(),
        ] {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.write_all(&bytes).unwrap();
        }
        let deadline = Instant::now() + Duration::from_secs(60);
        let results = collect_replies(&events, &[[1; 16]], address, deadline);
        assert_eq!(results.unwrap(), [Ok("ok".to_owned())]);
    }
}
