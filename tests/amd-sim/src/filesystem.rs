//! The FUSE file system: one flat directory whose files are named by their inode numbers.

use std::ffi::OsStr;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, thread};

use fuser::{
    BackgroundSession, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, InitFlags, KernelConfig, LockOwner, MountOption, OpenAccMode, OpenFlags,
    ReplyAttr, ReplyData, ReplyEntry, ReplyOpen, ReplyWrite, Request, SessionACL, WriteFlags,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use nvml_sim::{Action, AmdFamily, Call, Gpu, Sim, code};

use crate::attribute::{
    ATTRIBUTES, Attribute, Role, get_family, list_arguments, read_attribute, write_attribute,
};

/// Names and modes never change.
const CACHE_TIME: Duration = Duration::from_secs(86_400);
const FIRST_INODE: usize = 2;
/// A call that hangs occupies one thread.
const THREAD_COUNT: usize = 8;
const HANG_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Serves the attributes of `sim` in `directory` until the result is dropped. It needs root.
pub fn mount_attributes(sim: &Sim, directory: &Path) -> BackgroundSession {
    let mut config = Config::default();
    config.mount_options = vec![MountOption::DefaultPermissions];
    (config.acl, config.n_threads) = (SessionACL::All, Some(THREAD_COUNT));
    fs::create_dir_all(directory)
        .and_then(|()| fuser::spawn_mount(AttributeFiles(sim.clone()), directory, &config))
        .unwrap_or_else(|error| panic!("cannot mount FUSE on {}: {error}", directory.display()))
}

pub fn get_file_name(slot: usize, attribute: Attribute) -> String {
    let index = ATTRIBUTES.iter().position(|row| row.0 == attribute);
    (FIRST_INODE + slot * ATTRIBUTES.len() + index.expect("a listed attribute")).to_string()
}

/// The GPU's slot and the attribute's index. `None` for the directory.
fn split_inode(inode: INodeNo) -> Option<(usize, usize)> {
    let number = (inode.0 as usize).checked_sub(FIRST_INODE)?;
    Some((number / ATTRIBUTES.len(), number % ATTRIBUTES.len()))
}

fn describe_inode(inode: INodeNo) -> FileAttr {
    let (kind, perm) = match split_inode(inode) {
        None => (FileType::Directory, 0o755),
        Some((_, index)) if ATTRIBUTES[index].2.is_some() => (FileType::RegularFile, 0o644),
        Some(_) => (FileType::RegularFile, 0o444),
    };
    FileAttr {
        ino: inode,
        size: 4096,
        blocks: 0,
        atime: UNIX_EPOCH,
        mtime: UNIX_EPOCH,
        ctime: UNIX_EPOCH,
        crtime: UNIX_EPOCH,
        kind,
        perm,
        nlink: 1,
        uid: 0,
        gid: 0,
        rdev: 0,
        blksize: 4096,
        flags: 0,
    }
}

fn to_errno(result: u32) -> Errno {
    match result {
        code::INVALID_ARGUMENT => Errno::EINVAL,
        code::NO_PERMISSION => Errno::EACCES,
        code::NOT_SUPPORTED => Errno::EOPNOTSUPP,
        code::GPU_IS_LOST => Errno::ENODEV,
        code::TIMEOUT => Errno::EBUSY,
        _ => Errno::EIO,
    }
}

/// FUSE identifies the calling thread.
fn find_process_id(thread_id: u32) -> Option<u32> {
    let status = fs::read_to_string(format!("/proc/{thread_id}/status")).ok()?;
    status
        .split_once("\nTgid:\t")?
        .1
        .lines()
        .next()?
        .parse()
        .ok()
}

struct AttributeFiles(Sim);

impl AttributeFiles {
    /// As in the kernel, a hung call cannot be killed. It ends when the faults are cleared.
    fn execute_action(&self, call: &Call, action: Action) -> Result<(), u32> {
        match action {
            Action::Fail(result) => return Err(result),
            Action::Delay(time) => thread::sleep(time),
            Action::Hang => {
                while !self.0.edit_slot(call.slot, |gpu| gpu.faults.is_empty()) {
                    thread::sleep(HANG_POLL_INTERVAL);
                }
            }
            Action::Kill => drop(kill(Pid::from_raw(call.pid as i32), Signal::SIGKILL)),
        }
        matches!(action, Action::Delay(_))
            .then_some(())
            .ok_or(code::UNKNOWN)
    }

    fn run_call<T>(
        &self,
        call: &Call,
        effect: impl FnOnce(&mut Gpu, &Role) -> Result<T, u32>,
    ) -> Result<T, u32> {
        let run_effect = |gpu: &mut Gpu| match (get_family(gpu), call.slot % 2) {
            (AmdFamily::Mi250, 0) => self.0.edit_slot(call.slot + 1, |secondary| {
                let result = effect(gpu, &Role::Primary(secondary.clone().into()));
                secondary.limit_mw = gpu.limit_mw;
                result
            }),
            (AmdFamily::Mi250, _) => effect(gpu, &Role::Secondary),
            _ => effect(gpu, &Role::Single),
        };
        (self.0).run_call(call, |action| self.execute_action(call, action), run_effect)
    }
}

impl Filesystem for AttributeFiles {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        // `O_TRUNC` then reaches `open`, which ignores it as sysfs does.
        let result = config.add_capabilities(InitFlags::FUSE_ATOMIC_O_TRUNC);
        result.map_err(|_| std::io::ErrorKind::Unsupported.into())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match name.to_str().and_then(|name| name.parse().ok()) {
            Some(inode) => reply.entry(&CACHE_TIME, &describe_inode(INodeNo(inode)), Generation(0)),
            None => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&CACHE_TIME, &describe_inode(inode));
    }

    /// sysfs does not let even root write a read-only attribute.
    fn open(&self, _: &Request, inode: INodeNo, flags: OpenFlags, _: bool, reply: ReplyOpen) {
        if flags.acc_mode() != OpenAccMode::O_RDONLY && describe_inode(inode).perm == 0o444 {
            return reply.error(Errno::EACCES);
        }
        reply.opened(
            FileHandle(0),
            FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_NOFLUSH,
        );
    }

    fn read(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (slot, index) = split_inode(inode).expect("a file");
        let (attribute, name, _) = ATTRIBUTES[index];
        let call = Call {
            slot,
            name,
            written: None,
            pid: request.pid(),
            job: None,
        };
        match self.run_call(&call, |gpu, role| Ok(read_attribute(attribute, gpu, role))) {
            Ok(content) => {
                let remainder = content.get(offset as usize..).unwrap_or_default();
                reply.data(&remainder[..remainder.len().min(size as usize)]);
            }
            Err(result) => reply.error(to_errno(result)),
        }
    }

    fn write(
        &self,
        request: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let (slot, index) = split_inode(inode).expect("a file");
        let (attribute, _, name) = ATTRIBUTES[index];
        let text = String::from_utf8_lossy(data);
        let pid = find_process_id(request.pid()).unwrap_or(request.pid());
        (self.0.log_session(&pid.to_string(), pid, None)).expect("the session log");
        let call = Call {
            slot,
            name: name.expect("a writable attribute"),
            written: Some(&list_arguments(attribute, text.trim())),
            pid,
            job: None,
        };
        match self.run_call(&call, |gpu, role| {
            write_attribute(attribute, gpu, role, text.trim())
        }) {
            Ok(()) | Err(code::SUCCESS) => reply.written(data.len() as u32),
            Err(result) => reply.error(to_errno(result)),
        }
    }
}
