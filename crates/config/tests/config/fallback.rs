//! The last valid policy holds whatever happens to the files.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use gpupower_config::{Config, Mode};
use gpupower_profiles::ConfigPath;

use crate::{Job, Site, chmod};

const RULE: &str = "[[defaults]]\nprofile = 'cap'\nfixed = true\npartitions = ['gpu']\n";
const CAP: &str = "[profiles.cap]\npower_limit = '60%'\nrequired = true\n";

fn describe(config: &Config, partition: &'static str, option: Option<&str>) -> String {
    Job::new("alice", "physics", partition).describe(config, option)
}

#[track_caller]
fn assert_policy_holds(config: &Config, context: &str) {
    assert!(!config.errors().is_empty(), "{context}");
    assert_eq!(
        (config.mode, config.enforcement_error()),
        (Mode::Enforce, None),
        "{context}"
    );
    assert_eq!(describe(config, "gpu", None), "cap required", "{context}");
    assert!(describe(config, "gpu", Some("none")).starts_with("cap required: the site fixes"));
    assert_eq!(describe(config, "debug", Some("auto")), "auto", "{context}");
    let values = config.catalog().get("cap").unwrap().get_values("");
    assert_eq!(values.to_string(), "power_limit=60%", "{context}");
}

#[test]
fn an_error_outside_the_policy_has_no_effect_on_it_even_without_a_copy() {
    for error in [
        "[report]\nprice_per_kwh = 0,18",
        "[report]\nprice_per_kwh = -1",
        "[report]\ncurrency = \"EUR",
        "[report]\ncurrency = '''EUR",
        "[report]\ncurrency = [",
        "[report]\nprice = 1",
        "[report\ncurrency = 'EUR'",
        "[Reprot]\ncurrency = 'EUR'",
        "[report]\n[report]",
        "[report]\nCurrency = 'a'\ncurrency = 'b'",
        "[ramp]\nspread = 10",
    ] {
        for settings in [format!("{RULE}{error}\n"), format!("{error}\n{RULE}")] {
            let site = Site::new(&settings, CAP);
            assert_policy_holds(&site.load_and_save(), &settings);
            // The valid part has become the last valid copy.
            site.write("gpupower.toml", "=");
            assert_policy_holds(&site.load_and_save(), &settings);
        }
    }
    for error in [
        "deadline = 30",
        "mode = 'enforce'\ndeadline = 30",
        "job_summary = \"open",
        "spare_fields = ['Comment'",
    ] {
        assert_policy_holds(
            &Site::new(&format!("{error}\n{RULE}"), CAP).load_and_save(),
            error,
        );
    }
}

#[test]
fn the_last_valid_policy_holds_after_any_edit_error_and_a_reboot() {
    let edit_rule = |from, to| ("gpupower.toml", RULE.replace(from, to));
    let edit_profile = |from, to| ("profiles.toml", CAP.replace(from, to));
    for (file_name, text) in [
        edit_rule("true", "ture"),
        edit_rule("fixed", "fixd"),
        edit_rule("'cap'", "'cpa'"),
        edit_rule("[[defaults]]", "[[default]]"),
        edit_rule("[[defaults]]", "defaults]]"),
        edit_rule("[[defaults]]", "[defaults]"),
        edit_rule("[[defaults]]", "mode = 'mesure'\n[[defaults]]"),
        edit_rule("[[defaults]]", "<<<<<<< HEAD\n[[defaults]]"),
        ("gpupower.toml", "\0\0\0".to_owned()),
        edit_profile("'60%'", "60%"),
        edit_profile("'60%'", "60"),
        edit_profile("[profiles.cap]", "[profile.cap]"),
        edit_profile("[profiles.cap]", "profiles.cap]"),
        edit_profile("[profiles.cap]", "[profiles.cpa]"),
        edit_profile("required", "disabled"),
        ("profiles.toml", String::new()),
    ] {
        let site = Site::new(RULE, CAP);
        assert_eq!(site.load_and_save().errors(), []);
        site.write(file_name, &text);
        for _ in 0..3 {
            assert_policy_holds(&site.load_and_save(), &text);
            site.reboot();
        }
    }
}

