//! The time for which Slurm waits for each hook, beside a minimal NVML program.

use std::cell::Cell;
use std::env;
use std::process::Command;

use gpupower_bench::{benchmark_interleaved, build_hook_command, time_script};

const ROUND_COUNT: usize = 60;

/// `hook` and `baseline_hook` use the measure-mode files `gpupower.toml` and `baseline.toml` in the
/// working directory.
pub fn benchmark_hooks(hook: &str, baseline_hook: &str) {
    let directory = env::current_dir().expect("the working directory");
    let bare_nvml = env::current_exe()
        .expect("this program's path")
        .with_file_name("bare-nvml");
    let job_id = Cell::new(0);
    let time_hook = |program: &str, config: &str, script: &str| {
        job_id.set(job_id.get() + u32::from(script == "prolog"));
        let mut command = build_hook_command(program, script, job_id.get(), "0");
        time_script(command.arg("--config").arg(directory.join(config)))
    };
    let names = [
        "a minimal program",
        "the same with the enforced limit and the throttle counters",
        "one nvidia-smi query",
        "Prolog=",
        "Epilog=",
        "Prolog= of the baseline",
        "Epilog= of the baseline",
    ];
    let medians = benchmark_interleaved(
        ROUND_COUNT,
        [
            &mut || time_script(Command::new(&bare_nvml).args(["0", "energy"])),
            &mut || {
                time_script(Command::new(&bare_nvml).args(["0", "energy", "enforced", "throttle"]))
            },
            &mut || {
                time_script(
                    Command::new("nvidia-smi").args(["--query-gpu=power.limit", "--format=csv"]),
                )
            },
            &mut || time_hook(hook, "gpupower.toml", "prolog"),
            &mut || time_hook(hook, "gpupower.toml", "epilog"),
            &mut || time_hook(baseline_hook, "baseline.toml", "prolog"),
            &mut || time_hook(baseline_hook, "baseline.toml", "epilog"),
        ],
    );
    for (name, milliseconds) in names.iter().zip(medians) {
        println!(
            "{name}: {milliseconds:.1} ms, {:.2}x",
            milliseconds / medians[0]
        );
    }
}
