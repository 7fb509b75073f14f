//! The change in GPU energy against the change in time, as a self-contained SVG document.

use gpupower_tune::driver::{CandidateKind, Outcome, Results, SettingResult};
use gpupower_tune::format::{format_change, format_interval, format_percent};
use gpupower_tune::search::Interval;
use svg::node::element::{Circle, Group, Line, Polyline, Rectangle, Style, Text, Title};
use svg::{Document, Node};

use crate::output::replace_control_characters;

const STYLE: &str = "text{font:13px sans-serif;fill:#333}.title{font-size:18px;font-weight:bold}\
.grid{stroke:#e8e8e8}.zero{stroke:#999}.bound{stroke:#b03a2e;stroke-dasharray:5 4}\
.beyond{fill:#b03a2e;opacity:.05}.front{fill:none;stroke:#555;stroke-width:1.5}\
.interval{stroke:#8fa3b0}.ring{fill:none;stroke:#222;stroke-width:2}\
.label{font-weight:bold;paint-order:stroke;stroke:#fff;stroke-width:4px}";

const WIDTH: f64 = 860.0;
const HEIGHT: f64 = 590.0;
/// The plot area, in pixels.
const LEFT: f64 = 80.0;
const RIGHT: f64 = 830.0;
const TOP: f64 = 136.0;
const BOTTOM: f64 = 530.0;

/// Legend text and colour.
const SERIES: [(CandidateKind, &str, &str); 4] = [
    (CandidateKind::Baseline, "baseline", "#222"),
    (CandidateKind::SiteProfile, "site profile", "#009e73"),
    (CandidateKind::PowerLimit, "power limit", "#e69f00"),
    (CandidateKind::MaxGpuClock, "clock limit", "#0072b2"),
];

/// Maps a relative change to a pixel coordinate.
struct Axis {
    min: f64,
    max: f64,
    /// The coordinates of `min` and `max`.
    pixels: [f64; 2],
}

impl Axis {
    /// Covers zero and `values`, with a margin.
    fn new(values: impl Iterator<Item = f64> + Clone, pixels: [f64; 2]) -> Self {
        let (min, max) = (
            values.clone().fold(0.0, f64::min),
            values.fold(0.0, f64::max),
        );
        let margin = 0.07 * (max - min).max(0.02);
        Self {
            min: min - margin,
            max: max + margin,
            pixels,
        }
    }

    fn to_pixel(&self, value: f64) -> f64 {
        let fraction = ((value - self.min) / (self.max - self.min)).clamp(0.0, 1.0);
        (self.pixels[0] + fraction * (self.pixels[1] - self.pixels[0])).round()
    }

    /// The coordinate, CSS class and label of each tick, at a step of 1, 2 or 5 times a power of ten.
    fn list_ticks(&self) -> impl Iterator<Item = (f64, &'static str, String)> {
        let min_step = (self.max - self.min) / 9.0;
        let magnitude = 10_f64.powf(min_step.log10().floor());
        let mut steps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * magnitude);
        let step = (steps.find(|&step| step >= min_step)).unwrap_or(10.0 * magnitude);
        ((self.min / step).ceil() as i32..=(self.max / step).floor() as i32).map(move |index| {
            let value = f64::from(index) * step;
            let class = if index == 0 { "zero" } else { "grid" };
            let sign = if index > 0 { "+" } else { "" };
            (
                self.to_pixel(value),
                class,
                format!("{sign}{}", format_percent(value)),
            )
        })
    }
}

/// A setting's changes in time and energy.
fn get_changes(setting: &SettingResult) -> [Interval; 2] {
    let unchanged = Interval {
        value: 0.0,
        range: None,
    };
    [setting.time, setting.energy].map(|change| change.unwrap_or(unchanged))
}

fn get_range(change: Interval) -> [f64; 2] {
    change.range.map_or([change.value; 2], Into::into)
}

