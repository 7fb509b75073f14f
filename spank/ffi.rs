//! Safe wrappers for Slurm's plugin API.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

#[allow(
    dead_code,
    non_camel_case_types,
    non_upper_case_globals,
    clippy::undocumented_unsafe_blocks
)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/spank.rs"));
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Context {
    /// sbatch and salloc.
    Allocator,
    /// srun.
    Local,
    /// slurmstepd.
    Remote,
    Slurmd,
    Other,
}

/// Valid during one call from Slurm.
pub struct Spank(sys::spank_t);

fn to_c_string(text: &str) -> CString {
    CString::new(text.replace('\0', "")).unwrap_or_default()
}

pub fn get_context() -> Context {
    // SAFETY: it takes no arguments and reads a global of Slurm's.
    match unsafe { sys::spank_context() } {
        sys::S_CTX_ALLOCATOR => Context::Allocator,
        sys::S_CTX_LOCAL => Context::Local,
        sys::S_CTX_REMOTE => Context::Remote,
        sys::S_CTX_SLURMD => Context::Slurmd,
        _ => Context::Other,
    }
}

/// To the user's terminal in a client, and to slurmd's log on a node.
pub fn log_error(message: &str) {
    // SAFETY: both strings end in NUL, and the format takes exactly one string.
    unsafe { sys::slurm_error(c"gpupower: %s".as_ptr(), to_c_string(message).as_ptr()) }
}

/// To the job's output, once that is connected.
pub fn log_to_user(message: &str) {
    // SAFETY: both strings end in NUL, and the format takes exactly one string.
    unsafe { sys::slurm_spank_log(c"gpupower: %s".as_ptr(), to_c_string(message).as_ptr()) }
}

/// Changes a client's own environment, or removes from it.
pub fn set_own_variable(name: &str, value: Option<&str>) {
    // SAFETY: clients call the plugin before they start any thread.
    unsafe {
        match value {
            Some(value) => std::env::set_var(name, value),
            None => std::env::remove_var(name),
        }
    }
}

/// Ends a task that slurmstepd has forked and not yet started.
pub fn exit_task() -> ! {
    // SAFETY: `_exit` has no preconditions, and skips the exit handlers of the parent's copy.
    unsafe { libc::_exit(1) }
}

/// Makes `command` run with `root` as its root directory. `root` must stay open until the spawn.
pub fn set_child_root(command: &mut Command, root: &std::fs::File) {
    let root = root.as_raw_fd();
    // SAFETY: the closure makes two async-signal-safe system calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            match libc::fchdir(root) == 0 && libc::chroot(c".".as_ptr()) == 0 {
                true => Ok(()),
                false => Err(std::io::Error::last_os_error()),
            }
        });
    }
}

/// Where this library was loaded from.
pub fn get_plugin_path() -> Option<PathBuf> {
    // SAFETY: all zeros is a valid `Dl_info`, the address is one of this library's, and the name
    // that dladdr leaves on success ends in NUL and lasts as long as the library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr(get_plugin_path as *const libc::c_void, &mut info) != 0;
        found.then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

impl Spank {
    /// # Safety
    /// `handle` is what Slurm passed to the current call, and the result does not outlive it.
    pub unsafe fn new(handle: sys::spank_t) -> Self {
        Self(handle)
    }

    pub fn register(
        &self,
        name: &'static CStr,
        value: &'static CStr,
        usage: &'static CStr,
        callback: sys::spank_opt_cb_f,
    ) {
        let mut option = sys::spank_option {
            name: name.as_ptr().cast_mut(),
            arginfo: value.as_ptr().cast_mut(),
            usage: usage.as_ptr().cast_mut(),
            has_arg: 1,
            val: 0,
            cb: callback,
        };
        // SAFETY: the handle is live. Slurm copies the option and does not write to its strings.
        unsafe { sys::spank_option_register(self.0, &mut option) };
    }

    /// `item` must be one that Slurm returns as a `uint32_t`.
    fn get_number_item(&self, item: sys::spank_item_t) -> Option<u32> {
        let mut value = 0u32;
        // SAFETY: the handle is live, and each caller below names a `uint32_t` item.
        let status = unsafe { sys::spank_get_item(self.0, item, &raw mut value) };
        (status == 0).then_some(value)
    }

    pub fn job_id(&self) -> Option<u32> {
        self.get_number_item(sys::S_JOB_ID)
    }

    /// The job's user ID and group ID.
    pub fn job_owner(&self) -> Option<(u32, u32)> {
        self.get_number_item(sys::S_JOB_UID)
            .zip(self.get_number_item(sys::S_JOB_GID))
    }

    pub fn step_id(&self) -> Option<u32> {
        self.get_number_item(sys::S_JOB_STEPID)
    }

    /// This node's position in the step.
    pub fn node_id(&self) -> Option<u32> {
        self.get_number_item(sys::S_JOB_NODEID)
    }

    pub fn local_tasks(&self) -> Option<u32> {
        self.get_number_item(sys::S_JOB_LOCAL_TASK_COUNT)
    }

    /// From the step's environment, which its user controls.
    pub fn get_variable(&self, name: &str) -> Option<String> {
        let mut buffer = [0u8; 4096];
        let (name, length) = (to_c_string(name), buffer.len() as c_int);
        // SAFETY: the handle is live, the name ends in NUL and `length` is the buffer's.
        let status = unsafe {
            sys::spank_getenv(
                self.0,
                name.as_ptr(),
                buffer.as_mut_ptr().cast::<c_char>(),
                length,
            )
        };
        let value = CStr::from_bytes_until_nul(&buffer)
            .ok()
            .filter(|_| status == 0)?;
        Some(value.to_string_lossy().into_owned())
    }

    /// Reads a variable and keeps it from the step's tasks.
    pub fn take_variable(&self, name: &str) -> Option<String> {
        let value = self.get_variable(name)?;
        // SAFETY: the handle is live and the name ends in NUL.
        unsafe { sys::spank_unsetenv(self.0, to_c_string(name).as_ptr()) };
        Some(value)
    }

    pub fn set_variable(&self, name: &str, value: &str) {
        // SAFETY: the handle is live, and both strings end in NUL and are copied.
        unsafe {
            sys::spank_setenv(
                self.0,
                to_c_string(name).as_ptr(),
                to_c_string(value).as_ptr(),
                1,
            )
        };
    }

    /// Prologs and epilogs see it with `SPANK_` in front.
    pub fn set_for_scripts(&self, name: &str, value: &str) {
        // SAFETY: the handle is live, and both strings end in NUL and are copied.
        unsafe {
            sys::spank_job_control_setenv(
                self.0,
                to_c_string(name).as_ptr(),
                to_c_string(value).as_ptr(),
                1,
            )
        };
    }
}
