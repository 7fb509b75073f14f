//! From the value that an admin typed to a limit that every board accepts.

use gpupower_base::{Milliwatts, PowerRange};
use gpupower_device::GpuRef;
use gpupower_profiles::Power;

use super::error::LimitError;
use crate::site::LimitValue;

pub(super) struct BoardRange {
    pub gpu: GpuRef,
    pub range: PowerRange,
}

pub(super) fn compute_limit_value(
    power: Power,
    is_total: bool,
    boards: &[BoardRange],
) -> Result<LimitValue, LimitError> {
    match is_total {
        true => divide_total(power, boards),
        false => validate_per_gpu(power, boards),
    }
}

/// The limit for each of `ranges`, which are those of a node's GPUs in index order.
pub fn divide_limit(
    power: Power,
    is_total: bool,
    ranges: &[PowerRange],
) -> Result<Vec<Milliwatts>, LimitError> {
    let to_board = |(index, &range): (u32, &PowerRange)| {
        let uuid = index.to_string();
        let gpu = GpuRef { index, uuid };
        BoardRange { gpu, range }
    };
    let boards: Vec<_> = (0..).zip(ranges).map(to_board).collect();
    let value = compute_limit_value(power, is_total, &boards)?;
    let get_limit = |board: &BoardRange| {
        let share = value.get_power_for_gpu(&board.gpu.uuid)?;
        Some(share.to_milliwatts(board.range.default))
    };
    Ok(boards.iter().filter_map(get_limit).collect())
}

fn reject_over_full_power(value: Power) -> Result<(), LimitError> {
    match value {
        Power::Percent(percent) if percent > 100.0 => Err(LimitError::OverFullPower(value)),
        _ => Ok(()),
    }
}

fn validate_per_gpu(power: Power, boards: &[BoardRange]) -> Result<LimitValue, LimitError> {
    reject_over_full_power(power)?;
    for BoardRange { gpu, range } in boards {
        let (limit, index) = (power.to_milliwatts(range.default), gpu.index);
        let value = match power {
            Power::Percent(_) => format!("{power} ({limit})"),
            Power::Absolute(_) => power.to_string(),
        };
        if limit < range.min {
            return Err(LimitError::BelowMinimum {
                value,
                index,
                min: range.min,
            });
        }
        if limit > range.max {
            return Err(LimitError::AboveMaximum {
                value,
                index,
                max: range.max,
            });
        }
    }
    Ok(LimitValue::PerGpu(power))
}

/// Every board gets the same fraction of the way from its minimum to its default.
fn divide_total(power: Power, boards: &[BoardRange]) -> Result<LimitValue, LimitError> {
    reject_over_full_power(power)?;
    let sum_limits = |select: fn(&PowerRange) -> Milliwatts| {
        Milliwatts(boards.iter().map(|board| select(&board.range).0).sum())
    };
    let (min, default, max) = (
        sum_limits(|range| range.min),
        sum_limits(|range| range.default),
        sum_limits(|range| range.max),
    );
    let total = power.to_milliwatts(default);
    if total < min {
        return Err(LimitError::TotalBelowMinimum { total, min });
    }
    if total > max {
        return Err(LimitError::TotalAboveMaximum { total, max });
    }
    let (surplus, span) = (
        total.min(default).0.saturating_sub(min.0),
        default.0.saturating_sub(min.0).max(1),
    );
    let compute_share = |board: &BoardRange| {
        let extra = board.range.default.0.saturating_sub(board.range.min.0) * surplus / span;
        // Rounded down to whole watts, so the sum never exceeds the total.
        (
            board.gpu.uuid.clone(),
            Milliwatts(board.range.min.0 + extra / 1000 * 1000),
        )
    };
    Ok(LimitValue::Total(
        total,
        boards.iter().map(compute_share).collect(),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_ranges(watts: &[[u64; 3]]) -> Vec<PowerRange> {
        let to_range = |watts: &[u64; 3]| {
            let [min, default, max] = watts.map(Milliwatts::from_watts);
            PowerRange { min, default, max }
        };
        watts.iter().map(to_range).collect()
    }

    fn compute_shares(value: &str, ranges: &[PowerRange]) -> Vec<u64> {
        let shares = divide_limit(value.parse().unwrap(), true, ranges).unwrap();
        shares.iter().map(|share| share.watts()).collect()
    }

    #[test]
    fn a_total_is_shared_between_minimum_and_default() {
        let mixed = build_ranges(&[[200, 700, 700], [100, 400, 400], [200, 310, 400]]);
        assert_eq!(compute_shares("500W", &mixed), [200, 100, 200]);
        assert_eq!(compute_shares("955W", &mixed), [450, 250, 255]);
        assert_eq!(compute_shares("1500W", &mixed), [700, 400, 310]);
        for watts in 500..=1410 {
            let sum: u64 = compute_shares(&format!("{watts}W"), &mixed).iter().sum();
            assert!(sum <= watts && watts - sum < 3, "{sum} of {watts}");
        }
    }

    #[test]
    fn boards_without_a_range_get_their_one_limit() {
        assert_eq!(
            compute_shares("100%", &build_ranges(&[[70, 70, 70]; 2])),
            [70, 70]
        );
    }
}
