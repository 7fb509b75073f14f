//! Every error that a BMC can answer with, and writes whose outcome is unknown.

use std::net::TcpListener;

use bmc_sim::{Fault, Outcome};

use super::*;

/// Shortens the wait for a write that never shows.
const SHORT_TIMEOUT: &str = "timeout = '7s'";

#[test]
fn a_refused_write_is_named_spares_the_other_gpu_and_is_retried_later() {
    for (outcome, expected, attempt_count) in [
        (
            Outcome::Error(400, "PropertyValueIncorrect"),
            "HTTP 400 PropertyValueIncorrect",
            1,
        ),
        (
            Outcome::Error(404, "ResourceNotFound"),
            "HTTP 404 ResourceNotFound",
            1,
        ),
        (
            Outcome::Error(412, "PreconditionFailed"),
            "HTTP 412 PreconditionFailed",
            1,
        ),
        (
            Outcome::Error(502, "OperationFailed"),
            "HTTP 502 OperationFailed",
            1,
        ),
        (Outcome::GpuBusy, "the GPU is busy", 1),
        (Outcome::QueueFull, "HTTP 429", 3),
    ] {
        let (host, bmc) = (Host::new(), start_bmc("B200", 2));
        bmc.inject_fault(Fault::new("PATCH", "GPU_0", outcome));
        let report = assert_failure(host.set(&bmc, "500W"), expected);
        assert!(
            report.retrying && report.failures[0].starts_with("GPU_0: "),
            "{report:?}"
        );
        assert_eq!(bmc.list_out_of_band_limits(), [None, Some(500)]);
        assert_eq!(bmc.count_writes(), attempt_count + 1);
        bmc.lock_state().faults.clear();
        assert_confirmed(host.resume_later(&bmc));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(500); 2]);
    }
}

#[test]
fn an_in_band_limit_does_not_confirm_a_refused_write() {
    let cases = ["", "exclusive = true"].map(|keys| [(keys, 400), (keys, 500)]);
    for (keys, in_band_w) in cases.concat() {
        let (host, bmc) = (Host::with_keys(keys), start_bmc("H100", 1));
        bmc.inject_fault(Fault::new("PATCH", "", Outcome::GpuBusy));
        assert_failure(host.set(&bmc, "500W"), "the GPU is busy");
        bmc.lock_state().slots[0].in_band_w = in_band_w;
        for report in [host.perform(&bmc, Action::Show), host.resume_later(&bmc)] {
            assert!(!report.confirmed, "{keys:?}, {in_band_w} W: {report:?}");
        }
        bmc.lock_state().faults.clear();
        bmc.lock_state().slots[0].in_band_w = 700;
        assert_confirmed(host.resume_later(&bmc));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(500)]);
        bmc.lock_state().slots[0].in_band_w = in_band_w;
        assert_confirmed(host.perform(&bmc, Action::Show));
    }
}

#[test]
fn a_write_counts_if_it_is_read_back_whatever_its_response() {
    let fault = |outcome| Fault::new("PATCH", "", outcome);
    for fault in [
        fault(Outcome::GpuTimeout).with_effect(),
        fault(Outcome::Empty(202)).with_effect(),
        fault(Outcome::Empty(204)).with_effect(),
        fault(Outcome::Disconnect).with_effect(),
        fault(Outcome::QueueFull).with_count(2),
        Fault::new("GET", "", Outcome::Disconnect).with_count(2),
    ] {
        let (host, bmc) = (Host::new(), start_bmc("B200", 1));
        bmc.inject_fault(fault);
        assert_confirmed(host.set(&bmc, "500W"));
        assert_eq!(bmc.list_out_of_band_limits(), [Some(500)]);
        assert_confirmed(host.clear(&bmc));
        assert_eq!(bmc.list_requests(), [(None, None)]);
    }
}

#[test]
fn an_accepted_write_without_effect_is_not_confirmed() {
    let (host, bmc) = (Host::with_keys(SHORT_TIMEOUT), start_bmc("B200", 1));
    // The enforced limit alone would confirm it.
    bmc.lock_state().slots[0].in_band_w = 300;
    bmc.inject_fault(Fault::new("PATCH", "", Outcome::Empty(204)));
    assert_failure(host.set(&bmc, "500W"), "does not report it as in effect");
}

#[test]
fn a_write_that_lands_after_its_timeout_and_the_clear_is_undone() {
    let (host, bmc) = (Host::with_keys(SHORT_TIMEOUT), start_bmc("B200", 1));
    bmc.set_requests(0, (None, Some(800)));
    bmc.inject_fault(Fault::new("PATCH", "", Outcome::GpuTimeout).with_count(1));
    assert_failure(host.set(&bmc, "500W"), "timed out waiting for the GPU");
    assert_confirmed(host.clear(&bmc));
    bmc.set_requests(0, (None, Some(500)));
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(bmc.list_requests(), [(None, Some(800))]);
    assert!(!host.has_state());
}

