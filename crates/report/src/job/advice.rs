//! Whether to suggest the `auto` profile after a job.

use gpupower_accounting::Record;
use gpupower_base::Status;
use gpupower_config::{Config, DefaultRule};
use gpupower_profiles::Profile;

const AUTO: &str = "auto";
/// Below this share of the power limit there is little to save.
const MIN_LOAD_PERCENT: u64 = 35;

/// Whether every user may choose `auto` in place of `current_profile`, and the site has not
/// redefined it as a profile with fixed settings.
fn is_auto_available(config: &Config, current_profile: &str) -> bool {
    let is_enforced = |rule: &DefaultRule| {
        rule.fixed && rule.profile_name().eq_ignore_ascii_case(current_profile)
    };
    let is_usable =
        |auto: Profile| auto.find_largest_slowdown().is_some() && auto.allow_lists().is_empty();
    config.catalog().get(AUTO).is_ok_and(is_usable)
        && !config
            .defaults
            .iter()
            .any(|rule| is_enforced(rule.get_ref()))
}

/// One run cannot show what a fixed profile costs or saves: time at the power limit is not
/// slowdown. So the only advice is `auto`, which measures both.
pub(super) fn suggest_auto(total: &Record, config: &Config) -> Option<String> {
    let profile = total.profile.to_ascii_lowercase();
    let is_candidate = profile == Profile::NONE
        || ["max-q-", "max-p-"]
            .iter()
            .any(|prefix| profile.starts_with(prefix));
    let is_plain_run = total.status == Status::OK && total.idle_gpus == 0 && total.steps == 0;
    if !is_candidate
        || !is_plain_run
        || total.tuning.is_some()
        || !is_auto_available(config, &profile)
    {
        return None;
    }
    let (watts, limit) = (total.avg_w?, total.effective.limit?.watts());
    (watts.saturating_mul(100) >= limit * MIN_LOAD_PERCENT).then(|| {
        format!(
            "The GPUs drew {watts} W of the {limit} W allowed. Try --power-profile {AUTO}: it \
             finds a setting for this job within a slowdown bound, and estimates what it saved."
        )
    })
}

#[cfg(test)]
mod tests {
    use gpupower_profiles::Catalog;

    use super::*;

    fn suggest_for(keys: &str, profiles_toml: &str) -> Option<String> {
        let text = format!("gpupower/1 {keys} gpus=1 nodes=1/1 limit_w=700 status=ok");
        let config =
            Config::from_text("defaults = [{ profile = 'MAX-Q-Training', fixed = true }]").unwrap();
        let catalog = Catalog::from_text(profiles_toml).unwrap();
        suggest_auto(&text.parse().unwrap(), &config.with_catalog(catalog))
    }

    #[test]
    fn advice_is_auto_with_and_without_a_fixed_profile() {
        for keys in [
            "profile=none avg_w=650",
            "profile=MAX-P-HPC avg_w=650",
            "profile=MAX-Q-HPC avg_w=695 cap_pct=100",
        ] {
            let advice = suggest_for(keys, "").unwrap();
            assert!(
                advice.contains("--power-profile auto") && !advice.contains("MAX"),
                "{advice}"
            );
        }
    }

    #[test]
    fn there_is_no_advice_that_cannot_help_or_be_followed() {
        for keys in [
            "profile=none avg_w=120",
            "profile=none avg_w=650 status=partial",
            "profile=night avg_w=650",
            "profile=auto avg_w=650",
            "profile=MAX-Q-Training avg_w=650",
        ] {
            assert_eq!(suggest_for(keys, ""), None, "{keys}");
        }
        for profiles_toml in [
            "[profiles.auto]\nmax_slowdown = '3%'\nallow_users = ['bob']",
            "[profiles.auto]\npower_limit = '80%'",
        ] {
            assert_eq!(suggest_for("profile=none avg_w=650", profiles_toml), None);
        }
    }
}
