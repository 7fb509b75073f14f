//! The state directory: small JSON files that survive a killed writer, a full disk and corruption.
//!
//! Most writes are not flushed, which is enough for the journal: a GPU's settings do not outlive a
//! power failure either. Each write is repeated in a mirror under /run, which is read when the
//! primary file is damaged. On a full disk the journal, which a reboot makes obsolete, is kept in
//! the mirror alone. Files in subdirectories describe jobs, so only the owner can read them.

mod file;
mod format;
mod lock;
mod owner;

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Instant, UNIX_EPOCH};

use serde::Serialize;
use serde::de::DeserializeOwned;

use self::file::{add_path_context, create_directories, overwrite_file, replace_file};
pub use self::format::{FORMAT, FormatError, decode_partial_state, decode_state, encode_state};
pub use self::lock::{LockGuard, compute_stable_hash};
use crate::trust;

/// Holds the mirrors of state directories.
pub const RUN_DIR: &str = "/run/gpupower";

#[derive(Clone, Debug)]
pub struct Store {
    directory: PathBuf,
    mirror: Option<PathBuf>,
    /// `boot-` and the kernel's boot ID. It is also the name of the journal's directory.
    pub boot_id: String,
    /// Set by `into_mirror_store`. The primary directory still has every file.
    pub is_mirror: bool,
}

fn get_file_mode(name: &str) -> u32 {
    if name.contains('/') { 0o600 } else { 0o644 }
}

fn ignore_absence<T: Default>(error: io::Error) -> io::Result<T> {
    match error.kind() {
        ErrorKind::NotFound => Ok(T::default()),
        _ => Err(error),
    }
}

impl Store {
    /// Creates nothing, so it needs no privilege.
    pub fn open_read_only(directory: &Path) -> Self {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let boot_id = format!("boot-{}", boot_id.trim());
        let directory = owner::resolve_node_directory(directory, &boot_id);
        // Named for the inode, not the path, so that a recreated directory has no stale mirror.
        let mirror = directory.metadata().ok().map(|metadata| {
            let created = metadata
                .created()
                .ok()
                .and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            let created = created.unwrap_or_default().as_nanos();
            Path::new(RUN_DIR).join(format!("{}-{}-{created}", metadata.dev(), metadata.ino()))
        });
        Self {
            directory,
            mirror,
            boot_id,
            is_mirror: false,
        }
    }

    pub fn open(directory: &Path) -> io::Result<Self> {
        trust::check_path(directory)?;
        create_directories(directory, 0o755).map_err(|error| add_path_context(directory, error))?;
        let mut store = Self::open_read_only(directory);
        owner::register_owner(directory, &store.boot_id);
        let own = owner::resolve_node_directory(directory, &store.boot_id);
        if !own.exists() {
            log::warn!(
                "{} belongs to another host, so this node uses {}",
                directory.display(),
                own.display()
            );
            create_directories(&own, 0o755).map_err(|error| add_path_context(&own, error))?;
            // This may be the owner under a new name, which must not lose its site limit.
            let _ = fs::copy(directory.join("limit.json"), own.join("limit.json"));
            store = Self::open_read_only(directory);
        }
        store.mirror.take_if(|mirror| {
            !nix::unistd::geteuid().is_root() || create_directories(mirror, 0o755).is_err()
        });
        Ok(store)
    }

