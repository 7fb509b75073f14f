//! The end of a job, on the in-process fake.

#[path = "../../crates/node/tests/node/fixture.rs"]
mod fixture;

use std::fs;

use gpupower_base::{SettingKind, SettingValue};
use gpupower_device::DeviceErrorKind;
use gpupower_device::fake::Fault;
use gpupower_epilog::run_epilog;
use gpupower_node::recovery::repair_node;
use gpupower_node::wake::WakeReason;
use gpupower_protocol::RepairScope;
use gpupower_slurm::JobEnv;
use insta::assert_snapshot;

use crate::fixture::*;

fn finish_job(test: &TestNode, env: &JobEnv) -> String {
    run_epilog(&test.open_node(), env.clone(), |_| {}).unwrap();
    test.take_effects()
}

#[test]
fn job_is_restored_before_the_response_and_recorded_once() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[1], "both")).env;
        test.add_energy(500);
        let mut writes = String::new();
        run_epilog(&test.open_node(), env.clone(), |_| {
            writes = test.take_writes()
        })
        .unwrap();
        assert_snapshot!(writes, @r"
        GPU 1: power limit = 700 W
        GPU 1: GPU clock = unlocked
        ");
        assert_snapshot!(test.take_effects(), @"job 1: both, 500 J, ok");
        assert_snapshot!(finish_job(test, &env), @"");
    });
}

#[test]
fn job_that_is_slow_to_exit_keeps_its_energy() {
    run_on_test_node(|test| {
        let mut job = test.start_job(build_job_env(1, &[0], "cap"));
        job.start_time -= jiff::SignedDuration::from_mins(10);
        job.last_seen_uptime_ms = Some(0);
        test.open_node().save_job(&mut job).unwrap();
        test.add_energy(500);
        assert_snapshot!(finish_job(test, &job.env), @r"
        GPU 0: power limit = 700 W
        job 1: cap, 500 J, ok
        ");
    });
}

#[test]
fn energy_is_read_before_persistence_is_disabled() {
    run_on_test_node(|test| {
        test.gpus[0].set_externally(SettingValue::Persistence(false));
        let env = test.start_job(build_job_env(1, &[0], "cap")).env;
        test.add_energy(500);
        assert_snapshot!(finish_job(test, &env), @r"
        GPU 0: power limit = 700 W
        GPU 0: persistence mode = off
        job 1: cap, 500 J, ok
        ");
    });
}

#[test]
fn hanging_getter_of_an_unchanged_setting_affects_neither_restore_nor_energy() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0], "both")).env;
        test.add_energy(500);
        test.gpus[0].set_fault(SettingKind::WorkloadProfiles, Some(Fault::Hang));
        assert_snapshot!(finish_job(test, &env), @r"
        GPU 0: power limit = 700 W
        GPU 0: GPU clock = unlocked
        job 1: both, 500 J, ok
        ");
        assert_snapshot!(test.read_node_updates(), @"");
    });
}

#[test]
fn hidden_gpu_is_left_to_the_agent_without_a_drain() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0, 1], "cap")).env;
        test.add_energy(500);
        test.gpus[0].lock_state().is_hidden = true;
        assert_snapshot!(finish_job(test, &env), @"GPU 1: power limit = 700 W");
        assert_eq!(test.take_wake_reasons(), [WakeReason::RepairNeeded]);
        test.gpus[0].lock_state().is_hidden = false;
        repair_node(&test.open_node(), RepairScope::Everything, false);
        assert_snapshot!(test.take_effects(), @r"
        GPU 0: power limit = 700 W
        job 1: cap, 1000 J, late
        ");
        assert_snapshot!(test.read_node_updates(), @"");
    });
}

#[test]
fn lost_gpu_drains_the_node_and_the_other_gpu_is_restored() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0, 1], "cap")).env;
        test.add_energy(500);
        test.gpus[0].lock_state().is_lost = true;
        assert_snapshot!(finish_job(test, &env), @r"
        GPU 1: power limit = 700 W
        job 1: cap, 500 J, unavailable
        ");
        let updates = test.read_node_updates();
        assert!(
            updates.contains("GPU 0 (GPU-fake-0): cannot open the GPU: the GPU is lost"),
            "{updates}"
        );
    });
}

#[test]
fn epilog_fails_if_neither_restore_nor_drain_succeeds() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0], "cap")).env;
        test.gpus[0].set_fault(
            SettingKind::PowerLimit,
            Some(Fault::FailWrites(DeviceErrorKind::Lost)),
        );
        test.break_command("scontrol");
        assert!(run_epilog(&test.open_node(), env, |_| {}).is_err());
        assert!(
            test.read_node_updates()
                .contains("cannot set the power limit")
        );
    });
}

#[test]
fn renamed_journal_key_drains_the_node_and_the_file_is_kept() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0], "cap")).env;
        let path = test
            .store
            .path(&format!("{}/GPU-fake-0.json", test.store.boot_id));
        let renamed = fs::read_to_string(&path)
            .unwrap()
            .replace("\"limit\":{", "\"power_limit\":{");
        fs::write(&path, &renamed).unwrap();
        finish_job(test, &env);
        assert!(test.read_node_updates().contains("journal is unreadable"));
        assert_eq!(fs::read_to_string(&path).unwrap(), renamed);
    });
}

#[test]
fn unreadable_job_file_does_not_prevent_the_restore() {
    run_on_test_node(|test| {
        let env = test.start_job(build_job_env(1, &[0], "cap")).env;
        fs::write(test.store.path("jobs/1.json"), "corrupt").unwrap();
        assert_snapshot!(finish_job(test, &env), @r"
        GPU 0: power limit = 700 W
        job 1: none, no energy, unavailable
        ");
    });
}

#[test]
fn repeated_epilog_of_the_first_run_does_not_end_the_second() {
    run_on_test_node(|test| {
        let build_run_env = |restarts| JobEnv {
            restarts,
            ..build_job_env(1, &[0], "cap")
        };
        test.start_job(build_run_env(Some(1)));
        test.add_energy(500);
        test.write_file("squeue.output", "1\n");
        for restarts in [None, Some(0), Some(1)] {
            assert_eq!(
                finish_job(test, &build_run_env(restarts)),
                "",
                "{restarts:?}"
            );
        }
        test.write_file("squeue.output", "");
        assert_snapshot!(finish_job(test, &build_run_env(Some(1))), @r"
        GPU 0: power limit = 700 W
        job 1: cap, 500 J, ok
        ");
    });
}
