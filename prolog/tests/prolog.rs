//! The start of jobs and steps, on the in-process fake.

#[path = "../../crates/node/tests/node/fixture.rs"]
mod fixture;

use gpupower_base::SettingKind;
use gpupower_device::DeviceErrorKind;
use gpupower_device::fake::Fault;
use gpupower_node::Job;
use gpupower_node::recovery::repair_node;
use gpupower_node::wake::WakeReason;
use gpupower_prolog::{run_prolog, start_step};
use gpupower_protocol::{Outcome, RepairScope, Response, StepStart, get_gpu_freq_marker};
use gpupower_slurm::JobEnv;
use insta::assert_snapshot;

use crate::fixture::*;

const FAILING_SETTER: Option<Fault> = Some(Fault::FailWrites(DeviceErrorKind::PermissionDenied));

/// Returns the job, and the writes up to the response to Slurm.
fn start_job(test: &TestNode, env: JobEnv) -> (Job, String) {
    let (node, id, mut writes) = (test.open_node(), env.id, String::new());
    run_prolog(&node, env, || writes = test.take_writes());
    (node.load_job(id).unwrap(), writes)
}

fn start_first_step(test: &TestNode, job: &mut Job, option: Option<&str>) -> Response {
    let step = StepStart {
        job: job.env.id,
        step: 0,
        option: option.map(Into::into),
        gpus: vec![0],
        owner: None,
    };
    start_step(&test.open_node(), job, &step)
}

#[test]
fn profile_is_applied_once_to_the_job_gpus_before_the_response() {
    run_on_test_node(|test| {
        let (job, writes) = start_job(test, build_job_env(1, &[1], "both"));
        assert_snapshot!(writes + &job.notice.lines[0], @r"
        GPU 1: power limit = 500 W
        GPU 1: GPU clock = 345-1410 MHz
        profile both on test-node (1 GPU): limit 500 W, clock 345-1410 MHz
        ");
        start_job(test, build_job_env(1, &[1], "both"));
        assert_snapshot!(test.take_effects(), @"");
        assert_eq!(test.take_wake_reasons(), [WakeReason::JobStarted]);
    });
}

#[test]
fn measure_mode_writes_nothing() {
    run_on_test_node(|test| {
        test.write_config("mode = 'measure'");
        let (job, writes) = start_job(test, build_job_env(1, &[0], "both"));
        assert_snapshot!(writes + &test.take_writes(), @"");
        assert!(job.gpus[0].start.is_some() && job.profile.is_none());
    });
}

#[test]
fn failing_setter_refuses_only_a_job_under_a_required_profile() {
    run_on_test_node(|test| {
        test.gpus[0].set_fault(SettingKind::PowerLimit, FAILING_SETTER);
        let (job, _) = start_job(test, build_job_env(1, &[0], "cap"));
        assert!(job.notice.has_failures && !job.notice.is_refused);
        test.write_config("[[defaults]]\nprofile = 'strict'\nfixed = true");
        for (id, option) in [(2, ""), (3, "none"), (4, "cap"), (5, "unknown")] {
            let (job, _) = start_job(test, build_job_env(id, &[0], option));
            assert!(job.notice.is_refused, "{option}: {:?}", job.notice);
        }
    });
}

#[test]
fn failing_setter_refuses_a_step_with_a_required_profile() {
    run_on_test_node(|test| {
        let (mut job, _) = start_job(test, build_job_env(1, &[0], ""));
        test.gpus[0].set_fault(SettingKind::PowerLimit, FAILING_SETTER);
        assert_eq!(
            start_first_step(test, &mut job, Some("cap")).outcome,
            Outcome::Success
        );
        assert_eq!(
            start_first_step(test, &mut job, Some("strict")).outcome,
            Outcome::Refused
        );
    });
}

#[test]
fn stale_job_is_evicted_and_its_hanging_gpu_does_not_delay_the_response() {
    run_on_test_node(|test| {
        test.gpus[0].set_externally(build_limit(650));
        start_job(test, build_job_env(1, &[0, 1], "cap"));
        test.add_energy(500);
        test.gpus[1].set_fault(SettingKind::PowerLimit, Some(Fault::Hang));
        let (node, mut writes) = (test.open_node(), String::new());
        run_prolog(&node, build_job_env(2, &[0], "both"), || {
            writes = test.take_writes();
            // From here on, only the new job draws power.
            test.gpus[0]
                .lock_state()
                .telemetry
                .energy
                .as_mut()
                .unwrap()
                .0 += 99_000;
            test.gpus[1].set_fault(SettingKind::PowerLimit, None);
        });
        assert_snapshot!(writes, @r"
        GPU 0: power limit = 650 W
        GPU 0: power limit = 500 W
        GPU 0: GPU clock = 345-1410 MHz
        ");
        assert_snapshot!(test.take_effects(), @r"
        GPU 1: power limit = 700 W
        job 1: cap, 1000 J, late
        ");
    });
}

#[test]
fn site_prolog_is_overridden_by_a_repair_and_by_the_first_step() {
    run_on_test_node(|test| {
        test.write_slurm_conf("Prolog=/etc/slurm/site-prolog");
        test.write_file("squeue.output", "1\n");
        let (mut job, _) = start_job(test, build_job_env(1, &[0], "cap"));
        for scope in [RepairScope::Started, RepairScope::Everything] {
            test.gpus[0].set_externally(build_limit(680));
            repair_node(&test.open_node(), scope, false);
            assert_eq!(test.take_effects(), "GPU 0: power limit = 400 W\n");
        }
        test.gpus[0].set_externally(build_limit(680));
        start_first_step(test, &mut job, None);
        assert_snapshot!(test.take_effects(), @"GPU 0: power limit = 400 W");
        assert!(!job.notice.awaits_site_prolog && !job.notice.has_failures);
    });
}

#[test]
fn site_limit_overrides_a_site_prolog_for_a_job_without_a_profile() {
    run_on_test_node(|test| {
        test.write_slurm_conf("Prolog=/etc/slurm/site-prolog");
        // The first job's prolog precedes the limit.
        for id in [1, 2] {
            let (mut job, _) = start_job(test, build_job_env(id, &[0], ""));
            test.save_site_limit(None);
            test.gpus[0].set_externally(build_limit(700));
            start_first_step(test, &mut job, None);
            assert_eq!(
                test.take_writes(),
                "GPU 0: power limit = 420 W\n",
                "job {id}"
            );
        }
    });
}

#[test]
fn lock_of_gpu_freq_is_not_taken_for_the_sites_by_a_step_profile() {
    run_on_test_node(|test| {
        let (mut job, _) = start_job(test, build_job_env(1, &[0], ""));
        std::fs::write(test.store.path(&get_gpu_freq_marker(1)), "").unwrap();
        simulate_locked_load(&test.gpus[0]);
        start_first_step(test, &mut job, Some("both"));
        test.take_writes();
        repair_node(&test.open_node(), RepairScope::Stale, false);
        assert_snapshot!(test.take_writes(), @r"
        GPU 0: power limit = 700 W
        GPU 0: GPU clock = unlocked
        ");
    });
}

#[test]
fn setter_failure_of_the_next_job_is_no_failed_restore_of_a_stale_one() {
    run_on_test_node(|test| {
        start_job(test, build_job_env(1, &[0], "cap"));
        test.gpus[0].set_fault(SettingKind::GpuClock, FAILING_SETTER);
        let (job, _) = start_job(test, build_job_env(2, &[0], "both"));
        assert!(job.notice.has_failures);
        assert_eq!(test.read_node_updates(), "");
    });
}
