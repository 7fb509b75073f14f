//! What every NVML call on a GPU does first: handle checks, permission and timing.

use super::session::{current_attachment, read_job_id};
use super::{NvmlResult, ensure, timing};
use crate::node::read_user_namespace;
use crate::{Action, Call, Feature, Gpu, code};
use std::{process, thread};

/// An `nvmlDevice_t`: one byte each for the slot plus one, the MIG instance plus one, and the
/// generation of the handle.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Device(usize);

impl Device {
    pub fn from_slot(slot: usize) -> NvmlResult<Self> {
        let generation = current_attachment()?.handle_generation(slot);
        Ok(Self((slot + 1) | usize::from(generation) << 16))
    }

    pub fn with_instance(self, instance: u32) -> Self {
        Self(self.0 | (instance as usize + 1) << 8)
    }

    pub fn slot(self) -> usize {
        (self.0 & 0xff).wrapping_sub(1)
    }

    pub fn instance(self) -> Option<u32> {
        u32::from((self.0 >> 8) as u8).checked_sub(1)
    }

    /// A getter that MIG instances answer too.
    pub fn get_any<T>(self, name: &str, read: impl FnOnce(&Gpu) -> NvmlResult<T>) -> NvmlResult<T> {
        self.call(name, None, |gpu| read(gpu))
    }

    pub fn get<T>(self, name: &str, read: impl FnOnce(&Gpu) -> NvmlResult<T>) -> NvmlResult<T> {
        ensure(self.instance().is_none(), code::INVALID_ARGUMENT)?;
        self.get_any(name, read)
    }

    /// A getter that only boards with `feature` answer.
    pub fn get_feature<T>(
        self,
        feature: Feature,
        name: &str,
        read: impl FnOnce(&Gpu) -> NvmlResult<T>,
    ) -> NvmlResult<T> {
        self.get(name, |gpu| {
            ensure(gpu.board().supports(feature), code::NOT_SUPPORTED)?;
            read(gpu)
        })
    }

    pub fn set(
        self,
        name: &str,
        value: &[u32],
        write: impl FnOnce(&mut Gpu) -> NvmlResult,
    ) -> NvmlResult {
        let node = &current_attachment()?.node;
        // SAFETY: `geteuid` has no preconditions.
        let is_root = unsafe { libc::geteuid() } == 0;
        let allowed = node.permissive || is_root && read_user_namespace() == node.user_namespace;
        self.call(name, Some(value), |gpu| {
            ensure(self.instance().is_none(), code::INVALID_ARGUMENT)?;
            ensure(allowed, code::NO_PERMISSION)?;
            write(gpu)
        })
    }

    fn call<T>(
        self,
        name: &str,
        written: Option<&[u32]>,
        effect: impl FnOnce(&mut Gpu) -> NvmlResult<T>,
    ) -> NvmlResult<T> {
        let (session, slot) = (current_attachment()?, self.slot());
        ensure(
            session.gpus.iter().any(|gpu| gpu.0 == slot),
            code::INVALID_ARGUMENT,
        )?;
        ensure(
            session.handle_generation(slot) == (self.0 >> 16) as u8,
            code::INVALID_ARGUMENT,
        )?;
        timing::delay_call(&session.node, name, slot, written.is_some());
        let call = Call {
            slot,
            name,
            written,
            pid: process::id(),
            job: written.and_then(|_| read_job_id()),
        };
        session.sim.run_call(&call, execute_action, effect)
    }
}

/// Executes a fault's action; `Ok` means that the call continues.
pub fn execute_action(action: Action) -> NvmlResult {
    match action {
        Action::Fail(result) => return Err(result),
        Action::Delay(time) => thread::sleep(time),
        Action::Hang => loop {
            thread::park();
        },
        Action::Kill => {
            // SAFETY: `raise` has no preconditions.
            unsafe { libc::raise(libc::SIGKILL) };
        }
    }
    Ok(())
}
