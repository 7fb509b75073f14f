//! A job as JSON. As in the record, a key whose value is unknown is absent.

use gpupower_accounting::{Estimate, GpuUsage, NodeRecord, Record, StepUsage, UsageSegment};
use gpupower_base::{GpuSettings, Megahertz, Millijoules, Milliwatts, Status};
use gpupower_report::Site;
use gpupower_report::job::{Finding, JobRun, JobSummary, compute_gpu_watts, compute_time_percent};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value};
use serde_with::skip_serializing_none;

use super::format::SAVING_METHOD;

#[skip_serializing_none]
#[derive(Serialize)]
pub struct JobJson<'a> {
    /// The only run, or the sum of all.
    #[serde(flatten)]
    total: RunJson<'a>,
    #[serde(skip_serializing_if = "str::is_empty")]
    name: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    user: &'a str,
    power_w: Option<u64>,
    distinct_nodes: Option<usize>,
    cost: Option<f64>,
    currency: Option<&'a str>,
    co2_kg: Option<f64>,
    pue: Option<f64>,
    estimate: Option<EstimateJson>,
    findings: &'a [Finding],
    notes: Vec<String>,
    runs: Option<Vec<RunJson<'a>>>,
}

#[skip_serializing_none]
#[derive(Default, Serialize)]
struct RunJson<'a> {
    job: String,
    state: Option<&'a str>,
    start: Option<i64>,
    end: Option<i64>,
    seconds: Option<i64>,
    suspended_seconds: Option<i64>,
    gpu_seconds: f64,
    #[serde(flatten)]
    record: Map<String, Value>,
    segments: Option<Vec<SegmentJson<'a>>>,
    detail: Option<DetailJson<'a>>,
}

/// Qualifies the record keys `saved_j` and `slowdown_pct`.
#[skip_serializing_none]
#[derive(Serialize)]
struct EstimateJson {
    saved_j_interval: [i64; 2],
    slowdown_pct_interval: [f64; 2],
    saved_pct: Option<f64>,
    saved_cost: Option<f64>,
    saved_co2_kg: Option<f64>,
    setting: String,
    signal: String,
    method: &'static str,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct SettingsJson {
    limit_w: Option<u64>,
    clock_mhz: Option<String>,
    mem_mhz: Option<Megahertz>,
    wpps: Option<String>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct SegmentJson<'a> {
    profile: &'a str,
    gpu_seconds: f64,
    energy_j: Option<u64>,
    #[serde(flatten)]
    settings: SettingsJson,
}

#[derive(Serialize)]
struct DetailJson<'a> {
    nodes: Vec<NodeJson<'a>>,
    gpus: Vec<GpuJson<'a>>,
    steps: Vec<StepJson>,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct NodeJson<'a> {
    node: &'a str,
    seconds: Option<f64>,
    energy_j: Option<u64>,
    node_energy_j: Option<u64>,
    node_energy_source: Option<&'a str>,
    gpus: usize,
    status: Status,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct GpuJson<'a> {
    node: &'a str,
    gpu: u32,
    energy_j: Option<u64>,
    avg_w: Option<u64>,
    cap_pct: Option<u64>,
    heat_pct: Option<u64>,
    brake_pct: Option<u64>,
    celsius: Option<u32>,
    idle: bool,
    status: Status,
    #[serde(flatten)]
    settings: SettingsJson,
}

#[skip_serializing_none]
#[derive(Serialize)]
struct StepJson {
    step: u32,
    count: u32,
    profile: String,
    gpus: u32,
    seconds: f64,
    energy_j: Option<u64>,
    status: Status,
    #[serde(flatten)]
    settings: SettingsJson,
}

fn to_seconds(duration_ms: u64) -> f64 {
    duration_ms as f64 / 1000.0
}

/// Taken from the record's own text, so that the two cannot come to differ.
fn collect_record_keys(record: &Record) -> Map<String, Value> {
    let text = record.to_string();
    let pairs = text.split(' ').filter_map(|pair| pair.split_once('='));
    let to_entry = |(key, value): (&str, &str)| {
        let is_name = matches!(key, "profile" | "requested" | "wpps" | "model");
        let number = value.parse().ok().filter(|_| !is_name);
        (
            key.to_owned(),
            number.map_or_else(|| value.into(), Value::Number),
        )
    };
    pairs
        .filter(|&(key, _)| key != "segments")
        .map(to_entry)
        .collect()
}

impl From<GpuSettings> for SettingsJson {
    fn from(settings: GpuSettings) -> Self {
        Self {
            limit_w: settings.limit.map(Milliwatts::watts),
            clock_mhz: settings.gpu_clock.map(|range| range.to_string()),
            mem_mhz: settings.memory_clock,
            wpps: (!settings.wpps.is_empty()).then(|| settings.wpps.to_string()),
        }
    }
}

impl<'a> From<&'a UsageSegment> for SegmentJson<'a> {
    fn from(segment: &'a UsageSegment) -> Self {
        Self {
            profile: &segment.profile,
            gpu_seconds: to_seconds(segment.gpu_ms),
            energy_j: segment.energy.map(Millijoules::joules),
            settings: segment.settings.into(),
        }
    }
}

