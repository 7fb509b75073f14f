//! `gpupower report`, `job` and `compare` against the sacct call under each, on a real slurmdbd and
//! MariaDB with simulated jobs.
//!
//! usage: report [JOBS] [--html]    With --html it prints the page of those jobs instead.

use std::process::{ExitCode, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use gpupower_accounting::{GpuUsage, NodeRecord, RunDetail};
use gpupower_base::Millijoules;
use gpupower_bench::median;
use gpupower_sandbox::{Cluster, ClusterSpec, Plugin, run_main_in_sandbox, write_file};
use serde_json::Value;

const ROUND_COUNT: usize = 3;
const TIMEOUT_SECONDS: u64 = 3600;
const MAX_JOB_COUNT: u64 = 20_000_000;
const ARRAY_ID: u64 = 50_000_000;
const TASK_COUNT: u64 = 10_000;
const WIDE_JOB_ID: u64 = 60_000_000;
const DAY: u64 = 86_400;
/// 2026-11-01T00:00:00 UTC.
const NOVEMBER: u64 = 1_793_491_200;
/// `DBD_MODIFY_JOB` in Slurm's slurmdbd_defs.h.
const MODIFY_JOB_ACTION: u32 = 1476;
const FACTORS: &str =
    "[report]\nprice_per_kwh = 0.18\ncurrency = 'EUR'\nco2_kg_per_kwh = 0.3\npue = 1.2";
const ACCOUNTS: [&str; 6] = [
    "language", "physics", "vision", "chem", "climate", "genomics",
];
const USER_COUNT: usize = 60;

/// The parameters of report.sql. The jobs end in the 30 days from `period_start`.
#[derive(Clone, Copy)]
struct JobBatch {
    first_id: u64,
    job_count: u64,
    period_start: u64,
    auto_share: f64,
    is_array: bool,
}

fn main() -> ExitCode {
    let (flags, numbers): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|arg| arg == "--html");
    let job_count = match &numbers[..] {
        [] => Some(1_000_000),
        [count] => count
            .parse()
            .ok()
            .filter(|count| (1..MAX_JOB_COUNT).contains(count)),
        _ => None,
    };
    let Some(job_count) = job_count else {
        eprintln!("usage: report [JOBS] [--html]");
        return ExitCode::from(2);
    };
    let november = JobBatch {
        first_id: job_count + 1,
        job_count,
        period_start: NOVEMBER,
        auto_share: 0.45,
        is_array: false,
    };
    let spec = ClusterSpec::default()
        .plugin(Plugin::Off)
        .gpupower_toml(FACTORS);
    run_main_in_sandbox(spec, |cluster| {
        add_users(cluster);
        if flags.is_empty() {
            benchmark_reports(cluster, november);
            benchmark_jobs(cluster);
        } else {
            print_page(cluster, november);
        }
    })
}

fn add_users(cluster: &Cluster) {
    let mut script = format!("add account {}\n", ACCOUNTS.join(","));
    for user in 0..USER_COUNT {
        let account = ACCOUNTS[user.isqrt() % ACCOUNTS.len()];
        script += &format!("add user user{user:02} account={account}\n");
    }
    cluster
        .run_as_root(&format!("sacctmgr -i <<END\n{script}exit\nEND"))
        .assert_success();
}

/// Returns the last line of output.
fn run_sql(cluster: &Cluster, sql: &str) -> String {
    write_file("/run/fill.sql", sql, 0o600);
    let client =
        "mariadb --no-defaults --skip-ssl -N --socket=/run/db.sock slurm_acct_db </run/fill.sql";
    let output = cluster
        .login_shell()
        .timeout(TIMEOUT_SECONDS)
        .run(client)
        .assert_success();
    output.lines().last().unwrap_or_default().to_owned()
}

/// Returns the joules of all records, for checking that a command did the whole work.
fn insert_jobs(cluster: &Cluster, batch: JobBatch) -> String {
    let JobBatch {
        first_id,
        job_count,
        period_start,
        auto_share,
        is_array,
    } = batch;
    let array_id = if is_array { first_id } else { 0 };
    let variables = format!(
        "set @first_id = {first_id}, @job_count = {job_count}, @period_start = {period_start},
           @period_seconds = 30 * {DAY}, @auto_share = {auto_share}, @array_id = {array_id},
           @modify_job_action = {MODIFY_JOB_ACTION};\n"
    );
    let script = include_str!("report.sql").replace("ROW_COUNT", &job_count.to_string());
    run_sql(cluster, &(variables + &script))
}

/// A job with eight GPUs on each node, with as much detail as its row holds. Returns its joules.
fn insert_wide_job(cluster: &Cluster, id: u64, node_count: u32) -> String {
    let node_names: Vec<_> = (1..=node_count).map(|index| format!("n{index}")).collect();
    let mut detail = RunDetail::new(id, node_names.clone());
    let to_gpu = |id| GpuUsage {
        id,
        energy: Some(Millijoules(2_000_000_000)),
        ..GpuUsage::default()
    };
    for node in node_names {
        let (duration_ms, gpus) = (3_600_000, (0..8).map(to_gpu).collect());
        detail.add_node_record(NodeRecord {
            node,
            duration_ms,
            gpus,
            ..NodeRecord::default()
        });
    }
    let total = detail.to_record(None);
    let sql = format!(
        "set sql_mode = '';
         insert into sandbox_job_table set job_db_inx = {id}, id_job = {id}, state = 3,
           het_job_offset = 4294967294, nodelist = 'n[1-{node_count}]', time_submit = {NOVEMBER},
           time_start = {NOVEMBER}, time_end = {NOVEMBER} + 3600, tres_alloc = '4={node_count},1001={}',
           admin_comment = '{total}', system_comment = '{}'",
        total.gpus,
        detail.format_comment(&total)
    );
    run_sql(cluster, &sql);
    total.energy_j.expect("energy").to_string()
}

