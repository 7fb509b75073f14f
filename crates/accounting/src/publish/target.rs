//! Which rows a write selects, and which of their fields it may use.

use gpupower_config::Config;
use gpupower_slurm::{CommentField, JobEdit, Row, Run};

use crate::record::{NodeRecord, Record, is_own_text};

const EXTRA_FIELD: &str = "Extra";

pub(super) struct WriteTarget<'a> {
    address: &'a str,
    /// The row that `address` names.
    pub main_row: &'a Row,
    /// `main_row`, and any rows that resizes have left.
    pub rows: Vec<&'a Row>,
}

/// The configured fields, in the order in which they are chosen for the per-node detail.
pub(super) fn list_usable_fields(config: &Config) -> impl Iterator<Item = CommentField> {
    let list_spares = |is_trusted| {
        let spares = config.spare_fields.iter().copied();
        spares.filter(move |field| field.is_trusted() == is_trusted)
    };
    let record_field = [config.record_field];
    list_spares(true)
        .chain(record_field)
        .chain(list_spares(false))
}

/// `field` is a name that sacctmgr knows. `None` if this release of Slurm lacks it.
pub(super) fn get_field_text<'a>(row: &'a Row, field: &str) -> Option<&'a str> {
    match CommentField::ALL.into_iter().find(|f| f.name() == field) {
        Some(field) => Some(row.comment(field)),
        None => row.extra.as_deref(),
    }
}

/// A text with the `lent` prefix has replaced another tool's, which its node has yet to restore.
pub(super) fn is_replaceable(text: &str) -> bool {
    text.is_empty() || is_own_text(text) && !text.starts_with(NodeRecord::LENT)
}

/// Whether sacctmgr would select `row` by `address`. A bare ID selects all members of an array or
/// of a heterogeneous job with that ID.
fn is_selected(row: &Row, address: &str) -> bool {
    let suffix = row.id.strip_prefix(address);
    suffix.is_some_and(|suffix| suffix.is_empty() || suffix.starts_with(['_', '+']))
}

impl<'a> WriteTarget<'a> {
    /// A SLUID selects the run's own row. A job ID selects the job's newest row, which may be a
    /// later run's, and every resized one. `None` if the ID would also select another job's row.
    pub fn resolve(rows: &'a [Row], run: Run<'a>) -> Option<Self> {
        let own_row = run.last();
        if let Some(sluid) = &own_row.sluid {
            return Some(Self {
                address: sluid,
                main_row: own_row,
                rows: vec![own_row],
            });
        }
        let is_same_job = |row: &&Row| row.raw_id == own_row.raw_id;
        let newest = rows.iter().rfind(is_same_job)?;
        let is_reached = |row: &&Row| row.is_resized() || row.index == newest.index;
        let is_ambiguous = rows
            .iter()
            .any(|row| !is_same_job(&row) && is_selected(row, &newest.id));
        // The row of an array's pending tasks has an ID like `7_[1-4]`.
        (!is_ambiguous && !newest.id.contains('[')).then(|| Self {
            address: &newest.id,
            main_row: newest,
            rows: rows.iter().filter(is_same_job).filter(is_reached).collect(),
        })
    }

    pub fn is_free(&self, field: CommentField) -> bool {
        self.rows
            .iter()
            .all(|row| is_replaceable(row.comment(field)))
    }

    /// A field through which a text can reach the transaction log: one that is empty, so that
    /// restoring it repeats nobody's comment there. Slurm and the job's own collector write the
    /// later ones in this order.
    pub fn find_empty_field(&self, config: &Config) -> Option<&'static str> {
        let is_empty = |text: &str| text.is_empty() || is_replaceable(text) && !Record::is_in(text);
        let comments = list_usable_fields(config).map(CommentField::name);
        let mut fields = [EXTRA_FIELD].into_iter().chain(comments);
        fields.find(|field| {
            self.rows
                .iter()
                .all(|row| get_field_text(row, field).is_some_and(is_empty))
        })
    }

    pub fn build_edit(&self, texts: Vec<(&'static str, String)>) -> JobEdit {
        JobEdit {
            address: self.address.to_owned(),
            texts,
            energy_tres: None,
        }
    }
}