    /// The mirror alone, for a restore when the primary directory fails the trust check.
    pub fn into_mirror_store(self) -> Option<Self> {
        let directory = self.mirror.filter(|mirror| mirror.exists())?;
        Some(Self {
            directory,
            mirror: None,
            is_mirror: true,
            ..self
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// The mirror comes first, so that an interrupted removal leaves the primary file.
    fn list_roots(&self) -> impl Iterator<Item = &PathBuf> {
        self.mirror.iter().chain([&self.directory])
    }

    /// The mirror's path for `name`, if that is the journal's directory or a file in it.
    fn get_journal_mirror(&self, name: &str) -> Option<PathBuf> {
        let is_journal = Path::new(name).starts_with(&self.boot_id);
        Some(self.mirror.as_ref().filter(|_| is_journal)?.join(name))
    }

    /// `None` only for a file that does not exist. One that is not understood is an error.
    pub fn load<T: Serialize + DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        self.load_with(name, decode_state)
    }

    /// As `load`, for a reader that needs some of the file's keys only.
    pub fn load_partial<T: DeserializeOwned>(&self, name: &str) -> io::Result<Option<T>> {
        self.load_with(name, decode_partial_state)
    }

    fn load_with<T>(
        &self,
        name: &str,
        decode: fn(&[u8]) -> Result<T, FormatError>,
    ) -> io::Result<Option<T>> {
        let read = |path: &Path| {
            decode(&trust::read_trusted_file(path, u64::MAX)?)
                .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
        };
        let path = self.path(name);
        // A reader without the lock can meet half of an in-place write, so it reads twice.
        let error = match read(&path).or_else(|error| {
            if error.kind() == ErrorKind::InvalidData {
                read(&path)
            } else {
                Err(error)
            }
        }) {
            Ok(content) => return Ok(Some(content)),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return match self
                    .get_journal_mirror(name)
                    .filter(|mirror| mirror.exists())
                {
                    Some(mirror) => read(&mirror).map(Some).or_else(ignore_absence),
                    None => Ok(None),
                };
            }
            Err(error) => add_path_context(&path, error),
        };
        match self.mirror.as_ref().map(|mirror| read(&mirror.join(name))) {
            Some(Ok(content)) => {
                log::warn!("{error}; using its mirror");
                Ok(Some(content))
            }
            _ => Err(error),
        }
    }

    pub fn save(&self, name: &str, content: &impl Serialize) -> io::Result<()> {
        self.save_with(name, content, overwrite_file)
    }

    /// For what must outlive a power failure.
    pub fn save_durably(&self, name: &str, content: &impl Serialize) -> io::Result<()> {
        self.save_with(name, content, |path, json, mode| {
            replace_file(path, json, mode, true)
        })?;
        self.flush(name)
    }

    fn save_with(
        &self,
        name: &str,
        content: &impl Serialize,
        write: fn(&Path, &[u8], u32) -> io::Result<()>,
    ) -> io::Result<()> {
        let (path, json, mode) = (self.path(name), encode_state(content), get_file_mode(name));
        if let Err(error) = write(&path, &json, mode) {
            let is_full = matches!(
                error.kind(),
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded
            );
            return match self.get_journal_mirror(name).filter(|_| is_full) {
                Some(mirror) => overwrite_file(&mirror, &json, mode)
                    .and_then(|()| fs::remove_file(&path).or_else(ignore_absence)),
                None => Err(error),
            }
            .map_err(|error| add_path_context(&path, error));
        }
        if let Some(mirror) = &self.mirror {
            let _ = overwrite_file(&mirror.join(name), &json, mode);
        }
        Ok(())
    }

    pub fn flush(&self, name: &str) -> io::Result<()> {
        let path = self.path(name);
        File::open(&path)?.sync_all()?;
        File::open(path.parent().unwrap_or(&self.directory))?.sync_all()
    }

    pub fn remove(&self, name: &str) {
        for root in self.list_roots() {
            let _ = fs::remove_file(root.join(name));
        }
    }

    /// Drops the mirror's copy.
    pub fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let destination = self.path(to);
        trust::check_path(&destination)?;
        fs::rename(self.path(from), &destination)
            .map_err(|error| add_path_context(&destination, error))?;
        self.remove(from);
        Ok(())
    }

    /// Keeps a file that is not understood as `NAME.unreadable-TIME`, for an admin to inspect.
    pub fn quarantine(&self, name: &str) -> io::Result<()> {
        let destination = format!(
            "{name}.unreadable-{}",
            jiff::Timestamp::now().as_millisecond()
        );
        log::error!(
            "moving unreadable {} to {destination}",
            self.path(name).display()
        );
        self.rename(name, &destination)
    }

