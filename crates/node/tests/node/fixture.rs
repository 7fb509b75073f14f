//! A node in a temporary directory, with two fake GPUs and stubs for Slurm's commands. It starts no
//! agent and has no slurmdbd, so node records go to the log alone.
#![allow(dead_code, reason = "the tests of three crates each use a part")]

use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, io::Write};

use gpupower_accounting::NodeRecord;
use gpupower_base::store::Store;
use gpupower_base::time::get_current_time;
use gpupower_base::{Megahertz, Milliwatts, SettingValue};
use gpupower_config::JobLookup;
use gpupower_device::fake::{FakeBackend, FakeDevice};
use gpupower_device::{Device, ThrottleReasons};
use gpupower_node::lifecycle::{ClaimRequest, acquire_gpus};
use gpupower_node::site::{LimitValue, SiteLimit};
use gpupower_node::wake::WakeReason;
use gpupower_node::{Job, JobGpu, Node};
use gpupower_profiles::{ConfigPath, Power};
use gpupower_protocol::Hook;
use gpupower_slurm::JobEnv;
use jiff::Timestamp;

const DIRECTORY_VARIABLE: &str = "GPUPOWER_TEST_NODE";

const PROFILES: &str = r#"
profiles.cap = { power_limit = "400W" }
profiles.both = { power_limit = "500W", max_gpu_clock = "1410MHz" }
profiles.strict = { power_limit = "420W", required = true }
"#;

/// Logs its arguments to `NAME.calls` and prints `NAME.output`. It fails without that file.
const COMMAND_STUB: &str = "#!/bin/sh\necho \"$*\" >>\"$0.calls\"\nexec cat \"$0.output\"\n";

struct RecordLogger(Mutex<Vec<NodeRecord>>);

static RECORDS: RecordLogger = RecordLogger(Mutex::new(Vec::new()));

impl log::Log for RecordLogger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, message: &log::Record) {
        let line = message.args().to_string();
        eprintln!("{}: {line}", message.level());
        self.0.lock().unwrap().extend(line.parse::<NodeRecord>());
    }

    fn flush(&self) {}
}

pub struct TestNode {
    pub gpus: [Arc<FakeDevice>; 2],
    pub store: Store,
    directory: PathBuf,
    agent_socket: UnixDatagram,
}

/// Runs the calling test again in a child process, whose `SLURM_CONF` is not this host's.
pub fn run_on_test_node(test: impl FnOnce(&TestNode)) {
    if let Some(directory) = env::var_os(DIRECTORY_VARIABLE) {
        let node = TestNode::create(directory.into());
        test(&node);
        return node.write_file("passed", "");
    }
    let directory = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args([std::thread::current().name().unwrap(), "--exact"])
        .env(DIRECTORY_VARIABLE, directory.path())
        .env("SLURM_CONF", directory.path().join("slurm.conf"))
        .env("SLURMD_NODENAME", "test-node")
        .output()
        .unwrap();
    assert!(
        directory.path().join("passed").exists(),
        "{}",
        String::from_utf8_lossy(&output.stdout)
    );
}

pub fn build_limit(watts: u64) -> SettingValue {
    SettingValue::PowerLimit(Milliwatts::from_watts(watts))
}

/// The readings of a busy GPU under a 1200 MHz lock.
pub fn simulate_locked_load(gpu: &FakeDevice) {
    let telemetry = &mut gpu.lock_state().telemetry;
    (telemetry.utilization_pct, telemetry.clock) = (Some(100), Some(Megahertz(1215)));
    telemetry.throttle_reasons = Some(ThrottleReasons::empty());
}

/// A one-node job's environment. An empty `option` is none.
pub fn build_job_env(id: u32, gpus: &[u32], option: &str) -> JobEnv {
    JobEnv {
        id,
        node: "test-node".into(),
        nodes: Some(1),
        gpus: gpus.to_vec(),
        visible: gpus
            .iter()
            .map(|index| format!("GPU-fake-{index}"))
            .collect(),
        option: Some(option.to_owned()).filter(|option| !option.is_empty()),
        ..JobEnv::default()
    }
}

pub fn format_record(record: &NodeRecord) -> String {
    let energy = record
        .energy()
        .map_or("no energy".into(), |energy| energy.to_string());
    let profile = record.profile.as_deref().unwrap_or("none");
    format!(
        "job {}: {profile}, {energy}, {}\n",
        record.job,
        record.all_flags()
    )
}

impl TestNode {
    fn create(directory: PathBuf) -> Self {
        log::set_logger(&RECORDS).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        // A store that is opened before its directory exists has no mirror under /run.
        let store = Store::open_read_only(&directory.join("state"));
        store.create_directory("").unwrap();
        let node = Self {
            gpus: [0, 1].map(FakeDevice::new),
            agent_socket: UnixDatagram::bind(store.path("agent.sock")).unwrap(),
            store,
            directory,
        };
        node.agent_socket.set_nonblocking(true).unwrap();
        for command in ["squeue", "sinfo", "scontrol"] {
            node.write_file(command, COMMAND_STUB);
            node.write_file(&format!("{command}.output"), "");
        }
        node.write_file("profiles.toml", PROFILES);
        node.write_file("gres.conf", "Name=gpu File=/dev/nvidia[0-1]\n");
        node.write_slurm_conf("");
        node.write_config("");
        node
    }

