//! The steady state of a board under a workload. Pure, and fitted to published figures (see the tests):
//! good enough to give a profile a plausible effect, and no evidence about real hardware.

use crate::Board;
use serde::{Deserialize, Serialize};

/// Clock-dependent draw against clock, both as shares of their maximum. Fitted to H100 training
/// under caps (Mayr et al., arXiv 2603.16164).
const DRAW_CURVE: [(f64, f64); 8] = [
    (0.0, 0.0),
    (0.262, 0.09),
    (0.49, 0.2011),
    (0.71, 0.3122),
    (0.808, 0.4233),
    (0.863, 0.5344),
    (0.9, 0.6456),
    (1.0, 1.0),
];
/// Below this share of the maximum clock the cores cannot keep the memory busy.
const MEMORY_KNEE: f64 = 0.45;
const MAX_P: u32 = 0;
/// Workload profiles that save power, and the share of the stock draw that each targets.
const PROFILE_POWER_TARGETS: [(u32, f64); 7] = [
    (1, 0.88),
    (6, 0.92),
    (7, 0.95),
    (13, 0.88),
    (15, 0.88),
    (20, 0.95),
    (21, 0.92),
];

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    /// Share of the time, at the maximum clock, that scales with the clock.
    pub compute_fraction: f64,
    /// Uncapped draw above idle at the maximum clock; 1 just reaches the default limit.
    pub intensity: f64,
    /// Share of the peak DRAM bandwidth at stock settings.
    pub dram_bandwidth: f64,
    /// Share of the cycles with a tensor pipe active at stock settings.
    pub tensor_activity: f64,
}

impl Workload {
    pub const TRAINING: Self = Self::new(0.8, 1.549);
    pub const MATMUL: Self = Self::new(1.0, 3.27);
    pub const HPC: Self = Self::new(0.45, 0.95);
    pub const DECODE: Self = Self::new(0.003, 0.31);
    pub const COPY: Self = Self::new(0.0, 0.687);
    /// Compute-bound and below the default limit.
    pub const COMPUTE: Self = Self::new(1.0, 0.9);
    /// Memory-bound at high power, like decoding with CUDA graphs.
    pub const MEMORY: Self = Self::new(0.05, 0.9);
    pub const NO_DRAM: Self = Self {
        dram_bandwidth: 0.0,
        ..Self::COMPUTE
    };
    pub const KINDS: [(&str, Self); 8] = [
        ("training", Self::TRAINING),
        ("matmul", Self::MATMUL),
        ("hpc", Self::HPC),
        ("decode", Self::DECODE),
        ("copy", Self::COPY),
        ("compute", Self::COMPUTE),
        ("memory", Self::MEMORY),
        ("no-dram", Self::NO_DRAM),
    ];

    /// The activities interpolate between a triad and a matrix product measured on an H200.
    pub const fn new(compute_fraction: f64, intensity: f64) -> Self {
        Self {
            compute_fraction,
            intensity,
            dram_bandwidth: 0.89 - 0.72 * compute_fraction,
            tensor_activity: 0.93 * compute_fraction * compute_fraction,
        }
    }

    pub fn from_name(kind: &str) -> Option<Self> {
        Self::KINDS.iter().find(|k| k.0 == kind).map(|k| k.1)
    }
}

/// The settings in effect on a GPU. The default is a board's stock settings.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Settings {
    pub cap_w: Option<f64>,
    /// Lowest and highest graphics clock in MHz. A cap can push the clock below the lowest.
    pub clock_lock: Option<(u32, u32)>,
    /// The enforced workload profiles.
    pub wpps: Vec<u32>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OperatingPoint {
    pub watts: f64,
    pub mhz: u32,
    /// 1 at stock settings.
    pub speed: f64,
    pub power_capped: bool,
}

pub fn operating_point(board: &Board, workload: Workload, settings: &Settings) -> OperatingPoint {
    let default_w = f64::from(board.default_w);
    let stock = ClockResponse {
        board,
        workload,
        efficiency: 1.0,
    };
    let stock_clock = stock.find_max_clock(default_w, 1.0);

    let targets = PROFILE_POWER_TARGETS
        .iter()
        .filter(|s| settings.wpps.contains(&s.0));
    let power_target = targets.map(|s| s.1).reduce(f64::min);
    let efficiency = if settings.wpps.contains(&MAX_P) && stock_clock < 1.0 {
        0.88
    } else if power_target.is_some() {
        0.93
    } else {
        1.0
    };
    let tuned = ClockResponse {
        efficiency,
        ..stock
    };

    let max_mhz = settings.clock_lock.map_or(board.max_mhz, |lock| lock.1);
    let mut ceiling = tuned.share(max_mhz.clamp(board.min_mhz, board.max_mhz));
    if let Some(power_target) = power_target.filter(|_| !settings.wpps.contains(&MAX_P)) {
        ceiling = tuned.find_max_clock(power_target * stock.watts(stock_clock), ceiling);
    }
    let clock = tuned.find_max_clock(settings.cap_w.unwrap_or(default_w), ceiling);
    OperatingPoint {
        watts: tuned.watts(clock),
        mhz: (clock * f64::from(board.max_mhz)).round() as u32,
        speed: tuned.rate(clock) / stock.rate(stock_clock),
        power_capped: clock < ceiling,
    }
}

