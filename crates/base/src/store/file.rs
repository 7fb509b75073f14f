//! Reading and writing one file of the state directory.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;

use crate::trust;

const BLOCK_SIZE: usize = 4096;

pub(super) fn add_path_context(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

pub(super) fn create_directories(path: &Path, mode: u32) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(mode).create(path)
}

/// A missing parent is created for its owner only, since subdirectories hold data about jobs.
pub(super) fn open_for_writing(path: &Path, mode: u32) -> io::Result<File> {
    trust::check_path(path)?;
    let open = || {
        File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(mode)
            .open(path)
    };
    match open() {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            create_directories(path.parent().unwrap_or(path), 0o700).and_then(|()| open())
        }
        other => other,
    }
}

/// Writes a temporary file and renames it, so that `path` never exists without its content.
pub(super) fn replace_file(path: &Path, content: &[u8], mode: u32, sync: bool) -> io::Result<()> {
    let temporary = path.with_extension("draft");
    let write = || {
        let mut file = open_for_writing(&temporary, mode)?;
        file.set_len(0)?;
        file.write_all(content)?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(&temporary, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))
}

/// Rewrites in place and in whole blocks, so that an update needs no free space.
pub(super) fn overwrite_file(path: &Path, json: &[u8], mode: u32) -> io::Result<()> {
    let mut padded = json.to_vec();
    padded.resize(json.len().next_multiple_of(BLOCK_SIZE), b' ');
    let Ok(metadata) = path.metadata() else {
        return replace_file(path, &padded, mode, false);
    };
    padded.resize(padded.len().max(metadata.len() as usize), b' ');
    open_for_writing(path, mode)?.write_all_at(&padded, 0)
}
