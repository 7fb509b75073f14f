//! `list`, `show`, `status` and `metrics`, which only look.

use std::os::unix::fs::MetadataExt;

use nvml_sim::{Calls, Fault, NodeSpec};
use serde_json::json;

use crate::Node;

#[test]
fn looking_writes_nothing() {
    let node = Node::new(NodeSpec::new("B200", 2).persistence(false));
    let commands = "list,show max-q-training,status,check,metrics,limit show";
    for command in commands.split(',').chain(["limit set 60% --dry-run"]) {
        node.run(command).assert_exit_code(0);
        assert!(node.run_json(command, 0).is_object());
    }
    assert_eq!(node.sim.writes(), []);
    assert!(!node.path("state").exists());
}

#[test]
fn list_names_the_sites_profiles_and_tells_of_a_broken_one() {
    let node = Node::h100(1);
    let night = "[profiles.night]\npower_limit = '450 w'\nallow_accounts = ['physics']\n";
    node.write("profiles.toml", night);
    let list = node.run("list");
    list.assert_exit_code(0)
        .assert_output_contains("MAX-Q-HPC")
        .assert_output_contains("accounts [physics]");
    node.write("profiles.toml", &format!("{night}[profiles.b]\nwpps=['x']"));
    let list = node.run_json("list", 1);
    let last = list["profiles"].as_array().unwrap().last().unwrap();
    assert_eq!(last["settings"], json!(["power_limit=450W"]));
    node.run("list").assert_output_contains("profiles.toml:5");
}

#[test]
fn show_gives_each_arbitration_with_the_baseline_and_the_site_limit() {
    let node = Node::new(NodeSpec::mixed(&["H100", "H100", "H100", "B200"]));
    node.sim.edit(2, |gpu| gpu.limit_mw = 500_000);
    let shown = node.run("show max_q-training,power_limit=650W");
    shown
        .assert_exit_code(0)
        .assert_output_contains("GPU 0-1: the board does not offer WPPS");
    shown.assert_output_contains("650 W cannot raise the profile's 595 W");
    shown.assert_output_contains("GPU 2: the limit stays at the baseline of 500 W");
    shown.assert_output_contains("limit 650 W, WPPS max-q+llm-training");

    node.run("limit set 550W").assert_exit_code(0);
    let boards = &node.run_json("show MAX-Q-Training", 0)["boards"];
    assert_eq!(boards[0]["requested"]["limit_w"], 595.0);
    let limits = [0, 1, 2].map(|at| boards[at]["result"]["limit_w"].clone());
    assert_eq!(limits, [550.0, 500.0, 550.0]);
    let model = node.run("show MAX-Q-Training --model gb200");
    model
        .assert_exit_code(0)
        .assert_output_contains("a site limit holds the GPU at 550 W");
}

#[test]
fn show_needs_no_gpu_for_a_model_and_refuses_what_it_does_not_know() {
    let node = Node::h100(0);
    node.configure("[baseline]\npower_limit = '300W'\nmax_gpu_clock = '1200MHz'");
    let shown = node.run("show MAX-Q-Training,power_limit=350W --model a100");
    shown
        .assert_exit_code(0)
        .assert_output_contains("clock 210-1290 MHz");
    shown.assert_output_contains("limit 300 W, clock 210-1200 MHz");
    node.run("show MAX-Q-HPC")
        .assert_exit_code(1)
        .assert_output_contains("--model");
    node.run("show MAX-Q-HPX")
        .assert_exit_code(1)
        .assert_output_contains("MAX-Q-HPC");
    node.run("show none -m Z1")
        .assert_exit_code(0)
        .assert_output_contains("no published figures for this model");
    node.write("profiles.toml", "[profiles.q]\nwpps = ['MAX_Q']");
    node.run("show q -m H100")
        .assert_exit_code(1)
        .assert_output_contains("does not offer");
}

