//! Every stored format of a released commit is read whole. `fixtures/README.md` lists the files.

mod messages;
mod mutation;
mod state_files;

use std::path::PathBuf;

/// The fixtures that match `pattern`, of every released commit and Slurm release.
#[track_caller]
fn find_fixtures(pattern: &str) -> Vec<PathBuf> {
    let directory = glob::Pattern::escape(env!("CARGO_MANIFEST_DIR"));
    let paths = glob::glob(&format!("{directory}/fixtures/*/*/{pattern}")).unwrap();
    let paths: Vec<_> = paths.map(Result::unwrap).collect();
    assert!(!paths.is_empty(), "no fixture matches {pattern}");
    paths
}
