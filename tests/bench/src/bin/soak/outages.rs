//! Jobs of one to four nodes while slurmdbd, slurmctld and the collectors are killed.

use std::fs;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpupower_sandbox::{Cluster, Daemon, wait_until};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use crate::workload::{compare_records, run_jobs, wait_for_publication};

/// The number of nodes, the percentage of the jobs, and their options.
const JOB_SHAPES: [(u32, usize, &str); 4] = [
    (1, 70, "--power-profile MAX-Q-Training"),
    (2, 15, ""),
    (3, 10, "--power-profile MAX-Q-Training"),
    (4, 5, ""),
];
const ARRAY_SIZE: usize = 10;
const MAX_RUN_SECONDS: u32 = 45;

/// Kills the process that listens on `node`'s publisher socket. Returns false if there is none.
fn kill_publisher(cluster: &Cluster, node: &str) -> bool {
    let socket = cluster.run_dir(node).join(format!("publish/{node}.sock"));
    UnixStream::connect(socket).is_ok_and(|stream| {
        let listener = getsockopt(&stream, sockopt::PeerCredentials).expect("SO_PEERCRED");
        kill(Pid::from_raw(listener.pid()), Signal::SIGKILL).is_ok()
    })
}

fn restart_after(daemon: &Daemon, downtime: Duration) {
    daemon.kill();
    sleep(downtime);
    daemon.start();
}

/// Under snapshot isolation, a killed controller's new registration can conflict with its old
/// connection in `cluster_table`, which gpupower never writes. Any other exit fails the benchmark.
fn check_slurmdbd(cluster: &Cluster) {
    if cluster.slurmdbd().pid().is_some() {
        return;
    }
    let log = fs::read_to_string("/var/log/sandbox/slurmdbd.log").expect("slurmdbd's log");
    let last_run = log.rsplit(" started\n").next().unwrap_or_default();
    assert!(
        last_run.contains("last read in table 'cluster_table'"),
        "slurmdbd has exited by itself"
    );
    println!("slurmdbd exited on the registration of a killed controller");
    cluster.slurmdbd().start();
}

/// A killed controller can believe for ever that a job runs, whose launch or end it has missed.
/// It holds a job whose launch has failed.
fn cancel_lost_jobs(cluster: &Cluster) {
    cluster.run_as_root(&format!(
        "SLURM_TIME_FORMAT=%s squeue -h -t R -o '%A %S %i' |
         awk -v now=$(date +%s) 'now - $2 > {MAX_RUN_SECONDS} {{ print $3 }}' | xargs -r scancel
         squeue -h -r -t PD -o '%i %r' | awk '/held/ {{ print $1 }}' | xargs -r scancel"
    ));
}

pub fn run_benchmark(cluster: &Cluster, job_count: usize) {
    // A controller that is killed before it has first saved its state refuses to start.
    cluster.slurmctld().restart();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut commands = Vec::new();
    for (node_count, percent, option) in JOB_SHAPES {
        // A killed controller drops the connections of the submissions in progress.
        let command = format!(
            "until sbatch {option} --array=1-{ARRAY_SIZE} -N{node_count} --gpus-per-node=1 \
             -o /dev/null /tmp/metered; do sleep 1; done\n"
        );
        commands.extend(vec![
            command;
            (job_count * percent / 100).div_ceil(ARRAY_SIZE)
        ]);
    }
    rng.shuffle(&mut commands);
    let (nodes, mut kill_counts) = (cluster.nodes(), [0; 3]);
    let start = Instant::now();
    run_jobs(cluster, &commands.concat(), || {
        sleep(Duration::from_millis(rng.u64(1000..5000)));
        check_slurmdbd(cluster);
        let downtime = Duration::from_millis(rng.u64(..4000));
        match rng.u8(..10) {
            0..3 => {
                restart_after(cluster.slurmdbd(), downtime);
                kill_counts[0] += 1;
            }
            3 => {
                restart_after(cluster.slurmctld(), downtime / 4);
                kill_counts[1] += 1;
            }
            _ => {
                kill_counts[2] +=
                    u32::from(kill_publisher(cluster, nodes[rng.usize(..nodes.len())]))
            }
        }
        // Slurm drains a node whose launch a killed controller has interrupted.
        cluster.run_as_root("scontrol update nodename=n[1-4] state=resume");
        cancel_lost_jobs(cluster);
    });
    let run_seconds = start.elapsed().as_secs_f64();
    // A publisher that was killed after its node's last hook is started as the timer would.
    for node in &nodes {
        cluster.node_shell(node).run("gpupower restore");
    }
    let remaining_count = wait_for_publication(cluster);
    check_slurmdbd(cluster);
    let mut comparison = compare_records(cluster);
    // A killed controller can start a job again without its epilog. A node that has both launches
    // runs one prolog, so its reading belongs to neither, and the record must say `partial`.
    let log = cluster.slurmctld().log();
    let is_relaunched = |job: u32| log.matches(&format!("({job}) NodeList=")).count() > 1;
    let relaunched = comparison.wrong.extract_if(.., |(run, record, _)| {
        !record.is_complete() && is_relaunched(run.0)
    });
    let partial_count = relaunched.count();
    let [slurmdbd_kills, slurmctld_kills, publisher_kills] = kill_counts;
    println!(
        "{job_count} jobs in {run_seconds:.0} s, with {slurmdbd_kills} kills of slurmdbd, {slurmctld_kills} of \
         slurmctld and {publisher_kills} of publishers: {} records exact, {} lost, {} wrong, \
         {partial_count} partial after a second launch; {} runs that Slurm \
         lost or interrupted; {remaining_count} entries still in the spools",
        comparison.correct_count,
        comparison.lost.len(),
        comparison.wrong.len(),
        comparison.unverifiable_count,
    );
    let growth = cluster.query_database(
        "select count(*), sum(length(info) + length(name) + length(actor) + length(cluster)) \
         from txn_table where info like '%gpupower%'",
    );
    println!("transaction rows, and their bytes of text: {growth}");
    assert!(
        comparison.lost.is_empty() && comparison.wrong.is_empty(),
        "{comparison:?}"
    );
    assert!(
        comparison.correct_count > job_count / 2,
        "too few runs could be compared"
    );
    benchmark_stalled_slurmdbd(cluster);
}

/// How long a job holds its nodes after its end, while slurmdbd accepts connections and is stopped.
fn benchmark_stalled_slurmdbd(cluster: &Cluster) {
    for node_count in [1, 4] {
        let job = cluster.submit_job(
            &format!("--power-profile MAX-Q-Training -N{node_count} --gpus-per-node=8"),
            "touch /tmp/running; while [ -e /tmp/running ]; do sleep 0.02; done",
        );
        wait_until("the job to start", 60, || {
            fs::exists("/tmp/running").is_ok_and(|exists| exists)
        });
        cluster.slurmdbd().pause();
        let start = Instant::now();
        fs::remove_file("/tmp/running").expect("the job's file");
        cluster.wait_until_finished(job);
        let seconds = start.elapsed().as_secs_f64();
        println!("slurmdbd stalled: {node_count} nodes free {seconds:.2} s after the job's end");
        cluster.slurmdbd().resume();
        cluster.wait_for_record(job);
    }
}
