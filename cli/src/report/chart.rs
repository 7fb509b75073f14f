//! The timeline as SVG. Horizontal positions are percentages, so that the chart fits any width
//! and its text keeps its size.

use gpupower_report::report::DailyEnergy;
use gpupower_report::to_kwh;
use svg::Node;
use svg::node::element::{Group, Line, Rectangle, SVG, Text, Title};

use super::numbers::format_rounded;

const PLOT_HEIGHT: f64 = 180.0;
const LABEL_HEIGHT: f64 = 22.0;
const MAX_AXIS_LABELS: usize = 8;
/// A longer period gets a column for each month.
const MAX_DAILY_COLUMNS: usize = 100;

struct Column {
    label: String,
    energy_kwh: f64,
    saved_kwh: f64,
}

pub struct TimelineChart {
    /// `day` or `month`.
    pub unit: &'static str,
    pub svg: SVG,
}

/// The least round number that is at least `value` and has a round half.
fn compute_axis_maximum(value: f64) -> f64 {
    let unit = 10f64.powf(value.log10().floor());
    let candidates = [1.0, 1.2, 1.6, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0].map(|factor| factor * unit);
    candidates
        .into_iter()
        .find(|&maximum| maximum >= value)
        .unwrap_or(10.0 * unit)
}

fn sum_days(days: &[DailyEnergy], label_format: &str) -> Column {
    Column {
        label: days[0].date.strftime(label_format).to_string(),
        energy_kwh: to_kwh(days.iter().map(|day| day.energy_j).sum()),
        saved_kwh: to_kwh(days.iter().map(|day| day.saved_j).sum()),
    }
}

fn draw_columns(columns: &[Column]) -> SVG {
    let heights = columns
        .iter()
        .map(|column| column.energy_kwh + column.saved_kwh.max(0.0));
    let maximum = compute_axis_maximum(heights.fold(0.0, f64::max));
    let to_y = |kwh: f64| (10.0 * PLOT_HEIGHT * (1.0 - kwh / maximum)).round() / 10.0;
    let mut svg = SVG::new()
        .set("width", "100%")
        .set("height", PLOT_HEIGHT + LABEL_HEIGHT)
        .set("role", "img");
    for kwh in [0.0, maximum / 2.0, maximum] {
        let y = to_y(kwh);
        svg.append(Line::new().set("x2", "100%").set("y1", y).set("y2", y));
        svg.append(
            Text::new(format_rounded(kwh))
                .set("class", "y")
                .set("x", -8)
                .set("y", y + 4.0),
        );
    }
    let (slot_width, label_step) = (
        100.0 / columns.len() as f64,
        columns.len().div_ceil(MAX_AXIS_LABELS),
    );
    let bar_width = (0.76 * slot_width).min(8.0);
    for (index, column) in columns.iter().enumerate() {
        let center = (index as f64 + 0.5) * slot_width;
        let draw_bar = |class: &str, bottom_kwh: f64, top_kwh: f64| {
            Rectangle::new()
                .set("class", class)
                .set("x", format!("{:.2}%", center - bar_width / 2.0))
                .set("width", format!("{bar_width:.2}%"))
                .set("y", to_y(top_kwh))
                .set("height", format!("{:.1}", to_y(bottom_kwh) - to_y(top_kwh)))
        };
        let (energy_kwh, saved_kwh) = (column.energy_kwh, column.saved_kwh);
        let mut tooltip = format!("{}: {} kWh", column.label, format_rounded(energy_kwh));
        if saved_kwh != 0.0 {
            tooltip += &format!(", an estimated {} kWh saved", format_rounded(saved_kwh));
        }
        let mut group = Group::new()
            .add(Title::new(tooltip))
            .add(draw_bar("used", 0.0, energy_kwh));
        if saved_kwh > 0.0 {
            group.append(draw_bar("saved", energy_kwh, energy_kwh + saved_kwh));
        }
        svg.append(group);
        if index % label_step == 0 {
            let label = Text::new(&column.label)
                .set("class", "x")
                .set("x", format!("{center:.2}%"));
            svg.append(label.set("y", PLOT_HEIGHT + LABEL_HEIGHT - 4.0));
        }
    }
    svg
}

/// `None` if no day has energy.
pub fn draw_timeline(days: &[DailyEnergy]) -> Option<TimelineChart> {
    let has_energy = |day: &DailyEnergy| day.energy_j > 0.0;
    let (first, last) = (
        days.iter().position(has_energy)?,
        days.iter().rposition(has_energy)?,
    );
    let (unit, columns): (_, Vec<_>) = if days.len() <= MAX_DAILY_COLUMNS {
        (
            "day",
            days.chunks(1).map(|day| sum_days(day, "%b %-d")).collect(),
        )
    } else {
        // A period that starts in 1970 would be mostly empty.
        let months = days[first..=last].chunk_by(|a, b| a.date.month() == b.date.month());
        (
            "month",
            months.map(|month| sum_days(month, "%b %Y")).collect(),
        )
    };
    let svg = draw_columns(&columns).set("aria-label", format!("kWh by {unit}"));
    Some(TimelineChart { unit, svg })
}
