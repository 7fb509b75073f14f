//! The self-test: shows on real boards that settings take effect and are restored.

use std::time::{Duration, Instant};

use gpupower_base::{
    ClockRange, GpuSettings, Megahertz, Milliwatts, SettingKind, SettingValue, Target,
    WorkloadProfileSet, instinct, wpps,
};
use gpupower_control::{CLOCK_TOLERANCE, Claim, ConvergeTrigger, PlanNote};
use gpupower_device::{Device, DeviceError, Telemetry, TelemetryFields};
use gpupower_slurm::{Slurm, hostlist};
use serde::Serialize;

use crate::error::{GpuError, NodeError};
use crate::gpus::{LockedGpu, check_report};
use crate::node::Node;
use crate::site::Site;

/// The enforced limit and the clock follow a write with a delay.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

/// The energy counter is compared with this many power readings, this far apart.
const POWER_SAMPLE_COUNT: u32 = 10;
const POWER_SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// A counter with a wrong unit is off by ten times or more, and a noisy reading by far less.
const MAX_POWER_RATIO: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize)]
pub struct TestResult {
    pub gpu: u32,
    pub test: &'static str,
    pub result: Verdict,
    pub detail: String,
}

type TestOutcome = Result<(Verdict, String), GpuError>;

fn skip_test(reason: impl Into<String>) -> TestOutcome {
    Ok((Verdict::Skipped, reason.into()))
}

fn judge_test(has_passed: bool, detail: String) -> TestOutcome {
    Ok((
        if has_passed {
            Verdict::Passed
        } else {
            Verdict::Failed
        },
        detail,
    ))
}

/// The claim is of no job, so any later `converge` drops it.
fn apply_settings(
    gpu: &mut LockedGpu,
    settings: GpuSettings,
    displaces: WorkloadProfileSet,
) -> Result<Vec<PlanNote>, GpuError> {
    let claim = Claim {
        target: Target {
            settings,
            displaces,
            ..Target::default()
        },
        ..Claim::default()
    };
    Ok(check_report(gpu.converge(ConvergeTrigger::Edit, |claims| *claims = vec![claim]))?.notes)
}

/// Returns the last sample, and whether it met `is_settled`.
fn wait_until_settled(
    gpu: &LockedGpu,
    fields: TelemetryFields,
    is_settled: impl Fn(&Telemetry) -> bool,
) -> (Telemetry, bool) {
    let started = Instant::now();
    loop {
        let telemetry = gpu.device.read_telemetry(fields);
        let has_settled = is_settled(&telemetry);
        if has_settled || started.elapsed() > SETTLE_TIMEOUT {
            return (telemetry, has_settled);
        }
        std::thread::sleep(SETTLE_TIMEOUT / 40);
    }
}

fn test_power_limit(gpu: &mut LockedGpu) -> TestOutcome {
    let range = gpu
        .device
        .read_capabilities(&[SettingKind::PowerLimit])?
        .power_range;
    let (Some(range), Some(SettingValue::PowerLimit(before))) =
        (range, gpu.device.read_setting(SettingKind::PowerLimit)?)
    else {
        return skip_test("the limit cannot be set");
    };
    let expected = Milliwatts::from_watts(range.min.watts().midpoint(before.watts()));
    if expected >= before || expected < range.min {
        return skip_test(format!("{before} is its minimum"));
    }
    apply_settings(
        gpu,
        GpuSettings {
            limit: Some(expected),
            ..GpuSettings::default()
        },
        WorkloadProfileSet::default(),
    )?;
    match wait_until_settled(gpu, TelemetryFields::ENFORCED_LIMIT, |sample| {
        sample.enforced_limit <= Some(expected)
    }) {
        (sample, true) => judge_test(
            true,
            format!(
                "set {expected}, read {}",
                sample.enforced_limit.unwrap_or(expected)
            ),
        ),
        _ => judge_test(
            false,
            format!("the driver accepted {expected} but does not enforce it"),
        ),
    }
}

