//! The JSON of a state file. A file is read whole or not at all.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// The version of every file in the state directory.
pub const FORMAT: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error("format {0} is not {FORMAT}; the file may be from a later release of gpupower")]
    UnsupportedFormat(Value),
    #[error("unknown key {0}; the file may be from a later release of gpupower")]
    UnknownKey(String),
}

#[derive(Serialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

pub fn encode_state(content: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned {
        format: FORMAT,
        content,
    })
    .expect("state is plain data")
}

/// Decodes the keys that `T` has and ignores the others.
pub fn decode_partial_state<T: DeserializeOwned>(json: &[u8]) -> Result<T, FormatError> {
    Ok(T::deserialize(parse_content(json)?)?)
}

/// Fails on a key that `T` would drop: a renamed key must not read as an absent value.
pub fn decode_state<T: Serialize + DeserializeOwned>(json: &[u8]) -> Result<T, FormatError> {
    let stored = parse_content(json)?;
    let content = T::deserialize(&stored)?;
    match find_dropped_key(&stored, &serde_json::to_value(&content)?) {
        Some(key) => Err(FormatError::UnknownKey(key.to_owned())),
        None => Ok(content),
    }
}

fn parse_content(json: &[u8]) -> Result<Value, FormatError> {
    let mut keys: Map<String, Value> = serde_json::from_slice(json.trim_ascii_end())?;
    match keys.remove("format").unwrap_or_default() {
        format if format == FORMAT => Ok(keys.into()),
        format => Err(FormatError::UnsupportedFormat(format)),
    }
}

/// A key whose value is null holds no data, so dropping it loses none.
fn find_dropped_key<'a>(stored: &'a Value, decoded: &Value) -> Option<&'a str> {
    match (stored, decoded) {
        (Value::Object(stored), Value::Object(decoded)) => {
            stored
                .iter()
                .find_map(|(key, value)| match decoded.get(key) {
                    Some(decoded) => find_dropped_key(value, decoded),
                    None => (!value.is_null()).then_some(key.as_str()),
                })
        }
        (Value::Array(stored), Value::Array(decoded)) => stored
            .iter()
            .zip(decoded)
            .find_map(|(stored, decoded)| find_dropped_key(stored, decoded)),
        _ => None,
    }
}
