//! Setting limits, and restoring exactly what was there.

use std::time::{Duration, Instant};

use bmc_sim::{Fault, Outcome, Requests};
use gpupower_base::Milliwatts;
use gpupower_redfish::run_scheduler;
use jiff::Timestamp;

use super::*;

const NO_REQUESTS: Requests = (None, None);

#[test]
fn each_earlier_request_is_restored_exactly_and_none_is_raised() {
    let baselines = [
        NO_REQUESTS,
        (Some(900), None),
        (None, Some(800)),
        (Some(700), Some(800)),
        (Some(300), None),
        (None, Some(300)),
    ];
    let (host, bmc) = (Host::new(), start_bmc("B200", baselines.len()));
    for (index, requests) in baselines.into_iter().enumerate() {
        bmc.set_requests(index, requests);
    }
    for (value, watts) in [("60%", 600), ("400W", 400), ("650W", 650)] {
        assert_confirmed(host.set(&bmc, value));
        let expected = [watts, watts, watts, watts, 300, 300].map(Some);
        assert_eq!(bmc.list_out_of_band_limits(), expected);
    }
    let report = assert_confirmed(host.perform(&bmc, Action::Show));
    assert_eq!(report.limits, [build_limit("site", "650W")]);
    assert_eq!(report.gpus[2].other_request_w, Some(800));
    assert_confirmed(host.clear(&bmc));
    assert_eq!(bmc.list_requests(), baselines);
    assert!(!host.has_state());
    // One connection for each of the five actions.
    assert_eq!(bmc.lock_state().connection_count, 5);
}

#[test]
fn requests_that_show_late_neither_delay_a_limit_nor_become_a_baseline() {
    let baselines = [NO_REQUESTS, (None, Some(800)), (Some(700), Some(800))];
    let (host, bmc) = (Host::new(), start_bmc("B200", baselines.len()));
    for (index, requests) in baselines.into_iter().enumerate() {
        bmc.set_requests(index, requests);
    }
    bmc.lock_state().poll_delay = Duration::from_secs(3600);
    for watts in [600, 400, 650] {
        bmc.poll_requests();
        assert_confirmed(host.set(&bmc, &format!("{watts}W")));
        assert_confirmed(host.perform(&bmc, Action::Show));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(watts); 3]);
    }
    bmc.poll_requests();
    let write_count = bmc.count_writes();
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(bmc.count_writes(), write_count);
    bmc.lock_state().poll_delay = Duration::from_millis(500);
    assert_confirmed(host.clear(&bmc));
    assert_eq!(bmc.list_requests(), baselines);
    assert!(!host.has_state());
}

#[test]
fn a_clear_is_written_although_the_limit_does_not_show_yet() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    bmc.lock_state().poll_delay = Duration::from_secs(3600);
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.inject_fault(Fault::new("POST", "", Outcome::GpuBusy).with_count(1));
    assert_failure(host.clear(&bmc), "the GPU is busy");
    assert_confirmed(host.clear(&bmc));
    assert_eq!(bmc.list_requests(), [NO_REQUESTS]);
    assert_confirmed(host.resume_later(&bmc));
    assert!(!host.has_state());
}

#[test]
fn an_in_band_limit_never_becomes_a_baseline() {
    for (board, keys) in [("B200", ""), ("H100", "exclusive = true")] {
        let (host, bmc) = (Host::with_keys(keys), start_bmc(board, 1));
        bmc.lock_state().slots[0].in_band_w = 300;
        bmc.lock_state().poll_delay = Duration::from_millis(200);
        assert_confirmed(host.set(&bmc, "500W"));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(500)]);
        assert_confirmed(host.clear(&bmc));
        assert_eq!(bmc.list_requests(), [NO_REQUESTS]);
    }
}

