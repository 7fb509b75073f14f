//! `gpupower job`.

use crate::common::{
    LOAD_COMMAND, signal_blocking_script, start_requeued_job, submit_blocking_job,
};
use crate::report::{
    FACTORS, MARCH, TUNING_KEYS, assert_json_contains, extract_recipe_block, format_record,
    insert_job_row, parse_json,
};
use gpupower_sandbox::{Cluster, ClusterSpec, run_in_sandbox, wait_for, wait_until, write_file};
use serde_json::{Value, json};

/// The job's JSON as alice sees it, once it has `runs` runs and all nodes have reported.
fn wait_for_job_json(cluster: &Cluster, id: impl std::fmt::Display, runs: usize) -> Value {
    wait_for(&format!("the complete record of job {id}"), 60, || {
        let output = cluster.run_as_alice(&format!("gpupower job {id} --format json"));
        let json: Value = serde_json::from_str(&output.stdout).ok()?;
        let count = json["runs"].as_array().map_or(1, Vec::len);
        (count == runs && json["status"] == "ok" && json.get("power_w").is_none()).then_some(json)
    })
}

fn sum_joules(list: &Value) -> u64 {
    let list = list.as_array().expect("a list").iter();
    list.map(|item| item["energy_j"].as_u64().unwrap()).sum()
}

#[test]
fn shows_record_detail_and_findings() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        cluster.sim("n1").edit_all(|gpu| gpu.idle_draw = true);
        cluster.sim("n2").edit_all(|gpu| gpu.idle_draw = true);
        cluster.sim("n1").edit(1, |gpu| gpu.hot = true);
        let id = cluster.run_job(
            "-N2 --gpus-per-node=4 --power-profile MAX-Q-Training -J $'a\\e[2Jb'",
            "srun --power-profile MAX-Q-Inference gpu-load --seconds 3 --minors 0,1,2",
        );
        let (record, json) = (
            cluster.wait_for_record(id),
            wait_for_job_json(cluster, id, 1),
        );
        assert_eq!(json["energy_j"].to_string(), record["energy_j"]);
        assert_eq!(json["limit_w"].to_string(), record["limit_w"]);
        assert_eq!(json["profile"], "MAX-Q-Inference");
        assert_eq!((&json["gpus"], &json["nodes"]), (&8.into(), &"2/2".into()));
        let total = json["energy_j"].as_u64().unwrap();
        assert!(sum_joules(&json["detail"]["nodes"]).abs_diff(total) <= 1);
        assert!(sum_joules(&json["detail"]["gpus"]).abs_diff(total) <= 4);
        let step = &json["detail"]["steps"][0];
        assert_eq!(step["profile"], "MAX-Q-Inference", "{json}");
        assert_eq!(step["gpus"], 8);
        assert!(step["seconds"].as_f64() >= Some(3.0) && step["clock_mhz"].is_string());

        let text = cluster.run_as_alice(&format!("gpupower job {id}"));
        println!("{text}");
        text.assert_output_contains("Idle: 2 of 8 GPUs (n1 GPU 3, n2 GPU 3)")
            .assert_output_contains("Hot: n1 GPU 1 (slowed by heat")
            .assert_output_contains("GPU boards only");
        assert!(!text.assert_success().contains('\x1b'));

        cluster.query_database("delete from txn_table");
        let purged = cluster.run_as_alice(&format!("gpupower job {id}"));
        purged
            .assert_output_contains("Idle: 2 of 8 GPUs (n1 GPU 3, n2 GPU 3)")
            .assert_output_contains(&format!("({total} J)"))
            .assert_success();

        cluster.query_database("update sandbox_job_table set system_comment = null");
        cluster
            .run_as_alice(&format!("gpupower job {id}"))
            .assert_output_contains("purged");

        cluster
            .run_as_root("echo 'mode = ' >/etc/gpupower/gpupower.toml")
            .assert_success();
        let broken = cluster.run_as_alice(&format!("gpupower job {id}"));
        broken
            .assert_output_contains("gpupower.toml")
            .assert_output_contains(&format!("({total} J)"))
            .assert_success();
    });
}

