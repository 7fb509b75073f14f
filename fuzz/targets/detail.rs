//! The texts of one run, one a line, in any of the stored formats.
#![no_main]

use gpupower_accounting::{Record, RunDetail, find_run_index, is_safe_char};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let run_index = text.lines().find_map(find_run_index).unwrap_or(0);
    let build_detail = || RunDetail::new(run_index, ["n1", "n2", "n3"].map(String::from).into());
    let mut detail = build_detail();
    text.lines().for_each(|line| detail.merge_text(line));
    let total = detail.to_record(None);
    let comment = detail.format_comment(&total);
    assert!(comment.chars().all(is_safe_char), "{comment:?}");
    assert_eq!(comment.parse::<Record>().unwrap().energy_j, total.energy_j);

    let mut reloaded = build_detail();
    reloaded.merge_text(&comment);
    assert_eq!(reloaded.node_count(), detail.node_count());
    assert_eq!(reloaded.to_record(None).energy_j, total.energy_j);
});
