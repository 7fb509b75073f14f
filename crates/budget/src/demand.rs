//! How high a limit a GPU's job can use, estimated from its draw and its time throttled.

use gpupower_base::Milliwatts;

use crate::message::GpuReport;

/// Over the estimated draw.
const HEADROOM: f64 = 1.05;

/// The online controller restarts its search when a limit moves within 10% of the untuned draw.
const TUNED_HEADROOM: f64 = 1.15;

/// A GPU that draws this share of its limit is held down by it.
const SATURATED_DRAW_SHARE: f64 = 0.97;

/// So is one that is throttled for this share of the time, as a job with short peaks is.
const THROTTLED_TIME_SHARE: f64 = 0.02;

/// Below `1 / MAX_PEAK_RATIO` of its limit, a GPU counts as under-drawing even while throttled.
const MAX_PEAK_RATIO: f64 = 2.5;

/// For each sample, so that a lower limit is tried again within minutes.
const PEAK_RATIO_DECAY: f64 = 0.997;

/// Reports that are closer together than this give no new sample.
const MIN_SAMPLE_INTERVAL_MS: u64 = 3000;

#[derive(Clone, Copy, Debug)]
struct Sample {
    job: u32,
    uptime_ms: u64,
    throttled_ms: Option<u64>,
}

/// The limits that a job can use. `None` is any limit: the job is new, held down or not measurable.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Demand {
    pub mean: Option<Milliwatts>,
    pub peak: Option<Milliwatts>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DemandEstimator {
    previous: Option<Sample>,
    /// The limit over the mean draw, when the GPU was last held down.
    peak_ratio: f64,
    demand: Demand,
}

impl DemandEstimator {
    pub fn get_demand(&self) -> Demand {
        self.demand
    }

    pub fn add_report(&mut self, gpu: &GpuReport, uptime_ms: u64) {
        let sample = gpu.job.map(|job| Sample {
            job,
            uptime_ms,
            throttled_ms: gpu.throttled_ms,
        });
        match sample.zip(self.previous) {
            Some((sample, previous))
                if sample.job == previous.job && uptime_ms >= previous.uptime_ms =>
            {
                let interval_ms = uptime_ms - previous.uptime_ms;
                if interval_ms < MIN_SAMPLE_INTERVAL_MS {
                    return;
                }
                let throttled_ms = (sample.throttled_ms.zip(previous.throttled_ms))
                    .map_or(0, |(now, before)| now.saturating_sub(before));
                self.demand = self.estimate_demand(gpu, throttled_ms as f64 / interval_ms as f64);
            }
            _ => *self = Self::default(),
        }
        self.previous = sample;
    }

    fn estimate_demand(&mut self, gpu: &GpuReport, throttled_share: f64) -> Demand {
        let Some(draw) = gpu.draw.max(gpu.untuned_draw) else {
            return Demand::default();
        };
        // The online controller's own cap is not the budget's doing.
        let ceiling = gpu
            .granted
            .map_or(gpu.requested, |granted| granted.min(gpu.requested));
        let is_throttled = throttled_share > THROTTLED_TIME_SHARE && gpu.limit >= ceiling;
        let (draw, limit) = (draw.0.max(1) as f64, ceiling.0 as f64);
        let mean = draw * gpu.untuned_draw.map_or(HEADROOM, |_| TUNED_HEADROOM);
        let is_saturated = draw >= SATURATED_DRAW_SHARE * limit;
        let peak = if is_saturated || is_throttled && draw * MAX_PEAK_RATIO > limit {
            self.peak_ratio = limit / draw;
            None
        } else {
            self.peak_ratio = (self.peak_ratio * PEAK_RATIO_DECAY).max(1.0);
            let target = mean * self.peak_ratio;
            // Halfway at a time, since one low reading may be a pause between two phases.
            Some(Milliwatts(target.max(target.midpoint(limit)) as u64))
        };
        Demand {
            mean: (!is_saturated).then_some(Milliwatts(mean as u64)),
            peak,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The limit in each of 60 intervals, if every demand is granted exactly. The job is throttled
    /// while its limit is below `peak_w`.
    fn follow_demand(draw_w: u64, peak_w: u64, untuned_w: Option<u64>) -> Vec<u64> {
        let full_limit = Milliwatts::from_watts(700);
        let mut estimator = DemandEstimator::default();
        let mut gpu = GpuReport {
            requested: full_limit,
            limit: full_limit,
            job: Some(1),
            untuned_draw: untuned_w.map(Milliwatts::from_watts),
            ..GpuReport::default()
        };
        let run_interval = |index: u64| {
            let throttled_ms = if gpu.limit.watts() < peak_w { 5000 } else { 0 };
            gpu.throttled_ms = Some(gpu.throttled_ms.unwrap_or(0) + throttled_ms);
            gpu.draw = Some(Milliwatts::from_watts(draw_w).min(gpu.limit));
            estimator.add_report(&gpu, index * 10_000);
            gpu.limit = estimator
                .get_demand()
                .peak
                .unwrap_or(full_limit)
                .min(full_limit);
            gpu.granted = Some(gpu.limit);
            gpu.limit.watts()
        };
        (0..60).map(run_interval).collect()
    }

    #[test]
    fn steady_job_converges_to_its_draw_plus_headroom() {
        let limits = follow_demand(300, 300, None);
        assert_eq!((limits[0], limits[59]), (700, 315));
        assert!(limits.is_sorted_by(|a, b| a >= b), "{limits:?}");
    }

    #[test]
    fn job_at_its_limit_lends_nothing() {
        assert_eq!(follow_demand(900, 900, None), [700; 60]);
    }

    #[test]
    fn job_with_short_peaks_keeps_a_limit_that_covers_them() {
        let limits = follow_demand(300, 550, None);
        let throttled_count = limits.iter().filter(|&&limit| limit < 550).count();
        assert!(throttled_count <= 6 && limits[59] < 650, "{limits:?}");
    }

    #[test]
    fn tuned_job_keeps_headroom_over_its_untuned_draw() {
        assert_eq!(follow_demand(300, 0, Some(400))[59], 460);
    }
}
