//! One run of a job. A requeue starts a new run, and a resize adds a row to the run.

use std::collections::HashMap;

use gpupower_accounting::Record;
use gpupower_base::Status;
use jiff::{SignedDuration, Timestamp};

use crate::row::JobRow;

#[derive(Clone, Debug)]
pub struct Run {
    /// The last row, which has the run's state, end and record.
    pub row: JobRow,
    /// The first row, which has all of the run's nodes and GPUs. `None` unless it was resized.
    first_row: Option<Box<JobRow>>,
    /// Without the time spent suspended.
    pub elapsed: SignedDuration,
    /// The sum over all rows of GPUs times elapsed seconds.
    allocated_gpu_seconds: f64,
}

/// Energy and the GPU time that it was drawn in, from which mean power is computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct PowerSample {
    pub joules: f64,
    pub gpu_seconds: f64,
}

impl PowerSample {
    pub fn compute_mean_watts(self) -> Option<u64> {
        (self.gpu_seconds > 0.0).then(|| (self.joules / self.gpu_seconds).round() as u64)
    }

    pub(crate) fn add_share(&mut self, other: Self, share: f64) {
        self.joules += other.joules * share;
        self.gpu_seconds += other.gpu_seconds * share;
    }
}

impl From<JobRow> for Run {
    fn from(mut row: JobRow) -> Self {
        row.add_consumed_energy();
        let gpu_count = f64::from(row.gpu_count.unwrap_or(0));
        Self {
            allocated_gpu_seconds: gpu_count * row.elapsed.as_secs_f64(),
            elapsed: row.elapsed,
            first_row: None,
            row,
        }
    }
}

impl Run {
    pub fn first_row(&self) -> &JobRow {
        self.first_row.as_deref().unwrap_or(&self.row)
    }

    pub fn start(&self) -> Option<Timestamp> {
        self.first_row().start
    }

    pub fn end(&self) -> Option<Timestamp> {
        self.row.end.filter(|_| !self.row.is_resized())
    }

    pub fn record(&self) -> Option<&Record> {
        self.row.record.as_deref()
    }

    pub fn energy_j(&self) -> Option<u64> {
        self.record()?.energy_j
    }

    pub fn has_complete_record(&self) -> bool {
        self.record().is_some_and(Record::is_complete)
    }

    /// Whether a node or a GPU is missing from the run's energy.
    pub fn is_undercounted(&self) -> bool {
        self.record()
            .is_some_and(|record| record.status.is_undercounted() || !record.is_complete())
    }

    /// `None` for a run that had no GPUs, as far as Slurm and the record tell.
    pub fn gpu_count(&self) -> Option<u32> {
        let recorded_count = || self.record().map(|record| record.gpus);
        self.first_row().gpu_count.or_else(recorded_count)
    }

    pub fn compute_suspended_time(&self) -> SignedDuration {
        let span = self.start().zip(self.end());
        let wall_time = span.map_or(self.elapsed, |(start, end)| end.duration_since(start));
        (wall_time - self.elapsed).max(SignedDuration::ZERO)
    }

    /// GPUs times run time, as Slurm accounts them: resizes count, and suspended time does not.
    pub fn compute_gpu_seconds(&self) -> f64 {
        match self.first_row().gpu_count {
            Some(_) => self.allocated_gpu_seconds,
            None => f64::from(self.gpu_count().unwrap_or(0)) * self.elapsed.as_secs_f64(),
        }
    }

    /// The GPU time of GPUs that were idle throughout. `None` without a valid energy reading.
    pub fn compute_idle_gpu_seconds(&self) -> Option<f64> {
        let record = self.record().filter(|record| record.energy_j.is_some())?;
        let idle_share = match (record.idle_gpu_ms, record.gpu_ms) {
            (Some(idle_ms), Some(total_ms @ 1..)) => idle_ms as f64 / total_ms as f64,
            _ => f64::from(record.idle_gpus) / f64::from(record.gpus.max(1)),
        };
        Some(self.compute_gpu_seconds() * idle_share.min(1.0))
    }

    /// Nodes measure from prolog to epilog. Time in which the job was suspended or a node was
    /// down is not run time, so Slurm's GPU time is the upper bound in those cases.
    pub fn compute_power_sample(&self) -> Option<PowerSample> {
        let record = self.record()?;
        let (joules, gpu_seconds) = (record.energy_j? as f64, self.compute_gpu_seconds());
        let Some(watts @ 1..) = record.avg_w else {
            return Some(PowerSample {
                joules,
                gpu_seconds,
            });
        };
        let mut sample = PowerSample {
            joules,
            gpu_seconds: joules / watts as f64,
        };
        if record.status.contains(Status::LATE) || self.compute_suspended_time().is_positive() {
            sample.gpu_seconds = sample.gpu_seconds.min(gpu_seconds);
            // Above the limit, the idle draw outside the run time dominates the mean.
            let limit = record.limit_max.or(record.effective.limit);
            let max_watts = limit.map_or(f64::INFINITY, |limit| limit.as_watts_f64());
            return (joules <= max_watts * (gpu_seconds + f64::from(record.gpus)))
                .then_some(sample);
        }
        Some(sample)
    }

