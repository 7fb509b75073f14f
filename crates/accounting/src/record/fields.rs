//! Lists of keys and values: `a=1 b=2` in a comment, and `a:1,b:2` inside one of its values.

use std::fmt::{self, Display, Write};
use std::str::FromStr;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("text does not start with {0}")]
    Prefix(&'static str),
    #[error("key {0} is missing")]
    Missing(&'static str),
    #[error("key {0} has an invalid value")]
    Invalid(&'static str),
}

/// The characters that pass unchanged through sacctmgr, its SQL and sacct.
pub fn is_safe_char(character: char) -> bool {
    character.is_ascii_alphanumeric() || " ._=/+,:-".contains(character)
}

/// Replaces each character that could end a value or a comment with `_`.
pub(super) fn sanitize_name(name: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    name.chars()
        .map(|c| if is_allowed(c) { c } else { '_' })
        .collect()
}

/// The text after `prefix`, which must be a whole word in any letter case.
pub(super) fn strip_prefix<'a>(text: &'a str, prefix: &str) -> Option<&'a str> {
    let (head, rest) = text.trim_start().split_at_checked(prefix.len())?;
    let is_whole_word = rest.is_empty() || rest.starts_with(' ');
    (is_whole_word && head.eq_ignore_ascii_case(prefix)).then_some(rest)
}

pub(super) struct FieldWriter {
    text: String,
    separator: char,
    assignment: char,
}

impl FieldWriter {
    pub fn new_comment(prefix: &str) -> Self {
        Self {
            text: prefix.to_owned(),
            separator: ' ',
            assignment: '=',
        }
    }

    pub fn new_nested() -> Self {
        Self {
            text: String::new(),
            separator: ',',
            assignment: ':',
        }
    }

    pub fn write_value(&mut self, key: &str, value: impl Display) -> &mut Self {
        if !self.text.is_empty() {
            self.text.push(self.separator);
        }
        let _ = write!(self.text, "{key}{}{value}", self.assignment);
        self
    }

    pub fn write_optional(&mut self, key: &str, value: Option<impl Display>) -> &mut Self {
        match value {
            Some(value) => self.write_value(key, value),
            None => self,
        }
    }

    /// The counterpart of [`FieldReader::read_or_default`].
    pub fn write_unless_default<T>(&mut self, key: &str, value: T) -> &mut Self
    where
        T: Display + Default + PartialEq,
    {
        self.write_optional(key, (value != T::default()).then_some(value))
    }

    pub fn write_name(&mut self, key: &str, name: Option<&str>) -> &mut Self {
        self.write_optional(key, name.map(sanitize_name))
    }
}

impl Display for FieldWriter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Ignores letter case and unknown keys.
pub(super) struct FieldReader<'a>(pub Vec<(&'a str, &'a str)>);

/// The `key=value` words of a comment.
pub(super) fn split_pairs(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.split_ascii_whitespace()
        .filter_map(|pair| pair.split_once('='))
}

impl<'a> FieldReader<'a> {
    pub fn parse_nested(text: &'a str) -> Self {
        let pairs = text.split(',').filter_map(|pair| pair.split_once(':'));
        Self(pairs.collect())
    }

    fn list_values(&self, key: &'static str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |pair| pair.0.eq_ignore_ascii_case(key))
            .map(|pair| pair.1)
    }

    pub fn get_text(&self, key: &'static str) -> Option<&'a str> {
        self.list_values(key).next()
    }

    pub fn read_optional<T: FromStr>(&self, key: &'static str) -> Result<Option<T>, FormatError> {
        let value = self.get_text(key).map(str::parse).transpose();
        value.map_err(|_| FormatError::Invalid(key))
    }

    pub fn read_required<T: FromStr>(&self, key: &'static str) -> Result<T, FormatError> {
        self.read_optional(key)?.ok_or(FormatError::Missing(key))
    }

    pub fn read_or_default<T>(&self, key: &'static str) -> Result<T, FormatError>
    where
        T: FromStr + Default,
    {
        Ok(self.read_optional(key)?.unwrap_or_default())
    }

    /// Every value of a key that can repeat.
    pub fn read_repeated<T>(&self, key: &'static str) -> Result<Vec<T>, FormatError>
    where
        T: FromStr<Err = FormatError>,
    {
        self.list_values(key).map(str::parse).collect()
    }

    pub fn read_name(&self, key: &'static str) -> Option<String> {
        self.get_text(key).map(sanitize_name)
    }

    pub fn read_required_name(&self, key: &'static str) -> Result<String, FormatError> {
        self.read_name(key).ok_or(FormatError::Missing(key))
    }
}

/// Parses `1/2`.
pub(super) fn parse_pair<T: FromStr>(text: &str) -> Option<(T, T)> {
    let (first, second) = text.split_once('/')?;
    Some((first.parse().ok()?, second.parse().ok()?))
}
