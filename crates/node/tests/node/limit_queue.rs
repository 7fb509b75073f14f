//! The order of queued limit actions and those that reach the node directly.

use gpupower_base::time::get_current_time;
use gpupower_node::limit::{LimitAction, apply_pending_limits, perform_limit_action};
use gpupower_node::site::SiteLimit;
use jiff::ToSpan;
use serde_json::{Value, json};

use crate::fixture::{TestNode, run_on_test_node};

fn build_set(name: &str, percent: f64) -> Value {
    let request = json!({"name": name, "value": {"Percent": percent}, "is_total": false});
    json!({"set": {"request": request, "is_dry_run": false}})
}

fn build_clear(name: Option<&str>) -> Value {
    json!({"clear": {"name": name, "skips_ramp": false, "is_dry_run": false}})
}

fn add_issue_time(mut action: Value, minutes_from_now: i64) -> Value {
    action["issued"] = json!(get_current_time() + minutes_from_now.minutes());
    action
}

fn write_queue(test: &TestNode, actions: &[Value]) {
    let row = format!("test-node\u{1f}gpupower-pending={}\u{1e}\n", json!(actions));
    test.write_file("sinfo.output", &row);
}

fn perform_action(test: &TestNode, action: Value) {
    let action: LimitAction = serde_json::from_value(action).unwrap();
    let report = perform_limit_action(&test.open_node(), &action).unwrap();
    assert!(report.confirmed, "{:?}", report.failures);
}

fn list_limits(test: &TestNode) -> Vec<String> {
    let limits = SiteLimit::load_all(&test.store).unwrap().into_iter();
    let lines = limits.map(|limit| format!("{} {}", limit.name, limit.value));
    lines.collect()
}

/// The first action has no issue time, and the second is from a host whose clock is ahead.
#[test]
fn queue_is_applied_before_a_direct_action_whatever_the_clocks() {
    run_on_test_node(|test| {
        perform_action(test, build_set("old", 90.0));
        let queued_set = add_issue_time(build_set("grid", 80.0), 4);
        write_queue(test, &[build_clear(None), queued_set]);
        perform_action(test, build_set("grid", 50.0));
        assert_eq!(
            test.read_node_updates(),
            "update NodeName=test-node Comment=\n"
        );
        assert_eq!(list_limits(test), ["grid 50% per GPU"]);
    });
}

#[test]
fn actions_without_slurmctld_are_ordered_with_the_queue_by_issue_time() {
    run_on_test_node(|test| {
        perform_action(test, build_set("old", 90.0));
        test.break_command("sinfo");
        perform_action(test, build_set("grid", 50.0));
        perform_action(test, build_set("heat", 60.0));
        perform_action(test, build_clear(Some("night")));
        test.take_writes();
        let queue = [
            build_clear(None),
            add_issue_time(build_set("grid", 80.0), -10),
            add_issue_time(build_set("night", 40.0), -10),
            add_issue_time(build_set("heat", 70.0), 10),
        ];
        write_queue(test, &queue);
        apply_pending_limits(&test.open_node()).unwrap();
        assert_eq!(list_limits(test), ["grid 50% per GPU", "heat 70% per GPU"]);
        assert_eq!(test.take_writes(), "");

        // What is queued after a check is later, even from a host whose clock is behind.
        write_queue(test, &[add_issue_time(build_clear(None), -4)]);
        apply_pending_limits(&test.open_node()).unwrap();
        assert_eq!(list_limits(test), [""; 0]);
    });
}
