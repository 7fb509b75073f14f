//! `metrics` and the dashboard, judged by Prometheus's own promtool.

use std::fs;
use std::process::Command;

use gpupower_sandbox::{ClusterSpec, NodeSpec, run_in_sandbox, wait_until, write_file};
use serde_json::{Value, json};

use crate::common::{
    CAP_AND_LOCK_PROFILE, TRAINING_OPTION, assert_text_contains, submit_blocking_job, unblock_job,
};

const DASHBOARD: &str = include_str!("../../packaging/grafana.json");

/// The sandbox has no network, but sees what the run outside it has fetched.
fn install_promtool() -> String {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../sandbox/promtool.sh");
    let output = Command::new(script)
        .arg(env!("CARGO_TARGET_TMPDIR"))
        .output();
    let output = output.expect("promtool.sh");
    assert!(output.status.success(), "no promtool: {output:?}");
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn parse_samples(text: &str) -> impl Iterator<Item = (&str, f64)> {
    let lines = text.lines().filter(|line| !line.starts_with('#'));
    let pairs = lines.map(|line| line.rsplit_once(' ').unwrap());
    pairs.map(|(series, value)| (series, value.parse().unwrap()))
}

#[track_caller]
fn find_sample_value(text: &str, start: &str) -> f64 {
    let sample = parse_samples(text).find(|sample| sample.0.starts_with(start));
    sample.unwrap_or_else(|| panic!("no {start} in:\n{text}")).1
}

/// The panels' queries, with Grafana's variables filled in.
fn list_dashboard_queries() -> Vec<String> {
    let dashboard: Value = serde_json::from_str(DASHBOARD).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let targets = panels.flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.map(|target| target["expr"].as_str().unwrap());
    let fill = |query: &str| query.replace("$instance", ".*").replace("$__range", "5m");
    queries.map(fill).collect()
}

/// A test for promtool: on five scrapes of `text`, every query of the dashboard has a result.
fn build_dashboard_test(text: &str) -> String {
    let series = |(series, value)| json!({"series": series, "values": format!("{value}+0x5")});
    let check = |query: &String| {
        json!({
            "expr": format!("count({query}) > bool 0"),
            "eval_time": "5m",
            "exp_samples": [{"labels": "{}", "value": 1}],
        })
    };
    let test = json!({
        "interval": "1m",
        "input_series": parse_samples(text).map(series).collect::<Vec<_>>(),
        "promql_expr_test": list_dashboard_queries().iter().map(check).collect::<Vec<_>>(),
    });
    json!({ "tests": [test] }).to_string()
}

#[test]
fn promtool_accepts_the_metrics_and_every_panel_has_data() {
    let promtool = install_promtool();
    let spec = ClusterSpec::default().gpus(NodeSpec::new("B200", 5));
    run_in_sandbox(spec.profiles_toml(CAP_AND_LOCK_PROFILE), |cluster| {
        let (node, sim) = (cluster.node_shell("n1"), cluster.sim("n1"));
        let job = submit_blocking_job(cluster, &format!("--gpus=1 {TRAINING_OPTION}"));
        submit_blocking_job(cluster, "--gpus=1 --power-profile=both");
        let undelivered = submit_blocking_job(cluster, "--gpus=1");
        submit_blocking_job(cluster, "--gpus=1 --power-profile=auto");
        wait_until("the controller's first estimate", 60, || {
            let metrics = node.run("gpupower metrics").stdout;
            metrics.contains("gpupower_gpu_tuning_saved_joules{")
        });
        cluster.slurmdbd().pause();
        unblock_job(cluster, undelivered);
        node.run("gpupower limit set 80% --for 1h").assert_success();
        sim.edit(2, |gpu| gpu.limit_mw = 1_000_000);
        sim.edit(4, |gpu| gpu.lost = true);

        (node.clone().user("alice"))
            .run("gpupower metrics -o g.prom")
            .assert_success();
        cluster
            .run_as_root(&format!("{promtool} check metrics </home/alice/g.prom"))
            .assert_success();
        let text = fs::read_to_string("/home/alice/g.prom").unwrap();
        let of = |name: &str, gpu: u32| {
            find_sample_value(&text, &format!("gpupower_gpu_{name}{{gpu=\"{gpu}\""))
        };
        assert_eq!([0, 1].map(|gpu| of("limit_watts", gpu)), [800.0, 500.0]);
        assert_eq!([1, 2].map(|gpu| of("drift", gpu)), [0.0, 1.0]);
        assert_eq!([2, 4].map(|gpu| of("up", gpu)), [1.0, 0.0]);
        assert_eq!(of("clock_lock_hertz", 1), 1.41e9);
        let joules = sim.gpu(0).energy_mj as f64 / 1000.0;
        assert_eq!(of("energy_joules_total", 0), joules);
        assert_eq!(find_sample_value(&text, "gpupower_spool_parts"), 1.0);
        let labels = format!("slurm_job=\"{job}\",profile=\"MAX-Q-Training\"");
        assert_text_contains(&text, &labels);

        node.run("gpupower budget set 4.5kW --partition gpu")
            .assert_success();
        node.run("gpupower metrics --budget-only -o /tmp/budget.prom")
            .assert_success();
        cluster
            .run_as_root(&format!("{promtool} check metrics </tmp/budget.prom"))
            .assert_success();
        let text = text + &fs::read_to_string("/tmp/budget.prom").unwrap();
        assert_eq!(find_sample_value(&text, "gpupower_budget_watts"), 4500.0);
        // The lost GPU counts at its board's maximum.
        assert_eq!(
            find_sample_value(&text, "gpupower_budget_reserved_watts"),
            1000.0
        );

        let words = DASHBOARD.split(|c: char| !c.is_ascii_lowercase() && c != '_');
        for name in words.filter(|word| word.starts_with("gpupower_")) {
            assert_text_contains(&text, &format!("# TYPE {name} "));
        }
        write_file("/tmp/panels.json", &build_dashboard_test(&text), 0o644);
        let test = cluster.run_as_root(&format!("{promtool} test rules /tmp/panels.json"));
        test.assert_output_contains("SUCCESS").assert_success();
    });
}
