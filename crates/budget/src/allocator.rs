//! Max-min fair division of watts among jobs, by water-filling.

use gpupower_base::Milliwatts;

use crate::message::GpuReport;

/// Thousandths of the way from a board's minimum limit to its default. All GPUs of a job get one
/// level, since a synchronous job runs at the speed of its slowest GPU.
pub(crate) type Level = u32;

const DEFAULT_LEVEL: u64 = 1000;

/// Every GPU has the limit that it requests, even one above its default.
pub(crate) const MAX_LEVEL: Level = 2047;

/// Idle GPUs change in coarse steps, so that a job's start does not rewrite all of them.
const IDLE_STEP: Level = 50;

#[derive(Clone, Copy, Debug)]
pub(crate) struct LimitRange {
    min: u64,
    /// From the minimum to the default.
    span: u64,
    requested: u64,
}

impl From<&GpuReport> for LimitRange {
    fn from(gpu: &GpuReport) -> Self {
        Self {
            min: gpu.min.0,
            span: gpu.default.0.saturating_sub(gpu.min.0).max(1),
            requested: gpu.requested.max(gpu.min).0,
        }
    }
}

impl LimitRange {
    /// Rises from the minimum in whole watts.
    pub fn get_limit(self, level: Level) -> Milliwatts {
        let increase = self.span * u64::from(level) / DEFAULT_LEVEL / 1000 * 1000;
        Milliwatts(match level {
            MAX_LEVEL => self.requested,
            _ => self.requested.min(self.min + increase),
        })
    }

