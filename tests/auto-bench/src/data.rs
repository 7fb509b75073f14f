//! The programs and noise traces of a benchmark: measured ones from CSV files, or generated ones.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::noise::{Factors, NoiseTrace};
use crate::program::{MAX_CLOCK_MHZ, OperatingPoint, Program};

/// A trace whose GPU utilisation is below this percentage comes from a partly idle GPU.
const STEADY_UTILIZATION: f64 = 80.0;

#[derive(Debug, thiserror::Error)]
#[error("cannot read {path}: {source}")]
pub struct DataError {
    path: PathBuf,
    source: csv::Error,
}

/// Of the programs sorted by name, the first, third and so on are for development.
#[derive(Debug, Clone, Copy)]
pub enum Half {
    Development = 0,
    HeldOut = 1,
}

pub struct Dataset {
    /// Measured across clocks.
    pub programs: Vec<Program>,
    /// Measured across caps.
    pub capped_programs: Vec<Program>,
    pub steady_noise: Vec<NoiseTrace>,
    pub partly_idle_noise: Vec<NoiseTrace>,
}

#[derive(Deserialize)]
struct CurveRow {
    gpu: String,
    application: String,
    setting: f64,
    runtime_s: f64,
    power_w: f64,
    mem_util: Option<f64>,
    sm_util: Option<f64>,
    dram_active: Option<f64>,
    tensor_active: Option<f64>,
    fp_active: Option<f64>,
}

#[derive(Deserialize)]
struct TraceRow {
    workload: String,
    energy_mj: f64,
    sm_mhz: f64,
    gpu_util: f64,
    sm_active: f64,
    tensor_active: f64,
    dram_bw: f64,
    fp64_active: f64,
    fp32_active: f64,
}

impl Dataset {
    pub fn load(directory: &Path, half: Half) -> Result<Self, DataError> {
        let load_programs = |file: &str, build: fn(String, &[CurveRow]) -> Program| {
            let curves = read_groups(&directory.join(file), |row: &CurveRow| {
                format!("{} {}", row.gpu, row.application)
            })?;
            let selected = curves.into_iter().skip(half as usize).step_by(2);
            Ok(selected.map(|(name, rows)| build(name, &rows)).collect())
        };
        let traces = read_groups(&directory.join("h200-telemetry.csv"), |row: &TraceRow| {
            row.workload.clone()
        })?;
        let (steady, partly_idle): (Vec<_>, Vec<_>) = (traces.values())
            .filter(|rows| rows.iter().any(|row| row.dram_bw > 1.0))
            .partition(|rows| {
                rows.iter().map(|row| row.gpu_util).sum::<f64>()
                    >= STEADY_UTILIZATION * rows.len() as f64
            });
        Ok(Self {
            programs: load_programs("dvfs/a100-clock.csv", build_clock_program)?,
            capped_programs: load_programs("dvfs/training-cap.csv", build_cap_program)?,
            steady_noise: steady.iter().map(|rows| build_trace(rows)).collect(),
            partly_idle_noise: partly_idle.iter().map(|rows| build_trace(rows)).collect(),
        })
    }

    /// Programs from memory-bound to compute-bound, for tests.
    pub fn generate() -> Self {
        let mut rng = Rng::with_seed(1);
        let shapes = [(0.75, 0.9), (0.9, 0.8), (1.0, 0.4), (1.0, 0.95)];
        let programs = shapes.map(|(knee, share)| Program::generate(knee, share, 350.0));
        Self {
            programs: programs.to_vec(),
            capped_programs: programs.to_vec(),
            steady_noise: [0.01, 0.03]
                .map(|amplitude| NoiseTrace::generate(amplitude, 0.0, &mut rng))
                .to_vec(),
            partly_idle_noise: vec![NoiseTrace::generate(0.05, 0.8, &mut rng)],
        }
    }
}

fn read_groups<Row: DeserializeOwned>(
    path: &Path,
    get_key: impl Fn(&Row) -> String,
) -> Result<BTreeMap<String, Vec<Row>>, DataError> {
    let add_path = |source| DataError {
        path: path.into(),
        source,
    };
    let mut groups = BTreeMap::<String, Vec<Row>>::new();
    for row in csv::Reader::from_path(path)
        .map_err(add_path)?
        .deserialize()
    {
        let row = row.map_err(add_path)?;
        groups.entry(get_key(&row)).or_default().push(row);
    }
    Ok(groups)
}

