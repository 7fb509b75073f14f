//! The sum of several runs as one record.

use gpupower_accounting::{Estimate, MIXED, Record, TuningResult};
use gpupower_base::{GpuSettings, Status};

use crate::run::{PowerSample, Run};

/// The mean of `value` over the runs that have one, weighted by GPU time.
fn compute_weighted_mean(runs: &[&Run], get_value: impl Fn(&Record) -> Option<f64>) -> f64 {
    let (mut sum, mut total_weight) = (0.0, 0.0);
    for run in runs {
        if let Some(value) = run.record().and_then(&get_value) {
            let weight = run.compute_gpu_seconds().max(1.0);
            sum += weight * value;
            total_weight += weight;
        }
    }
    (sum / total_weight).round()
}

/// Savings add up with their bounds, and slowdowns are averaged. The setting is that of the
/// longest tuned run.
fn sum_tuning_results(runs: &[&Run]) -> Option<TuningResult> {
    let get_result = |run: &&Run| run.record()?.tuning;
    let results = || runs.iter().filter_map(get_result);
    let tuned_runs = runs.iter().filter(|run| get_result(run).is_some());
    let longest = get_result(tuned_runs.max_by_key(|run| run.elapsed)?)?;
    let combine = |reduce: &dyn Fn(fn(Estimate) -> i64) -> i64| Estimate {
        value: reduce(|estimate| estimate.value),
        low: reduce(|estimate| estimate.low),
        high: reduce(|estimate| estimate.high),
    };
    Some(TuningResult {
        saved_j: combine(&|select| {
            let savings = results().map(|result| select(result.saved_j));
            savings.fold(0, i64::saturating_add)
        }),
        slowdown: combine(&|select| {
            compute_weighted_mean(runs, |record| Some(select(record.tuning?.slowdown) as f64))
                as i64
        }),
        max_slowdown: results().map(|result| result.max_slowdown).max()?,
        signal: results().map(|result| result.signal).max()?,
        setting: longest.setting,
    })
}

fn sum_runs(runs: &[&Run]) -> Record {
    let records = || runs.iter().filter_map(|run| run.record());
    let sum_counts = |get: fn(&Record) -> u32| records().map(get).fold(0, u32::saturating_add);
    let sum_known =
        |get: fn(&Record) -> Option<u64>| records().filter_map(get).reduce(u64::saturating_add);
    // A sum over some of the runs would pass for the whole job's.
    let sum_complete = |get: fn(&Record) -> Option<u64>| {
        (runs.iter()).try_fold(0_u64, |sum, run| {
            Some(sum.saturating_add(get(run.record()?)?))
        })
    };
    let node_energy_j = sum_complete(|record| record.node_energy_j);
    let average_percent = |get: fn(&Record) -> Option<u32>| {
        let mean = compute_weighted_mean(runs, |record| Some(get(record).unwrap_or(0).into()));
        Some(mean as u32).filter(|&percent| percent > 0)
    };
    let find_common = |get: fn(&Record) -> Option<&str>| {
        let first = records().find_map(get)?;
        let is_common = records()
            .filter_map(get)
            .all(|name| name.eq_ignore_ascii_case(first));
        Some(if is_common { first } else { MIXED }.to_owned())
    };
    let effective = GpuSettings::combine_tightest(records().map(|record| record.effective));
    let limits = records().filter_map(|record| record.limit_max.or(record.effective.limit));
    let mut total = Record {
        profile: find_common(|record| Some(&record.profile)).unwrap_or_default(),
        requested: records().find_map(|record| record.requested.clone()),
        model: find_common(|record| record.model.as_deref()),
        energy_j: sum_known(|record| record.energy_j),
        node_energy_j,
        node_energy_source: node_energy_j
            .and(find_common(|record| record.node_energy_source.as_deref())),
        cpu_energy_j: sum_complete(|record| record.cpu_energy_j),
        memory_energy_j: sum_complete(|record| record.memory_energy_j),
        gpus: sum_counts(|record| record.gpus),
        nodes_reported: sum_counts(|record| record.nodes_reported),
        nodes: sum_counts(|record| record.nodes),
        effective,
        limit_max: limits.max().filter(|&limit| Some(limit) != effective.limit),
        site_limit: records().filter_map(|record| record.site_limit).min(),
        limited_s: records().filter_map(|record| record.limited_s).max(),
        cap_pct: average_percent(|record| record.cap_pct),
        heat_pct: average_percent(|record| record.heat_pct),
        brake_pct: average_percent(|record| record.brake_pct),
        idle_gpus: sum_counts(|record| record.idle_gpus),
        steps: sum_counts(|record| record.steps),
        tuning: sum_tuning_results(runs),
        status: records().map(|record| record.status).collect(),
        ..Record::default()
    };
    for run in runs.iter().filter(|run| run.record().is_none()) {
        total.gpus += run.gpu_count().unwrap_or(0);
        total.nodes += run.first_row().node_count;
        total.status |= Status::PARTIAL;
    }
    total
}

/// A run without a record counts as nodes that have not reported.
pub(super) fn sum_records(runs: &[&Run]) -> Record {
    let mut total = match runs {
        [run] => run.record().cloned().unwrap_or_default(),
        _ => sum_runs(runs),
    };
    let mut power = PowerSample::default();
    for sample in runs.iter().filter_map(|run| run.compute_power_sample()) {
        power.add_share(sample, 1.0);
    }
    total.avg_w = power
        .compute_mean_watts()
        .or(total.avg_w.filter(|&watts| watts == 0));
    total
}
