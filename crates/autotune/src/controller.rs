//! The controller of one GPU: it follows the program's phases and plans each window.

use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

use crate::account::{Account, Totals};
use crate::allocation::find_price;
use crate::estimate::Estimate;
use crate::filter::Condition;
use crate::model::PhaseModel;
use crate::sample::Sample;
use crate::schedule::{WINDOW_S, is_baseline_window};
use crate::search::Search;
use crate::setting::{Candidate, Setting, SettingRange};
use crate::summary::SignalQuality;

/// The caller must end a setting that the controller has not confirmed for this many windows.
pub const SETTING_EXPIRY_WINDOWS: u32 = 10;

/// Idle windows in a row that end a phase.
const MAX_IDLE_WINDOWS: u32 = 4;
/// Windows at the baseline before a new phase is tuned.
const MIN_REFERENCE_WINDOWS: usize = 2;
/// The least cost of a clock lock itself for which a cap is used instead.
const MIN_LOCK_PENALTY: f64 = 0.005;
/// Earlier phases that are kept in case they return.
const MAX_STORED_PHASES: usize = 4;

/// A power limit within this factor of a load's mean draw may slow it.
const LIMIT_MARGIN: f64 = 1.1;

/// What the controller does in the present window.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ControllerState {
    /// The GPU has no load.
    Idle,
    /// It runs at the baseline, for reference.
    Measuring,
    /// It runs at the best setting that it knows, which may be the baseline.
    Tuning,
}

/// A stretch of time with one kind of load.
#[derive(Debug, Clone, Default)]
struct Phase {
    model: PhaseModel,
    /// The samples before the search started.
    reference_samples: Vec<Sample>,
    /// Whether a window of this phase had every GPU of the job at the baseline.
    has_baseline: bool,
    search: Option<Search>,
}

#[derive(Debug, Clone)]
pub struct Controller {
    /// Its totals lack those of `phase` and `stored_phases`, which later windows still correct.
    account: Account,
    range: SettingRange,
    current: Candidate,
    state: ControllerState,
    phase: Phase,
    /// From the least recently used.
    stored_phases: Vec<Phase>,
    idle_window_count: u32,
    has_lock_penalty: bool,
    /// The lowest power limit of the present window, if the limit has moved in it.
    moved_limit_w: Option<f64>,
}

impl Controller {
    /// A controller that continues `account`, with its GPU at the baseline.
    pub fn new(account: Account, range: SettingRange) -> Self {
        Self {
            account,
            range,
            current: Candidate::BASELINE,
            state: ControllerState::Measuring,
            phase: Phase::default(),
            stored_phases: Vec::new(),
            idle_window_count: 0,
            has_lock_penalty: false,
            moved_limit_w: None,
        }
    }

    /// Notes that the baseline's power limit has moved in the window that has just ended, and
    /// that the caps on offer are now `caps_w`. Call it before `advance_window`.
    pub fn move_power_limit(
        &mut self,
        from_w: f64,
        to_w: f64,
        caps_w: Option<RangeInclusive<u32>>,
    ) {
        self.moved_limit_w = Some(from_w.min(to_w));
        self.range.caps_w = caps_w;
    }

    /// Whether the present setting was chosen for a baseline that `limit_w` may slow. The caller
    /// must then end the setting when the limit rises, since it would hold back the faster baseline.
    pub fn depends_on_limit(&self, limit_w: f64) -> bool {
        self.phase.model.get_baseline_power() > self.get_max_free_power(limit_w)
    }

    /// The highest draw of a load that `limit_w` does not slow. A GPU cannot tell whether a limit
    /// slows its peers, and draws little while it waits for them.
    fn get_max_free_power(&self, limit_w: f64) -> f64 {
        match self.account.job.has_peers() {
            true => 0.0,
            false => limit_w / LIMIT_MARGIN,
        }
    }

    /// Takes the `sample` of the `window` that has just ended, and returns the setting for the
    /// next. Pass `None` if the GPU could not be read or did not have the setting.
    pub fn advance_window(&mut self, window: u64, sample: Option<Sample>) -> Setting {
        // A load that the limit may slow has another baseline now, so its model no longer holds.
        let max_power_w =
            (self.moved_limit_w.take()).map_or(f64::MAX, |w| self.get_max_free_power(w));
        let is_outdated = |phase: &Phase| phase.model.get_baseline_power() > max_power_w;
        match sample.filter(|sample| sample.is_valid() && window == self.account.window) {
            Some(sample) if is_outdated(&self.phase) || sample.power_w > max_power_w => {
                self.account.credit_window(&sample);
                self.charge_unmeasured(sample.busy_share);
                self.record_unmodelled_saving(&sample);
                self.reserve_for_peers(self.get_condition(), &sample, 0.0);
                self.suspend_phase();
            }
            Some(sample) => self.record_sample(&sample),
            None => {
                let window_count = window.saturating_sub(self.account.window) + 1;
                self.charge_unmeasured(window_count.min(SETTING_EXPIRY_WINDOWS.into()) as f64);
                self.suspend_phase();
            }
        }
        while let Some(index) = self.stored_phases.iter().position(is_outdated) {
            let phase = self.stored_phases.remove(index);
            self.close_phase(&phase);
        }
        self.account.window = window + 1;
        self.current = self.plan_window();
        self.current.setting
    }

