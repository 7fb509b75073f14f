//! Read-only checks on a real GPU. tests/hardware/run.sh starts it; it refuses to run as root.

mod energy;
mod speed;

use std::collections::BTreeMap;
use std::env;
use std::path::Path;
use std::process::Command;

use gpupower_bench::contract::observe_library;

fn main() {
    assert!(
        !nix::unistd::geteuid().is_root(),
        "run this as an unprivileged user"
    );
    let args: Vec<String> = env::args().skip(1).collect();
    match args[0].as_str() {
        "contract" => print!(
            "{}",
            observe_library(Path::new("libnvidia-ml.so.1")).expect("NVML")
        ),
        "speed" => speed::benchmark_hooks(&args[1], args.get(2).unwrap_or(&args[1])),
        "readings" => print_readings(),
        "energy" => energy::compare_energy(&args[1..], run_shell),
        other => panic!("unknown check {other:?}"),
    }
}

fn run_shell(line: &str) -> String {
    let output = Command::new("sh").args(["-c", line]).output().expect("sh");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

/// Prints nvidia-smi's readings and gpupower's, for comparison by eye.
fn print_readings() {
    let keys = "uuid,name,index,power.limit,enforced.power.limit,power.default_limit,power.min_limit,power.max_limit,\
                power.draw,clocks.gr,clocks.max.gr,temperature.gpu,persistence_mode,driver_version";
    let values = run_shell(&format!(
        "nvidia-smi --query-gpu={keys} --format=csv,noheader,nounits"
    ));
    let readings: BTreeMap<_, _> = keys.split(',').zip(values.split(", ")).collect();
    println!("{readings:#?}");
    for command in [
        "status",
        "--format json status",
        "show MAX-Q-Training",
        "show MAX-Q-Inference",
        "check",
        "metrics | grep -v '^#'",
    ] {
        let output = run_shell(&format!("gpupower 2>&1 {command}"));
        println!("$ gpupower {command}\n{output}");
    }
}
