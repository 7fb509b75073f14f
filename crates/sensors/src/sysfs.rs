//! Reading sysfs attributes. One that is missing, unreadable or malformed is `None`.

use std::fs;
use std::path::{Path, PathBuf};

pub fn read_text(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// The first word. Cray's files have a unit and a timestamp after it.
pub fn read_number(path: &Path) -> Option<u64> {
    read_text(path)?.split_whitespace().next()?.parse().ok()
}

/// The entries of `directory` whose name starts with `prefix`, sorted.
pub fn list_entries(directory: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut paths: Vec<PathBuf> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}
