//! A node's state directory. The public methods are for tests, and panic on failure.

use crate::store::{self, Locked};
use crate::{Action, Fault, Gpu, Node, NodeSpec};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::{env, io};

pub(crate) const NODE: &str = "node.json";
pub(crate) const WRITES: &str = "writes.log";
pub(crate) const SESSIONS: &str = "sessions.log";

/// One call of a setter.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Write {
    pub minor: u32,
    /// Without `nvmlDevice` and a version suffix: `SetPowerManagementLimit`.
    pub call: String,
    /// The arguments: milliwatts, two clocks, or profile IDs (after the operation, for Update).
    pub value: Vec<u32>,
    pub pid: u32,
    /// `UNKNOWN` if a fault hung or killed the caller before the call took effect.
    pub result: u32,
    pub job: Option<String>,
    /// Since the Unix epoch.
    pub time_ms: u64,
}

/// One call of `nvmlInit`, successful or not, or one write to an AMD GPU.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub pid: u32,
    pub argv: Vec<String>,
    pub job: Option<String>,
}

/// Keeps a GPU initialised until dropped. It is a shared lock, so the kernel releases it
/// however the process ends.
#[derive(Debug)]
pub struct Client {
    _lock: Locked,
    sim: Sim,
    slot: usize,
}

impl Client {
    /// Like [`Sim::edit`], but touches only this GPU's file.
    pub fn edit<R>(&self, change: impl FnOnce(&mut Gpu) -> R) -> R {
        self.sim.edit_slot(self.slot, change)
    }
}

#[derive(Debug, Clone)]
pub struct Sim {
    dir: PathBuf,
}

fn create_module(directory: &Path) -> io::Result<()> {
    fs::create_dir_all(directory)?;
    fs::write(directory.join("initstate"), "live\n")
}

impl Sim {
    pub fn create(dir: impl AsRef<Path>, spec: &NodeSpec) -> Self {
        let sim = Self::open(dir);
        sim.expect(sim.create_files(spec));
        sim
    }

    pub fn open(dir: impl AsRef<Path>) -> Self {
        Self {
            dir: dir.as_ref().into(),
        }
    }