#[test]
fn the_last_valid_policy_holds_while_a_file_is_unreadable() {
    let faults: [fn(&Path); 4] = [
        |path| chmod(path, 0o666),
        |path| fs::write(path, b"\xff\xfe").unwrap(),
        |path| fs::remove_file(path).unwrap(),
        |path| {
            fs::remove_file(path)
                .and_then(|()| symlink("/unmounted/x", path))
                .unwrap()
        },
    ];
    for (index, inject_fault) in faults.into_iter().enumerate() {
        for file_names in [
            &["gpupower.toml"][..],
            &["profiles.toml"],
            &["gpupower.toml", "profiles.toml"],
        ] {
            let site = Site::new(&format!("state_dir = '/srv/state'\n{RULE}"), CAP);
            site.load_and_save();
            for file_name in file_names {
                inject_fault(&site.directory.path().join(file_name));
            }
            for _ in 0..2 {
                site.reboot();
                let config = site.load_and_save();
                assert_policy_holds(&config, &format!("fault {index} in {file_names:?}"));
                assert_eq!(config.state_dir, Path::new("/srv/state"));
            }
        }
    }
}

#[test]
fn a_dangling_symlink_is_an_error_and_never_enables_enforcement() {
    for has_copy in [true, false] {
        let site = Site::new("mode = 'measure'", "");
        if has_copy {
            site.load_and_save();
        }
        fs::remove_file(site.path.settings()).unwrap();
        symlink("/unmounted/gpupower.toml", site.path.settings()).unwrap();
        let config = site.load_and_save();
        assert_eq!(config.mode, Mode::Measure);
        assert!(
            config.errors()[0]
                .message
                .contains("symlink to /unmounted/gpupower.toml")
        );
    }
}

#[test]
fn valid_changes_apply_beside_an_error() {
    let site = Site::new(
        "[report]\ncurrency = 'EUR'",
        "[profiles.a]\npower_limit = '50%'",
    );
    site.load_and_save();
    site.write(
        "gpupower.toml",
        &format!("{RULE}[report]\nprice_per_kwh = 0,18"),
    );
    site.write(
        "profiles.toml",
        &format!("[profiles.a]\npower_limit = 40%\n{CAP}"),
    );
    let config = site.load_and_save();
    assert_policy_holds(&config, "");
    assert_eq!(config.report.currency, "EUR");
    let lines: Vec<_> = config.errors().iter().map(|error| error.line()).collect();
    assert_eq!(lines, [Some(6), Some(2)]);
    let values = config.catalog().get("a").unwrap().get_values("");
    assert_eq!(values.to_string(), "power_limit=50%");
}

#[test]
fn without_a_copy_an_unknown_mode_changes_no_gpu_and_required_still_holds() {
    for error in [
        "mode = 'mesure'",
        "mdoe = 'measure'",
        "oops",
        "[report]\nmode = 'measure'",
    ] {
        let site = Site::new(&format!("State-Dir = '/srv/state'\n{error}\n{RULE}"), CAP);
        for _ in 0..2 {
            let config = site.load_and_save();
            assert!(
                config.mode == Mode::Measure && config.enforcement_error().is_some(),
                "{error}"
            );
            assert_eq!(config.state_dir, Path::new("/srv/state"), "{error}");
            assert!(
                describe(&config, "gpu", None).starts_with("- rejected: "),
                "{error}"
            );
            assert_eq!(describe(&config, "debug", None), "-");
        }
    }
    let config = Site::new("Mode = 'off'\ntypo = 1", "").load_and_save();
    assert_eq!((config.mode, config.enforcement_error()), (Mode::Off, None));
}

