//! The specification of a simulated node, and the state that its GPUs share.

use crate::driver::now_ms;
use crate::{Action, AmdFamily, AmdState, Board, DriverModel, Gpu};
use serde::{Deserialize, Serialize};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub driver: String,
    /// Whether setters work without root.
    pub permissive: bool,
    /// Its creator's, which stands for the initial one. Root in any other has no privilege.
    pub(crate) user_namespace: Option<u64>,
    /// Whether calls take as long as on a real H100.
    pub realistic_timing: bool,
    /// The minor behind each of Slurm's GPU numbers.
    pub gres_order: Vec<u32>,
    /// What `nvmlInit` does instead of, or before, working.
    pub init_fault: Option<Action>,
    /// The GPUs' file numbers, in NVML's index order.
    pub(crate) slots: Vec<usize>,
}

pub(crate) fn read_user_namespace() -> Option<u64> {
    Some(std::fs::metadata("/proc/self/ns/user").ok()?.ino())
}

impl Node {
    pub(crate) fn driver_at_least(&self, version: &[u32]) -> bool {
        let parts = self.driver.split('.').map(|part| part.parse().unwrap_or(0));
        parts.ge(version.iter().copied())
    }
}

/// A node to create. The default is eight H100 with persistence on and no idle draw.
#[derive(Debug, Clone)]
pub struct NodeSpec {
    /// Makes the UUIDs differ from those of other nodes.
    pub name: String,
    /// Keys of `boards.toml`, in NVML's index order.
    pub boards: Vec<String>,
    /// In NVML's index order.
    pub minors: Vec<u32>,
    /// Ascending minors if `None`.
    pub gres_order: Option<Vec<u32>>,
    pub driver: String,
    pub driver_model: DriverModel,
    pub persistence: bool,
    pub permissive: bool,
    pub idle_draw: bool,
    pub realistic_timing: bool,
    pub bmc_limit_w: Option<u32>,
    /// Minor and number of instances.
    pub mig: Vec<(u32, u32)>,
}

impl Default for NodeSpec {
    fn default() -> Self {
        Self::new("H100", 8)
    }
}

impl NodeSpec {
    pub fn new(board: &str, count: usize) -> Self {
        Self::mixed(&vec![board; count])
    }

    pub fn mixed(boards: &[&str]) -> Self {
        Self {
            name: "node".into(),
            boards: boards.iter().map(|&board| board.into()).collect(),
            minors: (0..boards.len() as u32).collect(),
            gres_order: None,
            driver: "580.178.04".into(),
            driver_model: DriverModel::default(),
            persistence: true,
            permissive: false,
            idle_draw: false,
            realistic_timing: false,
            bmc_limit_w: None,
            mig: Vec::new(),
        }
    }

    pub fn name(self, name: &str) -> Self {
        Self {
            name: name.into(),
            ..self
        }
    }

    pub fn minors(self, minors: &[u32]) -> Self {
        Self {
            minors: minors.into(),
            ..self
        }
    }

    pub fn gres_order(self, minors: &[u32]) -> Self {
        Self {
            gres_order: Some(minors.into()),
            ..self
        }
    }

    pub fn driver(self, version: &str) -> Self {
        Self {
            driver: version.into(),
            ..self
        }
    }

    pub fn driver_model(self, driver_model: DriverModel) -> Self {
        Self {
            driver_model,
            ..self
        }
    }

    /// Turns persistence mode off, and makes `nvmlInit` take `duration` for all GPUs together.
    pub fn cold_init(mut self, duration: Duration) -> Self {
        self.driver_model.cold_init_ms = duration.as_millis() as u64 / self.boards.len() as u64;
        self.persistence(false)
    }

    pub fn persistence(self, persistence: bool) -> Self {
        Self {
            persistence,
            ..self
        }
    }

    pub fn permissive(self, permissive: bool) -> Self {
        Self { permissive, ..self }
    }

    pub fn idle_draw(self, idle_draw: bool) -> Self {
        Self { idle_draw, ..self }
    }

    pub fn realistic_timing(self, realistic_timing: bool) -> Self {
        Self {
            realistic_timing,
            ..self
        }
    }

    pub fn bmc_limit_w(self, watts: u32) -> Self {
        Self {
            bmc_limit_w: Some(watts),
            ..self
        }
    }

    pub fn mig(mut self, minor: u32, instances: u32) -> Self {
        self.mig.push((minor, instances));
        self
    }

    /// `None` for a node of NVIDIA boards.
    pub fn amd_family(&self) -> Option<AmdFamily> {
        Board::from_key(self.boards.first()?).amd_family
    }

    /// The minor behind each of Slurm's GPU numbers.
    pub fn slurm_minors(&self) -> Vec<u32> {
        let mut ascending = self.minors.clone();
        ascending.sort_unstable();
        self.gres_order.clone().unwrap_or(ascending)
    }

    pub(crate) fn build_node(&self) -> Node {
        assert_eq!(self.minors.len(), self.boards.len(), "one minor per board");
        Node {
            driver: self.driver.clone(),
            permissive: self.permissive,
            user_namespace: read_user_namespace(),
            realistic_timing: self.realistic_timing,
            gres_order: self.slurm_minors(),
            init_fault: None,
            slots: (0..self.boards.len()).collect(),
        }
    }

    pub(crate) fn build_gpu(&self, slot: usize) -> Gpu {
        let minor = self.minors[slot];
        let module = Board::from_key(&self.boards[slot]).module.as_ref();
        let mut gpu = Gpu {
            board: self.boards[slot].clone(),
            uuid: self.generate_uuid(slot),
            minor,
            pci_bus: 7 + 12 * slot as u32,
            amd: self.amd_family().map(AmdState::new),
            // amdgpu has no such mode, and always keeps its settings.
            persistence: self.persistence || self.amd_family().is_some(),
            mig_instances: self.mig.iter().find(|m| m.0 == minor).map_or(0, |m| m.1),
            bmc_limit_mw: self.bmc_limit_w.map(|watts| watts * 1000),
            idle_draw: self.idle_draw,
            driver_model: self.driver_model,
            counter_covers_module: module.is_some_and(|module| module.counter_covers_module),
            signal_noise: 0.02,
            speed_factor: 1.0,
            updated_ms: now_ms(),
            ..Gpu::default()
        };
        gpu.deinitialize();
        // Beyond 32 bits and different on each GPU, so that tests detect truncation and a wrong GPU.
        gpu.energy_mj = 5_000_000_000 + 111_111_000 * slot as u64;
        gpu
    }

    fn generate_uuid(&self, slot: usize) -> String {
        let half = |salt: u8| {
            let mut hasher = DefaultHasher::new();
            (&self.name, slot, salt).hash(&mut hasher);
            hasher.finish()
        };
        if self.amd_family().is_some() {
            return format!("GPU-{:016x}", half(0));
        }
        let mut hex = format!("{:016x}{:016x}", half(0), half(1));
        for dash in [20, 16, 12, 8] {
            hex.insert(dash, '-');
        }
        format!("GPU-{hex}")
    }
}