#[test]
fn status_has_the_raw_readings() {
    let node = Node::new(
        NodeSpec::mixed(&["B200", "H100"])
            .minors(&[3, 1])
            .idle_draw(true),
    );
    node.sim.edit(3, |gpu| {
        (gpu.bmc_limit_mw, gpu.wpps) = (Some(800_000), vec![0, 1]);
    });
    node.sim.edit(1, |gpu| gpu.energy_unsupported = true);
    let initial_energy_mj = node.sim.gpu(3).energy_mj;
    let (gpus, real) = (&node.run_json("status", 0)["gpus"], node.sim.gpu(3));
    let energy_mj = gpus[0]["energy_mj"].as_u64().unwrap();
    assert!((initial_energy_mj..=real.energy_mj).contains(&energy_mj));
    for (key, value) in [
        ("uuid", json!(real.uuid)),
        ("minor", json!(3)),
        ("limit_w", json!(1000.0)),
        ("enforced_limit_w", json!(800.0)),
        ("min_limit_w", json!(200.0)),
        ("power_w", json!(196.0)),
        ("max_clock_mhz", json!(1965)),
        ("persistence", json!(true)),
    ] {
        assert_eq!(gpus[0][key], value, "{key}");
    }
    let masks = json!({"supported": [0, 1, 4, 5, 6, 7, 13], "requested": [0, 1], "enforced": [0]});
    assert_eq!(gpus[0]["wpps"], masks);
    assert!(gpus[1]["energy_mj"].is_null() && gpus[1]["wpps"].is_null());
    node.run("status").assert_output_contains("max-p+max-q");
}

#[test]
fn status_finds_drift_and_leaves_the_repair_to_restore() {
    let node = Node::h100(2);
    node.run("limit set 60%").assert_exit_code(0);
    node.sim.edit(1, |gpu| gpu.limit_mw = 700_000);
    let status = node.run("status");
    status
        .assert_exit_code(1)
        .assert_output_contains("GPU 1: drift: the power limit is 700 W");
    assert_eq!(node.watts(), [420, 700]);
    node.run("restore").assert_exit_code(0);
    node.run("status")
        .assert_exit_code(0)
        .assert_output_contains("site limit: 60% per GPU");
}

#[test]
fn a_lost_or_hung_gpu_does_not_spoil_the_others() {
    let node = Node::new(NodeSpec::new("H100", 3).idle_draw(true));
    node.configure("deadline = '6s'");
    node.sim.edit(0, |gpu| gpu.lost = true);
    node.sim
        .inject_fault(1, Fault::hang(Calls::from("GetPowerUsage")));
    let gpus = &node.run_json("status", 1)["gpus"];
    assert!(gpus[0]["error"].as_str().unwrap().contains("lost"));
    assert!(gpus[1]["power_w"].is_null());
    assert_eq!(gpus[2]["power_w"], 119.0);

    let text = node.run("metrics");
    text.assert_exit_code(0)
        .assert_output_contains("gpupower_gpu_up{gpu=\"1\"} 0");
    let power = |line: &&str| line.starts_with("gpupower_gpu_power_watts");
    assert_eq!(text.stdout.lines().filter(power).count(), 1);
}

#[test]
fn metrics_replace_their_file_in_one_step() {
    let node = Node::h100(1);
    node.write("out.prom", "old");
    let (path, before) = (
        node.path("out.prom"),
        std::fs::File::open(node.path("out.prom")),
    );
    node.run(&format!("metrics -o {}", path.display()))
        .assert_exit_code(0);
    assert_eq!(std::io::read_to_string(before.unwrap()).unwrap(), "old");
    let text = std::fs::read_to_string(&path).unwrap();
    assert!(text.contains("gpupower_nvml_up 1"), "{text}");
    assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o644);
    let nowhere = node.run(&format!("metrics -o {}/x", node.path("no").display()));
    nowhere
        .assert_exit_code(1)
        .assert_output_contains("cannot write");
}

#[test]
fn a_mistyped_config_is_not_replaced_by_the_default() {
    let node = Node::h100(1);
    let typo = node.path("typo.toml");
    let list = node.run(&format!("--config {} list", typo.display()));
    list.assert_exit_code(1)
        .assert_output_contains("typo.toml: No such file");
}
