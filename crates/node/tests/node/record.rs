//! Which readings count as a job's energy.

use gpupower_control::Reading;
use gpupower_node::GpuEnd;
use gpupower_node::lifecycle::build_node_record;
use insta::assert_snapshot;

use crate::fixture::*;

#[test]
fn energy_is_withheld_only_if_read_long_after_the_job_was_last_seen() {
    run_on_test_node(|test| {
        let mut job = test.start_job(build_job_env(1, &[0], "cap"));
        let start_ms = job.gpus[0].start.unwrap().uptime_ms;
        test.add_energy(9000);
        job.is_ending = true;
        let measure_case = |(last_seen_s, read_s): (u64, u64)| {
            let mut reading = Reading::read(&*test.gpus[0]);
            reading.uptime_ms = start_ms + read_s * 1000;
            job.gpus[0].end = Some(GpuEnd {
                reading,
                ..GpuEnd::default()
            });
            job.last_seen_uptime_ms = Some(start_ms + last_seen_s * 1000);
            let record = build_node_record(&test.open_node(), &job);
            format!(
                "{} s, {}",
                record.duration_ms / 1000,
                format_record(&record)
            )
        };
        let cases = [(60, 100), (60, 660), (86_400, 87_000)];
        assert_snapshot!(cases.map(measure_case).concat(), @r"
        100 s, job 1: cap, 9000 J, ok
        60 s, job 1: cap, no energy, unavailable
        87000 s, job 1: cap, 9000 J, ok
        ");
    });
}
