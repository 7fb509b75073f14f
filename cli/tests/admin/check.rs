//! `check`, `list` and `show` on a machine without Slurm.

use nvml_sim::{Action, NodeSpec, code};
use serde_json::json;

use crate::Node;

#[test]
fn every_error_is_marked_in_its_line() {
    let node = Node::h100(1);
    node.configure("[[defaults]]\nprofile = \"MAX-Q-Trainig\"");
    let profiles = "[profiles.a]\npower_limt = '60%'\n[profiles.b]\npower_limit = 60\n\
                    [profiles.c]\nmax_gpu_clock = '1.41 GHz'\nwpps = ['MAX_Q']";
    node.write("profiles.toml", profiles);
    let check = node.run("check --files-only");
    check
        .assert_exit_code(1)
        .assert_output_contains("3 errors")
        .assert_output_contains("profiles.toml:2:1");
    check.assert_output_contains("2 | power_limt = '60%'\n  | ^^^^^^^^^^");
    check
        .assert_output_contains("power_limit")
        .assert_output_contains("60 watts or 60 percent");
    check
        .assert_output_contains("gpupower.toml:4")
        .assert_output_contains("MAX-Q-Training");
    assert_eq!(
        node.run_json("check --files-only", 1)["findings"][0]["line"],
        4
    );
    assert_eq!(node.sim.sessions(), []);
}

#[test]
fn invalid_settings_do_not_hide_an_invalid_profile() {
    let node = Node::h100(1);
    node.configure("mode = \"mesure\"");
    node.write("profiles.toml", "[profile.a]");
    let check = node.run("check");
    check
        .assert_exit_code(1)
        .assert_output_contains("2 errors")
        .assert_output_contains("gpupower.toml:3");
    assert_eq!(node.sim.sessions(), []);
}

#[test]
fn a_machine_with_neither_slurm_nor_a_driver_is_no_error() {
    let node = Node::h100(1);
    node.sim
        .inject_init_fault(Action::Fail(code::DRIVER_NOT_LOADED));
    let check = node.run("check");
    check
        .assert_exit_code(0)
        .assert_output_contains("Slurm is not checked")
        .assert_output_contains("login node");
}

#[test]
fn each_finding_about_a_gpu_has_a_remedy() {
    let node = Node::new(NodeSpec::mixed(&["H100", "B200"]).persistence(false));
    node.write("profiles.toml", "[profiles.q]\nwpps = ['max-q']");
    let check = node.run("check");
    check
        .assert_exit_code(0)
        .assert_output_contains("off on GPU 0-1")
        .assert_output_contains("nvidia-persistenced");
    check
        .assert_output_contains("GPU 0 offers none")
        .assert_output_contains("GPU 1 offers max-p+max-q");
    check.assert_output_contains("q does nothing on the NVIDIA H100");
    node.sim.edit(1, |gpu| gpu.lost = true);
    for finding in node.run_json("check", 1)["findings"].as_array().unwrap() {
        assert_eq!(finding["remedy"].is_null(), finding["level"] == "ok");
    }
}

#[test]
fn list_shows_each_profile_on_the_named_boards_and_the_default() {
    let node = Node::h100(1);
    node.configure("[[defaults]]\nprofile = 'auto'\nfixed = true");
    let list = node.run("list --model h100 --model A40");
    list.assert_exit_code(0)
        .assert_output_contains("limit 595 W")
        .assert_output_contains("self-tuning within 3%");
    list.assert_output_contains("or without those WPPS power_limit=85%");
    list.assert_output_contains("Default: auto (fixed)");
    let list = node.run_json("list --model H100", 0);
    assert_eq!(list["defaults"][0]["profile"], "auto");
    let effects = &list["profiles"][0]["effects"];
    assert_eq!(effects["NVIDIA H100 80GB HBM3"], "self-tuning within 3%");
}

#[test]
fn list_shows_the_boards_of_this_node() {
    let node = Node::new(NodeSpec::mixed(&["H100", "B200", "H100"]));
    let list = node.run_json("list", 0);
    let profiles = list["profiles"].as_array().unwrap();
    let profile = profiles
        .iter()
        .find(|p| p["name"] == "MAX-Q-Training")
        .unwrap();
    let expected = json!({
        "NVIDIA B200": "WPPS max-q+llm-training",
        "NVIDIA H100 80GB HBM3": "limit 595 W",
    });
    assert_eq!(profile["effects"], expected);
}

#[test]
fn show_accepts_every_model_name() {
    let node = Node::h100(1);
    let run_show = |model: &str| {
        let option = format!("--model={}", model.replace(' ', "_"));
        node.run_json(&format!("show MAX-Q-Training {option}"), 0)["boards"][0].clone()
    };
    assert_eq!(run_show("NVIDIA GH200 480GB")["result"]["limit_w"], 765.0);
    assert_eq!(run_show("H100 SXM")["result"]["limit_w"], 595.0);
    for model in ["A10", "A40", "L4", "H20", "H800", "RTX PRO 6000"] {
        let rule = &run_show(model)["rule"];
        assert!(
            rule.as_str().unwrap().ends_with(" power_limit=85%"),
            "{rule}"
        );
    }
    let rule = &run_show("NVIDIA A100-PCIE-40GB")["rule"];
    assert!(
        rule.as_str().unwrap().ends_with(" max_gpu_clock=1290MHz"),
        "{rule}"
    );
    assert_eq!(
        node.run_json("show auto", 0)["boards"][0]["max_slowdown_pct"],
        3.0
    );
}

#[test]
fn show_gives_the_same_result_for_a_model_and_for_its_gpu() {
    let node = Node::new(NodeSpec::new("B200", 1));
    node.configure("[baseline]\nmemory_clock = '3402MHz'\nmax_gpu_clock = '1500MHz'");
    for option in ["MAX-Q-HPC", "none,memory_clock=100%,max_gpu_clock=90%"] {
        let [on_node, on_model] = ["", " --model B200"].map(|model| {
            node.run_json(&format!("show {option}{model}"), 0)["boards"][0]["result"].clone()
        });
        assert_eq!(on_node, on_model);
        assert_eq!(on_node["memory_clock_mhz"], 3402);
    }
}

#[test]
fn a_model_table_or_a_window_limit_without_effect_on_this_board_is_reported() {
    let node = Node::new(NodeSpec::new("L40S", 1));
    node.write(
        "profiles.toml",
        "[profiles.p.models.L4]\npower_limit = '50%'",
    );
    node.configure("[[windows]]\nfrom = '01:00'\nto = '02:00'\nlimit = '500W'");
    let check = node.run("check");
    check
        .assert_exit_code(0)
        .assert_output_contains("models.\"L4\" does not match the NVIDIA L40S");
    check.assert_output_contains("500 W for each GPU is above the 350 W maximum");
}
