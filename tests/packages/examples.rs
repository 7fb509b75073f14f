//! The shipped example files and their man page keep up with the schema.

use gpupower_config::Config;
use gpupower_profiles::Catalog;

const SETTINGS: &str = include_str!("../../packaging/gpupower.toml");
const PROFILES: &str = include_str!("../../packaging/profiles.toml");
const MAN_PAGE: &str = include_str!("../../packaging/gpupower.toml.5");

fn uncomment_settings(text: &str) -> String {
    let settings = text.lines().filter_map(|line| line.strip_prefix('#'));
    settings
        .filter(|line| !line.starts_with(' '))
        .map(|line| format!("{line}\n"))
        .collect()
}

#[test]
fn the_examples_set_nothing_and_parse_once_uncommented() {
    for text in [SETTINGS, PROFILES] {
        assert!(
            text.lines()
                .all(|line| line.is_empty() || line.starts_with('#'))
        );
    }
    let catalog = Catalog::from_text(&uncomment_settings(PROFILES)).unwrap();
    assert!(catalog.errors().next().is_none() && catalog.get("night").is_ok());
    let settings = Config::from_text(&uncomment_settings(SETTINGS)).unwrap();
    assert!(settings.has_windows() && settings.find_reference_errors(&catalog).next().is_none());
}

#[test]
fn the_values_shown_as_defaults_are_the_defaults() {
    let paragraphs = SETTINGS
        .split("\n\n")
        .filter(|text| !text.starts_with("# Example"));
    let shown = Config::from_text(&paragraphs.map(uncomment_settings).collect::<String>()).unwrap();
    let without_source = |settings: Config| {
        format!("{settings:?}")
            .split(" source:")
            .next()
            .map(str::to_owned)
    };
    assert_eq!(without_source(shown), without_source(Config::default()));
}

#[test]
fn every_key_is_in_an_example_and_in_the_man_page() {
    // The message for a key that resembles none lists them all.
    let tables = [
        "",
        "[[defaults]]",
        "[[windows]]",
        "[bmc]",
        "[admission]",
        "[ramp]",
        "[report]",
    ];
    let settings = tables.map(|table| Config::from_text(&format!("{table}\nqqq = 1")).unwrap_err());
    let catalog = Catalog::from_text("profiles.p.qqq = 1").unwrap();
    let profile = catalog.errors().next().unwrap();
    let lists = settings.iter().map(|error| (error, SETTINGS));
    for (error, example) in lists.chain([(profile, PROFILES)]) {
        let contains_word = |text: &str, key| {
            text.split(|c: char| !c.is_alphanumeric() && c != '_')
                .any(|word| word == key)
        };
        for key in error
            .message
            .split_once("keys here: ")
            .unwrap()
            .1
            .split(", ")
        {
            // Of two keys that exclude each other, one is shown in a sentence.
            let is_in_sentence = example.contains(&format!(" {key} = "));
            assert!(
                contains_word(&uncomment_settings(example), key) || is_in_sentence,
                "no example of {key}"
            );
            assert!(contains_word(MAN_PAGE, key), "{key} is not in the man page");
        }
    }
}
