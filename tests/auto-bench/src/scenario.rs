//! The jobs of each scenario.

use fastrand::Rng;
use gpupower_autotune::PARTLY_IDLE_BELOW;

use crate::data::Dataset;
use crate::job::{Board, GPUS_PER_NODE, Job};
use crate::program::Program;

const HOUR_S: f64 = 3600.0;
/// In a synchronous job, a GPU's load is up to this much below the highest.
const LOAD_IMBALANCE: f64 = 0.15;
/// The number of values that a moving site limit takes on each node.
const LIMIT_COUNT: usize = 16;
/// Ranges of a moving site limit, as multiples of the program's draw.
const TIGHT_LIMITS: (f64, f64) = (0.7, 1.3);
const LOOSE_LIMITS: (f64, f64) = (1.15, 1.6);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scenario {
    OneHour,
    FiveMinutes,
    OneMinute,
    /// The program alternates with the most different one, in phases of about this many seconds.
    Phases(u32),
    /// A third of the job's time is busy, with the noise of input-bound training.
    InputBound,
    /// The GPU idles for 2 to 20 s about once a minute.
    Stalls,
    NoMemoryTraffic,
    /// Neither memory traffic nor floating-point work.
    NoSignal,
    BeforeHopper,
    /// Any clock lock costs 5%.
    LockPenalty,
    /// The job's own cap is 85% of its draw.
    UnderCap,
    /// The curves measured across caps, on a board without clock ceilings.
    CapsOnly,
    /// The memory signal has the error of the recorded DCGM activity.
    RecordedSignal,
    /// The same with no floating-point work, so that no second signal shows the error.
    RecordedSignalAlone,
    /// This many GPUs, with uneven load.
    Synchronous(usize),
    /// Eight GPUs with uneven load, in phases of about five minutes.
    SynchronousPhases,
    /// Eight GPUs with uneven load and no activity counters.
    SynchronousBeforeHopper,
    /// A site limit moves about every 8 s, and stays above the program's draw.
    LooseLimit,
    /// A site limit moves at about this interval in seconds, and is below the draw half of the time.
    TightLimit(u32),
    /// The same on all of eight GPUs with uneven load, as a budget moves it.
    SynchronousTightLimit(u32),
    /// The same about every two minutes on one of two nodes, so the other's GPUs are not told.
    UnequalLimits,
}

impl Scenario {
    pub const ALL: [Self; 26] = [
        Self::OneHour,
        Self::FiveMinutes,
        Self::OneMinute,
        Self::Phases(300),
        Self::Phases(30),
        Self::InputBound,
        Self::Stalls,
        Self::NoMemoryTraffic,
        Self::NoSignal,
        Self::BeforeHopper,
        Self::LockPenalty,
        Self::UnderCap,
        Self::CapsOnly,
        Self::RecordedSignal,
        Self::RecordedSignalAlone,
        Self::Synchronous(8),
        Self::Synchronous(64),
        Self::Synchronous(512),
        Self::SynchronousPhases,
        Self::SynchronousBeforeHopper,
        Self::LooseLimit,
        Self::TightLimit(8),
        Self::TightLimit(120),
        Self::SynchronousTightLimit(8),
        Self::SynchronousTightLimit(120),
        Self::UnequalLimits,
    ];

    /// Runs of each program, out of `run_count` for the scenarios that are quick to simulate.
    pub fn scale_run_count(self, run_count: usize) -> usize {
        match self {
            Self::Synchronous(gpu_count) => run_count.div_ceil(gpu_count.min(80) / 4),
            Self::SynchronousPhases
            | Self::SynchronousBeforeHopper
            | Self::SynchronousTightLimit(_)
            | Self::UnequalLimits => run_count.div_ceil(4),
            Self::CapsOnly => run_count.div_ceil(8),
            _ => run_count,
        }
    }

    pub fn select_programs(self, dataset: &Dataset) -> Vec<&Program> {
        match self {
            Self::CapsOnly => dataset.capped_programs.iter().collect(),
            // A rank that waits for its peers spins, so these GPUs are never partly idle.
            Self::Synchronous(_)
            | Self::SynchronousPhases
            | Self::SynchronousBeforeHopper
            | Self::SynchronousTightLimit(_)
            | Self::UnequalLimits => (dataset.programs.iter())
                .filter(|program| program.busy_share >= PARTLY_IDLE_BELOW)
                .collect(),
            _ => dataset.programs.iter().collect(),
        }
    }

