//! Where the bound is spent. All phases pay one price in energy for each lost second, so the time
//! goes to the phases and settings that save most for it.

use crate::setting::Candidate;

/// The price is sought in this range, in joules for each second.
const PRICE_RANGE_W: (f64, f64) = (0.1, 1e6);
/// Finds the price to 0.1%.
const BISECTION_COUNT: u32 = 14;

/// What one setting is expected to do in one phase.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Prediction {
    pub candidate: Candidate,
    /// The share of the bounded time that is lost.
    pub lost_share: f64,
    /// The energy for the work that the baseline does in one second of bounded time.
    pub energy_j: f64,
}

/// The predictions for one phase.
#[derive(Debug, Clone, Default)]
pub(crate) struct Curve {
    pub predictions: Vec<Prediction>,
    /// Proportional to the bounded time of the phase so far.
    pub weight: f64,
}

impl Curve {
    /// The least energy, with `price_w` added for each lost second, within `max_lost_share`.
    pub fn find_cheapest(&self, max_lost_share: f64, price_w: f64) -> Option<&Prediction> {
        let compute_cost = |p: &Prediction| p.energy_j + price_w * p.lost_share;
        (self.predictions.iter())
            .filter(|prediction| prediction.lost_share <= max_lost_share)
            .min_by(|a, b| compute_cost(a).total_cmp(&compute_cost(b)))
    }
}

/// The highest price at which `curves` together lose more than `mean_lost_share`.
///
/// At that price two settings of some phase cost the same. The deeper one is chosen whenever the
/// account can pay for it, so the two alternate and no part of the bound is left unused.
pub(crate) fn find_price(curves: &[&Curve], mean_lost_share: f64, max_lost_share: f64) -> f64 {
    let (mut low_w, mut high_w) = PRICE_RANGE_W;
    for _ in 0..BISECTION_COUNT {
        let price_w = (low_w * high_w).sqrt();
        let excesses = curves.iter().filter_map(|curve| {
            let cheapest = curve.find_cheapest(max_lost_share, price_w)?;
            Some(curve.weight * (cheapest.lost_share - mean_lost_share))
        });
        if excesses.sum::<f64>() > 0.0 {
            low_w = price_w;
        } else {
            high_w = price_w;
        }
    }
    low_w
}
