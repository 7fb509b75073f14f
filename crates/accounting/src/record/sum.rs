//! The exact sum of node records, and its conversion to a run's total.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{GpuSettings, Millijoules, Milliwatts, Status};
use gpupower_config::EnergySource;

use super::fields::{FieldReader, FieldWriter, FormatError, parse_pair, sanitize_name};
use super::node_energy::{MIXED, NodeEnergy};
use super::node_record::NodeRecord;
use super::segment::{NO_PROFILE, UsageSegment, add_segment, find_majority_profile};
use super::settings::{combine_settings, read_settings, read_watts, write_settings};
use super::total::Record;
use super::tuning::TuningResult;

/// A quantity summed over the GPUs that reported it, and the GPU time of those GPUs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct TimedSum {
    amount: u64,
    gpu_ms: u64,
}

/// Unlike a [`Record`] it is not rounded, so that further nodes can be added to a stored one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct UsageSum {
    node_count: u32,
    profile: Option<String>,
    requested: Option<String>,
    model: Option<String>,
    /// In GPUs.
    all_gpus: Option<TimedSum>,
    idle_gpus: Option<TimedSum>,
    /// In millijoules.
    energy: Option<TimedSum>,
    /// In milliseconds.
    power_cap: Option<TimedSum>,
    thermal: Option<TimedSum>,
    power_brake: Option<TimedSum>,
    /// `None` if any node has none.
    node_energy: Option<NodeEnergy>,
    settings: GpuSettings,
    highest_limit: Option<Milliwatts>,
    site_limit: Option<Milliwatts>,
    limited_s: Option<u64>,
    step_count: u32,
    status: Status,
    tuning: Option<TuningResult>,
    segments: Vec<UsageSegment>,
}

impl TimedSum {
    fn accumulate(sum: &mut Option<Self>, amount: Option<u64>, gpu_ms: u64) {
        if let Some(amount) = amount {
            let sum = sum.get_or_insert_default();
            sum.amount = sum.amount.saturating_add(amount);
            sum.gpu_ms = sum.gpu_ms.saturating_add(gpu_ms);
        }
    }

    fn to_percent(self) -> Option<u32> {
        let percent = (100.0 * self.amount as f64 / self.gpu_ms as f64).round();
        (self.gpu_ms > 0 && percent > 0.0).then_some(percent.min(100.0) as u32)
    }
}

impl UsageSum {
    pub fn add_node(&mut self, node: &NodeRecord) {
        self.node_energy = match self.node_count {
            0 => node.node_energy.clone(),
            _ => (self.node_energy.take().zip(node.node_energy.as_ref()))
                .and_then(|(sum, next)| sum.combine(next).into_known()),
        };
        self.node_count = self.node_count.saturating_add(1);
        self.profile = self.profile.take().or_else(|| node.profile.clone());
        self.requested = self.requested.take().or_else(|| node.requested.clone());
        if let Some(model) = node.model.as_deref().map(sanitize_name) {
            let known = self.model.get_or_insert_with(|| model.clone());
            if !known.eq_ignore_ascii_case(&model) {
                MIXED.clone_into(known);
            }
        }
        for gpu in &node.gpus {
            for (sum, amount) in [
                (&mut self.all_gpus, Some(1)),
                (&mut self.idle_gpus, gpu.idle.then_some(1)),
                (&mut self.energy, gpu.energy.map(|energy| energy.0)),
                (&mut self.power_cap, gpu.throttled.power_cap_ms),
                (&mut self.thermal, gpu.throttled.thermal_ms),
                (&mut self.power_brake, gpu.throttled.power_brake_ms),
            ] {
                TimedSum::accumulate(sum, amount, node.duration_ms);
            }
            self.settings = combine_settings(self.settings, gpu.effective);
            self.highest_limit = self.highest_limit.max(gpu.effective.limit);
        }
        self.site_limit = self.site_limit.into_iter().chain(node.site_limit).min();
        self.limited_s = self.limited_s.max(node.limited_s);
        self.step_count = self.step_count.max(node.step_count());
        self.status |= node.all_flags();
        let tunings = self.tuning.into_iter().chain(node.tuning);
        self.tuning = tunings.reduce(TuningResult::combine);
        for segment in node.list_segments() {
            add_segment(&mut self.segments, segment);
        }
    }

