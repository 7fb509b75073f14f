//! Loads gpupower.toml and profiles.toml together.

use std::io;
use std::path::Path;
use std::sync::Arc;

use gpupower_profiles::source::Source;
use gpupower_profiles::{Catalog, ConfigError, ConfigPath, Request};

use crate::config::Config;
use crate::last_valid::{LastValidCopy, SYSTEM_DIRECTORIES};
use crate::recover_profiles::ProfilesFile;
use crate::recover_settings::recover_settings;

/// Only the default file may be absent.
fn read_settings(path: &ConfigPath) -> Result<Source, ConfigError> {
    Source::read(path.settings(), path.0.is_none())
}

fn read_profiles(path: &ConfigPath) -> Result<Source, ConfigError> {
    Source::read(&path.profiles(), true)
}

fn parse_profiles(path: &ConfigPath, file: Result<Source, ConfigError>) -> ProfilesFile {
    match file {
        Ok(source) => ProfilesFile::parse(source),
        Err(error) => ProfilesFile {
            source: Source::new(path.profiles(), ""),
            catalog: Catalog::from_file_error(error),
        },
    }
}

impl Config {
    /// Fails on any error in gpupower.toml, and uses no copy. For validation: everything else
    /// calls `load_or_fall_back`, so that an error affects only what depends on it.
    pub fn load(path: &ConfigPath) -> Result<Self, ConfigError> {
        let catalog = parse_profiles(path, read_profiles(path)).catalog;
        Ok(Self::from_source(&read_settings(path)?)?.with_catalog(catalog))
    }

    /// With the built-in profiles.
    pub fn from_text(text: &str) -> Result<Self, ConfigError> {
        let config = Self::from_source(&Source::new("gpupower.toml", text))?;
        Ok(config.with_catalog(Catalog::from_text("")?))
    }

    pub fn with_catalog(mut self, catalog: Catalog) -> Self {
        self.catalog = Arc::new(catalog);
        self
    }

    fn has_valid_references(&self, catalog: &Catalog) -> bool {
        (self.referenced_profiles()).all(|name| catalog.is_valid(name.get_ref()))
    }

    /// Never fails: whatever is invalid or unreadable in either file keeps its last valid value.
    /// The second result is the first of `errors`, for logging.
    pub fn load_or_fall_back(path: &ConfigPath) -> (Self, Option<ConfigError>) {
        let config = Self::load_with_copies(path, &SYSTEM_DIRECTORIES.map(Path::new));
        let error = config.errors().first().cloned();
        (config, error)
    }

    /// `load_or_fall_back`, with the last valid copies in `directories`.
    pub fn load_with_copies(path: &ConfigPath, directories: &[&Path]) -> Self {
        let settings_copy = LastValidCopy::new(path.settings(), directories);
        let profiles_copy = LastValidCopy::new(&path.profiles(), directories);
        let file = read_settings(path).and_then(|file| settings_copy.reject_missing_content(file));
        let profiles = read_profiles(path);
        let profiles = profiles.and_then(|file| profiles_copy.reject_missing_content(file));
        let mut profiles = parse_profiles(path, profiles);
        let profile_errors: Vec<_> = profiles.catalog.errors().cloned().collect();
        let valid_config = (file.as_ref().ok())
            .and_then(|source| Self::from_source(source).ok())
            .filter(|config| config.has_valid_references(&profiles.catalog));
        let needs_copy = valid_config.is_none() || !profile_errors.is_empty();
        let previous = needs_copy.then(|| profiles_copy.read()).flatten();
        let previous = previous.map(ProfilesFile::parse);

        let (mut config, is_complete) = match valid_config {
            Some(config) => (config, true),
            None => {
                let files = [Some(&profiles), previous.as_ref()].into_iter().flatten();
                let catalogs: Vec<_> = files.map(|file| &file.catalog).collect();
                recover_settings(file.as_ref(), settings_copy.read().as_ref(), &catalogs)
            }
        };
        if !profile_errors.is_empty() || !config.has_valid_references(&profiles.catalog) {
            let names = config.referenced_profiles();
            let names: Vec<&str> = names.map(|name| name.get_ref().as_str()).collect();
            profiles = profiles.recover(previous.as_ref(), &names);
        }

        let has_valid_references = config.has_valid_references(&profiles.catalog);
        let state = &mut config.load_state;
        state.errors.extend(profile_errors);
        if let Some(source) = config.source.as_ref().filter(|_| is_complete) {
            (state.valid_texts).push((settings_copy, source.text.clone()));
        }
        if has_valid_references && file.is_ok() && profiles.catalog.file_error().is_none() {
            (state.valid_texts).push((profiles_copy, profiles.source.text));
        }
        config.with_catalog(profiles.catalog)
    }

    /// An error for each file that is missing while this machine holds its last valid content.
    pub fn find_missing_files(path: &ConfigPath) -> Vec<ConfigError> {
        let directories = SYSTEM_DIRECTORIES.map(Path::new);
        let files = [read_settings(path), read_profiles(path)];
        let find_error = |file: Source| {
            let copy = LastValidCopy::new(&file.path, &directories);
            copy.reject_missing_content(file).err()
        };
        files.into_iter().flatten().filter_map(find_error).collect()
    }

    /// For a submission, which reads one profile. If there is no error, it parses only the
    /// profiles that `option` and the rules name, and the catalog lacks the others.
    pub fn load_for_option(path: &ConfigPath, option: &str) -> Self {
        let load_filtered = || {
            let config = Self::from_source(&read_settings(path).ok()?).ok()?;
            let names = config.referenced_profiles();
            let mut names: Vec<&str> = names.map(|name| name.get_ref().as_str()).collect();
            names.push(Request::get_first_item(option));
            let source = read_profiles(path).ok()?;
            let catalog = Catalog::from_source_filtered(&source, &names);
            let is_valid =
                catalog.errors().next().is_none() && config.has_valid_references(&catalog);
            let config = config.with_catalog(catalog);
            (is_valid && config.parse_option(option).is_ok()).then_some(config)
        };
        load_filtered().unwrap_or_else(|| Self::load_or_fall_back(path).0)
    }

    /// Saves what `load_or_fall_back` returned as the last valid copy of both files. It writes only
    /// after a change, and never replaces a copy by an incomplete one, so call it after every load.
    pub fn save_last_valid(&self) -> io::Result<()> {
        let texts = self.load_state.valid_texts.iter();
        let results = texts.map(|(copy, text)| copy.write(text));
        match results.fold(Ok(()), Result::and) {
            // Only root can write the copies, and an unprivileged process changes no GPU.
            Err(_) if !nix::unistd::geteuid().is_root() => Ok(()),
            result => result,
        }
    }
}
