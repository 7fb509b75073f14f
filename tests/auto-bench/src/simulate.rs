//! One run of a job under the controller.

use std::f64::consts::TAU;

use fastrand::Rng;
use gpupower_autotune::{
    Account, Activity, Controller, JobParameters, SETTLE_SECONDS, Sample, Setting, TuningSummary,
    WINDOW_SECONDS,
};

use crate::job::{GPUS_PER_NODE, Job, Usage, compute_power};
use crate::noise::Factors;
use crate::program::{MAX_CLOCK_MHZ, OperatingPoint};

const WINDOW_S: f64 = WINDOW_SECONDS as f64;
const SETTLE_S: f64 = SETTLE_SECONDS as f64;
/// From the start of a window until its setting acts: 90 ms for the write, and the 6 to 477 ms
/// measured on a GH200 (arXiv 2502.20075).
const DELAY_RANGE_S: (f64, f64) = (0.096, 0.567);
const SETTLE_STEP_COUNT: u32 = 5;
/// Every reading also drifts by this amplitude over `DRIFT_PERIOD_S`, as with temperature.
const DRIFT_AMPLITUDE: f64 = 0.005;
const DRIFT_PERIOD_S: f64 = 900.0;

pub struct Run {
    pub usage: Usage,
    pub summary: TuningSummary,
    /// Changes of setting on each GPU.
    pub write_count: f64,
}

struct Gpu {
    controller: Controller,
    previous_setting: Setting,
    /// The baseline's power limit at the start of the window.
    limit_w: f64,
    delay_s: f64,
    noise_row: usize,
    /// True means over the measured part of the window.
    readings: Factors,
    is_capped: bool,
}

struct Simulation<'a> {
    job: &'a Job,
    gpus: Vec<Gpu>,
    phase_index: usize,
    /// The work done in the present phase.
    phase_work: f64,
    usage: Usage,
}

pub fn simulate_run(job: &Job, max_slowdown: f64, rng: &mut Rng) -> Run {
    let first_window = rng.u64(400_000_000..500_000_000);
    let job_id = rng.u32(1..10_000_000);
    // The nodes' prologs do not run at the same moment.
    let node_offsets: Vec<_> = job
        .loads
        .chunks(GPUS_PER_NODE)
        .map(|_| rng.u64(..2))
        .collect();
    let gpus = (0..job.loads.len()).map(|index| {
        let parameters = JobParameters {
            job_id,
            max_slowdown,
            gpu_count: job.loads.len() as u32,
            start_window: first_window - node_offsets[index / GPUS_PER_NODE],
        };
        let limit_w = job.get_power_limit(job.phases[0].0, index);
        Gpu {
            controller: Controller::new(
                Account::new(parameters, first_window),
                job.get_range(limit_w),
            ),
            limit_w,
            previous_setting: Setting::Baseline,
            delay_s: 0.0,
            noise_row: 0,
            readings: Factors::default(),
            is_capped: false,
        }
    });
    let mut simulation = Simulation {
        job,
        gpus: gpus.collect(),
        phase_index: 0,
        phase_work: 0.0,
        usage: Usage::default(),
    };
    let mut write_count = 0;
    for window in first_window.. {
        let step_s = SETTLE_S / f64::from(SETTLE_STEP_COUNT);
        for step in 0..SETTLE_STEP_COUNT {
            simulation.advance_time((f64::from(step) + 0.5) * step_s, step_s, 0.0);
        }
        let measured_s = WINDOW_S - SETTLE_S;
        simulation.advance_time(SETTLE_S, measured_s, 1.0 / measured_s);
        let Some(&(program_index, _)) = job.phases.get(simulation.phase_index) else {
            break;
        };
        let drift = 1.0 + DRIFT_AMPLITUDE * (TAU * window as f64 * WINDOW_S / DRIFT_PERIOD_S).sin();
        for (index, gpu) in simulation.gpus.iter_mut().enumerate() {
            let limit_w = job.get_power_limit(program_index, index);
            gpu.previous_setting = gpu.get_setting(WINDOW_S, limit_w);
            if limit_w != gpu.limit_w {
                let caps_w = job.get_range(limit_w).caps_w;
                gpu.controller
                    .move_power_limit(gpu.limit_w, limit_w, caps_w);
                gpu.limit_w = limit_w;
            }
            let sample = gpu.take_sample(job, drift, rng);
            gpu.delay_s = DELAY_RANGE_S.0 + rng.f64() * (DELAY_RANGE_S.1 - DELAY_RANGE_S.0);
            let setting = gpu.controller.advance_window(window, Some(sample));
            write_count += u32::from(setting != gpu.previous_setting);
        }
    }
    let summaries = (simulation.gpus.iter()).map(|gpu| {
        gpu.controller
            .get_account()
            .get_result()
            .summarize(simulation.usage.time_s)
    });
    Run {
        usage: simulation.usage,
        summary: summaries
            .reduce(TuningSummary::merge)
            .expect("a job has a GPU"),
        write_count: f64::from(write_count) / job.loads.len() as f64,
    }
}

