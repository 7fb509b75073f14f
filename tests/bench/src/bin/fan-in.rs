//! The time until the total of a large job is in slurmdbd: `fan-in [NODES]`.
//!
//! The collector is a real publisher on node n1. Every other node is synthetic: its record is one
//! real message through n1's slurmd, and it receives no acknowledgement.

use std::process::{Child, Command};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use gpupower_accounting::publish::{
    PeerMessage, PublisherOptions, Submission, get_collector_socket, run_publisher,
};
use gpupower_accounting::{GpuUsage, NodeRecord, Record, Spool, SpoolEntry, ThrottleDurations};
use gpupower_base::store::Store;
use gpupower_base::{GpuSettings, Millijoules, Milliwatts};
use gpupower_bench::{HOOK, benchmark_interleaved, median, parse_size_argument, time_command};
use gpupower_sandbox::{Cluster, ClusterSpec, Plugin, run_main_in_sandbox, wait_for, wait_until};
use gpupower_slurm::transport::{Message, Transport};
use gpupower_slurm::{JobEnv, Slurm};

/// Makes this program run the publisher, on the node where it is started.
const PUBLISHER_VARIABLE: &str = "FAN_IN_PUBLISHER";
const SENDER_THREAD_COUNT: usize = 8;
const GPUS_PER_NODE: u32 = 8;
const ALICE_UID: u32 = 2001;

/// How the synthetic nodes' messages are divided among helper processes.
#[derive(Clone, Copy)]
enum Senders {
    /// As on a cluster, except that all of the processes share this machine's cores.
    ProcessPerNode,
    /// Leaves out the cost that each node of a cluster bears itself.
    SharedProcesses,
}

struct FinishedJob {
    id: u32,
    start_time: i64,
    node_count: usize,
}

fn main() {
    if std::env::var_os(PUBLISHER_VARIABLE).is_some() {
        let options = PublisherOptions {
            hook_program: HOOK.into(),
            config_path: Default::default(),
        };
        return run_publisher(&options).expect("the publisher runs");
    }
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .state_kib(200_000);
    run_main_in_sandbox(spec, |cluster| {
        // A state directory belongs to one host name, and this program fills n1's spool.
        std::fs::write("/proc/sys/kernel/hostname", "n1").expect("the sandbox's host name");
        let isolation = cluster.query_database("show variables like 'innodb_snapshot_isolation'");
        println!("Slurm {:?}, {isolation}", cluster.slurm_release());
        let node_count = parse_size_argument(1000);
        for (node_count, senders, label) in [
            (node_count, Senders::ProcessPerNode, "a sender process each"),
            (node_count, Senders::SharedProcesses, "shared senders"),
            (node_count * 10, Senders::SharedProcesses, "shared senders"),
        ] {
            let seconds = time_publication(cluster, node_count, senders);
            let log = cluster.query_database(
                "select count(*), sum(length(info)) from txn_table \
                 where name = (select name from txn_table order by id desc limit 1)",
            );
            let (transaction_count, byte_count) = log.split_once('\t').expect("two columns");
            println!(
                "{node_count} nodes, {label}: the exact total after {seconds:.2} s, \
                 in {transaction_count} transaction(s) of {byte_count} bytes"
            );
        }
        benchmark_large_log(cluster);
        if cluster.slurm_release() >= (25, 11) {
            benchmark_consumed_energy(cluster);
        }
        benchmark_publisher_resources(cluster);
    })
}

/// Runs a job, and edits its row to say that it ran on `node_count` nodes.
fn create_finished_job(cluster: &Cluster, node_count: usize) -> FinishedJob {
    let id = cluster.run_job("", "true");
    cluster.wait_for_final_state(id);
    let (node_list, gpu_count) = (
        format_node_list(node_count),
        node_count as u32 * GPUS_PER_NODE,
    );
    let start_time = cluster.query_database(&format!(
        "update sandbox_job_table set nodelist='{node_list}', nodes_alloc={node_count}, \
         tres_alloc='1=1,4={node_count},1001={gpu_count}' where id_job={id};
         select time_start from sandbox_job_table where id_job={id}"
    ));
    FinishedJob {
        id,
        start_time: start_time.parse().expect("a time"),
        node_count,
    }
}

fn format_node_list(node_count: usize) -> String {
    format!("n[1-{node_count}]")
}