#[test]
fn sums_arrays_components_and_requeued_runs() {
    // Only the backfill scheduler starts heterogeneous jobs.
    let scheduler = "SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1";
    run_in_sandbox(
        ClusterSpec::default().nodes(2).slurm_conf(scheduler),
        |cluster| {
            let load = "gpu-load --seconds 0.5";
            let array = cluster.run_job("--array=0-2 --gpus=1", load);
            let sum = wait_for_job_json(cluster, array, 3);
            assert_eq!(sum["energy_j"], sum_joules(&sum["runs"]));
            assert_eq!((&sum["gpus"], &sum["nodes"]), (&3.into(), &"3/3".into()));
            for task in 0..3 {
                let task = format!("{array}_{task}");
                let energy = wait_for_job_json(cluster, &task, 1)["energy_j"].to_string();
                assert_eq!(energy, cluster.wait_for_record(&task)["energy_j"]);
            }
            let raw = cluster.query_sacct(format!("{array}_0"), "jobidraw");
            assert_eq!(
                wait_for_job_json(cluster, raw, 1)["job"],
                format!("{array}_0")
            );
            let table = cluster.run_as_alice(&format!("gpupower job {array}"));
            table
                .assert_output_contains("the sum of 3 runs")
                .assert_output_contains(&format!("{array}_2"));
            let node_count = sum["distinct_nodes"].as_u64().unwrap();
            assert!((1..=2).contains(&node_count));
            table.assert_output_contains(&format!("3 on {node_count} node"));
            for task in 0..3 {
                assert_eq!(sum["runs"][task]["job"], format!("{array}_{task}"));
            }

            let het = cluster.run_job("-w n1 --gpus=1 : -w n2 --gpus=2", load);
            assert_eq!(wait_for_job_json(cluster, het, 2)["gpus"], 3);
            assert_eq!(wait_for_job_json(cluster, format!("{het}+0"), 1)["gpus"], 1);
            assert_eq!(wait_for_job_json(cluster, format!("{het}+1"), 1)["gpus"], 2);
            assert_eq!(
                wait_for_job_json(cluster, het + 1, 1)["job"],
                format!("{het}+1")
            );

            let script =
                format!("{load}; echo loaded; [ -n \"$SLURM_RESTART_COUNT\" ] || sleep 60");
            let requeued = cluster.submit_job("--gpus=1", &script);
            wait_until("the first run", 30, || {
                cluster.read_job_output(requeued).contains("loaded")
            });
            cluster
                .run_as_root(&format!("scontrol requeue {requeued}"))
                .assert_success();
            wait_until("the first run's record", 30, || {
                let output = cluster.run_as_alice(&format!("gpupower job {requeued}"));
                output.stdout.contains("at least") && output.stdout.contains("has not finished")
            });
            start_requeued_job(cluster, requeued);
            let both = wait_for_job_json(cluster, requeued, 2);
            assert_eq!(both["runs"][0]["state"], "REQUEUED");
            assert_eq!(both["energy_j"], sum_joules(&both["runs"]));

            // In later releases, the row of a completed run does not show that it was requeued.
            cluster.wait_until_finished(requeued);
            cluster
                .run_as_root(&format!("scontrol requeue {requeued}"))
                .assert_success();
            start_requeued_job(cluster, requeued);
            let json = wait_for_job_json(cluster, requeued, 3);
            assert_eq!(json["energy_j"], sum_joules(&json["runs"]));
        },
    );
}

#[test]
fn explains_missing_energy_reading() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let assert_refused = |id: &dyn std::fmt::Display, status, expected: &str| {
            wait_until(expected, 30, || {
                let output = cluster.run_as_alice(&format!("gpupower job -- '{id}'"));
                output.status == Some(status) && output.stderr.contains(expected)
            });
        };
        assert_refused(&"1,2", 2, "looks like 123");
        assert_refused(&"--allusers", 2, "looks like 123");
        assert_refused(&"1.0", 2, "without a step");
        assert_refused(&999, 1, "sacct shows no job 999");
        assert_refused(&cluster.submit_job("", "sleep 60"), 1, "still running");
        let held = cluster.submit_job("--gpus=1 --hold", "true");
        assert_refused(&held, 1, "still pending");
        cluster
            .run_as_alice(&format!("scancel {held}"))
            .assert_success();
        assert_refused(&held, 1, "never started");
        let forged = "--comment 'gpupower/1 profile=none energy_j=1 gpus=1 nodes=1/1 status=ok'";
        assert_refused(&cluster.run_job(forged, "true"), 1, "had no GPUs");
    });
}

