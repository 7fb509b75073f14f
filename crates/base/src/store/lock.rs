//! Locks between gpupower processes.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use super::file::{add_path_context, open_for_writing};

const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Holds a lock until it is dropped or its process dies.
pub struct LockGuard(#[expect(dead_code, reason = "closing the file unlocks")] File);

/// FNV-1a: the same in every release and process, unlike the standard library's hashers.
pub fn compute_stable_hash(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    })
}

/// Each key is one byte of a file that only its owner can open, so no user can block a hook and
/// no lock file needs removing.
pub(super) fn acquire_lock(path: &Path, key: &str, deadline: Instant) -> io::Result<LockGuard> {
    let file = open_for_writing(path, 0o600).map_err(|error| add_path_context(path, error))?;
    let range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: (compute_stable_hash(key) >> 2) as _,
        l_len: 1,
        l_pid: 0,
    };
    let started = Instant::now();
    loop {
        match fcntl(&file, FcntlArg::F_OFD_SETLK(&range)) {
            Ok(_) => return Ok(LockGuard(file)),
            Err(Errno::EAGAIN | Errno::EACCES) if Instant::now() < deadline => {
                std::thread::sleep(POLL_INTERVAL)
            }
            Err(Errno::EAGAIN | Errno::EACCES) => {
                let (elapsed, path) = (started.elapsed(), path.display());
                let message =
                    format!("timed out after {elapsed:.1?} waiting for lock {key} in {path}");
                return Err(io::Error::new(ErrorKind::WouldBlock, message));
            }
            Err(errno) => return Err(add_path_context(path, errno.into())),
        }
    }
}