    /// See [`sum`] for the parameters.
    pub fn into_record(self, nodes: u32, gpus_allocated: Option<u32>) -> Record {
        let count_gpus = |sum: Option<TimedSum>| sum.map_or(0, |sum| sum.amount as u32);
        let node_energy = self.node_energy.unwrap_or_default();
        let slurm_source =
            (node_energy.is_metered_by_slurm).then(|| EnergySource::Slurm.to_string());
        let mut record = Record {
            profile: self.profile.clone().unwrap_or(NO_PROFILE.to_owned()),
            requested: self.requested,
            energy_j: self.energy.map(|sum| Millijoules(sum.amount).joules()),
            avg_w: (self.energy).and_then(|sum| Millijoules(sum.amount).mean_watts(sum.gpu_ms)),
            gpus: count_gpus(self.all_gpus),
            nodes_reported: self.node_count,
            nodes: nodes.max(self.node_count),
            effective: self.settings,
            limit_max: (self.highest_limit).filter(|&limit| Some(limit) != self.settings.limit),
            site_limit: self.site_limit,
            limited_s: self.limited_s,
            cap_pct: self.power_cap.and_then(TimedSum::to_percent),
            heat_pct: self.thermal.and_then(TimedSum::to_percent),
            brake_pct: self.power_brake.and_then(TimedSum::to_percent),
            idle_gpus: count_gpus(self.idle_gpus),
            steps: self.step_count,
            status: self.status,
            gpu_ms: self.all_gpus.map(|sum| sum.gpu_ms).filter(|&ms| ms > 0),
            idle_gpu_ms: self.idle_gpus.map(|sum| sum.gpu_ms),
            node_energy_j: node_energy.total.map(Millijoules::joules),
            node_energy_source: node_energy.source.or(slurm_source),
            cpu_energy_j: node_energy.cpu.map(Millijoules::joules),
            memory_energy_j: node_energy.memory.map(Millijoules::joules),
            model: self.model,
            tuning: self.tuning,
            segments: self.segments,
        };
        let majority = find_majority_profile(&record.segments);
        if let Some(majority) = majority.filter(|sum| !sum.has_profile(&record.profile)) {
            record.profile = majority.profile;
            record.requested = record.requested.or(self.profile);
            (record.effective, record.limit_max) = (majority.settings, None);
        }
        (record.requested).take_if(|name| name.eq_ignore_ascii_case(&record.profile));
        if record.segments.len() == 1 {
            record.segments.clear();
        }
        if !record.is_complete() {
            record.status |= Status::PARTIAL;
            record.gpus = record.gpus.max(gpus_allocated.unwrap_or(0));
        }
        record
    }

    pub fn write_header(&self, out: &mut FieldWriter) {
        out.write_name("profile", self.profile.as_deref())
            .write_name("requested", self.requested.as_deref())
            .write_name("model", self.model.as_deref())
            .write_optional("gpus", self.all_gpus)
            .write_optional("idle", self.idle_gpus)
            .write_optional("mj", self.energy)
            .write_optional("cap", self.power_cap)
            .write_optional("heat", self.thermal)
            .write_optional("brake", self.power_brake)
            .write_optional("limit_max_w", self.highest_limit.map(Milliwatts::watts))
            .write_optional("site_limit_w", self.site_limit.map(Milliwatts::watts))
            .write_optional("limited_s", self.limited_s)
            .write_unless_default("steps", self.step_count)
            .write_unless_default("status", self.status);
        write_settings(&self.settings, out);
        if let Some(energy) = &self.node_energy {
            energy.write_fields(out);
        }
        if let Some(tuning) = &self.tuning {
            tuning.write_fields(out);
        }
    }

    pub fn write_lists(&self, out: &mut FieldWriter) {
        for segment in &self.segments {
            out.write_value("segment", segment);
        }
    }

    /// The reverse of `write_header` and `write_lists`.
    pub fn read_fields(
        node_count: u32,
        header: &FieldReader,
        lists: &FieldReader,
    ) -> Result<Self, FormatError> {
        let mut segments = Vec::new();
        for segment in lists.read_repeated("segment")? {
            add_segment(&mut segments, segment);
        }
        Ok(Self {
            node_count,
            profile: header.read_name("profile"),
            requested: header.read_name("requested"),
            model: header.read_name("model"),
            all_gpus: header.read_optional("gpus")?,
            idle_gpus: header.read_optional("idle")?,
            energy: header.read_optional("mj")?,
            power_cap: header.read_optional("cap")?,
            thermal: header.read_optional("heat")?,
            power_brake: header.read_optional("brake")?,
            node_energy: NodeEnergy::read_fields(header)?,
            settings: read_settings(header)?,
            highest_limit: read_watts(header, "limit_max_w")?,
            site_limit: read_watts(header, "site_limit_w")?,
            limited_s: header.read_optional("limited_s")?,
            step_count: header.read_or_default("steps")?,
            status: header.read_or_default("status")?,
            tuning: TuningResult::read_fields(header)?,
            segments,
        })
    }
}

impl fmt::Display for TimedSum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.amount, self.gpu_ms)
    }
}

impl FromStr for TimedSum {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (amount, gpu_ms) = parse_pair(text).ok_or(())?;
        Ok(Self { amount, gpu_ms })
    }
}

/// The total of a run on `nodes` nodes. `gpus_allocated` is Slurm's GPU count, which is used
/// while some node records are missing.
pub fn sum(records: &[NodeRecord], nodes: u32, gpus_allocated: Option<u32>) -> Record {
    let mut sum = UsageSum::default();
    records.iter().for_each(|record| sum.add_node(record));
    sum.into_record(nodes, gpus_allocated)
}
