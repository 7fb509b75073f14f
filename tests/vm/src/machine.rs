//! The emulator, and the connection to `vm-guest`.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{self, Command, Stdio};
use std::time::Duration;

use gpupower_sandbox::wait_for;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::protocol::{Message, READY_ID, Request};

/// Far above the usual boot time of under a minute, since the host may be busy.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(300);
const PAYLOAD_DISK_BYTES: u64 = 512 << 20;

/// With `norandmaps`, qemu reuses the code that it has translated for a program or library.
const KERNEL_ARGUMENTS: &str = "gpupower-vm root=PARTUUID=67707577-01 rw rootwait \
    console=ttyS0 mitigations=off norandmaps init_on_alloc=0 audit=0 no_timer_check \
    tsc=reliable loglevel=3 lsm=capability systemd.show_status=error TERM=dumb";

const QEMU_ARGUMENTS: &str = "-accel tcg -cpu Nehalem -smp 1 -m 2048 \
    -nodefaults -no-user-config -nic none -display none \
    -serial file:console.log -qmp unix:monitor.sock,server=on,wait=off \
    -drive if=none,id=system,format=raw,file=disk.raw,snapshot=on \
    -drive if=none,id=payload,format=raw,file=payload.tar,readonly=on \
    -device nvme,serial=vm -device nvme-ns,drive=system -device nvme-ns,drive=payload \
    -chardev socket,id=guest,path=guest.sock,server=on,wait=off \
    -device virtio-serial-pci -device virtserialport,chardev=guest";

#[derive(clap::Args)]
pub struct MachineSpec {
    /// Holds the sockets, the console log, and in payload/ the files to add to the guest
    #[arg(long)]
    pub work_directory: PathBuf,
    /// Pause the machine at the end, and resume it next time, instead of booting another
    #[arg(long)]
    pub keep: bool,
}

pub struct Machine {
    spec: MachineSpec,
    guest: RefCell<BufReader<UnixStream>>,
    last_request_id: Cell<u64>,
    pub(crate) was_resumed: bool,
}

impl Machine {
    /// Resumes the machine that an earlier run has kept, or else boots one.
    pub fn start(spec: MachineSpec) -> Self {
        spec.pack_payload();
        let was_resumed = spec.send_monitor_command("cont");
        if !was_resumed {
            spec.spawn_qemu();
        }
        let socket_path = spec.work_directory.join("guest.sock");
        let guest = wait_for("qemu to listen", 60, || {
            UnixStream::connect(&socket_path).ok()
        });
        guest.set_read_timeout(Some(RESPONSE_TIMEOUT)).unwrap();
        Self {
            spec,
            guest: RefCell::new(BufReader::new(guest)),
            // A kept machine may still answer the requests of an earlier process.
            last_request_id: Cell::new(u64::from(process::id()) << 32),
            was_resumed,
        }
    }

    pub(crate) fn wait_until_guest_started(&self) {
        self.receive_response(READY_ID, "the boot");
    }

    /// Sends `request` without waiting for its response, and returns its ID.
    pub(crate) fn send_request(&self, request: &Request) -> u64 {
        let id = self.last_request_id.get() + 1;
        self.last_request_id.set(id);
        let line = format!("{}\n", json!(Message { id, body: request }));
        let written = self.guest.borrow_mut().get_mut().write_all(line.as_bytes());
        written.expect("the connection to the guest is closed");
        id
    }

    pub(crate) fn call<Response: DeserializeOwned>(&self, request: &Request) -> Response {
        let body = self.receive_response(self.send_request(request), &format!("{request:?}"));
        serde_json::from_value(body).expect("vm-guest is of another build; stop the kept machine")
    }

    fn receive_response(&self, id: u64, description: &str) -> Value {
        let mut guest = self.guest.borrow_mut();
        let lines = (&mut *guest).lines().map_while(Result::ok);
        let mut messages = lines.filter_map(|line| serde_json::from_str(&line).ok());
        let response: Option<Message<Value>> =
            messages.find(|message: &Message<_>| message.id == id);
        let Some(response) = response else {
            // Later requests then fail at once, instead of after another timeout.
            let _ = guest.get_ref().shutdown(Shutdown::Both);
            panic!("{description}: qemu exited, or no response within {RESPONSE_TIMEOUT:?}");
        };
        response.body
    }

    pub(crate) fn read_console(&self) -> String {
        let bytes = fs::read(self.spec.work_directory.join("console.log")).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for Machine {
    fn drop(&mut self) {
        let command = if self.spec.keep { "stop" } else { "quit" };
        self.spec.send_monitor_command(command);
    }
}

impl MachineSpec {
    /// Returns false if no machine is running.
    pub fn send_monitor_command(&self, command: &str) -> bool {
        let Ok(mut monitor) = UnixStream::connect(self.work_directory.join("monitor.sock")) else {
            return false;
        };
        let commands = ["qmp_capabilities", command].map(|name| json!({ "execute": name }));
        let written = monitor.write_all(format!("{}{}", commands[0], commands[1]).as_bytes());
        // qemu drops the commands of a client that has disconnected.
        let lines = BufReader::new(monitor).lines().map_while(Result::ok);
        let mut replies = lines.filter(|line| line.contains(r#""return""#));
        written.is_ok() && replies.nth(1).is_some()
    }

    /// Rewrites the archive in place, since a kept machine has it open as a disk.
    fn pack_payload(&self) {
        let archive = File::create(self.work_directory.join("payload.tar"));
        let archive = archive.expect("cannot create payload.tar");
        let status = Command::new("tar")
            .args("-c --owner=0 --group=0 --mode=a+rX,go-w -C payload .".split(' '))
            .current_dir(&self.work_directory)
            .stdout(archive.try_clone().unwrap())
            .status();
        assert!(status.is_ok_and(|status| status.success()), "tar failed");
        archive.set_len(PAYLOAD_DISK_BYTES).unwrap();
    }

    fn spawn_qemu(&self) {
        let image_directory = build_image();
        let disk_link = self.work_directory.join("disk.raw");
        let _ = fs::remove_file(&disk_link);
        // A link, since a path in a -drive option would need escaping.
        std::os::unix::fs::symlink(image_directory.join("disk.raw"), disk_link).unwrap();
        // Unless it is kept, qemu ends with this process, even if that is killed.
        let parent_death_signal = if self.keep { "clear" } else { "KILL" };
        #[expect(clippy::zombie_processes, reason = "qemu may outlive this process")]
        Command::new("setpriv")
            .args(["--pdeathsig", parent_death_signal, "qemu-system-x86_64"])
            .args(QEMU_ARGUMENTS.split_whitespace())
            .args(["-append", KERNEL_ARGUMENTS, "-kernel"])
            .arg(image_directory.join("kernel"))
            .current_dir(&self.work_directory)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(self.work_directory.join("qemu.log")).unwrap())
            .spawn()
            .expect("cannot start qemu");
    }
}

/// Returns the directory of the disk and the kernel, which are built only if they are outdated.
fn build_image() -> PathBuf {
    let output = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/image.sh")).output();
    let output = output.expect("cannot start image.sh");
    let log = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "image.sh failed:\n{log}");
    String::from_utf8_lossy(&output.stdout).trim_end().into()
}
