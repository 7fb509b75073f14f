//! The noise of a GPU's readings, replayed from a trace.

use fastrand::Rng;
use gpupower_autotune::{SETTLE_SECONDS, WINDOW_SECONDS};

const ROWS_PER_SECOND: usize = 5;
const WINDOW_ROWS: usize = WINDOW_SECONDS as usize * ROWS_PER_SECOND;
const MEASURED_SECONDS: usize = (WINDOW_SECONDS - SETTLE_SECONDS) as usize;
/// The chance that a window starts at a random row. Otherwise it follows the previous one, which
/// keeps the trace's autocorrelation.
const JUMP_PROBABILITY: f64 = 0.3;

/// Readings, each as a multiple of its mean.
#[derive(Debug, Clone, Copy, Default)]
pub struct Factors {
    pub memory: f64,
    pub compute: f64,
    pub busy: f64,
    pub power: f64,
    pub clock: f64,
}

/// The factors of the window that starts at each row of a trace.
#[derive(Debug, Clone)]
pub struct NoiseTrace(Vec<Factors>);

impl NoiseTrace {
    /// From raw readings at 5 Hz. A column that is always zero has no noise.
    pub fn new(rows: &[Factors]) -> Self {
        let compute_factor = |start: usize, stride: usize, read: fn(&Factors) -> f64| {
            let mean = rows.iter().map(read).sum::<f64>() / rows.len() as f64;
            let offsets = (0..MEASURED_SECONDS * ROWS_PER_SECOND).step_by(stride);
            let count = offsets.len() as f64;
            let sum: f64 = offsets.map(|i| read(&rows[(start + i) % rows.len()])).sum();
            if mean > 0.0 { sum / count / mean } else { 1.0 }
        };
        let windows = (0..rows.len()).map(|start| Factors {
            memory: compute_factor(start, 1, |row| row.memory),
            compute: compute_factor(start, 1, |row| row.compute),
            busy: compute_factor(start, 1, |row| row.busy),
            power: compute_factor(start, 1, |row| row.power),
            // The sampler reads the instantaneous clock once a second.
            clock: compute_factor(start, ROWS_PER_SECOND, |row| row.clock),
        });
        Self(windows.collect())
    }

    /// Uniform noise of up to `amplitude` in each row, after a common factor of up to
    /// `load_amplitude` for a load that comes and goes.
    pub fn generate(amplitude: f64, load_amplitude: f64, rng: &mut Rng) -> Self {
        let mut draw = |amplitude: f64| 1.0 + amplitude * (2.0 * rng.f64() - 1.0);
        let rows = (0..300).map(|_| {
            let load = draw(load_amplitude);
            Factors {
                memory: load * draw(amplitude),
                compute: load * draw(amplitude),
                busy: load,
                power: (load + draw(amplitude)) / 2.0,
                clock: draw(amplitude),
            }
        });
        Self::new(&rows.collect::<Vec<_>>())
    }

    /// Moves `row` to the next window and returns its factors.
    pub fn draw_factors(&self, row: &mut usize, rng: &mut Rng) -> Factors {
        *row = if rng.f64() < JUMP_PROBABILITY {
            rng.usize(..self.0.len())
        } else {
            (*row + WINDOW_ROWS) % self.0.len()
        };
        self.0[*row]
    }
}
