//! The model of one phase of a program: a stretch of time with one kind of load.

use crate::account::Totals;
use crate::estimate::Estimate;
use crate::filter::{Condition, Prior, ResponseFilter};
use crate::sample::{PARTLY_IDLE_BELOW, Sample};
use crate::schedule::WINDOW_S;

/// Activity below this share of the busy time is not taken as a measure of progress. An idle H200
/// shows a memory activity of 0.000004, which made an error of 8% in a signal of 0.0002.
const MIN_ACTIVITY: f64 = 0.002;
/// A second signal overrides the most precise one when it is worse by this many of its own
/// standard deviations.
const OVERRIDE_Z_SCORE: f64 = 1.0;
/// The same for a progress signal that shows a larger loss than the fall in the clock.
const CLOCK_OVERRIDE_Z_SCORE: f64 = 2.0;
/// A progress signal with a larger standard deviation of the drop is weak.
const WEAK_DEVIATION: f64 = 0.015;
/// The relative error of a progress signal that no second one confirms. DCGM's memory activity is
/// off by about this much of the slowdown in recorded A100 sweeps.
const LONE_SIGNAL_ERROR: f64 = 0.5;
/// The busy time of a partly idle GPU may grow faster than its clock falls, by up to this fraction.
const BUSY_TIME_MARGIN: f64 = 0.5;
/// The first guess at the noise in the power of a partly idle GPU, whose load comes and goes.
const PARTLY_IDLE_POWER_NOISE: f64 = 0.04;
/// A larger change in the busy share explains a jump in power without a change of phase.
const STALL_BUSY_CHANGE: f64 = 0.1;

