//! The symbols that Slurm looks up. Each one guards against panics and routes by context.
#![allow(unsafe_code, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::panic::{AssertUnwindSafe, catch_unwind};

use gpupower_protocol::Request;

use crate::ffi::{self, Context, Spank, sys};
use crate::{arguments, client, job_script, remote, slurmd};

#[unsafe(no_mangle)]
pub static plugin_name: [u8; 9] = *b"gpupower\0";
#[unsafe(no_mangle)]
pub static plugin_type: [u8; 6] = *b"spank\0";
#[unsafe(no_mangle)]
pub static plugin_version: c_uint = sys::SLURM_VERSION_NUMBER;
#[unsafe(no_mangle)]
pub static spank_plugin_version: c_uint = 1;

/// Up to 24.11 only a negative value counts as failure.
const FAILURE: c_int = -1;

/// A panic counts as success: failure would stop a plain job or drain the node.
fn catch_panic(body: impl FnOnce() -> bool) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(false) => FAILURE,
        Ok(true) => 0,
        Err(_) => {
            ffi::log_error("internal error; continuing without the plugin");
            0
        }
    }
}

/// `$body` says whether it succeeded.
macro_rules! callback {
    ($name:ident, $body:expr) => {
        /// # Safety
        /// Slurm calls this with a live handle and `count` strings in `arguments`.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name(
            handle: sys::spank_t,
            count: c_int,
            arguments: *mut *mut c_char,
        ) -> c_int {
            catch_panic(|| {
                let get_argument = |index| {
                    // SAFETY: the index is below `count`, and Slurm's strings end in NUL.
                    unsafe { CStr::from_ptr(*arguments.offset(index)) }.to_bytes()
                };
                arguments::store_arguments((0..count as isize).map(get_argument));
                let body: fn(&Spank) -> bool = $body;
                // SAFETY: the handle is this call's, and is dropped before the call returns.
                body(&unsafe { Spank::new(handle) })
            })
        }
    };
}

unsafe extern "C" fn on_option(_: c_int, value: *const c_char, is_remote: c_int) -> c_int {
    catch_panic(|| {
        // SAFETY: Slurm passes a string that ends in NUL, or null.
        let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) }.to_string_lossy());
        let value = value.unwrap_or_default().into_owned();
        if is_remote == 0 {
            return client::handle_option(value);
        }
        remote::store_option(value);
        true
    })
}

const USAGE: &CStr =
    c"[gpupower] GPU power profile, such as MAX-Q-Training; \"list\" shows the choices";

fn run_if_remote(spank: &Spank, body: fn(&Spank)) -> bool {
    if ffi::get_context() == Context::Remote {
        body(spank);
    }
    true
}

callback!(slurm_spank_init, |spank| {
    match ffi::get_context() {
        Context::Slurmd => slurmd::start_agent(),
        Context::Allocator | Context::Local => client::init(),
        Context::Remote => remote::init_step(spank),
        Context::Other => {}
    }
    // Not a static `spank_options` table: sbatch ignores that, and prologs are misled by it.
    if ffi::get_context() != Context::Slurmd {
        spank.register(
            c"power-profile",
            c"NAME[,KEY=VALUE]",
            USAGE,
            Some(on_option),
        );
    }
    true
});
callback!(slurm_spank_init_post_opt, |spank| {
    if matches!(ffi::get_context(), Context::Allocator | Context::Local) {
        client::finish_options(spank);
    }
    run_if_remote(spank, remote::start_step)
});
callback!(slurm_spank_user_init, |spank| run_if_remote(
    spank,
    remote::print_lines
));
callback!(slurm_spank_task_init, |spank| run_if_remote(
    spank,
    remote::stop_refused_task
));
callback!(slurm_spank_task_post_fork, |spank| run_if_remote(
    spank,
    remote::handle_task_fork
));
callback!(slurm_spank_task_exit, |spank| run_if_remote(
    spank,
    remote::handle_task_exit
));
callback!(slurm_spank_exit, |spank| run_if_remote(
    spank,
    remote::finish_step
));
callback!(slurm_spank_job_prolog, |_| job_script::run_hook(
    &Request::Prolog
));
callback!(slurm_spank_job_epilog, |_| job_script::run_hook(
    &Request::Epilog
));
