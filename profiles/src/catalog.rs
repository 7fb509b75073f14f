//! The built-in profiles and the site's `profiles.toml`, indexed by name.

use std::collections::BTreeMap;

use gpupower_base::text::{fold_name, is_same_name, quote_text, suggest_choice};
use serde::Deserialize;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue, ValueDeserializer};

use crate::config_path::ConfigPath;
use crate::error::ConfigError;
use crate::profile::Profile;
use crate::sections::SectionError;
use crate::source::{Source, describe_unknown_key};

const BUILT_IN: &str = include_str!("../builtin.toml");
const MAX_NAME_LENGTH: usize = 64;
const MAX_CHOICES_SHOWN: usize = 30;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CatalogError {
    #[error("unknown profile {}{suggestion} (choices: {choices})", quote_text(.name))]
    UnknownProfile {
        name: String,
        suggestion: String,
        choices: String,
    },
    #[error("profile {} is invalid: {cause}", quote_text(.name))]
    InvalidProfile {
        name: String,
        cause: Box<ConfigError>,
        /// Its table has `required = true`.
        required: bool,
    },
}

/// An error inside one profile invalidates that profile only.
#[derive(Clone, Debug, Default)]
pub struct Catalog {
    /// By folded name. Disabled profiles are absent.
    entries: BTreeMap<String, Result<Profile, ConfigError>>,
    /// An error that belongs to no single profile, and so invalidates all of them.
    file_error: Option<ConfigError>,
    has_syntax_error: bool,
}

fn to_key(name: &str) -> String {
    fold_name(name).collect()
}

impl Catalog {
    /// Fails only on an error that invalidates all profiles.
    pub fn load(path: &ConfigPath) -> Result<Self, ConfigError> {
        Self::from_source(&Source::read(&path.profiles(), true)?).into_result()
    }

    /// The built-in profiles and those in `text`.
    pub fn from_text(text: &str) -> Result<Self, ConfigError> {
        Self::from_source(&Source::new("profiles.toml", text)).into_result()
    }

    fn into_result(self) -> Result<Self, ConfigError> {
        self.file_error.clone().map_or(Ok(self), Err)
    }

    pub fn from_file_error(error: ConfigError) -> Self {
        Self {
            file_error: Some(error),
            ..Self::default()
        }
    }

    pub fn from_source(site: &Source) -> Self {
        Self::merge(&Source::new("built-in profiles", BUILT_IN), site)
    }

    /// Contains at least the profiles in `names`, and skips parsing the others. The locations of
    /// its errors are not those in the file.
    pub fn from_source_filtered(site: &Source, names: &[&str]) -> Self {
        let is_selected = |name: &str| names.iter().any(|other| is_same_name(name, other));
        let built_in = Source::new("built-in profiles", BUILT_IN);
        let [built_in, site] = [&built_in, site].map(|all| all.select_subtables(is_selected));
        Self::merge(&built_in, &site)
    }

    fn merge(built_in: &Source, site: &Source) -> Self {
        let mut entries = Self::parse(built_in).entries;
        for profile in entries.values_mut().flatten() {
            profile.built_in = true;
        }
        let mut catalog = Self::parse(site);
        for (key, entry) in std::mem::take(&mut catalog.entries) {
            let entry = match (entry, entries.get(&key)) {
                (Ok(profile), Some(Ok(built_in))) => Ok(profile.inherit_from(built_in)),
                (entry, _) => entry,
            };
            entries.insert(key, entry);
        }
        entries.retain(|_, entry| !entry.as_ref().is_ok_and(|profile| profile.disabled));
        Self { entries, ..catalog }
    }

    fn parse(source: &Source) -> Self {
        let mut catalog = Self::default();
        if let Ok(table) = source.parse_table() {
            catalog.file_error = catalog.add_profiles(source, table.into_inner()).err();
            return catalog;
        }
        let (text, syntax_errors) = source.remove_invalid_sections();
        let table = DeTable::parse_recoverable(&text).0.into_inner();
        catalog.file_error = catalog.add_profiles(source, table).err();
        catalog.has_syntax_error = true;
        for SectionError { keys, error } in syntax_errors.into_iter().rev() {
            match &keys[..] {
                [table, name] if is_same_name(table, "profiles") => catalog.invalidate(name, error),
                _ => catalog.file_error = Some(error),
            }
        }
        catalog
    }

    fn add_profiles(&mut self, source: &Source, root: DeTable<'_>) -> Result<(), ConfigError> {
        const HINT: &str = "a profile starts with [profiles.NAME]";
        for (key, value) in root {
            let span = Some(key.span());
            if !is_same_name(key.get_ref(), "profiles") {
                let message = describe_unknown_key(key.get_ref(), &["profiles"]);
                return Err(source.create_error(span, format!("{message}; {HINT}")));
            }
            let DeValue::Table(tables) = value.into_inner() else {
                return Err(source.create_error(span, format!("{HINT}, in single brackets")));
            };
            for (name, table) in tables {
                let key = to_key(name.get_ref());
                let entry = if self.entries.contains_key(&key) {
                    let message = "this profile is given twice: names ignore case, - and _";
                    Err(source.create_error(Some(name.span()), message))
                } else {
                    decode_profile(source, &name, table)
                };
                self.entries.insert(key, entry);
            }
        }
        Ok(())
    }

