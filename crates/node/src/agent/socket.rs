//! The agent's Unix sockets.

use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use crate::wake::WakeReason;

/// Binds a socket in the state directory. The caller holds the agent's lock.
pub(super) fn bind_socket<T>(
    path: PathBuf,
    mode: u32,
    bind: fn(PathBuf) -> io::Result<T>,
) -> io::Result<T> {
    let _ = fs::remove_file(&path);
    // The umask denies writes by others until the mode is set.
    let socket = bind(path.clone())
        .map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    Ok(socket)
}

/// Waits up to `timeout` for a wake-up, and returns all that have arrived.
pub(super) fn receive_wake_reasons(
    socket: &UnixDatagram,
    timeout: Duration,
) -> io::Result<Vec<WakeReason>> {
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(timeout.max(Duration::from_millis(1))))?;
    let (mut reasons, mut buffer) = (Vec::new(), [0; 64]);
    while let Ok(length) = socket.recv(&mut buffer) {
        reasons.extend(serde_json::from_slice::<WakeReason>(&buffer[..length]));
        socket.set_nonblocking(true)?;
    }
    Ok(reasons)
}
