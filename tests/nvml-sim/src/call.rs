//! The path of every driver call on a GPU, for either vendor: faults, the effect and the write log.

use crate::driver::now_ms;
use crate::sim::{SESSIONS, WRITES};
use crate::{Action, Gpu, Session, Sim, Write, code, store};
use std::fs;

/// One call on the GPU in `slot`. Errors are NVML's codes.
pub struct Call<'a> {
    pub slot: usize,
    pub name: &'a str,
    /// A setter's arguments.
    pub written: Option<&'a [u32]>,
    pub pid: u32,
    pub job: Option<String>,
}

impl Sim {
    /// `execute_action` carries out a fault, and returns `Ok` if the call continues.
    pub fn run_call<T>(
        &self,
        call: &Call,
        execute_action: impl Fn(Action) -> Result<(), u32>,
        effect: impl FnOnce(&mut Gpu) -> Result<T, u32>,
    ) -> Result<T, u32> {
        let log = |gpu: &Gpu, result: u32| {
            let Some(value) = call.written else { return };
            let write = Write {
                minor: gpu.minor,
                call: call.name.into(),
                value: value.into(),
                pid: call.pid,
                result,
                job: call.job.clone(),
                time_ms: now_ms(),
            };
            // A test that relies on the log must not pass because an entry is missing.
            store::append(&self.dir().join(WRITES), &write).expect("the write log");
        };
        let find_fault = |gpu: &mut Gpu| {
            let fault = gpu.faults.iter_mut().find_map(|injected| {
                let fires = injected.record_call(call.name, call.written.is_some());
                fires.then_some((injected.action, injected.after_effect))
            });
            match fault {
                Some((Action::Fail(result), false)) => log(gpu, result),
                Some((Action::Hang | Action::Kill, false)) => log(gpu, code::UNKNOWN),
                _ => {}
            }
            fault
        };
        let fault = self.update(call.slot, find_fault).or(Err(code::UNKNOWN))?;
        // Faults act while no lock is held, so that a hang blocks no other process.
        if let Some((action, false)) = fault {
            execute_action(action)?;
        }
        let apply_effect = |gpu: &mut Gpu| {
            let result = if gpu.lost {
                Err(code::GPU_IS_LOST)
            } else {
                effect(gpu)
            };
            match fault {
                Some((Action::Fail(result), true)) => log(gpu, result),
                _ => log(gpu, *result.as_ref().err().unwrap_or(&code::SUCCESS)),
            }
            result
        };
        let result = self
            .update(call.slot, apply_effect)
            .or(Err(code::UNKNOWN))?;
        if let Some((action, true)) = fault {
            execute_action(action)?;
        }
        result
    }

    /// Records that the process `pid` uses the driver. `process` is its directory in /proc.
    pub fn log_session(&self, process: &str, pid: u32, job: Option<String>) -> std::io::Result<()> {
        let command = fs::read(format!("/proc/{process}/cmdline")).unwrap_or_default();
        let argv = String::from_utf8_lossy(&command)
            .split_terminator('\0')
            .map(Into::into)
            .collect();
        store::append(&self.dir().join(SESSIONS), &Session { pid, argv, job })
    }
}
