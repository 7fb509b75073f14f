//! One node's status as text.

use gpupower_base::text::format_count;
use gpupower_base::{ClockRange, WorkloadProfileSet, wpps};
use gpupower_node::status::{GpuState, Snapshot};
use gpupower_node::tuning::TuningStatus;

use crate::admin::format_watts_cell;
use crate::output::{self, format_cell};

pub fn format_page(snapshot: &Snapshot) -> Vec<String> {
    let mut lines = vec![format!(
        "{}: mode {}, driver {}, {} in the spool",
        snapshot.node,
        snapshot.mode,
        format_cell(snapshot.driver.as_ref()),
        format_count(snapshot.spool_parts, "part")
    )];
    if let hidden_count @ 1.. = snapshot.hidden_gpus.len() {
        lines.push(format!(
            "partial view: this job does not hold {} of the node",
            format_count(hidden_count, "GPU")
        ));
    }
    let limits = snapshot.site_limits.iter();
    lines.extend(limits.map(|limit| match limit.name.is_default() {
        true => format!("site limit: {limit}"),
        false => format!("site limit {}: {limit}", limit.name),
    }));
    let windows = snapshot.windows.iter();
    lines.extend(windows.map(|window| format!("open window: {window}")));
    let coordinator = snapshot.budget_coordinator.iter();
    lines.extend(
        coordinator.map(|host| format!("power budget: run gpupower budget show on {host}")),
    );
    let headings = [
        ">GPU",
        "BOARD",
        "JOB",
        "USER",
        "PROFILE",
        ">BASELINE",
        "REQUESTED",
        "ENFORCED",
        ">POWER",
        ">CLOCK",
        "THROTTLE",
    ];
    let rows = snapshot.gpus.iter().map(format_row);
    lines.extend([String::new(), output::format_table(&headings, rows)]);

    let masks: Vec<_> = snapshot.gpus.iter().filter_map(format_wpps_row).collect();
    if !masks.is_empty() {
        let headings = [">GPU", "WPPS REQUESTED", "ENFORCED", "SUPPORTED"];
        lines.extend([String::new(), output::format_table(&headings, masks)]);
    }
    let mut findings = Vec::new();
    for gpu in &snapshot.gpus {
        let index = gpu.index;
        findings.extend(
            gpu.error
                .iter()
                .map(|error| format!("GPU {index}: {error}")),
        );
        findings.extend(gpu.tuning.map(|tuning| {
            let TuningStatus {
                state,
                setting,
                estimate,
            } = tuning;
            format!("GPU {index}: auto: {state} at {setting}; so far {estimate}")
        }));
        let drift = gpu.drift.iter();
        findings.extend(drift.map(|drift| format!("GPU {index}: drift: {drift}")));
    }
    if snapshot.gpus.iter().any(|gpu| !gpu.drift.is_empty()) {
        findings.push("gpupower restore repairs drift".to_owned());
    }
    if !findings.is_empty() {
        lines.extend([String::new(), findings.join("\n")]);
    }
    lines
}

/// Workload profiles are named in a table of their own.
fn format_settings(
    limit_w: Option<f64>,
    clock: Option<ClockRange>,
    memory: Option<u32>,
    wpps: WorkloadProfileSet,
) -> String {
    let words = [
        limit_w.map(|_| format_watts_cell(limit_w)),
        clock.map(|range| format!("{range} MHz")),
        memory.map(|clock| format!("memory {clock} MHz")),
        (!wpps.is_empty()).then(|| "WPPS".to_owned()),
    ];
    let words: Vec<_> = words.into_iter().flatten().collect();
    format_cell((!words.is_empty()).then(|| words.join(", ")))
}

fn format_row(gpu: &GpuState) -> Vec<String> {
    let owner = gpu.owner.as_ref();
    let job = owner.map(|owner| match owner.step {
        Some(step) => format!("{}.{step}", owner.job),
        None => owner.job.to_string(),
    });
    let requested = gpu.requested.as_ref();
    let reasons = gpu.throttle_reasons.as_ref();
    vec![
        gpu.index.to_string(),
        format_cell(gpu.name.as_ref().map(|n| n.trim_start_matches("NVIDIA "))),
        format_cell(job),
        format_cell(owner.map(|owner| &owner.user)),
        format_cell(owner.map(|owner| &owner.profile)),
        format_watts_cell(gpu.baseline_limit_w),
        format_cell(
            requested.map(|to| {
                format_settings(to.limit_w, to.gpu_clock_mhz, to.memory_clock_mhz, to.wpps)
            }),
        ),
        format_settings(
            gpu.enforced_limit_w,
            gpu.gpu_clock_lock_mhz,
            gpu.memory_clock_lock_mhz,
            gpu.wpps
                .as_ref()
                .map_or(WorkloadProfileSet::default(), |masks| masks.enforced),
        ),
        format_watts_cell(gpu.power_w),
        format_cell(gpu.clock_mhz.map(|clock| format!("{clock} MHz"))),
        format_cell(reasons.map(|reasons| replace_empty_with_none(reasons.join("+")))),
    ]
}

fn replace_empty_with_none(text: String) -> String {
    if text.is_empty() { "none".into() } else { text }
}

fn format_wpps_row(gpu: &GpuState) -> Option<Vec<String>> {
    let masks = gpu.wpps.as_ref()?;
    let names = |mask: WorkloadProfileSet| replace_empty_with_none(wpps::format_names(mask));
    Some(vec![
        gpu.index.to_string(),
        names(masks.requested),
        names(masks.enforced),
        names(masks.supported),
    ])
}
