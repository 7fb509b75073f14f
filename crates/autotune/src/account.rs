//! The running totals of one GPU: what the bound has allowed, and what the settings have cost.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::estimate::Estimate;
use crate::sample::{PARTLY_IDLE_BELOW, Sample};
use crate::schedule::WINDOW_S;
use crate::setting::Setting;
use crate::summary::{GpuResult, Interval, SignalQuality};

/// The share of the bound that is kept for errors that the model does not have.
const RESERVE_SHARE: f64 = 0.02;
/// A surplus is spent over this share of the time so far, within the two horizons below.
const HORIZON_SHARE: f64 = 0.2;
/// More than a window, so that a window that loses more than predicted is still paid for.
const MIN_HORIZON_S: f64 = 6.0;
const MAX_HORIZON_S: f64 = 240.0;
/// A deficit is repaid over this time.
const REPAYMENT_S: f64 = 24.0;
/// The share of the bound that each GPU of several may use while a deficit is in doubt.
const PEER_FLOOR_SHARE: f64 = 0.85;
/// No window is planned to lose more than this multiple of the bound.
const MAX_BOUND_MULTIPLE: f64 = 3.0;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct JobParameters {
    pub job_id: u32,
    /// The bound on the run time, as a fraction: 0.03 for 3%.
    pub max_slowdown: f64,
    /// The job's GPUs on all nodes. Too high a count is safe.
    pub gpu_count: u32,
    /// The window in which the job or step started.
    pub start_window: u64,
}

impl JobParameters {
    /// Standard deviations of margin on the lost time. A synchronous job runs at the pace of the
    /// GPU with the most optimistic estimate, so the margin grows with the number of GPUs.
    pub(crate) fn get_z_score(&self) -> f64 {
        (4.0 + f64::from(self.gpu_count.max(1)).ln()).sqrt()
    }

    pub(crate) fn has_peers(&self) -> bool {
        self.gpu_count != 1
    }

    /// The share of the time that may be lost on average.
    pub(crate) fn get_bound_share(&self) -> f64 {
        let bound = self.max_slowdown * (1.0 - RESERVE_SHARE);
        bound / (1.0 + bound)
    }

    /// The share that one window may be planned to lose, however large the surplus.
    pub(crate) fn get_peak_share(&self) -> f64 {
        MAX_BOUND_MULTIPLE * self.get_bound_share()
    }
}

/// The effects of the settings over some stretch of time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Totals {
    /// Added busy time, which is charged to the bound.
    pub lost_s: Estimate,
    /// Added run time, which is reported.
    pub delay_s: Estimate,
    pub saved_j: Estimate,
}

impl Add for Totals {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            lost_s: self.lost_s + other.lost_s,
            delay_s: self.delay_s + other.delay_s,
            saved_j: self.saved_j + other.saved_j,
        }
    }
}

/// Shares of the bounded time that may be lost.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Allowance {
    /// On average over the coming minutes.
    pub mean_share: f64,
    /// In the next window alone.
    pub next_share: f64,
}

/// All that a controller needs to keep its bound and its estimates across a restart.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub(crate) job: JobParameters,
    /// The first window that is not yet counted.
    pub(crate) window: u64,
    pub(crate) totals: Totals,
    sampled_s: f64,
    busy_s: f64,
    /// Sampled time, less the idle time of windows that were partly idle.
    active_s: f64,
    /// Window counts, by the setting chosen and by the quality of the signal.
    setting_counts: Vec<(Setting, u32)>,
    signal_counts: Vec<(SignalQuality, u32)>,
}

impl Account {
    /// An empty account, whose GPU is at its baseline in `window`.
    pub fn new(job: JobParameters, window: u64) -> Self {
        Self {
            job,
            window,
            totals: Totals::default(),
            sampled_s: 0.0,
            busy_s: 0.0,
            active_s: 0.0,
            setting_counts: Vec::new(),
            signal_counts: Vec::new(),
        }
    }

