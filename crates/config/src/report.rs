//! The `[report]` table: factors that turn energy into cost and CO2.

use std::fmt;

use jiff::civil::Date;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, Error};
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [report] table")]
pub struct ReportFactors {
    #[serde(deserialize_with = "deserialize_factor")]
    price_per_kwh: Option<f64>,
    pub currency: String,
    #[serde(deserialize_with = "deserialize_factor")]
    co2_kg_per_kwh: Option<f64>,
    #[serde(deserialize_with = "deserialize_pue")]
    pue: Option<f64>,
    /// Sorted by date.
    #[serde(deserialize_with = "deserialize_rates")]
    rates: Vec<RateChange>,
    /// What one node draws apart from its GPUs.
    #[serde(deserialize_with = "deserialize_factor")]
    pub non_gpu_watts: Option<f64>,
}

/// Factors that apply from a date on. An absent factor keeps its previous value.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [[report.rates]] table")]
struct RateChange {
    #[serde(deserialize_with = "deserialize_date")]
    from: Date,
    #[serde(default, deserialize_with = "deserialize_factor")]
    price_per_kwh: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_factor")]
    co2_kg_per_kwh: Option<f64>,
    #[serde(default, deserialize_with = "deserialize_pue")]
    pue: Option<f64>,
}

impl RateChange {
    fn list_set_keys(&self) -> impl Iterator<Item = &'static str> {
        let factors = [
            ("price_per_kwh", self.price_per_kwh),
            ("co2_kg_per_kwh", self.co2_kg_per_kwh),
            ("pue", self.pue),
        ];
        factors
            .into_iter()
            .filter_map(|(key, value)| value.and(Some(key)))
    }
}

impl ReportFactors {
    /// Each date on which a factor changes, with the price, CO2 factor and PUE from then on. The
    /// first entry has the undated factors, from `Date::MIN`.
    pub fn list_rates(&self) -> Vec<(Date, [Option<f64>; 3])> {
        let mut factors = [self.price_per_kwh, self.co2_kg_per_kwh, self.pue];
        let mut rates = vec![(Date::MIN, factors)];
        for change in &self.rates {
            let changed = [change.price_per_kwh, change.co2_kg_per_kwh, change.pue];
            factors = std::array::from_fn(|index| changed[index].or(factors[index]));
            rates.pop_if(|(from, _)| *from == change.from);
            rates.push((change.from, factors));
        }
        rates
    }
}

fn deserialize_factor<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(input)? {
        number if number.is_finite() && number >= 0.0 => Ok(Some(number)),
        _ => Err(Error::custom("the value must be a number of at least 0")),
    }
}

fn deserialize_pue<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    match f64::deserialize(input)? {
        pue if (1.0..=10.0).contains(&pue) => Ok(Some(pue)),
        _ => Err(Error::custom(
            "pue is facility energy divided by IT energy, so it must be from 1 to 10, such as 1.3",
        )),
    }
}

fn deserialize_rates<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<RateChange>, D::Error> {
    let mut rates = Vec::<RateChange>::deserialize(input)?;
    rates.sort_unstable_by_key(|change| change.from);
    for same_day in rates.chunk_by(|a, b| a.from == b.from) {
        let (from, mut seen_keys) = (same_day[0].from, Vec::new());
        for key in same_day.iter().flat_map(RateChange::list_set_keys) {
            if seen_keys.contains(&key) {
                return Err(Error::custom(format!("two rates set {key} from {from}")));
            }
            seen_keys.push(key);
        }
        if seen_keys.is_empty() {
            return Err(Error::custom(format!(
                "the rate from {from} sets none of price_per_kwh, co2_kg_per_kwh and pue"
            )));
        }
    }
    Ok(rates)
}

/// Accepts a TOML date with or without quotes.
fn deserialize_date<'de, D: Deserializer<'de>>(input: D) -> Result<Date, D::Error> {
    const EXPECTED: &str = "a date without a time, such as 2027-01-31";
    struct DateVisitor;

    impl<'de> de::Visitor<'de> for DateVisitor {
        type Value = Date;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(EXPECTED)
        }

        fn visit_str<E: Error>(self, text: &str) -> Result<Date, E> {
            let parse_date = || {
                let datetime = text.trim().parse::<toml::value::Datetime>().ok()?;
                let date = datetime.date.filter(|_| datetime.time.is_none())?;
                Date::new(date.year as i16, date.month as i8, date.day as i8).ok()
            };
            parse_date().ok_or_else(|| E::custom(format!("from must be {EXPECTED}")))
        }

        fn visit_map<M: de::MapAccess<'de>>(self, map: M) -> Result<Date, M::Error> {
            let datetime = toml::value::Datetime::deserialize(MapAccessDeserializer::new(map))?;
            self.visit_str(&datetime.to_string())
        }
    }

    input.deserialize_any(DateVisitor)
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;

    use super::*;

    #[test]
    fn a_rate_keeps_the_factors_that_it_does_not_set() {
        let text = "price_per_kwh = 0.1
            rates = [
                { from = '2027-03-01', price_per_kwh = 0.3 },
                { from = 2027-01-01, price_per_kwh = 0.2 },
                { from = 2027-01-01, pue = 2 },
            ]";
        let factors: ReportFactors = toml::from_str(text).unwrap();
        let expected = [
            (Date::MIN, [Some(0.1), None, None]),
            (date(2027, 1, 1), [Some(0.2), None, Some(2.0)]),
            (date(2027, 3, 1), [Some(0.3), None, Some(2.0)]),
        ];
        assert_eq!(factors.list_rates(), expected);
    }

    #[test]
    fn invalid_factors_are_rejected_with_their_cause() {
        for (text, expected) in [
            ("pue = 0.3", "from 1 to 10"),
            ("price_per_kwh = -1", "at least 0"),
            ("rates = [{ pue = 1.2 }]", "missing field `from`"),
            ("rates = [{ from = 2027-01-01 }]", "sets none of"),
            ("rates = [{ from = '01/02/2027', pue = 1 }]", "2027-01-31"),
            ("rates = [{ from = '2027-02-30', pue = 1 }]", "2027-01-31"),
            ("rates = [{ from = 2027-01-01T08:00:00 }]", "without a time"),
            (
                "rates = [{ from = 2027-01-01, pue = 1 }, { from = 2027-01-01, pue = 2 }]",
                "two rates set pue from 2027-01-01",
            ),
        ] {
            let error = toml::from_str::<ReportFactors>(text).unwrap_err();
            assert!(error.message().contains(expected), "{text}: {error}");
        }
    }
}
