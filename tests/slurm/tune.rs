//! `gpupower tune`, run by an ordinary user.

use std::fs;

use gpupower_sandbox::nvml_sim::DriverModel;
use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, Output, run_in_sandbox};
use serde_json::Value;

const THROUGHPUT_OPTIONS: &str = "--throughput 'tokens/s: ([0-9]+)' --unit token";
const DECODE_COMMAND: &str = "gpu-load --kind decode --work 0.5";

/// A run here lasts about a second and stands for minutes, so a clock change takes no time.
const DRIVER_MODEL: DriverModel = DriverModel {
    clock_delay_ms: (0, 0),
    ..DriverModel::REALISTIC
};

fn build_spec() -> ClusterSpec {
    ClusterSpec::default()
        .gpus(NodeSpec::new("H100", 2).driver_model(DRIVER_MODEL))
        .timeout(400)
}

fn run_and_log_as_alice(cluster: &Cluster, line: &str) -> Output {
    let output = cluster.login_shell().user("alice").timeout(300).run(line);
    println!("{output}");
    output
}

fn read_home_file(name: &str) -> String {
    fs::read_to_string(format!("/home/alice/{name}")).unwrap()
}

fn parse_json(text: &str) -> Value {
    serde_json::from_str(text).unwrap()
}

fn get_array<'a>(results: &'a Value, key: &str) -> &'a [Value] {
    results[key].as_array().unwrap()
}

fn assert_restored(cluster: &Cluster) {
    cluster.wait_until_idle();
    let line = "srun --gpus=2 --power-profile none,power_limit=100% true";
    let text = cluster.run_as_alice(line).text();
    assert!(
        text.contains("limit 700 W") && !text.contains("clock"),
        "{text}"
    );
}

#[test]
fn allocates_and_finds_efficient_setting_for_decoding() {
    let spec = build_spec()
        .nodes(2)
        .gpupower_toml("[report]\nnon_gpu_watts = 500\n");
    run_in_sandbox(spec, |cluster| {
        // Long enough that a busy host's delays do not hide the difference in mean power.
        let command = "sh -c 'gpu-load --kind decode --work 1.5 # <b>&'";
        let line =
            format!("gpupower tune -N 2 --max-runs 30 -o out {THROUGHPUT_OPTIONS} -- {command}");
        let output = run_and_log_as_alice(cluster, &line);
        output.assert_success();
        for text in [
            "J/token",
            "IN FORCE",
            "counting 500 W a node",
            "too short for the energy counter",
            "steady temperature",
        ] {
            output.assert_output_contains(text);
        }
        let results = parse_json(&read_home_file("out.json"));
        assert_eq!(
            (&results["nodes"], &results["gpus"]),
            (&2.into(), &2.into())
        );
        let best = &results["recommendation"];
        let option = best["power_profile"].as_str().unwrap();
        output.assert_output_contains(&format!("Use: --power-profile {option}"));
        assert_eq!(best["confirmed"], true);
        assert!(best["time"]["value"].as_f64().unwrap() <= 0.03);
        let saving = -best["energy"]["value"].as_f64().unwrap();
        let more_work = best["work_at_fixed_power"]["value"].as_f64().unwrap();
        assert!(
            saving > 0.05 && more_work > 0.0 && more_work < saving,
            "{best}"
        );

        // Both nodes' GPUs are counted: each draws about 299 W.
        let baseline = &results["settings"][0];
        assert!((230.0..310.0).contains(&baseline["watts_per_gpu"].as_f64().unwrap()));
        let runs = get_array(&results, "runs");
        assert_eq!(runs[0]["phase"], "warm-up");
        // A 263 W limit and a 990 MHz limit give the same operating point, so either may win. Unlike
        // the measured time, the simulated energy does not depend on the host's load.
        let selected_run = runs
            .iter()
            .find(|run| run["power_profile"] == option)
            .unwrap();
        let get_joules = |run: &Value| run["energy_j"].as_f64().unwrap();
        assert!(
            get_joules(selected_run) < 0.92 * get_joules(&runs[0]),
            "{selected_run}"
        );
        let has_baseline = |runs: &[Value]| runs.iter().any(|run| run["power_profile"] == "none");
        assert!(runs.windows(5).all(has_baseline));
        let chart = read_home_file("out.svg");
        let title = format!(
            "<title>{option}: GPU energy {:+.1}%, time ",
            -100.0 * saving
        );
        for text in [&title, "<polyline", "bound: +3%", "&lt;b&gt;&amp;"] {
            assert!(chart.contains(text), "no {text} in {chart}");
        }

        // The option and the admin's snippet both give what was measured.
        fs::write(
            "/etc/gpupower/profiles.toml",
            best["toml"].as_str().unwrap(),
        )
        .unwrap();
        for option in [option, "tuned"] {
            let line = format!("srun --gpus=1 --power-profile {option} true");
            cluster
                .run_as_alice(&line)
                .assert_output_contains(best["in_force"].as_str().unwrap());
        }
        assert_restored(cluster);
    });
}

