//! Number formats shared by the warnings, the table and the chart.

use crate::search::Interval;

/// Four significant digits, or all integer digits if there are more.
pub fn format_significant(value: f64) -> String {
    let decimals = (3.0 - value.abs().log10().floor()).clamp(0.0, 12.0) as usize;
    format!("{value:.decimals$}")
}

/// `+2.1%`, and never `-0.0%`.
pub fn format_change(change: f64) -> String {
    format!("{:+.1}%", (change * 1000.0).round() / 10.0 + 0.0)
}

/// `+2.1% (+1.0% to +3.2%)`.
pub fn format_interval(change: Interval) -> String {
    let range = (change.range)
        .map(|(low, high)| format!(" ({} to {})", format_change(low), format_change(high)));
    format_change(change.value) + &range.unwrap_or_default()
}

/// `3%`, without trailing zeros.
pub fn format_percent(fraction: f64) -> String {
    format!("{}%", (fraction * 1e5).round() / 1e3 + 0.0)
}
