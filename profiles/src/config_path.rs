//! Where the site's TOML files are.

use std::path::{Path, PathBuf};

/// The file that `config=` or `--config` names, if any.
#[derive(Clone, Debug, Default)]
pub struct ConfigPath(pub Option<PathBuf>);

impl ConfigPath {
    pub fn settings(&self) -> &Path {
        self.0
            .as_deref()
            .unwrap_or(Path::new("/etc/gpupower/gpupower.toml"))
    }

    pub fn profiles(&self) -> PathBuf {
        self.settings().with_file_name("profiles.toml")
    }
}
