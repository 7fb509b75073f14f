//! Root reads nothing that another user could have written.

use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

const MAX_LINKS: u32 = 40;

/// Fails unless `path`, every directory above it and every link on the way can be changed only by
/// root or by the current user. What does not exist yet is judged by the directories that do.
pub fn check_path(path: &Path) -> io::Result<()> {
    check_ancestors(
        &std::path::absolute(path)?,
        nix::unistd::geteuid().as_raw(),
        true,
        MAX_LINKS,
    )
}

/// Reads up to `max_size` bytes of a file that passes `check_path`. A file behind a dangling
/// symlink is unreadable, not `NotFound`: the target may be on a file system that is not mounted.
pub fn read_trusted_file(path: &Path, max_size: u64) -> io::Result<Vec<u8>> {
    // Checked before opening, which another user's FIFO would block.
    let size = (path.metadata().map(|metadata| metadata.len()))
        .map_err(|error| describe_dangling_symlink(path).map_or(error, io::Error::other))?;
    check_path(path)?;
    let mut content = Vec::with_capacity(size.min(max_size) as usize);
    fs::File::open(path)?
        .take(max_size)
        .read_to_end(&mut content)?;
    Ok(content)
}

fn describe_dangling_symlink(path: &Path) -> Option<String> {
    let link = (path.ancestors()).find(|ancestor| ancestor.symlink_metadata().is_ok())?;
    let target = link.read_link().ok().filter(|_| !link.exists())?;
    let (link, target) = (link.display(), target.display());
    Some(format!(
        "{link} is a symlink to {target}, which does not exist"
    ))
}

fn check_ancestors(
    path: &Path,
    own_uid: u32,
    is_target: bool,
    remaining_links: u32,
) -> io::Result<()> {
    let deny_path = |ancestor: &Path, reason: String| {
        Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("{} {reason}", ancestor.display()),
        ))
    };
    for ancestor in path.ancestors() {
        let metadata = match fs::symlink_metadata(ancestor) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            other => other?,
        };
        let is_last = is_target && ancestor == path;
        if metadata.uid() != 0 && metadata.uid() != own_uid {
            return deny_path(
                ancestor,
                format!("belongs to user {}; give it to root", metadata.uid()),
            );
        }
        if metadata.is_symlink() {
            let Some(remaining_links) = remaining_links.checked_sub(1) else {
                return deny_path(ancestor, "is a loop of links".to_owned());
            };
            check_ancestors(
                &ancestor.with_file_name(fs::read_link(ancestor)?),
                own_uid,
                is_last,
                remaining_links,
            )?;
            continue;
        }
        // In a sticky directory such as /tmp, nobody can replace an entry that is not theirs.
        let is_sticky = metadata.is_dir() && metadata.mode() & 0o1000 != 0 && !is_last;
        if metadata.mode() & 0o022 != 0 && !is_sticky {
            return deny_path(
                ancestor,
                "is writable by other users; run chmod go-w on it".to_owned(),
            );
        }
    }
    Ok(())
}
