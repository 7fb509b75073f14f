//! Energy by day, with each run spread evenly over its time.

use jiff::Timestamp;
use jiff::civil::Date;

use super::period::Period;
use crate::run::Run;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DailyEnergy {
    pub date: Date,
    pub energy_j: f64,
    pub saved_j: f64,
}

pub(super) struct Timeline {
    pub days: Vec<DailyEnergy>,
    /// The first instant of each day, and then the period's end.
    boundaries: Vec<Timestamp>,
}

impl Timeline {
    pub fn new(period: &Period) -> Self {
        let (dates, mut boundaries): (Vec<_>, Vec<_>) = period.list_days().into_iter().unzip();
        boundaries.push(period.end);
        let to_day = |date| DailyEnergy {
            date,
            energy_j: 0.0,
            saved_j: 0.0,
        };
        Self {
            days: dates.into_iter().map(to_day).collect(),
            boundaries,
        }
    }

    /// Adds the part of a finished run that lies inside the period.
    pub fn add_run(&mut self, run: &Run) {
        let (Some(start), Some(end), Some(record)) = (run.start(), run.end(), run.record()) else {
            return;
        };
        let energy_j = record.energy_j.unwrap_or(0) as f64;
        let saved_j = record
            .tuning
            .map_or(0.0, |tuning| tuning.saved_j.value as f64);
        let first_index = self
            .boundaries
            .partition_point(|&boundary| boundary <= start)
            .saturating_sub(1);
        let (start, end) = (
            start.as_second(),
            end.as_second().max(start.as_second() + 1),
        );
        let days = self.days.iter_mut().zip(self.boundaries.windows(2));
        for (day, bounds) in days.skip(first_index) {
            let overlap = end.min(bounds[1].as_second()) - start.max(bounds[0].as_second());
            if overlap <= 0 {
                break;
            }
            let share = overlap as f64 / (end - start) as f64;
            day.energy_j += share * energy_j;
            day.saved_j += share * saved_j;
        }
    }
}

#[cfg(test)]
mod tests {
    use jiff::tz::TimeZone;

    use super::*;
    use crate::run::tests::build_row;

    #[test]
    fn a_run_is_spread_over_its_days_inside_the_period() {
        const HOUR: i64 = 3600;
        let [start, end] = [24, 96].map(|hours| Timestamp::from_second(hours * HOUR).unwrap());
        let mut timeline = Timeline::new(&Period::new(start, end, TimeZone::UTC).unwrap());
        for (start, end, joules) in [(12, 60, 48), (90, 102, 1200), (50, 50, 1000), (0, 24, 7)] {
            let keys = format!("energy_j={joules}");
            timeline.add_run(&build_row(start * HOUR, end * HOUR, 1, &keys).into());
        }
        let energies: Vec<_> = timeline.days.iter().map(|day| day.energy_j).collect();
        assert_eq!(energies, [24.0, 1012.0, 600.0]);
    }
}
