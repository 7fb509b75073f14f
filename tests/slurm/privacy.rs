//! Any user can list the transaction log, even with `PrivateData`.

use gpupower_sandbox::{ClusterSpec, run_in_sandbox};

use crate::accounting::write_job_column;
use crate::common::*;

#[test]
fn the_transaction_log_names_no_job_node_or_user_and_repeats_no_comment() {
    let spec = ClusterSpec::default()
        .nodes(2)
        .slurm_conf("PrivateData=jobs\nFirstJobId=7654321")
        .slurmdbd_conf("PrivateData=jobs")
        .timeout(300);
    run_in_sandbox(spec, |cluster| {
        let columns = ["admin_comment", "system_comment", "extra"];
        let column_count = if cluster.slurm_release() >= (23, 2) {
            3
        } else {
            2
        };
        // The last job has no empty field, so its record goes through the first job's row.
        for (node_count, taken_count) in [(1, 0), (2, 0), (2, 2), (2, column_count)] {
            let meter = EnergyMeter::start(cluster);
            let args = format!("-N{node_count} -w n1 --gpus-per-node=1 -J secret-name");
            let comment = if taken_count > 0 {
                " --comment 'Secret comment'"
            } else {
                ""
            };
            let job = submit_blocking_job(cluster, &(args + comment));
            for column in &columns[..taken_count] {
                write_job_column(cluster, job, column, "Secret text");
            }
            unblock_job(cluster, job);
            wait_until_published(cluster);
            assert_eq!(
                query_job_json(cluster, job)["energy_j"].to_string(),
                meter.joules(cluster)
            );
            if taken_count > 0 {
                let fields = cluster.query_sacct(job, "admincomment,systemcomment,comment");
                assert_eq!(fields, "Secret text|Secret text|Secret comment");
            }
        }
        let query = "select count(*) from sandbox_job_table \
                     where concat_ws('', admin_comment, system_comment, derived_es) like '%gpupower-log%'";
        assert_eq!(cluster.query_database(query), "0");

        let command = "sacctmgr -nP list transactions Action='Modify Job' format=where,info";
        let log = cluster.run_as_bob(command).assert_success().to_lowercase();
        assert!(log.matches(" detail=").count() >= 4, "{log}");
        for private_text in ["765432", "n1", "n2", "alice", "physics", "secret"] {
            assert!(!log.contains(private_text), "{private_text} in:\n{log}");
        }
    });
}
