//! A process's attachment to the node, from `nvmlInit` to `nvmlShutdown`.

use super::{NvmlResult, Out, call, timing};
use crate::{Client, Gpu, Node, Sim, code, filter};
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{env, process, thread};

pub struct Attachment {
    pub sim: Sim,
    pub node: Node,
    /// Slot and state at the time of attaching, in index order.
    pub gpus: Vec<(usize, Gpu)>,
    /// By slot. A handle is valid only with its GPU's current generation.
    handle_generations: [AtomicU8; 256],
    _clients: Vec<Client>,
}

impl Attachment {
    pub fn handle_generation(&self, slot: usize) -> u8 {
        self.handle_generations[slot].load(Ordering::Relaxed)
    }

    pub fn invalidate_handles(&self, slot: usize) {
        self.handle_generations[slot].fetch_add(1, Ordering::Relaxed);
    }
}

/// One entry per `nvmlInit` not yet matched by an `nvmlShutdown`.
static ATTACHMENTS: Mutex<Vec<Arc<Attachment>>> = Mutex::new(Vec::new());

fn lock_attachments() -> MutexGuard<'static, Vec<Arc<Attachment>>> {
    ATTACHMENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn current_attachment() -> NvmlResult<Arc<Attachment>> {
    lock_attachments()
        .last()
        .cloned()
        .ok_or(code::UNINITIALIZED)
}

pub fn read_job_id() -> Option<String> {
    env::var("SLURM_JOB_ID").ok()
}

fn init() -> NvmlResult {
    let sim = find_sim_in_library_directory()
        .filter(Sim::exists)
        .unwrap_or_else(Sim::from_env);
    if sim
        .log_session("self", process::id(), read_job_id())
        .is_err()
        || sim.is_amd()
    {
        return Err(code::DRIVER_NOT_LOADED);
    }

    let node = sim.node();
    node.init_fault.map_or(Ok(()), call::execute_action)?;
    timing::delay_call(&node, "Init", 0, false);
    let (mut gpus, mut clients) = (Vec::new(), Vec::new());
    for &slot in &node.slots {
        let gpu = sim.update(slot, |gpu| gpu.clone()).or(Err(code::UNKNOWN))?;
        if gpu.hidden || filter::is_denied(gpu.minor) {
            continue;
        }
        if !gpu.persistence && !sim.slot_has_clients(slot).or(Err(code::UNKNOWN))? {
            thread::sleep(Duration::from_millis(gpu.driver_model.cold_init_ms));
        }
        clients.push(sim.attach_slot(slot).or(Err(code::UNKNOWN))?);
        gpus.push((slot, gpu));
    }
    lock_attachments().push(Arc::new(Attachment {
        sim,
        node,
        gpus,
        handle_generations: [const { AtomicU8::new(0) }; 256],
        _clients: clients,
    }));
    Ok(())
}

fn find_sim_in_library_directory() -> Option<Sim> {
    // SAFETY: `Dl_info` is plain data; `dladdr` fills it with a name that lives as long as we do.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        let found = libc::dladdr((&raw const ATTACHMENTS).cast(), &mut info) != 0;
        (found && !info.dli_fname.is_null()).then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(name.to_bytes()))
        .parent()
        .map(Sim::open)
}

export! {
    fn nvmlInit_v2() { init() }

    fn nvmlInitWithFlags(_flags: c_uint) { init() }

    fn nvmlShutdown() { lock_attachments().pop().map(drop).ok_or(code::UNINITIALIZED) }

    fn nvmlSystemGetDriverVersion(version: Out<c_char>, capacity: c_uint) {
        version.write_text(&current_attachment()?.node.driver, capacity)
    }

    fn nvmlSystemGetNVMLVersion(version: Out<c_char>, capacity: c_uint) {
        let node = &current_attachment()?.node;
        version.write_text(&format!("{}.{}", cuda_major(node), node.driver), capacity)
    }

    fn nvmlSystemGetCudaDriverVersion_v2(version: Out<c_int>) {
        version.write(cuda_major(&current_attachment()?.node) * 1000)
    }
}

fn cuda_major(node: &Node) -> c_int {
    if node.driver_at_least(&[580]) { 13 } else { 12 }
}

#[unsafe(no_mangle)]
extern "C" fn nvmlErrorString(result: u32) -> *const c_char {
    let text = match result {
        code::SUCCESS => c"Success",
        code::UNINITIALIZED => c"Uninitialized",
        code::INVALID_ARGUMENT => c"Invalid Argument",
        code::NOT_SUPPORTED => c"Not Supported",
        code::NO_PERMISSION => c"Insufficient Permissions",
        code::NOT_FOUND => c"Not Found",
        code::INSUFFICIENT_SIZE => c"Insufficient Size",
        code::DRIVER_NOT_LOADED => c"Driver Not Loaded",
        code::TIMEOUT => c"Timeout",
        code::FUNCTION_NOT_FOUND => c"Function Not Found",
        code::GPU_IS_LOST => c"GPU is lost",
        code::LIB_RM_VERSION_MISMATCH => c"Driver/library version mismatch",
        code::ARGUMENT_VERSION_MISMATCH => c"Argument version mismatch",
        _ => c"Unknown Error",
    };
    text.as_ptr()
}
