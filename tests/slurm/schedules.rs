//! A short run of the random schedules. `make bench` runs ten thousand.

use gpupower_bench::schedules::run_schedules;
use gpupower_sandbox::{ClusterSpec, Plugin, run_in_sandbox};

#[test]
fn random_schedules_exceed_no_ceiling_and_leak_no_setting() {
    run_in_sandbox(
        ClusterSpec::default().plugin(Plugin::Off).timeout(600),
        |_| {
            let summary = run_schedules(0..40);
            assert!(summary.failed_seeds.is_empty(), "{summary:?}");
            let counts = [
                summary.kills,
                summary.agent_kills,
                summary.config_errors,
                summary.site_prologs,
                summary.confined_operations,
                summary.driver_faults,
                summary.amd_schedules,
                summary.profile_checks,
                summary.limit_checks,
            ];
            assert!(counts.iter().all(|&count| count >= 10), "{summary:?}");
        },
    );
}
