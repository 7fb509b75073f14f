//! The C interface. Callers keep NVML's contract: a pointer is null or valid for its type and size.
#![allow(unsafe_code, non_snake_case)]

use crate::code;
use std::ffi::{c_char, c_uint};

type NvmlResult<T = ()> = Result<T, u32>;

/// Exports functions whose bodies return an [`NvmlResult`].
macro_rules! export {
    ($(fn $name:ident($($arg:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($arg: $type),*) -> u32 {
            let body = move || -> $crate::ffi::NvmlResult { $body };
            body().err().unwrap_or($crate::code::SUCCESS)
        }
    )*};
}

mod call;
mod gpm;
mod identity;
mod readings;
mod session;
mod settings;
mod timing;
mod wpps;

/// A pointer through which the caller expects a result.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn write(&self, value: T) -> NvmlResult {
        self.write_all(&[value])
    }

    /// The caller must have provided capacity for `values`.
    fn write_all(&self, values: &[T]) -> NvmlResult {
        if self.0.is_null() {
            return Err(code::INVALID_ARGUMENT);
        }
        // SAFETY: not null, and by NVML's contract valid for that many plain values.
        unsafe {
            self.0
                .copy_from_nonoverlapping(values.as_ptr(), values.len())
        };
        Ok(())
    }
}

impl Out<c_char> {
    fn write_text(&self, text: &str, capacity: c_uint) -> NvmlResult {
        if text.len() >= capacity as usize {
            return Err(code::INSUFFICIENT_SIZE);
        }
        let chars: Vec<_> = text.bytes().chain([0]).map(|byte| byte as c_char).collect();
        self.write_all(&chars)
    }
}

/// A pointer to a value that the caller filled in and that the call may change.
type InOut<'a, T> = Option<&'a mut T>;

fn required<T>(argument: Option<T>) -> NvmlResult<T> {
    argument.ok_or(code::INVALID_ARGUMENT)
}

fn ensure(condition: bool, error_code: u32) -> NvmlResult {
    if condition { Ok(()) } else { Err(error_code) }
}

/// The version word of a first-version struct.
fn version_word<T>() -> u32 {
    size_of::<T>() as u32 | 1 << 24
}

fn check_version<T>(word: u32) -> NvmlResult {
    ensure(word == version_word::<T>(), code::ARGUMENT_VERSION_MISMATCH)
}
