//! Certificates and credentials.

use std::os::unix::fs::PermissionsExt;

use bmc_sim::{Fault, Identity, Outcome, PASSWORD, USER};

use super::*;

fn start_bmc_with_identity(identity: &Identity) -> Bmc {
    let address = "127.0.0.1:0".parse().unwrap();
    Bmc::start_at(address, identity.clone(), BmcState::new("B200", 1))
}

#[test]
fn a_certificate_from_another_ca_or_for_another_host_gets_no_request() {
    let other_host = Identity::issue("other.invalid");
    for (identity, trusts_its_ca) in [
        (Identity::issue("127.0.0.1"), false),
        (Identity::self_sign(), false),
        (other_host, true),
    ] {
        let (host, bmc) = (Host::new(), start_bmc_with_identity(&identity));
        if trusts_its_ca {
            fs::write(host.get_path("bmc.pem"), &identity.trusted_pem).unwrap();
        }
        assert_failure(host.set(&bmc, "500W"), "certificate is not trusted");
        assert_eq!(bmc.lock_state().log, []);
    }
}

#[test]
fn a_pinned_certificate_is_accepted_whatever_its_name_and_no_other_is() {
    let mut host = Host::new();
    host.settings =
        (host.settings.replace("ca_file", "pinned_certificate")).replace("bmc.pem", "{node}.pem");
    let pinned = Identity::self_sign();
    let [genuine, other] = [&pinned, &Identity::self_sign()].map(start_bmc_with_identity);
    assert_failure(host.set(&genuine, "500W"), ".pem: No such file");
    for bmc in [&genuine, &other] {
        let path = host.get_path(&format!("{}.pem", bmc.get_node_name()));
        fs::write(
            path,
            format!("\u{feff}{}", pinned.trusted_pem.replace('\n', "\r\n")),
        )
        .unwrap();
    }
    assert_confirmed(host.set(&genuine, "500W"));
    assert_failure(host.set(&other, "500W"), "not in pinned_certificate");
    assert_eq!(other.lock_state().log, []);
}

#[test]
fn credentials_do_not_follow_a_redirect_or_a_link() {
    let (host, other) = (Host::new(), start_bmc("B200", 1));
    let url = format!("https://{}/redfish/v1", other.address);
    let build_collection = |link: &str| format!(r#"{{"Members": [{{"@odata.id": "{link}"}}]}}"#);
    for (outcome, expected) in [
        (Outcome::Redirect(url.clone()), "a redirect (HTTP 307)"),
        (Outcome::Body(build_collection(&url)), "not valid"),
        (
            Outcome::Body(build_collection(&url.replace("https://", "@"))),
            "not valid",
        ),
    ] {
        let bmc = start_bmc("B200", 1);
        bmc.inject_fault(Fault::new("GET", "", outcome));
        assert_failure(host.set(&bmc, "500W"), expected);
    }
    assert_eq!(other.lock_state().connection_count, 0);
}

#[test]
fn a_failed_login_is_tried_once_and_no_message_has_the_password() {
    let (host, bmc) = (Host::new(), start_bmc("B200", 1));
    let path = host.get_path("bmc.credentials");
    bmc.lock_state().is_read_only = true;
    for (text, mode, expected, request_count) in [
        (format!("{USER}:{PASSWORD}"), 0o640, "run chmod 600", 0),
        (
            format!("{USER}\n{PASSWORD}"),
            0o600,
            "one line, USER:PASSWORD",
            0,
        ),
        (
            format!("other:{PASSWORD}"),
            0o600,
            "rejected the user or password",
            1,
        ),
        (
            format!("{USER}:{PASSWORD}"),
            0o600,
            "lacks the ConfigureComponents privilege",
            6,
        ),
    ] {
        fs::write(&path, text).unwrap();
        fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
        let report = assert_failure(host.set(&bmc, "500W"), expected);
        assert!(!format!("{report:?}").contains("PassWord"), "{report:?}");
        assert_eq!(bmc.lock_state().log.drain(..).len(), request_count);
    }
}
