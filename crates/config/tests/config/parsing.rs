//! Parsing of values and names, and the error messages.

use gpupower_config::Config;
use gpupower_profiles::{Catalog, Clock, DurationValue, Power, Request};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[track_caller]
fn assert_contains(message: impl ToString, parts: &[&str]) {
    let message = message.to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn units_ignore_case_and_spaces() {
    for text in [
        "450W",
        " 450 w ",
        "450\u{a0}Watts",
        "0.45kW",
        "450",
        "450.000W",
    ] {
        assert_eq!(text.parse::<Power>().unwrap().to_string(), "450W", "{text}");
    }
    for text in ["1410MHz", "1.41 GHz", "1410 mhz", "1410"] {
        assert_eq!(
            text.parse::<Clock>().unwrap().to_string(),
            "1410MHz",
            "{text}"
        );
    }
    assert_eq!("62.5 %".parse(), Ok(Power::Percent(62.5)));
    for text in ["90m", "1h 30m", "1.5H", "90 minutes", "01:30:00"] {
        assert_eq!(
            text.parse::<DurationValue>().unwrap().0.as_secs(),
            5400,
            "{text}"
        );
    }
}

#[test]
fn an_ambiguous_number_is_refused_with_both_interpretations() {
    let power = |text: &str| text.parse::<Power>().unwrap_err();
    assert_contains(power("60"), &["\"60W\"", "\"60%\""]);
    assert_contains(power("450000"), &["\"450000W\"", "\"450W\""]);
    assert_contains(power("0.07%"), &["\"7%\""]);
    assert_contains(power("450%"), &["\"450W\""]);
    assert_contains(power("1,200W"), &["decimals or thousands"]);
    assert_contains(power("1.200 W"), &["decimals or thousands", "\"1200W\""]);
    assert_contains(
        "1.41".parse::<Clock>().unwrap_err(),
        &["\"1.41GHz\"", "\"1.41%\""],
    );
    assert_contains(
        "30".parse::<DurationValue>().unwrap_err(),
        &["\"30s\"", "\"30m\""],
    );
    assert_contains(
        "1:30".parse::<DurationValue>().unwrap_err(),
        &["hours:minutes", "minutes:seconds"],
    );
}

#[test]
fn invalid_quantities_are_refused() {
    for text in [
        "",
        "0W",
        "-5W",
        "NaN",
        "inf",
        "1e3W",
        "1.2.3W",
        "5 V",
        "0s",
        "-1h",
        "2y",
        &"9".repeat(400),
    ] {
        assert!(
            text.parse::<Power>().is_err() && text.parse::<Clock>().is_err(),
            "{text}"
        );
        assert!(text.parse::<DurationValue>().is_err(), "{text}");
    }
}

#[test]
fn the_option_takes_a_name_and_values() {
    let request: Request = " night , Power-Limit = 450 w,max_gpu_clock=80%,"
        .parse()
        .unwrap();
    assert_eq!(request.name, "night");
    assert_eq!(
        request.values.to_string(),
        "power_limit=450W,max_gpu_clock=80%"
    );
    let error = |text: &str| text.parse::<Request>().unwrap_err();
    assert_contains(error(",power_limit=450W"), &["profile name"]);
    assert_contains(error("x,fast"), &["KEY=VALUE"]);
    assert_contains(error("450"), &["450W", "450MHz"]);
    assert_contains(error("62,5%"), &["comma"]);
    assert_contains(error("none,power_limit=1,200W"), &["comma"]);
    assert_contains(error("auto,max_slowdown=0.05"), &["\"5%\"", "\"0.05%\""]);
    assert_contains(error("auto,max_slowdown=97%"), &["0.1% to 50%"]);
    assert_contains(
        error("x,powerlimit=450W"),
        &["did you mean \"power_limit\""],
    );
    assert_contains(error("x,wpps=hpc"), &["unknown key"]);
    assert_contains(error("x,power_limit=50%,POWER_LIMIT=60%"), &["twice"]);
    assert_contains(error(&"x".repeat(257)), &["256 bytes"]);
}

#[test]
fn a_bare_quantity_implies_its_key() {
    for (text, name, values) in [
        ("450W", "none", "power_limit=450W"),
        (" 80 % ", "none", "power_limit=80%"),
        (
            "0.45kw,1.41GHz",
            "none",
            "power_limit=450W,max_gpu_clock=1410MHz",
        ),
        ("power_limit=450W", "none", "power_limit=450W"),
        ("night2,450W", "night2", "power_limit=450W"),
        ("2fast", "2fast", ""),
    ] {
        let request: Request = text.parse().unwrap();
        assert_eq!(
            (&*request.name, &*request.values.to_string()),
            (name, values)
        );
    }
    let catalog = Catalog::from_text("profiles.450W.power_limit = '400W'").unwrap();
    let config = Config::default().with_catalog(catalog);
    assert_eq!(config.parse_option("450w").unwrap().label(), "450W");
    assert_eq!(config.parse_option("451W").unwrap().label(), "custom");
}

#[test]
fn an_unknown_name_gets_the_nearest_one() {
    let catalog = Catalog::from_text("").unwrap();
    assert_eq!(
        catalog.get("max_q training").unwrap().name,
        "MAX-Q-Training"
    );
    for (text, expected) in [
        ("maxq-trainig", "MAX-Q-Training"),
        ("MAX-P-Inferense", "MAX-P-Inference"),
        ("max-q-hpc-mem", "MAX-Q-HPC-Memory"),
    ] {
        assert_contains(
            catalog.get(text).unwrap_err(),
            &[&format!("did you mean \"{expected}\"")],
        );
    }
    let message = catalog.get("zzz\u{1b}[2J").unwrap_err().to_string();
    assert!(
        !message.contains("did you mean") && !message.contains('\u{1b}'),
        "{message}"
    );
}

#[test]
fn an_error_names_its_line_and_invalidates_one_profile() {
    for (line, part) in [
        ("power_limt = '60%'", "did you mean \"power_limit\""),
        ("power_limit = 60", "\"60W\" or \"60%\""),
        ("wpps = ['maxq']", "did you mean \"max-q\""),
        ("wpps = [255]", "between 0 and 254"),
        ("wpps_oob_ids = [2]", "3 to 257"),
        ("allow_users = 'alice'", "expected a sequence"),
        ("models.A100 = { required = true }", "whole profile"),
        (
            "without_wpps = { min_gpu_clock = 900, max_gpu_clock = 800 }",
            "above",
        ),
        ("[profiles.List]", "is not none or list"),
        ("[profiles.'a b']", "letters, digits"),
        ("[profiles.BAD]", "twice"),
        ("power_limit = 60%", "quote"),
        ("[profiles.bad]", "duplicate"),
    ] {
        let text = format!("[profiles.good]\r\n[profiles.bad]\r\n{line}\r\n");
        let catalog = Catalog::from_text(&text).unwrap();
        let errors: Vec<_> = catalog.errors().map(ToString::to_string).collect();
        // Either of two spellings of a name may be the one that is reported.
        let location = if part == "twice" {
            "profiles.toml:"
        } else {
            "profiles.toml:3:"
        };
        assert_contains(errors.concat(), &[location, part]);
        assert!(errors.len() == 1 && catalog.get("good").is_ok(), "{line}");
    }
    for (text, location) in [
        ("\n[profile.x]", ":2:"),
        ("\n\n[[profiles]]", ":3:"),
        ("[profiles.x]\n[profiles", ":2:"),
    ] {
        assert_contains(
            Catalog::from_text(text).err().unwrap().to_string(),
            &[location],
        );
    }
}

#[test]
fn an_error_in_the_settings_names_its_line() {
    for (line, part) in [
        ("mode = 'mesure'", "did you mean \"measure\""),
        ("statedir = '/x'", "did you mean \"state_dir\""),
        ("mode\u{a0}= 'off'", "U+00A0"),
        ("mode = “off”", "U+201C"),
        ("spool_max_parts = '5'", "without quotes"),
        ("job_summary = 'no'", "without quotes"),
        ("state_dir = 'x'", "start with /"),
        ("nvml_library = 'lib/libnvidia-ml.so.1'", "start with /"),
        ("slurm_bin_dir = 'bin'", "start with /"),
        ("baseline.max_slowdown = '3%'", "belongs to a profile"),
        ("defaults = [{ exempt = true }]", "needs partitions"),
        ("report.price_per_kwh = 0,18 # EUR", "0,18 has a comma"),
        ("mode = measure", "as in \"measure\""),
        ("deadline = 30", "\"30s\" or \"30m\""),
        ("report.price_per_kwh = -1.0", "at least 0"),
        ("defaults = [{ partitions = ['a'] }]", "profile"),
    ] {
        let error = Config::from_text(&format!("\u{feff}# site\n{line}")).unwrap_err();
        assert_contains(error.to_string(), &["gpupower.toml:2:", part]);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn an_option_reads_back_as_printed_or_fails_on_one_line(
        text in r"p(,(power_limit|m(in|ax)_gpu_clock|\PC{0,3})=[1-9][0-9]{1,3}(\.5)? ?(W|%|MHz|\n|.)){0,2}",
    ) {
        match text.parse::<Request>() {
            Ok(request) => prop_assert_eq!(format!("p,{}", request.values).parse(), Ok(request)),
            Err(error) => prop_assert!(!error.to_string().contains(char::is_control), "{:?}", error),
        }
    }
}

#[test]
fn the_bmc_table_needs_an_address_template_and_one_trust_source() {
    let parse = |address: &str, keys: &str| {
        let text =
            format!("[bmc]\naddress = '{address}'\ncredentials_file = '/c/{{node}}'\n{keys}");
        Config::from_text(&text).map(|config| config.bmc.unwrap())
    };
    let bmc = parse(" HTTPS://{Node}-bmc:8443/", "ca_file = '/ca.pem'").unwrap();
    assert_eq!(bmc.address.expand("N1"), "N1-bmc:8443");
    assert_eq!(bmc.credentials_file.expand("n1").to_str(), Some("/c/n1"));
    for (address, keys, expected) in [
        ("bmc", "ca_file = '/a'", "must contain {node}"),
        ("http://{node}", "ca_file = '/a'", "a scheme but https"),
        ("root:secret@{node}", "ca_file = '/a'", "without a user"),
        ("{node}/redfish/v1", "ca_file = '/a'", "a path"),
        ("{node}", "ca_file = 'a'", "must start with /"),
        ("{node}", "", "either ca_file or pinned_certificate"),
        (
            "{node}",
            "ca_file = '/a'\npinned_certificate = '/b'",
            "either",
        ),
    ] {
        let error = parse(address, keys).unwrap_err().to_string();
        assert!(
            error.contains(expected) && !error.contains("secret"),
            "{error}"
        );
    }
}
