//! Nodes whose wall clocks are wrong. The soak benchmark includes this module too.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use gpupower_sandbox::{ClusterSpec, write_file};

const SOURCE: &str = include_str!("collector_clock.c");
const INSTALLED_LIBRARY: &str = "/usr/lib/clock-skew.so";

/// Shifts each named node's clock by its number of seconds, as gpupower's hook sees it.
pub fn skew_node_clocks(mut spec: ClusterSpec, skews: &[(&str, i32)]) -> ClusterSpec {
    let program = env::current_exe().expect("this program's path");
    let library = program.with_extension("clock.so");
    // The sandbox has no compiler, but it sees the directory of this program.
    if !Path::new("/run/gpupower-sandbox").exists() {
        let source = library.with_extension("c");
        fs::write(&source, SOURCE).expect("the source file");
        let mut command = Command::new("cc");
        command
            .args(["-shared", "-fPIC", "-o"])
            .args([&library, &source]);
        assert!(command.status().expect("cc").success(), "{command:?}");
    }
    for (node, seconds) in skews {
        spec = spec.file(
            &format!("/etc/clock-skew/{node}"),
            &seconds.to_string(),
            0o644,
        );
    }
    spec.before_start(move || {
        fs::copy(&library, INSTALLED_LIBRARY).expect("the compiled library");
        write_file("/etc/ld.so.preload", INSTALLED_LIBRARY, 0o644);
    })
}
