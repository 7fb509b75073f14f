//! Writing a run's detail to the transaction log, when its row cannot hold it.

use std::time::Duration;

use gpupower_base::process::CommandError;
use gpupower_slurm::{JobEdit, Row, Run, split_runs};

use super::collection::Collection;
use super::pass::Pass;
use super::plan;
use super::target::WriteTarget;
use crate::record::{NodeRecord, RunDetail};
use crate::stored::get_row_record;

/// The longest wait for another run's collector, before a log entry is written through its row.
const OTHER_COLLECTOR_TIMEOUT: Duration = Duration::from_secs(10);
/// The number of other jobs whose rows are examined for an empty field.
const MAX_CARRIER_COUNT: usize = 16;

impl<'a> Pass<'a> {
    /// Uses the job's own row if it has an empty field, and otherwise another job's.
    pub fn plan_log_entry(
        &self,
        collection: &Collection,
        run: Run<'a>,
        detail: &RunDetail,
    ) -> Result<Option<(WriteTarget<'a>, Vec<JobEdit>)>, CommandError> {
        let plan_through = |target: WriteTarget<'a>| {
            plan::plan_log_entry(&target, detail, self.config).map(|edits| (target, edits))
        };
        if let Some(planned) = WriteTarget::resolve(self.rows, run).and_then(plan_through) {
            let row = planned.0.main_row;
            let is_about_to_be_written = row.index != run.last().index
                && row.end.is_some()
                && get_row_record(row).is_none()
                && !collection.has_waited(OTHER_COLLECTOR_TIMEOUT);
            return Ok((!is_about_to_be_written).then_some(planned));
        }
        let planned = self
            .list_carriers(self.load_carrier_rows()?)
            .find_map(plan_through);
        if planned.is_none() {
            let job = collection.job;
            log::warn!(
                "job {job}: no row of this node has an empty comment field; its record waits"
            );
        }
        Ok(planned)
    }

    /// The finished single-node jobs of this node that have an empty field, newest first. No other
    /// node writes their rows.
    fn list_carriers<'r>(&self, rows: &'r [Row]) -> impl Iterator<Item = WriteTarget<'r>> {
        split_runs(rows).rev().filter_map(|run| {
            let (row, target) = (run.last(), WriteTarget::resolve(rows, run)?);
            let is_usable = run.end().is_some()
                && !run.may_requeue()
                && run.first().node_list == self.local_node
                && self.get_job_rows(row.raw_id).is_empty()
                && target.main_row.index == row.index
                && target.find_empty_field(self.config).is_some();
            is_usable.then_some(target)
        })
    }

    /// The query by node omits some rows that a job ID selects, so a query by ID follows it.
    fn load_carrier_rows(&self) -> Result<&'a [Row], CommandError> {
        if let Some(rows) = self.carrier_rows.get() {
            return Ok(rows);
        }
        let recent_rows = self.database.list_recent_rows(self.local_node)?;
        let carriers = self.list_carriers(&recent_rows).take(MAX_CARRIER_COUNT);
        let jobs: Vec<u32> = carriers.map(|target| target.main_row.raw_id).collect();
        let rows = match jobs.is_empty() {
            true => Vec::new(),
            false => self.database.list_job_rows(&jobs)?,
        };
        Ok(self.carrier_rows.get_or_init(|| rows))
    }

    /// Finishes a write that release 0.1.0 had begun over another tool's comment.
    pub fn restore_saved_comment(&self, collection: &mut Collection) -> Result<(), CommandError> {
        let Some(saved) = &collection.saved_comment else {
            return Ok(());
        };
        let rows = self.get_job_rows(collection.job);
        let run = split_runs(rows).find(|run| run.last().index == saved.row);
        if let Some((run, field)) = run.zip(saved.field.parse().ok())
            && run.last().comment(field).starts_with(NodeRecord::LENT)
        {
            match WriteTarget::resolve(self.rows, run).filter(|t| t.main_row.index == saved.row) {
                Some(target) => {
                    let edit = target.build_edit(vec![(field.name(), saved.text.clone())]);
                    return self.database.modify_jobs(&[edit]);
                }
                None => log::error!(
                    "job {}: cannot address its row to restore {saved:?}",
                    collection.job
                ),
            }
        }
        collection.saved_comment = None;
        Ok(())
    }
}