impl Simulation<'_> {
    /// Runs for `duration_s` with the settings that act `offset_s` into the window.
    fn advance_time(&mut self, offset_s: f64, mut duration_s: f64, weight_per_second: f64) {
        let job = self.job;
        while let Some(&(program_index, work)) = job.phases.get(self.phase_index) {
            let program = &job.programs[program_index];
            let points: Vec<OperatingPoint> = (self.gpus.iter().enumerate())
                .map(|(index, gpu)| {
                    let limit_w = job.get_power_limit(program_index, index);
                    job.find_point(program_index, index, gpu.get_setting(offset_s, limit_w))
                })
                .collect();
            let unit = job.compute_unit_usage(program, &points);
            let remaining_s = (work - self.phase_work) * unit.time_s;
            let elapsed_s = duration_s.min(remaining_s);
            self.usage.add_scaled(unit, elapsed_s / unit.time_s);
            self.phase_work += elapsed_s / unit.time_s;

            let weight = elapsed_s * weight_per_second;
            for ((gpu, point), &load) in self.gpus.iter_mut().zip(&points).zip(&job.loads) {
                let rate = weight * load / unit.time_s;
                let signal_ratio = match job.board.has_recorded_signal {
                    true => point.signal_ratio,
                    false => 1.0,
                };
                let cycle_length = f64::from(MAX_CLOCK_MHZ) / point.clock_mhz;
                gpu.readings.memory += rate * program.memory_activity * signal_ratio;
                gpu.readings.compute += rate * program.compute_activity * cycle_length;
                gpu.readings.busy += weight * unit.busy_s / unit.time_s;
                gpu.readings.power += weight * compute_power(point, load, unit.time_s);
                gpu.readings.clock += weight * point.clock_mhz;
                gpu.is_capped = point.clock_mhz.fract() != 0.0;
            }
            if remaining_s > duration_s {
                return;
            }
            duration_s -= elapsed_s;
            self.phase_index += 1;
            self.phase_work = 0.0;
        }
    }
}

impl Gpu {
    /// The setting that acts `offset_s` into the window, as the node's planner decides it.
    fn get_setting(&self, offset_s: f64, limit_w: f64) -> Setting {
        if limit_w > self.limit_w && self.controller.depends_on_limit(self.limit_w) {
            Setting::Baseline
        } else if offset_s < self.delay_s {
            self.previous_setting
        } else {
            self.controller.get_setting()
        }
    }

    fn take_sample(&mut self, job: &Job, drift: f64, rng: &mut Rng) -> Sample {
        let noise = job.noise.draw_factors(&mut self.noise_row, rng);
        let readings = std::mem::take(&mut self.readings);
        Sample {
            // The clock only moves while a cap holds it.
            clock_mhz: readings.clock * if self.is_capped { noise.clock } else { 1.0 },
            power_w: readings.power * noise.power * drift,
            busy_share: readings.busy * noise.busy,
            activity: job.board.has_activity_counters.then_some(Activity {
                memory: readings.memory * noise.memory * drift,
                compute: readings.compute * noise.compute * drift,
            }),
        }
    }
}
