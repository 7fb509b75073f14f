//! Runs inside the virtual machine: creates the simulated GPUs, and serves the host's requests.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use clap::Parser;
use gpupower_vm::protocol::{CommandResult, Message, READY_ID, Request};
use nix::sys::stat::{Mode, SFlag, makedev, mknod, umask};
use nix::unistd::User;
use nvml_sim::{NodeSpec, Sim};
use serde_json::{Value, json};

const GPU_COUNT: usize = 4;
const NVIDIA_MAJOR: u64 = 195;
const PORT_PATH: &str = "/dev/vport0p1";

#[derive(Parser)]
enum Action {
    CreateGpus,
    Serve,
}

fn main() {
    let kernel_arguments = fs::read_to_string("/proc/cmdline").unwrap_or_default();
    assert!(
        kernel_arguments.contains("gpupower-vm"),
        "vm-guest runs only in the tests' virtual machine"
    );
    match Action::parse() {
        Action::CreateGpus => create_gpus(),
        Action::Serve => serve_requests(),
    }
}

/// No driver is behind the device files: opening one gives ENXIO, or EPERM under a device filter.
fn create_gpus() {
    Sim::create(Sim::from_env().dir(), &NodeSpec::new("H100", GPU_COUNT));
    umask(Mode::empty());
    for minor in 0..GPU_COUNT as u64 {
        let (path, mode) = (format!("/dev/nvidia{minor}"), Mode::from_bits_retain(0o666));
        let device = makedev(NVIDIA_MAJOR, minor);
        mknod(path.as_str(), SFlag::S_IFCHR, mode, device).expect("mknod failed");
    }
}

fn serve_requests() {
    let port = File::options().read(true).write(true).open(PORT_PATH);
    let port = port.expect("cannot open the serial port");
    let writer = Mutex::new(&port);
    let send_response = |id, body: Value| {
        // The first newline ends a line that a reboot has truncated.
        let line = format!("\n{}\n", json!(Message { id, body }));
        let written = writer.lock().unwrap().write_all(line.as_bytes());
        written.expect("cannot write to the serial port");
    };
    send_response(READY_ID, Value::Null);
    thread::scope(|scope| {
        loop {
            for line in BufReader::new(&port).lines().map_while(Result::ok) {
                if let Ok(Message { id, body }) = serde_json::from_str(&line) {
                    // In a thread, so that the logs can be read while a command hangs.
                    scope.spawn(move || send_response(id, handle_request(body)));
                }
            }
            // The port reads as end of file while the host is disconnected.
            thread::sleep(Duration::from_millis(100));
        }
    })
}

fn handle_request(request: Request) -> Value {
    match request {
        Request::Run { user, line } => json!(run_command(&user, &line)),
        Request::ReadFile { path } => json!(fs::read_to_string(path).ok()),
        Request::WriteFile { path, text } => {
            let directory = Path::new(&path).parent().expect("path has no parent");
            let written = fs::create_dir_all(directory).and_then(|()| fs::write(&path, text));
            json!(written.unwrap_or_else(|error| panic!("cannot write {path}: {error}")))
        }
        Request::ReadGpus => json!(Sim::from_env().gpus()),
        Request::TakeGpuWrites => {
            let sim = Sim::from_env();
            let writes = sim.writes();
            sim.clear_logs();
            json!(writes)
        }
    }
}

fn run_command(user_name: &str, line: &str) -> CommandResult {
    let user = User::from_name(user_name).ok().flatten();
    let user = user.expect("unknown user");
    let output = Command::new("/bin/bash")
        .args(["--norc", "-c", line])
        .uid(user.uid.as_raw())
        .gid(user.gid.as_raw())
        .current_dir(&user.dir)
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin")
        .env("HOME", &user.dir)
        .env("USER", user_name)
        .output()
        .expect("cannot start bash");
    CommandResult {
        status: output.status.code(),
        stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
        stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
    }
}