#[test]
fn without_a_copy_an_invalid_rule_or_profile_does_not_lift_a_restriction() {
    let settings = format!("{RULE}[[defaults]]\nprofile = 'auto'\nfixed = ture");
    let config = Site::new(&settings, CAP).load_and_save();
    assert_eq!(describe(&config, "gpu", None), "cap required");
    assert!(describe(&config, "debug", Some("none")).contains("gpupower.toml:7"));

    for limit in ["60", "60%"] {
        let config = Site::new(RULE, &CAP.replace("'60%'", limit)).load_and_save();
        let outcome = describe(&config, "gpu", None);
        assert!(
            outcome.starts_with("- rejected: profile \"cap\" is invalid"),
            "{outcome}"
        );
        assert_eq!(describe(&config, "debug", Some("auto")), "auto");
    }
}

#[test]
fn without_a_copy_a_misspelled_profile_fails_the_jobs_that_it_may_bind() {
    let (optional_rule, optional_cap) = (
        RULE.replace("fixed = true\n", ""),
        CAP.replace("required = true\n", ""),
    );
    let misspell = |text: &str| text.replace("cap", "cpa");
    for (settings, profiles, is_rejected) in [
        (misspell(RULE), CAP.to_owned(), true),
        (misspell(RULE), optional_cap.clone(), true),
        (misspell(&optional_rule), CAP.to_owned(), true),
        (misspell(&optional_rule), CAP.replace("'60%'", "60"), true),
        (optional_rule.clone(), misspell(CAP), true),
        (RULE.to_owned(), CAP.replace("required", "requierd"), true),
        (misspell(&optional_rule), optional_cap, false),
    ] {
        let site = Site::new(&settings, &profiles);
        for _ in 0..2 {
            let (config, context) = (site.load_and_save(), format!("{settings}{profiles}"));
            let job = Job::new("alice", "physics", "gpu");
            assert_eq!(job.select(&config, None).rejected, is_rejected, "{context}");
            if settings.contains("fixed") {
                assert!(job.select(&config, Some("none")).rejected, "{context}");
            }
            assert_eq!(describe(&config, "debug", None), "-", "{context}");
        }
    }
}

#[test]
fn without_a_copy_an_invalid_rule_still_binds_its_jobs() {
    for (from, to, expected) in [
        ("true", "ture", "cap required"),
        ("fixed", "fixd", "cap required"),
        ("fixed = true", "colour = 1", "cap required"),
        ("profile", "profil", "cap required"),
        ("'cap'", "cap", "cap required"),
        ("['gpu']", "'gpu'", "cap required"),
        ("[[defaults]]", "[[default]]", "cap required"),
        ("[[defaults]]", "[defaults]", "cap required"),
        ("['gpu']", "'big,gpu'", "cap required"),
        ("['gpu']", "[“gpu”]", "cap required"),
        ("'cap'", "“cap”", "cap required"),
        (
            "[[defaults]]",
            "[report]\n\u{a0}[[defaults]]",
            "cap required",
        ),
        ("'cap'", "7", "- rejected"),
        ("profile = 'cap'", "", "- rejected"),
    ] {
        let config = Site::new(&RULE.replace(from, to), CAP).load_and_save();
        let outcome = describe(&config, "gpu", None);
        assert!(outcome.starts_with(expected), "{to}: {outcome}");
        assert_eq!(describe(&config, "debug", None), "-", "{to}");
    }
}

#[test]
fn the_last_valid_policy_holds_while_the_directory_is_not_mounted() {
    // What a mount point hides: nothing, or the package's commented files.
    for has_hidden_files in [false, true] {
        let hidden = Site::new("#mode = 'enforce'", "# No profiles.");
        let site = Site::new(RULE, &format!("{CAP}[profiles.MAX-P-HPC]\ndisabled = true"));
        let mount_point = hidden.copies[0].path().join("gpupower");
        let path = ConfigPath(Some(mount_point.join("gpupower.toml")));
        let load_from = |directory: &Path| {
            fs::remove_file(&mount_point).ok();
            symlink(directory, &mount_point).unwrap();
            let config = Config::load_with_copies(&path, &site.copies.each_ref().map(|d| d.path()));
            config.save_last_valid().unwrap();
            config
        };
        if !has_hidden_files {
            fs::remove_file(hidden.path.settings()).unwrap();
            fs::remove_file(hidden.path.profiles()).unwrap();
        }
        // File times have the resolution of a kernel tick.
        thread::sleep(Duration::from_millis(20));
        assert_eq!(load_from(site.directory.path()).errors(), []);
        for _ in 0..3 {
            let config = load_from(hidden.directory.path());
            assert_policy_holds(&config, "");
            assert!(!config.catalog().contains("MAX-P-HPC"));
            let error = config.errors().last().unwrap().to_string();
            assert!(error.contains("to remove that, run: touch /"), "{error}");
            site.reboot();
        }

        hidden.write("gpupower.toml", "");
        hidden.write("profiles.toml", "");
        let config = load_from(hidden.directory.path());
        assert_eq!(config.errors(), []);
        assert_eq!(describe(&config, "gpu", None), "-");
        fs::remove_file(hidden.path.profiles()).unwrap();
        assert_eq!(load_from(hidden.directory.path()).errors(), []);
    }
}

