//! Builds a configuration from a gpupower.toml with errors. Each top-level key with an error takes
//! its value from the last valid copy, and the other keys apply as written.

use std::collections::BTreeMap;

use gpupower_profiles::source::{Source, normalize_key};
use gpupower_profiles::{Catalog, ConfigError, SectionError};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeArray, DeString, DeTable, DeValue, ValueDeserializer};

use crate::config::{Config, Mode};
use crate::recover_rules::{find_similar_key, repair_rules};

/// The effect of an error in a key that has no last valid value.
#[derive(Clone, Copy, PartialEq)]
enum Impact {
    /// Changing a GPU could be unintended or impossible to undo, so the node only measures.
    Enforcement,
    /// A restriction may be missing, so jobs get their default and cannot choose.
    Rules,
    /// The valid entries or the key's default apply.
    Policy,
    /// The key's default applies, and does not affect which settings a GPU gets.
    None,
}

const KEYS: &[(&str, Impact)] = &[
    ("mode", Impact::Enforcement),
    ("state_dir", Impact::Enforcement),
    ("nvml_library", Impact::Enforcement),
    ("baseline", Impact::Enforcement),
    ("defaults", Impact::Rules),
    ("allow_user_values", Impact::Policy),
    ("windows", Impact::Policy),
    ("timezone", Impact::Policy),
    ("admission", Impact::Policy),
    ("ramp", Impact::None),
    ("slurm_bin_dir", Impact::None),
    ("deadline", Impact::None),
    ("record_field", Impact::None),
    ("spare_fields", Impact::None),
    ("consumed_energy", Impact::None),
    ("node_energy_sources", Impact::None),
    ("job_summary", Impact::None),
    ("spool_max_parts", Impact::None),
    ("report", Impact::None),
    ("bmc", Impact::None),
];

/// Arrays of tables, whose entries are validated one by one.
const ARRAY_KEYS: [&str; 2] = ["defaults", "windows"];

/// For each top-level key, the keys that show it among the lines of another table. Lines become
/// part of the preceding table when their header is lost, or when they are appended to the file.
const DISTINCTIVE_KEYS: [(&str, &[&str]); 5] = [
    ("mode", &["mode"]),
    ("defaults", &["profile", "fixed", "exempt"]),
    ("windows", &["to"]),
    (
        "baseline",
        &[
            "power_limit",
            "min_gpu_clock",
            "max_gpu_clock",
            "memory_clock",
            "wpps",
        ],
    ),
    ("admission", &["budget", "license"]),
];

/// The top-level keys that have lines in the table with `error`, which is under `key`.
fn list_misplaced_keys(key: Option<&str>, error: &ConfigError) -> Vec<&'static str> {
    let mut line_keys = error.list_section_keys();
    // A window has one of each of these itself.
    if key == Some("windows") {
        for own in ["profile", "budget"] {
            if let Some(index) = line_keys.iter().position(|line_key| line_key == own) {
                line_keys.swap_remove(index);
            }
        }
    }
    let is_present = |keys: &[&str]| line_keys.iter().any(|line_key| keys.contains(&&**line_key));
    let misplaced = DISTINCTIVE_KEYS.into_iter().filter(|row| is_present(row.1));
    misplaced.map(|row| row.0).collect()
}

fn find_intended_key(key: &str) -> Option<&'static str> {
    find_similar_key(key, KEYS.iter().map(|row| row.0))
}

/// A file, separated into its valid values and its errors.
#[derive(Default)]
struct PartialSettings {
    values: toml::Table,
    errors: Vec<ConfigError>,
    /// The first error of each key whose value is missing from `values` or incomplete.
    invalid_keys: BTreeMap<&'static str, ConfigError>,
    /// Keys whose value is complete, but names a profile that has never been valid.
    dangling_keys: Vec<&'static str>,
}

impl PartialSettings {
    fn parse(file: Result<&Source, &ConfigError>, catalogs: &[&Catalog]) -> Self {
        let mut settings = Self::default();
        let mut failures = Vec::new();
        match file {
            Ok(source) => {
                let (text, syntax_errors) = source.remove_invalid_sections();
                for SectionError { keys, error } in syntax_errors {
                    failures.push((keys.first().and_then(|key| find_intended_key(key)), error));
                }
                for (key, value) in DeTable::parse_recoverable(&text).0.into_inner() {
                    let errors = settings.add_key(source, &key, value, catalogs);
                    let intended_key = find_intended_key(key.get_ref());
                    failures.extend(errors.into_iter().map(|error| (intended_key, error)));
                }
            }
            Err(error) => failures.push((None, error.clone())),
        }
        for (key, error) in failures {
            settings.add_error(key, error);
        }
        settings.errors.sort_by_key(ConfigError::line);
        settings
    }

