//! Every joule belongs to exactly one run, and nobody else's text is touched.

use gpupower_sandbox::{Cluster, ClusterSpec, NodeSpec, Record, run_in_sandbox, wait_for};

use crate::common::*;

/// The records on all of a job's rows, oldest first, once `count` rows have one.
#[track_caller]
pub fn wait_for_run_records(cluster: &Cluster, job: u32, count: usize) -> Vec<Record> {
    wait_for(&format!("{count} records of job {job}"), 60, || {
        let text = cluster
            .run_as_root(&format!("sacct -X -D -n -P -j {job} -o admincomment"))
            .assert_success();
        let all: Vec<Record> = text
            .lines()
            .filter(|line| line.starts_with("gpupower/1"))
            .map(parse_record)
            .collect();
        (all.len() == count).then_some(all)
    })
}

#[test]
fn each_task_of_an_array_gets_its_own_record() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let before = cluster.sim("n1").gpus();
        let script = format!(
            "echo $SLURM_JOB_GPUS >/tmp/task$SLURM_ARRAY_TASK_ID\ngpu-load --seconds 0.$SLURM_ARRAY_TASK_ID\n{BLOCKING_SCRIPT}"
        );
        let leader =
            cluster.submit_job(&format!("{TRAINING_OPTION} --gpus=1 --array=1-4"), &script);
        (leader..leader + 4).for_each(wait_until_started);
        // The task with the array's own ID ends last, where a bare ID would overwrite the others.
        for task in (leader..leader + 4).rev() {
            cluster
                .run_as_alice(&format!("touch /tmp/finish-{task}"))
                .assert_success();
        }
        cluster.wait_until_finished(leader);
        wait_until_published(cluster);
        for task in 1..=4 {
            let minor: u32 = std::fs::read_to_string(format!("/tmp/task{task}"))
                .unwrap()
                .trim()
                .parse()
                .unwrap();
            let joules =
                (cluster.sim("n1").gpu(minor).energy_mj - before[minor as usize].energy_mj + 500)
                    / 1000;
            assert_record_matches(
                &cluster.wait_for_record(format!("{leader}_{task}")),
                &format!("energy_j={joules} gpus=1 status=ok"),
            );
        }
    });
}

#[test]
fn each_component_of_a_heterogeneous_job_gets_its_own_profile_and_record() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .profiles_toml(CAP_AND_LOCK_PROFILE)
        .slurm_conf("SchedulerParameters=bf_interval=1,batch_sched_delay=0");
    run_in_sandbox(spec, |cluster| {
        let args =
            format!("{TRAINING_OPTION} --gpus=1 -w n1 : --power-profile both --gpus=2 -w n2");
        let before = cluster.sim("n2").gpus();
        let job = cluster.run_job(&args, &format!("srun --het-group=1 {LOAD_COMMAND}"));
        let used: u64 = cluster
            .sim("n2")
            .gpus()
            .iter()
            .zip(before)
            .map(|(now, then)| now.energy_mj - then.energy_mj)
            .sum();
        assert_record_matches(
            &cluster.wait_for_record(format!("{job}+0")),
            "profile=MAX-Q-Training gpus=1 limit_w=595 status=ok",
        );
        let expected = format!(
            "profile=both gpus=2 energy_j={} limit_w=500 steps= status=ok",
            (used + 500) / 1000
        );
        assert_record_matches(&cluster.wait_for_record(format!("{job}+1")), &expected);
    });
}

#[test]
fn each_run_of_a_requeued_job_has_its_own_row() {
    for nodes in [1, 2] {
        run_in_sandbox(ClusterSpec::default().nodes(nodes), |cluster| {
            let meter = EnergyMeter::start(cluster);
            let job = submit_blocking_job(
                cluster,
                &format!("{TRAINING_OPTION} -N{nodes} --gpus-per-node=2"),
            );
            let (first, meter) = (meter.joules(cluster), EnergyMeter::start(cluster));
            cluster
                .run_as_root(&format!("scontrol requeue {job}"))
                .assert_success();
            start_requeued_job(cluster, job);
            wait_until_started(job);
            unblock_job(cluster, job);
            wait_until_published(cluster);
            for (record, joules) in wait_for_run_records(cluster, job, 2)
                .iter()
                .zip([first, meter.joules(cluster)])
            {
                assert_record_matches(
                    record,
                    &format!("energy_j={joules} nodes={nodes}/{nodes} status=ok"),
                );
            }
            assert_default_settings(cluster);
        });
    }
}

