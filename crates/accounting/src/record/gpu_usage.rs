//! The usage of one GPU, and of one step, on one node.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{GpuSettings, Millijoules, Status};
use serde::{Deserialize, Serialize};

use super::fields::{FieldReader, FieldWriter, FormatError};
use super::settings::{read_settings, write_settings};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUsage {
    /// Slurm's number for the GPU on its node, as in `SLURM_JOB_GPUS`.
    pub id: u32,
    pub energy: Option<Millijoules>,
    #[serde(rename = "in_force")]
    pub effective: GpuSettings,
    pub throttled: ThrottleDurations,
    /// At the job's end.
    pub celsius: Option<u32>,
    pub idle: bool,
    pub status: Status,
}

/// Milliseconds for which clocks were throttled, by cause. `None` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThrottleDurations {
    #[serde(rename = "cap")]
    pub power_cap_ms: Option<u64>,
    #[serde(rename = "heat")]
    pub thermal_ms: Option<u64>,
    #[serde(rename = "brake")]
    pub power_brake_ms: Option<u64>,
}

/// A step that named a profile, on one node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepUsage {
    pub id: u32,
    /// 1, except in a last entry that stands for all later steps.
    pub count: u32,
    pub profile: String,
    pub gpus: u32,
    #[serde(rename = "millis")]
    pub duration_ms: u64,
    pub energy: Option<Millijoules>,
    #[serde(rename = "in_force")]
    pub effective: GpuSettings,
    pub status: Status,
    /// The whole node's energy, if the job has the node to itself and the step all of its GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_energy: Option<Millijoules>,
}

impl fmt::Display for GpuUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = FieldWriter::new_nested();
        out.write_value("id", self.id)
            .write_optional("mj", self.energy.map(|energy| energy.0));
        write_settings(&self.effective, &mut out);
        out.write_optional("cap", self.throttled.power_cap_ms)
            .write_optional("heat", self.throttled.thermal_ms)
            .write_optional("brake", self.throttled.power_brake_ms)
            .write_optional("c", self.celsius)
            .write_optional("idle", self.idle.then_some(1))
            .write_unless_default("status", self.status)
            .fmt(f)
    }
}

impl FromStr for GpuUsage {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let fields = FieldReader::parse_nested(text);
        Ok(Self {
            id: fields.read_required("id")?,
            energy: fields.read_optional("mj")?.map(Millijoules),
            effective: read_settings(&fields)?,
            throttled: ThrottleDurations {
                power_cap_ms: fields.read_optional("cap")?,
                thermal_ms: fields.read_optional("heat")?,
                power_brake_ms: fields.read_optional("brake")?,
            },
            celsius: fields.read_optional("c")?,
            idle: fields.read_optional("idle")? == Some(1u8),
            status: fields.read_or_default("status")?,
        })
    }
}

impl fmt::Display for StepUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = FieldWriter::new_nested();
        out.write_value("id", self.id)
            .write_optional("count", (self.count != 1).then_some(self.count))
            .write_name("profile", Some(&self.profile))
            .write_value("gpus", self.gpus)
            .write_value("ms", self.duration_ms)
            .write_optional("mj", self.energy.map(|energy| energy.0))
            .write_optional("node_mj", self.node_energy.map(|energy| energy.0));
        write_settings(&self.effective, &mut out);
        out.write_unless_default("status", self.status).fmt(f)
    }
}

impl FromStr for StepUsage {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let fields = FieldReader::parse_nested(text);
        Ok(Self {
            id: fields.read_required("id")?,
            count: fields.read_optional("count")?.unwrap_or(1),
            profile: fields.read_required_name("profile")?,
            gpus: fields.read_required("gpus")?,
            duration_ms: fields.read_required("ms")?,
            energy: fields.read_optional("mj")?.map(Millijoules),
            node_energy: fields.read_optional("node_mj")?.map(Millijoules),
            effective: read_settings(&fields)?,
            status: fields.read_or_default("status")?,
        })
    }
}