#[test]
fn batch_job_tolerates_failing_run_and_respects_slowdown_bound() {
    run_in_sandbox(build_spec(), |cluster| {
        let script = "echo >>count; [ $(wc -l <count) = 4 ] && { echo out of memory; exit 3; }
                      exec gpu-load --kind training --work 1.5";
        fs::write("/home/alice/train.sh", script).unwrap();
        let tune = "gpupower --format json tune --max-slowdown 15% --max-runs 26 -- sh train.sh";
        let line = format!(
            "sbatch --wait --gpus=2 --power-profile MAX-Q-HPC -o out -e err --wrap '{tune}'"
        );
        let output = run_and_log_as_alice(cluster, &line);
        println!("{}", read_home_file("err"));
        output.assert_success();
        let results = parse_json(&read_home_file("out"));
        assert_eq!(results["runs"][3]["error"], "exit status 3: out of memory");
        assert!(
            results["warnings"]
                .to_string()
                .contains("runs failed and are left out")
        );
        assert_eq!(results["settings"][0]["in_force"], "limit 700 W");
        assert_eq!(results["verdict"], "gain");

        let option = results["recommendation"]["power_profile"].as_str().unwrap();
        let rate = |option: &str| -> f64 {
            let line = format!("srun --gpus=1 --power-profile {option} gpu-load --work 0.1");
            let text = cluster.run_as_alice(&line).assert_success();
            text.trim_start_matches("tokens/s: ").parse().unwrap()
        };
        let slowdown = rate("none") / rate(option) - 1.0;
        assert!(slowdown > 0.0 && slowdown < 0.2, "{option}: {slowdown}");
    });
}

#[test]
fn there_is_no_measurable_gain_when_every_profile_is_too_slow() {
    run_in_sandbox(
        build_spec().gpupower_toml("allow_user_values = false\n"),
        |cluster| {
            let line = format!(
                "gpupower tune --max-slowdown 1% {THROUGHPUT_OPTIONS} -- gpu-load --work 0.3"
            );
            let output = run_and_log_as_alice(cluster, &line);
            output
                .assert_output_contains("no measurable gain")
                .assert_success();
            assert!(!output.stdout.contains("Use:"));
        },
    );
}

#[test]
fn ctrl_c_ends_the_run_and_keeps_the_results() {
    run_in_sandbox(build_spec(), |cluster| {
        let script = format!(
            "echo >>count; [ $(wc -l <count) = 6 ] && touch hung && sleep 200; {DECODE_COMMAND}"
        );
        fs::write("/home/alice/run.sh", script).unwrap();
        // As a terminal does it: to the whole process group, salloc included.
        let line = "set -m; gpupower tune -o out -- sh run.sh & set +m
                    until [ -e hung ]; do sleep 0.1; done; kill -INT -- -$!; wait $!";
        let output = run_and_log_as_alice(cluster, line);
        assert_eq!(output.status, Some(1));
        output
            .assert_output_contains("Interrupted after 5 runs")
            .assert_output_contains("MAX-Q-");
        let results = parse_json(&read_home_file("out.json"));
        assert_eq!(results["stopped"], "interrupted");
        assert_eq!(get_array(&results, "runs").len(), 5);
        assert!(read_home_file("out.svg").ends_with("</svg>\n"));
        assert_restored(cluster);
    });
}

#[test]
fn ctrl_c_while_pending_cancels_allocation_request() {
    run_in_sandbox(build_spec(), |cluster| {
        let line = "set -m; gpupower tune --salloc=--begin=now+1hour -- true & set +m
                    until squeue -h | grep -q PD; do sleep 0.1; done; kill -INT -- -$!; wait $!";
        assert_eq!(run_and_log_as_alice(cluster, line).status, Some(1));
        cluster.wait_until("an empty queue", 30, || {
            cluster
                .run_as_alice("squeue -h")
                .assert_success()
                .is_empty()
        });
    });
}

