//! Findings in the two TOML files.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use gpupower_check::{Findings, Level, check_files};
use gpupower_profiles::ConfigPath;

/// `LEVEL LINE: MESSAGE` for each warning and error.
fn list_findings(settings: &str, profiles: &str) -> Vec<String> {
    let directory = tempfile::tempdir().unwrap();
    fs::set_permissions(&directory, Permissions::from_mode(0o755)).unwrap();
    let path = ConfigPath(Some(directory.path().join("gpupower.toml")));
    for (file, text) in [(path.settings(), settings), (&path.profiles(), profiles)] {
        fs::write(file, text).unwrap();
        fs::set_permissions(file, Permissions::from_mode(0o644)).unwrap();
    }
    let mut findings = Findings::default();
    check_files(&path, &mut findings);
    findings.0.retain(|finding| finding.level != Level::Ok);
    let format = |f: gpupower_check::Finding| {
        format!("{:?} {}: {}", f.level, f.line.unwrap_or(0), f.message)
    };
    findings.0.into_iter().map(format).collect()
}

#[track_caller]
fn assert_findings(settings: &str, profiles: &str, expected_prefixes: &[&str]) {
    let findings = list_findings(settings, profiles);
    let mut pairs = findings.iter().zip(expected_prefixes);
    let all_match = pairs.all(|(finding, prefix)| finding.starts_with(prefix));
    assert!(
        all_match && findings.len() == expected_prefixes.len(),
        "{findings:#?}"
    );
}

#[test]
fn every_error_in_both_files_is_reported_in_one_run() {
    assert_findings(
        "deadline = 30\n[[defaults]]\nprofile = 'nigth'\n[report]\nprice_per_kwh = 0,18",
        "[profiles.a]\npower_limit = 60%\n[profiles.night]\n[profiles.z]\nrequierd = true",
        &[
            "Error 1: 30 could mean",
            "Error 3: unknown profile \"nigth\"; did you mean \"night\"?",
            "Error 5:",
            "Error 2:",
            "Error 5: unknown key \"requierd\"",
        ],
    );
}

#[test]
fn values_that_cannot_work_are_reported() {
    assert_findings(
        "deadline = '1ms'",
        "",
        &["Error 0: deadline = 1ms is too short"],
    );
    assert_findings(
        "deadline = '3s'",
        "",
        &["Warning 0: deadline = 3s may expire"],
    );
    let window = "\n[[windows]]\nfrom = '17:00'\nto = '20:00'\nlimit = '4.5kW'";
    assert_findings(
        window,
        "",
        &["Error 2: window 17:00-20:00: the limit of 4500 W is for each GPU"],
    );
    assert_findings(&window.replace("4.5kW", "450W"), "", &[]);
    assert_findings(
        "",
        "profiles.p.models.H100.power_limit = '5kW'",
        &["Warning 0: p: the limit of 5000 W"],
    );
}

#[test]
fn a_rule_that_never_applies_is_reported() {
    let assert_rules = |first: &str, second: &str, expected: &[&str]| {
        let rules = format!(
            "defaults = [\n{{ profile = 'auto', {first} }},\n{{ profile = 'auto', {second} }}]"
        );
        assert_findings(&rules, "", expected);
    };
    let second_is_shadowed = ["Warning 3: this rule never applies: the rule on line 2 shadows it"];
    let (wide, narrow) = (
        "partitions = ['a', 'b']",
        "partitions = ['B'], accounts = ['x']",
    );
    assert_rules(wide, narrow, &second_is_shadowed);
    assert_rules(narrow, wide, &[]);
    assert_rules("fixed = false", "fixed = false", &second_is_shadowed);
    assert_rules("fixed = false", narrow, &[]);
    assert_rules(
        "fixed = true",
        &format!("{narrow}, fixed = true"),
        &second_is_shadowed,
    );
    assert_rules(
        narrow,
        "fixed = true",
        &["Warning 2: this rule never applies: the rule on line 3"],
    );
    assert_rules("fixed = true", &format!("{narrow}, exempt = true"), &[]);
    assert_rules("users = ['Bob']", "users = ['bob']", &[]);
    assert_rules(
        wide,
        "qos = []",
        &["Warning 3: this rule never applies: qos is empty"],
    );
    let window = "windows = [{ from = '17:00', to = '20:00', profile = 'auto' }]";
    let settings = format!("{window}\ndefaults = [{{ profile = 'none', fixed = true }}]");
    assert_findings(&settings, "", &["Warning 1: this profile never applies"]);
}