#[test]
fn firmware_that_hides_its_request_is_written_only_where_none_can_be_lost() {
    let (host, bmc) = (Host::new(), start_bmc("H100", 2));
    bmc.set_requests(1, (Some(600), None));
    assert_failure(host.set(&bmc, "500W"), "GPU_SXM_2: it is held at 600 W");
    assert_eq!(bmc.list_out_of_band_limits(), [Some(500), Some(600)]);

    // A job's lower limit hides whether the request is still gpupower's.
    bmc.lock_state().slots[0].in_band_w = 400;
    assert!(assert_failure(host.clear(&bmc), "GPU_SXM_1: it is held at 400 W").retrying);
    bmc.lock_state().slots[0].in_band_w = 700;
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(bmc.list_out_of_band_limits(), [None, Some(600)]);
    assert!(!host.has_state());
}

#[test]
fn a_clear_is_confirmed_under_an_equal_in_band_limit() {
    let (host, bmc) = (Host::new(), start_bmc("H100", 1));
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.lock_state().slots[0].in_band_w = 500;
    bmc.inject_fault(Fault::new("POST", "", Outcome::GpuBusy).with_count(1));
    assert_failure(host.clear(&bmc), "the GPU is busy");
    assert_failure(host.perform(&bmc, Action::Show), "not restored yet");
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(
        (bmc.list_requests(), host.has_state()),
        (vec![NO_REQUESTS], false)
    );
}

#[test]
fn a_later_change_by_another_client_stays() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 3));
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.set_requests(0, (None, Some(750)));
    bmc.set_requests(1, (Some(450), Some(500)));
    assert_failure(
        host.perform(&bmc, Action::Show),
        "GPU_0: the setting is not in effect",
    );
    let report = host.perform(&bmc, build_clear_action(Some("other")));
    assert!(!assert_failure(report, "another client").retrying);
    assert_confirmed(host.clear(&bmc));
    // Only Clear makes a request null, so the default limit replaces gpupower's on GPU 1.
    let expected = [(None, Some(750)), (Some(450), Some(1000)), NO_REQUESTS];
    assert_eq!(bmc.list_requests(), expected);

    let bmc = start_bmc("H100", 1);
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.set_requests(0, (Some(600), None));
    assert_confirmed(host.clear(&bmc));
    assert_eq!(bmc.list_out_of_band_limits(), [Some(600)]);
    assert!(!host.has_state());
}

#[test]
fn a_replaced_board_does_not_get_its_predecessors_request() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    bmc.set_requests(0, (None, Some(800)));
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.lock_state().slots[0].uuid = "replacement".to_owned();
    assert_confirmed(host.clear(&bmc));
    assert_eq!((bmc.count_writes(), host.has_state()), (1, false));
}

#[test]
fn limits_stack_and_clear_leaves_the_budgets() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 2));
    let (fleet, node) = (host.open_fleet(), bmc.get_node_name());
    assert_eq!(fleet.release_for_budget(&node), Ok(()));
    assert_eq!(bmc.lock_state().connection_count, 0);
    let limit_for_budget = |watts| fleet.limit_for_budget(&node, Milliwatts::from_watts(watts));
    assert_eq!(limit_for_budget(50), Ok(Milliwatts::from_watts(400)));
    assert_eq!(bmc.list_out_of_band_limits(), [Some(200); 2]);
    assert_eq!(limit_for_budget(900), Ok(Milliwatts::from_watts(1800)));

    let total = Limit {
        is_total: true,
        ..build_limit("grid", "1kW")
    };
    assert_confirmed(host.perform(&bmc, Action::Set(total)));
    assert_confirmed(host.set(&bmc, "700W"));
    for (name, before, after) in [(Some("GRID"), 500, 700), (None, 700, 900)] {
        assert_eq!(bmc.list_out_of_band_limits(), [Some(before); 2]);
        assert_confirmed(host.perform(&bmc, build_clear_action(name)));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(after); 2]);
    }
    assert_eq!(fleet.release_for_budget(&node), Ok(()));
    assert_eq!(bmc.list_requests(), [NO_REQUESTS; 2]);
}

