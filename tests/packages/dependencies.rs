//! Checks the licences of all dependencies, and that the minimum Rust version holds for them.

use std::process::Command;

use serde_json::Value;

/// Permissive licences, all compatible with distribution under Apache-2.0.
const ALLOWED_LICENSES: [&str; 9] = [
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CC0-1.0",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Zlib",
];

/// The workspace's crates and their dependencies on Linux.
fn list_packages() -> Vec<Value> {
    let platform = format!("{}-unknown-linux-gnu", std::env::consts::ARCH);
    let output = Command::new(env!("CARGO"))
        .args([
            "metadata",
            "--format-version=1",
            "--filter-platform",
            &platform,
        ])
        .output()
        .expect("cargo");
    assert!(output.status.success(), "{output:?}");
    let mut metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let packages: Vec<Value> = serde_json::from_value(metadata["packages"].take()).unwrap();
    assert!(packages.iter().any(|package| package["name"] == "serde"));
    packages
}

fn is_allowed(license: &str) -> bool {
    spdx::Expression::parse_mode(license, spdx::ParseMode::LAX).is_ok_and(|expression| {
        expression.evaluate(|required| {
            let id = required.license.id();
            id.is_some_and(|id| ALLOWED_LICENSES.contains(&id.name))
        })
    })
}

fn parse_version(text: &str) -> Vec<u32> {
    let numbers = text.split('.').map(|number| number.parse().unwrap());
    numbers.chain([0]).take(3).collect()
}

#[test]
fn every_dependency_has_an_allowed_license() {
    assert!(is_allowed("GPL-2.0-only OR MIT") && !is_allowed("GPL-2.0-only AND MIT"));
    let rejected: Vec<String> = list_packages()
        .iter()
        .filter(|package| !package["license"].as_str().is_some_and(is_allowed))
        .map(|package| format!("{}: {}", package["name"], package["license"]))
        .collect();
    assert!(rejected.is_empty(), "not allowed: {rejected:#?}");
}

/// clippy's check of the minimum version skips a crate that does not state `rust-version`.
#[test]
fn every_crate_states_the_minimum_rust_version_and_no_dependency_needs_more() {
    let minimum = env!("CARGO_PKG_RUST_VERSION");
    for package in list_packages() {
        let (name, required) = (&package["name"], package["rust_version"].as_str());
        if package["source"].is_null() {
            assert_eq!(required, Some(minimum), "rust-version of {name}");
        } else if let Some(required) = required {
            assert!(
                parse_version(required) <= parse_version(minimum),
                "{name} needs Rust {required}, and Cargo.toml states {minimum}"
            );
        }
    }
}