#[test]
fn preempted_run_records_energy_and_restores_gpus() {
    let conf = "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n\
                PartitionName=night Nodes=ALL PriorityTier=5 State=UP";
    run_in_sandbox(
        ClusterSpec::default()
            .gpus(NodeSpec::new("H100", 1))
            .slurm_conf(conf),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let victim = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1"));
            let (first, meter) = (meter.joules(cluster), EnergyMeter::start(cluster));
            let urgent = cluster.run_job("-p night --gpus=1", LOAD_COMMAND);
            assert_record_matches(
                &cluster.wait_for_record(urgent),
                &format!("energy_j={} limit_w=700 status=ok", meter.joules(cluster)),
            );
            assert_record_matches(
                &wait_for_run_records(cluster, victim, 1)[0],
                &format!("energy_j={first} limit_w=595 status=ok"),
            );
        },
    );
}

#[test]
fn cancelled_timed_out_and_instant_jobs_are_recorded() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        for (end, state) in [
            ("scancel JOB", "CANCELLED"),
            ("scontrol update job=JOB endtime=now+1", "TIMEOUT"),
        ] {
            let meter = EnergyMeter::start(cluster);
            let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} --gpus=1 -t 5"));
            cluster
                .run_as_root(&end.replace("JOB", &job.to_string()))
                .assert_success();
            cluster.wait_until_finished(job);
            assert_text_contains(&cluster.wait_for_final_state(job), state);
            assert_record_matches(
                &cluster.wait_for_record(job),
                &format!("energy_j={} status=ok", meter.joules(cluster)),
            );
            assert_text_contains(&cluster.read_job_output(job), "GPU energy on n1");
        }
        // Shorter than its row takes to appear on 22.05.
        let job = cluster.run_job(&format!("{TRAINING_OPTION} --gpus=1"), "true");
        assert_record_matches(&cluster.wait_for_record(job), "limit_w=595 status=ok");
        assert_default_settings(cluster);
    });
}

#[test]
fn a_shrunk_job_has_one_total_for_all_its_nodes() {
    run_in_sandbox(ClusterSpec::default().nodes(3), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} -N3 --gpus-per-node=1"));
        cluster.wait_until("its row", 30, || {
            cluster.query_sacct(job, "state") == "RUNNING"
        });
        cluster
            .run_as_alice(&format!(
                "sleep 1; scontrol update job={job} nodelist=n[1-2]"
            ))
            .assert_success();
        cluster.wait_until("n3 to be restored", 30, || {
            cluster.sim("n3").gpu(0).is_stock()
        });
        cluster.wait_until("n3's record to wait for the job's end", 30, || {
            list_spool_entries(cluster, "n3").len() == 1
        });
        unblock_job(cluster, job);
        wait_until_published(cluster);
        let last = cluster.query_sacct(job, "admincomment");
        assert_record_matches(
            &parse_record(last.lines().last().unwrap()),
            &format!(
                "energy_j={} gpus=3 nodes=3/3 status=ok",
                meter.joules(cluster)
            ),
        );
        assert_eq!(
            query_job_json(cluster, job)["energy_j"].to_string(),
            meter.joules(cluster)
        );
    });
}

#[test]
fn crashed_node_gives_partial_total_until_its_node_record_is_published() {
    run_in_sandbox(ClusterSpec::default().nodes(3), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(
            cluster,
            &format!("{TRAINING_OPTION} -N3 --gpus-per-node=2 --no-requeue"),
        );
        cluster.crash_node("n3");
        cluster
            .run_as_root("scontrol update node=n3 state=down reason=dead")
            .assert_success();
        cluster.wait_until("both other nodes", 90, || {
            cluster
                .query_sacct(job, "admincomment")
                .contains(" nodes=2/3 ")
        });
        assert_record_matches(
            &cluster.wait_for_record(job),
            "gpus=6 nodes=2/3 status=partial",
        );
        cluster.slurmd("n3").start();
        cluster.wait_until("the last node", 60, || {
            cluster.wait_for_record(job)["nodes"] == "3/3"
        });
        assert_record_matches(
            &cluster.wait_for_record(job),
            &format!("energy_j={} gpus=6", meter.joules(cluster)),
        );
        assert!(cluster.sim("n3").gpu(0).is_stock());
    });
}

