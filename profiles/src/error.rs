//! Errors in a single value, and errors located in a TOML file.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use gpupower_base::text::{find_choice, quote_text};

/// Why a text is not a valid power, clock, duration or keyword.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ValueError {
    #[error("{} is not {expected}", quote_text(.text))]
    Invalid {
        text: String,
        expected: &'static str,
    },
    #[error("unknown unit in {}; use {units}", quote_text(.text))]
    UnknownUnit { text: String, units: &'static str },
    /// `meanings` names both interpretations, and `first` and `second` spell them.
    #[error("{number} could mean {meanings}; write \"{first}\" or \"{second}\"")]
    MissingUnit {
        number: String,
        meanings: String,
        first: String,
        second: String,
    },
    #[error("{} could mean {meanings}; write it like {example}", quote_text(.text))]
    AmbiguousSeparator {
        text: String,
        meanings: &'static str,
        example: String,
    },
    #[error("{value} is {violation}; is \"{suggestion}\" meant?")]
    Implausible {
        value: String,
        violation: &'static str,
        suggestion: String,
    },
    /// The message lists the choices.
    #[error("{0}")]
    UnknownChoice(String),
}

impl ValueError {
    pub fn invalid(text: &str, expected: &'static str) -> Self {
        let text = text.trim().to_owned();
        Self::Invalid { text, expected }
    }

    /// Looks `text` up in `table`, ignoring letter case. `kind` names the table in the error.
    pub fn parse_choice<T: Copy>(kind: &str, text: &str, table: &[(&str, T)]) -> Result<T, Self> {
        find_choice(kind, text, table).map_err(|error| Self::UnknownChoice(error.to_string()))
    }
}

/// An error in a TOML file, with its location if it has one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigError {
    pub path: PathBuf,
    /// The whole file.
    pub text: Arc<str>,
    /// Byte offsets in `text`.
    pub span: Option<Range<usize>>,
    pub message: String,
    pub(crate) line: Option<usize>,
}

impl ConfigError {
    /// The number of the line where `span` starts, from 1.
    pub fn line(&self) -> Option<usize> {
        self.line
    }

    /// The text of that line, and the part of `span` that lies in it.
    pub fn get_excerpt(&self) -> Option<(&str, Range<usize>)> {
        let span = self.span.as_ref()?;
        let (before, after) = self.text.split_at_checked(span.start)?;
        let start = before.rfind('\n').map_or(0, |index| index + 1);
        let end = span.start + after.find(['\r', '\n']).unwrap_or(after.len());
        let marked = span.start - start..span.end.min(end) - start;
        Some((&self.text[start..end], marked))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let line = self.line.map_or(String::new(), |line| format!(":{line}"));
        write!(f, "{}{line}: {}", self.path.display(), self.message)
    }
}

impl std::error::Error for ConfigError {}
