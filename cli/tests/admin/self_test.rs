//! `self-test`.

use nvml_sim::{Fault, NodeSpec, code};

use crate::Node;

#[test]
fn it_tries_each_setting_and_leaves_what_it_found() {
    let node = Node::new(NodeSpec::mixed(&["H100", "B200"]));
    node.sim.edit(0, |gpu| gpu.limit_mw = 600_000);
    node.sim.edit(1, |gpu| gpu.wpps = vec![0]);
    let tests = node.run_json("self-test --change-gpus", 0)["tests"].clone();
    let results = tests.as_array().unwrap().iter().map(|test| &test["result"]);
    let skipped: Vec<_> = results.map(|result| result == "skipped").collect();
    assert_eq!(
        skipped,
        [false, false, true, false, false, false, false, false]
    );
    assert_eq!(tests[0]["detail"], "set 400 W, read 400 W");
    assert_eq!(tests[6]["detail"], "set max-q, read max-q");
    assert_eq!(node.watts(), [600, 1000]);
    assert_eq!(node.sim.gpu(1).wpps, [0]);
    assert!(node.sim.gpus().iter().all(|gpu| gpu.gpu_lock.is_none()));
}

#[test]
fn it_refuses_unless_confirmed_enforcing_and_free() {
    let node = Node::h100(1);
    node.run("self-test")
        .assert_exit_code(2)
        .assert_output_contains("--change-gpus");
    for (keys, cause) in [
        ("mode = 'measure'", "needs mode"),
        (
            "[[windows]]\nfrom='00:00'\nto='24:00'\nlimit='60%'",
            "window",
        ),
    ] {
        node.configure(keys);
        node.run("self-test --change-gpus")
            .assert_exit_code(1)
            .assert_output_contains(cause);
    }
    assert_eq!(node.sim.writes(), []);
}

#[test]
fn a_setter_that_only_claims_success_fails_it() {
    let node = Node::h100(2);
    node.sim
        .inject_fault(0, Fault::fail("SetPowerManagementLimit", code::SUCCESS));
    node.sim
        .inject_fault(1, Fault::fail("SetGpuLockedClocks", code::SUCCESS));
    let test = node.run("self-test --change-gpus");
    test.assert_exit_code(1)
        .assert_output_contains("reads 700 W after setting 450 W");
    test.assert_output_contains("locked at 1170 MHz, read 1980 MHz");
    assert!(node.is_stock());
}

#[test]
fn restore_repairs_a_test_that_was_killed() {
    for call in ["SetPowerManagementLimit", "SetGpuLockedClocks"] {
        let node = Node::new(NodeSpec::new("B200", 2).persistence(false));
        node.sim
            .inject_fault(0, Fault::kill(call).after_effect().times(1));
        assert_eq!(node.run("self-test --change-gpus").code, None);
        assert!(!node.is_stock());
        node.run("status")
            .assert_exit_code(1)
            .assert_output_contains("left over");
        node.run("restore").assert_exit_code(0);
        assert!(node.is_stock() && !node.sim.gpu(0).persistence);
    }
}