#[test]
fn waits_for_the_final_record() {
    run_in_sandbox(ClusterSpec::default().nodes(4), |cluster| {
        let job = submit_blocking_job(cluster, "-N4 --gpus-per-node=1");
        let script = format!("gpupower job {job} --format json >/tmp/afterany.json");
        let dependent = cluster.submit_job(&format!("--dependency=afterany:{job}"), &script);
        let mut command = cluster
            .login_shell()
            .user("alice")
            .command(&format!("gpupower job {job} --wait --format json"));
        let waiter = command
            .stdout(std::process::Stdio::piped())
            .spawn()
            .unwrap();
        signal_blocking_script(job);
        cluster.wait_until_finished(dependent);
        let expected = json!({
            "energy_j": cluster.wait_for_record(job)["energy_j"].parse::<u64>().unwrap(),
            "nodes": "4/4",
        });
        let outputs = [
            std::fs::read("/tmp/afterany.json").unwrap(),
            waiter.wait_with_output().unwrap().stdout,
        ];
        for output in outputs {
            assert_json_contains(&serde_json::from_slice(&output).unwrap(), &expected);
        }

        let output =
            cluster.run_as_alice(&format!("SLURM_JOB_ID={job} gpupower job --format json"));
        assert_json_contains(&parse_json(output), &expected);
        let output = cluster.run_as_alice("gpupower job");
        assert_eq!(
            output.assert_output_contains("give a job ID").status,
            Some(2)
        );
        let output = cluster.run_as_alice("srun --gpus=1 gpupower job --wait");
        output
            .assert_output_contains("would never return")
            .assert_failure();
        let output = cluster.run_as_alice("gpupower job 999 --wait");
        output
            .assert_output_contains("shows no job 999")
            .assert_failure();

        // The controller has lost its state, and gives a recent job's ID to the next one.
        let (next_id, now) = (dependent + 2, jiff::Timestamp::now().as_second());
        insert_job_row(
            cluster,
            next_id,
            now - 100,
            &format_record("energy_j=66735"),
            "",
        );
        assert_eq!(cluster.run_job("--gpus=1 -J old", LOAD_COMMAND), next_id);
        let json = wait_for_job_json(cluster, next_id, 1);
        assert!(json["energy_j"].as_u64() < Some(66_735), "{json}");
    });
}

