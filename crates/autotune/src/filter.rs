//! A Kalman filter for how far one signal drops below its baseline at each depth.
//!
//! The model is `ln(signal) = level - drop(depth) + noise`. The level drifts, so a window is in
//! effect compared with the baseline windows next to it. The drop is piecewise linear in the
//! depth. The time integral of the drop is part of the state, so each new baseline also corrects
//! the total of the past, and that total has a variance.

use std::sync::LazyLock;

use crate::estimate::Estimate;

/// The depths at which the drop has a state. It is zero at the first.
const KNOTS: [f64; 14] = [
    0.0, 0.02, 0.04, 0.06, 0.09, 0.12, 0.16, 0.20, 0.25, 0.30, 0.37, 0.45, 0.55, MAX_DEPTH,
];
/// Half of the baseline clock.
pub(crate) const MAX_DEPTH: f64 = 0.7;

// Indexes in the state.
const LEVEL: usize = 0;
const TOTAL: usize = 1;
/// The drop that any restriction causes, however shallow.
const OFFSET: usize = 2;
/// The drop that the job's other GPUs cause.
const PEER_DROP: usize = 3;
const FIRST_KNOT: usize = 4;
const STATE_SIZE: usize = FIRST_KNOT + KNOTS.len();

type Vector = [f64; STATE_SIZE];
type Matrix = [Vector; STATE_SIZE];
/// A linear function of the state, as (index, coefficient).
type Terms = [(usize, f64); 4];

/// Depth over which the slope of the drop stays correlated.
const SLOPE_CORRELATION_DEPTH: f64 = 0.15;
/// The share of the prior covariance that the curve regains in each window.
const CURVE_DRIFT: f64 = 1.0 / 4000.0;
/// Standard deviation of the level's drift in one window.
const LEVEL_DRIFT: f64 = 0.0004;
/// A noisy signal also drifts more: this share of its noise variance in each window.
const LEVEL_DRIFT_PER_NOISE: f64 = 1.0 / 50.0;
/// Standard deviation of the change in `PEER_DROP` in one window.
const PEER_DRIFT: f64 = 0.002;
/// Standard deviation of `PEER_DROP` before it is measured.
const PEER_DEVIATION: f64 = 0.03;
/// Peers that change their settings move a signal by up to this much.
const MAX_PEER_JUMP: f64 = 0.08;
/// No signal is trusted to a smaller standard deviation.
const MIN_NOISE: f64 = 0.001;
/// The noise variance is a moving average over this many windows.
const NOISE_MEMORY: f64 = 30.0;
/// An innovation beyond this many standard deviations has less weight.
const ROBUST_Z_SCORE: f64 = 3.0;
/// An innovation beyond this many standard deviations and beyond `MIN_JUMP` is a change of load.
const JUMP_Z_SCORE: f64 = 4.5;
const MIN_JUMP: f64 = 0.04;

/// Covariance of the drop at the knots, for slopes with unit variance.
static CURVE_COVARIANCE: LazyLock<Matrix> = LazyLock::new(|| {
    let mut covariance = [[0.0; STATE_SIZE]; STATE_SIZE];
    for i in 1..KNOTS.len() {
        for j in 1..KNOTS.len() {
            let correlation = (-(KNOTS[i] - KNOTS[j]).abs() / SLOPE_CORRELATION_DEPTH).exp();
            let area = (KNOTS[i] - KNOTS[i - 1]) * (KNOTS[j] - KNOTS[j - 1]);
            let (row, column) = (FIRST_KNOT + i, FIRST_KNOT + j);
            covariance[row][column] =
                correlation * area + covariance[row - 1][column] + covariance[row][column - 1]
                    - covariance[row - 1][column - 1];
        }
    }
    covariance
});

/// What is assumed of a signal before it is measured.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Prior {
    /// Drop for each unit of depth.
    pub slope: f64,
    pub slope_deviation: f64,
    pub offset_deviation: f64,
    pub noise_deviation: f64,
    /// 1 if the other GPUs of a job affect the signal, otherwise 0.
    pub peer_weight: f64,
}

/// The conditions of one window.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Condition {
    /// Zero at the baseline.
    pub depth: f64,
    /// Whether other GPUs of the job may be restricted.
    pub has_tuned_peers: bool,
}

