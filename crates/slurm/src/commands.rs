//! Finding and starting Slurm's commands.

use std::env;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use gpupower_base::process::{self, ChildProcess, CommandError};

/// Variables that redirect a command to another cluster, or change its output.
const REMOVED_VARIABLE_PREFIXES: [&str; 8] = [
    "SACCT",
    "SQUEUE_",
    "SINFO_",
    "SCONTROL_",
    "SLURM_BITSTR_LEN",
    "SLURM_CLUSTERS",
    "SLURM_JSON",
    "SLURM_YAML",
];

/// How to reach one cluster. It is stored with a job, for the process that finalizes the job.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slurm {
    conf: Option<PathBuf>,
    bin_dir: Option<PathBuf>,
    /// For each command.
    #[serde(skip)]
    pub(crate) timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Release(pub u32, pub u32);

impl Release {
    pub const OLDEST: Self = Self(22, 5);
    /// From this release sacctmgr can address any row of a job, not only the newest.
    pub const WITH_SLUID: Self = Self(26, 5);
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{:02}", self.0, self.1)
    }
}

impl Slurm {
    /// For a user's command: Slurm as that user's shell finds it.
    pub fn from_shell(bin_dir: Option<&Path>) -> Self {
        let conf = env::var_os("SLURM_CONF").map(PathBuf::from);
        Self {
            conf,
            bin_dir: bin_dir.map(Path::to_owned),
            timeout: None,
        }
    }

    /// For a hook, which has no PATH: the commands installed with the daemon that started it.
    pub fn from_daemon(bin_dir: Option<&Path>) -> Self {
        let find_bin_dir = |id: u32| {
            let exe = std::fs::read_link(format!("/proc/{id}/exe")).ok()?;
            exe.file_name()?
                .to_str()
                .filter(|name| name.starts_with("slurm"))?;
            let directories = [
                exe.parent()?.with_file_name("bin"),
                exe.parent()?.to_owned(),
            ];
            directories
                .into_iter()
                .find(|directory| directory.join("sacctmgr").exists())
        };
        let mut slurm = Self::from_shell(bin_dir);
        slurm.bin_dir = slurm
            .bin_dir
            .or_else(|| process::list_ancestor_pids().take(3).find_map(find_bin_dir));
        slurm
    }

    /// The current `slurm_bin_dir` overrides the one stored with a job.
    pub fn with_bin_dir(&self, bin_dir: Option<&Path>) -> Self {
        Self {
            bin_dir: bin_dir.map(Path::to_owned).or(self.bin_dir.clone()),
            ..self.clone()
        }
    }

    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self {
            timeout: Some(timeout),
            ..self.clone()
        }
    }

    /// slurm.conf, which a configless node keeps under /run.
    pub fn find_conf_path(&self) -> PathBuf {
        let candidates = [
            "/etc/slurm/slurm.conf",
            "/usr/local/etc/slurm.conf",
            "/run/slurm/conf/slurm.conf",
        ];
        let found = || {
            candidates
                .into_iter()
                .find(|path| Path::new(path).exists())
                .unwrap_or(candidates[0])
        };
        self.conf.clone().unwrap_or_else(|| found().into())
    }

    /// Where a command is, or its bare name for a search of PATH.
    pub fn program(&self, name: &str) -> PathBuf {
        self.bin_dir
            .as_ref()
            .map_or_else(|| name.into(), |directory| directory.join(name))
    }

    /// A command whose target and output format no variable of the caller's can change.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(self.program(name));
        self.set_environment(&mut command);
        command
    }

    pub(crate) fn set_environment(&self, command: &mut Command) {
        for (key, _) in env::vars_os() {
            let has_prefix = |prefix: &&str| key.as_encoded_bytes().starts_with(prefix.as_bytes());
            if REMOVED_VARIABLE_PREFIXES.iter().any(has_prefix) {
                command.env_remove(key);
            }
        }
        if env::var_os("PATH").is_none() {
            command.env("PATH", "/usr/local/bin:/usr/bin:/bin");
        }
        command.envs(self.conf.iter().map(|conf| ("SLURM_CONF", conf)));
        command.env("SLURM_TIME_FORMAT", "%s").stdin(Stdio::null());
    }

    pub fn run_command(&self, name: &str, args: &[&str]) -> Result<String, CommandError> {
        ChildProcess::spawn(self.command(name).args(args), self.timeout)?.finish()
    }

    pub fn release(&self) -> Result<Release, CommandError> {
        let text = self.run_command("sacct", &["--version"])?;
        let mut numbers = text
            .rsplit(' ')
            .next()
            .unwrap_or_default()
            .split('.')
            .map(str::parse);
        match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => Ok(Release(major, minor)),
            _ => Err(build_output_error("sacct", &text)),
        }
    }
}

pub(crate) fn build_output_error(program: &str, text: &str) -> CommandError {
    let cause = format!(
        "unexpected output {}",
        gpupower_base::text::quote_text(text)
    );
    CommandError {
        program: program.to_owned(),
        cause,
        timed_out: false,
    }
}
