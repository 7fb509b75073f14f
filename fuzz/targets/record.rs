//! A job's total, which its owner can forge where it is kept in the Comment.
#![no_main]

use gpupower_accounting::{Record, is_safe_char};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(record) = text.parse::<Record>() else {
        return;
    };
    let written = record.to_string();
    assert!(written.chars().all(is_safe_char), "{written:?}");
    let again: Record = written.parse().unwrap();
    assert_eq!(
        (again.energy_j, again.status),
        (record.energy_j, record.status)
    );
});
