//! Shared helpers: jobs that block until released, and assertions on the simulator and records.

use std::fs;
use std::path::PathBuf;

pub use gpupower_sandbox::parse_record;
use gpupower_sandbox::{
    Cluster, ClusterSpec, PLUGIN, Record, get_suite, run_in_sandbox, wait_until, write_file,
};

pub const HOOK_PATH: &str = "/usr/local/lib/gpupower/gpupower-hook";
pub const TRAINING_OPTION: &str = "--power-profile MAX-Q-Training";
pub const LOAD_COMMAND: &str = "gpu-load --seconds 0.3";

/// Defines the profile `both`: a power limit and a clock lock.
pub const CAP_AND_LOCK_PROFILE: &str =
    "[profiles.both]\npower_limit = \"500W\"\nmax_gpu_clock = \"1410MHz\"\n";

/// Signals [`wait_until_started`], then blocks until [`unblock_job`].
pub const BLOCKING_SCRIPT: &str = "touch /tmp/started-$SLURM_JOB_ID
    until rm /tmp/finish-$SLURM_JOB_ID 2>/dev/null; do sleep 0.05; done";

/// Whether this is the one release on which the AMD tests that do not depend on Slurm's run.
pub fn is_amd_suite() -> bool {
    get_suite() == "forky"
}

/// Runs `test` on a cluster of H100, and in the AMD suite on one of MI300X too. `build_spec` takes
/// the board.
pub fn run_on_both_vendors(build_spec: impl Fn(&str) -> ClusterSpec, test: impl Fn(&Cluster)) {
    run_in_sandbox(build_spec("H100"), &test);
    if is_amd_suite() {
        run_in_sandbox(build_spec("MI300X"), &test);
    }
}

/// The default power limit of n1's H100 or MI300X, and that of [`TRAINING_OPTION`], in watts.
pub fn get_board_limits(cluster: &Cluster) -> (u32, u32) {
    if cluster.sim("n1").is_amd() {
        (750, 675)
    } else {
        (700, 595)
    }
}

/// Submits a job that runs a short load and then blocks. Returns once the load has ended.
#[track_caller]
pub fn submit_blocking_job(cluster: &Cluster, args: &str) -> u32 {
    let job = cluster.submit_job(args, &format!("srun {LOAD_COMMAND}\n{BLOCKING_SCRIPT}"));
    wait_until_started(job);
    job
}

/// Waits until `job` reaches [`BLOCKING_SCRIPT`].
#[track_caller]
pub fn wait_until_started(job: u32) {
    let path = format!("/tmp/started-{job}");
    wait_until(&format!("job {job} to start"), 60, || {
        fs::remove_file(&path).is_ok()
    });
}

/// Lets `job` continue after [`BLOCKING_SCRIPT`].
pub fn signal_blocking_script(job: u32) {
    write_file(format!("/tmp/finish-{job}"), "", 0o666);
    // Fails if a job of root's has removed the file already.
    std::os::unix::fs::chown(format!("/tmp/finish-{job}"), Some(2001), None).ok();
}

/// Ends [`BLOCKING_SCRIPT`], and waits until `job` has left the queue.
#[track_caller]
pub fn unblock_job(cluster: &Cluster, job: u32) {
    signal_blocking_script(job);
    cluster.wait_until_finished(job);
}

/// Each GPU's power limit in watts, ordered by minor number.
pub fn read_power_limits(cluster: &Cluster, node: &str) -> Vec<u32> {
    let mut gpus = cluster.sim(node).gpus();
    gpus.sort_by_key(|gpu| gpu.minor);
    gpus.iter().map(|gpu| gpu.limit_w()).collect()
}

/// The minor numbers of the GPUs on which a setter was called.
pub fn list_written_minors(cluster: &Cluster, node: &str) -> Vec<u32> {
    let writes = cluster.sim(node).writes();
    let mut minors: Vec<u32> = writes.iter().map(|write| write.minor).collect();
    minors.sort_unstable();
    minors.dedup();
    minors
}

/// Asserts that every GPU has its default settings and that no node is drained.
#[track_caller]
pub fn assert_default_settings(cluster: &Cluster) {
    for node in cluster.nodes() {
        for gpu in cluster.sim(node).gpus() {
            assert!(gpu.is_stock(), "{node}: {gpu:?}");
        }
    }
    cluster.assert_no_drain();
}