    pub fn get_state(&self) -> ControllerState {
        self.state
    }

    pub fn get_setting(&self) -> Setting {
        self.current.setting
    }

    /// The watts that the present load would draw at the baseline. `None` until it is measured.
    pub fn get_baseline_power(&self) -> Option<f64> {
        let model = &self.phase.model;
        (model.get_window_count() > 0).then(|| model.get_baseline_power())
    }

    /// The account with all estimates so far, those for the window that has started included.
    pub fn get_account(&self) -> Account {
        let mut account = self.account.clone();
        let (condition, z_score) = (self.get_condition(), account.job.get_z_score());
        let present_window = self.phase.model.predict_partial_window(condition, z_score);
        account.totals = account.totals + self.sum_open_totals() + present_window;
        account
    }

    /// The account to store in case this controller is killed. The present setting would then
    /// stay until it expires, unmeasured, so that time is charged to the bound.
    pub fn create_checkpoint(&self) -> Account {
        let mut account = self.get_account();
        account.reserve_time(self.compute_max_loss(SETTING_EXPIRY_WINDOWS.into()));
        account
    }

    fn sum_open_totals(&self) -> Totals {
        let z_score = self.account.job.get_z_score();
        (self.stored_phases.iter().chain([&self.phase])).fold(Totals::default(), |sum, phase| {
            sum + phase.model.estimate_totals(z_score)
        })
    }

    fn is_baseline_scheduled(&self) -> bool {
        let Account { job, window, .. } = self.account;
        // A lone GPU has no peers to agree with, so it measures each new phase more often.
        let age = if job.has_peers() {
            window.saturating_sub(job.start_window)
        } else {
            u64::from(self.phase.model.get_window_count()) + 4
        };
        is_baseline_window(job.job_id, window, age)
    }

    fn get_condition(&self) -> Condition {
        Condition {
            depth: self.current.depth,
            has_tuned_peers: self.account.job.has_peers() && !self.is_baseline_scheduled(),
        }
    }

    fn record_sample(&mut self, sample: &Sample) {
        let condition = self.get_condition();
        self.account.credit_window(sample);
        if sample.is_idle() {
            self.record_unmodelled_saving(sample);
            self.idle_window_count = self.idle_window_count.saturating_add(1);
            if self.idle_window_count == MAX_IDLE_WINDOWS {
                self.suspend_phase();
            }
            return;
        }
        self.idle_window_count = 0;
        if self.phase.model.is_other_load(condition, sample) {
            // The new load may have started late in the previous window, too late to show.
            self.charge_unmeasured(1.25 * sample.busy_share);
            self.record_unmodelled_saving(sample);
            if let Some(search) = &mut self.phase.search {
                search.record_jump(self.account.window, condition.depth);
            }
            let model = self.phase.model.create_successor(condition, sample);
            self.suspend_phase();
            self.phase.model = model;
            if self.current.setting != Setting::Baseline {
                self.reserve_for_peers(condition, sample, 0.0);
                return;
            }
        }
        if self.phase.model.get_window_count() == 0 {
            let is_same = |phase: &Phase| phase.model.is_same_load(condition, sample);
            if let Some(index) = self.stored_phases.iter().rposition(is_same) {
                self.phase = self.stored_phases.remove(index);
                if let Some(search) = &mut self.phase.search {
                    search.resume_search(self.account.window);
                }
            }
        }
        self.learn_from_sample(condition, sample);
    }

    fn learn_from_sample(&mut self, condition: Condition, sample: &Sample) {
        let phase = &mut self.phase;
        phase.model.observe_sample(condition, sample);
        phase.has_baseline |= condition.depth == 0.0 && !condition.has_tuned_peers;
        let z_score = self.account.job.get_z_score();
        let lost = phase.model.predict_lost_share(condition, z_score);
        match &mut phase.search {
            Some(search) if condition.depth > 0.0 => {
                search.record_loss(condition.depth, lost, z_score);
            }
            Some(_) => {}
            None => {
                phase.reference_samples.push(*sample);
                if phase.has_baseline && phase.reference_samples.len() >= MIN_REFERENCE_WINDOWS {
                    self.phase.search = Some(Search::new(self.list_candidates()));
                }
            }
        }

        let signal = match sample.activity {
            None => SignalQuality::Unavailable,
            Some(_) if self.phase.model.is_signal_weak(condition) => SignalQuality::Weak,
            Some(_) => SignalQuality::Measured,
        };
        if signal != SignalQuality::Measured || self.phase.model.is_partly_idle() {
            self.reserve_for_peers(condition, sample, lost.mean);
        }
        if self.state == ControllerState::Tuning {
            self.account.count_choice(self.current.setting);
        }
        // Any signal looks weak early in the search, but a job that ends there may have had none.
        if self.state == ControllerState::Tuning || signal == SignalQuality::Unavailable {
            self.account.count_signal(signal);
        }
        let is_locked = matches!(self.current.setting, Setting::ClockCeiling { .. });
        // Later, the changes of peers and the slope of the curve could be taken for a penalty.
        let is_first_probe = (self.phase.search.as_ref()).is_some_and(Search::is_starting);
        if is_locked
            && is_first_probe
            && !self.has_lock_penalty
            && self.phase.model.get_lock_cost(z_score) > MIN_LOCK_PENALTY
        {
            self.has_lock_penalty = true;
            if !self.range.list_caps(sample.power_w).is_empty() {
                self.phase.search = None;
                self.suspend_phase();
            }
        }
    }

