//! `limit` and `restore`.

use nvml_sim::{Action, Calls, Fault, NodeSpec, code};

use crate::Node;

#[test]
fn a_mistaken_value_is_refused_and_changes_nothing() {
    let node = Node::new(NodeSpec::mixed(&["H100", "A100"]));
    node.run("limit set 80%").assert_exit_code(0);
    node.sim.clear_logs();
    for (args, code, cause) in [
        ("60", 2, "60 watts or 60 percent"),
        ("0W", 2, "not a positive number"),
        ("60% --for 5", 2, "seconds or minutes"),
        ("160W", 1, "below the minimum of GPU 0, which is 200 W"),
        ("10%", 1, "10% (70 W) is below the minimum"),
        ("450W", 1, "above the maximum of GPU 1, which is 400 W"),
        ("110%", 1, "over 100%"),
        ("299W --total", 1, "minimums add up to 300 W"),
        ("2kW --total", 1, "maximums, which add up to 1100 W"),
        ("60% --name a/b", 2, "is not a name"),
        ("60% --at 5pm", 2, "is not a time"),
        ("60% --for 1h --until 17:00", 2, "cannot be used with"),
        ("60% --until 2020-01-01", 1, "in the past"),
        ("60% --nodes n[1-", 1, "--nodes:"),
    ] {
        let refusal = node.run(&format!("limit set {args}"));
        refusal.assert_exit_code(code).assert_output_contains(cause);
    }
    let dry = node.run_json("limit set 700W --total --dry-run", 0);
    assert_eq!(dry["gpus"][0]["site_limit_w"], 450.0);
    assert_eq!(dry["gpus"][1]["site_limit_w"], 250.0);
    node.run("limit clear --dry-run").assert_exit_code(0);
    assert_eq!(node.sim.writes(), []);
    assert_eq!(
        node.run_json("limit show", 0)["limit"]["value"],
        "80% per GPU"
    );
}

#[test]
fn a_gpu_that_fails_is_named_and_the_others_are_limited() {
    let node = Node::h100(3);
    node.sim.edit(0, |gpu| gpu.lost = true);
    node.sim
        .inject_fault(1, Fault::fail(Calls::Setters, code::SUCCESS));
    let total = node.run("limit set 1kW --total");
    total
        .assert_exit_code(1)
        .assert_output_contains("a total needs every GPU");
    let set = node.run("limit set 60%");
    set.assert_exit_code(1)
        .assert_output_contains("not confirmed")
        .assert_output_contains("GPU 0: cannot");
    set.assert_output_contains("GPU 1: the power limit reads 700 W after setting 420 W");
    assert_eq!(node.watts(), [700, 700, 420]);
    node.run("limit show")
        .assert_exit_code(1)
        .assert_output_contains("GPU 1: it is at 700 W");

    node.sim.clear_faults();
    node.run("restore")
        .assert_exit_code(0)
        .assert_output_contains("now at limit 420 W");
    assert_eq!(node.watts(), [420; 3]);
}

#[test]
fn with_a_config_error_a_limit_is_kept_and_can_be_set_and_cleared() {
    let node = Node::h100(2);
    node.run("limit set 60%").assert_exit_code(0);
    node.configure("deadlin = \"5s\"");
    node.run("limit set 50%")
        .assert_exit_code(0)
        .assert_output_contains("unknown key");
    node.sim.reload_driver();
    node.run("restore --quiet")
        .assert_exit_code(0)
        .assert_output_contains("gpupower.toml:3");
    assert_eq!(node.watts(), [350; 2]);
    node.run("limit clear")
        .assert_exit_code(0)
        .assert_output_contains("warning");
    assert!(node.is_stock());
}

#[test]
fn in_measure_mode_only_restore_all_calls_a_setter() {
    let node = Node::new(NodeSpec::new("H100", 2).persistence(false));
    node.run("limit set 60%").assert_exit_code(0);
    node.sim.clear_logs();
    for mode in ["off", "measure"] {
        node.configure(&format!("mode = {mode:?}"));
        node.run("limit set 50%")
            .assert_exit_code(1)
            .assert_output_contains("needs mode");
        let preview = node.run_json("limit set 50% --dry-run", 0);
        assert_eq!(preview["gpus"][1]["site_limit_w"], 350.0);
        assert!(preview["warnings"][0].to_string().contains("needs mode"));
        node.run("restore")
            .assert_exit_code(0)
            .assert_output_contains("restore --all");
    }
    node.run("limit show")
        .assert_exit_code(1)
        .assert_output_contains("applies no limit");
    node.run("limit clear")
        .assert_exit_code(1)
        .assert_output_contains("restore --all");
    assert_eq!(node.sim.writes(), []);
    node.run("restore --all").assert_exit_code(0);
    assert!(node.is_stock() && !node.sim.gpu(0).persistence);
}

#[test]
fn restore_all_ignores_windows_and_ramps() {
    let node = Node::h100(2);
    node.sim.edit(1, |gpu| gpu.limit_mw = 650_000);
    node.configure("[ramp]\nspread='1h'\n[[windows]]\nfrom='00:00'\nto='24:00'\nlimit='500W'");
    node.run("limit set 400W").assert_exit_code(0);
    node.run("restore --all")
        .assert_exit_code(0)
        .assert_output_contains("lifted the site limit");
    assert_eq!(node.watts(), [700, 650]);
    assert!(node.run_json("limit show", 1)["limit"].is_null());
}

