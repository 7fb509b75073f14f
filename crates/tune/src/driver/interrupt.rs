//! Interruption by SIGINT, SIGTERM or SIGHUP.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::error::TuneError;

#[derive(Clone)]
pub(super) struct InterruptFlag(Arc<AtomicBool>);

impl InterruptFlag {
    pub fn register_handlers() -> Result<Self, TuneError> {
        let flag = Arc::<AtomicBool>::default();
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, Arc::clone(&flag))
                .map_err(TuneError::SignalHandler)?;
        }
        Ok(Self(flag))
    }

    pub fn set(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
