//! The report as CSV. No row holds the total, which a sum over a column would count twice.

use std::io::{self, Write};

use csv::{ErrorKind, Writer, WriterBuilder};
use serde::Serialize;

use super::view::{JobSource, ReportView, format_rfc3339};
use crate::output::replace_control_characters;

/// The last columns, which are the same in every row.
#[derive(Serialize)]
struct ReportColumns {
    period_start: String,
    period_end: String,
    currency: Option<String>,
}

/// A spreadsheet runs a cell that starts like a formula, even in quotes. Where cells are
/// separated by semicolons, one in the text starts a cell too.
fn escape_csv_formula(text: &str) -> String {
    let escape_cell = |cell: &str| {
        let start = cell.trim_start_matches(|c: char| c.is_whitespace() || c == '"');
        let prefix = if start.starts_with(['=', '+', '-', '@']) {
            "'"
        } else {
            ""
        };
        format!("{prefix}{cell}")
    };
    let text = replace_control_characters(text);
    text.split(';')
        .map(escape_cell)
        .collect::<Vec<_>>()
        .join(";")
}

/// Keeps the kind of an I/O error, so that a closed pipe is recognized.
fn to_io_error(error: csv::Error) -> io::Error {
    match error.into_kind() {
        ErrorKind::Io(error) => error,
        other => io::Error::other(format!("cannot write CSV: {other:?}")),
    }
}

/// The header line that serde derives for the structs in `row`.
fn format_field_names(row: impl Serialize) -> io::Result<String> {
    let mut writer = Writer::from_writer(Vec::new());
    writer.serialize(row)?;
    writer.flush()?;
    let text = String::from_utf8_lossy(writer.get_ref());
    Ok(text.lines().next().unwrap_or_default().to_owned())
}

pub fn write_rows(out: &mut impl Write, view: &ReportView, jobs: impl JobSource) -> io::Result<()> {
    let period = &view.query.period;
    let report_columns = ReportColumns {
        period_start: format_rfc3339(period, period.start),
        period_end: format_rfc3339(period, period.end),
        currency: view.currency().map(escape_csv_formula),
    };
    let key_names = view.list_key_headings().join(",").to_lowercase();
    let field_names =
        format_field_names((view.compute_statistics(&view.report.total), &report_columns))?;
    writeln!(out, "{key_names},{field_names}")?;
    let mut writer = WriterBuilder::new().has_headers(false).from_writer(out);
    for row in view.iter_rows(jobs) {
        let row = row?;
        let names: Vec<_> = row
            .names
            .iter()
            .map(|name| escape_csv_formula(name))
            .collect();
        let statistics = view.compute_statistics(&row.totals);
        writer
            .serialize((names, statistics, &report_columns))
            .map_err(to_io_error)?;
    }
    writer.flush()
}

#[cfg(test)]
mod tests {
    use super::escape_csv_formula;

    #[test]
    fn no_cell_starts_a_formula() {
        assert_eq!(escape_csv_formula("=1+1"), "'=1+1");
        assert_eq!(escape_csv_formula(" @x"), "' @x");
        assert_eq!(escape_csv_formula("a;-1"), "a;'-1");
        assert_eq!(escape_csv_formula("a\n=1"), "a\u{fffd}=1");
        assert_eq!(escape_csv_formula("train-7"), "train-7");
    }
}
