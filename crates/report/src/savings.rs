//! What self-tuning profiles saved, by their own estimates.

use std::ops::AddAssign;

use gpupower_accounting::Record;
use serde::{Deserialize, Serialize};

use crate::rates::{Charge, Rate};

/// The sum of the estimates of self-tuning jobs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Savings {
    pub job_count: u64,
    /// The energy that those jobs drew.
    pub energy_j: u64,
    pub saved_j: i64,
    /// The sums of the jobs' 95% bounds. They hold even if the jobs' errors are correlated.
    pub low_j: i64,
    pub high_j: i64,
    pub charge: Charge,
}

impl Savings {
    pub fn from_record(record: &Record, rate: &Rate) -> Option<Self> {
        let saved = record.tuning?.saved_j;
        Some(Self {
            job_count: 1,
            energy_j: record.energy_j?,
            saved_j: saved.value,
            low_j: saved.low,
            high_j: saved.high,
            charge: rate.compute_charge(saved.value as f64),
        })
    }

    /// The saving as a percentage of what the jobs would have drawn at their baseline settings.
    pub fn compute_percent(&self) -> Option<f64> {
        let baseline_j = self.energy_j as f64 + self.saved_j as f64;
        (baseline_j > 0.0).then(|| 100.0 * self.saved_j as f64 / baseline_j)
    }
}

impl AddAssign for Savings {
    fn add_assign(&mut self, other: Self) {
        self.job_count += other.job_count;
        self.energy_j = self.energy_j.saturating_add(other.energy_j);
        self.saved_j = self.saved_j.saturating_add(other.saved_j);
        self.low_j = self.low_j.saturating_add(other.low_j);
        self.high_j = self.high_j.saturating_add(other.high_j);
        self.charge += other.charge;
    }
}
