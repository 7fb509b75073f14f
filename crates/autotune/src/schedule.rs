//! The windows in which every GPU of a job runs at its baseline.
//!
//! The schedule is a function of the window number and the job ID, so nodes agree without
//! messages. It is part of the protocol between the nodes of a job: keep it stable across releases.

/// Length of a window.
pub const WINDOW_SECONDS: u32 = 4;
pub(crate) const WINDOW_S: f64 = WINDOW_SECONDS as f64;
/// The start of each window that is not measured, since a new clock takes up to 0.5 s to apply.
pub const SETTLE_SECONDS: u32 = 1;

/// Windows from one baseline to the next, at the shortest.
const MIN_PERIOD: u64 = 3;
/// The ages, in windows, at which the period doubles.
const DOUBLING_AGES: [u64; 3] = [6, 24, 120];

/// Whether `window` is a baseline window of a job that started `age` windows before it.
///
/// Each longer period keeps a subset of the baselines of the shorter one, so nodes whose start
/// times differ still agree outside that difference. The position within a period is
/// pseudorandom, so that a periodic program is not always measured at the same point.
pub(crate) fn is_baseline_window(job_id: u32, window: u64, age: u64) -> bool {
    let is_selected = |level: u64, index: u64, choice_count: u64| {
        let key = hash_u64(u64::from(job_id) << 8 | level) ^ (index / choice_count);
        hash_u64(key) % choice_count == index % choice_count
    };
    is_selected(0, window, MIN_PERIOD)
        && (0..)
            .zip(DOUBLING_AGES)
            .filter(|&(_, doubling_age)| age >= doubling_age)
            .all(|(level, _)| is_selected(level + 1, window / (MIN_PERIOD << level), 2))
}

/// The SplitMix64 finalizer. The standard library's hashers may change between releases.
fn hash_u64(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_baselines(job_id: u32, age: u64) -> Vec<u64> {
        (2400..4800)
            .filter(|&window| is_baseline_window(job_id, window, age))
            .collect()
    }

    #[test]
    fn each_period_has_one_baseline() {
        for (age, period) in [(0, 3), (6, 6), (24, 12), (120, 24), (1 << 30, 24)] {
            let periods: Vec<u64> = list_baselines(7, age).iter().map(|w| w / period).collect();
            assert_eq!(periods, Vec::from_iter(2400 / period..4800 / period));
        }
    }

    #[test]
    fn longer_periods_keep_a_subset_of_the_baselines() {
        for age in DOUBLING_AGES {
            let earlier = list_baselines(7, age - 1);
            assert!(list_baselines(7, age).iter().all(|w| earlier.contains(w)));
        }
    }

    #[test]
    fn jobs_have_different_schedules() {
        assert_ne!(list_baselines(7, 120), list_baselines(8, 120));
    }
}
