//! The whole-node energy of the jobs that have it.

use std::ops::AddAssign;

use gpupower_accounting::Record;
use serde::{Deserialize, Serialize};

use crate::rates::{Charge, Rate};

/// A sum over the jobs that have one kind of reading.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CoveredEnergy {
    pub job_count: u64,
    joules: u64,
}

/// `cpu` and `memory` are parts of a node, and may cover other jobs than `node` does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NodeTotals {
    pub node: CoveredEnergy,
    /// The GPU energy of the jobs in `node`, which is a part of it.
    pub gpu_j: u64,
    pub charge: Charge,
    pub cpu: CoveredEnergy,
    pub memory: CoveredEnergy,
}

impl CoveredEnergy {
    /// `None` if no job has a reading.
    pub fn get_joules(self) -> Option<u64> {
        (self.job_count > 0).then_some(self.joules)
    }
}

impl From<Option<u64>> for CoveredEnergy {
    fn from(joules: Option<u64>) -> Self {
        Self {
            job_count: joules.is_some().into(),
            joules: joules.unwrap_or(0),
        }
    }
}

impl AddAssign for CoveredEnergy {
    fn add_assign(&mut self, other: Self) {
        self.job_count += other.job_count;
        self.joules = self.joules.saturating_add(other.joules);
    }
}

impl NodeTotals {
    /// A job with a missing node is not covered.
    pub(super) fn from_record(record: &Record, rate: &Rate) -> Self {
        if !record.is_complete() {
            return Self::default();
        }
        let charge = (record.node_energy_j).map(|joules| rate.compute_charge(joules as f64));
        Self {
            node: record.node_energy_j.into(),
            gpu_j: record.node_energy_j.and(record.energy_j).unwrap_or(0),
            charge: charge.unwrap_or_default(),
            cpu: record.cpu_energy_j.into(),
            memory: record.memory_energy_j.into(),
        }
    }
}

impl AddAssign for NodeTotals {
    fn add_assign(&mut self, other: Self) {
        self.node += other.node;
        self.gpu_j = self.gpu_j.saturating_add(other.gpu_j);
        self.charge += other.charge;
        self.cpu += other.cpu;
        self.memory += other.memory;
    }
}
