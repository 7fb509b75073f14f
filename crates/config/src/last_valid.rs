//! The copy of a TOML file's last valid content.

use std::fs::{self, DirBuilder, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use gpupower_base::store::RUN_DIR;
use gpupower_base::trust;
use gpupower_profiles::ConfigError;
use gpupower_profiles::source::Source;

/// They do not depend on `state_dir`, which is unknown while the file is unreadable. The first
/// stays writable on a full or read-only disk, and the second survives a reboot.
pub(crate) const SYSTEM_DIRECTORIES: [&str; 2] = [RUN_DIR, "/var/lib/gpupower"];

#[derive(Clone, Debug)]
pub(crate) struct LastValidCopy {
    paths: Vec<PathBuf>,
}

/// Replaces the file atomically and durably. Everyone can read it.
pub(crate) fn write_if_changed(path: &Path, text: &str) -> io::Result<()> {
    if fs::read(path).is_ok_and(|bytes| bytes == text.as_bytes()) {
        return Ok(());
    }
    let directory = path.parent().unwrap_or(path);
    trust::check_path(directory)?;
    if !directory.exists() {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(directory)?;
        fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    }
    let mut file = tempfile::NamedTempFile::new_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o644))?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(directory)?.sync_all()
}

fn has_keys(source: &Source) -> bool {
    let mut lines = source.text.trim_start_matches('\u{feff}').lines();
    lines.any(|line| !line.trim().is_empty() && !line.trim_start().starts_with('#'))
}

impl LastValidCopy {
    pub fn new(original: &Path, directories: &[&Path]) -> Self {
        let original = std::path::absolute(original).unwrap_or_else(|_| original.to_owned());
        let escaped = original.as_os_str().as_bytes().escape_ascii().to_string();
        let file_name = format!("last-good{}", escaped.replace('/', "%"));
        let paths = directories
            .iter()
            .map(|directory| directory.join(&file_name));
        Self {
            paths: paths.collect(),
        }
    }

    pub fn read(&self) -> Option<Source> {
        let sources = self.paths.iter().map(|path| Source::read(path, false));
        sources
            .flatten()
            .find(|source| source.parse_table().is_ok())
    }

    /// Fails if `source` has no keys where this copy has some, unless its file was changed after the
    /// copy. A directory that is not mounted is empty, or has the package's older commented files.
    pub fn reject_missing_content(&self, source: Source) -> Result<Source, ConfigError> {
        let copy = (!has_keys(&source)).then(|| self.read()).flatten();
        let Some(copy) = copy.filter(has_keys) else {
            return Ok(source);
        };
        let read_change_time = |path: &Path| {
            let metadata = path.metadata().ok()?;
            Some((metadata.ctime(), metadata.ctime_nsec()))
        };
        let cause = match read_change_time(&source.path) {
            None => "the file is missing",
            time if time < read_change_time(&copy.path) => "an older file without keys is here",
            _ => return Ok(source),
        };
        let (copy_path, path) = (copy.path.display(), source.path.display());
        let message = format!(
            "{cause}, so its last valid content, {copy_path}, applies; to remove that, run: touch {path}"
        );
        Err(source.create_error(None, message))
    }

    /// Writes to every directory, even after a failure.
    pub fn write(&self, text: &str) -> io::Result<()> {
        let write = |path: &PathBuf| {
            write_if_changed(path, text).map_err(|error| {
                io::Error::new(error.kind(), format!("{}: {error}", path.display()))
            })
        };
        self.paths.iter().map(write).fold(Ok(()), Result::and)
    }
}