    pub fn build_job(self, program: &Program, dataset: &Dataset, rng: &mut Rng) -> Job {
        let nominal_s = match self {
            Self::FiveMinutes => 300.0,
            Self::OneMinute => 60.0,
            _ => HOUR_S,
        };
        let work = nominal_s * (0.9 + 0.2 * rng.f64());
        let mut programs = vec![program.clone()];
        let mut phases = vec![(0, work)];
        let mut board = Board::default();
        let mut gpu_count: usize = 1;
        let mut limit_motion = None;
        match self {
            Self::OneHour | Self::FiveMinutes | Self::OneMinute => {}
            Self::Phases(mean_s) => {
                programs.push(find_most_different(program, dataset).clone());
                let range_s = (0.5 * f64::from(mean_s), 1.5 * f64::from(mean_s));
                phases = alternate_phases(work, &[range_s; 2], rng);
            }
            Self::SynchronousPhases => {
                programs.push(find_most_different(program, dataset).clone());
                phases = alternate_phases(work, &[(150.0, 450.0); 2], rng);
                gpu_count = 8;
            }
            Self::InputBound => add_input_wait(&mut programs[0], 0.35),
            Self::Stalls => {
                programs.push(Program::generate_stall());
                phases = alternate_phases(work, &[(30.0, 90.0), (2.0, 20.0)], rng);
            }
            Self::NoMemoryTraffic => programs[0].memory_activity = 0.0,
            Self::NoSignal => {
                programs[0].memory_activity = 0.0;
                programs[0].compute_activity = 0.0;
            }
            Self::BeforeHopper => board.has_activity_counters = false,
            Self::SynchronousBeforeHopper => (board.has_activity_counters, gpu_count) = (false, 8),
            Self::LockPenalty => board.lock_penalty = 0.05,
            Self::UnderCap => {
                board.baseline_cap_w = (0.85 * program.points[0].power_w).round().max(100.0);
            }
            Self::CapsOnly => {
                board.has_ceilings = false;
                board.baseline_cap_w = program.points[0].cap_w;
            }
            Self::RecordedSignal => board.has_recorded_signal = true,
            Self::RecordedSignalAlone => {
                (board.has_recorded_signal, programs[0].compute_activity) = (true, 0.0);
            }
            Self::Synchronous(count) => gpu_count = count,
            Self::LooseLimit => limit_motion = Some((LOOSE_LIMITS, 8)),
            Self::TightLimit(mean_s) => limit_motion = Some((TIGHT_LIMITS, mean_s)),
            Self::SynchronousTightLimit(mean_s) => {
                (limit_motion, gpu_count) = (Some((TIGHT_LIMITS, mean_s)), 8);
            }
            Self::UnequalLimits => (limit_motion, gpu_count) = (Some((TIGHT_LIMITS, 120)), 16),
        }
        let mut site_limits_w = Vec::new();
        if let Some((multiples, mean_s)) = limit_motion {
            let node_count = gpu_count.div_ceil(GPUS_PER_NODE);
            site_limits_w = draw_limits(program.points[0].power_w, multiples, node_count, rng);
            programs = vec![program.clone(); LIMIT_COUNT];
            let range_s = (0.25 * f64::from(mean_s), 1.75 * f64::from(mean_s));
            phases = alternate_phases(work, &[range_s; LIMIT_COUNT], rng);
        }
        let mut loads: Vec<f64> = (0..gpu_count)
            .map(|_| 1.0 - LOAD_IMBALANCE * rng.f64())
            .collect();
        loads[0] = 1.0;
        let traces = match programs[0].busy_share < PARTLY_IDLE_BELOW {
            true => &dataset.partly_idle_noise,
            false => &dataset.steady_noise,
        };
        Job {
            programs,
            phases,
            site_limits_w,
            loads,
            board,
            noise: traces[rng.usize(..traces.len())].clone(),
        }
    }
}

/// The busy program whose slowdown at 80% of the top clock differs most from `program`'s.
fn find_most_different<'a>(program: &Program, dataset: &'a Dataset) -> &'a Program {
    let compute_time = |p: &Program| p.find_point(0.8 * p.points[0].clock_mhz, f64::MAX).time;
    let compute_distance = |other: &Program| (compute_time(other) - compute_time(program)).abs();
    (dataset.programs.iter())
        .filter(|other| other.busy_share >= PARTLY_IDLE_BELOW)
        .max_by(|a, b| compute_distance(a).total_cmp(&compute_distance(b)))
        .expect("the dataset has a busy program")
}

/// `LIMIT_COUNT` sets of limits for `node_count` nodes. From one to the next, one node's changes.
fn draw_limits(
    power_w: f64,
    (low, high): (f64, f64),
    node_count: usize,
    rng: &mut Rng,
) -> Vec<Vec<f64>> {
    let mut draw_limit = || {
        (power_w * (low + rng.f64() * (high - low)))
            .round()
            .max(100.0)
    };
    let mut limits_w: Vec<f64> = (0..node_count).map(|_| draw_limit()).collect();
    let move_limit = |index: usize| {
        limits_w[index % node_count] = draw_limit();
        limits_w.clone()
    };
    (0..LIMIT_COUNT).map(move_limit).collect()
}

/// Phases of each program in turn, with lengths drawn from `ranges_s`, that add up to `work`.
fn alternate_phases(mut work: f64, ranges_s: &[(f64, f64)], rng: &mut Rng) -> Vec<(usize, f64)> {
    let mut phases = Vec::new();
    while work > 0.0 {
        let index = phases.len() % ranges_s.len();
        let (low, high) = ranges_s[index];
        let length = (low + rng.f64() * (high - low)).min(work);
        phases.push((index, length));
        work -= length;
    }
    phases
}

/// Makes `program` run for `share` of the time and wait for the rest.
fn add_input_wait(program: &mut Program, share: f64) {
    for (point, idle) in program
        .points
        .iter_mut()
        .zip(Program::generate_stall().points)
    {
        let working_time = share * point.time;
        point.time = working_time + 1.0 - share;
        point.power_w = (working_time * point.power_w + (1.0 - share) * idle.power_w) / point.time;
    }
    program.busy_share *= share;
    program.memory_activity *= share;
    program.compute_activity *= share;
}