/// Until measured otherwise, a program slows as much as its clock.
const PROGRESS_PRIOR: Prior = Prior {
    slope: 1.0,
    slope_deviation: 0.5,
    offset_deviation: 0.035,
    noise_deviation: 0.007,
    peer_weight: 1.0,
};
const CLOCK_PRIOR: Prior = Prior {
    offset_deviation: 0.01,
    noise_deviation: 0.005,
    peer_weight: 0.0,
    ..PROGRESS_PRIOR
};
const POWER_PRIOR: Prior = Prior {
    slope: 1.5,
    slope_deviation: 1.0,
    offset_deviation: 0.02,
    noise_deviation: 0.01,
    peer_weight: 1.0,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Signal {
    /// Memory traffic for each second of busy time.
    Memory,
    /// Arithmetic for each second of busy time.
    Compute,
    /// Memory traffic for each second, which also sees longer gaps between kernels.
    Throughput,
    Clock,
    Power,
}

impl Signal {
    const ALL: [Self; 5] = [
        Self::Memory,
        Self::Compute,
        Self::Throughput,
        Self::Clock,
        Self::Power,
    ];

    fn get_prior(self) -> Prior {
        match self {
            Self::Memory | Self::Compute | Self::Throughput => PROGRESS_PRIOR,
            Self::Clock => CLOCK_PRIOR,
            Self::Power => POWER_PRIOR,
        }
    }

    /// `None` if the sample has none, or less than `min_activity`.
    fn read_value(self, sample: &Sample, min_activity: f64) -> Option<f64> {
        let per_busy_time =
            |share: f64| Some(share / sample.busy_share).filter(|&share| share >= min_activity);
        match self {
            Self::Memory => per_busy_time(sample.activity?.memory),
            Self::Compute => Some(per_busy_time(sample.activity?.compute)? * sample.clock_mhz),
            Self::Throughput => Some(sample.activity?.memory)
                .filter(|&share| share >= min_activity && sample.busy_share >= PARTLY_IDLE_BELOW),
            Self::Clock => Some(sample.clock_mhz),
            Self::Power => Some(sample.power_w),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct PhaseModel {
    /// Indexed by `Signal`.
    filters: [ResponseFilter; 5],
    /// Moving average.
    busy_share: f64,
    window_count: u32,
    /// The sum of the power that the windows would have drawn at the baseline.
    baseline_power_sum: f64,
}

impl Default for PhaseModel {
    fn default() -> Self {
        Self {
            filters: Signal::ALL.map(|signal| ResponseFilter::new(signal.get_prior())),
            busy_share: 1.0,
            window_count: 0,
            baseline_power_sum: 0.0,
        }
    }
}

impl PhaseModel {
    /// An empty model for the load that `sample` has started.
    pub fn create_successor(&self, condition: Condition, sample: &Sample) -> Self {
        let create_filter = |signal| {
            let has_jumped = self.has_signal_jumped(signal, condition, sample);
            self.get_filter(signal).create_successor(has_jumped)
        };
        Self {
            filters: Signal::ALL.map(create_filter),
            ..Self::default()
        }
    }

    pub fn get_window_count(&self) -> u32 {
        self.window_count
    }

    pub fn is_partly_idle(&self) -> bool {
        self.busy_share < PARTLY_IDLE_BELOW
    }

    pub fn has_progress_signal(&self) -> bool {
        self.select_progress_signal(|filter| filter.get_total())
            .is_some()
    }

    fn get_filter(&self, signal: Signal) -> &ResponseFilter {
        &self.filters[signal as usize]
    }

    /// A signal is used from the start of a phase or not at all, and stays in use at a lower
    /// activity than it needs to start, so that a value near the threshold does not flap.
    fn read_signal(&self, signal: Signal, sample: &Sample) -> Option<f64> {
        if self.get_filter(signal).has_observations() {
            signal.read_value(sample, MIN_ACTIVITY / 4.0)
        } else {
            signal
                .read_value(sample, MIN_ACTIVITY)
                .filter(|_| self.window_count == 0)
        }
    }

    fn has_signal_jumped(&self, signal: Signal, condition: Condition, sample: &Sample) -> bool {
        let filter = self.get_filter(signal);
        filter.has_observations()
            && (self.read_signal(signal, sample))
                .is_none_or(|value| filter.is_jump(condition, value))
    }

    fn is_stall(&self, sample: &Sample) -> bool {
        (sample.busy_share - self.busy_share).abs() > STALL_BUSY_CHANGE
    }

    /// Whether `sample` ends this phase.
    pub fn is_other_load(&self, condition: Condition, sample: &Sample) -> bool {
        let has_jumped = |signal| self.has_signal_jumped(signal, condition, sample);
        has_jumped(Signal::Memory)
            || has_jumped(Signal::Compute)
            || (has_jumped(Signal::Power) && !self.is_stall(sample))
    }

    /// Whether `sample` resumes this phase.
    pub fn is_same_load(&self, condition: Condition, sample: &Sample) -> bool {
        let has_new_signal = |signal: Signal| {
            !self.get_filter(signal).has_observations()
                && signal.read_value(sample, 2.0 * MIN_ACTIVITY).is_some()
        };
        !(self.is_other_load(condition, sample)
            || self.is_stall(sample)
            || has_new_signal(Signal::Memory)
            || has_new_signal(Signal::Compute))
    }

    /// Learns from one window, and adds its lost time and saved power to the totals.
    pub fn observe_sample(&mut self, condition: Condition, sample: &Sample) {
        // The first window alone may be partly idle only because the load started in it.
        if self.window_count == 1 && self.busy_share.max(sample.busy_share) < PARTLY_IDLE_BELOW {
            self.filters[Signal::Power as usize].raise_noise(PARTLY_IDLE_POWER_NOISE);
        }
        for signal in Signal::ALL {
            let value = self.read_signal(signal, sample);
            let filter = &mut self.filters[signal as usize];
            if let Some(value) = value {
                filter.observe_signal(condition, value);
            }
            match signal {
                Signal::Power => filter.accumulate_drop(condition, WINDOW_S * sample.power_w, 1.0),
                Signal::Throughput if value.is_some() => {
                    filter.accumulate_drop(condition, WINDOW_S, -1.0);
                }
                _ => filter.accumulate_drop(condition, WINDOW_S * sample.busy_share, -1.0),
            }
        }
        self.window_count = self.window_count.saturating_add(1);
        self.busy_share +=
            (sample.busy_share - self.busy_share) / f64::from(self.window_count.min(8));
        let power_drop = self.get_filter(Signal::Power).predict_drop(condition);
        self.baseline_power_sum += sample.power_w * power_drop.mean.exp();
    }

    /// The share of the bounded time that is lost under `condition`.
    pub fn predict_lost_share(&self, condition: Condition, z_score: f64) -> Estimate {
        let busy_weight = if self.is_partly_idle() {
            1.0
        } else {
            self.busy_share
        };
        self.combine_signals(z_score, busy_weight, |filter| {
            let drop = filter.predict_drop(condition);
            let speed = (-drop.mean).exp();
            Estimate::new(1.0 - speed, drop.variance * speed * speed)
        })
    }

    /// The logarithm of the energy for a unit of work under `condition`, over the baseline's.
    pub fn predict_energy(&self, condition: Condition, lost_share: Estimate) -> Estimate {
        let lost = lost_share.scale(self.get_bounded_share());
        let time = Estimate::new(-(-lost.mean).ln_1p(), lost.variance);
        time + self
            .get_filter(Signal::Power)
            .predict_drop(condition)
            .scale(-1.0)
    }

    fn predict_own_drop(&self, signal: Signal, depth: f64) -> f64 {
        let condition = Condition {
            depth,
            has_tuned_peers: false,
        };
        self.get_filter(signal).predict_drop(condition).mean
    }

    /// The baseline's power over the power at `depth`.
    pub fn predict_power_ratio(&self, depth: f64) -> f64 {
        self.predict_own_drop(Signal::Power, depth).exp()
    }

    /// The share by which the clock is lower at `depth`.
    pub fn predict_clock_drop(&self, depth: f64) -> f64 {
        1.0 - (-self.predict_own_drop(Signal::Clock, depth)).exp()
    }

    pub fn get_baseline_power(&self) -> f64 {
        self.baseline_power_sum / f64::from(self.window_count.max(1))
    }

    /// The effects of the settings in this phase so far.
    pub fn estimate_totals(&self, z_score: f64) -> Totals {
        let lost_s = self.combine_signals(z_score, 1.0, ResponseFilter::get_total);
        let mut delay_s = lost_s;
        // Where the signals disagree, either may be the one that follows the progress.
        let relative_error = match self.list_progress_filters().count() {
            1 => LONE_SIGNAL_ERROR,
            _ => 0.0,
        };
        for filter in self.list_progress_filters() {
            let total_s = filter.get_total().mean;
            delay_s = delay_s
                .widen_to(total_s * (1.0 - relative_error))
                .widen_to(total_s * (1.0 + relative_error));
        }
        if self.is_partly_idle() {
            // Longer busy time may only have replaced idle time.
            delay_s = delay_s.widen_to(delay_s.mean.min(0.0));
        }
        let saved_j =
            self.get_filter(Signal::Power).get_total() + delay_s.scale(-self.get_baseline_power());
        Totals {
            lost_s,
            delay_s,
            saved_j,
        }
    }

    /// The effects of a window that has started under `condition`, and may end at any moment.
    pub fn predict_partial_window(&self, condition: Condition, z_score: f64) -> Totals {
        let lost_share = self.predict_lost_share(condition, z_score);
        let energy_ratio = self.predict_energy(condition, lost_share).mean.exp();
        let max_delay_s = WINDOW_S * self.get_bounded_share() * lost_share.mean.max(0.0);
        let delay_s = Estimate::from_range(0.0, max_delay_s);
        let saved_j = WINDOW_S * self.get_baseline_power() * (1.0 - energy_ratio).max(0.0);
        Totals {
            lost_s: delay_s,
            delay_s,
            saved_j: Estimate::from_range(0.0, saved_j),
        }
    }

    /// The share of the time to which the bound applies.
    pub fn get_bounded_share(&self) -> f64 {
        if self.is_partly_idle() {
            self.busy_share
        } else {
            1.0
        }
    }

    pub fn is_signal_weak(&self, condition: Condition) -> bool {
        self.select_progress_signal(|filter| filter.predict_drop(condition))
            .is_none_or(|drop| drop.variance > WEAK_DEVIATION.powi(2))
    }

    /// The share by which the shallowest restriction surely slows the program more than the clock.
    pub fn get_lock_cost(&self, z_score: f64) -> f64 {
        let clock_offset = self.get_filter(Signal::Clock).get_offset();
        let offset = self.select_progress_signal(ResponseFilter::get_offset);
        offset.map_or(0.0, |offset| {
            (offset + clock_offset.scale(-1.0))
                .get_lower_bound(z_score)
                .max(0.0)
        })
    }

    /// The signals of progress for each second of busy time that this load has.
    fn list_progress_filters(&self) -> impl Iterator<Item = &ResponseFilter> {
        [Signal::Memory, Signal::Compute]
            .map(|signal| self.get_filter(signal))
            .into_iter()
            .filter(|filter| filter.has_observations())
    }

    /// The more precise of the signals of progress.
    fn select_progress_signal(
        &self,
        read: impl Fn(&ResponseFilter) -> Estimate,
    ) -> Option<Estimate> {
        self.list_progress_filters()
            .map(read)
            .min_by(|a, b| a.variance.total_cmp(&b.variance))
    }

    /// One estimate of lost time from all signals: the most precise, unless another is
    /// worse. The drop in the clock limits its upper bound, and replaces it if there is none.
    fn combine_signals(
        &self,
        z_score: f64,
        busy_weight: f64,
        read: impl Fn(&ResponseFilter) -> Estimate,
    ) -> Estimate {
        let read_busy = |filter: &ResponseFilter| read(filter).scale(busy_weight);
        let mut clock = read_busy(self.get_filter(Signal::Clock));
        if self.is_partly_idle() {
            clock.bias_above = BUSY_TIME_MARGIN * clock.mean.max(0.0);
        }
        let Some(mut progress) = self.select_progress_signal(read_busy) else {
            return Estimate {
                bias_below: clock.mean.max(0.0),
                ..clock
            };
        };
        for signal in [Signal::Memory, Signal::Compute, Signal::Throughput] {
            let filter = self.get_filter(signal);
            if filter.has_observations() {
                let other = match signal {
                    Signal::Throughput => read(filter),
                    _ => read_busy(filter),
                };
                progress.mean = progress.mean.max(other.get_lower_bound(OVERRIDE_Z_SCORE));
            }
        }
        let clock_limit = clock.get_upper_bound(z_score);
        if progress.variance <= clock.variance
            || progress.get_upper_bound(z_score) <= clock_limit
            || progress.get_lower_bound(CLOCK_OVERRIDE_Z_SCORE) > clock_limit
        {
            return progress;
        }
        let mean = progress.mean.min(clock.mean).max(0.0);
        let max_mean = (clock.get_upper_bound(0.0)).max(progress.mean.min(clock_limit));
        Estimate {
            mean,
            variance: clock.variance,
            bias_below: mean - progress.get_lower_bound(z_score).clamp(0.0, mean),
            bias_above: (max_mean - mean).max(0.0),
        }
    }
}
