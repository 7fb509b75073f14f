//! `gpupower report`.

use gpupower_sandbox::{Cluster, ClusterSpec, Output, run_in_sandbox};
use serde_json::{Value, json};

use crate::common::wait_until_published;

pub const FACTORS: &str = "[report]\nprice_per_kwh = 0.25\ncurrency = 'EUR'\nco2_kg_per_kwh = 0.5";
/// 2026-03-01T00:00:00 UTC.
pub const MARCH: i64 = 1_772_323_200;
pub const TUNING_KEYS: &str = "profile=auto saved_j=900000 saved_ci_j=720000/1080000 \
    slowdown_pct=2.7 slowdown_ci_pct=2.4/3 max_slowdown_pct=3 tuned_clock_mhz=1410";
const LOAD_COMMAND: &str = "gpu-load --seconds 0.5";

/// The first code block in `language` under the manual's heading `title`.
pub fn extract_recipe_block(title: &str, language: &str) -> &'static str {
    let manual = include_str!("../../docs/reports.md");
    let (_, recipe) = manual.split_once(&format!("# {title}\n")).expect(title);
    let (_, block) = recipe
        .split_once(&format!("```{language}\n"))
        .expect(language);
    block.split_once("```").expect("the block's end").0
}

pub fn parse_json(output: Output) -> Value {
    serde_json::from_str(&output.assert_success()).expect("JSON")
}

pub fn query_report(cluster: &Cluster, args: &str) -> Value {
    parse_json(cluster.run_as_root(&format!("gpupower report --format json {args}")))
}

/// Each group's joules.
pub fn collect_group_energies(report: &Value) -> Value {
    let groups = report["groups"].as_array().expect("groups").iter();
    let to_entry = |group: &Value| {
        (
            group["key"].as_str().unwrap().to_owned(),
            group["energy_j"].clone(),
        )
    };
    groups.map(to_entry).collect()
}

#[track_caller]
pub fn assert_json_contains(actual: &Value, expected: &Value) {
    for (key, value) in expected.as_object().expect("an object") {
        assert_eq!(actual.get(key), Some(value), "{key} in {actual:#}");
    }
}

fn wait_for_joules(cluster: &Cluster, job: u32) -> u64 {
    cluster.wait_for_record(job)["energy_j"].parse().unwrap()
}

pub fn format_record(keys: &str) -> String {
    format!("gpupower/1 {keys} profile=none gpus=2 nodes=1/1 status=ok")
}

/// A row of alice's with two GPUs, for the hour up to `end`. `assignments` starts with a comma.
pub fn insert_job_row(
    cluster: &Cluster,
    job: u32,
    end: i64,
    admin_comment: &str,
    assignments: &str,
) {
    cluster.query_database(&format!(
        "set sql_mode = '';
         insert into sandbox_job_table set id_job = {job}, job_name = 'old', id_user = 2001,
           id_assoc = (select id_assoc from sandbox_assoc_table where user = 'alice'),
           account = 'physics', `partition` = 'gpu', nodelist = 'n1', nodes_alloc = 1, state = 3,
           time_submit = {end} - 3600, time_eligible = {end} - 3600, time_start = {end} - 3600,
           time_end = {end}, het_job_offset = 4294967294, tres_alloc = '1=1,4=1,1001=2',
           admin_comment = '{admin_comment}';
         update sandbox_job_table set deleted = 0 {assignments} where id_job = {job} and time_end = {end}"
    ));
}