    /// The node in `$NVML_SIM_DIR`, or else `/run/nvml-sim`.
    pub fn from_env() -> Self {
        Self::open(env::var_os("NVML_SIM_DIR").unwrap_or("/run/nvml-sim".into()))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn exists(&self) -> bool {
        self.dir.join(NODE).exists()
    }

    /// The path of a private copy of the library that serves this node whatever the environment
    /// says, so that tests in one process can each have their own. Cargo builds the original
    /// beside the test binaries of any package that depends on this one.
    pub fn library(&self) -> PathBuf {
        let copy = self.dir.join("libnvidia-ml.so.1");
        if !copy.exists() {
            let exe = self.expect(env::current_exe());
            let directories = exe.ancestors().skip(1).take(2);
            let built = directories
                .flat_map(|dir| [dir.join("deps/libnvml_sim.so"), dir.join("libnvml_sim.so")])
                .find(|path| path.exists());
            self.expect(fs::copy(built.expect("libnvml_sim.so is not built"), &copy));
        }
        copy
    }

    /// A substitute for `/sys/module`, whose driver's directory is new after each reload.
    pub fn module_dir(&self) -> PathBuf {
        self.dir.join("module")
    }

    /// A substitute for `/sys/class`.
    pub fn class_dir(&self) -> PathBuf {
        self.dir.join("class")
    }

    pub fn is_amd(&self) -> bool {
        self.module_dir().join("amdgpu").exists()
    }

    pub fn node(&self) -> Node {
        self.edit_node(|node| node.clone())
    }

    pub fn edit_node<R>(&self, change: impl FnOnce(&mut Node) -> R) -> R {
        self.expect(store::update(&self.dir.join(NODE), |node| Ok(change(node))))
    }

    pub fn gpu(&self, minor: u32) -> Gpu {
        self.edit(minor, |gpu| gpu.clone())
    }

    /// Every GPU, by ascending minor.
    pub fn gpus(&self) -> Vec<Gpu> {
        let mut gpus = Vec::new();
        self.edit_all(|gpu| gpus.push(gpu.clone()));
        gpus.sort_by_key(|gpu| gpu.minor);
        gpus
    }

    /// Changes a GPU without NVML: nothing is checked or logged.
    pub fn edit<R>(&self, minor: u32, change: impl FnOnce(&mut Gpu) -> R) -> R {
        self.edit_slot(self.find_slot(minor), change)
    }

    /// Changes every GPU, in NVML's index order.
    pub fn edit_all(&self, mut change: impl FnMut(&mut Gpu)) {
        for slot in self.node().slots {
            self.edit_slot(slot, &mut change);
        }
    }

    pub fn attach(&self, minor: u32) -> Client {
        self.expect(self.attach_slot(self.find_slot(minor)))
    }

    /// Whether any process holds the GPU open, through NVML or as a load.
    pub fn has_clients(&self, minor: u32) -> bool {
        let slot = self.find_slot(minor);
        // Under the GPU's lock, so that another process's probe does not count as a client.
        self.expect(self.edit_slot(slot, |_| self.slot_has_clients(slot)))
    }

    pub fn writes(&self) -> Vec<Write> {
        self.expect(store::read_entries(&self.dir.join(WRITES)))
    }

    pub fn sessions(&self) -> Vec<Session> {
        self.expect(store::read_entries(&self.dir.join(SESSIONS)))
    }

    pub fn clear_logs(&self) {
        for log in [WRITES, SESSIONS] {
            self.expect(store::create(&self.dir.join(log)));
        }
    }

    pub fn inject_fault(&self, minor: u32, fault: Fault) {
        self.edit(minor, |gpu| gpu.faults.push(fault));
    }

    pub fn inject_init_fault(&self, action: Action) {
        self.edit_node(|node| node.init_fault = Some(action));
    }

    /// Removes the injected faults and restores lost and hidden GPUs. Hung calls stay hung.
    pub fn clear_faults(&self) {
        self.edit_node(|node| node.init_fault = None);
        self.edit_all(|gpu| {
            gpu.faults.clear();
            (gpu.lost, gpu.hidden) = (false, false);
        });
    }

    /// Puts every GPU at stock settings with its counters at zero. Persistence mode stays, as
    /// if the persistence daemon had started again.
    pub fn reload_driver(&self) {
        self.edit_all(Gpu::deinitialize);
        let module = self.module_dir();
        let driver = module.join(if self.is_amd() { "amdgpu" } else { "nvidia" });
        // Created before the old one is removed, so that it cannot reuse its inode number.
        self.expect(create_module(&module.join("loading")));
        self.expect(fs::remove_dir_all(&driver));
        self.expect(fs::rename(module.join("loading"), driver));
    }

    /// The state after a boot: a driver reload, and no faults.
    pub fn power_on(&self) {
        self.clear_faults();
        self.reload_driver();
    }

    /// Gives the GPUs new minors, listed in NVML's index order. UUIDs and settings stay.
    pub fn renumber(&self, minors: &[u32]) {
        assert_eq!(minors.len(), self.node().slots.len(), "one minor per GPU");
        for (slot, &minor) in self.node().slots.into_iter().zip(minors) {
            self.edit_slot(slot, |gpu| gpu.minor = minor);
        }
    }

    /// Makes NVML enumerate the GPUs with these minors, in this order.
    pub fn reindex(&self, minors: &[u32]) {
        assert_eq!(minors.len(), self.node().slots.len(), "one minor per GPU");
        let slots = minors.iter().map(|&minor| self.find_slot(minor)).collect();
        self.edit_node(|node| node.slots = slots);
    }

    pub(crate) fn update<R>(
        &self,
        slot: usize,
        change: impl FnOnce(&mut Gpu) -> R,
    ) -> io::Result<R> {
        store::update(&self.gpu_file(slot, "json"), |gpu: &mut Gpu| {
            gpu.advance_time();
            if !gpu.persistence && !self.slot_has_clients(slot)? {
                gpu.deinitialize();
            }
            Ok(change(gpu))
        })
    }

    pub(crate) fn attach_slot(&self, slot: usize) -> io::Result<Client> {
        self.update(slot, |_| {
            let file = File::open(self.gpu_file(slot, "clients"))?;
            file.lock_shared()?;
            Ok(Client {
                _lock: Locked(file),
                sim: self.clone(),
                slot,
            })
        })?
    }

    pub(crate) fn slot_has_clients(&self, slot: usize) -> io::Result<bool> {
        let probe = Locked(File::open(self.gpu_file(slot, "clients"))?);
        Ok(probe.0.try_lock().is_err())
    }

    fn create_files(&self, spec: &NodeSpec) -> io::Result<()> {
        let driver = spec.amd_family().map_or("nvidia", |_| "amdgpu");
        create_module(&self.module_dir().join(driver))?;
        fs::create_dir_all(self.class_dir())?;
        let node = spec.build_node();
        for &slot in &node.slots {
            store::create(&self.gpu_file(slot, "clients"))?;
            store::write(
                &store::create(&self.gpu_file(slot, "json"))?,
                &spec.build_gpu(slot),
            )?;
        }
        self.clear_logs();
        store::write(&store::create(&self.dir.join(NODE))?, &node)
    }

    /// Like [`Sim::edit`], by the GPU's index in its [`NodeSpec`].
    pub fn edit_slot<R>(&self, slot: usize, change: impl FnOnce(&mut Gpu) -> R) -> R {
        self.expect(self.update(slot, change))
    }

    fn find_slot(&self, minor: u32) -> usize {
        let mut slots = self.node().slots.into_iter();
        let slot = slots.find(|&slot| self.edit_slot(slot, |gpu| gpu.minor == minor));
        slot.unwrap_or_else(|| panic!("no simulated GPU has minor {minor}"))
    }

    fn gpu_file(&self, slot: usize, extension: &str) -> PathBuf {
        self.dir.join(format!("gpu{slot}.{extension}"))
    }

    #[track_caller]
    fn expect<T>(&self, result: io::Result<T>) -> T {
        result.unwrap_or_else(|error| panic!("simulator in {}: {error}", self.dir.display()))
    }
}
