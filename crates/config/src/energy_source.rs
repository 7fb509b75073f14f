//! The values of `node_energy_sources`.

use std::fmt;
use std::str::FromStr;

use gpupower_profiles::ValueError;
use serde::{Deserialize, Serialize};

/// A source of energy readings beyond the GPU boards, in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum EnergySource {
    /// HPE Cray's `pm_counters`.
    Cray,
    /// The power sensors of Grace modules.
    Grace,
    /// The ACPI power meter.
    Acpi,
    /// The job's `ConsumedEnergy`.
    Slurm,
    /// CPU packages and memory, never the whole node.
    Rapl,
}

const NAMES: [(&str, EnergySource); 5] = [
    ("cray", EnergySource::Cray),
    ("grace", EnergySource::Grace),
    ("acpi", EnergySource::Acpi),
    ("slurm", EnergySource::Slurm),
    ("rapl", EnergySource::Rapl),
];

impl EnergySource {
    pub fn list_all() -> Vec<Self> {
        NAMES.iter().map(|row| row.1).collect()
    }
}

impl FromStr for EnergySource {
    type Err = ValueError;

    fn from_str(text: &str) -> Result<Self, ValueError> {
        ValueError::parse_choice("energy source", text, &NAMES)
    }
}

impl fmt::Display for EnergySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(NAMES[*self as usize].0)
    }
}
