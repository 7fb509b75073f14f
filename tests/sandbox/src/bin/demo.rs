//! Runs a job with a power profile, one without, and one that tunes itself, on a temporary cluster.

use gpupower_sandbox::{
    Cluster, ClusterSpec, NodeSpec, run_main_in_sandbox, wait_until, write_file,
};
use std::env;
use std::process::{self, Stdio};

const SCRIPT: &str = "#!/bin/bash\nsrun gpu-load --kind training --work 4\n";
/// A memory-bound load, long enough for the controller to lower its clock.
const DECODE_SCRIPT: &str = "#!/bin/bash\nsrun gpu-load --kind decode --seconds 30\n";
const SIZE: &str = "--nodes=4 --gpus-per-node=8";

fn main() {
    let interactive = match &env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => false,
        [flag] if flag == "--shell" => true,
        _ => {
            eprintln!("usage: demo [--shell]");
            process::exit(2);
        }
    };
    let spec = ClusterSpec::default()
        .nodes(4)
        .gpus(NodeSpec::new("H100", 8).idle_draw(true));
    run_main_in_sandbox(spec, |cluster| {
        let (year, month) = cluster.slurm_release();
        println!("A real Slurm {year}.{month:02} with four nodes of eight H100.");
        println!("The GPUs are SIMULATED: every figure below comes from a model.");
        write_file("/home/alice/train.slurm", SCRIPT, 0o755);
        write_file("/home/alice/decode.slurm", DECODE_SCRIPT, 0o755);
        if interactive {
            run_shell(cluster)
        } else {
            compare_jobs(cluster);
            run_self_tuning_job(cluster);
        }
    });
}

fn compare_jobs(cluster: &Cluster) {
    let jobs = ["--power-profile MAX-Q-Training ", ""].map(|option| {
        let submitted = run_and_print(cluster, &format!("sbatch {option}{SIZE} train.slurm"));
        let job = submitted.rsplit(' ').next().expect("a job ID").to_owned();
        cluster.wait_until("the job to load its GPUs", 30, || {
            let busy = |node| {
                cluster
                    .sim(node)
                    .gpus()
                    .iter()
                    .all(|gpu| gpu.load.is_some())
            };
            cluster.nodes().into_iter().all(busy)
        });
        print_gpus(cluster, "during the job");
        cluster.wait_until_finished(&job);
        print_gpus(cluster, "after the job");
        run_and_print(cluster, &format!("cat slurm-{job}.out"));
        job
    });
    let sacct = "sacct -X -o jobid,admincomment%140";
    cluster.wait_until("the records", 30, || {
        cluster
            .run_as_alice(sacct)
            .stdout
            .matches("gpupower/1")
            .count()
            == jobs.len()
    });
    run_and_print(cluster, sacct);
}

fn run_self_tuning_job(cluster: &Cluster) {
    let line = "sbatch --parsable --power-profile auto --gpus=2 decode.slurm";
    let job = run_and_print(cluster, line);
    println!("\nThis job finds its own clock while it runs, which takes 30 s.");
    wait_until("the job to end", 120, || {
        cluster
            .query_sacct(&job, "admincomment")
            .starts_with("gpupower/1")
    });
    run_and_print(cluster, &format!("cat slurm-{job}.out"));
    run_and_print(cluster, &format!("sacct -X -n -P -j {job} -o admincomment"));
}

fn run_and_print(cluster: &Cluster, line: &str) -> String {
    let output = cluster.run_as_alice(line).assert_success();
    println!("\n$ {line}\n{output}");
    output
}

fn print_gpus(cluster: &Cluster, when: &str) {
    println!("\nThe GPUs {when}:");
    for node in cluster.nodes() {
        let gpus = cluster.sim(node).gpus();
        let states = gpus
            .iter()
            .map(|g| (g.limit_w(), g.power_mw() / 1000, g.clock_mhz()));
        for identical in states.collect::<Vec<_>>().chunk_by(|a, b| a == b) {
            let (count, (limit, draw, mhz)) = (identical.len(), identical[0]);
            println!("  {node}: {count} x limit {limit} W, drawing {draw} W at {mhz} MHz");
        }
    }
}

fn run_shell(cluster: &Cluster) {
    let on_node = "#!/bin/sh\nnode=$1\nshift\n\
        exec nsenter --target \"$(cat \"/run/nodes/$node/pid\")\" --mount --uts env -C \"$PWD\" \"$@\"\n";
    write_file("/usr/local/bin/on", on_node, 0o755);
    println!(
        "\nYou are root on the login side. Leaving this shell removes the cluster. Try:\n  \
         sbatch --power-profile MAX-Q-Training {SIZE} train.slurm\n  \
         on n1 gpupower status      (runs a command on a node, n1 to n4)\n  \
         sacct -a -X -o jobid,admincomment%140\n"
    );
    let mut bash = cluster
        .login_shell()
        .command("cd /home/alice && PS1='sandbox# ' exec bash --norc -i");
    bash.env("TERM", env::var("TERM").unwrap_or("dumb".into()));
    bash.stdin(Stdio::inherit()).status().expect("bash");
}
