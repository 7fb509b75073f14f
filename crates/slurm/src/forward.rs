//! The helper process that calls libslurm's `slurm_forward_data`.
//!
//! libslurm exits on many errors and its soname changes with each release, so only this
//! short-lived process has it. [`crate::transport`] starts it with the library preloaded.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, c_char, c_int};
use std::io::{self, Read, Write};
use std::panic::resume_unwind;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::Duration;
use std::{ptr, thread};

use libloading::os::unix::{Library, Symbol};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::transport::{Message, decode_request};

/// Beyond this, a message starts when another has ended, which keeps munged's backlog short.
const CONCURRENT_MESSAGES: usize = 32;
/// It also starts after this time, so that nodes which are down do not block the others.
const MAX_START_INTERVAL: Duration = Duration::from_millis(5);

type Init = unsafe extern "C" fn(*const c_char);
type Strdup = unsafe extern "C" fn(*const c_char) -> *mut c_char;
type Strerror = unsafe extern "C" fn(c_int) -> *const c_char;
/// Declared in Slurm's `common/slurm_protocol_api.h`, and unchanged from 22.05 to 26.11.
type ForwardData = unsafe extern "C" fn(*mut *mut c_char, *mut c_char, u32, *const c_char) -> c_int;

#[derive(Debug, thiserror::Error)]
enum HelperError {
    #[error("malformed request on standard input")]
    MalformedRequest,
    #[error("cannot load libslurm: {0}")]
    Library(#[from] libloading::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

#[derive(Default)]
struct ForwardFailure {
    code: c_int,
    nodes: String,
    cause: String,
}

struct Libslurm {
    strdup: Symbol<Strdup>,
    strerror: Symbol<Strerror>,
    forward_data: Symbol<ForwardData>,
}

impl Libslurm {
    fn load() -> Result<Self, libloading::Error> {
        let library = Library::this();
        // SAFETY: the four types are those of Slurm's headers, and a preloaded library is never
        // unloaded. NULL makes slurm_init use SLURM_CONF.
        unsafe {
            let init: Symbol<Init> = library.get(b"slurm_init\0")?;
            let functions = Self {
                strdup: library.get(b"slurm_xstrdup\0")?,
                strerror: library.get(b"slurm_strerror\0")?,
                forward_data: library.get(b"slurm_forward_data\0")?,
            };
            init(ptr::null());
            Ok(functions)
        }
    }

    fn forward_message(&self, message: &Message) -> Result<Option<ForwardFailure>, HelperError> {
        let to_c_string = |text: &str| CString::new(text).or(Err(HelperError::MalformedRequest));
        let (nodes, socket) = (to_c_string(&message.nodes)?, to_c_string(&message.socket)?);
        let length = u32::try_from(message.payload.len()).or(Err(HelperError::MalformedRequest))?;
        // SAFETY: all pointers are valid during the call, which only reads the socket path and
        // `length` bytes of the payload. It may free the node list and store the failed nodes in
        // its place, so that list comes from Slurm's allocator. Both results are C strings. Slurm's
        // PMIx plugin also calls it from several threads.
        unsafe {
            let mut node_list = (self.strdup)(nodes.as_ptr());
            let (socket, payload) = (socket.as_ptr().cast_mut(), message.payload.as_ptr().cast());
            let code = (self.forward_data)(&raw mut node_list, socket, length, payload);
            let to_string = |text| CStr::from_ptr(text).to_string_lossy().into_owned();
            Ok((code != 0).then(|| ForwardFailure {
                code,
                nodes: to_string(node_list.cast_const()),
                cause: to_string((self.strerror)(code)),
            }))
        }
    }

    /// Prints a line for each message: empty, or the failed nodes and the cause, separated by a tab.
    fn forward_in_order(&self, messages: &[Message]) -> Result<(), HelperError> {
        for message in messages {
            let failure = self.forward_message(message)?;
            let line = failure.map(|failure| format!("{}\t{}", failure.nodes, failure.cause));
            writeln!(io::stdout(), "{}", line.unwrap_or_default())?;
        }
        Ok(())
    }

    /// Prints a line as each message ends: its index, Slurm's error code and the cause.
    fn forward_concurrently(&self, messages: &[Message]) -> Result<(), HelperError> {
        // A node that is down holds a socket until `MessageTimeout`.
        let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE).map_err(io::Error::from)?;
        setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files).map_err(io::Error::from)?;
        let (sender, completions) = mpsc::channel();
        thread::scope(|scope| {
            let mut threads = Vec::new();
            for (index, message) in messages.iter().enumerate() {
                if index >= CONCURRENT_MESSAGES {
                    let _ = completions.recv_timeout(MAX_START_INTERVAL);
                }
                let sender = sender.clone();
                threads.push(thread::Builder::new().spawn_scoped(scope, move || {
                    let failure = self.forward_message(message)?.unwrap_or_default();
                    let _ = sender.send(());
                    let ForwardFailure { code, cause, .. } = failure;
                    Ok(writeln!(io::stdout(), "{index}\t{code}\t{cause}")?)
                })?);
            }
            let mut results = threads.into_iter().map(|thread| thread.join());
            results.try_for_each(|result| result.unwrap_or_else(|panic| resume_unwind(panic)))
        })
    }
}

fn forward_messages(order: SendOrder) -> Result<(), HelperError> {
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    let messages = decode_request(&request).ok_or(HelperError::MalformedRequest)?;
    let library = Libslurm::load()?;
    match order {
        SendOrder::Sequential => library.forward_in_order(&messages),
        SendOrder::Concurrent => library.forward_concurrently(&messages),
    }
}

#[derive(Clone, Copy)]
pub enum SendOrder {
    /// `gpupower-hook forward`
    Sequential,
    /// `gpupower-hook scatter`
    Concurrent,
}

/// The helper's entry point.
pub fn run_helper(order: SendOrder) -> ExitCode {
    match forward_messages(order) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "{error}");
            ExitCode::FAILURE
        }
    }
}