    pub fn invalidate(&mut self, name: &str, error: ConfigError) {
        self.entries.insert(to_key(name), Err(error));
    }

    pub fn file_error(&self) -> Option<&ConfigError> {
        self.file_error.as_ref()
    }

    /// If so, a malformed header may have hidden a profile.
    pub fn has_syntax_error(&self) -> bool {
        self.has_syntax_error
    }

    /// The valid profiles, sorted by name.
    pub fn profiles(&self) -> impl Iterator<Item = &Profile> {
        let profiles = self.entries.values().flatten();
        profiles.filter(|_| self.file_error.is_none())
    }

    /// The folded name and the error of each invalid profile.
    pub fn invalid_profiles(&self) -> impl Iterator<Item = (&str, &ConfigError)> {
        let entries = self.entries.iter();
        entries.filter_map(|(name, entry)| Some((name.as_str(), entry.as_ref().err()?)))
    }

    pub fn errors(&self) -> impl Iterator<Item = &ConfigError> {
        let profile_errors = self.invalid_profiles().map(|(_, error)| error);
        self.file_error.iter().chain(profile_errors)
    }

    /// Whether a profile, valid or not, has this name.
    pub fn contains(&self, name: &str) -> bool {
        self.entries.contains_key(&to_key(name))
    }

    /// Whether `get` succeeds, without the cost of its error message.
    pub fn is_valid(&self, name: &str) -> bool {
        let entry = self.entries.get(&to_key(name));
        is_same_name(name, Profile::NONE)
            || self.file_error.is_none() && entry.is_some_and(Result::is_ok)
    }

    pub fn get(&self, name: &str) -> Result<Profile, CatalogError> {
        let reject_invalid = |error: &ConfigError| CatalogError::InvalidProfile {
            name: name.to_owned(),
            cause: Box::new(error.clone()),
            required: is_marked_required(&error.text, name),
        };
        match (&self.file_error, self.entries.get(&to_key(name))) {
            _ if is_same_name(name, Profile::NONE) => Ok(Profile::none()),
            (Some(error), _) | (None, Some(Err(error))) => Err(reject_invalid(error)),
            (None, Some(Ok(profile))) => Ok(profile.clone()),
            (None, None) => {
                let mut names: Vec<&str> = self.profiles().map(|p| p.name.as_str()).collect();
                let suggestion = suggest_choice(name, names.iter().copied());
                if names.len() > MAX_CHOICES_SHOWN {
                    names.truncate(MAX_CHOICES_SHOWN);
                    names.push("... (\"list\" shows all)");
                }
                names.push(Profile::NONE);
                Err(CatalogError::UnknownProfile {
                    name: name.to_owned(),
                    suggestion,
                    choices: names.join(", "),
                })
            }
        }
    }
}

/// Reads `required = true` from the table of an invalid profile.
fn is_marked_required(text: &str, name: &str) -> bool {
    let root = DeValue::Table(DeTable::parse_recoverable(text).0.into_inner());
    let mut keys = ["profiles", name, "required"].into_iter();
    let value = keys.try_fold(&root, |value, key| {
        let mut entries = value.as_table()?.iter();
        let entry = entries.find(|entry| is_same_name(entry.0.get_ref(), key))?;
        Some(entry.1.get_ref())
    });
    value.is_some_and(|value| value.as_bool() != Some(false))
}

fn decode_profile(
    source: &Source,
    name: &Spanned<DeString<'_>>,
    mut table: Spanned<DeValue<'_>>,
) -> Result<Profile, ConfigError> {
    let (span, name) = (name.span(), name.get_ref().as_ref());
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
    let is_reserved = is_same_name(name, Profile::NONE) || is_same_name(name, "list");
    if is_reserved || !name.chars().all(is_allowed) || !(1..=MAX_NAME_LENGTH).contains(&name.len())
    {
        let message = format!(
            "a profile name has 1 to {MAX_NAME_LENGTH} letters, digits and ._- and is not none or list"
        );
        return Err(source.create_error(Some(span), message));
    }
    if let DeValue::Table(keys) = table.get_mut() {
        source.normalize_keys(keys, false)?;
    }
    let mut profile = Profile::deserialize(ValueDeserializer::from(table))
        .map_err(|error| source.convert_decode_error(&error))?;
    profile
        .validate(span, false)
        .map_err(|error| source.create_error(Some(error.span()), error.get_ref()))?;
    profile.name = name.to_owned();
    Ok(profile)
}
