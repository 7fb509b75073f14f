//! Cost and CO2 of energy, at the site's factors for a date.

use gpupower_config::ReportFactors;
use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

pub fn to_kwh(joules: f64) -> f64 {
    joules / 3.6e6
}

/// The factors in effect from one date on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// `None` for the undated factors.
    pub from: Option<Date>,
    pub price_per_kwh: Option<f64>,
    pub co2_kg_per_kwh: Option<f64>,
    pub pue: Option<f64>,
}

/// What an amount of GPU energy comes to. A value is `None` where its factor is not set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charge {
    /// GPU energy times the PUE. Cost and CO2 are computed from it.
    pub facility_kwh: Option<f64>,
    pub cost: Option<f64>,
    pub co2_kg: Option<f64>,
}

/// Adds where unknown is not zero: the sum is unknown only if both values are.
pub(crate) fn add_known(a: Option<f64>, b: Option<f64>) -> Option<f64> {
    a.zip(b).map(|(a, b)| a + b).or(a).or(b)
}

impl std::ops::AddAssign for Charge {
    fn add_assign(&mut self, other: Self) {
        self.facility_kwh = add_known(self.facility_kwh, other.facility_kwh);
        self.cost = add_known(self.cost, other.cost);
        self.co2_kg = add_known(self.co2_kg, other.co2_kg);
    }
}

impl Rate {
    pub fn compute_charge(&self, joules: f64) -> Charge {
        let kwh = to_kwh(joules) * self.pue.unwrap_or(1.0);
        Charge {
            facility_kwh: Some(kwh),
            cost: self.price_per_kwh.map(|price| price * kwh),
            co2_kg: self.co2_kg_per_kwh.map(|factor| factor * kwh),
        }
    }
}

pub struct RateSchedule {
    pub currency: String,
    /// Each rate with its first instant, in order. The first is at `Timestamp::MIN`.
    rates: Vec<(Timestamp, Rate)>,
}

impl RateSchedule {
    /// A dated rate starts at midnight in `time_zone`.
    pub fn new(factors: &ReportFactors, time_zone: &TimeZone) -> Self {
        let to_rate = |(date, [price_per_kwh, co2_kg_per_kwh, pue]): (Date, [Option<f64>; 3])| {
            let from = (date != Date::MIN).then_some(date);
            let start = from.map_or(Ok(Timestamp::MIN), |date| {
                time_zone.to_timestamp(date.into())
            });
            let rate = Rate {
                from,
                price_per_kwh,
                co2_kg_per_kwh,
                pue,
            };
            (start.unwrap_or(Timestamp::MAX), rate)
        };
        Self {
            currency: factors.currency.clone(),
            rates: factors.list_rates().into_iter().map(to_rate).collect(),
        }
    }

    fn find_index(&self, time: Timestamp) -> usize {
        self.rates.partition_point(|(start, _)| *start <= time) - 1
    }

    pub fn find_rate(&self, time: Timestamp) -> Rate {
        self.rates[self.find_index(time)].1
    }

    /// The rates in effect from `first` to `last`, both included.
    pub fn list_rates(&self, first: Timestamp, last: Timestamp) -> Vec<Rate> {
        let rates = &self.rates[self.find_index(first)..=self.find_index(last)];
        rates.iter().map(|(_, rate)| *rate).collect()
    }
}
