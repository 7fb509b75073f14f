//! The time for one request to many nodes and all of their replies: `fan-out [NODES]`.
//!
//! The caller's slurm.conf gives four real slurmds many names, so each name costs a real message
//! and a real connection back. The agents are synthetic and reply at once, which leaves out the
//! hook that each node of a cluster runs on its own cores.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};

use gpupower_bench::{HOOK, parse_size_argument};
use gpupower_node::cluster::Channel;
use gpupower_protocol::Service;
use gpupower_sandbox::{ClusterSpec, Plugin, run_main_in_sandbox};
use gpupower_slurm::transport::Listener;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use serde_json::{Value, json};

/// About the size of a limit report for eight GPUs.
const BODY_BYTES: usize = 1500;
const REAL_NODE_COUNT: usize = 4;
const FIRST_SLURMD_PORT: usize = 7001;
/// Nothing in the sandbox listens there.
const CLOSED_PORT: usize = 7999;
const CONF_PATH: &str = "/tmp/fan-out-slurm.conf";

fn write_slurm_conf(live_count: usize, dead_count: usize) {
    let mut text = fs::read_to_string("/etc/slurm/slurm.conf").expect("slurm.conf");
    for index in 0..live_count + dead_count {
        let port = match index < dead_count {
            true => CLOSED_PORT,
            false => FIRST_SLURMD_PORT + index % REAL_NODE_COUNT,
        };
        text += &format!("NodeName=v{index} NodeAddr=127.0.1.1 Port={port}\n");
    }
    fs::write(CONF_PATH, text).expect(CONF_PATH);
}

/// Replies with the request's body.
fn echo_request(payload: Vec<u8>) -> bool {
    let request: Value = serde_json::from_slice(&payload).expect("a request");
    let reply = json!({ "token": request["token"], "result": { "Ok": request["body"] } });
    let address = request["reply_address"].as_str().expect("an address");
    let _ = TcpStream::connect(address)
        .and_then(|mut stream| stream.write_all(reply.to_string().as_bytes()));
    true
}

/// Of this process, which includes the synthetic agents, and of the helpers that have exited.
fn read_cpu_seconds() -> f64 {
    let read_microseconds = |who| {
        let usage = getrusage(who).expect("getrusage");
        (usage.user_time() + usage.system_time()).num_microseconds()
    };
    let microseconds = [UsageWho::RUSAGE_SELF, UsageWho::RUSAGE_CHILDREN].map(read_microseconds);
    microseconds.iter().sum::<i64>() as f64 / 1e6
}

fn measure_exchange(channel: &Channel, live_count: usize, dead_count: usize, timeout: Duration) {
    write_slurm_conf(live_count, dead_count);
    let body = "x".repeat(BODY_BYTES);
    let requests = (0..live_count + dead_count).map(|index| (format!("v{index}"), &body));
    let (started, start_cpu_seconds) = (Instant::now(), read_cpu_seconds());
    let results = channel.exchange::<String>(Service::Status, requests, timeout);
    let seconds = started.elapsed().as_secs_f64();
    // The helper exits just after the last reply.
    std::thread::sleep(Duration::from_secs(1));
    let cpu_seconds = read_cpu_seconds() - start_cpu_seconds;
    let reply_count = results
        .expect("the channel")
        .into_values()
        .flatten()
        .count();
    println!(
        "{live_count} live and {dead_count} dead nodes: {reply_count} replies in {seconds:.2} s, \
         with {cpu_seconds:.2} s of the caller's CPU time"
    );
}

fn main() {
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .nodes(REAL_NODE_COUNT);
    run_main_in_sandbox(spec, |cluster| {
        let start_agent = |node: &str| {
            let socket = cluster.run_dir(node).join(format!("admin/{node}.sock"));
            Listener::bind(&socket, echo_request).expect("the agent's socket")
        };
        let _agents: Vec<_> = cluster.nodes().into_iter().map(start_agent).collect();
        let slurm = serde_json::from_value(json!({ "conf": CONF_PATH }));
        write_slurm_conf(0, 0);
        let channel = Channel::new(&slurm.expect("a Slurm handle"), HOOK.as_ref());
        let node_count = parse_size_argument(1000);
        for live_count in [node_count / 10, node_count / 2, node_count] {
            measure_exchange(&channel, live_count, 0, Duration::from_secs(60));
        }
        // The dead nodes are sent to first, and the exchange lasts until its timeout.
        measure_exchange(
            &channel,
            node_count / 10,
            node_count / 10,
            Duration::from_secs(3),
        );
    })
}
