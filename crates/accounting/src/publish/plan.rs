//! The edits that store a run's total. Nothing here runs a command.

use gpupower_config::Config;
use gpupower_slurm::{CommentField, JobEdit, Release, Row, Run, parse_tres_count};

use super::target::{WriteTarget, list_usable_fields};
use crate::record::{Record, RunDetail, find_run_index};
use crate::stored::get_row_record;

/// From this release sacctmgr can set a job's energy TRES.
const ENERGY_TRES_RELEASE: Release = Release(25, 11);

/// The field that gets the total with its detail, if `target` is the run's own row.
pub(super) fn find_detail_field(
    target: &WriteTarget,
    run: Run,
    config: &Config,
) -> Option<CommentField> {
    let field = list_usable_fields(config).find(|&field| target.is_free(field));
    field.filter(|_| target.main_row.index == run.last().index)
}

/// Whether the run's row has every node that has been published, so that the transaction log
/// need not be read.
pub(super) fn is_row_authoritative(run: Run, detail_field: Option<CommentField>) -> bool {
    detail_field.is_some_and(|field| {
        let text = run.last().comment(field);
        let has_detail = Record::is_in(text) && find_run_index(text) == Some(run.first().index);
        let is_unwritten = text.is_empty() && get_row_record(run.last()).is_none();
        field.is_trusted() && (has_detail || is_unwritten)
    })
}

/// Writes the total with its detail to `detail_field`, and the total alone to the record's field
/// and over any older text of gpupower's.
pub(super) fn plan_total(
    target: &WriteTarget,
    detail_field: CommentField,
    (total, detail): (&Record, &RunDetail),
    config: &Config,
    release: Release,
) -> JobEdit {
    let row = target.main_row;
    let needs_total = |field: CommentField| {
        let is_stale =
            !row.comment(field).is_empty() && list_usable_fields(config).any(|f| f == field);
        target.is_free(field) && (field == config.record_field || is_stale)
    };
    let select_text = |field: CommentField| match field == detail_field {
        true => Some((field.name(), detail.format_comment(total))),
        false => needs_total(field).then(|| (field.name(), total.to_string())),
    };
    let is_enabled = config.consumed_energy && release >= ENERGY_TRES_RELEASE;
    JobEdit {
        energy_tres: total
            .energy_j
            .filter(|_| is_enabled && is_energy_tres_free(row)),
        ..target.build_edit(
            CommentField::ALL
                .into_iter()
                .filter_map(select_text)
                .collect(),
        )
    }
}

/// False if another plugin has filled ConsumedEnergy.
fn is_energy_tres_free(row: &Row) -> bool {
    // Slurm stores "no value" as a number just under 2^64.
    let present =
        parse_tres_count(&row.tres, "energy").filter(|joules| (1..1 << 63).contains(joules));
    present.is_none() || present == get_row_record(row).and_then(|record| record.energy_j)
}

/// Writes `detail` to an empty field of `target`, and clears the field again.
pub(super) fn plan_log_entry(
    target: &WriteTarget,
    detail: &RunDetail,
    config: &Config,
) -> Option<Vec<JobEdit>> {
    let field = target.find_empty_field(config)?;
    let texts = [detail.format_log_entry(), String::new()];
    Some(
        texts
            .map(|text| target.build_edit(vec![(field, text)]))
            .into(),
    )
}

/// Clears the run's text from a later run's row. It gets there if a requeue adds that row
/// between a query and a write, or if the publisher dies within the two edits of a log entry.
pub(super) fn plan_cleanup(target: &WriteTarget, run: Run) -> Option<JobEdit> {
    let row = Some(target.main_row).filter(|row| row.index != run.last().index)?;
    let is_misplaced = |text: &&String| find_run_index(text) == Some(run.first().index);
    let misplaced = row.comments.iter().find(is_misplaced)?;
    let is_copy =
        |text: &str| text == misplaced || Record::is_in(text) && misplaced.starts_with(text);
    let fields = CommentField::ALL
        .into_iter()
        .filter(|&field| is_copy(row.comment(field)));
    Some(target.build_edit(fields.map(|field| (field.name(), String::new())).collect()))
}

#[cfg(test)]
mod tests {
    use gpupower_slurm::split_runs;

    use super::*;
    use crate::stored::read_row_detail;

    fn build_row(id: &str, raw_id: u32, index: u64, comments: [&str; 3]) -> Row {
        Row {
            id: id.into(),
            raw_id,
            index,
            node_list: "n1".into(),
            comments: comments.map(str::to_owned),
            ..Row::default()
        }
    }

    #[test]
    fn an_id_that_selects_another_jobs_row_is_not_used() {
        for (own_id, other_id, is_usable) in [
            ("7", "7_1", false),
            ("7_2", "7_2", false),
            ("7_2", "7_21", true),
        ] {
            let rows = [
                build_row(own_id, 7, 1, [""; 3]),
                build_row(other_id, 8, 2, [""; 3]),
            ];
            let target = WriteTarget::resolve(&rows, split_runs(&rows).next().unwrap());
            assert_eq!(target.is_some(), is_usable, "{own_id} and {other_id}");
        }
    }

    #[test]
    fn a_total_on_a_later_runs_row_is_cleared_and_other_text_stays() {
        let total = "gpupower/1 profile=none gpus=1 nodes=1/1 status=ok";
        let comment = format!("{total} detail=1 node=index:0,ms:5");
        let rows = [
            build_row("7", 7, 1, [""; 3]),
            build_row("7", 7, 2, [total, &comment, "mine"]),
        ];
        let (earlier, later) = (
            split_runs(&rows).next().unwrap(),
            split_runs(&rows).nth(1).unwrap(),
        );
        let target = WriteTarget::resolve(&rows, earlier).unwrap();
        let expected = vec![
            ("AdminComment", String::new()),
            ("SystemComment", String::new()),
        ];
        assert_eq!(
            plan_cleanup(&target, earlier),
            Some(target.build_edit(expected))
        );
        assert_eq!(read_row_detail(later).node_count(), 0);
    }
}