/// Draw and rate against the clock, given as a share of the maximum clock.
#[derive(Clone, Copy)]
struct ClockResponse<'a> {
    board: &'a Board,
    workload: Workload,
    efficiency: f64,
}

impl ClockResponse<'_> {
    fn share(&self, mhz: u32) -> f64 {
        f64::from(mhz) / f64::from(self.board.max_mhz)
    }

    fn rate(&self, clock: f64) -> f64 {
        let compute = self.workload.compute_fraction;
        1.0 / (compute / clock + (1.0 - compute) / memory_rate(clock))
    }

    fn watts(&self, clock: f64) -> f64 {
        let cores = (0.25 + self.workload.compute_fraction).min(1.0);
        let activity = cores * draw_curve(clock) + (1.0 - cores) * memory_rate(clock);
        let span = f64::from(self.board.default_w - self.board.idle_w);
        f64::from(self.board.idle_w) + self.efficiency * self.workload.intensity * span * activity
    }

    /// The highest clock up to `ceiling` that draws at most `watts`, or else the lowest clock.
    fn find_max_clock(&self, watts: f64, ceiling: f64) -> f64 {
        if self.watts(ceiling) <= watts {
            return ceiling;
        }
        let (mut low, mut high) = (self.share(self.board.min_mhz), ceiling);
        for _ in 0..40 {
            let middle = (low + high) / 2.0;
            if self.watts(middle) <= watts {
                low = middle;
            } else {
                high = middle;
            }
        }
        low
    }
}

fn memory_rate(clock: f64) -> f64 {
    (clock / MEMORY_KNEE).min(1.0)
}

fn draw_curve(clock: f64) -> f64 {
    let segment = DRAW_CURVE.windows(2).find(|s| clock <= s[1].0);
    segment.map_or(1.0, |s| {
        let ((x0, y0), (x1, y1)) = (s[0], s[1]);
        y0 + (y1 - y0) * (clock - x0) / (x1 - x0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_point(
        board: &str,
        workload: Workload,
        edit: impl FnOnce(&mut Settings),
    ) -> OperatingPoint {
        let mut settings = Settings::default();
        edit(&mut settings);
        operating_point(Board::from_key(board), workload, &settings)
    }

    #[test]
    fn h100_training_follows_the_published_cap_table() {
        let table = [
            (700, 1.0),
            (600, 0.966),
            (500, 0.915),
            (400, 0.821),
            (300, 0.594),
            (200, 0.32),
        ];
        for (cap, speed) in table {
            let p = compute_point("H100", Workload::TRAINING, |s| s.cap_w = Some(cap.into()));
            assert!((p.speed - speed).abs() < 0.005, "{cap} W: {p:?}");
            assert!((p.watts - f64::from(cap)).abs() < 0.01 && p.power_capped);
        }
    }

    #[test]
    fn h100_matches_the_measured_trace() {
        let idle = compute_point("H100", Workload::new(0.0, 0.0), |_| ());
        assert_eq!((idle.watts, idle.mhz), (119.0, 1980));
        let copy = compute_point("H100", Workload::COPY, |_| ());
        assert_eq!(
            (copy.watts.round(), copy.mhz, copy.power_capped),
            (518.0, 1980, false)
        );
        let matmul = compute_point("H100", Workload::MATMUL, |_| ());
        assert!(
            matmul.mhz.abs_diff(1380) < 15 && matmul.power_capped,
            "{matmul:?}"
        );
    }

    #[test]
    fn decode_ignores_caps_and_saves_under_a_clock_lock() {
        let stock = compute_point("H200", Workload::DECODE, |_| ());
        assert_eq!(
            compute_point("H200", Workload::DECODE, |s| s.cap_w = Some(400.0)),
            stock
        );
        let locked = compute_point("H200", Workload::DECODE, |s| {
            s.clock_lock = Some((345, 1590))
        });
        assert!(locked.speed > 0.999, "{locked:?}");
        assert!(
            (1.07..1.13).contains(&(stock.watts / locked.watts)),
            "{locked:?}"
        );
    }

    #[test]
    fn b200_max_q_saves_a_tenth_and_max_p_gains_a_little() {
        for (workload, kind) in [(Workload::TRAINING, 7), (Workload::DECODE, 6)] {
            let stock = compute_point("B200", workload, |_| ());
            let max_q = compute_point("B200", workload, |s| s.wpps = vec![1, kind]);
            assert!((0.97..1.0).contains(&max_q.speed), "{max_q:?}");
            assert!(
                (0.85..0.91).contains(&(max_q.watts / stock.watts)),
                "{max_q:?}"
            );
        }
        let max_p = compute_point("B200", Workload::TRAINING, |s| s.wpps = vec![0, 7]);
        assert!((1.02..1.03).contains(&max_p.speed), "{max_p:?}");
    }
}
