//! The options of the sbatch, salloc or srun that loaded the plugin, as Slurm parsed them from the
//! command line, the environment and `#SBATCH` lines.
//!
//! SPANK has no call for this. Each of the three programs exports its options as `opt`, and
//! libslurm has the accessors that cli_filter plugins use. `opt` stays opaque here.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr::NonNull;

type Accessor<T> = unsafe extern "C" fn(options: *mut c_void, name: *const c_char) -> T;

pub struct HostOptions {
    options: NonNull<c_void>,
    is_set: Accessor<bool>,
    get: Accessor<*const c_char>,
}

fn find_symbol(name: &CStr) -> Option<NonNull<c_void>> {
    // SAFETY: `name` ends in NUL.
    NonNull::new(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) })
}

impl HostOptions {
    /// Valid from `slurm_spank_init_post_opt`. The symbols are resolved at run time because
    /// slurmd and slurmstepd load the same library and lack `opt`.
    pub fn find() -> Option<Self> {
        let is_set = find_symbol(c"slurm_option_isset")?;
        let get = find_symbol(c"slurm_option_get")?;
        Some(Self {
            options: find_symbol(c"opt")?,
            // SAFETY: this is its signature in Slurm's common/slurm_opt.h, from 22.05 to 26.11.
            is_set: unsafe { std::mem::transmute::<NonNull<c_void>, Accessor<bool>>(is_set) },
            // SAFETY: as above.
            get: unsafe { std::mem::transmute::<NonNull<c_void>, Accessor<*const c_char>>(get) },
        })
    }

    /// `name` is a long option without its dashes.
    pub fn is_set(&self, name: &CStr) -> bool {
        // SAFETY: `options` is the host's `slurm_opt_t`, and an unknown name gives false.
        unsafe { (self.is_set)(self.options.as_ptr(), name.as_ptr()) }
    }

    /// Slurm allocates the string, which is left for the client's exit to free.
    pub fn get_value(&self, name: &CStr) -> Option<String> {
        // SAFETY: `options` is the host's `slurm_opt_t`. The result is null or ends in NUL.
        let value = unsafe {
            let value = (self.get)(self.options.as_ptr(), name.as_ptr());
            CStr::from_ptr(value.as_ref()?)
        };
        Some(value.to_string_lossy().into_owned())
    }
}
