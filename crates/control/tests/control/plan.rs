//! The planner.

use std::time::Duration;

use gpupower_base::{Milliwatts, SettingValue, wpps};
use gpupower_control::{Claim, JournalEntry, Plan, SitePolicy, TuningOverride, compute_plan};
use insta::assert_snapshot;
use jiff::Timestamp;

use crate::fixture::*;

fn plan_claim(
    claim: &Claim,
    baseline: &[SettingValue],
    policy: &SitePolicy,
    now: Timestamp,
) -> Plan {
    let entry = JournalEntry {
        claims: vec![claim.clone()],
        ..JournalEntry::default()
    };
    compute_plan(&entry, baseline.iter().copied().collect(), policy, now)
}

fn format_plan(plan: &Plan) -> String {
    let notes: String = plan.notes.iter().map(|note| format!(" ({note})")).collect();
    format!("{}{notes}\n", plan.settings)
}

#[test]
fn lowest_limit_applies_and_only_may_raise_exceeds_the_baseline() {
    let cases = [
        (400, false, None),
        (700, false, None),
        (700, true, None),
        (700, true, Some(500)),
        (400, false, Some(500)),
    ];
    let plan_case = |(watts, may_raise, ceiling): (u64, bool, Option<u64>)| {
        let (mut claim, mut policy) = (build_claim(&[build_limit(watts)]), SitePolicy::default());
        claim.target.may_raise = may_raise;
        policy.ceiling.limit = ceiling.map(Milliwatts::from_watts);
        format_plan(&plan_claim(&claim, &[build_limit(650)], &policy, NOW))
    };
    assert_snapshot!(cases.map(plan_case).concat(), @r"
    limit 400 W
    limit 650 W (the limit stays at the baseline of 650 W that the site had set)
    limit 700 W
    limit 500 W (a site limit holds the GPU at 500 W)
    limit 400 W
    ");
}

#[test]
fn site_clock_lock_and_max_q_yield_only_to_may_raise() {
    let mut claim = build_claim(&[build_lock(1590), build_profiles(&[0])]);
    claim.target.displaces = vec![wpps::MAX_Q].into();
    let mut policy = SitePolicy::default();
    policy.declared.set_value(build_lock(1200));
    let plan_case = |may_raise| {
        claim.target.may_raise = may_raise;
        format_plan(&plan_claim(
            &claim,
            &[build_profiles(&[wpps::MAX_Q])],
            &policy,
            NOW,
        ))
    };
    assert_snapshot!([false, true].map(plan_case).concat(), @r"
    clock 345-1200 MHz, WPPS max-q (the site's WPPS max-q stays in place of the profile's) (the clock stays under the site's 1200 MHz)
    clock 345-1590 MHz, WPPS max-p (WPPS max-q is set aside meanwhile)
    ");
}

#[test]
fn ramp_holds_the_minimum_limit_until_its_end() {
    let spread = Duration::from_secs(10);
    let claim = Claim {
        ramp_until: Some(NOW + spread),
        ..build_claim(&[build_limit(400)])
    };
    let policy = SitePolicy {
        ramp: Some((Milliwatts::from_watts(200), spread)),
        ..SitePolicy::default()
    };
    let plans =
        [NOW, NOW + spread].map(|now| plan_claim(&claim, &[build_limit(700)], &policy, now));
    assert_eq!(
        plans.each_ref().map(|plan| plan.next_change),
        [claim.ramp_until, None]
    );
    assert_snapshot!(plans.each_ref().map(format_plan).concat(), @r"
    limit 200 W (the GPUs start low and step up within 10 s)
    limit 400 W
    ");
}

#[test]
fn tuning_override_ends_when_the_limit_rises() {
    let tuning = TuningOverride {
        limit: None,
        gpu_clock: Some(build_clock_range(1200)),
        max_baseline_limit: Some(Milliwatts::from_watts(400)),
        expires_at: NOW + Duration::from_secs(10),
    };
    let has_ceiling = |watts| {
        let claim = Claim {
            tuning: Some(tuning),
            ..build_claim(&[build_limit(watts)])
        };
        let plan = plan_claim(&claim, &[build_limit(700)], &SitePolicy::default(), NOW);
        plan.settings.gpu_clock.is_some()
    };
    assert_eq!([399, 400, 401].map(has_ceiling), [true, true, false]);
}

#[test]
fn tuning_override_only_lowers_and_expires() {
    let expires_at = NOW + Duration::from_secs(10);
    let tuning = TuningOverride {
        limit: Some(Milliwatts::from_watts(600)),
        gpu_clock: Some(build_clock_range(1200)),
        max_baseline_limit: None,
        expires_at,
    };
    let claim = Claim {
        tuning: Some(tuning),
        ..build_claim(&[build_limit(400), build_lock(1410)])
    };
    let plan_at = |now| {
        format_plan(&plan_claim(
            &claim,
            &[build_limit(700)],
            &SitePolicy::default(),
            now,
        ))
    };
    assert_snapshot!([NOW, expires_at].map(plan_at).concat(), @r"
    limit 400 W, clock 345-1200 MHz
    limit 400 W, clock 345-1410 MHz
    ");
}

#[test]
fn license_bounds_every_claim_and_a_gpu_without_one_stays_at_its_minimum() {
    let policy = SitePolicy {
        unlicensed_limit: Some(Milliwatts::from_watts(200)),
        ..SitePolicy::default()
    };
    let job = |share_w: Option<u64>| Claim {
        license_share: share_w.map(Milliwatts::from_watts),
        ..build_claim(&[build_limit(500)])
    };
    let step = Claim {
        step: Some(0),
        ..build_claim(&[build_limit(700)])
    };
    for (claims, expected_w) in [
        (vec![], 200),
        (vec![job(None)], 200),
        (vec![job(Some(100))], 300),
        (vec![job(Some(400))], 500),
        (vec![job(Some(400)), step], 600),
    ] {
        let entry = JournalEntry {
            claims,
            ..JournalEntry::default()
        };
        let baseline = [build_limit(700)].into_iter().collect();
        let plan = compute_plan(&entry, baseline, &policy, NOW);
        assert_eq!(plan.settings.limit.map(Milliwatts::watts), Some(expected_w));
    }
}