#[test]
fn shows_estimates_and_compares_jobs() {
    run_in_sandbox(ClusterSpec::default().gpupower_toml(FACTORS), |cluster| {
        let plain = format_record("energy_j=4500000 avg_w=625 limit_w=700");
        let tuned = format_record(&format!(
            "energy_j=3600000 avg_w=486 limit_w=700 {TUNING_KEYS}"
        ));
        insert_job_row(cluster, 101, MARCH, &plain, "");
        insert_job_row(
            cluster,
            102,
            MARCH,
            &tuned,
            ", time_start = time_start - 108",
        );
        insert_job_row(
            cluster,
            103,
            MARCH,
            &format_record("energy_j=9 gpus=4"),
            ", state = 6",
        );

        let text = cluster.run_as_alice("gpupower job 102");
        println!("{text}");
        text.assert_output_contains("an estimated 0.25 kWh (0.20 to 0.30), 20.0% of the baseline")
            .assert_output_contains("an estimated 2.7% (2.4 to 3.0%), with a bound of 3%")
            .assert_output_contains("Settled on max_gpu_clock=1410MHz");
        assert!(!text.stdout.contains("Try"));
        let json = parse_json(cluster.run_as_alice("gpupower job 102 --format json"));
        assert_json_contains(&json, &json!({"saved_j": 900_000, "slowdown_pct": 2.7}));
        let expected = json!({"saved_j_interval": [720_000, 1_080_000], "saved_cost": 0.0625});
        assert_json_contains(&json["estimate"], &expected);
        let text = cluster.run_as_alice("gpupower job 101");
        text.assert_output_contains("Try --power-profile auto");
        assert!(!text.stdout.contains("Saved"));

        let text = cluster.run_as_alice("gpupower compare 101 102");
        println!("{text}");
        text.assert_output_contains("1.00 kWh (-20.0%)")
            .assert_output_contains("1:01:48 (+3.0%)")
            .assert_output_contains("0.25 EUR (-20.0%)");
        assert!(!text.assert_success().contains("not comparable"));
        let text = cluster.run_as_alice("gpupower compare 101 103");
        text.assert_output_contains("not comparable")
            .assert_output_contains("Job 103 did not run to completion");
        let json = parse_json(cluster.run_as_alice("gpupower compare 101 102 103 --format json"));
        assert_eq!(
            (&json["comparable"], &json["warnings"][0]["kind"]),
            (&json!(false), &json!("size"))
        );
        assert_eq!(
            json["jobs"][1]["energy_change_pct"]
                .as_f64()
                .map(f64::round),
            Some(-20.0)
        );
        assert_eq!(cluster.run_as_alice("gpupower compare 101").status, Some(2));
        cluster
            .run_as_alice("gpupower compare 101 999")
            .assert_output_contains("no job 999")
            .assert_failure();
    });
}

#[test]
fn shows_a_running_job_and_logs_energy_from_python() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        let job = submit_blocking_job(cluster, "-N2 --gpus-per-node=2 --power-profile 500W");
        let command = format!("gpupower job {job} --format json");
        let live = parse_json(cluster.run_as_alice(&command));
        let expected =
            json!({"state": "RUNNING", "nodes": "2/2", "gpus": 4, "limit_w": 500, "status": "ok"});
        assert_json_contains(&live, &expected);
        assert!(
            live["energy_j"].as_u64() > Some(0) && live["power_w"].is_u64(),
            "{live}"
        );
        assert_json_contains(&parse_json(cluster.run_as_root(&command)), &expected);
        let text = cluster.run_as_alice(&format!("gpupower job {job}"));
        println!("{text}");
        text.assert_output_contains("RUNNING for")
            .assert_output_contains(" W now");
        cluster
            .run_as_bob(&command)
            .assert_output_contains("did not report")
            .assert_failure();

        // With an empty PATH no Slurm command can run.
        let local = "env PATH= /usr/local/bin/gpupower job --format json";
        let output = cluster.run_as_alice(&format!(
            "srun --jobid={job} --overlap -N1 -n1 {local} --local"
        ));
        assert_json_contains(
            &parse_json(output),
            &json!({"job": job.to_string(), "gpus": 2}),
        );
        let output = cluster.run_as_alice(&format!("srun --gpus=1 -J own {local}"));
        assert_json_contains(
            &parse_json(output),
            &json!({"name": "own", "gpus": 1, "state": "RUNNING"}),
        );

        signal_blocking_script(job);
        let recorded = parse_json(cluster.run_as_alice(&format!("{command} --wait")));
        assert!(recorded["energy_j"].as_u64() >= live["energy_j"].as_u64());

        let recipe = "Log energy from Python";
        let training = "subprocess.run(['gpu-load', '--seconds', '1'], check=True)";
        let program = extract_recipe_block(recipe, "python").replace("train_one_epoch()", training);
        write_file("/tmp/train.py", &program, 0o644);
        let output =
            cluster.run_as_alice(&format!("cd /tmp; {}", extract_recipe_block(recipe, "sh")));
        let log = output.assert_success();
        for epoch in 0..2 {
            let prefix = format!("epoch {epoch}: ");
            let joules = log
                .lines()
                .find_map(|line| line.strip_prefix(&prefix)?.strip_suffix(" J")?.parse().ok());
            assert!(joules > Some(100_u64), "{log}");
        }
    });
}
