//! The energy of whole nodes, for a job that had them to itself.

use gpupower_base::Millijoules;
use serde::{Deserialize, Serialize};

use super::fields::{FieldReader, FieldWriter, FormatError};

/// Stands for several sources or several GPU models.
pub const MIXED: &str = "mixed";

/// `None` is unknown. `total` includes the GPUs, `cpu` and `memory`, so they are never added.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeEnergy {
    pub total: Option<Millijoules>,
    /// The name of the sensor behind `total`.
    pub source: Option<String>,
    /// The CPU packages and the memory, by RAPL.
    pub cpu: Option<Millijoules>,
    pub memory: Option<Millijoules>,
    /// The job's ConsumedEnergy counts this whole node once.
    pub is_metered_by_slurm: bool,
}

impl NodeEnergy {
    /// Two nodes together. A value that either lacks is unknown.
    pub fn combine(self, other: &Self) -> Self {
        let add = |first: Option<Millijoules>, second| [first, second].into_iter().sum();
        let total: Option<Millijoules> = add(self.total, other.total);
        let source = match self.source == other.source {
            true => self.source,
            false => Some(MIXED.to_owned()),
        };
        Self {
            total,
            source: total.and(source),
            cpu: add(self.cpu, other.cpu),
            memory: add(self.memory, other.memory),
            is_metered_by_slurm: self.is_metered_by_slurm && other.is_metered_by_slurm,
        }
    }

    pub(super) fn write_fields(&self, out: &mut FieldWriter) {
        out.write_optional("node_mj", self.total.map(|energy| energy.0))
            .write_name("node_source", self.source.as_deref())
            .write_optional("cpu_mj", self.cpu.map(|energy| energy.0))
            .write_optional("memory_mj", self.memory.map(|energy| energy.0))
            .write_optional("slurm_meter", self.is_metered_by_slurm.then_some(1));
    }

    /// `None` if `fields` has none of the keys.
    pub(super) fn read_fields(fields: &FieldReader) -> Result<Option<Self>, FormatError> {
        let energy = Self {
            total: fields.read_optional("node_mj")?.map(Millijoules),
            source: fields.read_name("node_source"),
            cpu: fields.read_optional("cpu_mj")?.map(Millijoules),
            memory: fields.read_optional("memory_mj")?.map(Millijoules),
            is_metered_by_slurm: fields.read_optional("slurm_meter")? == Some(1_u8),
        };
        Ok(energy.into_known())
    }

    /// `None` if it holds nothing.
    pub fn into_known(self) -> Option<Self> {
        (self != Self::default()).then_some(self)
    }
}
