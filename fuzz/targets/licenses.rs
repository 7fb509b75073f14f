//! A job's license list and CPU list, one on each line.
#![no_main]

use gpupower_slurm::{JobEnv, count_licenses};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (licenses, cpus) = text.split_once('\n').unwrap_or((text, ""));
    let count = count_licenses(licenses, "w");
    assert!(i32::try_from(count).is_ok());
    assert!(count == 0 || licenses.contains('w') && !licenses.contains('|'));
    let env = JobEnv {
        node: "n3".to_owned(),
        nodes: Some(3),
        node_list: Some("n[1-3]".to_owned()),
        cpus_per_node: Some(cpus.to_owned()),
        ..JobEnv::default()
    };
    assert!(!env.holds_whole_node(None));
    assert!(env.holds_whole_node(Some(16)) >= env.holds_whole_node(Some(32)));
});