#[test]
fn sums_real_jobs_by_each_key_and_shows_a_user_no_more_than_sacct() {
    let spec = ClusterSpec::default().gpupower_toml(FACTORS);
    run_in_sandbox(spec.slurmdbd_conf("PrivateData=jobs"), |cluster| {
        let name = "-J '=1+1<script>x</script>'";
        let alice = cluster.run_job(
            &format!("--gpus=2 --power-profile max-q-hpc {name}"),
            LOAD_COMMAND,
        );
        let bob = cluster.submit_job_as("bob", "--gpus=1 -p night", LOAD_COMMAND);
        let no_gpu = cluster.run_job(
            &format!("--comment '{}'", format_record("energy_j=9")),
            "true",
        );
        cluster.wait_for_final_state(no_gpu);
        let (alice, bob) = (
            wait_for_joules(cluster, alice),
            wait_for_joules(cluster, bob),
        );

        for (args, expected) in [
            ("", json!({"alice": alice, "bob": bob})),
            ("-a --by account", json!({"physics": alice, "chem": bob})),
            ("--by partition", json!({"gpu": alice, "night": bob})),
            ("--by profile", json!({"MAX-Q-HPC": alice, "none": bob})),
            ("-u bob -S now-7days", json!({"bob": bob})),
            (
                "-A physics --start now-1hour --end tomorrow",
                json!({"alice": alice}),
            ),
            ("-r night,other", json!({"bob": bob})),
        ] {
            let args = format!(
                "{args}{}",
                if args.contains("now") {
                    ""
                } else {
                    " -S now-1day"
                }
            );
            assert_eq!(
                collect_group_energies(&query_report(cluster, &args)),
                expected,
                "{args}"
            );
        }
        let total = &query_report(cluster, "-S now-1day")["total"];
        assert_eq!(
            (&total["jobs"], &total["jobs_without_figure"]),
            (&json!(2), &json!(0))
        );
        // The last zone has no dates for its summer time, and the others are a day apart.
        for zone in ["Pacific/Kiritimati", "HST10", "CET-1CEST"] {
            let command = format!("TZ={zone} gpupower report -S now-1hour --format json");
            let json = parse_json(cluster.run_as_root(&command));
            assert_eq!(json["total"]["energy_j"], alice + bob, "{zone}");
        }
        let own = parse_json(cluster.run_as_bob("gpupower report -S now-1day --format json"));
        assert_eq!(collect_group_energies(&own), json!({"bob": bob}));
        cluster
            .run_as_bob("gpupower job 1")
            .assert_output_contains("not yours to see")
            .assert_failure();

        let table = cluster.run_as_alice("gpupower report -S now-1day");
        println!("{table}");
        table
            .assert_output_contains("The one GPU job has a valid energy reading")
            .assert_output_contains("GPU boards only");
        let csv = cluster.run_as_alice("gpupower report -S now-1day --by job --format csv");
        csv.assert_output_contains(&format!(
            "1,'=1+1<script>x</script>,alice,physics,MAX-Q-HPC,{alice},"
        ));
        assert!(csv.stderr.contains("GPU boards only"));
        let page = cluster
            .run_as_root("gpupower report -S now-1day --format html")
            .assert_success();
        assert!(page.contains("=1+1&#60;script&#62;") && page.contains("GPU boards only"));
        for reference in ["<script", "src=", "href=", "url(", "@import"] {
            assert!(!page.contains(reference), "{reference}");
        }
    });
}

#[test]
fn consecutive_periods_count_every_joule_once() {
    run_in_sandbox(ClusterSpec::default().gpupower_toml(FACTORS), |cluster| {
        for (job, end, joules) in [
            (101, MARCH - 1, 1),
            (102, MARCH, 10),
            (103, MARCH + 1800, 100),
        ] {
            insert_job_row(
                cluster,
                job,
                end,
                &format_record(&format!("energy_j={joules}")),
                "",
            );
        }
        let february = query_report(cluster, "-E 2026-03-01");
        assert_eq!(february["start"], "2026-02-01T00:00:00+00:00");
        assert_eq!(february["total"]["energy_j"], 1);
        assert_eq!(february["jobs_unfinished"], 2);
        let march = query_report(cluster, "-S 03/01/26 -E 2026-04-01T00:00");
        assert_eq!(march["total"]["energy_j"], 110);

        let days = "gpupower report --by day -S 2026-02-01 -E 2026-04-01 --format json";
        let query_in_zone = |zone| {
            collect_group_energies(&parse_json(
                cluster.run_as_root(&format!("TZ={zone} {days}")),
            ))
        };
        assert_eq!(
            query_in_zone("UTC0"),
            json!({"2026-02-28": 1, "2026-03-01": 110})
        );
        assert_eq!(query_in_zone("EST5"), json!({"2026-02-28": 111}));
        assert_eq!(query_in_zone("CET-1CEST"), json!({"2026-03-01": 111}));

        for (args, expected) in [
            ("-S yesterweek", "not a time that sacct knows"),
            ("-E ''", "not a time that sacct knows"),
            (
                "-S 2026-03-02 -E 2026-03-01",
                "does not end after it starts",
            ),
            ("-A ''", "expected names"),
            ("--by colour", "possible values"),
            ("--by job,user", "no other key"),
            ("--by user,user", "twice"),
            ("--month 2026-13", "such as 2026-12"),
            ("--month 2026-12 -S now", "cannot be used with"),
        ] {
            let output = cluster.run_as_root(&format!("gpupower report {args}"));
            assert_eq!(output.assert_output_contains(expected).status, Some(2));
        }
        cluster
            .run_as_root("gpupower report -u nobody-here")
            .assert_output_contains("nobody-here")
            .assert_failure();
        assert_eq!(
            query_report(cluster, "-S 1970-01-01")["total"]["energy_j"],
            111
        );
    });
}