    /// Replaces the row's record if `record` covers more nodes.
    pub(crate) fn merge_record(&mut self, record: Record) {
        if self.record().map(|old| old.nodes_reported) < Some(record.nodes_reported) {
            self.row.record = Some(Box::new(record));
            self.row.add_consumed_energy();
        }
    }

    fn append_row(self, row: JobRow) -> Self {
        let next = Self::from(row);
        Self {
            first_row: self.first_row.or_else(|| Some(Box::new(self.row))),
            elapsed: self.elapsed + next.elapsed,
            allocated_gpu_seconds: self.allocated_gpu_seconds + next.allocated_gpu_seconds,
            row: next.row,
        }
    }
}

/// Joins the rows of resized runs, given rows in order of submission.
#[derive(Default)]
pub(crate) struct RunAssembler {
    /// By raw job ID, the runs whose last row so far was closed by a resize.
    resized_runs: HashMap<u32, Run>,
}

impl RunAssembler {
    /// Returns the run whose last row is `row`.
    pub fn push(&mut self, row: JobRow) -> Option<Run> {
        let resized_run = self.resized_runs.remove(&row.raw_id);
        let run = match resized_run.filter(|run| run.row.end >= row.start) {
            Some(run) => run.append_row(row),
            None => Run::from(row),
        };
        if !run.row.is_resized() {
            return Some(run);
        }
        self.resized_runs.insert(run.row.raw_id, run);
        None
    }

    /// The resized runs whose next row was not pushed.
    pub fn into_unfinished_runs(self) -> impl Iterator<Item = Run> {
        self.resized_runs.into_values()
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    /// A completed row of job 7 from `start` to `end`, with the record `keys` unless empty.
    pub fn build_row(start: i64, end: i64, gpu_count: u32, keys: &str) -> JobRow {
        let text = format!("gpupower/1 {keys} profile=none gpus={gpu_count} nodes=1/1 status=ok");
        let start_time = Timestamp::from_second(start).unwrap();
        JobRow {
            id: "7".into(),
            raw_id: 7,
            db_index: start as u64,
            submit: start_time,
            start: Some(start_time),
            end: Timestamp::from_second(end).ok(),
            elapsed: SignedDuration::from_secs(end - start),
            state: "COMPLETED".into(),
            gpu_count: Some(gpu_count),
            node_count: 1,
            node_list: "n1".into(),
            record: (!keys.is_empty()).then(|| Box::new(text.parse().unwrap())),
            ..JobRow::default()
        }
    }

    fn compute_mean_watts(row: JobRow) -> Option<u64> {
        Run::from(row).compute_power_sample()?.compute_mean_watts()
    }

    #[test]
    fn a_shrunk_run_counts_the_gpu_time_of_every_row() {
        let (mut assembler, mut first_row) = (RunAssembler::default(), build_row(0, 3, 6, ""));
        first_row.state = "RESIZING".into();
        assert!(assembler.push(first_row).is_none());
        let last_row = build_row(3, 7, 2, "energy_j=1 gpus=6 idle_gpus=3");
        let run = assembler.push(last_row).unwrap();
        assert_eq!(
            (run.compute_gpu_seconds(), run.gpu_count()),
            (26.0, Some(6))
        );
        assert_eq!(run.compute_idle_gpu_seconds(), Some(13.0));
        assert_eq!(run.compute_suspended_time(), SignedDuration::ZERO);
    }

    #[test]
    fn suspended_time_is_not_run_time() {
        let mut row = build_row(0, 200, 2, "energy_j=120000 avg_w=300 limit_w=700");
        assert_eq!(compute_mean_watts(row.clone()), Some(300));
        row.elapsed = SignedDuration::from_secs(100);
        assert_eq!(Run::from(row.clone()).compute_gpu_seconds(), 200.0);
        assert_eq!(compute_mean_watts(row.clone()), Some(600));
        row.elapsed = SignedDuration::from_secs(10);
        assert_eq!(compute_mean_watts(row), None);
    }

    #[test]
    fn down_time_of_a_late_node_is_not_run_time() {
        let row = build_row(0, 100, 1, "energy_j=60000 avg_w=300 status=late");
        assert_eq!(compute_mean_watts(row), Some(600));
    }
}
