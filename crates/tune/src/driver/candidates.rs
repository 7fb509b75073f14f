//! The settings that a job may use on its GPUs, found by running a probe step under each.

use std::fmt;

use gpupower_base::GpuSettings;
use gpupower_profiles::{Catalog, Profile};
use serde::Serialize;

use super::error::TuneError;
use super::runner::StepRunner;
use super::step::{RunFailure, StepMeasurement, StepOutcome};
use crate::search::{Level, Parameter, Setting};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum CandidateKind {
    Baseline,
    SiteProfile,
    PowerLimit,
    MaxGpuClock,
}

#[derive(Debug)]
pub(super) struct Candidate {
    pub setting: Setting,
    pub profile: String,
    /// A value in watts or MHz that applies on top of `profile`.
    pub override_value: Option<(Parameter, u32)>,
    /// Other profiles with the same effective settings on these GPUs.
    pub equivalent_profiles: Vec<String>,
}

/// A profile or a parameter that the job cannot use.
#[derive(Debug, thiserror::Error)]
pub(super) enum SkippedSetting {
    #[error("{name} is not tried: {failure}")]
    ProbeFailed { name: String, failure: RunFailure },
    #[error("{} is not tried: the GPUs do not report its range", get_key(*.0))]
    UnknownRange(Parameter),
}

#[derive(Debug)]
pub struct SearchSpace {
    /// The baseline is first.
    pub(super) candidates: Vec<Candidate>,
    pub(super) baseline_probe: StepMeasurement,
    pub(super) ranges: Vec<ParameterRange>,
    pub(super) skipped: Vec<SkippedSetting>,
}

/// In watts or MHz. `max` is the baseline's value.
#[derive(Clone, Copy, Debug)]
pub(super) struct ParameterRange {
    pub parameter: Parameter,
    pub min: u32,
    pub max: u32,
}

/// The parameter's key in `--power-profile` and in profiles.toml.
pub(super) fn get_key(parameter: Parameter) -> &'static str {
    match parameter {
        Parameter::PowerLimit => "power_limit",
        Parameter::MaxGpuClock => "max_gpu_clock",
    }
}

pub(super) fn format_value(parameter: Parameter, value: u32) -> String {
    match parameter {
        Parameter::PowerLimit => format!("{value}W"),
        Parameter::MaxGpuClock => format!("{value}MHz"),
    }
}

pub(super) fn get_value(parameter: Parameter, settings: &GpuSettings) -> Option<u32> {
    match parameter {
        Parameter::PowerLimit => settings.limit.map(|limit| limit.watts() as u32),
        Parameter::MaxGpuClock => settings.gpu_clock.map(|range| range.max.0),
    }
}

impl Candidate {
    fn new(setting: Setting, profile: &str, override_value: Option<(Parameter, u32)>) -> Self {
        Self {
            setting,
            profile: profile.to_owned(),
            override_value,
            equivalent_profiles: Vec::new(),
        }
    }

    pub fn kind(&self) -> CandidateKind {
        match self.override_value {
            Some((Parameter::PowerLimit, _)) => CandidateKind::PowerLimit,
            Some((Parameter::MaxGpuClock, _)) => CandidateKind::MaxGpuClock,
            None if self.setting.is_site_profile => CandidateKind::SiteProfile,
            None => CandidateKind::Baseline,
        }
    }
}

/// The value for `--power-profile`.
impl fmt::Display for Candidate {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.profile)?;
        self.override_value.map_or(Ok(()), |(parameter, value)| {
            write!(
                formatter,
                ",{}={}",
                get_key(parameter),
                format_value(parameter, value)
            )
        })
    }
}

impl ParameterRange {
    fn to_level(self, value: u32) -> Level {
        (self.parameter).at_ratio(f64::from(value) / f64::from(self.max))
    }

    /// The level of `effective`, if it differs from `baseline` only by a lower value of this parameter.
    fn find_level(self, baseline: GpuSettings, effective: GpuSettings) -> Option<Level> {
        let mut other_settings = effective;
        match self.parameter {
            Parameter::PowerLimit => other_settings.limit = baseline.limit,
            Parameter::MaxGpuClock => other_settings.gpu_clock = baseline.gpu_clock,
        }
        let value = get_value(self.parameter, &effective)?;
        (other_settings == baseline && (1..self.max).contains(&value)).then(|| self.to_level(value))
    }
}

impl SearchSpace {
    /// Without `baseline`, the baseline is `none`, or the profile to which the site fixes the job.
    pub fn probe_catalog(
        runner: &mut impl StepRunner,
        catalog: &Catalog,
        baseline: Option<&str>,
    ) -> Result<Self, TuneError> {
        let profiles = catalog
            .profiles()
            .filter(|profile| !is_self_tuning(profile));
        let names: Vec<&str> = profiles.map(|profile| profile.name.as_str()).collect();
        Self::probe_settings(runner, &names, baseline)
    }

