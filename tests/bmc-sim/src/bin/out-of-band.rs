//! Times `gpupower limit set` and `clear` with `--out-of-band` on simulated BMCs. Needs root.
//!
//!   out-of-band GPUPOWER [BMC_COUNT]

use std::collections::BTreeSet;
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs};

use bmc_sim::{Bmc, BmcState, write_client_files};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

const LATENCY: Duration = Duration::from_millis(200);
const TARGET: Duration = Duration::from_secs(60);
const GPU_COUNT: usize = 8;
const LIMIT_W: u32 = 600;

/// One BMC in this many never answers, which costs more time than a refused connection.
const UNREACHABLE_INTERVAL: usize = 50;

/// Keeps the command away from this host's state, and gives it the usual limit of open files.
const ISOLATION_SCRIPT: &str = r#"
    mount -n -t tmpfs -o mode=755 none /run
    mount -n -t tmpfs -o mode=755 none /var/lib
    ulimit -n 1024
    exec "$0" "$@"
"#;

fn time_command(program: &str, config: &Path, arguments: &str) -> (Duration, Value) {
    let mut command = Command::new("unshare");
    // The scheduler must not outlive the simulated BMCs.
    command.args(["--pid", "--fork"]);
    command.args([
        "--mount",
        "sh",
        "-ec",
        ISOLATION_SCRIPT,
        program,
        "--config",
    ]);
    command.arg(config).args(arguments.split(' '));
    let started = Instant::now();
    let output = command.output().expect("unshare");
    let json = serde_json::from_slice(&output.stdout);
    let json = json.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&output.stderr)));
    (started.elapsed(), json)
}

fn main() -> ExitCode {
    let program = env::args().nth(1).expect("the path of gpupower");
    let count: usize = env::args()
        .nth(2)
        .map_or(1000, |text| text.parse().expect("a count"));
    let (_, max_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, max_files, max_files).unwrap();

    let start_bmc = |_| {
        let mut state = BmcState::new("B200", GPU_COUNT);
        state.latency = LATENCY;
        Bmc::start(state)
    };
    let bind = |_| TcpListener::bind("127.0.0.1:0").unwrap();
    let listeners = Vec::from_iter((0..count / UNREACHABLE_INTERVAL).map(bind));
    let bmcs = Vec::from_iter((listeners.len()..count).map(start_bmc));
    let get_name = |listener: &TcpListener| listener.local_addr().unwrap().port().to_string();
    let mut unreachable = Vec::from_iter(listeners.iter().map(get_name));
    unreachable.sort();
    let nodes = Vec::from_iter(
        bmcs.iter()
            .map(Bmc::get_node_name)
            .chain(unreachable.clone()),
    );

    let directory = tempfile::tempdir().unwrap();
    let (config, state_dir) = (
        directory.path().join("gpupower.toml"),
        directory.path().join("state"),
    );
    let table = write_client_files(directory.path(), "{node}");
    fs::write(&config, format!("state_dir = {state_dir:?}\n{table}")).unwrap();

    println!("{count} simulated BMCs with {GPU_COUNT} GPUs each, {LATENCY:?} for each request");
    let mut meets_target = true;
    for (action, expected) in [
        (&*format!("set {LIMIT_W}W"), Some(LIMIT_W)),
        ("clear", None),
    ] {
        let arguments = format!(
            "limit {action} --out-of-band --format json --nodes {}",
            nodes.join(",")
        );
        let (elapsed, result) = time_command(&program, &config, &arguments);
        let reports = result["nodes"].as_array().expect("nodes").iter();
        let causes = BTreeSet::from_iter(reports.map(|report| report["failures"].to_string()));
        assert!(result["unconfirmed"] == json!(unreachable), "{causes:#?}");
        for bmc in &bmcs {
            assert_eq!(bmc.list_out_of_band_limits(), [expected; GPU_COUNT]);
        }
        let request_count: usize = bmcs
            .iter()
            .map(|bmc| bmc.lock_state().log.drain(..).len())
            .sum();
        let load_average = fs::read_to_string("/proc/loadavg").unwrap();
        println!(
            "{action}: {elapsed:.1?} (target {TARGET:?}), {} confirmed, {} unreachable and named, \
             {request_count} requests, load average {}",
            bmcs.len(),
            unreachable.len(),
            load_average.split(' ').next().unwrap(),
        );
        meets_target &= elapsed <= TARGET;
    }
    ExitCode::from(u8::from(!meets_target))
}
