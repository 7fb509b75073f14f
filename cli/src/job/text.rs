//! A job as text.

use gpupower_accounting::{Estimate, Record, SignalQuality, TuningResult};
use gpupower_base::Status;
use gpupower_base::text::format_count;
use gpupower_report::Site;
use gpupower_report::job::{Finding, JobSummary};

use super::format::{
    SAVING_METHOD, format_charge, format_duration, format_kwh, format_labeled_lines, format_notes,
    get_scope_note, join_present,
};
use super::tables::{render_detail, render_runs, render_segments};

fn format_title(summary: &JobSummary) -> String {
    let row = &summary.runs[0].run.row;
    let (id, extent) = match summary.single_run() {
        Some(job_run) => {
            let suspended = job_run.run.compute_suspended_time();
            let parts = [
                Some(format!(
                    "{} {} {}",
                    row.state,
                    if job_run.is_live { "for" } else { "after" },
                    format_duration(job_run.run.elapsed)
                )),
                suspended
                    .is_positive()
                    .then(|| format!("and suspended for {}", format_duration(suspended))),
            ];
            (row.id.clone(), join_present(parts).unwrap_or_default())
        }
        None => {
            let runs = format_count(summary.runs.len(), "run");
            (summary.id.to_string(), format!("the sum of {runs}"))
        }
    };
    match row.user.as_str() {
        "" => format!("{id}, {extent}"),
        user => format!("{id} ({}) of {user}, {extent}", row.name),
    }
}

fn format_energy(summary: &JobSummary, site: &Site) -> Option<String> {
    let (total, joules) = (&summary.total, summary.total.energy_j?);
    let bound = if total.status.is_undercounted() {
        "at least "
    } else {
        ""
    };
    let statistics = [
        Some(format!(
            "{bound}{} kWh ({joules} J)",
            format_kwh(joules as f64)
        )),
        total.avg_w.map(|watts| format!("{watts} W per GPU")),
    ];
    join_present(
        statistics
            .into_iter()
            .chain(format_charge(summary.compute_charge(site), site)),
    )
}

fn format_node_energy(total: &Record) -> Option<String> {
    let (joules, source) = (total.node_energy_j?, total.node_energy_source.as_deref());
    let bound = if total.nodes_reported < total.nodes {
        "at least "
    } else {
        ""
    };
    join_present([
        Some(format!(
            "{bound}{} kWh ({joules} J)",
            format_kwh(joules as f64)
        )),
        Some("GPUs included".to_owned()),
        source.map(|source| format!("source {source}")),
    ])
}

fn format_node_parts(total: &Record) -> Option<String> {
    let parts = [
        ("CPUs", total.cpu_energy_j),
        ("memory", total.memory_energy_j),
    ];
    let parts = parts.map(|(part, joules)| {
        joules.map(|joules| format!("{part} {} kWh ({joules} J)", format_kwh(joules as f64)))
    });
    Some(join_present(parts)? + ", source rapl")
}

fn format_gpus(summary: &JobSummary) -> Option<String> {
    let (total, run_count) = (&summary.total, summary.runs.len());
    let (node_count, over_runs) = match run_count {
        1 => (total.nodes as usize, String::new()),
        _ => (
            summary.collect_nodes().len(),
            format!(", over {run_count} runs"),
        ),
    };
    let reported = match run_count {
        1 => format!("{} reported", total.nodes_reported),
        _ => format!("{} of {} node records", total.nodes_reported, total.nodes),
    };
    join_present([
        Some(format!(
            "{} on {}{over_runs}",
            total.gpus,
            format_count(node_count, "node")
        )),
        (!total.is_complete()).then_some(reported),
    ])
}

/// `0.11 kWh (0.10 to 0.12)`.
pub fn format_saved_energy(saved_j: Estimate) -> String {
    let [value, low, high] =
        [saved_j.value, saved_j.low, saved_j.high].map(|joules| format_kwh(joules as f64));
    format!("{value} kWh ({low} to {high})")
}

/// `2.7% (2.4 to 3.0%)`.
pub fn format_slowdown(tuning: &TuningResult) -> String {
    let Estimate { value, low, high } = tuning.slowdown;
    let [value, low, high] = [value, low, high].map(|basis_points| basis_points as f64 / 100.0);
    format!("{value:.1}% ({low:.1} to {high:.1}%)")
}

fn format_saving(summary: &JobSummary, tuning: &TuningResult, site: &Site) -> Option<String> {
    let savings = summary.sum_savings(site)?;
    let statistics = [
        Some(format!(
            "an estimated {}",
            format_saved_energy(tuning.saved_j)
        )),
        savings
            .compute_percent()
            .map(|percent| format!("{percent:.1}% of the baseline energy")),
    ];
    join_present(
        statistics
            .into_iter()
            .chain(format_charge(savings.charge, site)),
    )
}

