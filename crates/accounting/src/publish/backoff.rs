//! Exponential backoff with jitter, so that a job's nodes do not retry simultaneously.

use std::time::Duration;

#[derive(Debug, Default)]
pub(super) struct Backoff {
    attempt_count: i32,
}

impl Backoff {
    pub fn next_delay(&mut self, first_delay: Duration, max_delay: Duration) -> Duration {
        let delay = first_delay.mul_f64(1.5_f64.powi(self.attempt_count.min(30)));
        self.attempt_count = self.attempt_count.saturating_add(1);
        delay.min(max_delay).mul_f64(1.0 + fastrand::f64() / 4.0)
    }
}
