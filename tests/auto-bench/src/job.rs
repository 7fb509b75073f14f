//! A simulated job, and its exact time and energy at given settings.

use gpupower_autotune::{PARTLY_IDLE_BELOW, Setting, SettingRange};

use crate::noise::NoiseTrace;
use crate::program::{OperatingPoint, Program, list_clocks};

/// The draw of a GPU that waits in a spinning kernel, as a share of its working draw.
const SPIN_POWER_SHARE: f64 = 0.35;
const MIN_CAP_W: u32 = 100;
pub const GPUS_PER_NODE: usize = 8;

#[derive(Debug, Clone, Copy)]
pub struct Board {
    /// The job's own cap.
    pub baseline_cap_w: f64,
    pub has_ceilings: bool,
    pub has_activity_counters: bool,
    /// The busy time that any clock lock adds, as a fraction.
    pub lock_penalty: f64,
    /// Whether the memory signal has the error of the recorded curves.
    pub has_recorded_signal: bool,
}

impl Default for Board {
    fn default() -> Self {
        Self {
            baseline_cap_w: 500.0,
            has_ceilings: true,
            has_activity_counters: true,
            lock_penalty: 0.0,
            has_recorded_signal: false,
        }
    }
}

#[derive(Debug, Clone)]
pub struct Job {
    pub programs: Vec<Program>,
    /// The index in `programs` and the units of work of each phase, in order.
    pub phases: Vec<(usize, f64)>,
    /// For each index in `programs`, the site limit on each node. Empty if the site has none.
    /// A limit lasts for an amount of work, so that the baseline does that work under it too.
    pub site_limits_w: Vec<Vec<f64>>,
    /// The relative load of each GPU, at most 1. All wait for the slowest.
    pub loads: Vec<f64>,
    pub board: Board,
    pub noise: NoiseTrace,
}

/// Time and energy, of all GPUs together.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub time_s: f64,
    pub busy_s: f64,
    pub energy_j: f64,
}

/// A run relative to the baseline, as fractions.
#[derive(Debug, Clone, Copy, Default)]
pub struct Outcome {
    pub slowdown: f64,
    /// The slowdown of the busy time if the GPU is partly idle, otherwise `slowdown`.
    pub bounded_slowdown: f64,
    pub saving: f64,
}

impl Usage {
    pub fn add_scaled(&mut self, other: Self, factor: f64) {
        self.time_s += other.time_s * factor;
        self.busy_s += other.busy_s * factor;
        self.energy_j += other.energy_j * factor;
    }

    pub fn compare_with(&self, baseline: &Self) -> Outcome {
        let slowdown = self.time_s / baseline.time_s - 1.0;
        let is_partly_idle = baseline.busy_s < PARTLY_IDLE_BELOW * baseline.time_s;
        Outcome {
            slowdown,
            bounded_slowdown: if is_partly_idle {
                self.busy_s / baseline.busy_s - 1.0
            } else {
                slowdown
            },
            saving: 1.0 - self.energy_j / baseline.energy_j,
        }
    }
}

impl Job {
    /// The baseline's power limit on a GPU during the phases of a program.
    pub fn get_power_limit(&self, program_index: usize, gpu_index: usize) -> f64 {
        (self.site_limits_w.get(program_index)).map_or(self.board.baseline_cap_w, |limits_w| {
            limits_w[gpu_index / GPUS_PER_NODE]
        })
    }

    pub fn get_range(&self, limit_w: f64) -> SettingRange {
        SettingRange {
            ceilings_mhz: list_clocks().filter(|_| self.board.has_ceilings).collect(),
            caps_w: Some(MIN_CAP_W..=limit_w as u32),
        }
    }

    pub fn list_settings(&self) -> Vec<Setting> {
        let range = self.get_range(self.board.baseline_cap_w);
        let ceilings = range.ceilings_mhz.into_iter();
        let caps = range.caps_w.into_iter().flatten().step_by(2);
        (ceilings.map(|mhz| Setting::ClockCeiling { mhz }))
            .chain(caps.map(|watts| Setting::PowerCap { watts }))
            .chain([Setting::Baseline])
            .collect()
    }

    pub fn find_point(
        &self,
        program_index: usize,
        gpu_index: usize,
        setting: Setting,
    ) -> OperatingPoint {
        let program = &self.programs[program_index];
        let cap_w = self.get_power_limit(program_index, gpu_index);
        match setting {
            Setting::Baseline => program.find_point(f64::MAX, cap_w),
            Setting::PowerCap { watts } => program.find_point(f64::MAX, cap_w.min(watts.into())),
            Setting::ClockCeiling { mhz } => {
                let mut point = program.find_point(mhz.into(), cap_w);
                point.time += self.board.lock_penalty * (point.time - 1.0 + program.busy_share);
                point
            }
        }
    }

    /// The usage for one unit of work with each GPU at its point.
    pub fn compute_unit_usage(&self, program: &Program, points: &[OperatingPoint]) -> Usage {
        let gpus = || points.iter().zip(&self.loads);
        let time_s = gpus().fold(0.0, |time, (point, load)| (point.time * load).max(time));
        Usage {
            time_s,
            busy_s: time_s - (1.0 - program.busy_share),
            energy_j: gpus()
                .map(|(point, &load)| compute_power(point, load, time_s) * time_s)
                .sum(),
        }
    }

    /// The usage with every GPU at `setting` throughout.
    pub fn compute_fixed_usage(&self, setting: Setting) -> Usage {
        let mut usage = Usage::default();
        for (index, program) in self.programs.iter().enumerate() {
            let points: Vec<_> = (0..self.loads.len())
                .map(|gpu_index| self.find_point(index, gpu_index, setting))
                .collect();
            let phases = self.phases.iter().filter(|phase| phase.0 == index);
            let work = phases.map(|phase| phase.1).sum();
            usage.add_scaled(self.compute_unit_usage(program, &points), work);
        }
        usage
    }
}

/// The mean draw of a GPU with `load` when the job takes `job_time` for a unit of work.
pub fn compute_power(point: &OperatingPoint, load: f64, job_time: f64) -> f64 {
    let working_share = point.time * load / job_time;
    point.power_w * (working_share + SPIN_POWER_SHARE * (1.0 - working_share))
}
