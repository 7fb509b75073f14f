//! The file with a BMC's user and password.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use gpupower_base::trust;
use ureq::http::HeaderValue;

const MAX_FILE_SIZE: u64 = 4096;

/// The `Authorization` header. With Basic authentication a killed command leaves no session open.
pub(crate) fn read_authorization(path: &Path) -> io::Result<HeaderValue> {
    trust::check_path(path)?;
    let file = File::open(path)?;
    if file.metadata()?.mode() & 0o077 != 0 {
        let message = "other users can read it; run chmod 600 on it and change the password";
        return Err(io::Error::other(message));
    }
    let mut text = String::new();
    file.take(MAX_FILE_SIZE).read_to_string(&mut text)?;
    let credentials = parse_credentials(&text)
        .ok_or_else(|| io::Error::other("it must have one line, USER:PASSWORD"))?;
    let value = format!("Basic {}", BASE64_STANDARD.encode(credentials));
    let mut header = HeaderValue::try_from(value).map_err(io::Error::other)?;
    header.set_sensitive(true);
    Ok(header)
}

fn parse_credentials(text: &str) -> Option<String> {
    let line = text.trim_start_matches('\u{feff}').trim();
    let (user, password) = line.split_once(':')?;
    let (user, password) = (user.trim(), password.trim());
    let is_valid = !user.is_empty() && !password.is_empty() && !line.contains(['\r', '\n']);
    is_valid.then(|| format!("{user}:{password}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_are_one_line_however_it_was_saved() {
        for text in ["a:b: c", "\u{feff}a:b: c\r\n", "\n a : b: c \n\n"] {
            assert_eq!(parse_credentials(text).as_deref(), Some("a:b: c"));
        }
        for text in ["", "a", "a:", ":b", "a\nb", "user: a\npassword: b"] {
            assert_eq!(parse_credentials(text), None, "{text:?}");
        }
    }
}