fn test_clock_lock(gpu: &mut LockedGpu) -> TestOutcome {
    let steps = gpu
        .device
        .read_capabilities(&[SettingKind::GpuClock])?
        .gpu_clocks;
    let Some(&middle) = steps.get(steps.len() / 2) else {
        return skip_test("the board lists no clocks");
    };
    // With no floor, an idle GPU would be under any ceiling and prove nothing.
    let settings = GpuSettings {
        gpu_clock: Some(ClockRange {
            min: middle,
            max: middle,
        }),
        ..GpuSettings::default()
    };
    let notes = apply_settings(gpu, settings, WorkloadProfileSet::default())?;
    let Some(ClockRange { max: expected, .. }) = gpu.journal.entry.get_known_settings().gpu_clock
    else {
        return skip_test(
            notes
                .iter()
                .map(ToString::to_string)
                .collect::<Vec<_>>()
                .join("; "),
        );
    };
    // An idle AMD GPU sleeps below any floor. There `converge` has read the range back.
    let is_read_back = gpu.device.read_setting(SettingKind::GpuClock)?.is_some();
    let is_near = |clock: Megahertz| {
        clock.0.abs_diff(expected.0) <= CLOCK_TOLERANCE.0 || is_read_back && clock < expected
    };
    let (sample, has_settled) = wait_until_settled(gpu, TelemetryFields::CLOCK, |sample| {
        sample.clock.is_some_and(is_near)
    });
    let actual = sample
        .clock
        .map_or_else(|| "no clock".to_owned(), |clock| clock.to_string());
    judge_test(has_settled, format!("locked at {expected}, read {actual}"))
}

fn test_workload_profiles(gpu: &mut LockedGpu) -> TestOutcome {
    let table = gpu
        .device
        .read_capabilities(&[SettingKind::WorkloadProfiles])?
        .workload_profiles;
    let Some(max_q) = table.iter().find(|profile| profile.id == wpps::MAX_Q) else {
        return skip_test("the board offers no max-q");
    };
    if GpuSettings::from_iter(gpu.device.read_setting(SettingKind::WorkloadProfiles)?)
        .wpps
        .contains(wpps::MAX_Q)
    {
        return skip_test("max-q is on already");
    }
    // `converge` fails unless the driver enforces it.
    apply_settings(
        gpu,
        GpuSettings {
            wpps: WorkloadProfileSet::from_iter([wpps::MAX_Q]),
            ..GpuSettings::default()
        },
        max_q.conflicts,
    )?;
    judge_test(
        true,
        format!(
            "set max-q, read {}",
            wpps::format_names(gpu.read_effective_settings().wpps)
        ),
    )
}

/// Compares the energy counter's rate with the power sensor.
fn test_energy_counter(device: &dyn Device) -> TestOutcome {
    // Fails with the reason where the counter cannot be read.
    device.read_energy_scope()?;
    let read_counter = || {
        let before = Instant::now();
        let energy = device.read_telemetry(TelemetryFields::ENERGY).energy;
        energy.map(|energy| (before, energy.0, Instant::now()))
    };
    let read_power = |_| {
        std::thread::sleep(POWER_SAMPLE_INTERVAL);
        device
            .read_telemetry(TelemetryFields::POWER)
            .power
            .map(Milliwatts::as_watts_f64)
    };
    let first = read_counter();
    let power_sum: Option<f64> = (0..POWER_SAMPLE_COUNT).map(read_power).sum();
    let (Some(first), Some(power_sum), Some(last)) = (first, power_sum, read_counter()) else {
        return judge_test(false, "the board reports no energy or no power".to_owned());
    };
    let sensor_w = power_sum / f64::from(POWER_SAMPLE_COUNT);
    let joules = last.1.saturating_sub(first.1) as f64 / 1000.0;
    // The interval is known only to within the time that the two reads took.
    let [min_w, max_w] =
        [last.2 - first.0, last.0 - first.2].map(|time| joules / time.as_secs_f64());
    judge_test(
        min_w <= sensor_w * MAX_POWER_RATIO && max_w >= sensor_w / MAX_POWER_RATIO,
        format!("the counter gives {max_w:.0} W, the sensor {sensor_w:.0} W"),
    )
}

