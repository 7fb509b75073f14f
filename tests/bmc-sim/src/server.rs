//! HTTP/1.1 over TLS, with a thread for each connection.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustls::{ServerConnection, StreamOwned};

use crate::fault::{Fault, Outcome, Response};
use crate::identity::{Identity, PASSWORD, USER};
use crate::service::handle_request;
use crate::state::{BmcState, LoggedRequest, Requests};

/// It listens until its process exits. Like assertions, the methods panic on failure.
pub struct Bmc {
    pub address: SocketAddr,
    state: Arc<Mutex<BmcState>>,
}

/// By lower-case name.
type Headers = BTreeMap<String, String>;

impl Bmc {
    /// On a free port of 127.0.0.1, with the default identity.
    pub fn start(state: BmcState) -> Self {
        Self::start_at(
            (Ipv4Addr::LOCALHOST, 0).into(),
            Identity::get_default(),
            state,
        )
    }

    pub fn start_at(address: SocketAddr, identity: Identity, state: BmcState) -> Self {
        assert!(
            address.ip().is_loopback(),
            "{address} is not a loopback address"
        );
        let listener = TcpListener::bind(address).unwrap();
        let bmc = Self {
            address: listener.local_addr().unwrap(),
            state: Arc::new(Mutex::new(state)),
        };
        let state = bmc.state.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let (state, identity) = (state.clone(), identity.clone());
                thread::spawn(move || serve_connection(socket, &identity, &state));
            }
        });
        bmc
    }

    /// The node's name under `address = "127.0.0.1:{node}"`.
    pub fn get_node_name(&self) -> String {
        self.address.port().to_string()
    }

    pub fn lock_state(&self) -> MutexGuard<'_, BmcState> {
        self.state.lock().unwrap()
    }

    pub fn inject_fault(&self, fault: Fault) {
        self.lock_state().faults.push(fault);
    }

    /// As another client would.
    pub fn set_requests(&self, index: usize, requests: Requests) {
        let mut state = self.lock_state();
        state.slots[index].requests = requests;
        state.synchronize_slot(index);
    }

    /// Ends `poll_delay` for the writes so far.
    pub fn poll_requests(&self) {
        for slot in &mut self.lock_state().slots {
            slot.stale_requests = None;
        }
    }

    pub fn list_requests(&self) -> Vec<Requests> {
        self.lock_state()
            .slots
            .iter()
            .map(|slot| slot.requests)
            .collect()
    }

    pub fn list_out_of_band_limits(&self) -> Vec<Option<u32>> {
        self.lock_state()
            .slots
            .iter()
            .map(|slot| slot.get_out_of_band_w())
            .collect()
    }

    /// Accepted or not.
    pub fn count_writes(&self) -> usize {
        self.lock_state()
            .log
            .iter()
            .filter(|request| request.method != "GET")
            .count()
    }
}

fn read_request(reader: &mut impl BufRead) -> io::Result<(LoggedRequest, Headers)> {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        if reader.read_until(b'\n', &mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    let mut storage = [httparse::EMPTY_HEADER; 32];
    let mut parsed = httparse::Request::new(&mut storage);
    parsed.parse(&head).map_err(io::Error::other)?;
    let convert = |header: &httparse::Header| {
        let value = String::from_utf8_lossy(header.value).into_owned();
        (header.name.to_ascii_lowercase(), value)
    };
    let headers: Headers = parsed.headers.iter().map(convert).collect();
    let length = headers
        .get("content-length")
        .and_then(|text| text.parse().ok());
    let request = LoggedRequest {
        method: parsed.method.unwrap_or_default().to_owned(),
        path: parsed.path.unwrap_or_default().to_owned(),
        body: io::read_to_string(reader.take(length.unwrap_or(0)))?,
    };
    Ok((request, headers))
}

fn check_headers(state: &BmcState, method: &str, headers: &Headers) -> Result<(), Response> {
    let expected = format!(
        "Basic {}",
        BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))
    );
    let get_header = |name: &str| headers.get(name).map(String::as_str);
    let (status, id) = match (method, get_header("if-match")) {
        _ if get_header("authorization") != Some(&expected) => (401, "ResourceAtUriUnauthorized"),
        ("GET", _) => return Ok(()),
        _ if state.is_read_only => (403, "InsufficientPrivilege"),
        _ if get_header("content-type") != Some("application/json") => (415, "HeaderInvalid"),
        ("PATCH", None) => (428, "PreconditionRequired"),
        // Live readings make every real ETag stale.
        (_, Some(tag)) if tag != "*" => (412, "PreconditionFailed"),
        _ => return Ok(()),
    };
    Err(Response::build_error(status, id, ""))
}

/// Fails with the outcome of an injected fault.
fn respond(
    state: &mut BmcState,
    request: LoggedRequest,
    headers: &Headers,
) -> Result<Response, Outcome> {
    state.log.push(request.clone());
    if let Err(response) = check_headers(state, &request.method, headers) {
        return Ok(response);
    }
    let fault = state.faults.iter_mut().find(|fault| {
        fault.remaining_count > 0
            && fault.method == request.method
            && request.path.contains(fault.path)
    });
    let Some(fault) = fault else {
        let result = handle_request(state, &request);
        return Ok(result.map_or_else(|error| error, |body| Response::new(200, body)));
    };
    fault.remaining_count -= 1;
    let outcome = fault.outcome.clone();
    if fault.takes_effect {
        drop(handle_request(state, &request));
    }
    Err(outcome)
}

fn serve_connection(
    socket: TcpStream,
    identity: &Identity,
    state: &Mutex<BmcState>,
) -> io::Result<()> {
    state.lock().unwrap().connection_count += 1;
    socket.set_nodelay(true)?;
    let connection =
        ServerConnection::new(identity.server_config.clone()).map_err(io::Error::other)?;
    let mut reader = BufReader::new(StreamOwned::new(connection, socket));
    loop {
        let (request, headers) = read_request(&mut reader)?;
        let latency = state.lock().unwrap().latency;
        thread::sleep(latency);
        let result = respond(&mut state.lock().unwrap(), request, &headers);
        let response = match result {
            Ok(response) => Some(response),
            Err(Outcome::Hang) => continue,
            Err(outcome) => outcome.to_response(),
        };
        let Some(Response {
            status,
            headers,
            body,
        }) = response
        else {
            return Ok(());
        };
        let length = body.len();
        let text =
            format!("HTTP/1.1 {status} -\r\n{headers}Content-Length: {length}\r\n\r\n{body}");
        reader.get_mut().write_all(text.as_bytes())?;
        reader.get_mut().flush()?;
    }
}