/// Reads the simulator's energy counters. Idle simulated GPUs draw no power, so only loads count.
pub struct EnergyMeter {
    start_mj: u64,
}

impl EnergyMeter {
    pub fn start(cluster: &Cluster) -> Self {
        Self {
            start_mj: read_total_energy_mj(cluster),
        }
    }

    /// The energy since [`EnergyMeter::start`], formatted as in a record.
    #[track_caller]
    pub fn joules(&self, cluster: &Cluster) -> String {
        let used_mj = read_total_energy_mj(cluster) - self.start_mj;
        assert!(used_mj > 0, "no load has run");
        ((used_mj + 500) / 1000).to_string()
    }
}

fn read_total_energy_mj(cluster: &Cluster) -> u64 {
    let nodes = cluster.nodes().into_iter();
    let gpus = nodes.flat_map(|node| cluster.sim(node).gpus());
    gpus.map(|gpu| gpu.energy_mj).sum()
}

/// `expected` is a list of `key=value` words. `key=` asserts that the key is absent.
#[track_caller]
pub fn assert_record_matches(record: &Record, expected: &str) {
    for (key, value) in parse_record(expected) {
        let actual = record.get(&key).map_or("", String::as_str);
        assert!(
            actual.eq_ignore_ascii_case(&value),
            "{key}={value} expected in {record:?}"
        );
    }
}

#[track_caller]
pub fn assert_text_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "{expected:?} expected in:\n{text}");
}

pub fn list_spool_entries(cluster: &Cluster, node: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(cluster.state_dir(node).join("spool"));
    let entries = entries.into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).collect()
}

/// Waits until every node's spool is empty.
#[track_caller]
pub fn wait_until_published(cluster: &Cluster) {
    wait_until("the spools to empty", 90, || {
        let nodes = cluster.nodes();
        nodes
            .iter()
            .all(|node| list_spool_entries(cluster, node).is_empty())
    });
}

/// A command line that runs the hook's `subcommand` as slurmd would for a job of alice's.
pub fn build_hook_command(subcommand: &str, job: u32, gpus: &str, option: &str) -> String {
    let option = if option.is_empty() {
        String::new()
    } else {
        format!("SPANK_GPUPOWER_PROFILE='{option}'")
    };
    format!(
        "env SLURM_JOB_ID={job} SLURM_JOB_UID=2001 SLURM_JOB_USER=alice SLURM_JOB_NUM_NODES=1 \
         SLURM_JOB_GPUS={gpus} {option} {HOOK_PATH} {subcommand}"
    )
}

/// Cancels the two-minute delay that Slurm imposes on a requeued job.
pub fn start_requeued_job(cluster: &Cluster, job: u32) {
    wait_until("the job to be pending", 60, || {
        let state = cluster.run_as_root(&format!("squeue -h -j {job} -o %T"));
        state.stdout.trim() == "PENDING"
    });
    // slurmd rejects a run that starts in the second in which the previous run was killed.
    cluster
        .run_as_root(&format!("sleep 2; scontrol update job={job} starttime=now"))
        .assert_success();
}

/// The output of `gpupower job` for alice.
pub fn query_job_json(cluster: &Cluster, job: impl std::fmt::Display) -> serde_json::Value {
    let output = cluster.run_as_alice(&format!("gpupower --format json job {job}"));
    serde_json::from_str(&output.assert_success()).expect("JSON")
}

/// The installed plugin with its exported `plugin_version` changed to Slurm 21.08.
pub fn build_plugin_for_other_release() -> Vec<u8> {
    use object::{Object, ObjectSection, ObjectSymbol};

    let mut bytes = fs::read(PLUGIN).expect(PLUGIN);
    let elf = object::File::parse(&*bytes).expect("an ELF file");
    let mut symbols = elf.dynamic_symbols();
    let symbol = symbols.find(|symbol| symbol.name() == Ok("plugin_version"));
    let symbol = symbol.expect("the symbol plugin_version");
    let section = elf.section_by_index(symbol.section_index().expect("a defined symbol"));
    let section = section.expect("the symbol's section");
    let (section_offset, _) = section.file_range().expect("a section with file data");
    let offset = (section_offset + symbol.address() - section.address()) as usize;
    bytes[offset..offset + 4].copy_from_slice(&(21_u32 << 16 | 8 << 8).to_ne_bytes());
    bytes
}