fn build_entry(job: &FinishedJob, node_number: usize) -> SpoolEntry {
    let build_gpu = |id| GpuUsage {
        id,
        energy: Some(Millijoules(
            2_000_000_000 + node_number as u64 * 1001 + u64::from(id),
        )),
        effective: GpuSettings {
            limit: Some(Milliwatts(595_000)),
            ..GpuSettings::default()
        },
        throttled: ThrottleDurations {
            power_cap_ms: Some(3_000_000),
            thermal_ms: Some(0),
            power_brake_ms: Some(0),
        },
        celsius: Some(60),
        ..GpuUsage::default()
    };
    let record = NodeRecord {
        job: job.id,
        node: format!("n{node_number}"),
        duration_ms: 3_600_000,
        gpus: (0..GPUS_PER_NODE).map(build_gpu).collect(),
        ..NodeRecord::default()
    };
    let env = JobEnv {
        uid: ALICE_UID,
        start_time: Some(job.start_time),
        ..JobEnv::default()
    };
    SpoolEntry {
        node_list: Some(format_node_list(job.node_count)),
        ..SpoolEntry::new(record, &env, Slurm::default(), Default::default())
    }
}

fn build_message(entry: &SpoolEntry) -> Message {
    let submission = Submission {
        name: entry.name(),
        run: entry.run,
        record: entry.record.clone(),
    };
    let message = PeerMessage::Submit {
        sender: entry.record.node.clone(),
        node_list: entry.node_list.clone().unwrap_or_default(),
        submissions: vec![submission],
    };
    Message {
        nodes: "n1".to_owned(),
        socket: get_collector_socket("n1").display().to_string(),
        payload: message.encode(),
    }
}

fn enqueue_entries(cluster: &Cluster, entries: impl Iterator<Item = SpoolEntry>) {
    let store = Store::open(&cluster.state_dir("n1")).expect("n1's state directory");
    for entry in entries {
        Spool::new(&store)
            .enqueue(&entry, "entry.json")
            .expect("n1's spool");
    }
}

/// A publisher on n1, which is killed when this is dropped.
struct PublisherProcess(Child);

impl PublisherProcess {
    fn start(cluster: &Cluster) -> Self {
        let program = std::env::current_exe().expect("this program's path");
        let socket = cluster.run_dir("n1").join("publish/n1.sock");
        let _ = std::fs::remove_file(&socket);
        let line = format!("{PUBLISHER_VARIABLE}=1 exec {}", program.display());
        let process = Self(
            cluster
                .node_shell("n1")
                .command(&line)
                .spawn()
                .expect("bash"),
        );
        wait_until("the publisher's socket", 120, || socket.exists());
        process
    }

    fn read_proc_file(&self, name: &str) -> String {
        std::fs::read_to_string(format!("/proc/{}/{name}", self.0.id())).expect("a live child")
    }
}

impl Drop for PublisherProcess {
    fn drop(&mut self) {
        self.0
            .kill()
            .and_then(|()| self.0.wait())
            .expect("a live child");
    }
}

/// The seconds from the first node's message until sacct shows the exact total.
fn time_publication(cluster: &Cluster, node_count: usize, senders: Senders) -> f64 {
    let job = create_finished_job(cluster, node_count);
    let entries: Vec<_> = (1..=node_count)
        .map(|number| build_entry(&job, number))
        .collect();
    let expected: Millijoules = entries
        .iter()
        .filter_map(|entry| entry.record.energy())
        .sum();
    let messages: Vec<_> = entries[1..].iter().map(build_message).collect();
    let transport = Transport::new(&Slurm::default(), HOOK.as_ref());
    enqueue_entries(cluster, entries.into_iter().take(1));
    let _publisher = PublisherProcess::start(cluster);

    let start = Instant::now();
    let send_share = |share: &[Message]| {
        let batch_size = match senders {
            Senders::ProcessPerNode => 1,
            Senders::SharedProcesses => share.len(),
        };
        for batch in share.chunks(batch_size) {
            let results = transport.send_messages(batch, Duration::from_secs(600));
            results
                .expect("the helper")
                .into_iter()
                .for_each(|result| result.expect("a delivery"));
        }
    };
    thread::scope(|scope| {
        for share in messages.chunks(messages.len().div_ceil(SENDER_THREAD_COUNT)) {
            scope.spawn(|| send_share(share));
        }
    });
    let total: Record = wait_for("the total", 300, || {
        let total = cluster.query_sacct(job.id, "admincomment").parse().ok();
        total.filter(Record::is_complete)
    });
    let seconds = start.elapsed().as_secs_f64();
    assert_eq!(total.energy_j, Some(expected.joules()));
    assert_eq!(total.gpus, node_count as u32 * GPUS_PER_NODE);
    let spool = cluster.state_dir("n1").join("spool");
    wait_until("n1's spool to empty", 60, || {
        spool.read_dir().expect("the spool").count() == 0
    });
    seconds
}

