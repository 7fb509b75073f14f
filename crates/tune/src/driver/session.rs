//! The loop that runs the search's trials within the budget.

use std::collections::BTreeSet;
use std::time::Duration;

use super::candidates::{SearchSpace, get_value};
use super::error::TuneError;
use super::options::Options;
use super::runner::StepRunner;
use super::script::LaunchMode;
use super::step::{RunFailure, StepMeasurement, StepOutcome, StopReason};
use crate::search::{Objective, Parameter, Phase, Sample, Search, Trial, WorkSize};

pub struct Session<'a> {
    pub(super) options: &'a Options,
    pub(super) space: SearchSpace,
    pub(super) search: Search,
    /// In order, without a run that was stopped.
    pub(super) runs: Vec<FinishedRun>,
    pub(super) stop_reason: Option<StopReason>,
    /// The budget ended the search before `max_runs` or convergence did.
    pub(super) is_time_limited: bool,
}

pub(super) struct FinishedRun {
    pub trial: Trial,
    pub result: Result<StepMeasurement, RunFailure>,
    wall_time: Duration,
}

/// Reported after each run.
pub struct Progress<'a> {
    pub run_number: usize,
    /// The most runs that `Options::max_runs` and the budget allow.
    pub max_run_count: usize,
    pub max_remaining_time: Option<Duration>,
    pub phase: Phase,
    pub power_profile: &'a str,
    pub launch_mode: LaunchMode,
    pub result: &'a Result<StepMeasurement, RunFailure>,
}

impl<'a> Session<'a> {
    pub fn new(options: &'a Options, space: SearchSpace) -> Self {
        let objective = Objective {
            goal: options.goal,
            max_slowdown: options.max_slowdown,
            non_gpu_watts: 0.0,
            work_size: if options.has_fixed_work || options.throughput.is_some() {
                WorkSize::Fixed
            } else {
                WorkSize::Unverified
            },
        };
        let settings = space.candidates.iter().map(|candidate| candidate.setting);
        Self {
            options,
            search: Search::new(settings.collect(), objective),
            space,
            runs: Vec::new(),
            stop_reason: None,
            is_time_limited: false,
        }
    }

    /// After an error, the session still holds the runs up to it.
    pub fn run_trials(
        &mut self,
        runner: &mut impl StepRunner,
        mut report_progress: impl FnMut(Progress),
    ) -> Result<(), TuneError> {
        loop {
            let node_count = self.space.baseline_probe.node_count as f64;
            (self.search).set_non_gpu_watts(self.find_non_gpu_watts().unwrap_or(0.0) * node_count);
            let allowed_runs = self.options.max_runs - self.runs.len();
            let (run_time, remaining_time) = (self.estimate_run_time(), runner.remaining_time());
            let remaining_runs = run_time.map_or(allowed_runs, |run_time| {
                allowed_runs.min(remaining_time.div_duration_f64(run_time) as usize)
            });
            let Some(trial) = self.search.next_trial(remaining_runs) else {
                self.is_time_limited = remaining_runs < allowed_runs && remaining_runs <= 2;
                return Ok(());
            };
            let run_number = self.runs.len() + 1;
            let power_profile = self.space.candidates[trial.setting_index].to_string();
            let result = match runner.run_command(run_number, &power_profile)? {
                StepOutcome::Finished(result) => result,
                StepOutcome::Stopped(reason) => {
                    self.stop_reason = Some(reason);
                    return Ok(());
                }
            };
            let wall_time = remaining_time.saturating_sub(runner.remaining_time());
            self.record_run(trial, result, wall_time);
            report_progress(Progress {
                run_number,
                max_run_count: run_number - 1 + remaining_runs,
                max_remaining_time: (run_time.filter(|_| remaining_runs > 1))
                    .map(|run_time| run_time * (remaining_runs as u32 - 1)),
                phase: trial.phase,
                power_profile: &power_profile,
                launch_mode: runner.launch_mode(),
                result: &self.runs[run_number - 1].result,
            });
        }
    }

