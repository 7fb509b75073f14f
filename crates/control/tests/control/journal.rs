//! A journal that cannot be read or written.

use std::fs;

use gpupower_control::ConvergeTrigger;
use insta::assert_snapshot;

use crate::fixture::*;

#[test]
fn entry_with_a_renamed_key_is_neither_empty_nor_deleted() {
    for key in [
        "claims",
        "limit",
        "ours",
        "baseline",
        "gpu_clock",
        "held_until",
        "counter",
    ] {
        let gpu = TestGpu::new();
        gpu.add_claim(build_claim(&[build_limit(400)]));
        let json = fs::read_to_string(gpu.get_journal_path()).unwrap();
        let renamed = json.replace(&format!("\"{key}\":"), "\"renamed\":");
        assert_ne!(renamed, json, "{key}");
        fs::write(gpu.get_journal_path(), &renamed).unwrap();

        let text = gpu.remove_last_claim();
        let expected = "failure: its journal is unreadable and the power limit 400 W differs";
        assert!(text.starts_with(expected), "{key}: {text}");
        assert!(gpu.load_entry().is_changed(), "{key}");
        assert_eq!(fs::read_to_string(gpu.get_journal_path()).unwrap(), renamed);
    }
}

#[test]
fn accepting_a_lost_baseline_removes_locks_and_keeps_a_copy() {
    let gpu = TestGpu::new();
    gpu.add_claim(build_claim(&[build_limit(400), build_lock(1410)]));
    fs::write(gpu.get_journal_path(), "corrupt").unwrap();
    assert_snapshot!(gpu.converge(ConvergeTrigger::Accept, |_| {}), @r"
    GPU clock = unlocked
    memory clock = unlocked
    ");
    assert!(!gpu.load_entry().is_changed());
    let copy = gpu.get_journal_path().with_extension("unreadable");
    assert_eq!(fs::read_to_string(copy).unwrap(), "corrupt");
}

#[test]
fn declared_baseline_replaces_a_lost_one() {
    let mut gpu = TestGpu::new();
    gpu.policy.declared.set_value(build_limit(650));
    gpu.add_claim(build_claim(&[build_limit(400)]));
    fs::write(gpu.get_journal_path(), "corrupt").unwrap();
    assert_snapshot!(gpu.remove_last_claim(), @r"
    power limit = 650 W
    GPU clock = unlocked
    memory clock = unlocked
    ");
}

#[test]
fn nothing_is_written_without_the_journal() {
    let gpu = TestGpu::new();
    // A directory in place of the temporary file makes the first save fail.
    fs::create_dir_all(gpu.get_journal_path().with_extension("draft")).unwrap();
    let text = gpu.add_claim(build_claim(&[build_limit(400), build_lock(1410)]));
    assert!(
        text.starts_with("failure: cannot write the journal"),
        "{text}"
    );
}
