//! JSON files that many processes share, any of which may be killed at any moment.

use serde::{Serialize, de::DeserializeOwned};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

/// A write within one page is never interrupted by a signal.
const PAGE_SIZE: usize = 4096;

/// Makes an empty file that jobs of any user can write.
pub fn create(path: &Path) -> io::Result<File> {
    let file = File::create(path)?;
    file.set_permissions(Permissions::from_mode(0o666))?;
    Ok(file)
}

/// Creates a file that holds `value`, unless another process has done so.
pub fn create_if_absent(path: &Path, value: &impl Serialize) -> io::Result<()> {
    File::options().append(true).create(true).open(path)?;
    let file = Locked::open(path)?;
    if file.0.metadata()?.len() == 0 {
        write(&file.0, value)?;
    }
    Ok(())
}

pub fn write(file: &File, value: &impl Serialize) -> io::Result<()> {
    let mut page = serde_json::to_vec(value)?;
    if page.len() > PAGE_SIZE {
        return Err(io::Error::other(format!(
            "the state has {} bytes; the maximum is {PAGE_SIZE}",
            page.len()
        )));
    }
    page.resize(PAGE_SIZE, b' ');
    file.write_all_at(&page, 0)
}

/// Changes the value in a file under its lock.
pub fn update<T, R>(path: &Path, change: impl FnOnce(&mut T) -> io::Result<R>) -> io::Result<R>
where
    T: Serialize + DeserializeOwned,
{
    let file = Locked::open(path)?;
    let mut page = [0; PAGE_SIZE];
    file.0.read_exact_at(&mut page, 0)?;
    let mut value = serde_json::from_slice(page.trim_ascii_end())?;
    let result = change(&mut value)?;
    write(&file.0, &value)?;
    Ok(result)
}

pub fn append(path: &Path, entry: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(entry)?;
    line.push(b'\n');
    File::options().append(true).open(path)?.write_all(&line)
}

pub fn read_entries<T: DeserializeOwned>(path: &Path) -> io::Result<Vec<T>> {
    let text = fs::read_to_string(path)?;
    let complete = text
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    complete
        .map(|line| Ok(serde_json::from_str(line)?))
        .collect()
}

/// Unlocks when dropped. Closing is not enough: a child that another thread forked meanwhile
/// would keep the lock.
#[derive(Debug)]
pub struct Locked(pub File);

impl Locked {
    fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().read(true).write(true).open(path)?;
        loop {
            match file.lock() {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result.map(|()| Self(file)),
            }
        }
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
