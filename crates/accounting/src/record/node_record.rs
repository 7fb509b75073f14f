//! One node's share of one run of a job, with its per-GPU and per-step detail.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{GpuSettings, Millijoules, Milliwatts, Status};
use serde::{Deserialize, Serialize};

use super::fields::{
    FieldReader, FieldWriter, FormatError, sanitize_name, split_pairs, strip_prefix,
};
use super::gpu_usage::{GpuUsage, StepUsage};
use super::node_energy::NodeEnergy;
use super::segment::{NO_PROFILE, UsageSegment, add_segment};
use super::settings::read_watts;
use super::tuning::TuningResult;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeRecord {
    pub job: u32,
    /// The database index of the run's first row; 0 until the record is read from the database.
    pub row: u64,
    pub node: String,
    /// Milliseconds between the two readings; 0 when the prolog never ran.
    #[serde(rename = "millis")]
    pub duration_ms: u64,
    /// The job's profile at its end.
    pub profile: Option<String>,
    /// The profile asked for, when it is not the one the job ran under.
    pub requested: Option<String>,
    /// The lowest site limit that was below a GPU's own limit.
    pub site_limit: Option<Milliwatts>,
    /// The longest time that site limits held any one GPU down, in seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub limited_s: Option<u64>,
    /// Flags of the node as a whole; each GPU has its own as well.
    pub status: Status,
    pub gpus: Vec<GpuUsage>,
    pub steps: Vec<StepUsage>,
    /// Usage under the job's earlier profiles, excluding `steps`.
    #[serde(default)]
    pub segments: Vec<UsageSegment>,
    #[serde(default)]
    pub tuning: Option<TuningResult>,
    /// `None` unless the job had the node to itself.
    #[serde(default)]
    pub node_energy: Option<NodeEnergy>,
    /// The model name of the GPUs.
    #[serde(default)]
    pub model: Option<String>,
}

impl NodeRecord {
    /// Starts the line in syslog. Release 0.1.0 also wrote such lines to the database.
    pub const PREFIX: &str = "gpupower-part/1";

    /// Release 0.1.0 put this before a line that it wrote over another tool's comment.
    pub const LENT: &str = "lent ";

    pub fn is_in(text: &str) -> bool {
        strip_prefix(text, Self::PREFIX).is_some()
    }

    pub fn energy(&self) -> Option<Millijoules> {
        let mut valid = self.gpus.iter().filter_map(|gpu| gpu.energy).peekable();
        valid.peek().is_some().then(|| valid.sum())
    }

    pub fn step_count(&self) -> u32 {
        let counts = self.steps.iter().map(|step| step.count);
        counts.fold(0, u32::saturating_add)
    }

    pub fn all_flags(&self) -> Status {
        self.status | self.gpus.iter().map(|gpu| gpu.status).collect::<Status>()
    }

    /// False for the placeholder of an epilog that had no prolog.
    pub fn is_measured(&self) -> bool {
        self.duration_ms > 0
    }

    /// Ignores letter case, which Slurm 22.05 does not store.
    pub fn is_from(&self, node: &str) -> bool {
        sanitize_name(&self.node).eq_ignore_ascii_case(&sanitize_name(node))
    }

    /// Partitions the node's GPU time and energy by the profile that was in effect.
    pub fn list_segments(&self) -> Vec<UsageSegment> {
        let settings = self.gpus.iter().map(|gpu| gpu.effective);
        let mut remainder = UsageSegment {
            profile: self.profile.as_deref().unwrap_or(NO_PROFILE).to_owned(),
            settings: GpuSettings::combine_tightest(settings),
            gpu_ms: self.duration_ms.saturating_mul(self.gpus.len() as u64),
            energy: self.energy(),
        };
        // A step whose profile was refused has run under the job's.
        let is_applied = |step: &&StepUsage| !step.status.contains(Status::NOT_APPLIED);
        let steps = self.steps.iter().filter(is_applied);
        let steps = steps.map(|step| UsageSegment {
            profile: step.profile.clone(),
            settings: step.effective,
            gpu_ms: step.duration_ms.saturating_mul(step.gpus.into()),
            energy: step.energy,
        });
        let mut segments = Vec::new();
        for segment in self.segments.iter().cloned().chain(steps) {
            add_segment(&mut segments, remainder.split_off(segment));
        }
        add_segment(&mut segments, remainder);
        segments
    }

    /// The keys that do not repeat and do not identify the job or the node.
    pub(super) fn write_header(&self, out: &mut FieldWriter) {
        out.write_value("ms", self.duration_ms)
            .write_name("profile", self.profile.as_deref())
            .write_name("requested", self.requested.as_deref())
            .write_optional("site_limit_w", self.site_limit.map(Milliwatts::watts))
            .write_optional("limited_s", self.limited_s)
            .write_unless_default("status", self.status)
            .write_name("model", self.model.as_deref());
        if let Some(energy) = &self.node_energy {
            energy.write_fields(out);
        }
        if let Some(tuning) = &self.tuning {
            tuning.write_fields(out);
        }
    }

    pub(super) fn write_lists(&self, out: &mut FieldWriter) {
        for gpu in &self.gpus {
            out.write_value("gpu", gpu);
        }
        for step in &self.steps {
            out.write_value("step", step);
        }
        for segment in &self.segments {
            out.write_value("segment", segment);
        }
    }

    /// The reverse of `write_header` and `write_lists`.
    pub(super) fn read_fields(
        header: &FieldReader,
        lists: &FieldReader,
    ) -> Result<Self, FormatError> {
        Ok(Self {
            duration_ms: header.read_required("ms")?,
            profile: header.read_name("profile"),
            requested: header.read_name("requested"),
            site_limit: read_watts(header, "site_limit_w")?,
            limited_s: header.read_optional("limited_s")?,
            status: header.read_or_default("status")?,
            node_energy: NodeEnergy::read_fields(header)?,
            model: header.read_name("model"),
            tuning: TuningResult::read_fields(header)?,
            gpus: lists.read_repeated("gpu")?,
            steps: lists.read_repeated("step")?,
            segments: lists.read_repeated("segment")?,
            ..Self::default()
        })
    }
}

impl fmt::Display for NodeRecord {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = FieldWriter::new_comment(Self::PREFIX);
        out.write_value("job", self.job)
            .write_value("row", self.row)
            .write_name("node", Some(&self.node));
        self.write_header(&mut out);
        self.write_lists(&mut out);
        out.fmt(f)
    }
}

impl FromStr for NodeRecord {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let pairs = strip_prefix(text, Self::PREFIX).ok_or(FormatError::Prefix(Self::PREFIX))?;
        let fields = FieldReader(split_pairs(pairs).collect());
        Ok(Self {
            job: fields.read_required("job")?,
            row: fields.read_required("row")?,
            node: fields.read_required_name("node")?,
            ..Self::read_fields(&fields, &fields)?
        })
    }
}
