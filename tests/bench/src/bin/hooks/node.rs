//! The hooks and commands on a synthetic node, beside scripts that make the same NVML calls.

use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs};

use gpupower_bench::{HOOK, benchmark_interleaved, build_hook_command, time_command, time_script};
use gpupower_sandbox::{NodeSpec, Sim, write_file};

const ALL_GPUS: &str = "0,1,2,3,4,5,6,7";
const SLURM_CONF: &str = "/tmp/node/slurm.conf";
const BASELINE_CONFIG: &str = "/tmp/node/baseline.toml";
const MEASURE_CONFIG: &str = "/tmp/node/measure.toml";

/// Creates the node on the login side, with no slurmdbd, so that nothing is published.
fn create_node(spec: &NodeSpec, gres_conf: &str) {
    for directory in ["/run/nvml-sim", "/var/lib/gpupower"] {
        let _ = fs::remove_dir_all(directory);
    }
    Sim::create("/run/nvml-sim", spec);
    let conf = format!(
        "PrologFlags=Alloc\nNodeName=n[1-5000] Gres=gpu:{}\n",
        spec.minors.len()
    );
    write_file(SLURM_CONF, &conf, 0o644);
    write_file("/tmp/node/gres.conf", gres_conf, 0o644);
    write_file(BASELINE_CONFIG, "state_dir = '/var/lib/baseline'", 0o644);
}

/// The milliseconds that the prolog and the epilog of one job take together.
fn time_hooks(program: &str, args: &[&str], gpus: &str, option: &str) -> f64 {
    static NEXT_JOB_ID: AtomicU32 = AtomicU32::new(1);
    let job_id = NEXT_JOB_ID.fetch_add(1, Ordering::Relaxed);
    let variables = [
        ("SLURM_CONF", SLURM_CONF),
        ("SPANK_GPUPOWER_PROFILE", option),
    ];
    let time_hook = |script| {
        time_script(
            build_hook_command(program, script, job_id, gpus)
                .args(args)
                .envs(variables),
        )
    };
    time_hook("prolog") + time_hook("epilog")
}

fn find_bare_nvml() -> PathBuf {
    env::current_exe()
        .expect("a path")
        .with_file_name("bare-nvml")
}

/// The comparison that tests/hardware/run.sh makes on a real GPU.
pub fn benchmark_measure_mode() {
    let spec = NodeSpec::new("H100", 1).realistic_timing(true);
    create_node(&spec, "Name=gpu File=/dev/nvidia0\n");
    write_file(MEASURE_CONFIG, "mode = 'measure'", 0o644);
    let time_minimal = || time_script(Command::new(find_bare_nvml()).args(["0", "energy"]));
    let [hooks, minimal] = benchmark_interleaved(
        60,
        [
            &mut || time_hooks(HOOK, &["--config", MEASURE_CONFIG], "0", "none"),
            &mut || time_minimal() + time_minimal(),
        ],
    );
    println!(
        "both hooks, 1 GPU, measure mode: {hooks:.1} ms; {:.2}x two minimal programs ({minimal:.1} ms)",
        hooks / minimal
    );
}

pub fn benchmark_hooks(baseline_hook: &str) {
    create_node(
        &NodeSpec::default().realistic_timing(true),
        "Name=gpu File=/dev/nvidia[0-7]\n",
    );
    let bare = find_bare_nvml();
    let script = |text: &str| time_command(Command::new("sh").args(["-ec", text]).env("B", &bare));
    // The required reads: the previous limit, a read-back, and the counters at both ends.
    let reads = "limit enforced energy throttle";
    for (option, lookups, settings) in [
        ("MAX-Q-Training", "default", &["cap"][..]),
        (
            "MAX-Q-Training,max_gpu_clock=1410MHz",
            "default steps",
            &["cap", "lock"],
        ),
    ] {
        let reset_calls: Vec<String> = settings
            .iter()
            .map(|setting| format!("un{setting}"))
            .collect();
        let (set, reset_calls) = (settings.join(" "), reset_calls.join(" "));
        let unavoidable =
            format!("$B {ALL_GPUS} {lookups} {set} {reads}; $B {ALL_GPUS} {reset_calls} {reads}");
        let scripted = |gpus: &str| {
            let loop_over = |calls: &str| {
                format!("for g in {gpus}; do for s in {calls}; do $B $g $s; done; done")
            };
            let (before, after) = (
                format!("$B {ALL_GPUS} limit {lookups}"),
                format!("$B {ALL_GPUS} enforced energy throttle"),
            );
            format!(
                "{before}; {}; {after}; {after}; {}; $B {ALL_GPUS} limit",
                loop_over(&set),
                loop_over(&reset_calls)
            )
        };
        let (batched, per_gpu) = (scripted(ALL_GPUS), scripted(&ALL_GPUS.replace(',', " ")));
        let [hooks, baseline, unavoidable, batched, per_gpu] = benchmark_interleaved(
            15,
            [
                &mut || time_hooks(HOOK, &[], ALL_GPUS, option),
                &mut || {
                    time_hooks(
                        baseline_hook,
                        &["--config", BASELINE_CONFIG],
                        ALL_GPUS,
                        option,
                    )
                },
                &mut || script(&unavoidable),
                &mut || script(&batched),
                &mut || script(&per_gpu),
            ],
        );
        println!(
            "both hooks, 8 GPUs, {option}: {hooks:.0} ms; {:.2}x the baseline ({baseline:.0} ms); \
             {:.2}x the unavoidable calls ({unavoidable:.0} ms); \
             {:.2}x faster than a process per setting ({batched:.0} ms), {:.2}x than one per setting and GPU ({per_gpu:.0} ms)",
            hooks / baseline,
            hooks / unavoidable,
            batched / hooks,
            per_gpu / hooks,
        );
    }
}

/// gpupower's own time, with NVML calls that take none.
pub fn benchmark_large_inputs() {
    let other_lines = |lines| {
        (0..lines)
            .map(|n| format!("NodeName=x{n}-[1-4] Name=gpu File=/dev/nvidia[0-7] Cores=0-31\n"))
    };
    for (count, lines) in [(1, 0), (8, 0), (64, 0), (8, 1000), (8, 10_000)] {
        let conf: String = other_lines(lines)
            .chain(["AutoDetect=nvml\n".to_owned()])
            .collect();
        create_node(&NodeSpec::new("H100", count), &conf);
        let gpus = format!("0-{}", count - 1);
        let command = |args: &str| {
            let mut command = Command::new("gpupower");
            time_command(command.args(args.split(' ')).env("SLURM_CONF", SLURM_CONF))
        };
        let [hooks, status, metrics, show, limit] = benchmark_interleaved(
            21,
            [
                &mut || time_hooks(HOOK, &[], &gpus, "MAX-Q-Training"),
                &mut || command("status"),
                &mut || command("metrics"),
                &mut || command("show MAX-Q-Inference"),
                &mut || command("limit set 60%") + command("limit clear"),
            ],
        );
        println!(
            "{count} GPUs, {lines} other lines in gres.conf: both hooks {hooks:.1} ms, status {status:.1}, \
             metrics {metrics:.1}, show {show:.1}, limit set and clear {limit:.1}"
        );
    }
}