    pub fn write_file(&self, name: &str, text: &str) {
        let mut options = fs::File::options();
        let file = options
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o700)
            .open(self.directory.join(name));
        file.unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn write_slurm_conf(&self, extra_lines: &str) {
        self.write_file(
            "slurm.conf",
            &format!("NodeName=test-node Gres=gpu:2\n{extra_lines}\n"),
        );
    }

    pub fn write_config(&self, extra_lines: &str) {
        let directory = self.directory.display();
        let paths = format!(
            "state_dir = '{directory}/state'\nslurm_bin_dir = '{directory}'\nnvml_library = '{directory}/absent.so'"
        );
        self.write_file("gpupower.toml", &format!("{paths}\n{extra_lines}\n"));
    }

    /// Makes the stub of `command` fail from now on.
    pub fn break_command(&self, command: &str) {
        fs::remove_file(self.directory.join(format!("{command}.output"))).unwrap();
    }

    /// The calls of scontrol that change a node's state.
    pub fn read_node_updates(&self) -> String {
        let calls = fs::read_to_string(self.directory.join("scontrol.calls")).unwrap_or_default();
        calls
            .split_inclusive('\n')
            .filter(|call| call.starts_with("update"))
            .collect()
    }

    /// The context of a new hook process.
    pub fn open_node(&self) -> Node {
        let hook = Hook {
            program: self.directory.join("absent-hook"),
            config: ConfigPath(Some(self.directory.join("gpupower.toml"))),
        };
        let node = Node::new(hook, |_| Ok(self.store.clone())).unwrap();
        assert!(node.config_error.is_none(), "{:?}", node.config_error);
        node.with_session(FakeBackend::open_session(
            &self.gpus,
            Duration::from_secs(2),
        ))
    }

    /// Starts a job without the prolog crate, and discards the writes.
    pub fn start_job(&self, env: JobEnv) -> Job {
        let node = self.open_node();
        let mut job = Job {
            lacks_slurmdbd: true,
            is_prolog_done: true,
            ..Job::new(&node, env)
        };
        let lookup = JobLookup::from_env(&node.config, &job.slurm, &job.env);
        let decision =
            node.config
                .select_for_job(&lookup, job.env.option.as_deref(), job.start_time);
        (job.profile, job.requested) = (decision.requested.clone(), decision.requested);
        let to_job_gpu = |&id: &u32| JobGpu {
            id,
            gpu: Some(self.gpus[id as usize].get_ref().clone()),
            ..JobGpu::default()
        };
        job.gpus = job.env.gpus.iter().map(to_job_gpu).collect();
        node.save_job(&mut job).unwrap();
        let request = ClaimRequest {
            job: job.env.id,
            selection: decision.selection,
            is_enforcing: job.is_enforcing,
            ..ClaimRequest::default()
        };
        assert_eq!(acquire_gpus(&node, &mut job.gpus, &request).failures, []);
        node.save_job(&mut job).unwrap();
        self.take_writes();
        job
    }

    /// 420 W for each GPU.
    pub fn save_site_limit(&self, until: Option<Timestamp>) {
        let limit = SiteLimit {
            name: Default::default(),
            start: None,
            value: LimitValue::PerGpu(Power::Absolute(Milliwatts::from_watts(420))),
            since: get_current_time(),
            until,
        };
        SiteLimit::save_all(&self.store, vec![limit]).unwrap();
    }

    /// Advances each GPU's energy counter.
    pub fn add_energy(&self, joules: u64) {
        for gpu in &self.gpus {
            gpu.lock_state().telemetry.energy.as_mut().unwrap().0 += joules * 1000;
        }
    }

    /// The writes since the previous call, by GPU.
    pub fn take_writes(&self) -> String {
        let mut text = String::new();
        for (index, gpu) in self.gpus.iter().enumerate() {
            text.extend(
                gpu.take_writes()
                    .lines()
                    .map(|write| format!("GPU {index}: {write}\n")),
            );
        }
        text
    }

    /// The node records since the previous call.
    pub fn take_records(&self) -> Vec<NodeRecord> {
        std::mem::take(&mut RECORDS.0.lock().unwrap())
    }

    /// The writes, and then the node records, since the previous call.
    pub fn take_effects(&self) -> String {
        self.take_writes()
            + &self
                .take_records()
                .iter()
                .map(format_record)
                .collect::<String>()
    }

    pub fn take_wake_reasons(&self) -> Vec<WakeReason> {
        let mut buffer = [0; 64];
        std::iter::from_fn(|| {
            let length = self.agent_socket.recv(&mut buffer).ok()?;
            Some(serde_json::from_slice(&buffer[..length]).unwrap())
        })
        .collect()
    }
}