#[test]
fn the_last_valid_policy_holds_when_a_header_after_another_table_is_lost() {
    let window = "[[windows]]\nfrom = '00:00'\nto = '24:00'\nlimit = '450W'\n";
    let baseline = "[baseline]\nmax_gpu_clock = '1200MHz'\n";
    let report = "[report]\ncurrency = 'EUR'\n";
    for tables in [
        [report, RULE, window, baseline],
        [baseline, window, RULE, report],
        [window, report, baseline, RULE],
    ] {
        for header in tables[1..].iter().filter_map(|table| table.lines().next()) {
            for damaged in [
                format!("#{header}"),
                header.replace('[', ""),
                format!("\u{a0}{header}"),
            ] {
                let site = Site::new(&tables.concat(), CAP);
                assert_eq!(site.load_and_save().errors(), []);
                let text = tables.concat().replace(header, &damaged);
                site.write("gpupower.toml", &text);
                for _ in 0..2 {
                    let config = site.load_and_save();
                    assert_policy_holds(&config, &text);
                    assert_eq!(
                        config.window_limits(Default::default()).count(),
                        1,
                        "{text}"
                    );
                    assert!(config.baseline().is_some(), "{text}");
                }
            }
        }
    }
}

#[test]
fn a_latin_1_byte_is_an_error_of_its_key_alone_and_none_in_a_comment() {
    let site = Site::new("", "");
    let write = |path: &Path, text: &str, suffix: &[u8]| {
        fs::write(path, [text.as_bytes(), suffix].concat())
    };
    write(&site.path.profiles(), CAP, b"# Z\xfcrich\n").unwrap();
    write(
        site.path.settings(),
        RULE,
        b"# Z\xfcrich\n[report]\ncurrency = '\xa3'\n",
    )
    .unwrap();
    let config = site.load_and_save();
    assert_policy_holds(&config, "");
    let [error] = config.errors() else {
        panic!("{:?}", config.errors())
    };
    assert_eq!(
        (error.line(), &*error.message),
        (Some(7), "the line is not valid UTF-8")
    );
}

#[test]
fn without_a_copy_an_invalid_rule_keeps_its_precedence_unless_that_lifts_a_requirement() {
    let optional_rule = RULE.replace("'cap'", "'auto'");
    for settings in [
        RULE.replace("true", "ture") + &optional_rule,
        RULE.replace("['gpu']", "7") + &optional_rule,
        optional_rule.replace("['gpu']", "7") + RULE,
    ] {
        let config = Site::new(&settings, CAP).load_and_save();
        assert_eq!(describe(&config, "gpu", None), "cap required", "{settings}");
    }
}

#[test]
fn without_a_copy_a_malformed_header_does_not_lift_a_built_in_allow_list() {
    for header in [
        "\u{a0}[profiles.MAX-P-Training]",
        "[profiles.MAX-P Training]",
    ] {
        let profiles = format!("{CAP}{header}\nallow_users = ['bob']\n");
        let config = Site::new("", &profiles).load_and_save();
        assert!(config.catalog().get("MAX-P-Training").is_err(), "{header}");
        assert!(config.catalog().get("cap").is_ok(), "{header}");
    }
}