#[test]
fn snippet_includes_workload_profile() {
    let spec = build_spec().gpus(NodeSpec::new("B200", 1).driver_model(DRIVER_MODEL));
    run_in_sandbox(
        spec.gpupower_toml("allow_user_values = false\n"),
        |cluster| {
            let line = format!(
                "gpupower tune --format json --max-runs 26 {THROUGHPUT_OPTIONS} -- gpu-load --kind copy --work 1.5"
            );
            let results = parse_json(&run_and_log_as_alice(cluster, &line).assert_success());
            let best = &results["recommendation"];
            let in_force = best["in_force"].as_str().unwrap();
            assert!(in_force.contains("WPPS"), "{best}");
            fs::write(
                "/etc/gpupower/profiles.toml",
                best["toml"].as_str().unwrap(),
            )
            .unwrap();
            cluster
                .run_as_alice("srun --gpus=1 --power-profile tuned true")
                .assert_output_contains(in_force);
        },
    );
}

#[test]
fn time_budget_terminates_hanging_run() {
    run_in_sandbox(build_spec(), |cluster| {
        let output = run_and_log_as_alice(cluster, "gpupower tune --budget 25s -- sleep 280");
        assert_eq!(output.status, Some(1));
        output
            .assert_output_contains("too few runs")
            .assert_output_contains("a longer --budget");
    });
}

#[test]
fn untunable_input_gives_one_clear_error() {
    run_in_sandbox(build_spec(), |cluster| {
        let fails = |line: &str, status, text| {
            assert_eq!(
                run_and_log_as_alice(cluster, line)
                    .assert_output_contains(text)
                    .status,
                Some(status)
            );
        };
        fails("gpupower tune --max-slowdown 3 -- true", 2, "like 3%");
        fails(
            "gpupower tune --throughput tokens -- true",
            2,
            "in a capture group",
        );
        fails(
            "gpupower tune --baseline fast -- true",
            1,
            "unknown profile",
        );
        fails(
            "salloc --gpus=1 gpupower tune -N 2 -- true",
            2,
            "for a new allocation",
        );
        fails("salloc gpupower tune -- true", 1, "the job has no GPU");
        fails(
            "gpupower tune -o /no/such -- true",
            1,
            "cannot write /no/such.log",
        );
        let line = "gpupower tune -- sh -c 'echo no such file; exit 7'";
        fails(line, 1, "keeps failing (exit status 7: no such file)");
        let line = format!("gpupower tune --throughput 'it/s (.*)' -- {DECODE_COMMAND}");
        fails(&line, 1, "--throughput found no positive number");
    });
}

#[test]
fn measure_mode_node_is_not_modified() {
    run_in_sandbox(
        build_spec().gpupower_toml("mode = \"measure\"\n"),
        |cluster| {
            let output = run_and_log_as_alice(cluster, "gpupower tune -- touch ran");
            output
                .assert_output_contains("nothing to compare")
                .assert_output_contains("only measures")
                .assert_failure();
            assert!(cluster.sim("n1").writes().is_empty());
            assert!(!fs::exists("/home/alice/ran").unwrap());
        },
    );
}

fn run_tune_and_list_profiles(cluster: &Cluster) -> (Value, Vec<String>) {
    let line = format!(
        "gpupower tune --format json --max-runs 14 {THROUGHPUT_OPTIONS} -- {DECODE_COMMAND}"
    );
    let results = parse_json(&run_and_log_as_alice(cluster, &line).stdout);
    let name = |run: &Value| run["power_profile"].as_str().unwrap().to_owned();
    let names = get_array(&results, "runs").iter().map(name).collect();
    (results, names)
}

#[test]
fn a_site_without_user_values_gets_its_permitted_profiles_compared() {
    let spec = build_spec()
        .gpupower_toml("allow_user_values = false\n")
        .profiles_toml("[profiles.theirs]\nmax_gpu_clock = \"50%\"\nallow_users = [\"bob\"]\n");
    run_in_sandbox(spec, |cluster| {
        let (results, names) = run_tune_and_list_profiles(cluster);
        assert!(names.iter().any(|name| name == "MAX-Q-Inference"));
        assert!(
            names
                .iter()
                .all(|name| !name.contains('=') && name != "theirs")
        );
        let skipped = results["skipped"].to_string();
        assert!(skipped.contains("names only") && skipped.contains("theirs is not tried"));
    });
}

