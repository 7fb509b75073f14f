//! Reads what can be read of the `[[defaults]]` rules of a file with errors. On a machine without a
//! last valid copy, dropping an invalid rule would let its jobs run without their profile.

use gpupower_profiles::Catalog;
use gpupower_profiles::source::{Source, normalize_key};
use serde::Deserialize;
use toml::de::{DeTable, DeValue, ValueDeserializer};

use crate::selection::may_be_required;

/// The least similarity at which an unknown key is treated as a misspelling of a known one.
const MIN_SIMILARITY: f64 = 0.7;

const LIST_KEYS: [&str; 4] = ["partitions", "accounts", "qos", "users"];
const OTHER_KEYS: [&str; 3] = ["profile", "fixed", "exempt"];

/// No profile can have this name, so a job under the rule is rejected.
const UNREADABLE_PROFILE: &str = "(unreadable)";

pub(crate) fn find_similar_key(
    key: &str,
    known_keys: impl IntoIterator<Item = &'static str>,
) -> Option<&'static str> {
    let key: String = normalize_key(key).chars().take(80).collect();
    let score = |known: &str| strsim::normalized_damerau_levenshtein(&key, known);
    let scored = known_keys.into_iter().map(|known| (score(known), known));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (best.0 >= MIN_SIMILARITY).then_some(best.1)
}

/// Accepts Slurm's comma-separated lists and typographic quotes.
fn read_names(value: &DeValue) -> Option<Vec<String>> {
    let texts: Vec<&str> = match value.as_array() {
        Some(items) => (items.iter().map(|item| item.get_ref().as_str())).collect::<Option<_>>()?,
        None => vec![value.as_str()?],
    };
    let is_separator = |c: char| c.is_whitespace() || ",\"'“”‘’[]".contains(c);
    let names = texts.iter().flat_map(|text| text.split(is_separator));
    let names: Vec<_> = names
        .filter(|name| !name.is_empty())
        .map(str::to_owned)
        .collect();
    let is_intact = |name: &String| !name.contains(char::REPLACEMENT_CHARACTER);
    (!names.is_empty() && names.iter().all(is_intact)).then_some(names)
}

/// A list that cannot be read is left out, so the rule matches more jobs. `None` for a rule that
/// may be an exemption, which must not grow. The second result says whether it matches more jobs.
fn repair_rule(entry: &DeTable) -> Option<(toml::Table, bool)> {
    let mut is_widened = false;
    let mut rule = toml::Table::from_iter([("profile".into(), UNREADABLE_PROFILE.into())]);
    for (key, value) in entry {
        let (known_keys, value) = (LIST_KEYS.into_iter().chain(OTHER_KEYS), value.get_ref());
        let Some(key) = find_similar_key(key.get_ref(), known_keys) else {
            continue;
        };
        let is_set = value.as_bool() != Some(false);
        let repaired: Option<toml::Value> = match key {
            "exempt" if is_set => return None,
            "fixed" | "exempt" => Some(is_set.into()),
            "profile" => read_names(value).map(|names| names.join(" ").into()),
            _ => read_names(value).map(Into::into),
        };
        is_widened |= repaired.is_none() && LIST_KEYS.contains(&key);
        rule.extend(repaired.map(|value| (key.to_owned(), value)));
    }
    Some((rule, is_widened))
}

/// `valid_rules`, and among them in the file's order the invalid rules of `source` that are fixed
/// or whose profile may be required.
pub(crate) fn repair_rules(
    source: &Source,
    catalog: &Catalog,
    valid_rules: &[toml::Value],
) -> Vec<toml::Value> {
    let text = source.text.replace('\u{a0}', " ");
    let root = DeTable::parse_recoverable(&text).0.into_inner();
    let is_rule_key = |key: &str| find_similar_key(key, ["defaults"]).is_some();
    let values = root.iter().filter(|(key, _)| is_rule_key(key.get_ref()));
    let mut entries = Vec::from_iter(values.flat_map(|(_, value)| {
        (value.get_ref().as_array()).map_or(std::slice::from_ref(value), |all| all)
    }));
    entries.sort_by_key(|entry| entry.span().start);
    let mut valid_rules = valid_rules.iter().peekable();
    let (mut rules, mut last_rules) = (Vec::new(), Vec::new());
    for entry in entries {
        let value = toml::Value::deserialize(ValueDeserializer::from(entry.clone())).ok();
        if let Some(rule) = valid_rules.next_if(|&rule| Some(rule) == value.as_ref()) {
            rules.push(rule.clone());
        } else if let Some((rule, is_widened)) = entry.get_ref().as_table().and_then(repair_rule) {
            let is_required =
                may_be_required(catalog, rule["profile"].as_str().unwrap_or_default());
            let is_fixed = rule.get("fixed") == Some(&true.into());
            if is_required || is_fixed && !is_widened {
                rules.push(rule.into());
            } else if is_fixed {
                // It must not take the jobs of a later rule, whose profile may be required.
                last_rules.push(rule.into());
            }
        }
    }
    rules
        .into_iter()
        .chain(valid_rules.cloned())
        .chain(last_rules)
        .collect()
}
