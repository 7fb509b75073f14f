//! A run's total: the text that sacct shows.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{GpuSettings, Milliwatts, Status};
use gpupower_config::EnergySource;

use super::fields::{FieldReader, FieldWriter, FormatError, parse_pair, split_pairs, strip_prefix};
use super::segment::UsageSegment;
use super::settings::{read_settings, read_watts, write_settings};
use super::tuning::TuningResult;

/// Ends the total and starts the per-node detail. Its value is the run's database index.
pub(super) const DETAIL_KEY: &str = "detail";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// The profile that used over half of the energy, or else the job's own; `none` without one.
    pub profile: String,
    pub requested: Option<String>,
    pub energy_j: Option<u64>,
    /// Mean watts per GPU with a valid reading.
    pub avg_w: Option<u64>,
    pub gpus: u32,
    pub nodes_reported: u32,
    pub nodes: u32,
    /// The tightest settings among the job's GPUs under `profile`.
    pub effective: GpuSettings,
    /// The highest limit, when the GPUs' limits differ.
    pub limit_max: Option<Milliwatts>,
    pub site_limit: Option<Milliwatts>,
    /// The longest time that site limits held any one GPU down, in seconds.
    pub limited_s: Option<u64>,
    /// Percent of GPU time throttled; absent when unknown or under half a percent.
    pub cap_pct: Option<u32>,
    pub heat_pct: Option<u32>,
    pub brake_pct: Option<u32>,
    pub idle_gpus: u32,
    /// Steps with a profile of their own, on the node that ran the most.
    pub steps: u32,
    pub status: Status,
    /// The GPU time that the reporting nodes measured. Records of release 0.1.0 lack it.
    pub gpu_ms: Option<u64>,
    /// The GPU time of `idle_gpus`.
    pub idle_gpu_ms: Option<u64>,
    /// Whole-node energy, if every reporting node measured it. It includes `energy_j`.
    pub node_energy_j: Option<u64>,
    /// With `slurm`, the stored text has no `node_energy_j`; see `add_consumed_energy`.
    pub node_energy_source: Option<String>,
    /// Parts of the whole nodes' energy, by RAPL.
    pub cpu_energy_j: Option<u64>,
    pub memory_energy_j: Option<u64>,
    /// The GPUs' model name, or `mixed`.
    pub model: Option<String>,
    pub tuning: Option<TuningResult>,
    /// Empty if the whole run had one profile and one set of settings.
    pub segments: Vec<UsageSegment>,
}

impl Record {
    pub const PREFIX: &str = "gpupower/1";

    pub fn is_in(text: &str) -> bool {
        strip_prefix(text, Self::PREFIX).is_some()
    }

    pub fn is_complete(&self) -> bool {
        self.nodes_reported >= self.nodes
    }

    /// Takes `node_energy_j` from the row's ConsumedEnergy if the record names Slurm as its source.
    /// Slurm may store that after the record is written. A value that is not above `energy_j` lacks
    /// the GPUs, or is the one that `consumed_energy = true` has stored.
    pub fn add_consumed_energy(&mut self, consumed_j: Option<u64>) {
        let source = self.node_energy_source.as_deref().map(str::parse);
        if matches!(source, Some(Ok(EnergySource::Slurm))) && self.is_complete() {
            self.node_energy_j = consumed_j.filter(|_| consumed_j > self.energy_j);
        }
    }

    pub fn kwh(&self) -> Option<f64> {
        self.energy_j.map(|joules| joules as f64 / 3.6e6)
    }
}

