//! Cost, savings and account attribution in reports.

use std::collections::HashMap;
use std::fs;

use gpupower_sandbox::{Cluster, ClusterSpec, run_in_sandbox};
use serde_json::json;

use crate::common::assert_text_contains;
use crate::report::{
    TUNING_KEYS, assert_json_contains, collect_group_energies, extract_recipe_block, format_record,
    insert_job_row, parse_json, query_report,
};

const RECIPE: &str = "Bill a month";
/// 2026-12-01T00:00:00 UTC.
const DECEMBER: i64 = 1_796_083_200;
const DAY: i64 = 86_400;
const ONE_KWH: &str = "energy_j=3600000";

fn read_csv(path: &str) -> Vec<HashMap<String, String>> {
    let text = fs::read_to_string(path).expect(path);
    let mut lines = text.lines().map(|line| line.split(',').map(str::to_owned));
    let header: Vec<_> = lines.next().expect("a header").collect();
    lines
        .map(|cells| header.iter().cloned().zip(cells).collect())
        .collect()
}

/// Every job uses 1 kWh. `physics` has one in November, and 14 in December before the price
/// changes; its sub-account `optics` has a self-tuning one at the change, and `chem` one before.
fn insert_jobs(cluster: &Cluster) {
    let script = "set -e; sacctmgr -i add account optics parent=physics
        sacctmgr -i add user bob account=optics; sacctmgr -i add qos urgent";
    cluster.run_as_root(script).assert_success();
    let record = format_record(ONE_KWH);
    for day in 0..=14 {
        insert_job_row(
            cluster,
            100 + day,
            DECEMBER + i64::from(day) * DAY - 7200,
            &record,
            "",
        );
    }
    let tuned = format_record(&format!("{ONE_KWH} {TUNING_KEYS}"));
    let optics = ", account = 'optics', id_qos = (select id from qos_table where name = 'urgent')";
    insert_job_row(cluster, 120, DECEMBER + 14 * DAY, &tuned, optics);
    insert_job_row(
        cluster,
        121,
        DECEMBER + 14 * DAY - 1,
        &record,
        ", account = 'chem'",
    );
    cluster.query_database(
        "update sandbox_job_table set id_qos = (select id from qos_table where name = 'normal')
         where id_job != 120;
         update sandbox_job_table set id_assoc =
           (select id_assoc from sandbox_assoc_table where acct = account and user != '')",
    );
}

#[test]
fn bills_a_month_as_the_manual_says() {
    // slurmdbd refuses the month, as it does an answer that is too large, so the report splits it.
    let spec = ClusterSpec::default()
        .gpupower_toml(extract_recipe_block(RECIPE, "toml"))
        .slurmdbd_conf("MaxQueryTimeRange=3-00:00:00");
    run_in_sandbox(spec, |cluster| {
        insert_jobs(cluster);
        let script = format!("set -e; cd /tmp\n{}", extract_recipe_block(RECIPE, "sh"));
        cluster.run_as_alice(&script).assert_success();

        let accounts = read_csv("/tmp/accounts.csv");
        let expected_rows = [
            // 1.25 * (14 * 0.18 + 0.20), and the saving at the new price.
            ["physics", "15.0", "18.75", "3.4", "5.625", "0.0625"],
            ["chem", "1.0", "1.25", "0.225", "0.375", ""],
        ];
        assert_eq!(accounts.len(), expected_rows.len(), "{accounts:?}");
        for (row, expected) in accounts.iter().zip(expected_rows) {
            let columns = [
                "account",
                "kwh",
                "facility_kwh",
                "cost",
                "co2_kg",
                "saved_cost",
            ];
            assert_eq!(columns.map(|column| &row[column]), expected);
            assert_eq!(
                ["period_start", "period_end", "currency"].map(|column| &row[column]),
                [
                    "2026-12-01T00:00:00+00:00",
                    "2027-01-01T00:00:00+00:00",
                    "EUR"
                ]
            );
        }
        assert_eq!(read_csv("/tmp/jobs.csv").len(), 16);
        let page = fs::read_to_string("/tmp/energy.html").unwrap();
        for expected in [
            "on sandbox",
            "from 2026-12-15, 0.2 EUR per kWh",
            "PUE 1.25",
            "+1500.0% against",
        ] {
            assert_text_contains(&page, expected);
        }

        // A user's time zone does not move a job to another rate.
        let job = parse_json(cluster.run_as_alice("TZ=JST-9 gpupower job 121 --format json"));
        assert!(
            job["cost"]
                .as_f64()
                .is_some_and(|cost| (cost - 0.225).abs() < 1e-9),
            "{job}"
        );
        let table = cluster.run_as_alice("gpupower report --month 2026-12 --by job --previous");
        println!("{table}");
        table
            .assert_output_contains("Only the 10 of 16 GPU jobs")
            .assert_output_contains("an estimated 0.25 kWh (0.20 to 0.30), 20.0% of the baseline")
            .assert_output_contains("none 93.8%, auto 6.2% of the GPU-hours");

        let kwh = 3_600_000;
        for (args, expected) in [
            ("--by account -A physics", json!({"physics": 15 * kwh})),
            (
                "--by account -A physics --rollup",
                json!({"physics": 16 * kwh}),
            ),
            (
                "--by account -A physics,optics --rollup",
                json!({"physics": 15 * kwh, "optics": kwh}),
            ),
            (
                "--by month,qos",
                json!({"2026-11,normal": kwh, "2026-12,normal": 15 * kwh, "2026-12,urgent": kwh}),
            ),
        ] {
            let json = query_report(cluster, &format!("-S 2026-11-01 -E 2027-01-01 {args}"));
            assert_eq!(collect_group_energies(&json), expected, "{args}");
        }

        let json = query_report(cluster, "--month 2026-12 --by profile --previous");
        assert_json_contains(
            &json["groups"][0],
            &json!({"profile": "none", "saved_j": null}),
        );
        let expected = json!({"saved_j": 900_000, "saved_kwh_low": 0.2, "saved_co2_kg": 0.09375});
        assert_json_contains(&json["total"], &expected);
        assert_json_contains(
            &json["previous"]["total"],
            &json!({"kwh": 1.0, "cost": 0.225}),
        );
        let expected =
            json!({"account": "physics", "kwh_without_profile": 14.0, "projected_saving_kwh": 2.8});
        assert_eq!(json["most_to_gain"][0], expected);
        let november = query_report(cluster, "--month 2026-11");
        assert_eq!(
            november["most_to_gain"][0]["projected_saving_kwh"],
            json!(null)
        );
    });
}
