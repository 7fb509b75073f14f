//! Tables, JSON and marked mistakes. Printing returns errors, where `println!` would panic.

use std::fmt::Display;
use std::io::{self, Write};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use comfy_table::{CellAlignment, Table, presets};
use gpupower_profiles::ConfigError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Table,
    Json,
    Csv,
    Html,
}

pub fn print(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

pub fn print_json(value: &impl serde::Serialize) -> io::Result<()> {
    print(serde_json::to_string_pretty(value)?)
}

/// Users' text cannot move the cursor or start a line.
pub fn replace_control_characters(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

/// A heading that starts with `>` is for a column of numbers, set to the right.
pub fn format_table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING);
    table.set_header(
        headings
            .iter()
            .map(|heading| heading.trim_start_matches('>')),
    );
    for row in rows {
        table.add_row(row.iter().map(|cell| replace_control_characters(cell)));
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

/// A table cell: unknown is a dash, never zero.
pub fn format_cell(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// The error with its source line, and a marker under its column.
pub fn render_config_error(error: &ConfigError) -> String {
    let Some(span) = error.span.clone() else {
        return format!("error: {error}");
    };
    let snippet = Snippet::source(&*error.text)
        .path(error.path.to_string_lossy())
        .annotation(AnnotationKind::Primary.span(span));
    Renderer::plain().render(&[Level::ERROR.primary_title(&error.message).element(snippet)])
}
