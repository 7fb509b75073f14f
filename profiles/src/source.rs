//! Reads a TOML file and locates errors in it.

use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use gpupower_base::text::{quote_text, suggest_choice};
use gpupower_base::trust;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::error::ConfigError;

const MAX_FILE_SIZE: u64 = 4 << 20;
const ENCODING_ERROR: &str = "the line is not valid UTF-8";

#[derive(Clone, Debug)]
pub struct Source {
    pub path: PathBuf,
    pub text: Arc<str>,
    /// Computed for the first error, so that locating many errors takes linear time.
    newline_offsets: Arc<OnceLock<Vec<usize>>>,
}

impl Source {
    pub fn new(path: impl Into<PathBuf>, text: &str) -> Self {
        Self {
            path: path.into(),
            text: text.into(),
            newline_offsets: Arc::default(),
        }
    }

    /// With `is_optional`, a missing file reads as empty.
    pub fn read(path: &Path, is_optional: bool) -> Result<Self, ConfigError> {
        let empty = || Self::new(path, "");
        let message = match trust::read_trusted_file(path, MAX_FILE_SIZE + 1) {
            Ok(content) if content.len() as u64 > MAX_FILE_SIZE => {
                "the file is over the limit of 4 MiB".to_owned()
            }
            // An invalid byte is then an error of its key alone, and none in a comment.
            Ok(content) => return Ok(Self::new(path, &String::from_utf8_lossy(&content))),
            Err(error) if is_optional && error.kind() == ErrorKind::NotFound => return Ok(empty()),
            Err(error) => error.to_string(),
        };
        Err(empty().create_error(None, message))
    }

    pub fn find_line_number(&self, offset: usize) -> usize {
        let newline_offsets = self.newline_offsets.get_or_init(|| {
            let newlines = self.text.match_indices('\n');
            newlines.map(|(offset, _)| offset).collect()
        });
        newline_offsets.partition_point(|&newline| newline < offset) + 1
    }

    pub fn create_error(&self, span: Option<Range<usize>>, message: impl ToString) -> ConfigError {
        ConfigError {
            path: self.path.clone(),
            text: self.text.clone(),
            line: span.as_ref().map(|span| self.find_line_number(span.start)),
            span,
            message: message.to_string(),
        }
    }

    pub fn parse_table(&self) -> Result<Spanned<DeTable<'_>>, ConfigError> {
        DeTable::parse(&self.text).map_err(|error| self.convert_syntax_error(&error, 0))
    }

    /// `offset` is where the parsed text starts in the file.
    pub(crate) fn convert_syntax_error(
        &self,
        error: &toml::de::Error,
        offset: usize,
    ) -> ConfigError {
        let span = (error.span()).map(|span| span.start + offset..span.end + offset);
        let mut error = self.create_error(span, error.message().replace('\n', "; "));
        // Text pasted from a web page or an email looks correct in an editor.
        let is_lookalike = |c: &char| !c.is_ascii() && (c.is_whitespace() || "“”‘’".contains(*c));
        let line = error.get_excerpt().map_or("", |(line, _)| line);
        if line.contains(char::REPLACEMENT_CHARACTER) {
            error.message += &format!("; {ENCODING_ERROR}");
        } else if let Some(code) = line.chars().find(is_lookalike).map(u32::from) {
            error.message += &format!("; the line has U+{code:04X} for a plain space or quote");
        } else if let Some(hint) = suggest_value_syntax(line) {
            error.message = hint;
        }
        error
    }

    /// Lower-cases the keys of `table` and its subtables, and replaces `-` by `_`. With
    /// `keys_are_names`, the keys of `table` itself are profile or model names and stay as they are.
    /// It fails for text that was not valid UTF-8.
    pub fn normalize_keys(
        &self,
        table: &mut DeTable<'_>,
        keys_are_names: bool,
    ) -> Result<(), ConfigError> {
        let needs_change = |key: &str| key.contains(|c: char| c.is_ascii_uppercase() || c == '-');
        if !keys_are_names && table.keys().any(|key| needs_change(key.get_ref())) {
            for (mut key, value) in std::mem::take(table) {
                *key.get_mut() = normalize_key(key.get_ref()).into();
                if table.insert(key.clone(), value).is_some() {
                    let message = format!("key {} is given twice", quote_text(key.get_ref()));
                    return Err(self.create_error(Some(key.span()), message));
                }
            }
        }
        for (key, value) in table.iter_mut() {
            let contains_names = !keys_are_names && key.get_ref() == "models";
            if key.get_ref().contains(char::REPLACEMENT_CHARACTER) || has_invalid_bytes(value) {
                return Err(self.create_error(Some(key.span()), ENCODING_ERROR));
            }
            match value.get_mut() {
                DeValue::Table(subtable) => self.normalize_keys(subtable, contains_names)?,
                DeValue::Array(items) => {
                    for item in items.iter_mut() {
                        if let DeValue::Table(subtable) = item.get_mut() {
                            self.normalize_keys(subtable, false)?;
                        }
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Rewords serde's message, which is the only form in which `toml` reports the cause.
    pub fn convert_decode_error(&self, error: &toml::de::Error) -> ConfigError {
        let message = match error.message().strip_prefix("unknown field ") {
            // serde lists the key, then the known keys, each in backticks.
            Some(list) => {
                let mut keys = list.split('`').skip(1).step_by(2);
                describe_unknown_key(keys.next().unwrap_or_default(), &keys.collect::<Vec<_>>())
            }
            None if is_quoted_scalar(error.message()) => {
                "this value is a number or true or false, without quotes".to_owned()
            }
            None => error.message().replace('\n', "; "),
        };
        self.create_error(error.span(), message)
    }
}

fn has_invalid_bytes(value: &Spanned<DeValue>) -> bool {
    match value.get_ref() {
        DeValue::String(text) => text.contains(char::REPLACEMENT_CHARACTER),
        DeValue::Array(items) => items.iter().any(has_invalid_bytes),
        _ => false,
    }
}

pub fn normalize_key(key: &str) -> String {
    key.to_ascii_lowercase().replace('-', "_")
}

/// Explains the two most common syntax errors in a value, which the parser describes obscurely.
fn suggest_value_syntax(line: &str) -> Option<String> {
    let value = line.split('#').next()?.split_once('=')?.1.trim();
    let is_numeric = |c: char| c.is_ascii_digit() || c == '.' || c == ',';
    let is_bare = |c: char| c.is_ascii_alphanumeric() || " %-_./:".contains(c);
    let is_valid = || DeValue::parse(value).is_ok();
    if value.chars().all(is_numeric) && value.trim_matches(',').contains(',') {
        Some(format!(
            "{value} has a comma; write a decimal point, and no thousands separator"
        ))
    } else if !value.is_empty() && value.chars().all(is_bare) && !is_valid() {
        Some(format!(
            "{value} is not a number, true or false; text needs quotes, as in \"{value}\""
        ))
    } else {
        None
    }
}

fn is_quoted_scalar(message: &str) -> bool {
    let scalar_types = ["u32", "usize", "f64", "a boolean"];
    message.starts_with("invalid type: string")
        && scalar_types.iter().any(|name| message.ends_with(name))
}

pub(crate) fn describe_unknown_key(key: &str, known_keys: &[&str]) -> String {
    let suggestion = suggest_choice(key, known_keys.iter().copied());
    let key = quote_text(key);
    if suggestion.is_empty() {
        format!("unknown key {key}; keys here: {}", known_keys.join(", "))
    } else {
        format!("unknown key {key}{suggestion}")
    }
}
