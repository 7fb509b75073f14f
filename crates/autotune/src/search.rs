//! The choice among the settings for one phase.

use crate::allocation::{Curve, Prediction};
use crate::estimate::Estimate;
use crate::filter::{Condition, MAX_DEPTH};
use crate::model::PhaseModel;
use crate::setting::Candidate;

/// How much deeper than any setting tried in this phase the next may be.
const MAX_DEPTH_STEP: f64 = 0.08;
/// The least predicted share of energy for which a setting is changed.
const MIN_GAIN: f64 = 0.003;
/// Standard deviations taken off the predicted energy, so that the least known depths are tried.
const OPTIMISM_Z_SCORE: f64 = 2.0;
/// The least loss seen may be noise, so it rises by this share towards each higher one.
const LOSS_RISE_WEIGHT: f64 = 0.02;

#[derive(Debug, Clone)]
pub(crate) struct Search {
    /// By increasing depth.
    candidates: Vec<Candidate>,
    /// For each depth tried, the least share of the time that the job has lost there.
    least_losses: Vec<(f64, f64)>,
    curve: Curve,
    /// The latest choice, which baseline windows interrupt.
    choice: Candidate,
    /// The window in which the phase last ended below the baseline, and the depth in it.
    last_jump: Option<(u64, f64)>,
}

impl Search {
    pub fn new(candidates: Vec<Candidate>) -> Self {
        Self {
            candidates,
            least_losses: Vec::new(),
            curve: Curve::default(),
            choice: Candidate::BASELINE,
            last_jump: None,
        }
    }

    /// Whether only the first few settings have been tried.
    pub fn is_starting(&self) -> bool {
        self.least_losses.len() <= 3
    }

    pub fn record_jump(&mut self, window: u64, depth: f64) {
        self.last_jump = (depth > 0.0).then_some((window, depth));
    }

    /// A phase that is back at once had not ended, so the depth may be past a cliff. It is not
    /// tried again, unless it has also run without a jump; then it gets one more try.
    pub fn resume_search(&mut self, window: u64) {
        if let Some((_, depth)) = self.last_jump.take().filter(|jump| jump.0 + 1 == window) {
            if self.least_losses.iter().all(|entry| entry.0 < depth) {
                self.candidates.retain(|candidate| candidate.depth < depth);
            }
            self.least_losses.retain(|entry| entry.0 < depth);
            self.choice = Candidate::BASELINE;
        }
    }

    pub fn record_loss(&mut self, depth: f64, lost_share: Estimate, z_score: f64) {
        let (low, high) = (
            lost_share.get_lower_bound(1.0),
            lost_share.get_upper_bound(z_score),
        );
        if !self.least_losses.iter().any(|entry| entry.0 == depth) {
            self.least_losses.push((depth, high));
        }
        for (tried_depth, least) in &mut self.least_losses {
            if *tried_depth >= depth && *least < low {
                *least += LOSS_RISE_WEIGHT * (low - *least);
            } else if *tried_depth == depth {
                *least = high.min(*least);
            }
        }
    }

    /// An upper bound on the loss that this GPU causes at `depth`, in a job with others.
    ///
    /// The job loses as much as its slowest GPU, so a slower peer hides this GPU's effect and the
    /// fitted curve comes out too flat. But the job's loss at a depth is never less than this
    /// GPU's, and from there the loss rises no faster than the clock falls.
    fn bound_own_loss(&self, depth: f64) -> f64 {
        (self.least_losses.iter())
            .map(|&(tried_depth, loss)| loss + (depth - tried_depth).max(0.0))
            .fold(f64::INFINITY, f64::min)
    }

    pub fn get_curve(&self) -> &Curve {
        &self.curve
    }

    /// Predicts the effects of the baseline, and of each candidate that may be tried next.
    pub fn update_predictions(&mut self, model: &PhaseModel, has_tuned_peers: bool, z_score: f64) {
        let tried_depths = self.least_losses.iter().map(|entry| entry.0);
        let max_depth = (tried_depths.fold(0.0, f64::max) + MAX_DEPTH_STEP).min(MAX_DEPTH);
        let lock_cost = model.get_lock_cost(z_score);
        let baseline_j = model.get_baseline_power() / model.get_bounded_share();
        let predict_effect = |candidate: Candidate| {
            let depth = candidate.depth;
            let condition = Condition {
                depth,
                has_tuned_peers,
            };
            let lost = model.predict_lost_share(condition, z_score);
            let lost_share = if depth == 0.0 {
                0.0
            } else if has_tuned_peers {
                (self.bound_own_loss(depth)).min(model.predict_clock_drop(depth) + lock_cost)
            } else {
                lost.get_upper_bound(1.0)
            };
            let log_energy = (model.predict_energy(condition, lost))
                .get_lower_bound(OPTIMISM_Z_SCORE)
                - MIN_GAIN * f64::from(candidate == self.choice);
            Prediction {
                candidate,
                lost_share,
                energy_j: baseline_j * log_energy.exp(),
            }
        };
        self.curve = Curve {
            predictions: (self.candidates.iter().copied())
                .take_while(|candidate| candidate.depth <= max_depth)
                .chain([Candidate::BASELINE])
                .map(predict_effect)
                .collect(),
            weight: f64::from(model.get_window_count()) * model.get_bounded_share(),
        };
    }

    /// The cheapest candidate at `price_w` among those that lose at most `allowed_share`.
    pub fn choose_candidate(&mut self, allowed_share: f64, price_w: f64) -> Candidate {
        if self.least_losses.is_empty() {
            // The shallowest setting shows what a restriction itself costs.
            let first = self.candidates.first().filter(|c| c.depth <= allowed_share);
            return first.copied().unwrap_or(Candidate::BASELINE);
        }
        let cheapest = self.curve.find_cheapest(allowed_share, price_w);
        self.choice = cheapest.map_or(Candidate::BASELINE, |prediction| prediction.candidate);
        self.choice
    }
}
