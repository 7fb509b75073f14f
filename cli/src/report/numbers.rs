//! Number formats of the HTML page.

use crate::job::format::format_amount;

/// Inserts a comma between groups of three digits.
pub fn separate_thousands(mut number: String) -> String {
    let first_digit = usize::from(number.starts_with('-'));
    let integer_end = number.find('.').unwrap_or(number.len());
    for index in (first_digit + 1..integer_end.saturating_sub(2))
        .rev()
        .step_by(3)
    {
        number.insert(index, ',');
    }
    number
}

/// No decimals from 100 up.
pub fn format_rounded(value: f64) -> String {
    if value.abs() < 100.0 && value.fract() != 0.0 {
        return format_amount(value);
    }
    separate_thousands(format!("{value:.0}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_never_a_false_zero() {
        let texts = [0.0, 0.004, 12.5, 999.6, -123_456.0, 1_234_567.0].map(format_rounded);
        assert_eq!(
            texts,
            ["0", "0.0040", "12.50", "1,000", "-123,456", "1,234,567"]
        );
    }
}