    pub(super) fn probe_settings(
        runner: &mut impl StepRunner,
        profile_names: &[&str],
        baseline: Option<&str>,
    ) -> Result<Self, TuneError> {
        let (baseline_name, baseline_probe) = probe_baseline(runner, profile_names, baseline)?;
        if baseline_probe.status.is_undercounted() {
            return Err(TuneError::EnergyUnavailable(baseline_probe.status));
        }
        let mut space = Self {
            candidates: vec![Candidate::new(Setting::BASELINE, baseline_name, None)],
            baseline_probe,
            ranges: Vec::new(),
            skipped: Vec::new(),
        };
        for parameter in Parameter::ALL {
            space.probe_range(runner, baseline_name, parameter)?;
        }
        let other_names = profile_names.iter().filter(|&&name| name != baseline_name);
        space.probe_profiles(runner, other_names.copied())?;
        for range in space.ranges.clone() {
            space.add_levels(baseline_name, range);
        }
        if space.candidates.len() > 1 {
            return Ok(space);
        }
        Err(match space.skipped.into_iter().next() {
            Some(SkippedSetting::ProbeFailed { failure, .. }) => {
                TuneError::AllSettingsFailed(failure)
            }
            _ => TuneError::NoDistinctSetting,
        })
    }

    fn probe_range(
        &mut self,
        runner: &mut impl StepRunner,
        baseline_name: &str,
        parameter: Parameter,
    ) -> Result<(), TuneError> {
        // The node clamps 1% to the lowest power limit. A clock lock reports both ends of its range.
        let key = get_key(parameter);
        let percent = match parameter {
            Parameter::PowerLimit => 1,
            Parameter::MaxGpuClock => 100,
        };
        let effective = match run_probe(runner, &format!("{baseline_name},{key}={percent}%"))? {
            Ok(step) => step.effective,
            Err(failure) => {
                let name = key.to_owned();
                self.skipped
                    .push(SkippedSetting::ProbeFailed { name, failure });
                return Ok(());
            }
        };
        let bounds = match parameter {
            Parameter::PowerLimit => get_value(parameter, &effective)
                .zip(get_value(parameter, &self.baseline_probe.effective)),
            Parameter::MaxGpuClock => effective.gpu_clock.map(|lock| (lock.min.0, lock.max.0)),
        };
        match bounds {
            Some((min, max)) => self.ranges.push(ParameterRange {
                parameter,
                min,
                max,
            }),
            None => self.skipped.push(SkippedSetting::UnknownRange(parameter)),
        }
        Ok(())
    }

    fn probe_profiles<'a>(
        &mut self,
        runner: &mut impl StepRunner,
        names: impl Iterator<Item = &'a str>,
    ) -> Result<(), TuneError> {
        let baseline = self.baseline_probe.effective;
        // Indexed like `self.candidates`.
        let mut known_settings = vec![baseline];
        for name in names {
            let effective = match run_probe(runner, name)? {
                Ok(step) => step.effective,
                Err(failure) => {
                    let name = name.to_owned();
                    self.skipped
                        .push(SkippedSetting::ProbeFailed { name, failure });
                    continue;
                }
            };
            if let Some(index) = known_settings.iter().position(|&known| known == effective) {
                self.candidates[index]
                    .equivalent_profiles
                    .push(name.to_owned());
                continue;
            }
            let setting = Setting {
                level: (self.ranges.iter()).find_map(|range| range.find_level(baseline, effective)),
                is_site_profile: true,
            };
            self.candidates.push(Candidate::new(setting, name, None));
            known_settings.push(effective);
        }
        Ok(())
    }

    fn add_levels(&mut self, baseline_name: &str, range: ParameterRange) {
        for level in (range.parameter).list_levels(range.to_level(range.min).ratio) {
            let value = (level.ratio * f64::from(range.max)).round() as u32;
            let setting = Setting {
                level: Some(range.to_level(value)),
                is_site_profile: false,
            };
            if (self.candidates.iter()).all(|known| known.setting.level != setting.level) {
                let candidate =
                    Candidate::new(setting, baseline_name, Some((range.parameter, value)));
                self.candidates.push(candidate);
            }
        }
    }
}

/// The name of the profile `name` in the catalog's spelling, if it can be a baseline.
pub fn resolve_baseline(catalog: &Catalog, name: &str) -> Result<String, TuneError> {
    let profile = catalog.get(name)?;
    if is_self_tuning(&profile) {
        return Err(TuneError::SelfTuningBaseline(profile.name));
    }
    Ok(profile.name)
}

/// Such a profile changes its settings during a run, so its runs are not repeatable.
fn is_self_tuning(profile: &Profile) -> bool {
    profile.find_largest_slowdown().is_some()
}

fn run_probe(
    runner: &mut impl StepRunner,
    power_profile: &str,
) -> Result<Result<StepMeasurement, RunFailure>, TuneError> {
    match runner.run_probe(power_profile)? {
        StepOutcome::Finished(result) => Ok(result),
        StepOutcome::Stopped(reason) => Err(TuneError::Stopped(reason)),
    }
}

fn probe_baseline<'a>(
    runner: &mut impl StepRunner,
    profile_names: &[&'a str],
    requested: Option<&'a str>,
) -> Result<(&'a str, StepMeasurement), TuneError> {
    let name = requested.unwrap_or(Profile::NONE);
    let failure = match run_probe(runner, name)? {
        Ok(step) => return Ok((name, step)),
        Err(failure) => failure,
    };
    // Under a `fixed` rule the node refuses `none` and every profile except the fixed one.
    if requested.is_none() && matches!(failure, RunFailure::NotApplied { .. }) {
        for &name in profile_names {
            if let Ok(step) = run_probe(runner, name)? {
                return Ok((name, step));
            }
        }
    }
    Err(TuneError::BaselineFailed(failure))
}