fn benchmark_large_log(cluster: &Cluster) {
    let time_small_job = || {
        median(
            (0..3)
                .map(|_| time_publication(cluster, 4, Senders::ProcessPerNode))
                .collect(),
        )
    };
    let with_empty_log = time_small_job();
    cluster.query_database(
        "insert into txn_table (timestamp, action, name, actor, cluster, info) \
         select unix_timestamp() - 600 - seq, t.action, concat('job_db_inx=', seq), 'root', 'sandbox', \
         left(t.info, 200) from seq_1_to_1000000, \
         (select action, info from txn_table order by id desc limit 1) t",
    );
    println!(
        "4 nodes: {with_empty_log:.2} s with an empty log, {:.2} s with a million more rows",
        time_small_job()
    );
}

fn benchmark_consumed_energy(cluster: &Cluster) {
    let job = create_finished_job(cluster, 1).id;
    let time_write = |assignments: &[&str]| {
        let arguments = ["-i", "modify", "job", &format!("jobid={job}"), "set"];
        time_command(Command::new("sacctmgr").args(arguments).args(assignments))
    };
    let [plain_ms, with_tres_ms] = benchmark_interleaved(
        51,
        [&mut || time_write(&["AdminComment=x"]), &mut || {
            time_write(&["AdminComment=x", "TRES=energy=5"])
        }],
    );
    // The write makes the next hourly roll-up start again from the job's start.
    let columns = "id_assoc, id_qos, id_resv, id_wckey, id_user, id_group, het_job_id, het_job_offset, \
                   state_reason_prev, cpus_req, job_name, nodes_alloc, `partition`, priority, state, \
                   tres_alloc, tres_req";
    cluster.query_database(&format!(
        "insert into sandbox_job_table (job_db_inx, id_job, time_submit, time_eligible, time_start, time_end, {columns}) \
         select 1000 + seq, 1000 + seq, @t := unix_timestamp() - 4000 - seq * 6, @t, @t, @t + 3600, {columns} \
         from seq_1_to_100000, sandbox_job_table where id_job={job}"
    ));
    let [hour_s, day_s, week_s] = [1, 24, 168].map(|hours| {
        let arguments = ["-i", "rollup", &format!("now-{hours}hours"), "now"];
        time_command(Command::new("sacctmgr").args(arguments)) / 1000.0
    });
    println!(
        "ConsumedEnergy: a write takes {with_tres_ms:.1} ms against {plain_ms:.1} ms; at 100,000 jobs a week, \
         rolling up 1 hour takes {hour_s:.2} s, 1 day {day_s:.2} s, 7 days {week_s:.2} s"
    );
}

/// The publisher's peak memory and its own CPU time while slurmdbd is down.
fn benchmark_publisher_resources(cluster: &Cluster) {
    const INTERVAL: Duration = Duration::from_secs(5);
    cluster.slurmdbd().kill();
    let mut job_ids = 1..;
    for (added_count, entry_count) in [(0, 0), (2000, 2000), (18_000, 20_000)] {
        let jobs = job_ids.by_ref().take(added_count);
        let jobs = jobs.map(|id| FinishedJob {
            id,
            start_time: 1_800_000_000,
            node_count: 1,
        });
        enqueue_entries(cluster, jobs.map(|job| build_entry(&job, 1)));
        let publisher = PublisherProcess::start(cluster);
        let read_cpu_ns = || -> u64 {
            let statistics = publisher.read_proc_file("schedstat");
            statistics
                .split(' ')
                .next()
                .and_then(|ns| ns.parse().ok())
                .expect("nanoseconds")
        };
        sleep(Duration::from_secs(1));
        let start_ns = read_cpu_ns();
        sleep(INTERVAL);
        let cpu_percent = 100.0 * (read_cpu_ns() - start_ns) as f64 / INTERVAL.as_nanos() as f64;
        let status = publisher.read_proc_file("status");
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
        println!(
            "{entry_count} spool entries, slurmdbd down: {cpu_percent:.3}% of a core, peak memory {}",
            peak.expect("VmHWM").trim()
        );
    }
}
