//! The node's file system, as slurmstepd sees it before any plugin moves the step into another
//! root directory. Kubernetes operators for Slurm do that in `init_post_opt`.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use gpupower_base::store::Store;
use gpupower_config::Config;
use gpupower_protocol::{Hook, HookError, JobNotice, Request, Response, get_job_file_name};
use nix::errno::Errno;
use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;

use crate::late_prolog::Variables;
use crate::{arguments, ffi};

pub struct Host {
    pub config: Config,
    hook: Hook,
    store: Store,
    root: File,
}

impl Host {
    /// Call from `slurm_spank_init`, which runs for every plugin before any `init_post_opt`.
    pub fn open() -> io::Result<Self> {
        let config = Config::load_or_fall_back(&arguments::get_config_path()).0;
        Ok(Self {
            hook: arguments::get_hook(),
            store: Store::open_read_only(&config.state_dir),
            root: File::open("/")?,
            config,
        })
    }

    /// Call from `slurm_spank_init`. An unreadable notice counts as none.
    pub fn load_notice(&self, job: u32) -> Option<JobNotice> {
        JobNotice::load(&self.store, job)
            .inspect_err(|error| ffi::log_error(&error.to_string()))
            .ok()?
    }

    /// Creates an empty file in the state directory. False if it exists already.
    pub fn create_marker(&self, name: &str) -> bool {
        let path = self.store.path(name);
        let flags = OFlag::O_CREAT | OFlag::O_EXCL | OFlag::O_CLOEXEC;
        openat(
            &self.root,
            path.strip_prefix("/").unwrap_or(&path),
            flags,
            Mode::S_IRUSR,
        )
        .err()
            != Some(Errno::EEXIST)
    }

    fn has_root_changed(&self) -> bool {
        let get_identity = |metadata: io::Result<std::fs::Metadata>| {
            metadata
                .ok()
                .map(|metadata| (metadata.dev(), metadata.ino()))
        };
        get_identity(self.root.metadata()) != get_identity(std::fs::metadata("/"))
    }

    pub fn has_job_file(&self, job: u32) -> bool {
        self.store.exists(&get_job_file_name(job))
    }

    pub fn run_hook(&self, request: &Request) -> Result<Response, HookError> {
        self.run_hook_with(request, Variables::new())
    }

    /// A hook that was killed gets a second attempt.
    pub fn run_hook_with(
        &self,
        request: &Request,
        variables: Variables,
    ) -> Result<Response, HookError> {
        let run = || {
            let mut command = self.hook.build_request_command(request);
            command.envs(variables.clone());
            if self.has_root_changed() {
                ffi::set_child_root(&mut command, &self.root);
            }
            Hook::run_command(&mut command, Hook::get_timeout(&self.config))
        };
        run().or_else(|error| {
            if error.is_timeout() {
                Err(error)
            } else {
                run()
            }
        })
    }
}
