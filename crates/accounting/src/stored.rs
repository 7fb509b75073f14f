//! Reading records from a job's row.

use gpupower_slurm::{CommentField, Row, Run, hostlist};

use crate::record::{Record, RunDetail};

/// The record that covers the most nodes among `comments`. After a complete one, none is parsed.
pub fn select_record<'a>(comments: impl IntoIterator<Item = &'a str>) -> Option<Record> {
    let mut best: Option<Record> = None;
    for record in comments.into_iter().flat_map(str::parse::<Record>) {
        if record.is_complete() {
            return Some(record);
        }
        best = best
            .into_iter()
            .chain([record])
            .max_by_key(|record| record.nodes_reported);
    }
    best
}

/// The record in a field that users cannot write.
pub fn get_row_record(row: &Row) -> Option<Record> {
    let trusted = CommentField::ALL
        .into_iter()
        .filter(|field| field.is_trusted());
    select_record(trusted.map(|field| row.comment(field)))
}

/// The detail in the fields of the run's row that users cannot write.
pub fn read_row_detail(run: Run) -> RunDetail {
    let nodes = hostlist::expand(&run.first().node_list).unwrap_or_default();
    let mut detail = RunDetail::new(run.first().index, nodes);
    for field in CommentField::ALL.into_iter().filter(|f| f.is_trusted()) {
        detail.merge_text(run.last().comment(field));
    }
    detail
}