#[test]
fn run_requeued_by_node_failure_records_energy_of_remaining_nodes() {
    run_in_sandbox(ClusterSpec::default().nodes(3), |cluster| {
        let job = submit_blocking_job(
            cluster,
            &format!("{TRAINING_OPTION} -N2 --gpus-per-node=1 -w n[1-2]"),
        );
        cluster.wait_until("its row", 30, || {
            cluster.query_sacct(job, "state") == "RUNNING"
        });
        cluster.crash_node("n2");
        cluster
            .run_as_root("scontrol update node=n2 state=down reason=dead")
            .assert_success();
        assert_record_matches(
            &wait_for_run_records(cluster, job, 1)[0],
            "nodes=1/2 status=partial",
        );
        assert_text_contains(
            &cluster
                .run_as_root(&format!("sacct -X -D -n -P -j {job} -o state,admincomment"))
                .assert_success(),
            "NODE_FAIL|gpupower/1",
        );
    });
}

/// Writes `text` with SQL, as a site's tool might, so that every release keeps its letter case.
pub fn write_job_column(cluster: &Cluster, job: u32, column: &str, text: &str) {
    cluster.wait_until("its row", 30, || {
        !cluster.query_sacct(job, "state").is_empty()
    });
    cluster.query_database(&format!(
        "update sandbox_job_table set {column}='{text}' where id_job={job}"
    ));
}

#[test]
fn comments_of_other_tools_are_preserved() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        const JOBSTATS: &str = "JS1:H4sIAbC+/w==";
        let fields = |job| cluster.query_sacct(job, "admincomment,systemcomment,comment");

        // The controller's text reaches the database only with the job's end.
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, "-N2 --gpus-per-node=1 --comment Mine");
        cluster
            .run_as_root(&format!(
                "scontrol update job={job} admincomment={JOBSTATS}"
            ))
            .assert_success();
        unblock_job(cluster, job);
        wait_until_published(cluster);
        assert!(
            fields(job).starts_with(&format!("{JOBSTATS}|gpupower/1 "))
                && fields(job).ends_with("|Mine"),
            "{}",
            fields(job)
        );
        assert_record_matches(
            &parse_record(&cluster.query_sacct(job, "systemcomment")),
            &format!("energy_j={} nodes=2/2", meter.joules(cluster)),
        );

        // Jobstats overwrites the record a few seconds after the end.
        let meter = EnergyMeter::start(cluster);
        let job = cluster.run_job("--gpus=1", LOAD_COMMAND);
        wait_until_published(cluster);
        write_job_column(cluster, job, "admin_comment", JOBSTATS);
        assert_eq!(
            query_job_json(cluster, job)["energy_j"].to_string(),
            meter.joules(cluster)
        );

        for (system, comment) in [("Burst Buffer", ""), ("Burst Buffer", "mine too")] {
            let meter = EnergyMeter::start(cluster);
            let job = submit_blocking_job(
                cluster,
                &format!("-N2 --gpus-per-node=1 --comment '{comment}'"),
            );
            write_job_column(cluster, job, "admin_comment", JOBSTATS);
            write_job_column(cluster, job, "system_comment", system);
            unblock_job(cluster, job);
            wait_until_published(cluster);
            let start = format!(
                "{JOBSTATS}|{system}|{}",
                if comment.is_empty() {
                    "gpupower/1 "
                } else {
                    comment
                }
            );
            assert!(fields(job).starts_with(&start), "{}", fields(job));
            assert_eq!(
                query_job_json(cluster, job)["energy_j"].to_string(),
                meter.joules(cluster)
            );
        }
    });
}

#[test]
fn forged_user_record_is_ignored() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = submit_blocking_job(cluster, "-N2 --gpus-per-node=1");
        write_job_column(cluster, job, "admin_comment", "taken");
        write_job_column(cluster, job, "system_comment", "taken");
        unblock_job(cluster, job);
        wait_until_published(cluster);
        let row = cluster.query_sacct(job, "dbindex");
        for forged in [
            format!("gpupower-part/1 job={job} row={row} node=n9 ms=1 gpu=id:0,mj:1000000"),
            "gpupower/1 profile=none energy_j=1 gpus=2 nodes=9/9 status=ok".to_owned(),
        ] {
            cluster
                .run_as_alice(&format!(
                    "sacctmgr -i modify job where jobid={job} set comment='{forged}'"
                ))
                .assert_success();
        }
        assert_eq!(
            query_job_json(cluster, job)["energy_j"].to_string(),
            meter.joules(cluster)
        );
    });
}