impl Condition {
    fn get_drop_terms(self) -> Terms {
        let depth = self.depth.min(MAX_DEPTH);
        let upper = KNOTS.partition_point(|&knot| knot < depth).max(1);
        let weight = (depth - KNOTS[upper - 1]) / (KNOTS[upper] - KNOTS[upper - 1]);
        [
            (FIRST_KNOT + upper - 1, 1.0 - weight),
            (FIRST_KNOT + upper, weight),
            (OFFSET, f64::from(depth > 0.0)),
            (PEER_DROP, f64::from(self.has_tuned_peers)),
        ]
    }
}

/// A moving estimate of the variance of one window's reading.
#[derive(Debug, Clone, Copy, PartialEq)]
struct Noise {
    variance: f64,
    /// The number of windows that `variance` stands for.
    weight: f64,
}

impl Noise {
    fn add_window(&mut self, variance: f64) {
        self.weight = (self.weight + 1.0).min(NOISE_MEMORY);
        self.variance += (variance - self.variance) / self.weight;
        self.variance = self.variance.max(MIN_NOISE.powi(2));
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct ResponseFilter {
    prior: Prior,
    mean: Vector,
    covariance: Matrix,
    noise: Noise,
    /// A baseline at its cap has an unsteady clock, which a ceiling steadies.
    baseline_noise: Noise,
    observation_count: u32,
}

impl ResponseFilter {
    pub fn new(prior: Prior) -> Self {
        let mut mean = [0.0; STATE_SIZE];
        mean[FIRST_KNOT..].copy_from_slice(&KNOTS.map(|knot| knot * prior.slope));
        let mut covariance =
            CURVE_COVARIANCE.map(|row| row.map(|value| value * prior.slope_deviation.powi(2)));
        let noise = Noise {
            variance: prior.noise_deviation.powi(2),
            weight: 1.0,
        };
        covariance[OFFSET][OFFSET] = prior.offset_deviation.powi(2);
        covariance[PEER_DROP][PEER_DROP] = (prior.peer_weight * PEER_DEVIATION).powi(2);
        Self {
            prior,
            mean,
            covariance,
            noise,
            baseline_noise: noise,
            observation_count: 0,
        }
    }

    /// A filter for the next load, with this one's noise as a first guess, and more if `has_jumped`.
    /// A load that never repeats thereby raises the noise until its changes count as noise.
    pub fn create_successor(&self, has_jumped: bool) -> Self {
        let mut noise = self.noise;
        if has_jumped {
            noise.add_window(ROBUST_Z_SCORE.powi(2) * noise.variance);
        }
        let fresh = Self::new(self.prior);
        noise = Noise {
            variance: noise.variance.max(fresh.noise.variance),
            weight: 2.0,
        };
        Self { noise, ..fresh }
    }

    /// Takes the standard deviation of one window's reading to be at least `deviation`.
    pub fn raise_noise(&mut self, deviation: f64) {
        self.noise.variance = self.noise.variance.max(deviation.powi(2));
    }

    pub fn has_observations(&self) -> bool {
        self.observation_count > 0
    }

    pub fn predict_drop(&self, condition: Condition) -> Estimate {
        let terms = condition.get_drop_terms();
        let variance = (terms.iter())
            .map(|&(row, weight)| weight * evaluate_terms(&terms, &self.covariance[row]))
            .sum();
        Estimate::new(evaluate_terms(&terms, &self.mean), variance)
    }

    pub fn get_offset(&self) -> Estimate {
        Estimate::new(self.mean[OFFSET], self.covariance[OFFSET][OFFSET])
    }

    pub fn get_total(&self) -> Estimate {
        Estimate::new(self.mean[TOTAL], self.covariance[TOTAL][TOTAL])
    }

    /// Adds `weight * (exp(sign * drop) - 1) * sign` to the total, linearized at the present mean.
    pub fn accumulate_drop(&mut self, condition: Condition, weight: f64, sign: f64) {
        let terms = condition.get_drop_terms();
        let drop = self.predict_drop(condition);
        let ratio = (sign * drop.mean).exp();
        let gradient = weight * ratio;
        self.mean[TOTAL] += weight * (ratio - 1.0) * sign;
        let cross = self.covariance.map(|row| evaluate_terms(&terms, &row));
        for (index, value) in cross.into_iter().enumerate() {
            self.covariance[index][TOTAL] += gradient * value;
            self.covariance[TOTAL][index] += gradient * value;
        }
        self.covariance[TOTAL][TOTAL] += gradient * gradient * drop.variance;
    }

    /// Whether `signal` is too far from the prediction to come from the same load.
    pub fn is_jump(&self, condition: Condition, signal: f64) -> bool {
        let (innovation, variance, _) = self.compute_innovation(condition, signal);
        let threshold = JUMP_Z_SCORE * (variance + self.get_noise_variance(condition)).sqrt();
        let peer_jump =
            MAX_PEER_JUMP * self.prior.peer_weight * f64::from(condition.has_tuned_peers);
        self.has_observations() && innovation.abs() > threshold.max(MIN_JUMP + peer_jump)
    }

    /// Advances by one window and learns from its `signal`. A jump only moves the level.
    pub fn observe_signal(&mut self, condition: Condition, signal: f64) {
        let is_jump = self.is_jump(condition, signal);
        let noise_variance = self.get_noise_variance(condition);
        if is_jump {
            // It counts as the largest innovation that has full weight.
            self.update_noise(condition, ROBUST_Z_SCORE.powi(2) * noise_variance);
        }
        let is_new_level = is_jump || !self.has_observations();
        if is_new_level {
            self.mean[LEVEL] = signal.ln() + self.predict_drop(condition).mean;
            self.covariance[LEVEL][LEVEL] += 1.0;
        }
        self.add_drift(condition, signal);
        self.observation_count = self.observation_count.saturating_add(1);

        let (innovation, variance, cross) = self.compute_innovation(condition, signal);
        let expected = variance + noise_variance;
        let total = expected.max((innovation / ROBUST_Z_SCORE).powi(2));
        for (row, gain) in cross.map(|value| value / total).into_iter().enumerate() {
            self.mean[row] += gain * innovation;
            for (entry, value) in self.covariance[row].iter_mut().zip(cross) {
                *entry -= gain * value;
            }
        }
        // Expectation maximization. A window informs the noise as far as the state was known.
        if !is_new_level {
            let share = noise_variance / expected;
            let squared_error = (innovation * innovation).min(ROBUST_Z_SCORE.powi(2) * expected);
            self.update_noise(condition, share * share * squared_error + share * variance);
        }
    }

    fn add_drift(&mut self, condition: Condition, signal: f64) {
        let scale = CURVE_DRIFT * self.prior.slope_deviation.powi(2);
        let entries = self.covariance.as_flattened_mut().iter_mut();
        for (entry, prior) in entries.zip(CURVE_COVARIANCE.as_flattened()) {
            *entry += scale * prior;
        }
        self.covariance[LEVEL][LEVEL] +=
            LEVEL_DRIFT.powi(2) + LEVEL_DRIFT_PER_NOISE * self.noise.variance;
        if condition.has_tuned_peers {
            // A peer's change of setting is a step, which the surprising part of `signal` sizes.
            let (innovation, variance, _) = self.compute_innovation(condition, signal);
            let surprise =
                innovation.powi(2) - ROBUST_Z_SCORE.powi(2) * (variance + self.noise.variance);
            self.covariance[PEER_DROP][PEER_DROP] +=
                self.prior.peer_weight * (PEER_DRIFT.powi(2) + surprise.max(0.0));
        }
    }

    fn get_noise_variance(&self, condition: Condition) -> f64 {
        if condition.depth > 0.0 {
            self.noise.variance
        } else {
            self.noise.variance.max(self.baseline_noise.variance)
        }
    }

    fn update_noise(&mut self, condition: Condition, variance: f64) {
        self.noise.add_window(variance);
        if condition.depth == 0.0 {
            self.baseline_noise.add_window(variance);
        }
    }

    /// The prediction's error, its variance without noise, and its covariance with the state.
    fn compute_innovation(&self, condition: Condition, signal: f64) -> (f64, f64, Vector) {
        let terms = condition.get_drop_terms();
        let predict = |state: &Vector| state[LEVEL] - evaluate_terms(&terms, state);
        let cross = self.covariance.each_ref().map(predict);
        (signal.ln() - predict(&self.mean), predict(&cross), cross)
    }
}

fn evaluate_terms(terms: &Terms, state: &Vector) -> f64 {
    terms.iter().map(|&(i, weight)| weight * state[i]).sum()
}
