//! The cost of the hooks and the plugin. The GPUs are simulated, with the call times of an H100.
//!
//!     hooks [BASELINE_HOOK | sbatch | measure]
//!
//! BASELINE_HOOK is the absolute path of another build's gpupower-hook, under the target directory.

mod agent;
mod node;
mod plugin;

use std::{env, fs};

use gpupower_bench::HOOK;
use gpupower_sandbox::{ClusterSpec, PLUGIN, run_main_in_sandbox};

fn main() {
    let argument = env::args().nth(1).unwrap_or(HOOK.into());
    if argument.starts_with("slurm_spank") {
        return println!("{}", plugin::time_plugin_call(&argument));
    }
    if argument == "sbatch" {
        run_main_in_sandbox(ClusterSpec::default(), plugin::benchmark_submission);
    }
    if argument == "measure" {
        run_main_in_sandbox(ClusterSpec::default(), |_| node::benchmark_measure_mode());
    }
    run_main_in_sandbox(ClusterSpec::default().nodes(2).timeout(1200), |cluster| {
        agent::benchmark_idle_agent(cluster);
        node::benchmark_measure_mode();
        node::benchmark_hooks(&argument);
        plugin::benchmark_submission(cluster);
        plugin::benchmark_job_without_gpus();
        node::benchmark_large_inputs();
        let size = fs::metadata(PLUGIN).expect("the plugin").len();
        println!("plugin size: {} KiB", size / 1024);
    })
}