    /// Ceilings, which also act on a program far below its cap, unless a lock itself may cost speed.
    fn list_candidates(&self) -> Vec<Candidate> {
        let samples = &self.phase.reference_samples;
        let compute_mean =
            |read: fn(&Sample) -> f64| samples.iter().map(read).sum::<f64>() / samples.len() as f64;
        let ceilings = self.range.list_ceilings(compute_mean(|s| s.clock_mhz));
        let caps = self.range.list_caps(compute_mean(|s| s.power_w));
        // The penalty has been seen only on boards with activity counters.
        let may_hide_penalty = samples.iter().any(|sample| sample.activity.is_some())
            && !self.phase.model.has_progress_signal()
            && !self.phase.model.is_partly_idle();
        let prefers_cap = self.has_lock_penalty || may_hide_penalty;
        if ceilings.is_empty() || (prefers_cap && !caps.is_empty()) {
            caps
        } else {
            ceilings
        }
    }

    /// A GPU that cannot see the job's speed assumes that its peers use up the bound. Otherwise
    /// each would save its share and spend it at a different time, and the losses would add up.
    fn reserve_for_peers(&mut self, condition: Condition, sample: &Sample, own_lost_share: f64) {
        if condition.has_tuned_peers {
            let share = (self.account.job.get_bound_share() - own_lost_share).max(0.0);
            (self.account).reserve_time(share * WINDOW_S * sample.get_bounded_share());
        }
    }

    /// The time that an unknown load loses in `window_count` windows, if it slows as the clock does.
    fn compute_max_loss(&self, window_count: f64) -> f64 {
        let clock_drop = self.phase.model.predict_clock_drop(self.current.depth);
        window_count * WINDOW_S * clock_drop.max(0.0)
    }

    fn charge_unmeasured(&mut self, window_count: f64) {
        let lost_s = Estimate::from_range(0.0, self.compute_max_loss(window_count));
        let saved_j = lost_s.scale(-self.phase.model.get_baseline_power());
        let charge = Totals {
            lost_s,
            delay_s: lost_s,
            saved_j,
        };
        self.account.totals = self.account.totals + charge;
    }

    /// Counts a window with another load, or none, as saving about what the phase's load does.
    fn record_unmodelled_saving(&mut self, sample: &Sample) {
        let power_ratio = self.phase.model.predict_power_ratio(self.current.depth);
        let saved_j = WINDOW_S * sample.power_w * (power_ratio - 1.0).max(0.0);
        let totals = &mut self.account.totals;
        totals.saved_j = totals.saved_j + Estimate::from_range(0.0, 1.5 * saved_j);
    }

    /// Starts a new phase. The old one is stored if it has a search to resume.
    fn suspend_phase(&mut self) {
        let phase = std::mem::take(&mut self.phase);
        let closed = if phase.search.is_some() {
            self.stored_phases.push(phase);
            (self.stored_phases.len() > MAX_STORED_PHASES).then(|| self.stored_phases.remove(0))
        } else {
            Some(phase)
        };
        if let Some(phase) = closed {
            self.close_phase(&phase);
        }
    }

    fn close_phase(&mut self, phase: &Phase) {
        let totals = phase.model.estimate_totals(self.account.job.get_z_score());
        self.account.totals = self.account.totals + totals;
    }

    fn plan_window(&mut self) -> Candidate {
        let (job, is_baseline_scheduled) = (self.account.job, self.is_baseline_scheduled());
        let Some(mut search) = self.phase.search.take_if(|_| !is_baseline_scheduled) else {
            self.state = match self.idle_window_count {
                0 => ControllerState::Measuring,
                _ => ControllerState::Idle,
            };
            return Candidate::BASELINE;
        };
        self.state = ControllerState::Tuning;
        search.update_predictions(&self.phase.model, job.has_peers(), job.get_z_score());
        let allowance = (self.account).compute_allowance(self.sum_open_totals().lost_s);
        // A job runs at its slowest GPU's pace, so GPUs that each spent unevenly would add up.
        let candidate = if job.has_peers() {
            search.choose_candidate(allowance.mean_share, 0.0)
        } else {
            let stored = (self.stored_phases.iter()).filter_map(|phase| phase.search.as_ref());
            let curves: Vec<_> = stored.chain([&search]).map(Search::get_curve).collect();
            let price_w = find_price(&curves, allowance.mean_share, job.get_peak_share());
            search.choose_candidate(allowance.next_share, price_w)
        };
        self.phase.search = Some(search);
        candidate
    }
}
