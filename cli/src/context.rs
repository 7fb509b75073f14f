//! What every command starts from.

use anyhow::Context as _;
use gpupower_config::Config;
use gpupower_node::Node;
use gpupower_profiles::{ConfigError, ConfigPath};
use gpupower_protocol::{Hook, PROGRAM};

use crate::output::Format;

pub struct Context {
    pub config: ConfigPath,
    pub format: Format,
}

impl Context {
    /// An error in a file affects only what depends on it, so this fails only for `--config`
    /// naming a file that does not exist.
    pub fn settings(&self) -> Result<Config, ConfigError> {
        match Config::load_or_fall_back(&self.config) {
            (_, Some(error)) if self.require_config_file().is_err() => Err(error),
            (config, _) => Ok(config),
        }
    }

    /// A mistyped `--config` must not fall back to the default profiles, state and library.
    pub fn require_config_file(&self) -> anyhow::Result<()> {
        if let Some(file) = &self.config.0 {
            file.symlink_metadata()
                .context(file.display().to_string())?;
        }
        Ok(())
    }

    /// In `PREFIX/lib/gpupower` for `PREFIX/bin/gpupower`, or beside this program in a build.
    pub fn hook(&self) -> Hook {
        let program = std::env::current_exe().unwrap_or_default();
        let installed = program
            .ancestors()
            .nth(2)
            .map(|prefix| prefix.join("lib/gpupower").join(PROGRAM));
        Hook::from_sibling(
            &installed.filter(|hook| hook.exists()).unwrap_or(program),
            self.config.clone(),
        )
    }

    /// Writes nothing and needs no privilege.
    pub fn open_node_read_only(&self) -> anyhow::Result<Node> {
        self.require_config_file()?;
        Ok(Node::open_read_only(self.hook())?)
    }

    pub fn open_node(&self) -> anyhow::Result<Node> {
        self.require_config_file()?;
        gpupower_node::log_to_syslog();
        let node = Node::open(self.hook())?;
        node.save_last_valid_config();
        Ok(node)
    }
}
