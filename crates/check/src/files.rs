//! gpupower.toml and profiles.toml, without Slurm or a GPU.

use std::time::Duration;

use gpupower_base::Milliwatts;
use gpupower_base::text::format_count;
use gpupower_config::Config;
use gpupower_profiles::{ConfigPath, Power};

use crate::finding::{Findings, Level};
use crate::rules::check_rules;

/// No GPU draws more, so a higher limit was probably meant for a whole node.
pub(crate) const MAX_PLAUSIBLE_LIMIT: Milliwatts = Milliwatts(3_000_000);

/// Initializing NVML and confirming one write can take most of a second.
const MIN_DEADLINE: Duration = Duration::from_secs(1);

/// Without persistence mode, the driver takes seconds to initialize each GPU.
const MIN_ADVISED_DEADLINE: Duration = Duration::from_secs(10);

/// Returns the configuration if gpupower.toml is valid. It never uses a last valid copy.
pub fn check_files(path: &ConfigPath, findings: &mut Findings) -> Option<Config> {
    let recovered = Config::load_with_copies(path, &[]);
    let missing_files = Config::find_missing_files(path);
    let (profiles_path, settings_path) = (path.profiles(), path.settings());
    let (profile_errors, settings_errors): (Vec<_>, Vec<_>) =
        (missing_files.iter().chain(recovered.errors()))
            .partition(|error| error.path == profiles_path);
    if settings_errors.is_empty() {
        let absence = if settings_path.exists() {
            ""
        } else {
            " is absent"
        };
        let (name, mode) = (settings_path.display(), recovered.mode);
        findings.add_ok("settings", format!("{name}{absence}: mode is \"{mode}\""));
    }
    for (topic, errors) in [("settings", settings_errors), ("profiles", profile_errors)] {
        for error in errors {
            findings.add_located(Level::Error, topic, error.clone(), None);
        }
    }
    let catalog = recovered.catalog();
    if catalog.file_error().is_none() {
        let total = format_count(catalog.profiles().count(), "valid profile");
        let site_count = catalog
            .profiles()
            .filter(|profile| !profile.built_in)
            .count();
        findings.add_ok(
            "profiles",
            format!("{total}, {site_count} of them the site's"),
        );
    }
    // Loaded again, because only the unmodified file has the spans for locating a finding.
    let config = Config::load(path).ok()?;
    check_deadline(&config, findings);
    check_limits(&config, findings);
    check_rules(&config, findings);
    Some(config)
}

fn check_deadline(config: &Config, findings: &mut Findings) {
    let (deadline, remedy) = (
        config.deadline(),
        "remove the key, or set it to 10s or more",
    );
    if deadline < MIN_DEADLINE {
        let message = format!("deadline = {deadline:?} is too short to apply or restore a profile");
        findings.add_error("settings", message, remedy);
    } else if deadline < MIN_ADVISED_DEADLINE {
        let message = format!("deadline = {deadline:?} may expire while the driver initializes");
        findings.add_warning("settings", message, remedy);
    }
}

fn check_limits(config: &Config, findings: &mut Findings) {
    const REMEDY: &str = "give the limit for one GPU, or a percentage";
    let describe = |limit: Option<Power>| match limit? {
        Power::Absolute(limit) if limit > MAX_PLAUSIBLE_LIMIT => Some(format!(
            "the limit of {limit} is for each GPU, and no GPU draws that much, so it has no effect"
        )),
        _ => None,
    };
    for window in &config.windows {
        if let Some(message) = describe(window.get_ref().limit) {
            let error = config.create_error(
                window.span(),
                format!("window {}: {message}", window.get_ref()),
            );
            findings.add_located(Level::Error, "windows", error, Some(REMEDY));
        }
    }
    for profile in config.catalog().profiles() {
        let mut patterns = [""].into_iter().chain(profile.model_patterns());
        if let Some(message) =
            patterns.find_map(|name| describe(profile.get_values(name).power_limit))
        {
            findings.add_warning("profiles", format!("{}: {message}", profile.name), REMEDY);
        }
    }
}
