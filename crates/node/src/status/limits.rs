//! The stack of site limits, as commands report it.

use std::fmt;

use gpupower_base::Milliwatts;
use gpupower_profiles::Power;
use jiff::Timestamp;
use jiff::fmt::serde::timestamp::second;
use jiff::tz::TimeZone;
use serde::{Deserialize, Serialize};

use crate::site::{LimitName, LimitValue, Site, SiteLimit};

/// A GPU's UUID and default limit.
pub(super) type Board = (String, Milliwatts);

/// The field names are the JSON keys.
#[derive(Clone, Serialize, Deserialize)]
pub struct LimitState {
    #[serde(default)]
    pub name: LimitName,
    pub value: String,
    /// For a limit on the node's GPUs together.
    pub total_w: Option<f64>,
    /// False before `since`.
    pub active: bool,
    #[serde(with = "second::required")]
    pub since: Timestamp,
    #[serde(with = "second::optional")]
    pub until: Option<Timestamp>,
}

fn format_time(time: Timestamp) -> String {
    let local_time = time.to_zoned_datetime(TimeZone::system());
    local_time.strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

impl LimitState {
    pub fn new(limit: &SiteLimit, now: Timestamp) -> Self {
        Self {
            name: limit.name.clone(),
            value: limit.value.to_string(),
            total_w: match limit.value {
                LimitValue::Total(total, _) => Some(total.as_watts_f64()),
                LimitValue::PerGpu(_) => None,
            },
            active: limit.has_begun_at(now),
            since: limit.start.unwrap_or(limit.since),
            until: limit.until,
        }
    }

    /// `until it is cleared`, or `from TIME until TIME`.
    pub fn describe_period(&self) -> String {
        let end = self.until.map_or("it is cleared".to_owned(), format_time);
        match self.active {
            true => format!("until {end}"),
            false => format!("from {} until {end}", format_time(self.since)),
        }
    }
}

impl fmt::Display for LimitState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.value, self.describe_period())
    }
}

/// Watts, percentages and totals are comparable by what they allow all boards together.
fn sum_milliwatts(boards: &[Board], get_power: impl Fn(&str) -> Option<Power>) -> u64 {
    let convert = |(uuid, default): &Board| Some(get_power(uuid)?.to_milliwatts(*default).0);
    boards.iter().filter_map(convert).sum()
}

fn sum_limit(limit: &SiteLimit, boards: &[Board]) -> u64 {
    sum_milliwatts(boards, |uuid| limit.value.get_power_for_gpu(uuid))
}

/// The active limits from the lowest, and then the coming ones by their start. Of two equal
/// limits, the one that lasts longer is first.
pub(super) fn rank_limits(site: &Site, boards: &[Board]) -> Vec<LimitState> {
    let limits = site.limits.iter();
    let mut limits: Vec<_> = limits.filter(|l| !l.has_ended_at(site.now)).collect();
    limits.sort_by_cached_key(|limit| {
        let future_start = limit.start.filter(|&start| start > site.now);
        let end = std::cmp::Reverse(limit.until.unwrap_or(Timestamp::MAX));
        (future_start, sum_limit(limit, boards), end)
    });
    let to_state = |limit| LimitState::new(limit, site.now);
    limits.into_iter().map(to_state).collect()
}

/// The lowest limit of an open window, if that is under every active limit.
pub(super) fn find_lower_window_limit(site: &Site, boards: &[Board]) -> Option<LimitValue> {
    let sum_window = |power: &Power| sum_milliwatts(boards, |_| Some(*power));
    let windows = site.list_window_limits(site.now);
    let lowest = windows.into_iter().min_by_key(sum_window)?;
    let mut limits = site.list_active_limits();
    (limits.all(|limit| sum_window(&lowest) < sum_limit(limit, boards)))
        .then_some(LimitValue::PerGpu(lowest))
}
