//! The controller's runs beside the fixed settings and rules that it is compared with.

use fastrand::Rng;
use gpupower_autotune::{Interval, Setting, SignalQuality};

use crate::data::Dataset;
use crate::job::{Job, Outcome};
use crate::scenario::Scenario;
use crate::simulate::simulate_run;

/// The built-in MAX-Q-HPC on an A100.
const MAX_Q_SETTING: Setting = Setting::ClockCeiling { mhz: 1290 };
/// The guarded rule uses the clock ratio below this memory utilisation.
const MIN_MEMORY_UTILIZATION: f64 = 10.0;

/// One job under the controller and under each alternative.
pub struct Trial {
    pub program_name: String,
    pub auto: Outcome,
    /// Under each fixed setting.
    pub fixed: Vec<(Setting, Outcome)>,
    pub max_q: Outcome,
    pub memory_rule: Outcome,
    pub guarded_memory_rule: Outcome,
    /// The controller's estimates, as fractions of the baseline.
    pub estimated_slowdown: Interval,
    pub estimated_saving: Interval,
    pub signal: SignalQuality,
    pub writes_per_hour: f64,
}

pub struct Trials {
    pub scenario: Scenario,
    pub bound: f64,
    pub trials: Vec<Trial>,
}

/// How one policy did over many jobs, as fractions.
#[derive(Debug, Clone, Copy)]
pub struct Score {
    pub kept_share: f64,
    pub max_excess: f64,
    pub mean_saving: f64,
}

/// How good one estimate was over many jobs, as fractions.
#[derive(Debug, Clone, Copy)]
pub struct Accuracy {
    pub median_error: f64,
    pub coverage: f64,
    /// The mean width of the interval.
    pub width: f64,
}

pub fn run_trials(dataset: &Dataset, scenario: Scenario, bound: f64, run_count: usize) -> Trials {
    let mut rng = Rng::with_seed(bound.to_bits());
    let mut trials = Vec::new();
    for program in scenario.select_programs(dataset) {
        for _ in 0..scenario.scale_run_count(run_count) {
            let job = scenario.build_job(program, dataset, &mut rng);
            trials.push(run_trial(&job, bound, &mut rng));
        }
    }
    Trials {
        scenario,
        bound,
        trials,
    }
}

fn run_trial(job: &Job, bound: f64, rng: &mut Rng) -> Trial {
    let baseline = job.compute_fixed_usage(Setting::Baseline);
    let evaluate_setting = |setting| job.compute_fixed_usage(setting).compare_with(&baseline);
    let run = simulate_run(job, bound, rng);
    Trial {
        program_name: job.programs[0].name.clone(),
        auto: run.usage.compare_with(&baseline),
        fixed: (job.list_settings().into_iter())
            .map(|setting| (setting, evaluate_setting(setting)))
            .collect(),
        max_q: evaluate_setting(MAX_Q_SETTING),
        memory_rule: evaluate_setting(apply_memory_rule(job, bound, 0.0)),
        guarded_memory_rule: evaluate_setting(apply_memory_rule(
            job,
            bound,
            MIN_MEMORY_UTILIZATION,
        )),
        estimated_slowdown: run.summary.slowdown_pct.map(|pct| pct / 100.0),
        estimated_saving: run.summary.saved_j.map(|joules| joules / baseline.energy_j),
        signal: run.summary.signal,
        writes_per_hour: run.write_count * 3600.0 / run.usage.time_s,
    }
}

/// Lowers the ceiling until the recorded memory utilisation of the first phase has fallen by
/// `bound`. The rule gets whole-run means, and pays nothing for its probes.
fn apply_memory_rule(job: &Job, bound: f64, min_utilization: f64) -> Setting {
    let points = &job.programs[0].points;
    let top = points[0];
    let allowed = points.iter().take_while(|point| {
        if top.memory_utilization >= min_utilization {
            top.memory_utilization <= point.memory_utilization * (1.0 + bound)
        } else {
            top.clock_mhz <= point.clock_mhz * (1.0 + bound)
        }
    });
    let mhz = allowed.last().unwrap_or(&top).clock_mhz as u32;
    Setting::ClockCeiling { mhz }
}

impl Trial {
    /// The fixed setting that saves most on this job while `read_slowdown` stays within `bound`.
    pub fn find_best_fixed(&self, bound: f64, read_slowdown: fn(&Outcome) -> f64) -> Outcome {
        (self.fixed.iter().map(|entry| entry.1))
            .filter(|outcome| read_slowdown(outcome) <= bound)
            .max_by(|a, b| a.saving.total_cmp(&b.saving))
            .expect("the baseline is within any bound")
    }
}

impl Trials {
    pub fn compute_score(&self, read: impl Fn(&Trial) -> Outcome) -> Score {
        let outcomes = || self.trials.iter().map(&read);
        let excesses = || outcomes().map(|outcome| outcome.bounded_slowdown - self.bound);
        Score {
            kept_share: compute_mean(excesses().map(|excess| f64::from(excess <= 0.0))),
            max_excess: excesses().fold(0.0, f64::max),
            mean_saving: compute_mean(outcomes().map(|outcome| outcome.saving)),
        }
    }

    /// The mean saving of each job's own best fixed setting, under the controller's constraints.
    pub fn compute_best_saving(&self) -> f64 {
        self.compute_score(|trial| trial.find_best_fixed(self.bound, |o| o.bounded_slowdown))
            .mean_saving
    }

    /// The mean saving of the best one setting for all jobs that keeps the bound in `kept_share`.
    pub fn compute_best_common_saving(&self, kept_share: f64) -> f64 {
        let score_setting = |setting: Setting| {
            self.compute_score(|trial| {
                let entry = trial.fixed.iter().find(|entry| entry.0 == setting);
                entry.map(|entry| entry.1).unwrap_or_default()
            })
        };
        (self.trials[0]
            .fixed
            .iter()
            .map(|entry| score_setting(entry.0)))
        .filter(|score| score.kept_share >= kept_share)
        .fold(0.0, |best, score| score.mean_saving.max(best))
    }

    /// `read` returns an estimate and the true value.
    pub fn compute_accuracy(&self, read: impl Fn(&Trial) -> (Interval, f64)) -> Accuracy {
        let pairs = || self.trials.iter().map(&read);
        let mut errors: Vec<f64> = pairs().map(|(e, truth)| (e.value - truth).abs()).collect();
        errors.sort_by(f64::total_cmp);
        let is_covered =
            |(e, truth): (Interval, f64)| e.low - 1e-9 <= truth && truth <= e.high + 1e-9;
        Accuracy {
            median_error: errors[errors.len() / 2],
            coverage: compute_mean(pairs().map(|pair| f64::from(is_covered(pair)))),
            width: compute_mean(pairs().map(|(e, _)| e.high - e.low)),
        }
    }
}

pub fn compute_mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}
