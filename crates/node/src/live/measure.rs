//! A running job's usage on this node, from a hook that stays open while the job is polled.
//!
//! Opening the driver and each first call take longer than all of a later reading. The hook writes
//! one response at its start, and one more for each byte on its standard input.

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, BufReader, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use gpupower_base::Milliwatts;
use gpupower_config::Config;
use gpupower_device::TelemetryFields;
use gpupower_protocol::{Hook, Outcome, Request, Response, scan_for_response};
use nix::poll::{PollFd, PollFlags, poll};

use super::message::NodeUsage;
use crate::job::{Job, JobGpu};
use crate::lifecycle::measure_running_job;
use crate::node::Node;

/// The hook exits this long after its last reading...
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// ...and this soon after its job's end, so that it does not hold an idle node's GPUs open.
const JOB_POLL_INTERVAL_MS: u8 = 250;

fn measure_node_usage(node: &Node, mut job: Job) -> NodeUsage {
    let powers = node.run_on_gpus(JobGpu::select_whole(&mut job.gpus), |device, _| {
        Ok(device.read_telemetry(TelemetryFields::POWER).power)
    });
    let power = powers
        .into_iter()
        .flatten()
        .flatten()
        .reduce(|a, b| Milliwatts(a.0 + b.0));
    NodeUsage {
        record: measure_running_job(node, job),
        power,
    }
}

/// Returns false if no further request will come.
fn wait_for_request(node: &Node, job: u32) -> nix::Result<bool> {
    let (input, started) = (io::stdin(), Instant::now());
    while node.has_job(job) && started.elapsed() < IDLE_TIMEOUT {
        let mut descriptors = [PollFd::new(input.as_fd(), PollFlags::POLLIN)];
        if poll(&mut descriptors, JOB_POLL_INTERVAL_MS)? > 0 {
            return Ok(nix::unistd::read(&input, &mut [0])? > 0);
        }
    }
    Ok(false)
}

/// The hook's side. `load_job` also checks the user's permission, for each reading.
pub fn serve_measurements(
    node: &Node,
    load_job: impl Fn() -> Result<Job, Box<dyn Error>>,
) -> Result<(), Box<dyn Error>> {
    loop {
        node.start_deadline();
        let job = load_job()?;
        let id = job.env.id;
        let usage = serde_json::to_string(&measure_node_usage(node, job))?;
        let response = Response::default().with_message(usage, false);
        writeln!(io::stdout(), "\n{}", serde_json::to_string(&response)?)?;
        if !wait_for_request(node, id)? {
            return Ok(());
        }
    }
}

/// The agent's side: the open hooks, by job and user ID, with the time of their last reading.
#[derive(Default)]
pub(super) struct MeasuringHooks(HashMap<(u32, u32), (BufReader<UnixStream>, Instant)>);

impl MeasuringHooks {
    /// The error is text for the user.
    pub fn measure_job(&mut self, hook: &Hook, job: u32, uid: u32) -> Result<NodeUsage, String> {
        self.0
            .retain(|_, (_, read_at)| read_at.elapsed() < IDLE_TIMEOUT);
        // An open hook may have exited since its last reading.
        let reused = self.0.remove(&(job, uid)).and_then(|(mut stream, _)| {
            stream.get_mut().write_all(&[0]).ok()?;
            Some((read_usage(&mut stream).ok()?, stream))
        });
        let (usage, stream) = match reused {
            Some(reused) => reused,
            None => {
                let stream = start_hook(hook, &Request::Measure { job, uid });
                let mut stream = stream.map_err(|error| error.to_string())?;
                (read_usage(&mut stream)?, stream)
            }
        };
        self.0.insert((job, uid), (stream, Instant::now()));
        Ok(usage)
    }
}

fn start_hook(hook: &Hook, request: &Request) -> io::Result<BufReader<UnixStream>> {
    let (stream, hook_end) = UnixStream::pair()?;
    let config = Config::load_or_fall_back(&hook.config).0;
    stream.set_read_timeout(Some(Hook::get_timeout(&config)))?;
    let mut child = hook
        .build_request_command(request)
        .stdin(OwnedFd::from(hook_end.try_clone()?))
        .stdout(OwnedFd::from(hook_end))
        .spawn()?;
    std::thread::spawn(move || child.wait());
    Ok(BufReader::new(stream))
}

fn read_usage(stream: &mut BufReader<UnixStream>) -> Result<NodeUsage, String> {
    let response = scan_for_response(stream).ok().flatten();
    let response = response.ok_or("the hook did not respond")?;
    let text = response.join_messages();
    match response.outcome {
        Outcome::Success => serde_json::from_str(&text).map_err(|error| error.to_string()),
        _ => Err(text),
    }
}
