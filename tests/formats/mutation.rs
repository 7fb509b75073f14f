//! Comparing JSON values, and changing one key of a value at a time.

use serde_json::{Map, Value};

/// Lists the JSON pointers of the values in `stored` that `rewritten` lacks or has changed.
/// `rewritten` may have additional keys.
pub fn list_lost_values(stored: &Value, rewritten: &Value) -> Vec<String> {
    let is_lost = |pointer: &String| match (stored.pointer(pointer), rewritten.pointer(pointer)) {
        (Some(Value::Object(_)), Some(Value::Object(_))) => false,
        (Some(Value::Array(old)), Some(Value::Array(new))) => old.len() != new.len(),
        (old, new) => old != new,
    };
    list_pointers(stored).into_iter().filter(is_lost).collect()
}

/// The JSON pointers of `value` and of everything in it.
fn list_pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => map.iter().map(|(key, item)| (key.clone(), item)).collect(),
        Value::Array(items) => (0..)
            .map(|index: usize| index.to_string())
            .zip(items)
            .collect(),
        _ => Vec::new(),
    };
    let mut pointers = vec![String::new()];
    for (key, child) in children {
        pointers.extend(
            list_pointers(child)
                .iter()
                .map(|rest| format!("/{key}{rest}")),
        );
    }
    pointers
}

/// A copy of a file with one key changed.
pub struct Mutation {
    pub pointer: String,
    pub content: Value,
}

/// Applies `mutate` to each key of `file` in turn. Keys whose value is null hold no data, and the
/// UUIDs of a total limit's shares are data, so both are left out.
pub fn mutate_each_key(
    file: &Value,
    mutate: impl Fn(&mut Map<String, Value>, &str),
) -> Vec<Mutation> {
    let mutate_at = |pointer: String| {
        let (parent, key) = pointer.rsplit_once('/')?;
        if file.pointer(&pointer)?.is_null() || key.starts_with("GPU-") {
            return None;
        }
        let mut content = file.clone();
        mutate(content.pointer_mut(parent)?.as_object_mut()?, key);
        Some(Mutation { pointer, content })
    };
    list_pointers(file)
        .into_iter()
        .filter_map(mutate_at)
        .collect()
}
