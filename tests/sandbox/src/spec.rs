//! The configuration of a test cluster.

use crate::Shell;
use nvml_sim::NodeSpec;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

/// Where the plugin is installed inside the sandbox.
pub const PLUGIN: &str = "/usr/local/lib/gpupower/spank_gpupower.so";

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Plugin {
    Required,
    Optional,
    Off,
}

/// The default is one node with eight H100 and the plugin required.
pub struct ClusterSpec {
    pub(crate) nodes: Vec<NodeSpec>,
    pub(crate) gres_conf: Option<String>,
    pub(crate) gres: Option<String>,
    pub(crate) slurm_conf: String,
    pub(crate) slurmdbd_conf: String,
    pub(crate) plugin: Plugin,
    pub(crate) plugin_args: String,
    pub(crate) configless: bool,
    pub(crate) state_kib: u32,
    pub(crate) timeout: Duration,
    pub(crate) before_start: Vec<Box<dyn Fn()>>,
}

impl Default for ClusterSpec {
    fn default() -> Self {
        Self {
            nodes: vec![NodeSpec::default()],
            gres_conf: None,
            gres: None,
            slurm_conf: String::new(),
            slurmdbd_conf: String::new(),
            plugin: Plugin::Required,
            plugin_args: String::new(),
            configless: false,
            state_kib: 64 * 1024,
            timeout: Duration::from_secs(180),
            before_start: Vec::new(),
        }
    }
}

impl ClusterSpec {
    /// The number of nodes, `n1` and up. New ones are like the first.
    pub fn nodes(mut self, count: usize) -> Self {
        self.nodes.resize(count, self.nodes[0].clone());
        self
    }

    /// The GPUs of every node.
    pub fn gpus(mut self, gpus: NodeSpec) -> Self {
        self.nodes.fill(gpus);
        self
    }

    /// The GPUs of one node; call it after [`ClusterSpec::nodes`].
    pub fn node_gpus(mut self, node: &str, gpus: NodeSpec) -> Self {
        let index = (0..self.nodes.len()).find(|&index| node_name(index) == node);
        self.nodes[index.unwrap_or_else(|| panic!("no node {node}"))] = gpus;
        self
    }

    /// Replaces gres.conf, which otherwise lists each node's files in its `gres_order`.
    pub fn gres_conf(self, text: &str) -> Self {
        Self {
            gres_conf: Some(text.into()),
            ..self
        }
    }

    /// Replaces every node's `Gres=gpu:N`.
    pub fn gres(self, value: &str) -> Self {
        Self {
            gres: Some(value.into()),
            ..self
        }
    }

    /// Adds lines to slurm.conf. Each replaces the default line for the same key, node or
    /// partition; `Key=` alone only removes it.
    pub fn slurm_conf(mut self, lines: &str) -> Self {
        self.slurm_conf += &format!("{lines}\n");
        self
    }

    /// Like [`ClusterSpec::slurm_conf`].
    pub fn slurmdbd_conf(mut self, lines: &str) -> Self {
        self.slurmdbd_conf += &format!("{lines}\n");
        self
    }

    pub fn plugin(self, plugin: Plugin) -> Self {
        Self { plugin, ..self }
    }

    /// What follows the plugin's path in plugstack.conf.
    pub fn plugin_args(self, args: &str) -> Self {
        Self {
            plugin_args: args.into(),
            ..self
        }
    }

    pub fn gpupower_toml(self, text: &str) -> Self {
        self.file("/etc/gpupower/gpupower.toml", text, 0o644)
    }

    pub fn profiles_toml(self, text: &str) -> Self {
        self.file("/etc/gpupower/profiles.toml", text, 0o644)
    }

    /// The nodes get an empty `/etc/slurm` and fetch their configuration from slurmctld.
    pub fn configless(self) -> Self {
        Self {
            configless: true,
            ..self
        }
    }

    /// The size of each node's `/var/lib/gpupower`.
    pub fn state_kib(self, state_kib: u32) -> Self {
        Self { state_kib, ..self }
    }

    /// The timeout of the whole test.
    pub fn timeout(self, seconds: u64) -> Self {
        Self {
            timeout: Duration::from_secs(seconds),
            ..self
        }
    }

    /// Installs Slurm's rsmi plugin and ROCm's library, and on forky `amd-smi` too.
    pub fn rocm_tools(self) -> Self {
        self.before_start(|| {
            // Slurm probes for the library's unversioned name, which bookworm's packages omit.
            let line = "cp -a /opt/rocm-tools/usr/. /usr/ &&
                ln -s $(find /usr/lib -maxdepth 2 -name librocm_smi64.so.1) /usr/lib/librocm_smi64.so";
            Shell::new(None).run(line).assert_success();
        })
    }

    pub fn file(self, path: &str, text: &str, mode: u32) -> Self {
        let (path, text) = (path.to_owned(), text.to_owned());
        self.before_start(move || write_file(&path, &text, mode))
    }

    /// Runs inside the sandbox once its files are written, before any daemon starts.
    pub fn before_start(mut self, hook: impl Fn() + 'static) -> Self {
        self.before_start.push(Box::new(hook));
        self
    }
}

pub(crate) fn node_name(index: usize) -> String {
    format!("n{}", index + 1)
}

/// Writes a file and creates its parent directories. Panics outside a sandbox.
pub fn write_file(path: impl AsRef<Path>, text: &str, mode: u32) {
    assert!(
        crate::enter::is_inside_sandbox(),
        "write_file is for use inside a sandbox"
    );
    let path = path.as_ref();
    fs::create_dir_all(path.parent().expect("a file's path"))
        .and_then(|()| fs::write(path, text))
        .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .unwrap_or_else(|error| panic!("{}: {error}", path.display()));
}
