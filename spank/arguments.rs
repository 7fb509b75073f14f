//! The plugin's arguments in plugstack.conf, and the hook executable that they configure.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;

use gpupower_profiles::ConfigPath;
use gpupower_protocol::Hook;

use crate::ffi;

/// The option's callback gets no plugstack arguments, so they are kept.
static CONFIG_PATH: OnceLock<ConfigPath> = OnceLock::new();

/// Only the first call has an effect.
pub fn store_arguments<'a>(arguments: impl Iterator<Item = &'a [u8]>) {
    CONFIG_PATH.get_or_init(|| parse_arguments(arguments));
}

pub fn get_config_path() -> ConfigPath {
    CONFIG_PATH.get().cloned().unwrap_or_default()
}

pub fn get_hook() -> Hook {
    Hook::from_sibling(
        &ffi::get_plugin_path().unwrap_or_default(),
        get_config_path(),
    )
}

fn parse_arguments<'a>(arguments: impl Iterator<Item = &'a [u8]>) -> ConfigPath {
    let mut path = ConfigPath::default();
    for argument in arguments {
        match argument.strip_prefix(b"config=") {
            Some(file) => path.0 = Some(OsStr::from_bytes(file).into()),
            // A misspelled `config=` must not fall back to the default file, which may enforce.
            // As a missing file it stops profiles, says why, and lets plain jobs run.
            None => {
                let name = format!(
                    "unknown plugstack.conf argument {}",
                    argument.escape_ascii()
                );
                return ConfigPath(Some(Path::new("/").join(name)));
            }
        }
    }
    path
}