/// `None` without a successful run of the baseline.
pub fn render_chart(results: &Results) -> Option<String> {
    if results.settings.is_empty() {
        return None;
    }
    // Settings far beyond the bound would compress the relevant ones into a corner.
    let max_time = (3.0 * results.max_slowdown).max(0.1);
    let (settings, omitted): (Vec<_>, Vec<_>) =
        (results.settings.iter()).partition(|setting| get_changes(setting)[0].value <= max_time);
    let list_extents = |dimension: usize| {
        (settings.iter()).flat_map(move |setting| get_range(get_changes(setting)[dimension]))
    };
    let visible_bound = Some(results.max_slowdown).filter(|&bound| bound < 0.25);
    let time_axis = Axis::new(list_extents(0).chain(visible_bound), [LEFT, RIGHT]);
    let energy_axis = Axis::new(list_extents(1), [BOTTOM, TOP]);

    let [title, subtitle] = describe_result(results);
    let mut command: Vec<char> = results.command.join(" ").chars().take(81).collect();
    if let Some(overflow) = command.get_mut(80) {
        *overflow = '…';
    }
    let caption = format!("Job {}: {}", results.job_id, String::from_iter(command));
    let mut time_label = format!("change in time per {}", results.unit);
    if !omitted.is_empty() {
        time_label += &format!(
            " (not shown: {} beyond +{})",
            omitted.len(),
            format_percent(max_time)
        );
    }
    let energy_label = format!("change in GPU energy per {}", results.unit);
    let document = Document::new()
        .set("viewBox", (0.0, 0.0, WIDTH, HEIGHT))
        .set("width", WIDTH)
        .set("height", HEIGHT)
        .set("role", "img")
        .add(Title::new(sanitize_text(&title)))
        .add(Style::new(STYLE))
        .add(draw_rectangle([0.0, 0.0, WIDTH, HEIGHT]).set("fill", "#fff"))
        .add(draw_text(&title, [LEFT, 30.0], "start").set("class", "title"))
        .add(draw_text(&subtitle, [LEFT, 52.0], "start"))
        .add(draw_text(&caption, [LEFT, 72.0], "start"))
        .add(draw_text(
            &time_label,
            [(LEFT + RIGHT) / 2.0, HEIGHT - 14.0],
            "middle",
        ))
        .add(
            draw_text(&energy_label, [-(TOP + BOTTOM) / 2.0, 20.0], "middle")
                .set("transform", "rotate(-90)"),
        )
        .add(draw_legend(100.0))
        .add(draw_grid(&time_axis, &energy_axis, results.max_slowdown))
        .add(draw_settings(results, &settings, &time_axis, &energy_axis));
    Some(document.to_string())
}

/// The title and the subtitle.
fn describe_result(results: &Results) -> [String; 2] {
    if let Some(recommendation) = &results.recommendation {
        let title = format!(
            "{}: GPU energy {}, time {}",
            recommendation.power_profile,
            format_change(recommendation.energy.value),
            format_change(recommendation.time.value)
        );
        let subtitle = format!(
            "{} in {} runs against {}: energy {}, time {}",
            if recommendation.confirmed {
                "Confirmed"
            } else {
                "Not confirmed; measured"
            },
            recommendation.run_count,
            results.baseline,
            format_interval(recommendation.energy),
            format_interval(recommendation.time)
        );
        return [title, subtitle];
    }
    let title = match results.verdict {
        Outcome::NoMeasurableGain => {
            format!(
                "No measurable gain within {} slowdown",
                format_percent(results.max_slowdown)
            )
        }
        Outcome::FixedDuration => {
            "No recommendation: the run time is fixed; use --throughput".into()
        }
        Outcome::Gain | Outcome::TooFewRuns => "Too few runs to recommend a setting".into(),
    };
    [title, format!("The baseline is {}.", results.baseline)]
}

fn draw_grid(time_axis: &Axis, energy_axis: &Axis, max_slowdown: f64) -> Group {
    let mut group = Group::new();
    for (x, class, label) in time_axis.list_ticks() {
        group.append(draw_line(class, [x, TOP, x, BOTTOM]));
        group.append(draw_text(&label, [x, BOTTOM + 20.0], "middle"));
    }
    for (y, class, label) in energy_axis.list_ticks() {
        group.append(draw_line(class, [LEFT, y, RIGHT, y]));
        group.append(draw_text(&label, [LEFT - 8.0, y + 4.0], "end"));
    }
    if max_slowdown < time_axis.max {
        let x = time_axis.to_pixel(max_slowdown);
        let label = format!("bound: +{}", format_percent(max_slowdown));
        group.append(draw_rectangle([x, TOP, RIGHT - x, BOTTOM - TOP]).set("class", "beyond"));
        group.append(draw_line("bound", [x, TOP, x, BOTTOM]));
        group.append(draw_text(&label, [x, TOP - 6.0], "middle"));
    }
    group
}

