//! Rules, allow lists and `required`.

use gpupower_config::{Config, Refusal};
use gpupower_profiles::{Attribute, Catalog};

use crate::Job;

const PROFILES: &str = "[profiles]
    cap = { power_limit = '60%', required = true }
    cap2 = { power_limit = '50%', required = true }
    mild.power_limit = '90%'
    physics.allow_accounts = ['Physics']
    urgent.allow_qos = ['high']
    own = { allow_users = ['alice'], allow_accounts = ['physics'], allow_partitions = ['gpu'] }
    staff.allow_groups = ['x', 'staff']
    wheel.allow_groups = ['wheel']
    closed = { allow_users = [], required = true }";

fn load(settings: &str) -> Config {
    let catalog = Catalog::from_text(PROFILES).unwrap();
    Config::from_text(settings).unwrap().with_catalog(catalog)
}

fn create_job(account: &'static str) -> Job {
    Job::new("alice", account, "gpu")
}

#[test]
fn every_allow_list_must_admit_the_job() {
    let config = load("");
    let high = Job {
        qos: Some("HIGH"),
        ..create_job("atlas")
    };
    for name in ["own", "staff", "physics", "urgent"] {
        assert_eq!(high.describe(&config, Some(name)), name);
    }
    for (name, job, expected) in [
        ("own", Job::new("root", "physics", "gpu"), Attribute::User),
        ("own", create_job("chem"), Attribute::Account),
        ("own", create_job(""), Attribute::Account),
        (
            "own",
            Job::new("alice", "physics", "debug"),
            Attribute::Partition,
        ),
        ("wheel", create_job("physics"), Attribute::Group),
        ("urgent", create_job("physics"), Attribute::Qos),
        ("closed", create_job("physics"), Attribute::User),
    ] {
        let decision = job.select(&config, Some(name));
        let is_expected = matches!(decision.refusal, Some(Refusal::NotAllowed { attribute, .. }) if attribute == expected);
        assert!(is_expected && decision.selection.is_none(), "{decision:?}");
        assert_eq!(decision.must_fail(true), name == "closed");
    }
}

#[test]
fn a_site_can_forbid_values() {
    let (config, job) = (load("allow_user_values = false"), create_job("chem"));
    assert_eq!(job.describe(&config, Some("mild")), "mild");
    for option in ["none,power_limit=50%", "450W", "auto,max_slowdown=5%"] {
        let refusal = job.select(&config, Some(option)).refusal;
        assert_eq!(refusal, Some(Refusal::ValuesNotAllowed));
    }
}

#[test]
fn precedence_is_exempt_fixed_specific_window_general() {
    let rules = "defaults = [
        { profile = 'MAX-Q-HPC' },
        { profile = 'MAX-Q-Training', partitions = ['ai', 'eco'], accounts = ['physics'] },
        { profile = 'max_q_inference', partitions = ['eco'], fixed = true },
        { profile = 'auto', qos = ['low'] },
        { exempt = true, users = ['bob'] },
        { exempt = true, accounts = ['atlas'], profile = 'mild' },
    ]";
    let window = "windows = [{ from = '00:00', to = '24:00', profile = 'mild' }]";
    let (config, with_window) = (load(rules), load(&format!("{rules}\n{window}")));
    let low = Job {
        qos: Some("low"),
        ..create_job("chem")
    };
    for (job, expected, expected_in_window) in [
        (
            Job::new("alice", "physics", "ai"),
            "MAX-Q-Training",
            "MAX-Q-Training",
        ),
        (
            Job::new("alice", "hep", "ai"),
            "MAX-Q-Training",
            "MAX-Q-Training",
        ),
        (Job::new("alice", "chem", "ai"), "MAX-Q-HPC", "mild"),
        (
            Job::new("alice", "hep", "eco"),
            "MAX-Q-Inference",
            "MAX-Q-Inference",
        ),
        (Job::new("bob", "hep", "eco"), "-", "-"),
        (Job::new("alice", "atlas", "eco"), "mild", "mild"),
        (low, "auto", "auto"),
    ] {
        assert_eq!(job.describe(&config, None), expected);
        assert_eq!(job.describe(&with_window, None), expected_in_window);
    }
    let exempt = Job::new("bob", "chem", "eco");
    assert_eq!(exempt.describe(&config, Some("MAX-P-HPC")), "MAX-P-HPC");
    assert!(
        exempt
            .describe(&config, Some("physics"))
            .contains("not allowed")
    );
}

