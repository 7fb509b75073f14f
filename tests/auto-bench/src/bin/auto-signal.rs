//! Prints what the tuner's sampler reads from GPU 0, for tests/auto-bench/hardware.py. It only reads.
//!
//! Usage: auto-signal LIBRARY SAMPLER_COUNT. Several samplers stand for a node's GPUs. They rest in
//! every other window, which shows what they cost the load. It runs until it is killed.

use std::path::Path;
use std::time::Duration;

use gpupower_base::parallel::run_parallel;
use gpupower_device::{Session, Timeouts};
use gpupower_node::tuning::{get_window, sample_window};
use nix::time::{ClockId, clock_gettime};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, library, sampler_count] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: auto-signal LIBRARY SAMPLER_COUNT".into());
    };
    let timeout = Duration::from_secs(30);
    let timeouts = Timeouts {
        initialization: timeout,
        call: timeout,
        deadline: None,
    };
    let session = Session::open(Path::new(library), timeouts)?;
    let devices = (0..sampler_count.parse()?).map(|_: u32| session.open_device(0));
    let devices = devices.collect::<Result<Vec<_>, _>>()?;
    let read_cpu_time = || clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).map(Duration::from);
    loop {
        let window = (get_window(jiff::Timestamp::now()) + 1).next_multiple_of(2);
        let started = read_cpu_time()?;
        let samples = run_parallel(&devices, |device| sample_window(&**device, window));
        let cpu_s = (read_cpu_time()? - started).as_secs_f64();
        println!(
            "{}",
            serde_json::json!({ "window": window, "sample": samples[0], "cpu_s": cpu_s })
        );
    }
}
