//! The findings as text.

use annotate_snippets::{AnnotationKind, Renderer, Snippet};
use gpupower_base::text::format_count;
use gpupower_check::{Finding, Findings, GpuMapping, Level};

use crate::output::{self, format_cell, replace_control_characters};

/// The finding with its line of the file. Only that line is passed to the renderer, whose cost
/// grows with the size of its input.
fn format_snippet(finding: &Finding) -> Option<String> {
    let location = finding.location.as_ref()?;
    let (line, span) = location.get_excerpt()?;
    let snippet = Snippet::source(line)
        .line_start(location.line()?)
        .path(location.path.to_string_lossy())
        .annotation(AnnotationKind::Primary.span(span));
    let level = match finding.level {
        Level::Error => annotate_snippets::Level::ERROR,
        _ => annotate_snippets::Level::WARNING,
    };
    let remedy = finding.remedy.as_ref();
    let group = level
        .primary_title(&finding.message)
        .element(snippet)
        .elements(remedy.map(|remedy| annotate_snippets::Level::HELP.message(remedy)));
    Some(Renderer::plain().render(&[group]))
}

fn format_row(finding: &Finding) -> String {
    let level = get_level_name(finding.level);
    let location = finding.location.as_ref().map(ToString::to_string);
    let message = replace_control_characters(location.as_ref().unwrap_or(&finding.message));
    let mut row = format!("{level:<8} {:<12} {message}\n", finding.topic);
    if let Some(remedy) = &finding.remedy {
        row += &format!(
            "{:<21} remedy: {}\n",
            "",
            replace_control_characters(remedy)
        );
    }
    row
}

fn format_mappings(mappings: &[GpuMapping]) -> String {
    let create_row = |mapping: &GpuMapping| {
        let gpu = mapping.gpu.as_ref();
        vec![
            mapping.slurm_id.to_string(),
            format_cell(gpu.map(|gpu| gpu.format_device_path())),
            format_cell(gpu.map(|gpu| gpu.index)),
            format_cell(gpu.map(|gpu| &gpu.uuid)),
            format_cell(gpu.map(|gpu| &gpu.name).or(mapping.skip_reason.as_ref())),
        ]
    };
    let headings = [">SLURM GPU", "DEVICE", ">INDEX", "UUID", "BOARD"];
    output::format_table(&headings, mappings.iter().map(create_row))
}

pub fn format_report(findings: &Findings, mappings: &[GpuMapping]) -> String {
    let (mut snippets, mut rows) = (String::new(), String::new());
    for finding in &findings.0 {
        match format_snippet(finding) {
            Some(snippet) => snippets += &format!("{snippet}\n\n"),
            None => rows += &format_row(finding),
        }
    }
    if !mappings.is_empty() {
        rows += &format!("\n{}\n", format_mappings(mappings));
    }
    let counts = format_counts(|level| findings.count(level));
    format!("{snippets}{rows}\n{counts}")
}

pub fn format_counts(count_findings: impl Fn(Level) -> usize) -> String {
    let errors = format_count(count_findings(Level::Error), "error");
    let warnings = format_count(count_findings(Level::Warning), "warning");
    format!("{errors}, {warnings}")
}

pub fn get_level_name(level: Level) -> &'static str {
    ["ok", "warning", "error"][level as usize]
}
