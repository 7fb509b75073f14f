//! Messages to a Unix socket on other nodes, which slurmd authenticates and delivers.
//!
//! slurmd connects to the socket as the sending user, so the socket's permissions are the access
//! control. A message has no reply; success means that slurmd wrote it to the socket.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use gpupower_base::process::{ChildProcess, CommandError};
use gpupower_base::trust;
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};

use crate::commands::{Slurm, build_output_error};
use crate::hostlist;

pub const MAX_PAYLOAD_BYTES: usize = 16 << 20;
/// For reading or writing one message on a local socket.
const SOCKET_TIMEOUT: Duration = Duration::from_secs(2);
/// For Slurm builds whose commands are linked statically.
const DEFAULT_LIBRARY: &str = "libslurm.so";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    /// A host list.
    pub nodes: String,
    /// The socket's path on those nodes. slurmd replaces `%n` with its node name.
    pub socket: String,
    pub payload: Vec<u8>,
}

/// The nodes that did not receive a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("slurmd did not deliver the message on {}: {cause}", hostlist::fold(.nodes.iter().map(String::as_str)))]
pub struct DeliveryFailure {
    pub nodes: Vec<String>,
    /// Slurm's error for one of the nodes.
    pub cause: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ScatterFailure {
    /// slurmd answered that nothing listens on the socket.
    NoListener,
    /// With Slurm's error message.
    Undelivered(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ProbeError {
    #[error("cannot listen on {}: {source}", path.display())]
    Listen { path: PathBuf, source: io::Error },
    #[error(transparent)]
    Helper(#[from] CommandError),
    #[error(transparent)]
    Delivery(#[from] DeliveryFailure),
    #[error("slurmd on {node} accepted the message, but it did not arrive unchanged on this host")]
    NotReceived { node: String },
}

#[derive(Clone, Debug)]
pub struct Transport {
    slurm: Slurm,
    helper_program: PathBuf,
    library_path: String,
}

impl Transport {
    /// `helper_program forward` and `scatter` must run [`crate::forward::run_helper`].
    pub fn new(slurm: &Slurm, helper_program: &Path) -> Self {
        Self {
            slurm: slurm.clone(),
            helper_program: helper_program.to_owned(),
            library_path: find_library(slurm).unwrap_or(DEFAULT_LIBRARY.to_owned()),
        }
    }

    fn spawn_helper(
        &self,
        subcommand: &str,
        messages: &[Message],
        timeout: Duration,
    ) -> Result<ChildProcess, CommandError> {
        let mut command = Command::new(&self.helper_program);
        self.slurm.set_environment(command.arg(subcommand));
        // After dlopen, libslurm's calls of its own `error` would reach glibc's, which exits.
        command.env("LD_PRELOAD", &self.library_path);
        command.stdin(create_input_file(&encode_request(messages))?);
        ChildProcess::spawn(&mut command, Some(timeout))
    }

    /// Sends `messages`, each for one node, concurrently. They bypass slurmd's forwarding tree,
    /// where a node that is down delays its whole branch. `on_result` gets each message's index
    /// as soon as its result is known.
    pub fn scatter_messages(
        &self,
        messages: &[Message],
        timeout: Duration,
        mut on_result: impl FnMut(usize, Result<(), ScatterFailure>),
    ) -> Result<(), CommandError> {
        let parse_line = |line: &str| {
            let mut fields = line.splitn(3, '\t');
            let (index, code) = (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
            let result = match code {
                0 => Ok(()),
                nix::libc::ENOENT | nix::libc::ECONNREFUSED => Err(ScatterFailure::NoListener),
                _ => Err(ScatterFailure::Undelivered(fields.next()?.to_owned())),
            };
            (index < messages.len()).then_some((index, result))
        };
        let mut helper = self.spawn_helper("scatter", messages, timeout)?;
        for line in BufReader::new(&mut helper).lines().map_while(Result::ok) {
            let (index, result) =
                parse_line(&line).ok_or_else(|| build_output_error("scatter", &line))?;
            on_result(index, result);
        }
        helper.finish().map(drop)
    }

    /// Sends `messages` in order from one helper process, and returns a result for each. A node
    /// whose slurmd is down delays its message by `MessageTimeout`, 10 s by default.
    pub fn send_messages(
        &self,
        messages: &[Message],
        timeout: Duration,
    ) -> Result<Vec<Result<(), DeliveryFailure>>, CommandError> {
        let output = self.spawn_helper("forward", messages, timeout)?.finish()?;
        let parse_result = |line: &str| match line.split_once('\t') {
            None => line.is_empty().then_some(Ok(())),
            Some((nodes, cause)) => Some(Err(DeliveryFailure {
                nodes: hostlist::expand(nodes).ok()?,
                cause: cause.to_owned(),
            })),
        };
        let results: Option<Vec<_>> = output.lines().map(parse_result).collect();
        results
            .filter(|results| results.len() == messages.len())
            .ok_or_else(|| build_output_error("forward", &output))
    }

    /// Sends one message to a temporary socket in `directory`, through the slurmd of `node`,
    /// which must be this host.
    pub fn probe_channel(
        &self,
        node: &str,
        directory: &Path,
        timeout: Duration,
    ) -> Result<(), ProbeError> {
        let path = directory.join(format!("probe-{:x}", fastrand::u64(..)));
        let (sender, receiver) = mpsc::channel();
        let listener = Listener::bind(&path, move |payload| sender.send(payload).is_ok());
        let message = Message {
            nodes: node.to_owned(),
            socket: path.to_string_lossy().into_owned(),
            payload: (0..=u8::MAX).collect(),
        };
        let _listener = listener.map_err(|source| ProbeError::Listen { path, source })?;
        for result in self.send_messages(std::slice::from_ref(&message), timeout)? {
            result?;
        }
        match receiver.recv_timeout(SOCKET_TIMEOUT) {
            Ok(payload) if payload == message.payload => Ok(()),
            _ => Err(ProbeError::NotReceived {
                node: message.nodes,
            }),
        }
    }
}

/// An in-memory file for the helper's standard input. Unlike a pipe it cannot block the writer.
fn create_input_file(content: &[u8]) -> Result<File, CommandError> {
    let create = || {
        let file = File::from(memfd_create("forward", MFdFlags::MFD_CLOEXEC)?);
        file.write_all_at(content, 0).map(|()| file)
    };
    create().map_err(|error| CommandError {
        program: "forward".to_owned(),
        cause: format!("cannot create its standard input: {error}"),
        timed_out: false,
    })
}

/// Asks the dynamic loader which libslurm Slurm's own commands use.
fn find_library(slurm: &Slurm) -> Option<String> {
    let mut command = slurm.command("scontrol");
    command.arg("--version").env("LD_TRACE_LOADED_OBJECTS", "1");
    let mut child = ChildProcess::spawn(&mut command, Some(Duration::from_secs(10))).ok()?;
    child.finish().ok()?.lines().find_map(|line| {
        let (name, location) = line.trim().split_once(" => ")?;
        let (path, _address) = location.rsplit_once(" (")?;
        let is_libslurm = name.starts_with("libslurmfull") || name.starts_with("libslurm.so");
        is_libslurm.then(|| path.to_owned())
    })
}

/// For each message, a header line and the payload.
fn encode_request(messages: &[Message]) -> Vec<u8> {
    let mut request = Vec::new();
    for message in messages {
        let (nodes, socket, length) = (&message.nodes, &message.socket, message.payload.len());
        request.extend(format!("{nodes}\t{socket}\t{length}\n").as_bytes());
        request.extend(&message.payload);
    }
    request
}

/// Parses the helper's standard input.
pub fn decode_request(request: &[u8]) -> Option<Vec<Message>> {
    fn split_line(bytes: &[u8]) -> Option<(&str, &[u8])> {
        let end = bytes.iter().position(|&byte| byte == b'\n')?;
        Some((str::from_utf8(&bytes[..end]).ok()?, &bytes[end + 1..]))
    }
    let mut rest = request;
    let mut messages = Vec::new();
    while !rest.is_empty() {
        let (header, body) = split_line(rest)?;
        let (nodes, header) = header.split_once('\t')?;
        let (socket, length) = header.split_once('\t')?;
        let (payload, next) = body.split_at_checked(length.parse().ok()?)?;
        messages.push(Message {
            nodes: Some(nodes.to_owned()).filter(|nodes| !nodes.is_empty())?,
            socket: socket.to_owned(),
            payload: payload.to_vec(),
        });
        rest = next;
    }
    Some(messages)
}

/// Reads slurmd's frame: the sender's uid and the length, each 32 bits big-endian, then the payload.
pub fn read_frame(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut header = [[0; 4]; 2];
    reader.read_exact(header.as_flattened_mut())?;
    let length = u32::from_be_bytes(header[1]) as usize;
    if length > MAX_PAYLOAD_BYTES {
        let message = format!("payload of {length} bytes exceeds {MAX_PAYLOAD_BYTES} bytes");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let mut payload = vec![0; length];
    reader.read_exact(&mut payload)?;
    Ok(payload)
}

/// Sends a message to a [`Listener`] on this host, without slurmd.
pub fn send_local_message(socket: &Path, payload: &[u8]) -> io::Result<()> {
    // A blocking connect would wait forever for a stopped listener whose backlog is full.
    let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
    let descriptor = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(descriptor.as_raw_fd(), &UnixAddr::new(socket)?)?;
    let mut stream = UnixStream::from(descriptor);
    stream.set_nonblocking(false)?;
    stream.set_write_timeout(Some(SOCKET_TIMEOUT))?;
    let header = [nix::unistd::getuid().as_raw(), payload.len() as u32].map(u32::to_be_bytes);
    stream.write_all(&[header.as_flattened(), payload].concat())
}

/// A socket that only its owner and root can reach. Dropping it removes it and ends its thread.
pub struct Listener {
    path: PathBuf,
    /// A duplicate of the listening descriptor; `shutdown` on it interrupts `accept`.
    handle: UnixStream,
}

impl Listener {
    /// Replaces any socket at `path`, whose directory it makes private. A new thread calls
    /// `on_message` with each payload, until that returns false.
    pub fn bind(
        path: &Path,
        mut on_message: impl FnMut(Vec<u8>) -> bool + Send + 'static,
    ) -> io::Result<Self> {
        let directory = path.parent().unwrap_or(path);
        trust::check_path(directory)?;
        let parent = directory.parent().unwrap_or(directory);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(parent)?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(directory)?;
        fs::set_permissions(directory, PermissionsExt::from_mode(0o700))?;
        let _ = fs::remove_file(path);
        let listener = UnixListener::bind(path)?;
        let handle = UnixStream::from(OwnedFd::from(listener.try_clone()?));
        thread::Builder::new().spawn(move || {
            loop {
                let payload = listener.accept().and_then(|(mut stream, _)| {
                    stream.set_read_timeout(Some(SOCKET_TIMEOUT))?;
                    read_frame(&mut stream)
                });
                match payload.map(&mut on_message) {
                    Ok(true) => {}
                    Ok(false) => break,
                    // EINVAL, after `shutdown`.
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => break,
                    // A truncated frame, or no free descriptor.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
        })?;
        let path = path.to_owned();
        Ok(Self { path, handle })
    }

    /// False if something has deleted the socket's file.
    pub fn is_reachable(&self) -> bool {
        self.path.exists()
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
        let _ = self.handle.shutdown(Shutdown::Both);
    }
}
