//! Faults that a test injects into NVML calls.

use serde::{Deserialize, Serialize};
use std::time::Duration;

/// NVML's return codes.
pub mod code {
    pub use nvml_wrapper_sys::bindings::{
        nvmlReturn_enum_NVML_ERROR_ARGUMENT_VERSION_MISMATCH as ARGUMENT_VERSION_MISMATCH,
        nvmlReturn_enum_NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED,
        nvmlReturn_enum_NVML_ERROR_FUNCTION_NOT_FOUND as FUNCTION_NOT_FOUND,
        nvmlReturn_enum_NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST,
        nvmlReturn_enum_NVML_ERROR_INSUFFICIENT_SIZE as INSUFFICIENT_SIZE,
        nvmlReturn_enum_NVML_ERROR_INVALID_ARGUMENT as INVALID_ARGUMENT,
        nvmlReturn_enum_NVML_ERROR_LIB_RM_VERSION_MISMATCH as LIB_RM_VERSION_MISMATCH,
        nvmlReturn_enum_NVML_ERROR_NO_PERMISSION as NO_PERMISSION,
        nvmlReturn_enum_NVML_ERROR_NOT_FOUND as NOT_FOUND,
        nvmlReturn_enum_NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED,
        nvmlReturn_enum_NVML_ERROR_TIMEOUT as TIMEOUT,
        nvmlReturn_enum_NVML_ERROR_UNINITIALIZED as UNINITIALIZED,
        nvmlReturn_enum_NVML_ERROR_UNKNOWN as UNKNOWN, nvmlReturn_enum_NVML_SUCCESS as SUCCESS,
    };
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Calls {
    /// Every call on the GPU, looking up its handle included.
    Any,
    Setters,
    /// One function. The `nvml` or `nvmlDevice` prefix and a `_v2` suffix may be left out.
    Named(String),
}

impl From<&str> for Calls {
    fn from(name: &str) -> Self {
        let name = name.trim_start_matches("nvml").trim_start_matches("Device");
        Self::Named(name.split('_').next().unwrap_or(name).into())
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Returns this code. With `SUCCESS`, a setter reports success and has no effect.
    Fail(u32),
    /// Never returns.
    Hang,
    Delay(Duration),
    /// Ends the calling process with SIGKILL.
    Kill,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub calls: Calls,
    pub action: Action,
    /// Whether the call takes effect first.
    pub after_effect: bool,
    /// The number of matching calls that still succeed first.
    pub skip: u32,
    /// How often it fires; unlimited if `None`.
    pub times: Option<u32>,
    /// How often it has fired.
    pub fired: u32,
}

impl Fault {
    pub fn new(calls: impl Into<Calls>, action: Action) -> Self {
        Self {
            calls: calls.into(),
            action,
            after_effect: false,
            skip: 0,
            times: None,
            fired: 0,
        }
    }

    pub fn fail(calls: impl Into<Calls>, code: u32) -> Self {
        Self::new(calls, Action::Fail(code))
    }

    pub fn hang(calls: impl Into<Calls>) -> Self {
        Self::new(calls, Action::Hang)
    }

    pub fn delay(calls: impl Into<Calls>, time: Duration) -> Self {
        Self::new(calls, Action::Delay(time))
    }

    pub fn kill(calls: impl Into<Calls>) -> Self {
        Self::new(calls, Action::Kill)
    }

    pub fn after_effect(self) -> Self {
        Self {
            after_effect: true,
            ..self
        }
    }

    pub fn skip(self, skip: u32) -> Self {
        Self { skip, ..self }
    }

    pub fn times(self, times: u32) -> Self {
        Self {
            times: Some(times),
            ..self
        }
    }

    /// Counts a call against this fault and returns whether it fires.
    pub(crate) fn record_call(&mut self, call: &str, setter: bool) -> bool {
        let matches = match &self.calls {
            Calls::Any => true,
            Calls::Setters => setter,
            Calls::Named(name) => name == call,
        };
        if !matches || self.times.is_some_and(|times| self.fired >= times) {
            return false;
        }
        if self.skip > 0 {
            self.skip -= 1;
            return false;
        }
        self.fired += 1;
        true
    }
}