impl<'a> From<&'a NodeRecord> for NodeJson<'a> {
    fn from(node: &'a NodeRecord) -> Self {
        let node_energy = node.node_energy.as_ref();
        Self {
            node: &node.node,
            seconds: (node.duration_ms > 0).then(|| to_seconds(node.duration_ms)),
            energy_j: node.energy().map(Millijoules::joules),
            node_energy_j: node_energy.and_then(|energy| Some(energy.total?.joules())),
            node_energy_source: node_energy.and_then(|energy| energy.source.as_deref()),
            gpus: node.gpus.len(),
            status: node.all_flags(),
        }
    }
}

impl<'a> GpuJson<'a> {
    fn new(node: &'a NodeRecord, gpu: &GpuUsage) -> Self {
        Self {
            node: &node.node,
            gpu: gpu.id,
            energy_j: gpu.energy.map(Millijoules::joules),
            avg_w: compute_gpu_watts(node, gpu),
            cap_pct: compute_time_percent(gpu.throttled.power_cap_ms, node),
            heat_pct: compute_time_percent(gpu.throttled.thermal_ms, node),
            brake_pct: compute_time_percent(gpu.throttled.power_brake_ms, node),
            celsius: gpu.celsius,
            idle: gpu.idle,
            status: gpu.status,
            settings: gpu.effective.into(),
        }
    }
}

impl From<StepUsage> for StepJson {
    fn from(step: StepUsage) -> Self {
        Self {
            step: step.id,
            count: step.count,
            profile: step.profile,
            gpus: step.gpus,
            seconds: to_seconds(step.duration_ms),
            energy_j: step.energy.map(Millijoules::joules),
            status: step.status,
            settings: step.effective.into(),
        }
    }
}

impl<'a> RunJson<'a> {
    /// `record` stands in for the run's own, whose mean watts may include suspended time.
    fn new(job_run: &'a JobRun, record: Option<&Record>, site: &Site) -> Self {
        let (run, nodes) = (&job_run.run, &job_run.node_records);
        let list_gpus = |node: &'a NodeRecord| node.gpus.iter().map(|gpu| GpuJson::new(node, gpu));
        let segments = run
            .record()
            .map(|record| &record.segments)
            .filter(|list| !list.is_empty());
        Self {
            job: run.row.id.clone(),
            state: Some(&run.row.state),
            start: run.start().map(Timestamp::as_second),
            end: run.end().map(Timestamp::as_second),
            seconds: Some(run.elapsed.as_secs()),
            suspended_seconds: Some(run.compute_suspended_time().as_secs())
                .filter(|&seconds| seconds > 0),
            gpu_seconds: run.compute_gpu_seconds(),
            record: record.map(collect_record_keys).unwrap_or_default(),
            segments: segments.map(|list| list.iter().map(Into::into).collect()),
            detail: (!nodes.is_empty()).then(|| DetailJson {
                nodes: nodes.iter().map(Into::into).collect(),
                gpus: nodes.iter().flat_map(list_gpus).collect(),
                steps: job_run
                    .sum_steps(site)
                    .into_iter()
                    .map(Into::into)
                    .collect(),
            }),
        }
    }
}

impl EstimateJson {
    fn new(summary: &JobSummary, site: &Site) -> Option<Self> {
        let (tuning, savings) = (summary.total.tuning?, summary.sum_savings(site)?);
        let get_bounds = |estimate: Estimate| [estimate.low, estimate.high];
        Some(Self {
            saved_j_interval: get_bounds(tuning.saved_j),
            slowdown_pct_interval: get_bounds(tuning.slowdown)
                .map(|basis_points| basis_points as f64 / 100.0),
            saved_pct: savings.compute_percent(),
            saved_cost: savings.charge.cost,
            saved_co2_kg: savings.charge.co2_kg,
            setting: tuning.setting.to_string(),
            signal: tuning.signal.to_string(),
            method: SAVING_METHOD,
        })
    }
}

impl<'a> JobJson<'a> {
    pub fn new(summary: &'a JobSummary, findings: &'a [Finding], site: &'a Site) -> Self {
        let to_json = |job_run: &'a JobRun| RunJson::new(job_run, job_run.run.record(), site);
        let (total, runs) = match summary.single_run() {
            Some(job_run) => (RunJson::new(job_run, Some(&summary.total), site), None),
            None => {
                let total = RunJson {
                    job: summary.id.to_string(),
                    gpu_seconds: summary
                        .iter_runs()
                        .map(|run| run.compute_gpu_seconds())
                        .sum(),
                    record: collect_record_keys(&summary.total),
                    ..RunJson::default()
                };
                (total, Some(summary.runs.iter().map(to_json).collect()))
            }
        };
        let (row, charge) = (&summary.runs[0].run.row, summary.compute_charge(site));
        Self {
            total,
            name: &row.name,
            user: &row.user,
            power_w: summary.sum_power().map(Milliwatts::watts),
            distinct_nodes: runs.is_some().then(|| summary.collect_nodes().len()),
            cost: charge.cost,
            currency: charge.cost.map(|_| site.rates.currency.as_str()),
            co2_kg: charge.co2_kg,
            pue: summary.find_pue(site),
            estimate: EstimateJson::new(summary, site),
            findings,
            notes: summary.notes.iter().map(ToString::to_string).collect(),
            runs,
        }
    }
}