fn draw_settings(
    results: &Results,
    settings: &[&SettingResult],
    time_axis: &Axis,
    energy_axis: &Axis,
) -> Group {
    let get_position = |setting: &SettingResult| {
        let [time, energy] = get_changes(setting);
        [
            time_axis.to_pixel(time.value),
            energy_axis.to_pixel(energy.value),
        ]
    };
    let mut group = Group::new();
    for setting in settings {
        let ([x, y], [time, energy]) = (get_position(setting), get_changes(setting));
        let [x1, x2] = get_range(time).map(|value| time_axis.to_pixel(value));
        let [y1, y2] = get_range(energy).map(|value| energy_axis.to_pixel(value));
        group.append(draw_line("interval", [x1, y, x2, y]));
        group.append(draw_line("interval", [x, y1, x, y2]));
    }
    let mut front = settings.to_vec();
    front.retain(|setting| setting.is_pareto_optimal);
    front.sort_by(|left, right| left.seconds.total_cmp(&right.seconds));
    let points: Vec<f64> = front.into_iter().flat_map(get_position).collect();
    group.append(Polyline::new().set("class", "front").set("points", points));
    // In reverse, so that no other marker hides the baseline's.
    for (kind, _, colour) in SERIES.into_iter().rev() {
        for setting in settings.iter().filter(|setting| setting.kind == kind) {
            let marker = draw_circle(get_position(setting), 5).set("fill", colour);
            group.append(marker.add(Title::new(sanitize_text(&format_tooltip(setting)))));
        }
    }
    if let Some(setting) = settings
        .iter()
        .find(|setting| results.is_recommended(setting))
    {
        let [x, y] = get_position(setting);
        let (offset, anchor) = if x > RIGHT - 130.0 {
            (-14.0, "end")
        } else {
            (14.0, "start")
        };
        group.append(draw_circle([x, y], 11).set("class", "ring"));
        group
            .append(draw_text("recommended", [x + offset, y + 20.0], anchor).set("class", "label"));
    }
    group
}

fn format_tooltip(setting: &SettingResult) -> String {
    let [time, energy] = get_changes(setting).map(format_interval);
    format!(
        "{} ({}), {} runs: time {time}, energy {energy}",
        setting.power_profile, setting.effective, setting.run_count
    )
}

fn draw_legend(y: f64) -> Group {
    let (mut group, mut x) = (Group::new(), LEFT);
    for (_, label, colour) in SERIES {
        group.append(draw_circle([x + 5.0, y], 5).set("fill", colour));
        group.append(draw_text(label, [x + 15.0, y + 4.0], "start"));
        x += 105.0;
    }
    for (class, label) in [
        ("front", "Pareto front"),
        ("interval", "95% confidence interval"),
    ] {
        group.append(draw_line(class, [x, y, x + 20.0, y]));
        group.append(draw_text(label, [x + 26.0, y + 4.0], "start"));
        x += 125.0;
    }
    group
}

/// The svg crate escapes markup; this replaces the characters that XML forbids.
fn sanitize_text(text: &str) -> String {
    replace_control_characters(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn draw_text(text: &str, [x, y]: [f64; 2], anchor: &str) -> Text {
    let text = Text::new(sanitize_text(text)).set("text-anchor", anchor);
    text.set("x", x).set("y", y)
}

fn draw_line(class: &str, [x1, y1, x2, y2]: [f64; 4]) -> Line {
    let line = Line::new().set("class", class);
    line.set("x1", x1).set("y1", y1).set("x2", x2).set("y2", y2)
}

fn draw_circle([x, y]: [f64; 2], radius: u32) -> Circle {
    Circle::new().set("cx", x).set("cy", y).set("r", radius)
}

fn draw_rectangle([x, y, width, height]: [f64; 4]) -> Rectangle {
    let rectangle = Rectangle::new().set("x", x).set("y", y);
    rectangle.set("width", width).set("height", height)
}
