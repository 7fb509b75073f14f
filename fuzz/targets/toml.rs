//! gpupower.toml and profiles.toml, and the recovery from errors in them.
#![no_main]

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{env, fs, process};

use gpupower_config::Config;
use gpupower_profiles::source::Source;
use gpupower_profiles::{Catalog, ConfigPath, KnownBoard, resolve_profile};

const VALID_SETTINGS: &str = "[[defaults]]\nprofile = 'cap'\nfixed = true\n";
const VALID_PROFILES: &str = "[profiles.cap]\npower_limit = '60%'\n";

/// Holds the two files and their last valid copies.
static DIRECTORY: LazyLock<PathBuf> = LazyLock::new(|| {
    let directory = env::temp_dir().join(format!("gpupower-fuzz-{}", process::id()));
    fs::create_dir_all(&directory).unwrap();
    let config = load_files(&directory, VALID_SETTINGS, VALID_PROFILES);
    assert_eq!(config.errors(), []);
    config.save_last_valid().unwrap();
    directory
});

fn load_files(directory: &Path, settings: &str, profiles: &str) -> Config {
    let path = ConfigPath(Some(directory.join("gpupower.toml")));
    fs::write(path.settings(), settings).unwrap();
    fs::write(path.profiles(), profiles).unwrap();
    Config::load_with_copies(&path, &[directory])
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    for (settings, profiles) in [(text, VALID_PROFILES), (VALID_SETTINGS, text)] {
        let config = load_files(&DIRECTORY, settings, profiles);
        // With a valid copy, no input suspends enforcement or leaves a rule without its profile.
        assert_eq!(config.enforcement_error(), None);
        assert_eq!(config.find_reference_errors(config.catalog()).next(), None);
        // A marker is drawn under the span.
        for error in config.errors().iter().filter(|error| error.span.is_some()) {
            let (line, span) = error.get_excerpt().unwrap();
            assert!(line.get(span).is_some());
        }
    }
    let source = Source::new("profiles.toml", text);
    let catalog = Catalog::from_source(&source);
    let board = KnownBoard::ALL[text.len() % KnownBoard::ALL.len()].get_capabilities();
    for profile in catalog.profiles().filter(|profile| !profile.built_in) {
        let expected = resolve_profile(profile, &Default::default(), &board);
        let filtered = Catalog::from_source_filtered(&source, &[&profile.name]).get(&profile.name);
        if let Ok(filtered) = filtered {
            assert_eq!(resolve_profile(&filtered, &Default::default(), &board), expected);
        }
    }
});