#[test]
fn the_rule_for_the_nearest_account_takes_precedence() {
    let config = load(
        "defaults = [
            { profile = 'cap', accounts = ['physics'] },
            { profile = 'auto', partitions = ['gpu'] },
            { profile = 'mild', accounts = ['hep'] },
        ]",
    );
    assert_eq!(
        create_job("physics").describe(&config, None),
        "cap required"
    );
    assert_eq!(create_job("hep").describe(&config, None), "mild");
    assert_eq!(create_job("atlas").describe(&config, None), "mild");
}

#[test]
fn a_fixed_required_default_stays_required_whatever_the_user_requests() {
    let config = load("defaults = [{ profile = 'cap', accounts = ['physics'], fixed = true }]");
    let job = create_job("atlas");
    for option in ["none", "mild", "unknown", ",", "none,power_limit=700W"] {
        let decision = job.select(&config, Some(option));
        assert_eq!(decision.selection.as_ref().unwrap().label(), "cap");
        assert!(decision.refusal.is_some() && decision.requested.is_some());
        assert!(decision.must_fail(false) && !decision.must_fail(true));
        let step = config.select_for_step(&job, option, true);
        assert!(step.selection.is_none() && step.refusal == decision.refusal);
    }
    for option in ["CAP,power_limit=300W", "300W"] {
        assert_eq!(job.describe(&config, Some(option)), "cap required");
        let values = job
            .select(&config, Some(option))
            .selection
            .unwrap()
            .user_values;
        assert_eq!(values.to_string(), "power_limit=300W");
    }
    assert_eq!(create_job("chem").describe(&config, Some("300W")), "custom");
}

#[test]
fn a_fixed_slowdown_can_only_be_increased() {
    let config = load("defaults = [{ profile = 'auto', fixed = true }]");
    let describe = |option| create_job("chem").describe(&config, Some(option));
    assert_eq!(describe("auto,max_slowdown=5%"), "auto");
    assert_eq!(
        describe("auto,max_slowdown=0.1%"),
        "auto: the site fixes this job's max_slowdown to at least 3%"
    );
}

#[test]
fn measure_mode_selects_nothing_and_fails_no_job() {
    let config = load("mode = 'measure'\ndefaults = [{ profile = 'cap', fixed = true }]");
    let job = create_job("chem");
    assert_eq!(job.describe(&config, None), "-");
    assert_eq!(job.describe(&config, Some("none")), "none");
    assert_eq!(
        job.describe(&config, Some("cap")),
        "-: this node only measures"
    );
    let step = load("").select_for_step(&job, "cap", false);
    assert!(step.refusal == Some(Refusal::MeasureMode) && !step.must_fail(false));
}

#[test]
fn slurm_is_queried_only_when_a_rule_needs_it() {
    for (rules, expected_count) in [
        ("{ profile = 'cap' }", 0),
        ("{ profile = 'cap', accounts = ['hep'] }", 0),
        (
            "{ profile = 'cap', partitions = ['eco'], accounts = ['x'], qos = ['y'] }",
            0,
        ),
        (
            "{ profile = 'cap', users = ['alice'] }, { profile = 'cap', qos = ['y'] }",
            0,
        ),
        ("{ profile = 'cap', accounts = ['physics'] }", 1),
    ] {
        let job = create_job("hep");
        job.select(&load(&format!("defaults = [{rules}]")), None);
        assert_eq!(job.lookup_count.get(), expected_count, "{rules}");
    }
}

#[test]
fn a_failed_lookup_never_removes_a_restriction() {
    let job = Job {
        parent_accounts: None,
        qos: None,
        ..create_job("hep")
    };
    let describe =
        |rules: &str, option| job.describe(&load(&format!("defaults = [{rules}]")), option);
    let failure = "cannot look up the job's account: timed out";
    assert_eq!(describe("", Some("physics")), format!("-: {failure}"));

    let cap = "{ profile = 'cap', accounts = ['physics'], fixed = true }";
    assert_eq!(describe(cap, None), "cap required");
    assert_eq!(
        describe(cap, Some("none")),
        format!("cap required: {failure}")
    );
    for other in [
        "{ profile = 'mild', fixed = true }",
        "{ exempt = true, qos = ['high'] }",
    ] {
        assert_eq!(describe(&format!("{cap}, {other}"), None), "cap required");
    }
    let fast = "{ profile = 'MAX-P-HPC', qos = ['high'], fixed = true }";
    let rules = format!("{fast}, {{ profile = 'mild', fixed = true }}");
    assert_eq!(describe(&rules, None), "mild");

    let rules = format!("{cap}, {{ profile = 'cap2', fixed = true }}");
    assert_eq!(describe(&rules, None), format!("- rejected: {failure}"));
}