#[test]
fn a_clear_that_does_not_reach_the_bmc_is_finished_later() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    assert_confirmed(host.set(&bmc, "500W"));
    bmc.inject_fault(Fault::new("GET", "", Outcome::Disconnect).with_count(3));
    assert!(assert_failure(host.clear(&bmc), "cannot reach the BMC").retrying);
    assert_failure(host.perform(&bmc, Action::Show), "not restored yet");
    assert_confirmed(host.resume_later(&bmc));
    assert_eq!(
        (bmc.list_requests(), host.has_state()),
        (vec![(None, None)], false)
    );
}

#[test]
fn a_bmc_that_is_silent_or_answers_nonsense_is_named() {
    let host = Host::with_keys("timeout = '1s'");
    let silent_listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let node = silent_listener.local_addr().unwrap().port().to_string();
    let report = host.open_fleet().perform_on_node(&Action::Show, &node);
    assert_failure(report, "did not answer in time");
    let bmc = start_bmc("B200", 1);
    bmc.inject_fault(Fault::new("GET", "", Outcome::Hang));
    assert_failure(host.set(&bmc, "500W"), "did not answer in time");

    let host = Host::new();
    let link = serde_json::json!({"@odata.id": "/redfish/v1"});
    let many_members = serde_json::json!({"Members": vec![link; 129]}).to_string();
    for (outcome, expected) in [
        (Outcome::Body("<html>".to_owned()), "not the expected JSON"),
        (
            Outcome::Body(" ".repeat(2 << 20)),
            "over the limit of 1048576 bytes",
        ),
        (Outcome::Body(many_members), "over 128 processors"),
        (Outcome::Error(404, "ResourceNotFound"), "lists no GPU"),
        (Outcome::Error(500, "Internal\u{1b}[2J"), "HTTP 500"),
    ] {
        let bmc = start_bmc("B200", 1);
        bmc.inject_fault(Fault::new("GET", "", outcome));
        let report = assert_failure(host.set(&bmc, "500W"), expected);
        assert!(!report.failures[0].contains(char::is_control) && !report.retrying);
        assert!(!host.has_state());
    }
}

#[test]
fn nothing_is_written_unless_the_earlier_request_can_be_saved() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    let path = host.get_state_path(&bmc);
    fs::create_dir_all(path.with_extension("draft")).unwrap();
    assert_failure(host.set(&bmc, "500W"), "saved state: ");
    fs::write(&path, "{").unwrap();
    assert_failure(host.clear(&bmc), "EOF");
    assert_eq!((bmc.count_writes(), path.exists()), (0, true));
}

#[test]
fn random_actions_and_faults_never_raise_or_lose_an_earlier_request() {
    for seed in 0..12 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (host, bmc) = (Host::new(), start_bmc("B200", 2));
        let mut choose_request = || random.bool().then(|| random.u32(3..10) * 100);
        let baselines = [(); 2].map(|()| (choose_request(), choose_request()));
        for (index, requests) in baselines.into_iter().enumerate() {
            bmc.set_requests(index, requests);
        }
        let ceilings = bmc.list_out_of_band_limits();
        for _ in 0..8 {
            let method = random.choice(["GET", "PATCH", "POST", "none"]).unwrap();
            let mut fault = Fault::new(method, "GPU_1", Outcome::Error(502, "OperationFailed"));
            fault.takes_effect = random.bool();
            bmc.lock_state().faults = vec![fault.with_count(1)];
            let (name, watts) = (random.choice(["a", "b"]).unwrap(), random.u32(2..11) * 100);
            let is_set = random.u8(..3) > 0;
            let action = match is_set {
                true => Action::Set(build_limit(name, &format!("{watts}W"))),
                false => build_clear_action(Some(name)),
            };
            let is_limited = host.perform(&bmc, action).confirmed && is_set;
            for (limit, ceiling) in bmc.list_out_of_band_limits().into_iter().zip(&ceilings) {
                let ceiling = ceiling
                    .iter()
                    .copied()
                    .chain(is_limited.then_some(watts))
                    .min();
                assert!(
                    limit.unwrap_or(1000) <= ceiling.unwrap_or(1000),
                    "seed {seed}"
                );
            }
        }
        bmc.lock_state().faults.clear();
        assert_confirmed(host.clear(&bmc));
        assert_eq!(bmc.list_requests(), baselines, "seed {seed}");
    }
}
