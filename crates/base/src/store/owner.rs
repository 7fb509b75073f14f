//! Separate state for nodes that share one `state_dir`, as on a network file system.

use std::fs;
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use nix::sys::statfs::{BTRFS_SUPER_MAGIC, EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, statfs};

/// Holds the host name, boot ID and machine ID of the node that uses the directory's top level.
const OWNER_FILE: &str = "owner";

fn get_host_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    host.to_string_lossy().replace(['/', ' '], "_")
}

fn read_machine_id() -> String {
    let text = fs::read_to_string("/etc/machine-id").unwrap_or_default();
    text.trim().to_owned()
}

/// Neither sign is enough alone: nodes of one image share a machine ID, and the server of a shared
/// directory has it on a local disk.
fn is_same_machine(directory: &Path, machine_id: &str) -> bool {
    let local_types = [EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, BTRFS_SUPER_MAGIC];
    machine_id == read_machine_id()
        && statfs(directory).is_ok_and(|status| local_types.contains(&status.filesystem_type()))
}

/// `directory` for the node that used it first, and `directory/nodes/HOST` for any other.
/// A node is recognized by its host name, and after a rename by its boot ID or its machine ID.
pub(super) fn resolve_node_directory(directory: &Path, boot_id: &str) -> PathBuf {
    select_directory(directory, boot_id, is_same_machine)
}

fn select_directory(
    directory: &Path,
    boot_id: &str,
    is_same_machine: fn(&Path, &str) -> bool,
) -> PathBuf {
    let host = get_host_name();
    let owner = fs::read_to_string(directory.join(OWNER_FILE)).unwrap_or_default();
    match Vec::from_iter(owner.split_whitespace())[..] {
        [owner, owner_boot_id, ref machine_id @ ..]
            if owner != host
                && owner_boot_id != boot_id
                && !machine_id.iter().any(|id| is_same_machine(directory, id)) =>
        {
            directory.join("nodes").join(host)
        }
        _ => directory.to_owned(),
    }
}

/// Makes this node the owner of `directory`, unless another node is.
pub(super) fn register_owner(directory: &Path, boot_id: &str) {
    let path = directory.join(OWNER_FILE);
    let line = format!("{} {boot_id} {}\n", get_host_name(), read_machine_id());
    // A failure, as on a full disk, must not prevent a restore; the next process tries again.
    let _ = match fs::read_to_string(&path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            fs::File::create_new(&path).and_then(|mut file| file.write_all(line.as_bytes()))
        }
        Ok(owner) if owner != line && resolve_node_directory(directory, boot_id) == directory => {
            super::file::replace_file(&path, line.as_bytes(), 0o644, false)
        }
        _ => Ok(()),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renamed_host_keeps_its_directory_and_another_host_does_not_share_it() {
        let temporary = tempfile::tempdir().unwrap();
        let directory = temporary.path();
        for (owner, is_own) in [
            ("other-name boot-now other-machine", true),
            ("other-name boot-earlier this-machine", true),
            ("other-name boot-earlier other-machine", false),
            ("other-name boot-earlier", false),
        ] {
            fs::write(directory.join(OWNER_FILE), owner).unwrap();
            let selected = select_directory(directory, "boot-now", |_, id| id == "this-machine");
            assert_eq!(selected == directory, is_own, "{owner}: {selected:?}");
        }
    }
}
