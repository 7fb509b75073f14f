//! Repairs by the agent and by `gpupower restore`.

use std::fs;

use gpupower_base::SettingKind;
use gpupower_base::time::get_current_time;
use gpupower_control::JournalEntry;
use gpupower_device::fake::Fault;
use gpupower_node::recovery::repair_node;
use gpupower_protocol::{RepairScope, get_gpu_freq_marker};
use insta::assert_snapshot;

use crate::fixture::*;

fn repair_everything(test: &TestNode) -> String {
    let mut node = test.open_node();
    node.sees_all_gpus = true;
    repair_node(&node, RepairScope::Everything, false);
    test.take_effects()
}

#[test]
fn stale_job_is_finalized_in_any_mode_and_a_running_job_is_skipped() {
    run_on_test_node(|test| {
        test.start_job(build_job_env(1, &[0], "both"));
        test.start_job(build_job_env(2, &[1], "cap"));
        test.add_energy(500);
        test.write_file("squeue.output", "2\n");
        test.write_config("mode = 'measure'");
        assert_snapshot!(repair_everything(test), @r"
        GPU 0: power limit = 700 W
        GPU 0: GPU clock = unlocked
        job 1: both, 500 J, late
        ");
        assert_snapshot!(repair_everything(test), @"");
    });
}

#[test]
fn no_job_is_stale_while_the_controller_does_not_answer() {
    run_on_test_node(|test| {
        test.start_job(build_job_env(1, &[0], "cap"));
        test.break_command("squeue");
        assert_snapshot!(repair_everything(test), @"");
        assert!(test.open_node().has_job(1));
    });
}

#[test]
fn hanging_gpu_of_one_stale_job_does_not_affect_another() {
    run_on_test_node(|test| {
        test.start_job(build_job_env(1, &[0], "cap"));
        test.start_job(build_job_env(2, &[1], "cap"));
        test.add_energy(500);
        test.gpus[0].set_fault(SettingKind::PowerLimit, Some(Fault::Hang));
        assert_snapshot!(repair_everything(test), @r"
        GPU 1: power limit = 700 W
        job 1: cap, 500 J, late
        job 2: cap, 500 J, late
        ");
        assert!(
            test.read_node_updates()
                .contains("could not restore GPU 0 (GPU-fake-0)")
        );
    });
}

#[test]
fn unreadable_job_file_keeps_its_claim_while_the_job_runs_and_is_not_deleted() {
    run_on_test_node(|test| {
        test.start_job(build_job_env(1, &[0], "cap"));
        fs::write(test.store.path("jobs/1.json"), "corrupt").unwrap();
        test.write_file("squeue.output", "1\n");
        assert_snapshot!(repair_everything(test), @"");
        test.write_file("squeue.output", "");
        assert_snapshot!(repair_everything(test), @"GPU 0: power limit = 700 W");
        let files = fs::read_dir(test.store.path("jobs")).unwrap();
        let contents: Vec<_> = files
            .map(|file| fs::read_to_string(file.unwrap().path()).unwrap())
            .collect();
        assert_eq!(contents, ["corrupt"]);
    });
}

#[test]
fn site_limit_holds_while_its_files_are_corrupt() {
    run_on_test_node(|test| {
        test.save_site_limit(None);
        assert_snapshot!(repair_everything(test), @r"
        GPU 0: power limit = 420 W
        GPU 1: power limit = 420 W
        ");
        for name in ["limit.json", "limit.backup"] {
            fs::write(test.store.path(name), "corrupt").unwrap();
            assert_eq!(repair_everything(test), "", "{name}");
            test.gpus[0].set_externally(build_limit(700));
            assert_eq!(
                repair_everything(test),
                "GPU 0: power limit = 420 W\n",
                "{name}"
            );
        }
        test.save_site_limit(Some(get_current_time()));
        assert_snapshot!(repair_everything(test), @r"
        GPU 0: power limit = 700 W
        GPU 1: power limit = 700 W
        ");
    });
}

#[test]
fn job_of_an_earlier_boot_gets_no_write_no_energy_and_no_downtime() {
    run_on_test_node(|test| {
        let mut job = test.start_job(build_job_env(1, &[0], "cap"));
        job.start_time -= jiff::SignedDuration::from_hours(5);
        job.last_seen_uptime_ms = Some(job.gpus[0].start.unwrap().uptime_ms + 80_000);
        let mut node = test.open_node();
        node.save_job(&mut job).unwrap();
        node.store.boot_id = "boot-next".into();
        repair_node(&node, RepairScope::Everything, false);
        let records = test.take_records();
        assert_snapshot!(test.take_writes() + &format_record(&records[0]), @"job 1: cap, no energy, counter-reset+late");
        assert_eq!(
            (records[0].duration_ms, records[0].gpus[0].idle),
            (80_000, false)
        );
        assert!(!test.store.exists(&test.store.boot_id));
    });
}

#[test]
fn clock_lock_under_load_is_the_sites_unless_the_job_uses_gpu_freq() {
    run_on_test_node(|test| {
        for (id, gpu) in (0..).zip(&test.gpus) {
            test.start_job(build_job_env(id + 1, &[id], ""));
            simulate_locked_load(gpu);
        }
        fs::write(test.store.path(&get_gpu_freq_marker(2)), "").unwrap();
        repair_node(&test.open_node(), RepairScope::Started, false);
        let entries = JournalEntry::load_all(&test.store);
        let locks: Vec<_> = entries
            .iter()
            .map(|entry| entry.site_clock_lock.map(|lock| lock.max.0))
            .collect();
        assert_eq!(locks, [Some(1200), None]);
    });
}

#[test]
fn profile_is_repaired_on_a_gpu_that_was_at_its_baseline() {
    run_on_test_node(|test| {
        test.gpus[0].set_externally(build_limit(300));
        test.start_job(build_job_env(1, &[0], "cap"));
        test.write_file("squeue.output", "1\n");
        test.gpus[0].set_externally(build_limit(700));
        assert_snapshot!(repair_everything(test), @"GPU 0: power limit = 400 W");
    });
}

#[test]
fn window_limit_ends_after_a_switch_to_measure_mode_and_none_begins() {
    run_on_test_node(|test| {
        let format_window =
            |watts| format!("[[windows]]\nfrom='00:00'\nto='24:00'\nlimit='{watts}W'");
        test.write_config(&format_window(450));
        repair_everything(test);
        for (window, expected_watts) in [
            (format_window(300), None),
            (format_window(500), Some(500)),
            (String::new(), Some(700)),
            (format_window(300), None),
        ] {
            test.write_config(&format!("mode = 'measure'\n{window}"));
            let expected = expected_watts.map_or(String::new(), |watts| {
                format!("GPU 0: power limit = {watts} W\nGPU 1: power limit = {watts} W\n")
            });
            assert_eq!(repair_everything(test), expected, "{window}");
        }
    });
}

#[test]
fn site_limit_holds_through_reboots_while_its_files_are_corrupt() {
    run_on_test_node(|test| {
        test.save_site_limit(None);
        let expected = repair_everything(test);
        for name in ["limit.json", "limit.backup"] {
            fs::write(test.store.path(name), "corrupt").unwrap();
        }
        let repair_in_boot = |boot_id: &str| {
            let mut node = test.open_node();
            node.store.boot_id = boot_id.into();
            repair_node(&node, RepairScope::Everything, false);
            test.take_writes()
        };
        for boot_id in ["boot-second", "boot-third"] {
            (test.gpus.iter()).for_each(|gpu| gpu.set_externally(build_limit(700)));
            assert_eq!(repair_in_boot(boot_id), expected, "{boot_id}");
        }
        test.save_site_limit(Some(get_current_time()));
        assert_eq!(repair_in_boot("boot-third"), expected.replace("420", "700"));
        assert!(!test.store.exists("boot-second"));
    });
}
