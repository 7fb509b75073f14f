//! The value of `--power-profile`: `NAME[,KEY=VALUE...]`. It is user input wherever it is read.

use std::str::FromStr;

use gpupower_base::text::{is_same_name, quote_text};

use crate::error::ValueError;
use crate::profile::Profile;
use crate::quantity::split_unit;
use crate::values::Values;

const MAX_LENGTH: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    /// `none` if the text names no profile.
    pub name: String,
    /// False for values alone, such as `450W`.
    pub has_name: bool,
    pub values: Values,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the value is over the limit of {MAX_LENGTH} bytes")]
    TooLong,
    #[error("{} does not start with a profile name or a limit like 450W", quote_text(.0))]
    Empty(String),
    #[error("{} is not KEY=VALUE, like power_limit=450W", quote_text(.0))]
    MissingKey(String),
    #[error("{0} has no unit; write {0}W, {0}% or {0}MHz")]
    MissingUnit(String),
    #[error("{} has a comma inside a number; write it like 62.5% or 1200W", quote_text(.0))]
    CommaInNumber(String),
    #[error(transparent)]
    UnknownKey(ValueError),
    #[error("{key}: {cause}")]
    InvalidValue {
        key: &'static str,
        cause: ValueError,
    },
    #[error("{0} is given twice")]
    DuplicateKey(&'static str),
}

/// Returns whether the key already had a value.
type Setter = fn(&mut Values, &str) -> Result<bool, ValueError>;

fn set_value<T: FromStr>(field: &mut Option<T>, text: &str) -> Result<bool, T::Err> {
    Ok(field.replace(text.parse()?).is_some())
}

const SETTERS: [(&str, Setter); 5] = [
    ("power_limit", |v, text| set_value(&mut v.power_limit, text)),
    ("max_gpu_clock", |v, text| {
        set_value(&mut v.max_gpu_clock, text)
    }),
    ("min_gpu_clock", |v, text| {
        set_value(&mut v.min_gpu_clock, text)
    }),
    ("memory_clock", |v, text| {
        set_value(&mut v.memory_clock, text)
    }),
    ("max_slowdown", |v, text| {
        set_value(&mut v.max_slowdown, text)
    }),
];

/// Splits an item into a key and a value. The unit of a bare quantity implies its key.
/// `None` for an item that is neither form.
fn split_item(item: &str) -> Option<Result<(&str, &str), RequestError>> {
    if let Some(pair) = item.split_once('=') {
        return Some(Ok(pair));
    }
    let (number, unit) = split_unit(item);
    match unit.as_str() {
        _ if number.is_empty() => None,
        "" => Some(Err(RequestError::MissingUnit(number.to_owned()))),
        "%" | "w" | "watt" | "watts" | "kw" => Some(Ok(("power_limit", item))),
        "mhz" | "ghz" => Some(Ok(("max_gpu_clock", item))),
        _ => None,
    }
}

impl Request {
    /// The text before the first comma, which is the profile name if there is one.
    pub fn get_first_item(text: &str) -> &str {
        text.split(',').next().unwrap_or_default().trim()
    }

    /// The name to record for a request that was refused, however malformed. `None` for `none`.
    pub fn get_label(text: &str) -> Option<String> {
        let first_item = Self::get_first_item(text);
        let is_none = is_same_name(first_item, Profile::NONE);
        if is_none && text.trim().trim_end_matches(',').trim() == first_item {
            None
        } else if is_none || split_item(first_item).is_some() {
            Some(Profile::CUSTOM.to_owned())
        } else {
            Some(first_item.chars().take(64).collect())
        }
    }

    /// `is_profile_name` lets a site's profile named like a quantity, such as `450W`, keep its
    /// meaning.
    pub fn parse(text: &str, is_profile_name: impl Fn(&str) -> bool) -> Result<Self, RequestError> {
        if text.len() > MAX_LENGTH {
            return Err(RequestError::TooLong);
        }
        let first_item = Self::get_first_item(text);
        if first_item.is_empty() {
            return Err(RequestError::Empty(text.to_owned()));
        }
        let has_name = split_item(first_item).is_none() || is_profile_name(first_item);
        let items = text.split(',').map(str::trim).skip(usize::from(has_name));
        let items: Vec<&str> = items.filter(|item| !item.is_empty()).collect();
        let splits_number = |pair: &[&str]| {
            pair[0].ends_with(|c: char| c.is_ascii_digit())
                && pair[1].starts_with(|c: char| c.is_ascii_digit())
        };
        if items.windows(2).any(splits_number) {
            return Err(RequestError::CommaInNumber(text.to_owned()));
        }
        let mut values = Values::default();
        for item in items {
            let (key, value) =
                split_item(item).ok_or_else(|| RequestError::MissingKey(item.to_owned()))??;
            let setters = SETTERS.map(|row| (row.0, row));
            let (key, set) =
                ValueError::parse_choice("key", key, &setters).map_err(RequestError::UnknownKey)?;
            if set(&mut values, value).map_err(|cause| RequestError::InvalidValue { key, cause })? {
                return Err(RequestError::DuplicateKey(key));
            }
        }
        let name = if has_name { first_item } else { Profile::NONE };
        Ok(Self {
            name: name.to_owned(),
            has_name,
            values,
        })
    }
}

impl FromStr for Request {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<Self, RequestError> {
        Self::parse(text, |_| false)
    }
}