#[test]
fn a_damaged_limit_is_reported_until_it_is_set_again() {
    let node = Node::h100(1);
    assert_eq!(node.run("restore --quiet").assert_exit_code(0).stdout, "");
    node.write("state/limit.json", "{");
    for command in ["restore", "status", "limit show"] {
        node.run(command)
            .assert_exit_code(1)
            .assert_output_contains("site limit is unreadable");
    }
    node.run("limit set 60%").assert_exit_code(0);
    node.run("restore")
        .assert_exit_code(0)
        .assert_output_contains("nothing to repair");
}

fn list_limit_names(node: &Node) -> Vec<String> {
    let report = node.run_json("limit show", 0);
    let limits = report["limits"].as_array().unwrap().iter();
    let names = limits.map(|limit| limit["name"].as_str().unwrap().to_owned());
    names.collect()
}

#[test]
fn lowest_limit_applies_and_clearing_it_uncovers_the_next() {
    let node = Node::h100(2);
    for (args, expected_watts) in [
        ("set 1.2kW --total", 600),
        ("set 60% --name Cooling_Fault", 420),
        ("set 500W --name grid --for 1h", 420),
        ("set 250W --name night --at now+2h --for 1h", 420),
        ("set 650W", 420),
        ("clear --name cooling-fault", 500),
        ("set 550W --name grid", 550),
        ("set 300W --name grid --at now+1h", 550),
    ] {
        node.run(&format!("limit {args}")).assert_exit_code(0);
        assert_eq!(node.watts(), [expected_watts; 2], "{args}");
    }
    assert_eq!(
        list_limit_names(&node),
        ["grid", "default", "grid", "night"]
    );
    node.run("limit show")
        .assert_output_contains("limited to 550W per GPU until 2")
        .assert_output_contains("night    coming  250W per GPU  from 2");
    let preview = node.run_json("limit set 400W --at now+150m --dry-run", 0);
    assert_eq!(preview["gpus"][0]["site_limit_w"], 250.0);

    node.run("limit clear --name gird")
        .assert_exit_code(0)
        .assert_output_contains("no limit is named gird; did you mean \"grid\"?");
    node.run("limit clear --name grid").assert_exit_code(0);
    assert_eq!(node.watts(), [650; 2]);
    node.run("limit clear").assert_exit_code(0);
    assert!(list_limit_names(&node).is_empty() && node.is_stock());
}

#[test]
fn scheduled_limits_of_one_name_leave_no_gap() {
    let node = Node::h100(1);
    for args in ["550W", "300W --at now+1h", "250W --at now+3h"] {
        node.run(&format!("limit set {args} --name grid"))
            .assert_exit_code(0);
    }
    for (time, expected_watts) in [("now+30m", 550.0), ("now+2h", 300.0), ("now+4h", 250.0)] {
        let preview = node.run_json(&format!("limit set 700W --at {time} --dry-run"), 0);
        assert_eq!(preview["gpus"][0]["site_limit_w"], expected_watts, "{time}");
    }
}

#[test]
fn unnamed_timed_limits_do_not_replace_each_other() {
    let node = Node::h100(1);
    node.run("limit set 80% --for 2h").assert_exit_code(0);
    node.run("limit set 50% --for 1h").assert_exit_code(0);
    let names = list_limit_names(&node);
    node.run(&format!("limit clear --name {}", names[0]))
        .assert_exit_code(0);
    assert_eq!((names.len(), node.watts()), (2, vec![560]));
}

#[test]
fn limit_stored_without_a_name_is_the_default_limit() {
    let node = Node::h100(1);
    node.run("restore").assert_exit_code(0);
    let stored = r#"{"format":1,"limits":[{"value":{"PerGpu":{"Percent":80.0}},"since":1799380009000,"until":null}]}"#;
    node.write("state/limit.json", stored);
    node.run("limit set 50% --name grid").assert_exit_code(0);
    node.run("limit clear --name grid").assert_exit_code(0);
    assert_eq!(node.watts(), [560]);
    node.run("limit set 90%").assert_exit_code(0);
    assert_eq!(node.watts(), [630]);
    assert_eq!(list_limit_names(&node), ["default"]);
}

#[test]
fn show_reports_an_open_window_where_it_is_lowest() {
    let node = Node::h100(1);
    node.configure("[[windows]]\nfrom='00:00'\nto='24:00'\nlimit='500W'");
    node.run("restore").assert_exit_code(0);
    for (args, expected) in [
        ("show", "limited to 500W per GPU by an open window"),
        ("set 80%", "limited to 500W per GPU by an open window"),
        ("set 60%", "limited to 60% per GPU until it is cleared"),
        ("clear", "limited to 500W per GPU by an open window"),
    ] {
        node.run(&format!("limit {args}"))
            .assert_exit_code(0)
            .assert_output_contains(expected);
    }
}

#[test]
fn stored_limit_can_be_cleared_while_the_driver_is_down() {
    let node = Node::h100(1);
    node.run("limit set 60% --at now+1h").assert_exit_code(0);
    (node.sim).inject_init_fault(Action::Fail(code::DRIVER_NOT_LOADED));
    node.run("limit clear").assert_exit_code(0);
    assert!(!node.path("state/limit.json").exists());
}
