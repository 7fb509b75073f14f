//! Workload profiles.

use bmc_sim::{Fault, Outcome};

use super::*;

fn set_profiles(host: &Host, bmc: &Bmc, names: &[&str]) -> NodeReport {
    let limit = Limit {
        name: "site".to_owned(),
        workload_profiles: names.iter().map(|&name| name.to_owned()).collect(),
        ..Limit::default()
    };
    host.perform(bmc, Action::Set(limit))
}

fn list_requested_ids(bmc: &Bmc, index: usize) -> Vec<u32> {
    Vec::from_iter(bmc.lock_state().slots[index].requested_profiles.clone())
}

#[test]
fn profiles_are_found_by_name_where_the_offset_of_3_does_not_hold() {
    for (board, expected_ids, expected_names) in [
        ("B200", [4, 10], ["max-q", "llm-training"]),
        ("B300", [4, 12], ["max-q-1", "training"]),
    ] {
        let (host, bmc) = (Host::new(), start_bmc(board, 2));
        assert_confirmed(set_profiles(&host, &bmc, &["Max_Q", "llm-training"]));
        assert_eq!(
            [0, 1].map(|index| list_requested_ids(&bmc, index)),
            [expected_ids; 2]
        );
        let report = assert_confirmed(host.perform(&bmc, Action::Show));
        assert_eq!(
            report.gpus[1].workload_profiles.as_ref().unwrap(),
            &expected_names
        );
        assert_confirmed(host.clear(&bmc));
        assert!(list_requested_ids(&bmc, 1).is_empty() && !host.has_state());
        assert_eq!(bmc.list_requests(), [(None, None); 2]);
    }
}

#[test]
fn other_clients_profiles_stay_and_a_conflict_is_reported() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    bmc.lock_state().slots[0].requested_profiles.insert(10);
    assert_confirmed(set_profiles(&host, &bmc, &["max-q", "llm-training"]));
    assert_confirmed(set_profiles(&host, &bmc, &["max-p"]));
    assert_eq!(list_requested_ids(&bmc, 0), [3, 10]);
    let report = set_profiles(&host, &bmc, &["llm-inference"]);
    assert!(!assert_failure(report, "llm-inference is requested, but a conflicting one").retrying);
    bmc.lock_state().slots[0].requested_profiles.insert(8);
    assert_confirmed(host.clear(&bmc));
    assert_eq!(list_requested_ids(&bmc, 0), [8, 10]);
}

#[test]
fn an_unknown_profile_is_refused_with_the_choices() {
    let host = Host::new();
    let [h100, b200, unsupported, malformed] =
        ["H100", "B200", "B200", "B200"].map(|board| start_bmc(board, 1));
    for (bmc, mask) in [(&unsupported, "0x0"), (&malformed, "")] {
        let body = serde_json::json!({
            "SupportedProfileMask": mask,
            "RequestedProfileMask": mask,
            "EnforcedProfileMask": mask,
        });
        bmc.inject_fault(Fault::new(
            "GET",
            "Workload",
            Outcome::Body(body.to_string()),
        ));
    }
    assert_failure(
        set_profiles(&host, &h100, &["max-q"]),
        "offers no workload profiles",
    );
    assert_failure(
        set_profiles(&host, &unsupported, &["max-q"]),
        "offers no workload profiles",
    );
    assert_failure(
        set_profiles(&host, &b200, &["max-z"]),
        "\"max-z\" (choices: max-p, max-q,",
    );
    assert!(!host.has_state());
    assert_failure(
        set_profiles(&host, &malformed, &["max-q"]),
        "response is not valid",
    );
    assert_eq!(
        [h100, b200, unsupported, malformed].map(|bmc| bmc.count_writes()),
        [0; 4]
    );
}

#[test]
fn a_refused_profile_is_named_and_one_that_landed_all_the_same_is_undone() {
    for (status, id) in [(500, "InternalError"), (400, "ActionParameterValueError")] {
        let (host, bmc) = (Host::new(), start_bmc("B200", 2));
        let fault = |path| Fault::new("POST", path, Outcome::Error(status, id)).with_count(1);
        bmc.inject_fault(fault("GPU_0"));
        bmc.inject_fault(fault("GPU_1").with_effect());
        let expected = format!("GPU_0: the BMC answered HTTP {status} {id}");
        assert_failure(set_profiles(&host, &bmc, &["hpc"]), &expected);
        assert_eq!(list_requested_ids(&bmc, 1), [16]);
        assert_confirmed(host.clear(&bmc));
        assert!(list_requested_ids(&bmc, 1).is_empty() && !host.has_state());
    }
}
