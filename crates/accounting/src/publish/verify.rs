//! Executing writes, and checking in the transaction log what they did.
//!
//! A write holds no lock while it is decided, so another write can come between the query and it.
//! The log has both, in order.

use gpupower_base::process::CommandError;
use gpupower_slurm::{FieldWrite, JobEdit, Row, Run, is_storable_text};

use super::database::Database;
use super::target::{WriteTarget, is_replaceable};
use crate::record::RunDetail;

pub(super) struct PlannedWrite<'a> {
    pub run: Run<'a>,
    pub target: WriteTarget<'a>,
    /// The first one has `detail`.
    pub edits: Vec<JobEdit>,
    pub detail: RunDetail,
}

impl PlannedWrite<'_> {
    /// Slurm 22.05 converts the text to lower case.
    fn find_transaction(&self, log: &[FieldWrite]) -> Option<u64> {
        let (field, text) = self
            .edits
            .first()?
            .texts
            .iter()
            .max_by_key(|(_, text)| text.len())?;
        let is_own = |write: &&FieldWrite| {
            (write.row_index, write.field) == (self.target.main_row.index, *field)
                && write.text.eq_ignore_ascii_case(text)
        };
        log.iter().rfind(is_own).map(|write| write.transaction_id)
    }

    /// The texts of other tools that the write has replaced, where nobody has written since.
    fn list_replaced_texts(
        &self,
        log: &[FieldWrite],
        transaction_id: u64,
    ) -> Vec<(&'static str, String)> {
        let find_replaced = |&(field, _): &(&'static str, String)| {
            let key = (self.target.main_row.index, field);
            let writes = log
                .iter()
                .filter(|write| (write.row_index, write.field) == key);
            let (earlier, later): (Vec<_>, Vec<_>) =
                writes.partition(|w| w.transaction_id < transaction_id);
            let replaced = earlier
                .last()
                .filter(|write| !is_replaceable(&write.text))?;
            let is_current = later.iter().all(|write| is_replaceable(&write.text));
            is_current.then(|| (field, replaced.text.clone()))
        };
        let texts = self.edits.iter().take(1).flat_map(|edit| &edit.texts);
        texts.filter_map(find_replaced).collect()
    }

    /// Whether another collector has written nodes that `detail` lacks.
    fn has_lost_update(&self, log: &[FieldWrite]) -> bool {
        if self.detail.is_complete() {
            return false;
        }
        let mut union = self.detail.clone();
        log.iter().for_each(|write| union.merge_text(&write.text));
        union.node_count() > self.detail.node_count()
    }
}

/// Returns, for each write, whether it is committed and needs no correction.
pub(super) fn execute_writes(
    database: &Database,
    writes: &[PlannedWrite],
) -> Result<Vec<bool>, CommandError> {
    let get_end = |write: &PlannedWrite| write.run.end().or(write.run.last().start);
    let Some(since) = writes.iter().filter_map(get_end).max() else {
        return Ok(vec![false; writes.len()]);
    };
    let edits: Vec<JobEdit> = writes
        .iter()
        .flat_map(|write| write.edits.clone())
        .collect();
    let failure = match database.modify_jobs(&edits) {
        Err(error) if error.timed_out => return Err(error),
        result => result.err(),
    };
    let rows: Vec<&Row> = writes.iter().map(|write| write.target.main_row).collect();
    // A short time range is much cheaper for slurmdbd, and suffices unless its clock is behind.
    let mut log = database.list_writes(&rows, since - 1, false)?;
    if writes
        .iter()
        .any(|write| write.find_transaction(&log).is_none())
    {
        log = database.list_writes(&rows, since, true)?;
    }
    let verify_write = |write: &PlannedWrite| {
        let job = write.run.first().raw_id;
        let Some(transaction_id) = write.find_transaction(&log) else {
            let cause = failure
                .as_ref()
                .map_or("it selected another row".to_owned(), ToString::to_string);
            log::warn!("job {job}: its record was not written: {cause}");
            return Ok(false);
        };
        let replaced_texts = write.list_replaced_texts(&log, transaction_id);
        if replaced_texts.is_empty() {
            return Ok(!write.has_lost_update(&log));
        }
        log::warn!("job {job}: restoring concurrently written comments {replaced_texts:?}");
        if replaced_texts
            .iter()
            .all(|(_, text)| is_storable_text(text))
        {
            database.modify_jobs(&[write.target.build_edit(replaced_texts)])?;
        }
        Ok(false)
    };
    writes.iter().map(verify_write).collect()
}
