//! Splits a TOML file at its table headers, so that a syntax error invalidates only the section
//! that contains it, and so that one profile can be read without parsing the others.

use std::iter::once;
use std::ops::Range;

use toml::de::DeTable;

use crate::error::ConfigError;
use crate::source::{Source, normalize_key};

/// A syntax error, with the key path of its section. The path is empty if it cannot be read.
#[derive(Clone, Debug)]
pub struct SectionError {
    pub keys: Vec<String>,
    pub error: ConfigError,
}

const INDENT: [char; 4] = [' ', '\t', '\u{a0}', '\u{feff}'];

fn trim_indent(line: &str) -> &str {
    line.trim_start_matches(INDENT)
}

/// Splits `text` before every line that satisfies `starts_section`.
fn split_before(text: &str, starts_section: impl Fn(&str) -> bool) -> Vec<Range<usize>> {
    let (mut ranges, mut start, mut offset) = (Vec::new(), 0, 0);
    for line in text.split_inclusive('\n') {
        if starts_section(trim_indent(line)) {
            ranges.push(start..offset);
            start = offset;
        }
        offset += line.len();
    }
    ranges.push(start..offset);
    ranges
}

/// The first range holds the keys before the first header, and may be empty.
fn split_at_headers(text: &str) -> Vec<Range<usize>> {
    // Every sbatch runs this, and most lines have no bracket.
    let line_starts = memchr::memchr_iter(b'[', text.as_bytes()).filter_map(|offset| {
        let before = text[..offset].trim_end_matches(INDENT);
        (before.is_empty() || before.ends_with('\n')).then_some(before.len())
    });
    let offsets: Vec<usize> = once(0).chain(line_starts).chain([text.len()]).collect();
    offsets.windows(2).map(|pair| pair[0]..pair[1]).collect()
}

/// The dotted keys at the start of a header or a key-value line, even a malformed one.
fn iterate_keys(section: &str) -> impl Iterator<Item = &str> {
    let is_bare = |c: char| c.is_ascii_alphanumeric() || "_- ".contains(c);
    let mut remainder = Some(trim_indent(section).trim_start_matches('['));
    std::iter::from_fn(move || {
        let text = trim_indent(remainder?);
        let (key, rest) = match text.chars().next()? {
            quote @ ('"' | '\'') => text[1..].split_once(quote)?,
            _ => text.split_at(text.find(|c| !is_bare(c)).unwrap_or(text.len())),
        };
        remainder = trim_indent(rest).strip_prefix('.');
        Some(key.trim_end()).filter(|key| !key.is_empty())
    })
}

impl ConfigError {
    /// The first key of each line, even a malformed one, of the table that has this error.
    /// It is empty for an error before the first header.
    pub fn list_section_keys(&self) -> Vec<String> {
        let span = self.span.clone().unwrap_or_default();
        // An unclosed value has an empty span at its section's end, where the next one starts.
        let offset = span.start.min(span.end.saturating_sub(1));
        let line_end = (self.text.get(offset..).and_then(|text| text.find('\n')))
            .map_or(self.text.len(), |length| offset + length);
        let (before, after) = self.text.split_at(line_end);
        let is_header = |line: &str| trim_indent(line).starts_with('[');
        let Some(earlier_count) = before.lines().rev().position(is_header) else {
            return Vec::new();
        };
        let later = after.lines().take_while(|line| !is_header(line));
        let lines = before.lines().rev().take(earlier_count).chain(later);
        lines
            .filter_map(|line| iterate_keys(line).next().map(normalize_key))
            .collect()
    }
}

impl Source {
    /// Returns the text with every section that has a syntax error replaced by spaces, so that
    /// offsets keep their meaning, and those errors. The returned text is valid TOML.
    pub fn remove_invalid_sections(&self) -> (String, Vec<SectionError>) {
        let mut sections = split_at_headers(&self.text);
        let root = &self.text[sections[0].clone()];
        if DeTable::parse(root).is_err() {
            let starts_key = |line: &str| line.starts_with(char::is_alphabetic);
            sections.splice(..1, split_before(root, starts_key));
        }
        let (mut text, mut errors) = (self.text.to_string(), Vec::new());
        let mut remove = |text: &mut String, section: &Range<usize>, error| {
            let keys = iterate_keys(&self.text[section.clone()]).map(str::to_owned);
            let keys = keys.take(2).collect();
            errors.push(SectionError { keys, error });
            text.replace_range(section.clone(), &" ".repeat(section.len()));
        };
        for section in &sections {
            if let Err(error) = DeTable::parse(&self.text[section.clone()]) {
                let error = self.convert_syntax_error(&error, section.start);
                remove(&mut text, section, error);
            }
        }
        // What remains are conflicts between sections, such as a repeated header.
        let conflicts = DeTable::parse_recoverable(&text).1;
        for conflict in &conflicts {
            let offset = conflict.span().map_or(0, |span| span.start);
            let index = sections.partition_point(|section| section.start <= offset) - 1;
            let error = self.convert_syntax_error(conflict, 0);
            remove(&mut text, &sections[index], error);
        }
        if !conflicts.is_empty()
            && let Err(error) = DeTable::parse(&text)
        {
            let (keys, error) = (Vec::new(), self.convert_syntax_error(&error, 0));
            errors.push(SectionError { keys, error });
            text.clear();
        }
        (text, errors)
    }

    /// The text without the sections `[TABLE.NAME...]` whose `NAME` fails `is_selected`.
    pub(crate) fn select_subtables(&self, is_selected: impl Fn(&str) -> bool) -> Self {
        // A line inside a multi-line string can look like a header.
        let contains = |quotes| memchr::memmem::find(self.text.as_bytes(), quotes).is_some();
        if contains(b"\"\"\"") || contains(b"'''") {
            return self.clone();
        }
        let mut text = String::new();
        for (index, range) in split_at_headers(&self.text).into_iter().enumerate() {
            let section = &self.text[range];
            if index == 0 || iterate_keys(section).nth(1).is_none_or(&is_selected) {
                text += section;
            }
        }
        Self::new(&self.path, &text)
    }
}
