//! The guest as a Slurm node: commands, configuration, jobs and GPUs.

use std::cell::Cell;
use std::thread;
use std::time::Duration;

use gpupower_sandbox::{Output, Record, parse_record, wait_for, wait_until};
use nvml_sim::{Gpu, Write};

use crate::Machine;
use crate::protocol::{CommandResult, Request};

/// For any one condition. Most take a few seconds, but the host may be busy.
pub const TIMEOUT_S: u64 = 120;

/// A command takes the guest's only core from the work that it waits for.
const COMMAND_POLL_INTERVAL: Duration = Duration::from_millis(500);

const CONSOLE_TAIL_LINES: usize = 20;

pub struct Node {
    machine: Machine,
    script_count: Cell<u32>,
}

impl Node {
    pub fn new(machine: Machine) -> Self {
        Self {
            machine,
            script_count: Cell::new(0),
        }
    }

    /// Waits for the boot or, in a resumed machine, installs the current build.
    pub fn prepare(&self) {
        if self.machine.was_resumed {
            self.run_as_root("install-payload").assert_success();
        } else {
            self.wait_until_booted();
        }
    }

    pub fn reboot(&self) {
        self.machine.send_request(&Request::Run {
            user: "root".into(),
            line: "systemctl reboot".into(),
        });
        self.wait_until_booted();
    }

    fn wait_until_booted(&self) {
        self.machine.wait_until_guest_started();
        self.run_as_root("systemctl is-system-running --wait")
            .assert_success();
        self.wait_until_idle();
    }

    pub fn run_as_root(&self, line: &str) -> Output {
        self.run_as("root", line)
    }

    pub fn run_as_alice(&self, line: &str) -> Output {
        self.run_as("alice", line)
    }

    fn run_as(&self, user: &str, line: &str) -> Output {
        let (user, line) = (user.to_owned(), line.to_owned());
        let request = Request::Run {
            user,
            line: line.clone(),
        };
        let result: CommandResult = self.machine.call(&request);
        Output {
            line,
            status: result.status,
            stdout: result.stdout,
            stderr: result.stderr,
        }
    }

    /// Repeats `line` as root until `is_expected` accepts its trimmed output, and returns that.
    #[track_caller]
    pub fn wait_for_output(&self, line: &str, is_expected: impl Fn(&str) -> bool) -> String {
        wait_for(
            &format!("the expected output of `{line}`"),
            TIMEOUT_S,
            || {
                let output = self.run_as_root(line);
                let text = output.stdout.trim();
                if output.success() && is_expected(text) {
                    return Some(text.to_owned());
                }
                thread::sleep(COMMAND_POLL_INTERVAL);
                None
            },
        )
    }

    pub fn read_file(&self, path: &str) -> Option<String> {
        self.machine.call(&Request::ReadFile { path: path.into() })
    }

    pub fn write_file(&self, path: &str, text: &str) {
        let (path, text) = (path.to_owned(), text.to_owned());
        self.machine.call(&Request::WriteFile { path, text })
    }

    pub fn read_gpus(&self) -> Vec<Gpu> {
        self.machine.call(&Request::ReadGpus)
    }

    /// In watts, by minor number.
    pub fn read_power_limits(&self) -> Vec<u32> {
        self.read_gpus().iter().map(Gpu::limit_w).collect()
    }

    #[track_caller]
    pub fn wait_for_power_limits(&self, expected_watts: [u32; 4]) {
        let description = format!("power limits of {expected_watts:?} W");
        wait_until(&description, TIMEOUT_S, || {
            self.read_power_limits() == expected_watts
        });
    }

    /// The power limits in watts that each GPU has been given since the last call. Unlike a read,
    /// this cannot miss a limit that expires.
    pub fn take_written_limits(&self) -> [Vec<u32>; 4] {
        let writes: Vec<Write> = self.machine.call(&Request::TakeGpuWrites);
        let mut limits_by_minor: [Vec<u32>; 4] = Default::default();
        for write in writes {
            if write.call == "SetPowerManagementLimit" {
                limits_by_minor[write.minor as usize].push(write.value[0] / 1000);
            }
        }
        limits_by_minor
    }

    /// The sum of all counters. Simulated GPUs draw nothing while idle.
    pub fn read_energy_mj(&self) -> u64 {
        self.read_gpus().iter().map(|gpu| gpu.energy_mj).sum()
    }

    /// Submits a bash script as alice, and returns the job's ID.
    #[track_caller]
    pub fn submit_job(&self, options: &str, script: &str) -> u32 {
        let path = format!("/run/job-{}.sh", self.script_count.get());
        self.script_count.set(self.script_count.get() + 1);
        self.write_file(&path, &format!("#!/bin/bash\n{script}\n"));
        let output = self.run_as_alice(&format!("sbatch --parsable {options} {path}"));
        output
            .assert_success()
            .parse()
            .expect("sbatch printed no ID")
    }

    /// Submits `script` followed by `barrier end`, and waits until the job has reached that.
    #[track_caller]
    pub fn submit_blocking_job(&self, options: &str, script: &str) -> u32 {
        let job_id = self.submit_job(options, &format!("{script}\nbarrier end"));
        self.wait_for_barrier(job_id, "end");
        job_id
    }

    /// Releases `barrier end`, and waits until the job has left the queue.
    #[track_caller]
    pub fn unblock_job(&self, job_id: u32) {
        self.release_barrier(job_id, "end");
        self.wait_until_finished(job_id);
    }

    /// Waits until the job's script, or one of its steps, has run `barrier NAME`.
    #[track_caller]
    pub fn wait_for_barrier(&self, job_id: u32, name: &str) {
        self.wait_for_home_file(&format!("{job_id}.{name}.reached"));
    }

    pub fn release_barrier(&self, job_id: u32, name: &str) {
        self.write_file(&format!("/home/alice/{job_id}.{name}.release"), "\n");
    }

    #[track_caller]
    pub fn wait_for_home_file(&self, name: &str) -> String {
        let path = format!("/home/alice/{name}");
        wait_for(&path, TIMEOUT_S, || self.read_file(&path))
    }

    /// A job leaves the queue after its epilog.
    #[track_caller]
    pub fn wait_until_finished(&self, job_id: u32) {
        self.wait_for_output(&format!("squeue -h -j {job_id}"), str::is_empty);
    }

    #[track_caller]
    pub fn wait_until_idle(&self) {
        self.wait_for_output("sinfo -h -o %T", |state| state == "idle");
    }

    pub fn read_job_output(&self, job_id: u32) -> String {
        self.wait_for_home_file(&format!("slurm-{job_id}.out"))
    }

    /// The keys of the job's record in sacct, and its Slurm state under the key `state`.
    #[track_caller]
    pub fn wait_for_record(&self, job_id: u32) -> Record {
        let line =
            format!("sacct -X -n -P --delimiter=' state=' -j {job_id} -o admincomment,state");
        parse_record(&self.wait_for_output(&line, |row| {
            row.starts_with("gpupower/") && !row.ends_with("RUNNING")
        }))
    }

    pub fn print_console_tail(&self) {
        let console = self.machine.read_console();
        let lines: Vec<_> = console.lines().collect();
        let tail = &lines[lines.len().saturating_sub(CONSOLE_TAIL_LINES)..];
        println!("---- console ----\n{}", tail.join("\n"));
    }
}