#[test]
fn record_field_is_configurable() {
    run_in_sandbox(
        ClusterSpec::default()
            .nodes(2)
            .gpupower_toml("record_field = \"system_comment\""),
        |cluster| {
            let job = cluster.run_job("-N2 --gpus-per-node=1", "true");
            wait_until_published(cluster);
            assert!(
                cluster
                    .query_sacct(job, "admincomment,comment,systemcomment")
                    .starts_with("||gpupower/1 ")
            );
            assert_eq!(
                cluster.query_database(
                    "select count(*) from sandbox_job_table where admin_comment is null"
                ),
                "1"
            );
        },
    );
}

#[test]
fn throttling_is_recorded_by_cause_for_each_gpu() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        let job = submit_blocking_job(cluster, &format!("{TRAINING_OPTION} -N2 --gpus-per-node=1"));
        cluster.sim("n2").edit(0, |gpu| {
            (gpu.thermal_ns, gpu.brake_ns) =
                (gpu.thermal_ns + 200_000_000, gpu.brake_ns + 100_000_000)
        });
        unblock_job(cluster, job);
        let record = cluster.wait_for_record(job);
        assert!(
            ["cap_pct", "heat_pct", "brake_pct"]
                .iter()
                .all(|key| record.contains_key(*key)),
            "{record:?}"
        );
        assert_text_contains(
            cluster
                .query_sacct(job, "systemcomment")
                .split(" node=index:1,")
                .nth(1)
                .unwrap(),
            "heat:200,brake:100",
        );
    });
}

#[test]
fn consumed_energy_is_filled_where_slurm_allows_and_never_replaced() {
    run_in_sandbox(
        ClusterSpec::default().gpupower_toml("consumed_energy = true"),
        |cluster| {
            let meter = EnergyMeter::start(cluster);
            let job = cluster.run_job("--gpus=1", LOAD_COMMAND);
            assert_record_matches(&cluster.wait_for_record(job), "status=ok");
            let consumed_energy = cluster.query_sacct(job, "consumedenergyraw");
            if cluster.slurm_release() < (25, 11) {
                // sacctmgr cannot modify a job's TRES, so no value can be filled in or replaced.
                assert!(["", "0"].contains(&&*consumed_energy), "{consumed_energy}");
                let attempt = format!("sacctmgr -i modify job where jobid={job} set tres=energy=1");
                let error = cluster.run_as_root(&attempt).assert_failure();
                assert_text_contains(&error, "Unknown option: tres=");
                return;
            }
            assert_eq!(consumed_energy, meter.joules(cluster));

            // Another plugin stores its value before the node record is published.
            cluster
                .node_shell("n1")
                .run("mv /usr/bin/sacctmgr /usr/bin/later")
                .assert_success();
            let job = cluster.run_job("--gpus=1", LOAD_COMMAND);
            cluster.wait_until("its whole row", 30, || {
                cluster.query_sacct(job, "state,user") == "COMPLETED|alice"
            });
            cluster.query_database(&format!(
                "update sandbox_job_table set tres_alloc='1=1,3=777,4=1,1001=1' where id_job={job}"
            ));
            cluster
                .node_shell("n1")
                .run("sleep 1; mv /usr/bin/later /usr/bin/sacctmgr")
                .assert_success();
            cluster.wait_for_record(job);
            assert_text_contains(&cluster.query_sacct(job, "alloctres"), "energy=777");
        },
    );
}

#[test]
fn slurms_commands_are_found_outside_path() {
    let spec = ClusterSpec::default().gpupower_toml("slurm_bin_dir = \"/opt/slurm\"");
    run_in_sandbox(spec, |cluster| {
        cluster.run_as_root(
            "mkdir /opt/slurm && mv /usr/bin/sacctmgr /opt/slurm && cp /usr/bin/sacct /opt/slurm",
        )
        .assert_success();
        assert_record_matches(
            &cluster.wait_for_record(cluster.run_job("--gpus=1", LOAD_COMMAND)),
            "status=ok",
        );
    });
}

#[test]
fn the_record_names_the_profile_that_the_work_ran_under() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let meter = EnergyMeter::start(cluster);
        let job = cluster.run_job(
            "--power-profile none,power_limit=400W --gpus=1",
            &format!("srun --power-profile none {LOAD_COMMAND}"),
        );
        let record = cluster.wait_for_record(job);
        let joules = meter.joules(cluster);
        let expected = format!("profile=none energy_j={joules} limit_w=700 steps=1 status=ok");
        assert_record_matches(&record, &expected);
        assert_text_contains(&record["segments"], "limit_w:400");
    });
}