fn read_readable_settings(gpu: &LockedGpu) -> Result<Vec<Option<SettingValue>>, DeviceError> {
    SettingKind::REQUESTABLE
        .into_iter()
        .map(|kind| gpu.device.read_setting(kind))
        .collect()
}

fn test_restore(gpu: &mut LockedGpu, before: &[Option<SettingValue>]) -> TestOutcome {
    check_report(gpu.converge(ConvergeTrigger::Edit, Vec::clear))?;
    let is_restored = read_readable_settings(gpu)? == before && !gpu.journal.entry.is_changed();
    judge_test(
        is_restored,
        if is_restored {
            "as it was"
        } else {
            "it is not as it was; see gpupower status"
        }
        .to_owned(),
    )
}

fn build_result(gpu: u32, test: &'static str, outcome: TestOutcome) -> TestResult {
    let (result, detail) = outcome.unwrap_or_else(|error| (Verdict::Failed, error.to_string()));
    TestResult {
        gpu,
        test,
        result,
        detail,
    }
}

/// The GPU stays locked throughout, so that a periodic repair waits.
fn test_gpu(gpu: &mut LockedGpu) -> Result<Vec<TestResult>, GpuError> {
    let index = gpu.device.get_ref().index;
    if gpu.journal.entry.is_changed() || !gpu.journal.entry.claims.is_empty() {
        return Ok(vec![build_result(
            index,
            "all",
            judge_test(
                false,
                "it is not at its baseline; run gpupower restore".to_owned(),
            ),
        )]);
    }
    let before = read_readable_settings(gpu)?;
    let mut results = vec![
        build_result(index, "power limit", test_power_limit(gpu)),
        build_result(index, "clock lock", test_clock_lock(gpu)),
        build_result(index, "wpps", test_workload_profiles(gpu)),
        build_result(index, "restore", test_restore(gpu, &before)),
    ];
    // Some AMD boards have had a counter in another unit than the documented one.
    if instinct::has_gpus() {
        results.push(build_result(
            index,
            "energy",
            test_energy_counter(gpu.device),
        ));
    }
    Ok(results)
}

/// Fails unless the node has no job and no site limit.
pub fn require_unused_node(node: &Node) -> Result<(), NodeError> {
    let mut jobs = node.list_job_ids();
    let slurm = Slurm::from_shell(node.config.slurm_bin_dir.as_deref())
        .with_timeout(Duration::from_secs(5));
    // The journal does not know jobs that began before the plugin was installed.
    if jobs.is_empty() && slurm.find_conf_path().exists() {
        jobs = slurm
            .list_jobs_on_node(&node.find_name())
            .map_err(NodeError::JobsUnknown)?;
    }
    if !jobs.is_empty() {
        let ids: Vec<String> = jobs.iter().map(u32::to_string).collect();
        return Err(NodeError::HasJobs(
            hostlist::fold(ids.iter().map(String::as_str)).replace(['[', ']'], ""),
        ));
    }
    if Site::load(&node.config, &node.store).is_limiting() {
        return Err(NodeError::IsLimited);
    }
    Ok(())
}

pub fn run_self_test(node: &Node) -> Result<Vec<TestResult>, NodeError> {
    require_unused_node(node)?;
    let results = node.run_on_all_gpus(|device| node.with_locked_gpu(device, test_gpu))?;
    if results.is_empty() {
        return Err(NodeError::NoGpus);
    }
    let flatten = |(gpu, results): (u32, Result<_, _>)| {
        results.unwrap_or_else(|error| vec![build_result(gpu, "all", Err(error))])
    };
    Ok((0..).zip(results).flat_map(flatten).collect())
}
