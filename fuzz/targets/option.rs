//! The value of `--power-profile`, down to the settings for a board.
#![no_main]

use std::sync::LazyLock;

use gpupower_config::Config;
use gpupower_profiles::{KnownBoard, Request, resolve_profile};

static CONFIG: LazyLock<Config> = LazyLock::new(|| Config::from_text("").unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Request::get_label(text);
    let selection = match CONFIG.parse_option(text) {
        Ok(selection) => selection,
        // The message goes to a terminal and a log.
        Err(error) => return assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    };
    let board = KnownBoard::ALL[text.len() % KnownBoard::ALL.len()].get_capabilities();
    let range = board.power_range.unwrap();
    let site = resolve_profile(&selection.profile, &Default::default(), &board).target;
    let target = selection.resolve(&board).target;
    let allowed_limits = range.min..=site.settings.limit.unwrap_or(range.max);
    let settings = target.settings;
    assert!(
        settings
            .limit
            .is_none_or(|limit| allowed_limits.contains(&limit))
    );
    assert!(
        settings
            .gpu_clock
            .is_none_or(|clock| clock.min <= clock.max)
    );
    assert!(
        target
            .max_slowdown
            .is_none_or(|bound| (10..=5000).contains(&bound.0))
    );
});