fn format_tuned_setting(summary: &JobSummary, tuning: &TuningResult) -> Option<String> {
    let mut results = summary.iter_runs().filter_map(|run| run.record()?.tuning);
    let is_common = results.all(|result| result.setting == tuning.setting);
    let scope = if is_common { "" } else { " in the longest run" };
    let signal = match tuning.signal {
        SignalQuality::Measured => None,
        quality => Some(format!(
            "as the progress signal was {quality}: the clock was lowered by no more than the bound, and the slowdown is an upper limit from the fall in the clock"
        )),
    };
    join_present([Some(format!("{}{scope}", tuning.setting)), signal])
}

fn format_settings(total: &Record) -> Option<String> {
    join_present([
        Some(total.effective.to_string()),
        total
            .limit_max
            .map(|limit| format!("on some GPUs up to {limit}")),
        total.site_limit.map(|limit| format!("site limit {limit}")),
        total
            .limited_s
            .map(|seconds| format!("held down for {seconds} s")),
    ])
}

fn format_throttling(total: &Record) -> Option<String> {
    let causes = [
        (total.cap_pct, "the power limit"),
        (total.heat_pct, "heat"),
        (total.brake_pct, "the power brake"),
    ];
    join_present(
        causes.map(|(percent, cause)| Some(format!("{}% of the time by {cause}", percent?))),
    )
}

fn render_header(summary: &JobSummary, site: &Site) -> String {
    let (total, tuning) = (&summary.total, summary.total.tuning.as_ref());
    let or_else = |text: Option<String>, default: &str| text.or(Some(default.to_owned()));
    let requested = total
        .requested
        .as_ref()
        .map(|name| format!("though {name} was asked for"));
    let format_bounded = |tuning: &TuningResult| {
        let bound = tuning.max_slowdown.as_percent();
        format!(
            "an estimated {}, with a bound of {bound}%",
            format_slowdown(tuning)
        )
    };
    let lines = [
        ("Job", Some(format_title(summary))),
        (
            "Profile",
            join_present([Some(total.profile.clone()), requested]),
        ),
        ("Energy", or_else(format_energy(summary, site), "unknown")),
        (
            "Power",
            summary.sum_power().map(|power| format!("{power} now")),
        ),
        ("Nodes", format_node_energy(total)),
        ("Node parts", format_node_parts(total)),
        (
            "Saved",
            tuning.and_then(|tuning| format_saving(summary, tuning, site)),
        ),
        ("Slowdown", tuning.map(format_bounded)),
        (
            "Settled on",
            tuning.and_then(|tuning| format_tuned_setting(summary, tuning)),
        ),
        ("GPUs", format_gpus(summary)),
        ("In force", or_else(format_settings(total), "unknown")),
        (
            "Throttled",
            or_else(format_throttling(total), "none recorded"),
        ),
        ("Status", Some(total.status.to_string())),
    ];
    // An unfinished job is partial although all nodes so far have reported; a note says so.
    let flags = match total.is_complete() {
        true => total.status - Status::PARTIAL,
        false => total.status,
    };
    let flags = flags
        .describe_flags()
        .map(|(flag, meaning)| ("", Some(format!("{flag}: {meaning}"))));
    format_labeled_lines(lines.into_iter().chain(flags))
}

/// With `lists_all`, no table is truncated and every run has its detail.
pub fn render_job(
    summary: &JobSummary,
    findings: &[Finding],
    site: &Site,
    lists_all: bool,
) -> String {
    let mut blocks = vec![render_header(summary, site)];
    if let Some(job_run) = summary.single_run() {
        blocks.extend(render_segments(&job_run.run));
        blocks.extend(render_detail(job_run, site, lists_all));
    } else {
        blocks.push(render_runs(summary, lists_all));
        let detailed_runs = summary
            .runs
            .iter()
            .filter(|job_run| !job_run.node_records.is_empty());
        for job_run in detailed_runs.filter(|_| lists_all) {
            blocks.push(format!(
                "{} ({})",
                job_run.run.row.id, job_run.run.row.state
            ));
            blocks.extend(render_segments(&job_run.run));
            blocks.extend(render_detail(job_run, site, lists_all));
        }
    }
    let mut notes: Vec<_> = findings
        .iter()
        .map(|finding| finding.text.clone())
        .collect();
    notes.extend(summary.notes.iter().map(ToString::to_string));
    notes.extend(summary.total.tuning.map(|_| SAVING_METHOD.to_owned()));
    let node_figure = summary.total.node_energy_j.or(summary.total.cpu_energy_j);
    notes.push(get_scope_note(node_figure.is_some()).to_owned());
    notes.extend(
        summary
            .find_pue(site)
            .map(|pue| format!("Cost and CO2 include a PUE of {pue}.")),
    );
    blocks.push(format_notes(notes));
    blocks.join("\n\n")
}