/// Seconds, and the peak resident MiB of that one process without its children.
fn measure_command(cluster: &Cluster, line: &str) -> (f64, f64) {
    let mut command = cluster.login_shell().command(&format!("exec {line}"));
    command
        .env("SLURM_TIME_FORMAT", "%s")
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let start = Instant::now();
    let mut child = command.spawn().expect("bash");
    let parse_peak_kib = |status: String| {
        let (_, rest) = status.split_once("VmHWM:")?;
        rest.split_whitespace().next()?.parse().ok()
    };
    let mut peak_kib = 0.0;
    let status = loop {
        let status = fs::read_to_string(format!("/proc/{}/status", child.id()));
        peak_kib = status.ok().and_then(parse_peak_kib).unwrap_or(peak_kib);
        match child.try_wait().expect("a child") {
            Some(status) => break status,
            None => thread::sleep(
                (start.elapsed() / 200).clamp(Duration::from_millis(1), Duration::from_millis(20)),
            ),
        }
    };
    assert!(status.success(), "{line}: {status}");
    (start.elapsed().as_secs_f64(), peak_kib / 1024.0)
}

/// Runs `line` with a sacct that logs its arguments. Returns the JSON and the main sacct call.
fn trace_command(cluster: &Cluster, line: &str) -> (Value, String) {
    let wrapper =
        "#!/bin/bash\necho \"sacct ${*@Q}\" >>/run/spy/calls\nexec /usr/bin/sacct \"$@\"\n";
    write_file("/run/spy/sacct", wrapper, 0o755);
    write_file("/run/spy/calls", "", 0o644);
    let line = format!("PATH=/run/spy:$PATH {line} --format json");
    let json = cluster
        .login_shell()
        .timeout(TIMEOUT_SECONDS)
        .run(&line)
        .assert_success();
    let calls = fs::read_to_string("/run/spy/calls").expect("the calls");
    let call = calls
        .lines()
        .find(|call| !call.contains("--state="))
        .expect("a call of sacct");
    (serde_json::from_str(&json).expect("JSON"), call.to_owned())
}

/// The commands run in turn, so that a change in the machine's load affects all of them.
fn print_comparison(cluster: &Cluster, sacct: &str, lines: &[&str]) {
    let lines = [&[sacct], lines].concat();
    let mut samples = vec![Vec::new(); lines.len()];
    for _ in 0..ROUND_COUNT {
        for (line, samples) in lines.iter().zip(&mut samples) {
            samples.push(measure_command(cluster, line));
        }
    }
    let list_seconds =
        |samples: &[(f64, f64)]| Vec::from_iter(samples.iter().map(|sample| sample.0));
    let sacct_seconds = median(list_seconds(&samples[0]));
    for (label, samples) in ["sacct"].iter().chain(&lines[1..]).zip(&samples) {
        let seconds = median(list_seconds(samples));
        let peak_mib = samples.iter().map(|sample| sample.1).fold(0.0, f64::max);
        println!(
            "  {seconds:8.3} s {:5.2}x {peak_mib:7.1} MiB  {label}  {:.3?}",
            seconds / sacct_seconds,
            list_seconds(samples)
        );
    }
}

fn benchmark_reports(cluster: &Cluster, batch: JobBatch) {
    let expected_joules = insert_jobs(cluster, batch);
    let by_account = "gpupower report --month 2026-11 --by account";
    let (json, sacct) = trace_command(cluster, by_account);
    assert_eq!(json["total"]["energy_j"].to_string(), expected_joules);
    let (major, minor) = cluster.slurm_release();
    println!("{} jobs, Slurm {major}.{minor:02}", batch.job_count);
    let by_job = "gpupower report --month 2026-11 --by job --format csv";
    print_comparison(cluster, &sacct, &[by_account, by_job]);
}

fn benchmark_jobs(cluster: &Cluster) {
    let benchmark_job = |title: &str, id: u64, expected_joules: String| {
        let job = format!("gpupower job {id} --wait");
        let (json, sacct) = trace_command(cluster, &job);
        assert_eq!(json["energy_j"].to_string(), expected_joules);
        println!("{title}");
        print_comparison(
            cluster,
            &sacct,
            &[&job, &format!("gpupower compare {id} {id}")],
        );
    };
    let array = JobBatch {
        first_id: ARRAY_ID,
        job_count: TASK_COUNT,
        period_start: NOVEMBER,
        auto_share: 0.45,
        is_array: true,
    };
    benchmark_job(
        &format!("An array of {TASK_COUNT} tasks"),
        ARRAY_ID,
        insert_jobs(cluster, array),
    );
    for node_count in [1, 1000] {
        let id = WIDE_JOB_ID + u64::from(node_count);
        benchmark_job(
            &format!("A job on {node_count} nodes"),
            id,
            insert_wide_job(cluster, id, node_count),
        );
    }
}

fn print_page(cluster: &Cluster, november: JobBatch) {
    let october = JobBatch {
        first_id: 1,
        period_start: NOVEMBER - 30 * DAY,
        auto_share: 0.1,
        ..november
    };
    for batch in [october, november] {
        insert_jobs(cluster, batch);
    }
    let page = cluster.run_as_root("gpupower report --month 2026-11 --by account --format html");
    println!("{}", page.assert_success());
}