    pub fn create_directory(&self, name: &str) -> io::Result<()> {
        create_directories(&self.path(name), 0o700)
    }

    /// Makes existing subdirectories private. Release 0.1.0 created them readable by all.
    pub fn restrict_directories(&self, names: &[&str]) {
        for path in self
            .list_roots()
            .flat_map(|root| names.iter().map(|name| root.join(name)))
        {
            let _ = fs::set_permissions(path, Permissions::from_mode(0o700));
        }
    }

    /// The sorted stems of the `.json` files in `directory`.
    pub fn list(&self, directory: &str) -> Vec<String> {
        let paths = [self.path(directory)].into_iter();
        let paths = paths.chain(self.get_journal_mirror(directory));
        let entries = paths.flat_map(fs::read_dir).flatten().flatten();
        let get_stem = |entry: fs::DirEntry| {
            Some(
                entry
                    .file_name()
                    .to_str()?
                    .strip_suffix(".json")?
                    .to_owned(),
            )
        };
        let mut stems: Vec<String> = entries.filter_map(get_stem).collect();
        stems.sort_unstable();
        stems.dedup();
        stems
    }

    /// This store as it was in each earlier boot that has left a journal.
    pub fn list_earlier_boots(&self) -> Vec<Self> {
        let entries = fs::read_dir(&self.directory)
            .into_iter()
            .flatten()
            .flatten();
        entries
            .filter_map(|entry| entry.file_name().into_string().ok())
            .filter(|name| name.starts_with("boot-") && *name != self.boot_id)
            .map(|boot_id| Self {
                boot_id,
                ..self.clone()
            })
            .collect()
    }

    /// A reboot resets every GPU, so the journals of earlier boots are obsolete.
    pub fn remove_earlier_boots(&self) {
        for earlier in self.list_earlier_boots() {
            let _ = fs::remove_dir_all(self.path(&earlier.boot_id));
        }
    }

    /// Locks `key`, or fails at `deadline` with `WouldBlock`.
    pub fn lock(&self, key: &str, deadline: Instant) -> io::Result<LockGuard> {
        lock::acquire_lock(&self.path("locks"), key, deadline)
    }

    pub fn try_lock(&self, key: &str) -> Option<LockGuard> {
        self.lock(key, Instant::now()).ok()
    }
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Content {
        limit: Option<u32>,
    }

    /// Without a mirror, so that tests leave nothing in /run.
    fn create_store() -> (tempfile::TempDir, Store) {
        let directory = tempfile::tempdir().unwrap();
        let store = Store {
            mirror: None,
            ..Store::open_read_only(directory.path())
        };
        (directory, store)
    }

    #[test]
    fn file_that_is_not_understood_is_an_error_and_is_kept() {
        let (_directory, store) = create_store();
        for (json, cause) in [
            ("", "EOF"),
            (r#"{"format":1,"cap":5}"#, "unknown key cap"),
            (r#"{"format":2,"limit":5}"#, "format 2 is not 1"),
            (r#"{"limit":5}"#, "format null is not 1"),
        ] {
            fs::write(store.path("a.json"), json).unwrap();
            let error = store.load::<Content>("a.json").unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
            assert!(store.exists("a.json"));
        }
    }

    #[test]
    fn files_in_subdirectories_are_private() {
        let (_directory, store) = create_store();
        store
            .save("jobs/1.json", &Content { limit: Some(5) })
            .unwrap();
        let get_mode = |name| store.path(name).metadata().unwrap().mode() & 0o777;
        assert_eq!((get_mode("jobs"), get_mode("jobs/1.json")), (0o700, 0o600));
        assert_eq!(
            store.load("jobs/1.json").unwrap(),
            Some(Content { limit: Some(5) })
        );
    }

    #[test]
    fn lock_timeout_names_the_key() {
        let (_directory, store) = create_store();
        let _guard = store.try_lock("jobs/1.json").unwrap();
        let error = store.lock("jobs/1.json", Instant::now()).err().unwrap();
        assert!(
            error.to_string().contains("waiting for lock jobs/1.json"),
            "{error}"
        );
    }
}