#[test]
fn a_fixed_profile_is_the_baseline_and_is_only_lowered() {
    let rule = "[[defaults]]\nprofile = \"MAX-Q-Training\"\nfixed = true\n";
    run_in_sandbox(build_spec().gpupower_toml(rule), |cluster| {
        let (results, names) = run_tune_and_list_profiles(cluster);
        assert_eq!(results["settings"][0]["in_force"], "limit 595 W");
        assert!(names.iter().all(|name| name.starts_with("MAX-Q-Training")));
        assert!(names.iter().any(|name| name.contains(",max_gpu_clock=")));
    });
}

#[test]
fn batch_script_runs_once_per_run_with_its_own_steps() {
    run_in_sandbox(build_spec().nodes(2), |cluster| {
        let script = format!(
            "#!/bin/bash\n#SBATCH -N 2 --gpus-per-node=2\n#SBATCH --output=train.out\n\
             echo script >>calls\n\
             srun --overcommit --ntasks-per-node=2 sh -c 'echo task >>calls'\n\
             srun {DECODE_COMMAND}\n"
        );
        fs::write("/home/alice/source", script).unwrap();
        let line = format!(
            "install source train.slurm && \
             gpupower tune --format json --max-runs 12 -o out {THROUGHPUT_OPTIONS} -- ./train.slurm"
        );
        let output = run_and_log_as_alice(cluster, &line);
        output.assert_output_contains("runs as a batch script");
        let results = parse_json(&output.stdout);
        assert_eq!(
            (&results["nodes"], &results["gpus"]),
            (&2.into(), &4.into())
        );
        let runs = get_array(&results, "runs");
        assert!(runs.iter().all(|run| run["status"] == "ok"), "{results}");
        let calls = read_home_file("calls");
        let call_counts = ["script", "task"].map(|word| calls.matches(word).count());
        assert_eq!(call_counts, [runs.len(), 4 * runs.len()]);

        // The script's steps ran under each run's setting.
        let get_throughput = |run: &Value| run["throughput"].as_f64().unwrap();
        let baseline_throughput = get_throughput(&runs[0]);
        assert!(
            runs.iter()
                .any(|run| get_throughput(run) < baseline_throughput),
            "{results}"
        );

        // A script's failure ends the step on every node.
        fs::write(
            "/home/alice/bad.sh",
            "srun true\necho no such file\nexit 7\n",
        )
        .unwrap();
        run_and_log_as_alice(cluster, "gpupower tune -N 2 -- sh bad.sh")
            .assert_output_contains("keeps failing (exit status 7: no such file)");
        assert_restored(cluster);
    });
}

#[test]
fn indirect_srun_call_is_detected_and_its_step_ends_on_interruption() {
    run_in_sandbox(build_spec().nodes(2), |cluster| {
        let task =
            format!("[ $(wc -l <calls) = 5 ] && touch hung && exec sleep 200; {DECODE_COMMAND}");
        fs::write("/home/alice/task.sh", task).unwrap();
        // The allocation outlives tune, so a step that tune left running would block the last srun.
        let script = "gpupower tune -o out -- sh -c 'echo >>calls; srun sh task.sh' &
                      until [ -e hung ]; do sleep 0.1; done; kill -TERM $!; wait $!
                      timeout 60 srun echo resources are free";
        fs::write("/home/alice/job.sh", script).unwrap();
        // Two calls are from the first attempt, which starts one copy on each node.
        run_and_log_as_alice(cluster, "salloc -N 2 --gpus-per-node=1 sh job.sh")
            .assert_output_contains("runs as a batch script")
            .assert_output_contains("Interrupted after 2 runs")
            .assert_output_contains("resources are free");
        let results = parse_json(&read_home_file("out.json"));
        assert!(
            get_array(&results, "runs")
                .iter()
                .all(|run| run["status"] == "ok")
        );
        assert_restored(cluster);
    });
}

#[test]
fn fixed_duration_program_gets_no_recommendation() {
    run_in_sandbox(build_spec(), |cluster| {
        let output = run_and_log_as_alice(cluster, "gpupower tune -o out -- gpu-load --seconds 4");
        output.assert_output_contains("Give --throughput");
        assert_eq!(output.status, Some(1));
        let results = parse_json(&read_home_file("out.json"));
        assert_eq!(results["verdict"], "fixed-duration");
        assert_eq!(results["recommendation"], Value::Null);
    });
}