#[test]
fn reports_missing_readings_without_double_counting() {
    run_in_sandbox(ClusterSpec::default().gpupower_toml(FACTORS), |cluster| {
        let (day, period) = (MARCH + 40_000, "-S 2026-03-01 -E 2026-04-01");
        let whole = format_record("energy_j=3600000 avg_w=500 idle_gpus=1 profile=Retired");
        insert_job_row(cluster, 101, day - 3600, &whole, ", state = 8192");
        insert_job_row(cluster, 101, day, &whole, "");
        let copy = format_record("energy_j=3600000 profile=retired status=counter-reset");
        insert_job_row(
            cluster,
            102,
            day,
            "JS1:x",
            &format!(", system_comment = '{copy}'"),
        );
        insert_job_row(cluster, 103, day, &format_record("status=unavailable"), "");
        insert_job_row(cluster, 104, day, "", &format!(", derived_es = '{whole}'"));
        insert_job_row(cluster, 105, day, "", ", tres_alloc = '1=1,4=1'");

        let json = query_report(cluster, &format!("--by profile {period}"));
        let expected = json!({"Retired": 7_200_000, "none": null, "(no record)": null});
        assert_eq!(collect_group_energies(&json), expected);
        let expected = json!({
            "energy_j": 7_200_000, "kwh": 2.0, "cost": 0.5, "co2_kg": 1.0, "avg_w": 500,
            "gpu_hours": 10.0, "idle_gpu_hours": 2.0,
            "jobs": 4, "jobs_without_figure": 2, "jobs_undercounted": 1,
        });
        assert_json_contains(&json["total"], &expected);
        let table = cluster.run_as_alice(&format!("gpupower report {period}"));
        table
            .assert_output_contains("2 of 4 GPU jobs had no valid energy reading")
            .assert_output_contains("1 job is too low");

        cluster
            .run_as_root("echo 'oops' >>/etc/gpupower/gpupower.toml")
            .assert_success();
        assert_eq!(
            query_report(cluster, period)["total"]["energy_j"],
            7_200_000
        );
    });
}

#[test]
fn reads_records_stored_only_in_transaction_log() {
    run_in_sandbox(ClusterSpec::default().nodes(2), |cluster| {
        let jobs = [(); 3].map(|()| cluster.run_job("-N2 --gpus-per-node=1", LOAD_COMMAND));
        let sum: u64 = jobs.iter().map(|&job| wait_for_joules(cluster, job)).sum();
        wait_until_published(cluster);
        let partial = format_record("energy_j=1 nodes=1/2 status=partial");
        for (job, columns) in jobs.into_iter().zip([
            "admin_comment = 'JS1:x', system_comment = 'burst buffer'".to_owned(),
            "admin_comment = null, system_comment = null, state = 1024".to_owned(),
            format!("admin_comment = '{partial}', system_comment = null"),
        ]) {
            cluster.query_database(&format!(
                "update sandbox_job_table set {columns} where id_job = {job}"
            ));
        }
        let total =
            &parse_json(cluster.run_as_alice("gpupower report -S now-1day --format json"))["total"];
        assert_eq!(total["energy_j"], sum, "{total}");
        assert_eq!(
            (&total["jobs"], &total["jobs_undercounted"]),
            (&json!(3), &json!(0))
        );
    });
}

#[test]
fn credits_segments_resizes_and_suspensions() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        // Shrunk from six GPUs to two before the period: 6 + 2 GPU-hours.
        let shrunk = format_record("energy_j=14400000 avg_w=500 gpus=6 idle_gpus=3 profile=shrunk");
        let six_gpus = ", state = 8192, tres_alloc = '1=1,4=1,1001=6'";
        insert_job_row(cluster, 101, MARCH - 60, "", six_gpus);
        insert_job_row(cluster, 101, MARCH + 3540, &shrunk, "");
        let suspended = format_record("energy_j=2160000 avg_w=300 limit_w=700 profile=suspended");
        insert_job_row(
            cluster,
            102,
            MARCH + 7200,
            &suspended,
            ", time_suspended = 1800",
        );
        let segmented = format_record(
            "energy_j=4000000 avg_w=556 segments=profile:low,gpu_ms:1800000,mj:400000000\
             /profile:none,gpu_ms:5400000,mj:3600000000",
        );
        insert_job_row(cluster, 103, MARCH + 7200, &segmented, "");

        let json = query_report(cluster, "--month 2026-03 --by profile");
        let expected_groups = [
            json!({"key": "shrunk", "gpu_hours": 8.0, "idle_gpu_hours": 4.0, "avg_w": 500, "jobs": 1}),
            json!({"key": "none", "gpu_hours": 1.5, "energy_j": 3_600_000, "jobs": 1}),
            json!({"key": "suspended", "gpu_hours": 1.0, "avg_w": 600, "jobs": 1}),
            json!({"key": "low", "gpu_hours": 0.5, "energy_j": 400_000, "jobs": 0}),
        ];
        for (index, expected) in expected_groups.iter().enumerate() {
            assert_json_contains(&json["groups"][index], expected);
        }
        let february = query_report(cluster, "--month 2026-02");
        assert_eq!(
            (&february["total"]["jobs"], &february["jobs_unfinished"]),
            (&json!(0), &json!(1))
        );

        let job = parse_json(cluster.run_as_alice("gpupower job 102 --format json"));
        let expected = json!({"seconds": 1800, "suspended_seconds": 1800, "avg_w": 600});
        assert_json_contains(&job, &expected);
        let job = parse_json(cluster.run_as_alice("gpupower job 103 --format json"));
        assert_json_contains(
            &job["segments"][0],
            &json!({"profile": "low", "energy_j": 400_000}),
        );
        cluster
            .run_as_alice("gpupower job 103")
            .assert_output_contains("Ran under");
    });
}