    /// What one node draws apart from its GPUs, as the mean over the runs that measured whole nodes.
    /// `None` if there are none, or if the user has given the value.
    pub(super) fn measure_non_gpu_watts(&self) -> Option<f64> {
        let parts = self.list_measurements().filter_map(|(_, step)| {
            Some((
                step.node_joules? - step.joules?,
                step.seconds * step.node_count as f64,
            ))
        });
        let (joules, node_seconds) = parts.reduce(|sum, next| (sum.0 + next.0, sum.1 + next.1))?;
        let watts = (joules / node_seconds).max(0.0).round();
        self.options.non_gpu_watts.is_none().then_some(watts)
    }

    pub(super) fn find_non_gpu_watts(&self) -> Option<f64> {
        (self.measure_non_gpu_watts())
            .or(self.options.non_gpu_watts)
            .or(self.options.site_non_gpu_watts)
    }

    /// The last failure, if repeated failures aborted the search.
    pub fn get_abort_cause(&self) -> Option<&RunFailure> {
        let last_run = self.runs.last().filter(|_| self.search.is_aborted())?;
        last_run.result.as_ref().err()
    }

    fn record_run(
        &mut self,
        trial: Trial,
        result: Result<StepMeasurement, RunFailure>,
        wall_time: Duration,
    ) {
        let sampled = result.and_then(|step| Ok((step, self.compute_sample(&step)?)));
        // The GPU rounds a clock to a supported frequency, which is the value to recommend.
        if let Ok((step, _)) = &sampled
            && let Some((Parameter::MaxGpuClock, value)) =
                &mut self.space.candidates[trial.setting_index].override_value
        {
            *value = get_value(Parameter::MaxGpuClock, &step.effective).unwrap_or(*value);
        }
        let sample = sampled.as_ref().ok().map(|&(_, sample)| sample);
        self.search.record_run(trial, sample);
        self.runs.push(FinishedRun {
            trial,
            result: sampled.map(|(step, _)| step),
            wall_time,
        });
    }

    fn compute_sample(&self, step: &StepMeasurement) -> Result<Sample, RunFailure> {
        let (reported, expected) = (step.gpu_count, self.space.baseline_probe.gpu_count);
        if reported != expected {
            return Err(RunFailure::MissingGpus { reported, expected });
        }
        let joules = step.joules.ok_or(RunFailure::InvalidEnergy(step.status))?;
        if joules <= 0.0 || step.seconds <= 0.0 {
            return Err(RunFailure::TooShort);
        }
        let seconds = match self.options.throughput {
            Some(_) => 1.0 / step.throughput.ok_or(RunFailure::MissingThroughput)?,
            None => step.seconds,
        };
        Ok(Sample {
            seconds,
            watts: joules / step.seconds,
        })
    }

    /// The mean wall time of the successful runs plus 5%. The warm-up counts only while it is the only one.
    fn estimate_run_time(&self) -> Option<Duration> {
        let successful_runs = self.runs.iter().filter(|run| run.result.is_ok());
        let wall_times: Vec<Duration> = successful_runs.map(|run| run.wall_time).collect();
        let wall_times = &wall_times[usize::from(wall_times.len() > 1)..];
        let total: Duration = wall_times.iter().sum();
        Some(total.checked_div(wall_times.len() as u32)?.mul_f64(1.05))
    }

    /// The successful runs with their setting indices, the warm-up included.
    pub(super) fn list_measurements(&self) -> impl Iterator<Item = (usize, &StepMeasurement)> {
        (self.runs.iter())
            .filter_map(|run| Some((run.trial.setting_index, run.result.as_ref().ok()?)))
    }

    /// The distinct effective settings that the nodes reported for one candidate's runs.
    pub(super) fn list_effective_settings(&self, setting_index: usize) -> Vec<String> {
        let steps = self
            .list_measurements()
            .filter(|&(index, _)| index == setting_index);
        let distinct: BTreeSet<String> =
            steps.map(|(_, step)| step.effective.to_string()).collect();
        distinct.into_iter().collect()
    }
}