fn build_trace(rows: &[TraceRow]) -> NoiseTrace {
    let readings = rows.windows(2).map(|pair| Factors {
        memory: pair[1].dram_bw,
        compute: pair[1].tensor_active + pair[1].fp64_active + pair[1].fp32_active,
        busy: pair[1].sm_active,
        power: pair[1].energy_mj - pair[0].energy_mj,
        clock: pair[1].sm_mhz,
    });
    NoiseTrace::new(&readings.collect::<Vec<_>>())
}

fn build_clock_program(name: String, rows: &[CurveRow]) -> Program {
    let smooth = |read: fn(&CurveRow) -> f64| {
        fit_increasing(&filter_median(&rows.iter().map(read).collect::<Vec<_>>()))
    };
    let times = smooth(|row| row.runtime_s);
    let negated_powers = fit_increasing(&rows.iter().map(|row| -row.power_w).collect::<Vec<_>>());
    let negated_signals = smooth(|row| -row.dram_active.unwrap_or(0.0));
    let points = rows.iter().enumerate().map(|(index, row)| {
        let time = times[index] / times[0];
        OperatingPoint {
            clock_mhz: row.setting,
            cap_w: -negated_powers[index],
            time,
            power_w: -negated_powers[index],
            memory_utilization: row.mem_util.unwrap_or(0.0),
            signal_ratio: time * negated_signals[index] / negated_signals[0].min(-1e-9),
        }
    });
    Program {
        name,
        points: points.collect(),
        busy_share: rows[0].sm_util.unwrap_or(100.0) / 100.0,
        memory_activity: -negated_signals[0],
        compute_activity: rows[0].fp_active.unwrap_or(0.0) + rows[0].tensor_active.unwrap_or(0.0),
    }
}

/// These curves have no clocks and no activity. The clock is taken to fall as the speed does, and
/// the activity is that of a training run. They have too few points for a median filter.
fn build_cap_program(name: String, rows: &[CurveRow]) -> Program {
    let times = fit_increasing(&rows.iter().map(|row| row.runtime_s).collect::<Vec<_>>());
    let negated_powers = fit_increasing(&rows.iter().map(|row| -row.power_w).collect::<Vec<_>>());
    let points = rows.iter().enumerate().map(|(index, row)| OperatingPoint {
        clock_mhz: f64::from(MAX_CLOCK_MHZ) * (times[0] / times[index]),
        cap_w: row.setting,
        time: times[index] / times[0],
        power_w: -negated_powers[index],
        memory_utilization: 0.0,
        signal_ratio: 1.0,
    });
    Program {
        name,
        points: points.collect(),
        busy_share: 0.99,
        memory_activity: 0.3,
        compute_activity: 0.3,
    }
}

/// The median of five neighbours, and of three at the ends.
fn filter_median(values: &[f64]) -> Vec<f64> {
    let compute_median = |index: usize| {
        let mut nearby = values[index.saturating_sub(2)..values.len().min(index + 3)].to_vec();
        nearby.sort_by(f64::total_cmp);
        (nearby[nearby.len() / 2] + nearby[(nearby.len() - 1) / 2]) / 2.0
    };
    (0..values.len()).map(compute_median).collect()
}

/// Isotonic regression, by pooling adjacent violators.
fn fit_increasing(values: &[f64]) -> Vec<f64> {
    let mut blocks: Vec<(f64, usize)> = Vec::new();
    for &value in values {
        let (mut mean, mut count) = (value, 1);
        while let Some((last_mean, last_count)) = blocks.pop_if(|last| last.0 > mean) {
            mean =
                (mean * count as f64 + last_mean * last_count as f64) / (count + last_count) as f64;
            count += last_count;
        }
        blocks.push((mean, count));
    }
    (blocks.into_iter())
        .flat_map(|(mean, count)| std::iter::repeat_n(mean, count))
        .collect()
}
