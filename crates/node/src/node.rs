//! Per-process context: configuration, state store and device session.

use std::io;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use gpupower_accounting::Spool;
use gpupower_base::store::Store;
use gpupower_config::{Config, Mode};
use gpupower_device::{DeviceError, Session, Timeouts};
use gpupower_profiles::ConfigError;
use gpupower_protocol::Hook;
use gpupower_slurm::{Slurm, find_node_name, node_name};

use crate::error::NodeError;

/// No single call gets less, however short the configured deadline is.
const MIN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Node {
    pub config: Config,
    /// The first error in the TOML files. What it affects has its last valid value in `config`.
    pub config_error: Option<ConfigError>,
    pub store: Store,
    pub hook: Hook,
    /// This process is outside every job's device filter, so a GPU that it cannot see is lost.
    pub sees_all_gpus: bool,
    /// Set while Slurm waits for this process.
    deadline: Mutex<Option<Instant>>,
    session: OnceLock<Result<Session, DeviceError>>,
}

impl Node {
    /// `open_store` opens the state directory, for writing or for reading only.
    pub fn new(
        hook: Hook,
        open_store: impl FnOnce(&Config) -> io::Result<Store>,
    ) -> io::Result<Self> {
        let (config, config_error) = Config::load_or_fall_back(&hook.config);
        Ok(Self {
            store: open_store(&config)?,
            config,
            config_error,
            hook,
            sees_all_gpus: false,
            deadline: Mutex::default(),
            session: OnceLock::new(),
        })
    }

    pub fn open(hook: Hook) -> io::Result<Self> {
        Self::new(hook, |config| Store::open(&config.state_dir))
    }

    /// Creates nothing, so it needs no privilege.
    pub fn open_read_only(hook: Hook) -> io::Result<Self> {
        Self::new(hook, |config| Ok(Store::open_read_only(&config.state_dir)))
    }

    /// Replaces the GPU driver, for tests.
    pub fn with_session(self, session: Session) -> Self {
        Self {
            session: OnceLock::from(Ok(session)),
            ..self
        }
    }

    pub fn is_enforcing(&self) -> bool {
        self.config.mode == Mode::Enforce
    }

    /// For a `command` that may lower a GPU's settings.
    pub fn require_enforcing(&self, command: &'static str) -> Result<(), NodeError> {
        let mode = self.config.mode;
        match self.config.enforcement_error() {
            Some(error) => Err(error.clone().into()),
            None if self.is_enforcing() => Ok(()),
            None => Err(NodeError::NotEnforcing { command, mode }),
        }
    }

    /// Keeps the copy that applies when the files cannot be read.
    pub fn save_last_valid_config(&self) {
        if let Err(error) = self.config.save_last_valid() {
            log::warn!("cannot save the last valid configuration: {error}");
        }
    }

    pub fn get_spool(&self) -> Spool<'_> {
        Spool::new(&self.store)
    }

    /// The rest of the configured deadline is for reporting a failure.
    fn get_work_timeout(&self) -> Duration {
        self.config.deadline() * 4 / 5
    }

    /// Bounds all driver calls and lock waits together, until `clear_deadline`.
    pub fn start_deadline(&self) {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) =
            Some(Instant::now() + self.get_work_timeout());
    }

    /// From here on each call has its own timeout only.
    pub fn clear_deadline(&self) {
        *self.deadline.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    fn get_timeouts(&self) -> Timeouts {
        Timeouts {
            initialization: self.get_work_timeout(),
            call: (self.config.deadline() / 6).max(MIN_TIMEOUT),
            deadline: *self.deadline.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    pub fn get_lock_deadline(&self) -> Instant {
        Instant::now() + self.get_timeouts().clamp_timeout(self.get_work_timeout())
    }

    /// Opens the driver on first use.
    pub fn get_session(&self) -> Result<Session, DeviceError> {
        let timeouts = self.get_timeouts();
        let session = self
            .session
            .get_or_init(|| Session::open(&self.config.nvml_library, timeouts));
        session
            .as_ref()
            .map(|session| session.with_timeouts(timeouts))
            .map_err(Clone::clone)
    }

    /// This node's name in Slurm, or the short host name where Slurm has none for it.
    pub fn find_name(&self) -> String {
        find_node_name(&Slurm::from_shell(self.config.slurm_bin_dir.as_deref()))
            .unwrap_or_else(|_| node_name())
    }

    /// `slurm` with today's `slurm_bin_dir`, and the timeout for a command inside a hook.
    pub fn prepare_slurm(&self, slurm: &Slurm) -> Slurm {
        let timeout = (self.config.deadline() / 10).max(MIN_TIMEOUT);
        slurm
            .with_bin_dir(self.config.slurm_bin_dir.as_deref())
            .with_timeout(timeout)
    }
}
