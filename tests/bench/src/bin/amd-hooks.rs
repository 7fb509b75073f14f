//! The hooks on eight simulated AMD GPUs, beside those on eight simulated NVIDIA GPUs.
//!
//! Each access to an AMD attribute is a FUSE round trip. No call times of a real AMD board are
//! modelled, so the NVIDIA GPUs are timed with those of an H100 and without any.

use std::fs;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use gpupower_bench::{HOOK, benchmark_interleaved, build_hook_command, time_script};
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, Plugin, run_main_in_sandbox};

/// The milliseconds that `program` takes on `node` as the prolog and the epilog of one job.
fn time_hooks(cluster: &Cluster, node: &str, program: &str, option: &str) -> f64 {
    static NEXT_JOB_ID: AtomicU32 = AtomicU32::new(1);
    let job_id = NEXT_JOB_ID.fetch_add(1, Ordering::Relaxed);
    let namespace_pid = cluster.get_namespace_pid(node).to_string();
    let time_hook = |script| {
        let mut command: Command = build_hook_command("nsenter", script, job_id, "0-7");
        command
            .args(["--target", &namespace_pid, "--mount", program])
            .envs([
                ("SLURM_CONF", "/etc/slurm/unaccounted.conf"),
                ("SLURMD_NODENAME", node),
                ("SPANK_GPUPOWER_PROFILE", option),
            ]);
        time_script(&mut command)
    };
    time_hook("prolog") + time_hook("epilog")
}

fn main() {
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .nodes(3)
        .node_gpus("n1", NodeSpec::new("MI300X", 8))
        .node_gpus("n2", NodeSpec::default().realistic_timing(true));
    run_main_in_sandbox(spec, |cluster| {
        // The jobs are made up, so their records must not be published.
        cluster
            .run_as_root("cd /etc/slurm && grep -v slurmdbd slurm.conf >unaccounted.conf")
            .assert_success();
        for option in ["MAX-Q-Training", "MAX-Q-Training,max_gpu_clock=1410MHz"] {
            let [overhead, times @ ..] = benchmark_interleaved(
                21,
                [
                    &mut || time_hooks(cluster, "n1", "true", option),
                    &mut || time_hooks(cluster, "n1", HOOK, option),
                    &mut || time_hooks(cluster, "n2", HOOK, option),
                    &mut || time_hooks(cluster, "n3", HOOK, option),
                ],
            );
            for node in cluster.nodes() {
                let sim = cluster.sim(node);
                assert!(
                    sim.writes().len() >= 21 * 16,
                    "{node} has no profile applied"
                );
                sim.clear_logs();
            }
            let [amd, nvidia, untimed] = times.map(|time| time - overhead);
            println!(
                "both hooks, 8 GPUs, {option}: AMD {amd:.0} ms; {:.2}x NVIDIA with an H100's call times \
                 ({nvidia:.0} ms), {:.2}x NVIDIA without them ({untimed:.0} ms)",
                amd / nvidia,
                amd / untimed,
            );
        }
        let load = fs::read_to_string("/proc/loadavg").expect("the load average");
        print!("load average: {load}");
    })
}
