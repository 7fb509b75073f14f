//! A job ID as typed, and the runs that it selects.

use std::collections::HashMap;
use std::fmt;
use std::str::FromStr;

use gpupower_slurm::Slurm;
use jiff::SignedDuration;

use crate::row::JobRow;
use crate::run::{Run, RunAssembler};

/// A finished job can be requeued only while the controller remembers it.
const MAX_REQUEUE_DELAY: SignedDuration = SignedDuration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JobId {
    number: u32,
    /// `_` and an array index, or `+` and a component.
    member: Option<(char, u32)>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum JobIdError {
    #[error("give the job's ID without a step; its steps are listed with it")]
    HasStep,
    #[error("a job ID looks like 123, 123_4 or 123+1")]
    Malformed,
}

/// Slurm reads IDs as signed numbers.
fn parse_number(text: &str) -> Option<u32> {
    let is_digits = text.bytes().all(|byte| byte.is_ascii_digit());
    u32::try_from(text.parse::<i32>().ok().filter(|_| is_digits)?).ok()
}

impl FromStr for JobId {
    type Err = JobIdError;

    fn from_str(text: &str) -> Result<Self, JobIdError> {
        let text = text.trim();
        let parse_id = || {
            let (job, member) = match text.char_indices().find(|(_, c)| "_+".contains(*c)) {
                Some((index, separator)) => {
                    let member = parse_number(&text[index + 1..])?;
                    (&text[..index], Some((separator, member)))
                }
                None => (text, None),
            };
            // Some releases take 0 for every job.
            let number = parse_number(job).filter(|&number| number > 0)?;
            Some(Self { number, member })
        };
        parse_id().ok_or(if text.contains('.') {
            JobIdError::HasStep
        } else {
            JobIdError::Malformed
        })
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.number)?;
        self.member
            .map_or(Ok(()), |(separator, index)| write!(f, "{separator}{index}"))
    }
}

/// Whether each row, by its database index, was started by a requeue.
type RequeuedRows = HashMap<u64, bool>;

/// sacct has `Restarts` from Slurm 24.11 on. Before that, a requeue shows only in the delay
/// that Slurm puts between the new row's submission and its eligibility.
pub(super) fn query_requeued_rows(slurm: &Slurm, id: JobId) -> RequeuedRows {
    let (options, mut requeued_rows) = ([format!("--jobs={id}")], RequeuedRows::new());
    let mut query = |fields: &[&str], is_requeued: fn(&[&str]) -> bool| {
        slurm.stream_job_fields(&options, fields, |row| {
            requeued_rows.extend(row[0].parse().map(|index| (index, is_requeued(row))));
        })
    };
    // Without an answer, only the rows' states decide.
    let _ = query(&["DBIndex", "Restarts"], |row| row[1] != "0")
        .or_else(|_| query(&["DBIndex", "Submit", "Eligible"], |row| row[1] != row[2]));
    requeued_rows
}

/// Whether `next` is a requeue of `previous`, and not a new job that got the same ID.
fn is_requeue(previous: &Run, next: &Run, is_requeued: &impl Fn(u64) -> bool) -> bool {
    let (Some(end), next) = (previous.end(), next.first_row()) else {
        return false;
    };
    let is_remembered = next.submit.duration_since(end) <= MAX_REQUEUE_DELAY;
    is_remembered && (previous.row.may_requeue() || is_requeued(next.db_index))
}

