//! The GPU time and energy that a job used under one profile.

use std::fmt;
use std::str::FromStr;

use gpupower_base::{GpuSettings, Millijoules};
use serde::{Deserialize, Serialize};

use super::fields::{FieldReader, FieldWriter, FormatError, sanitize_name};
use super::settings::{combine_settings, read_settings, write_settings};

pub(super) const NO_PROFILE: &str = "none";
/// Beyond this count, the segments of one profile are merged whatever their settings.
const MAX_DISTINCT_SETTINGS: usize = 8;
/// Beyond this count, further profiles are merged into `OVERFLOW_PROFILE`.
const MAX_SEGMENTS: usize = 32;
const OVERFLOW_PROFILE: &str = "various";

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageSegment {
    /// `none` without one.
    pub profile: String,
    /// The tightest of each setting.
    pub settings: GpuSettings,
    /// The duration, summed over the GPUs.
    pub gpu_ms: u64,
    pub energy: Option<Millijoules>,
}

impl UsageSegment {
    /// Compares the names as they are stored: Slurm 22.05 converts them to lower case.
    pub(super) fn has_profile(&self, profile: &str) -> bool {
        sanitize_name(&self.profile).eq_ignore_ascii_case(&sanitize_name(profile))
    }

    pub(super) fn add_usage(&mut self, other: &Self) {
        self.settings = combine_settings(self.settings, other.settings);
        self.gpu_ms = self.gpu_ms.saturating_add(other.gpu_ms);
        self.energy = add_energies(self.energy, other.energy);
    }

    /// Subtracts `subset`, clamped to what remains, because overlapping steps measure one GPU
    /// twice and a GPU's reading can be valid for a step but not for the job.
    pub(super) fn split_off(&mut self, mut subset: Self) -> Self {
        subset.gpu_ms = subset.gpu_ms.min(self.gpu_ms);
        self.gpu_ms -= subset.gpu_ms;
        subset.energy = subset.energy.min(self.energy);
        if let (Some(remaining), Some(used)) = (&mut self.energy, subset.energy) {
            remaining.0 -= used.0;
        }
        subset
    }
}

pub(super) fn add_energies(
    first: Option<Millijoules>,
    second: Option<Millijoules>,
) -> Option<Millijoules> {
    (first.is_some() || second.is_some()).then(|| first.into_iter().chain(second).sum())
}

/// Adds `segment` to the item with its profile and settings, or appends it. The list is bounded.
pub fn add_segment(segments: &mut Vec<UsageSegment>, mut segment: UsageSegment) {
    if segment.gpu_ms == 0 && segment.energy.is_none_or(|energy| energy.0 == 0) {
        return;
    }
    // The stored form has whole watts.
    let limit = &mut segment.settings.limit;
    *limit = limit.map(|limit| gpupower_base::Milliwatts::from_watts(limit.watts()));
    let count = segments.len();
    if count >= MAX_SEGMENTS && !segments.iter().any(|s| s.has_profile(&segment.profile)) {
        segment.profile = OVERFLOW_PROFILE.to_owned();
    }
    let has_profile = |known: &UsageSegment| known.has_profile(&segment.profile);
    let exact = segments
        .iter()
        .position(|known| has_profile(known) && known.settings == segment.settings);
    let overflow = || segments.iter().rposition(has_profile);
    match exact.or_else(|| overflow().filter(|_| count >= MAX_DISTINCT_SETTINGS)) {
        Some(index) => segments[index].add_usage(&segment),
        None => segments.push(segment),
    }
}

/// The sum of the segments of the profile that used over half of the energy, or of the GPU time
/// if no energy was measured.
pub(super) fn find_majority_profile(segments: &[UsageSegment]) -> Option<UsageSegment> {
    let get_energy = |segment: &UsageSegment| segment.energy.map_or(0, |energy| energy.0);
    let has_energy = segments.iter().any(|segment| get_energy(segment) > 0);
    let get_weight = |segment: &UsageSegment| match has_energy {
        true => u128::from(get_energy(segment)),
        false => u128::from(segment.gpu_ms),
    };
    let total_weight: u128 = segments.iter().map(get_weight).sum();
    let sum_profile = |first: &UsageSegment| {
        let mut sum = UsageSegment {
            profile: first.profile.clone(),
            ..UsageSegment::default()
        };
        let same_profile = segments.iter().filter(|s| s.has_profile(&first.profile));
        same_profile.for_each(|segment| sum.add_usage(segment));
        sum
    };
    let mut sums = segments.iter().map(sum_profile);
    sums.find(|sum| 2 * get_weight(sum) > total_weight)
}

impl fmt::Display for UsageSegment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = FieldWriter::new_nested();
        out.write_name("profile", Some(&self.profile))
            .write_value("gpu_ms", self.gpu_ms)
            .write_optional("mj", self.energy.map(|energy| energy.0));
        write_settings(&self.settings, &mut out);
        out.fmt(f)
    }
}

impl FromStr for UsageSegment {
    type Err = FormatError;

    fn from_str(text: &str) -> Result<Self, FormatError> {
        let fields = FieldReader::parse_nested(text);
        Ok(Self {
            profile: fields.read_required_name("profile")?,
            settings: read_settings(&fields)?,
            gpu_ms: fields.read_required("gpu_ms")?,
            energy: fields.read_optional("mj")?.map(Millijoules),
        })
    }
}