    /// The lowest level that gives at least `limit`.
    pub fn find_level(self, limit: Milliwatts) -> Level {
        let increase = limit.0.saturating_sub(self.min).next_multiple_of(1000);
        let level = (increase * DEFAULT_LEVEL).div_ceil(self.span);
        level.min(MAX_LEVEL.into()) as Level
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct JobDemand {
    pub gpus: Vec<LimitRange>,
    /// Covers the mean draw.
    pub mean_level: Level,
    /// The job cannot use more than this.
    pub peak_level: Level,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Allocation {
    /// In the order of the jobs.
    pub job_levels: Vec<Level>,
    pub idle_level: Level,
    /// The level of an equal division among all GPUs. A job that can use it never gets less.
    pub guaranteed_level: Level,
}

fn sum_limits(gpus: &[LimitRange], level: Level) -> u64 {
    gpus.iter().map(|gpu| gpu.get_limit(level).0).sum()
}

/// The highest level whose cost is within `available`, or 0. `compute_cost` must be monotonic.
fn find_highest_level(available: u64, compute_cost: impl Fn(Level) -> u64) -> Level {
    (0..=MAX_LEVEL.ilog2()).rev().fold(0, |level, bit| {
        let candidate = level | 1 << bit;
        if compute_cost(candidate) <= available {
            candidate
        } else {
            level
        }
    })
}

/// The level of an equal division of `available` among `gpus`.
pub(crate) fn divide_equally(available: Milliwatts, gpus: &[LimitRange]) -> Level {
    find_highest_level(available.0, |level| sum_limits(gpus, level))
}

/// Lifts the jobs toward one goal after another, until `available` is spent:
///
/// 1. the guaranteed share if the job can use it, and beyond that its mean draw;
/// 2. its peaks, where a watt buys less speed;
/// 3. the limit that it requests.
///
/// What is left goes to idle GPUs, where the next job finds it without waiting for the coordinator.
pub(crate) fn allocate(
    available: Milliwatts,
    jobs: &[JobDemand],
    idle: &[LimitRange],
) -> Allocation {
    let guaranteed_level = find_highest_level(available.0, |level| {
        let busy: u64 = jobs.iter().map(|job| sum_limits(&job.gpus, level)).sum();
        busy + sum_limits(idle, level)
    });
    let goals: [&dyn Fn(&JobDemand) -> Level; 3] = [
        &|job| job.peak_level.min(job.mean_level.max(guaranteed_level)),
        &|job| job.peak_level,
        &|_| MAX_LEVEL,
    ];
    let for_jobs = available.0.saturating_sub(sum_limits(idle, 0));
    let mut job_levels = vec![0; jobs.len()];
    let has_surplus = goals.iter().all(|get_goal| {
        let lift =
            |job: &JobDemand, present: Level, level: Level| get_goal(job).min(level).max(present);
        let level = find_highest_level(for_jobs, |level| {
            let pairs = jobs.iter().zip(&job_levels);
            pairs
                .map(|(job, &present)| sum_limits(&job.gpus, lift(job, present, level)))
                .sum()
        });
        for (job, present) in jobs.iter().zip(&mut job_levels) {
            *present = lift(job, *present, level);
        }
        level == MAX_LEVEL
    });
    let requested: u64 = jobs
        .iter()
        .map(|job| sum_limits(&job.gpus, MAX_LEVEL))
        .sum();
    let surplus = Milliwatts(available.0.saturating_sub(requested));
    let idle_level = match has_surplus.then(|| divide_equally(surplus, idle)) {
        Some(MAX_LEVEL) => MAX_LEVEL,
        Some(level) => level - level % IDLE_STEP,
        None => 0,
    };
    Allocation {
        job_levels,
        idle_level,
        guaranteed_level,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const H100: LimitRange = LimitRange {
        min: 200_000,
        span: 500_000,
        requested: 700_000,
    };

    fn create_job(gpus: &[LimitRange], demand_w: u64) -> JobDemand {
        let level = H100.find_level(Milliwatts::from_watts(demand_w));
        JobDemand {
            gpus: gpus.to_vec(),
            mean_level: level,
            peak_level: level,
        }
    }

    /// The watts of each job's first GPU, then of an idle GPU.
    fn allocate_watts(budget_w: u64, jobs: &[JobDemand], idle_count: usize) -> Vec<u64> {
        let allocation = allocate(
            Milliwatts::from_watts(budget_w),
            jobs,
            &vec![H100; idle_count],
        );
        let gpus = jobs.iter().map(|job| job.gpus[0]).chain([H100]);
        let levels = allocation
            .job_levels
            .into_iter()
            .chain([allocation.idle_level]);
        gpus.zip(levels)
            .map(|(gpu, level)| gpu.get_limit(level).watts())
            .collect()
    }

    #[test]
    fn lone_job_gets_its_full_limit_and_idle_gpus_get_the_surplus() {
        let jobs = [create_job(&[H100; 8], 9999)];
        assert_eq!(allocate_watts(18_000, &jobs, 24), [700, 500]);
        assert_eq!(allocate_watts(9_600, &jobs, 24), [600, 200]);
    }

    #[test]
    fn under_drawing_job_lends_only_what_another_job_can_use() {
        let jobs = [create_job(&[H100; 4], 300), create_job(&[H100; 4], 9999)];
        assert_eq!(allocate_watts(3_600, &jobs, 0)[..2], [300, 600]);
        assert_eq!(allocate_watts(4_800, &jobs, 0)[..2], [500, 700]);
        assert_eq!(allocate_watts(2_000, &jobs, 0)[..2], [250, 250]);
    }

    #[test]
    fn job_with_peaks_keeps_its_share_and_yields_only_the_watts_above_it() {
        let bursty = JobDemand {
            peak_level: MAX_LEVEL,
            ..create_job(&[H100], 300)
        };
        let jobs = [bursty, create_job(&[H100], 9999)];
        assert_eq!(allocate_watts(1_300, &jobs, 1), [433, 667, 200]);
        assert_eq!(allocate_watts(1_550, &jobs, 1), [650, 700, 200]);
    }

    #[test]
    fn job_never_exceeds_the_limit_that_it_requests() {
        let capped = LimitRange {
            requested: 350_000,
            ..H100
        };
        let jobs = [create_job(&[capped; 4], 9999), create_job(&[H100; 4], 9999)];
        assert_eq!(allocate_watts(4_000, &jobs, 0)[..2], [350, 650]);
    }

    #[test]
    fn mixed_boards_get_the_same_fraction_of_their_range() {
        let a100 = LimitRange {
            min: 100_000,
            span: 300_000,
            requested: 400_000,
        };
        let jobs = [create_job(&[a100], 9999), create_job(&[H100], 9999)];
        assert_eq!(allocate_watts(700, &jobs, 0)[..2], [250, 450]);
    }

    #[test]
    fn budget_below_the_minimums_holds_every_gpu_at_its_minimum() {
        assert_eq!(
            allocate_watts(500, &[create_job(&[H100; 4], 9999)], 4),
            [200, 200]
        );
    }
}