    /// Stores the valid part of `value`, and returns the errors in the rest.
    fn add_key(
        &mut self,
        source: &Source,
        key: &Spanned<DeString>,
        value: Spanned<DeValue>,
        catalogs: &[&Catalog],
    ) -> Vec<ConfigError> {
        let name = normalize_key(key.get_ref());
        if self.values.contains_key(&name) {
            let message = format!("key \"{name}\" is given twice");
            return vec![source.create_error(Some(key.span()), message)];
        }
        let array_key = ARRAY_KEYS.into_iter().find(|&key| key == name);
        let parts = match value.get_ref() {
            DeValue::Array(entries) if array_key.is_some() => {
                let wrap = |entry| DeValue::Array(DeArray::from_iter([entry]));
                let parts = entries.iter().cloned().map(wrap);
                parts.map(|part| Spanned::new(value.span(), part)).collect()
            }
            _ => vec![value],
        };
        let mut errors = Vec::new();
        for part in parts {
            let table = DeTable::from_iter([(key.clone(), part.clone())]);
            let decoded = Config::from_table(source, table).and_then(|config| {
                let value = toml::Value::deserialize(ValueDeserializer::from(part));
                Ok((
                    config,
                    value.map_err(|error| source.convert_decode_error(&error))?,
                ))
            });
            let (config, value) = match decoded {
                Ok(decoded) => decoded,
                Err(error) => {
                    errors.push(error);
                    continue;
                }
            };
            let is_valid =
                |name: &Spanned<String>| catalogs.iter().any(|c| c.is_valid(name.get_ref()));
            if !config.referenced_profiles().all(is_valid) {
                self.dangling_keys.extend(array_key);
            }
            (self.errors).extend(
                catalogs
                    .first()
                    .and_then(|c| config.find_reference_errors(c).next()),
            );
            match (self.values.get_mut(&name), value) {
                (Some(toml::Value::Array(earlier)), toml::Value::Array(next)) => {
                    earlier.extend(next)
                }
                (_, value) => drop(self.values.insert(name.clone(), value)),
            }
        }
        errors
    }

    /// An error outside every known key may hide any key that is absent, or an array's entry.
    fn add_error(&mut self, key: Option<&'static str>, error: ConfigError) {
        let misplaced_keys = list_misplaced_keys(key, &error);
        for &(known, _) in KEYS {
            let may_be_hidden = ARRAY_KEYS.contains(&known) || !self.values.contains_key(known);
            let is_affected = key.map_or(may_be_hidden, |key| key == known);
            if is_affected || misplaced_keys.contains(&known) {
                self.invalid_keys
                    .entry(known)
                    .or_insert_with(|| error.clone());
            }
        }
        self.errors.push(error);
    }
}

/// `catalogs` are the current profiles and then the last valid ones. The second result says
/// whether the configuration is complete enough to become the last valid copy.
pub(crate) fn recover_settings(
    file: Result<&Source, &ConfigError>,
    copy: Option<&Source>,
    catalogs: &[&Catalog],
) -> (Config, bool) {
    let mut current = PartialSettings::parse(file, catalogs);
    // Parsed like the file, since a path in it may have become writable by others.
    let previous = copy.map(|copy| PartialSettings::parse(Ok(copy), &[]));
    let (mut enforcement_error, mut rules_error, mut is_complete) = (None, None, true);
    for &(key, impact) in KEYS {
        let error = current.invalid_keys.remove(key);
        if error.is_none() && !current.dangling_keys.contains(&key) {
            continue;
        }
        if let Some(previous) = previous
            .as_ref()
            .filter(|p| !p.invalid_keys.contains_key(key))
        {
            match previous.values.get(key) {
                Some(value) => current.values.insert(key.to_owned(), value.clone()),
                None => current.values.remove(key),
            };
            continue;
        }
        is_complete &= impact == Impact::None;
        match impact {
            Impact::Enforcement => enforcement_error = enforcement_error.or(error),
            Impact::Rules => rules_error = error,
            _ if key == "allow_user_values" => {
                drop(current.values.insert(key.into(), false.into()))
            }
            _ => {}
        }
    }
    if let (Some(_), Ok(source), Some(catalog)) = (&rules_error, file, catalogs.first()) {
        let valid_rules = current.values.get("defaults").and_then(|v| v.as_array());
        let rules = repair_rules(source, catalog, valid_rules.map_or(&[], |rules| rules));
        current.values.insert("defaults".into(), rules.into());
    }
    let source = Source::new("recovered settings", &current.values.to_string());
    let mut config = Config::from_source(&source).unwrap_or_else(|error| {
        (enforcement_error, is_complete) = (Some(error), false);
        Config::default()
    });
    if config.mode == Mode::Enforce && enforcement_error.is_some() {
        config.mode = Mode::Measure;
        config.load_state.enforcement_error = enforcement_error;
    }
    config.load_state.rules_error = rules_error;
    config.load_state.errors = current.errors;
    (config, is_complete)
}
