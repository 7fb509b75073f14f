//! Builds a catalog from a profiles.toml with errors. Each invalid profile takes its last valid
//! definition, and the others apply as written.

use std::collections::BTreeMap;

use gpupower_base::text::fold_name;
use gpupower_profiles::Catalog;
use gpupower_profiles::source::Source;

/// A profile's name as written and its table, by folded name.
type Definitions = BTreeMap<String, (String, toml::Value)>;

fn read_definitions(source: &Source) -> Definitions {
    let root = source.remove_invalid_sections().0.parse::<toml::Table>();
    let tables = root
        .into_iter()
        .flatten()
        .filter_map(|(_, value)| match value {
            toml::Value::Table(profiles) => Some(profiles),
            _ => None,
        });
    let index = |(name, table): (String, _)| (fold_name(&name).collect(), (name, table));
    tables.flatten().map(index).collect()
}

/// A version of profiles.toml.
pub(crate) struct ProfilesFile {
    /// Empty if the file is unreadable.
    pub source: Source,
    pub catalog: Catalog,
}

impl ProfilesFile {
    pub fn parse(source: Source) -> Self {
        let catalog = Catalog::from_source(&source);
        Self { source, catalog }
    }

    /// `referenced` are the profiles that rules select. One that was deleted or disabled keeps its
    /// last valid definition too, so that its rule stays in effect.
    pub fn recover(self, previous: Option<&Self>, referenced: &[&str]) -> Self {
        let mut definitions = match self.catalog.file_error() {
            Some(_) if previous.is_none() => return self,
            Some(_) => Definitions::new(),
            None => read_definitions(&self.source),
        };
        let mut unresolved: BTreeMap<_, _> = self.catalog.invalid_profiles().collect();
        if self.catalog.file_error().is_some() {
            unresolved.clear();
        }
        definitions.retain(|key, _| !unresolved.contains_key(key.as_str()));
        if let Some(previous) = previous {
            let previous_definitions = read_definitions(&previous.source);
            let may_be_hidden =
                self.catalog.has_syntax_error() || self.catalog.file_error().is_some();
            for (key, definition) in &previous_definitions {
                if unresolved.remove(key.as_str()).is_some() || may_be_hidden {
                    definitions.entry(key.clone()).or_insert(definition.clone());
                }
            }
            for name in referenced {
                if !self.catalog.is_valid(name) && previous.catalog.is_valid(name) {
                    let key: String = fold_name(name).collect();
                    unresolved.remove(key.as_str());
                    match previous_definitions.get(&key) {
                        Some(definition) => definitions.insert(key, definition.clone()),
                        None => definitions.remove(&key),
                    };
                }
            }
        }
        let profiles = toml::Table::from_iter(definitions.into_values());
        let text = toml::Table::from_iter([("profiles".to_owned(), profiles.into())]).to_string();
        let mut recovered = Self::parse(Source::new(&self.source.path, &text));
        for (name, error) in unresolved {
            recovered.catalog.invalidate(name, error.clone());
        }
        recovered
    }
}