#[test]
fn the_budget_gets_a_longer_retry_delay_for_a_rejected_password() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    let (fleet, node) = (host.open_fleet(), bmc.get_node_name());
    let set_limit = || fleet.limit_for_budget(&node, Milliwatts::from_watts(500));
    bmc.inject_fault(Fault::new("PATCH", "", Outcome::GpuBusy));
    assert_eq!(set_limit(), Err(Duration::from_secs(60)));
    fs::write(host.get_path("bmc.credentials"), "power:wrong\n").unwrap();
    let login_delay = Duration::from_secs(15 * 60);
    assert_eq!(set_limit(), Err(login_delay));
    assert_eq!(fleet.release_for_budget(&node), Err(login_delay));
}

#[test]
fn the_scheduler_starts_and_ends_a_limit_and_then_exits() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    let limit = Limit {
        start: Some(Timestamp::now() + Duration::from_secs(3600)),
        end: Some(Timestamp::now() + Duration::from_secs(7200)),
        ..build_limit("grid", "500W")
    };
    assert_confirmed(host.perform(&bmc, Action::Set(limit)));
    assert_eq!(bmc.count_writes(), 0);

    let move_to_now = |key: &str| {
        let _lock = host.store.lock(
            &format!("bmc/{}.json", bmc.get_node_name()),
            Instant::now() + Duration::from_secs(60),
        );
        let name = format!("bmc/{}.json", bmc.get_node_name());
        let mut state: Value = host.store.load(&name).unwrap().unwrap();
        assert_eq!(state["next_check"], state["limits"][0][key]);
        state["next_check"] = Timestamp::now().to_string().into();
        state["limits"][0][key] = state["next_check"].clone();
        host.store.save_durably(&name, &state).unwrap();
    };
    std::thread::scope(|scope| {
        let store = StateStore::new(host.store.clone());
        let (host, deadline) = (&host, Instant::now() + Duration::from_secs(120));
        move_to_now("start");
        scope.spawn(move || run_scheduler(&store, || Ok(host.open_fleet())));
        while bmc.count_writes() == 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }
        move_to_now("end");
    });
    assert_eq!(
        (bmc.count_writes(), bmc.list_requests()),
        (2, vec![NO_REQUESTS])
    );
    assert!(!host.has_state());
}

#[test]
fn a_refusal_or_a_dry_run_changes_and_stores_nothing() {
    let (mut host, bmc) = (Host::new(), start_bmc("B200", 2));
    assert_failure(host.set(&bmc, "100W"), "below the minimum");
    assert_failure(host.set(&bmc, "2kW"), "above the maximum");
    let action = Action::Set(build_limit("site", "50%"));
    let fleet = host.open_fleet().with_dry_run(true);
    let report = assert_confirmed(fleet.perform_on_node(&action, &bmc.get_node_name()));
    assert_eq!(
        (report.gpus[1].site_limit_w, report.gpus[1].limit_w),
        (Some(500), Some(1000))
    );
    assert_failure(
        fleet.perform_on_node(&action, "../1"),
        "only letters, digits",
    );
    host.settings.insert_str(0, "mode = 'measure'\n");
    assert_failure(host.set(&bmc, "50%"), "needs mode = \"enforce\"");
    assert_eq!((bmc.count_writes(), host.has_state()), (0, false));
}

#[test]
fn a_gpu_without_a_limit_is_named_and_the_others_are_limited() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 2));
    bmc.lock_state().slots[0].is_blank = true;
    let total = Limit {
        is_total: true,
        ..build_limit("site", "1kW")
    };
    assert_failure(
        host.perform(&bmc, Action::Set(total)),
        "a total needs every GPU",
    );
    assert_failure(
        host.set(&bmc, "500W"),
        "GPU_0: the BMC reports no power limit",
    );
    assert_eq!(bmc.list_out_of_band_limits(), [None, Some(500)]);
    bmc.lock_state().slots[0].is_blank = false;
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(bmc.list_out_of_band_limits(), [Some(500); 2]);
}

#[test]
fn two_nodes_with_one_bmc_are_not_confirmed() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    let nodes = [bmc.get_node_name(), format!("0{}", bmc.get_node_name())];
    for report in host.open_fleet().perform(&Action::Show, nodes, || ()) {
        assert_failure(report, "leads to the same GPUs");
    }
}
