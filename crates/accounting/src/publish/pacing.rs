//! When the publisher may next query slurmdbd.

use std::time::{Duration, Instant};

use super::backoff::Backoff;

/// The interval between passes doubles while jobs keep ending, so that they share commands.
const MIN_PASS_INTERVAL: Duration = Duration::from_millis(100);
const MAX_PASS_INTERVAL: Duration = Duration::from_secs(1);
const FIRST_OUTAGE_DELAY: Duration = Duration::from_millis(500);
const MAX_OUTAGE_DELAY: Duration = Duration::from_secs(4);
const MAX_IDLE_OUTAGE_DELAY: Duration = Duration::from_secs(60);
/// slurmdbd may still be executing a write whose command was killed.
const RECOVERY_DELAY: Duration = Duration::from_millis(500);
/// A node that has not reached slurmdbd for this long lets a later node collect.
const RESIGNATION_TIMEOUT: Duration = Duration::from_secs(10);

struct Outage {
    started_at: Instant,
    backoff: Backoff,
    /// The connection works again, but no pass has succeeded yet.
    is_recovering: bool,
}

pub(super) struct Pacing {
    pub next_pass_at: Instant,
    interval: Duration,
    outage: Option<Outage>,
}

impl Pacing {
    pub fn new(now: Instant) -> Self {
        Self {
            next_pass_at: now,
            interval: MIN_PASS_INTERVAL / 2,
            outage: None,
        }
    }

    pub fn is_in_outage(&self) -> bool {
        self.outage
            .as_ref()
            .is_some_and(|outage| !outage.is_recovering)
    }

    pub fn can_collect(&self, now: Instant) -> bool {
        let outage = self.outage.as_ref().filter(|outage| !outage.is_recovering);
        outage.is_none_or(|outage| now < outage.started_at + RESIGNATION_TIMEOUT)
    }

    /// `has_more_work` is true if the pass could not take every job that was due.
    pub fn record_pass(&mut self, started_at: Instant, has_more_work: bool, now: Instant) {
        let is_busy = started_at < self.next_pass_at + self.interval.max(MAX_PASS_INTERVAL / 4);
        self.interval = if is_busy {
            (self.interval * 2).min(MAX_PASS_INTERVAL)
        } else {
            MIN_PASS_INTERVAL
        };
        self.next_pass_at = if has_more_work {
            now
        } else {
            now + self.interval
        };
        self.outage = None;
    }

    /// Returns true for the first failure of an outage.
    pub fn record_failure(&mut self, is_idle: bool, now: Instant) -> bool {
        let is_first = self.outage.is_none();
        let outage = self.outage.get_or_insert_with(|| Outage {
            started_at: now,
            backoff: Backoff::default(),
            is_recovering: false,
        });
        outage.is_recovering = false;
        let max_delay = if is_idle {
            MAX_IDLE_OUTAGE_DELAY
        } else {
            MAX_OUTAGE_DELAY
        };
        self.next_pass_at = now + outage.backoff.next_delay(FIRST_OUTAGE_DELAY, max_delay);
        is_first
    }

    pub fn record_reconnection(&mut self, is_idle: bool, now: Instant) {
        self.outage.take_if(|_| is_idle);
        if let Some(outage) = &mut self.outage {
            outage.is_recovering = true;
        }
        self.next_pass_at = now + RECOVERY_DELAY;
    }

    /// For a new entry or a request, which should not wait for the delay of an idle node.
    pub fn shorten_delay(&mut self, is_urgent: bool, now: Instant) {
        let max_delay = if is_urgent {
            Duration::ZERO
        } else {
            MAX_OUTAGE_DELAY
        };
        self.next_pass_at = self.next_pass_at.min(now + max_delay);
    }
}