impl JobId {
    /// The runs of the newest job with this ID, by task or component and then oldest first.
    /// sacct returns more: a component's siblings, and older jobs from before the IDs wrapped or
    /// the controller lost its state. `is_requeued` is asked about a row's database index.
    pub(super) fn select_runs(
        self,
        mut rows: Vec<JobRow>,
        is_requeued: impl Fn(u64) -> bool,
    ) -> Vec<Run> {
        let (id, number) = (self.to_string(), self.number.to_string());
        let pending_tasks = format!("{number}_[");
        rows.retain(|row| match self.member {
            Some((separator, _)) => {
                row.id == id || separator == '_' && row.id.starts_with(&pending_tasks)
            }
            None => row.raw_id == self.number || row.id.split(['_', '+']).next() == Some(&number),
        });
        rows.sort_by_key(|row| (row.submit, !row.is_resized(), row.db_index));
        let owner = rows.last().map(|row| row.user.clone());
        rows.retain(|row| Some(&row.user) == owner.as_ref());

        let mut assembler = RunAssembler::default();
        let mut runs: Vec<Run> = rows
            .into_iter()
            .filter_map(|row| assembler.push(row))
            .collect();
        runs.extend(assembler.into_unfinished_runs());
        runs.sort_by_key(|run| (run.row.raw_id, run.row.submit));

        // The runs of one job share their first submission, as all tasks of an array do.
        let mut first_submits: Vec<_> = runs.iter().map(|run| run.first_row().submit).collect();
        for index in 1..runs.len() {
            let (previous, next) = (&runs[index - 1], &runs[index]);
            if previous.row.raw_id == next.row.raw_id && is_requeue(previous, next, &is_requeued) {
                first_submits[index] = first_submits[index - 1];
            }
        }
        let leaders = runs.iter().zip(&first_submits);
        let leaders = leaders.filter(|(run, _)| run.row.raw_id == self.number);
        let mut newest_submits = HashMap::new();
        for (run, &submit) in runs.iter().zip(&first_submits) {
            newest_submits.insert(run.row.raw_id, submit);
        }
        let newest_leader_submit = leaders.map(|(_, &submit)| submit).max();
        let mut first_submits = first_submits.into_iter();
        runs.retain(|run| {
            let submit = first_submits.next();
            let is_older_job = run.end().is_some() && run.end() < newest_leader_submit;
            submit == newest_submits.get(&run.row.raw_id).copied() && !is_older_job
        });
        runs.sort_by_cached_key(|run| {
            let member = run.row.id.parse::<Self>().map(|id| id.member);
            (member.is_err(), member.ok(), run.row.submit)
        });
        runs
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::tests::build_row;

    fn select_starts(rows: &[(&str, u32, i64, &str)], requeued_start: u64) -> Vec<u64> {
        let to_row = |&(id, raw_id, start, state): &(&str, u32, i64, &str)| JobRow {
            id: id.into(),
            raw_id,
            state: state.into(),
            ..build_row(start, start + 60, 1, "")
        };
        let rows = rows.iter().map(to_row).collect();
        let runs = "7"
            .parse::<JobId>()
            .unwrap()
            .select_runs(rows, |index| index == requeued_start);
        runs.iter().map(|run| run.row.db_index).collect()
    }

    #[test]
    fn only_the_three_forms_are_ids() {
        for valid in ["123", "123_0", "123+1"] {
            assert_eq!(valid.parse::<JobId>().unwrap().to_string(), valid);
        }
        for invalid in [
            "",
            "0",
            "+1",
            "1,2",
            "1_",
            "1_+2",
            "1_[1-2]",
            "４",
            "4294967295",
        ] {
            assert_eq!(invalid.parse::<JobId>(), Err(JobIdError::Malformed));
        }
        assert_eq!("1.0".parse::<JobId>(), Err(JobIdError::HasStep));
    }

    #[test]
    fn a_reused_id_selects_the_newest_job_and_all_of_its_runs() {
        let rows = [
            ("7", 7, 100, "COMPLETED"),
            ("7", 7, 200, "REQUEUED"),
            ("7", 7, 300, "FAILED"),
            ("7", 7, 400, "COMPLETED"),
        ];
        assert_eq!(select_starts(&rows, 400), [200, 300, 400]);
        assert_eq!(select_starts(&rows, 0), [400]);
    }

    #[test]
    fn a_reused_id_drops_the_tasks_of_an_older_array() {
        let rows = [
            ("7_0", 8, 100, "COMPLETED"),
            ("7_1", 7, 101, "COMPLETED"),
            ("7", 7, 400, "COMPLETED"),
        ];
        assert_eq!(select_starts(&rows, 0), [400]);
    }

    #[test]
    fn tasks_are_in_numeric_order() {
        let rows = [
            ("7_10", 7, 100, "COMPLETED"),
            ("7_2", 8, 101, "COMPLETED"),
            ("7_1", 9, 102, "COMPLETED"),
        ];
        assert_eq!(select_starts(&rows, 0), [102, 101, 100]);
    }
}
