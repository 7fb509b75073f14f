//! The option on a login node, which has no driver.

use gpupower_sandbox::{ClusterSpec, PLUGIN, Plugin, run_in_sandbox};

use crate::common::*;

#[test]
fn invalid_value_is_rejected_at_submission_with_its_cause() {
    for plugin in [Plugin::Required, Plugin::Optional] {
        run_in_sandbox(ClusterSpec::default().plugin(plugin), |cluster| {
            cluster
                .run_as_root("rm /usr/lib/libnvidia-ml.so*")
                .assert_success();
            for command in ["sbatch --wrap true", "salloc true", "srun true"] {
                let (program, rest) = command.split_once(' ').unwrap();
                cluster
                    .run_as_alice(&format!("{program} --help"))
                    .assert_output_contains("--power-profile=NAME");
                let refusal = cluster
                    .run_as_alice(&format!("{program} --power-profile MAXQ-Trainig {rest}"))
                    .assert_failure();
                assert_text_contains(&refusal, "did you mean \"MAX-Q-Training\"?");
                assert_text_contains(&refusal, "MAX-P-HPC-Memory");
                let list = cluster
                    .run_as_alice(&format!("{program} --power-profile list {rest}"))
                    .assert_success();
                assert_text_contains(&list, "MAX-P-HPC-Memory");
                assert!(list.ends_with("Default: none"), "{list}");
            }
            for (value, cause) in [
                ("none,power_limit=60", "60 watts or 60 percent"),
                ("none,power_limt=60%", "did you mean \"power_limit\"?"),
                ("%s%n$(id)", "unknown profile \"%s%n$(id)\""),
                ("", "does not start with a profile name"),
                (&"x".repeat(5000), "over the limit of 256 bytes"),
            ] {
                assert_text_contains(
                    &cluster
                        .run_as_alice(&format!("sbatch --power-profile '{value}' --wrap true"))
                        .assert_failure(),
                    cause,
                );
            }
            assert_eq!(cluster.run_as_root("squeue -h -t all").assert_success(), "");
        });
    }
}

#[test]
fn the_plugin_links_neither_nvml_nor_libslurm() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let libraries = cluster
            .run_as_root(&format!("ldd {PLUGIN}"))
            .assert_success();
        assert!(
            libraries.contains("libc.so")
                && !libraries.contains("nvidia")
                && !libraries.contains("slurm")
        );
    });
}

#[test]
fn a_nested_job_does_not_inherit_the_option() {
    run_in_sandbox(ClusterSpec::default(), |cluster| {
        let outer = cluster.run_job(
            &format!("{TRAINING_OPTION} --gpus=1"),
            &format!("sbatch --wait --gpus=1 --wrap '{LOAD_COMMAND}'"),
        );
        assert_record_matches(
            &cluster.wait_for_record(outer),
            "profile=MAX-Q-Training limit_w=595 status=ok",
        );
        assert_record_matches(
            &cluster.wait_for_record(outer + 1),
            "profile=none limit_w=700 status=ok",
        );
    });
}

#[test]
fn optional_plugin_for_another_release_allows_plain_jobs() {
    let spec = ClusterSpec::default()
        .plugin(Plugin::Optional)
        .before_start(|| {
            // The state after a Slurm upgrade without a rebuild of the plugin.
            std::fs::write(PLUGIN, build_plugin_for_other_release()).unwrap();
        });
    run_in_sandbox(spec, |cluster| {
        let job = cluster.run_job("--gpus=1", "echo ran");
        assert_text_contains(&cluster.read_job_output(job), "ran");
        assert_text_contains(&cluster.slurmd("n1").log(), "Incompatible Slurm plugin");
        cluster.assert_no_drain();
    });
}

#[test]
fn plugstack_can_name_another_configuration() {
    let spec = ClusterSpec::default()
        .plugin_args("config=/opt/site/gpupower.toml")
        .file(
            "/opt/site/gpupower.toml",
            "\u{feff}State_Dir = \"/var/lib/gpupower/deeper\"\r\n",
            0o644,
        )
        .file("/opt/site/profiles.toml", CAP_AND_LOCK_PROFILE, 0o644);
    run_in_sandbox(spec, |cluster| {
        let job = cluster.run_job("--power-profile BOTH --gpus=1", LOAD_COMMAND);
        assert_record_matches(
            &cluster.wait_for_record(job),
            "profile=both limit_w=500 clock_mhz=345-1410 status=ok",
        );
        assert!(cluster.state_dir("n1").join("deeper/jobs").exists());
    });
}