/// Two decimals, and more below 1 kWh so that a small job does not read as zero.
fn format_kwh(kwh: f64) -> String {
    let decimals = if kwh >= 1.0 || kwh == 0.0 {
        2
    } else {
        (2.0 - kwh.log10().floor()) as usize
    };
    format!("{kwh:.decimals$}")
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = FieldWriter::new_comment(Self::PREFIX);
        out.write_name("profile", Some(&self.profile))
            .write_name("requested", self.requested.as_deref())
            .write_optional("energy_j", self.energy_j)
            .write_optional("kwh", self.kwh().map(format_kwh))
            .write_optional("avg_w", self.avg_w)
            .write_value("gpus", self.gpus)
            .write_value(
                "nodes",
                format_args!("{}/{}", self.nodes_reported, self.nodes),
            );
        write_settings(&self.effective, &mut out);
        // The status precedes the optional keys, which a narrow sacct column may truncate.
        out.write_value("status", self.status)
            .write_optional("limit_max_w", self.limit_max.map(Milliwatts::watts))
            .write_optional("site_limit_w", self.site_limit.map(Milliwatts::watts))
            .write_optional("limited_s", self.limited_s)
            .write_optional("cap_pct", self.cap_pct)
            .write_optional("heat_pct", self.heat_pct)
            .write_optional("brake_pct", self.brake_pct)
            .write_unless_default("idle_gpus", self.idle_gpus)
            .write_unless_default("steps", self.steps);
        if let Some(tuning) = &self.tuning {
            tuning.write_fields(&mut out);
        }
        let segments: Vec<String> = self.segments.iter().map(ToString::to_string).collect();
        out.write_optional("node_energy_j", self.node_energy_j)
            .write_name("node_energy_source", self.node_energy_source.as_deref())
            .write_optional("cpu_energy_j", self.cpu_energy_j)
            .write_optional("memory_energy_j", self.memory_energy_j)
            .write_optional("gpu_ms", self.gpu_ms)
            .write_optional("idle_gpu_ms", self.idle_gpu_ms)
            .write_name("model", self.model.as_deref())
            .write_unless_default("segments", segments.join("/"))
            .fmt(f)
    }
}

impl FromStr for Record {
    type Err = FormatError;

    /// Does not read the per-node detail that may follow the total.
    fn from_str(text: &str) -> Result<Self, FormatError> {
        let pairs = strip_prefix(text, Self::PREFIX).ok_or(FormatError::Prefix(Self::PREFIX))?;
        let pairs = split_pairs(pairs).take_while(|pair| !pair.0.eq_ignore_ascii_case(DETAIL_KEY));
        let fields = FieldReader(pairs.collect());
        let nodes = fields.get_text("nodes");
        let nodes = nodes.ok_or(FormatError::Missing("nodes"))?;
        let (nodes_reported, nodes) = parse_pair(nodes).ok_or(FormatError::Invalid("nodes"))?;
        let segments = fields.get_text("segments").into_iter();
        let segments = segments.flat_map(|list| list.split('/')).map(str::parse);
        Ok(Self {
            profile: fields.read_required_name("profile")?,
            requested: fields.read_name("requested"),
            energy_j: fields.read_optional("energy_j")?,
            avg_w: fields.read_optional("avg_w")?,
            gpus: fields.read_required("gpus")?,
            nodes_reported,
            nodes,
            effective: read_settings(&fields)?,
            limit_max: read_watts(&fields, "limit_max_w")?,
            site_limit: read_watts(&fields, "site_limit_w")?,
            limited_s: fields.read_optional("limited_s")?,
            cap_pct: fields.read_optional("cap_pct")?,
            heat_pct: fields.read_optional("heat_pct")?,
            brake_pct: fields.read_optional("brake_pct")?,
            idle_gpus: fields.read_or_default("idle_gpus")?,
            steps: fields.read_or_default("steps")?,
            status: fields.read_required("status")?,
            gpu_ms: fields.read_optional("gpu_ms")?,
            idle_gpu_ms: fields.read_optional("idle_gpu_ms")?,
            node_energy_j: fields.read_optional("node_energy_j")?,
            node_energy_source: fields.read_name("node_energy_source"),
            cpu_energy_j: fields.read_optional("cpu_energy_j")?,
            memory_energy_j: fields.read_optional("memory_energy_j")?,
            model: fields.read_name("model"),
            tuning: TuningResult::read_fields(&fields)?,
            segments: segments.collect::<Result<_, _>>()?,
        })
    }
}