    pub fn get_job(&self) -> JobParameters {
        self.job
    }

    pub fn get_result(&self) -> GpuResult {
        GpuResult {
            elapsed_s: self.sampled_s,
            delay_s: Interval::from(self.totals.delay_s),
            saved_j: Interval::from(self.totals.saved_j),
            max_slowdown: self.job.max_slowdown,
            setting: find_most_frequent(&self.setting_counts).unwrap_or_default(),
            signal: find_most_frequent(&self.signal_counts).unwrap_or(SignalQuality::Measured),
        }
    }

    pub(crate) fn credit_window(&mut self, sample: &Sample) {
        self.sampled_s += WINDOW_S;
        self.busy_s += WINDOW_S * sample.busy_share;
        self.active_s += WINDOW_S * sample.get_bounded_share();
    }

    /// Charges time to the bound without reporting it as lost.
    pub(crate) fn reserve_time(&mut self, reserved_s: f64) {
        self.totals.lost_s.bias_above += reserved_s;
    }

    pub(crate) fn count_choice(&mut self, setting: Setting) {
        increment_count(&mut self.setting_counts, setting);
    }

    pub(crate) fn count_signal(&mut self, signal: SignalQuality) {
        increment_count(&mut self.signal_counts, signal);
    }

    /// What may be lost after `open_lost_s` besides `totals`. The job can end at any moment, so
    /// only what earlier windows have left is spent.
    pub(crate) fn compute_allowance(&self, open_lost_s: Estimate) -> Allowance {
        // The settings raise the busy share, which must not change the bound that applies.
        let bounded_s = if self.busy_s
            < PARTLY_IDLE_BELOW * self.sampled_s * (1.0 + self.job.max_slowdown / 2.0)
        {
            self.busy_s
        } else {
            self.active_s
        };
        let lost_s = self.totals.lost_s + open_lost_s;
        let horizon_s = (bounded_s * HORIZON_SHARE).clamp(MIN_HORIZON_S, MAX_HORIZON_S);
        Allowance {
            mean_share: self.compute_allowed_share(bounded_s, lost_s, horizon_s),
            next_share: self.compute_allowed_share(bounded_s, lost_s, MIN_HORIZON_S),
        }
    }

    /// The share that may be lost throughout `horizon_s`, after `lost_s` in `bounded_s`.
    fn compute_allowed_share(&self, bounded_s: f64, lost_s: Estimate, horizon_s: f64) -> f64 {
        let share = self.job.get_bound_share();
        let compute_share = |lost_s: f64| {
            let balance_s = share * bounded_s - lost_s;
            let horizon_s = if balance_s < 0.0 {
                horizon_s.min(REPAYMENT_S)
            } else {
                horizon_s
            };
            (share + balance_s / horizon_s).min(self.job.get_peak_share())
        };
        let z_score = self.job.get_z_score();
        let cautious = compute_share(lost_s.get_upper_bound(z_score));
        if !self.job.has_peers() {
            return cautious;
        }
        // The most optimistic GPU sets the job's pace, so the others see a deficit that they cannot
        // repay. They only go below `PEER_FLOOR_SHARE` for a deficit that is certain.
        let certain_s = lost_s.get_upper_bound(-z_score);
        cautious.max(compute_share(certain_s).min(PEER_FLOOR_SHARE * share))
    }
}

fn increment_count<T: PartialEq>(counts: &mut Vec<(T, u32)>, key: T) {
    match counts.iter_mut().find(|entry| entry.0 == key) {
        Some(entry) => entry.1 = entry.1.saturating_add(1),
        None => counts.push((key, 1)),
    }
}

fn find_most_frequent<T: Copy>(counts: &[(T, u32)]) -> Option<T> {
    let entry = counts.iter().max_by_key(|entry| entry.1)?;
    Some(entry.0)
}
