//! The commands of docs/recipes.md, run as they are printed.

use gpupower_sandbox::{ClusterSpec, run_in_sandbox};

use crate::common::*;

const RECIPES: &str = include_str!("../../docs/recipes.md");

#[test]
fn recipes_measure_then_set_a_default_and_exempt_an_account() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let mut blocks = RECIPES
            .split("```sh\n")
            .skip(1)
            .filter_map(|text| text.split("```").next());
        let mut run_next_block = || {
            cluster
                .run_as_root(&format!("set -e\n{}", blocks.next().expect("a block")))
                .assert_success()
        };
        let assert_job_record = |user, options: &str, expected| {
            let job = cluster.submit_job_as(user, &format!("--gpus=1 {options}"), LOAD_COMMAND);
            assert_record_matches(&cluster.wait_for_record(job), expected);
        };

        run_next_block();
        assert_job_record("alice", "", "profile=none status=ok");
        assert_eq!(list_written_minors(cluster, "n1"), [0; 0]);
        assert_text_contains(&run_next_block(), "physics");

        run_next_block();
        assert_job_record("bob", "", "profile=auto status=ok");

        run_next_block();
        assert_job_record("alice", "", "profile=auto status=ok");
        assert_job_record("bob", "", "profile=none status=ok");
        assert_job_record("bob", TRAINING_OPTION, "limit_w=595 status=ok");
        assert_eq!(blocks.next(), None);
    });
}
