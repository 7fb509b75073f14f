//! Finds the rule that gives a job its default profile.

use gpupower_base::text::is_same_name;
use gpupower_profiles::{Attribute, FilterMatch, JobAttributes, LookupError};
use jiff::Timestamp;
use toml::Spanned;

use crate::config::Config;
use crate::rule::DefaultRule;

/// The profile that the site gives a job.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SiteDefault<'a> {
    pub profile_name: &'a str,
    /// The job may not choose another profile.
    pub is_fixed: bool,
    /// Set if the result is the restrictive assumption, because this lookup failed.
    pub lookup_error: Option<LookupError>,
    /// The job may also be under a different required profile, so none is known to satisfy it.
    pub(crate) is_ambiguous: bool,
}

/// The rules of one precedence level that apply to a job, or may apply.
#[derive(Default)]
struct Candidates<'a> {
    matched: Option<&'a DefaultRule>,
    /// Rules that would take precedence over `matched`, but could not be evaluated.
    undecided: Vec<&'a DefaultRule>,
    lookup_error: Option<LookupError>,
}

impl Config {
    /// The first matching rule, except that a rule which names a sub-account takes precedence
    /// over one that names its ancestor.
    fn find_candidates(
        &self,
        job: &dyn JobAttributes,
        is_at_level: impl Fn(&DefaultRule) -> bool,
    ) -> Candidates<'_> {
        let (mut candidates, mut best_distance) = (Candidates::default(), None);
        let rules = self.defaults.iter().map(Spanned::get_ref);
        for rule in rules.filter(|rule| is_at_level(rule)) {
            let filter = rule.filter();
            if best_distance.is_some() && filter.get_list(Attribute::Account).is_none() {
                continue;
            }
            match filter.match_job(job) {
                FilterMatch::Excluded(..) => {}
                FilterMatch::Unknown(error) => {
                    candidates.undecided.push(rule);
                    candidates.lookup_error.get_or_insert(error);
                }
                FilterMatch::Matched { account_distance } => {
                    let distance = account_distance.unwrap_or(0);
                    if best_distance.is_none_or(|best| distance < best) {
                        (candidates.matched, best_distance) = (Some(rule), Some(distance));
                    }
                    if distance == 0 {
                        break;
                    }
                }
            }
        }
        candidates
    }

    /// A `fixed` rule that may match is assumed to match. Among several, one with a required
    /// profile is preferred, and then one that is known to match.
    fn match_fixed_rules(&self, job: &dyn JobAttributes) -> Option<SiteDefault<'_>> {
        let candidates = self.find_candidates(job, |rule| rule.fixed);
        let rules = candidates.matched.iter().chain(&candidates.undecided);
        let names: Vec<&str> = rules.map(|rule| rule.profile_name()).collect();
        let is_required = |name: &&str| self.catalog.get(name).is_ok_and(|p| p.required);
        let mut required_names = names.iter().copied().filter(is_required);
        let profile_name = required_names.next().or(names.first().copied())?;
        Some(SiteDefault {
            profile_name,
            is_fixed: true,
            lookup_error: candidates.lookup_error,
            is_ambiguous: required_names.any(|name| !is_same_name(name, profile_name)),
        })
    }

    /// The `exempt` or `fixed` rule for `job`. An exemption that cannot be verified does not apply.
    pub(crate) fn find_overriding_rule(&self, job: &dyn JobAttributes) -> Option<SiteDefault<'_>> {
        let exemptions = self.find_candidates(job, |rule| rule.exempt);
        if let Some(rule) = exemptions.matched {
            return Some(SiteDefault::optional(rule.profile_name()));
        }
        let mut default = self.match_fixed_rules(job)?;
        default.lookup_error = default.lookup_error.or(exemptions.lookup_error);
        Some(default)
    }

    /// In order of precedence: an `exempt` rule, a `fixed` rule, a rule with a list, the profile
    /// of a window that is open at `time`, and a rule for everyone.
    pub fn find_default(
        &self,
        job: &dyn JobAttributes,
        time: Timestamp,
    ) -> Option<SiteDefault<'_>> {
        if let Some(default) = self.find_overriding_rule(job) {
            return Some(default);
        }
        let find_rule = |is_catch_all: bool| {
            self.find_candidates(job, |rule| {
                !rule.fixed && !rule.exempt && rule.filter().is_empty() == is_catch_all
            })
        };
        let specific = find_rule(false);
        let specific_rule = specific.matched.or(specific.undecided.first().copied());
        let find_window_profile = || {
            let mut windows = self.open_windows(time);
            Some(
                windows
                    .find_map(|window| window.profile.as_ref())?
                    .get_ref()
                    .as_str(),
            )
        };
        let profile_name = (specific_rule.map(DefaultRule::profile_name))
            .or_else(find_window_profile)
            .or_else(|| find_rule(true).matched.map(DefaultRule::profile_name))?;
        Some(SiteDefault {
            lookup_error: specific.lookup_error,
            ..SiteDefault::optional(profile_name)
        })
    }
}

impl<'a> SiteDefault<'a> {
    fn optional(profile_name: &'a str) -> Self {
        Self {
            profile_name,
            is_fixed: false,
            lookup_error: None,
            is_ambiguous: false,
        }
    }
}
