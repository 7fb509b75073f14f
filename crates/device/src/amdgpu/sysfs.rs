//! Reading and writing sysfs attributes, and from their errors to `DeviceError`.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;
use std::str::FromStr;

use crate::error::{DeviceError, DeviceErrorKind};

pub(super) const MODULE_DIRECTORY: &str = "/sys/module/amdgpu";

/// The largest size of an attribute that is read here.
const PAGE_SIZE: usize = 4096;

/// One `read`, so that the content is a single snapshot.
pub(super) fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; PAGE_SIZE];
    let length = File::open(path)?.read(&mut buffer)?;
    buffer.truncate(length);
    Ok(buffer)
}

pub(super) fn read_text(path: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&read_bytes(path)?)
        .trim()
        .to_owned())
}

/// `parse` returns `None` for content that the driver is not known to produce.
pub(super) fn read_parsed<T>(path: &Path, parse: impl FnOnce(&str) -> Option<T>) -> io::Result<T> {
    let text = read_text(path)?;
    parse(&text).ok_or_else(|| {
        let message = format!("{} has the unexpected content {text:?}", path.display());
        io::Error::new(ErrorKind::InvalidData, message)
    })
}

pub(super) fn read_number<T: FromStr>(path: &Path) -> io::Result<T> {
    read_parsed(path, |text| text.parse().ok())
}

/// One `write`, which the driver takes as one command.
pub(super) fn write_command(path: &Path, command: impl ToString) -> io::Result<()> {
    let mut file = File::options().write(true).truncate(true).open(path)?;
    file.write_all((command.to_string() + "\n").as_bytes())
}

/// `None` where the board or its driver has no such attribute.
pub(super) fn allow_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

pub(super) trait SysfsResultExt<T> {
    fn describe_failure(self, operation: &str) -> Result<T, DeviceError>;
}

impl<T> SysfsResultExt<T> for io::Result<T> {
    fn describe_failure(self, operation: &str) -> Result<T, DeviceError> {
        use DeviceErrorKind::{Backend, InvalidValue, Lost, PermissionDenied, Unsupported};
        self.map_err(|error| {
            let kind = match error.raw_os_error() {
                Some(libc::ENOENT | libc::EOPNOTSUPP) => Unsupported,
                Some(libc::EACCES) => PermissionDenied,
                Some(libc::EINVAL) => InvalidValue,
                Some(libc::ENODEV) => Lost,
                // Linux 6.1 returns EPERM where later releases return EBUSY.
                Some(libc::EBUSY | libc::EPERM) => {
                    Backend(format!("{error}, as during a GPU reset"))
                }
                _ => Backend(error.to_string()),
            };
            DeviceError::new(operation, kind)
        })
    }
}
