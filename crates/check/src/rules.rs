//! Rules and windows that never apply.

use std::collections::BTreeMap;

use gpupower_config::{Config, DefaultRule};
use gpupower_profiles::{Attribute, JobFilter};

use crate::finding::{Findings, Level};

/// A rule of a lower level takes precedence, whatever its position in the file.
fn get_precedence_level(rule: &DefaultRule) -> u8 {
    match (rule.exempt, rule.fixed) {
        (true, _) => 0,
        (_, true) => 1,
        _ if rule.filter().is_empty() => 3,
        _ => 2,
    }
}

/// Whether every job that matches `inner` matches `outer`.
fn includes(outer: &JobFilter, inner: &JobFilter) -> bool {
    outer.0.iter().all(|&(attribute, outer_names)| {
        let is_listed = |name: &String| {
            outer_names
                .iter()
                .any(|item| attribute.is_same_name(item, name))
        };
        inner
            .get_list(attribute)
            .is_some_and(|names| names.iter().all(is_listed))
    })
}

/// `None` is the key of a rule without lists.
type IndexKey = Option<(Attribute, String)>;

fn create_index_key(attribute: Attribute, name: &str) -> IndexKey {
    Some((attribute, name.trim().to_ascii_lowercase()))
}

/// Indexes each rule under the names of its most selective list, so that a site with one rule
/// for each account is checked without comparing all pairs.
fn list_index_keys(filter: &JobFilter) -> Vec<IndexKey> {
    use Attribute::{Account, Partition, Qos, User};
    let mut attributes = [User, Account, Qos, Partition].into_iter();
    match attributes.find_map(|attribute| Some((attribute, filter.get_list(attribute)?))) {
        Some((attribute, names)) => names
            .iter()
            .map(|name| create_index_key(attribute, name))
            .collect(),
        None => vec![None],
    }
}

pub(crate) fn check_rules(config: &Config, findings: &mut Findings) {
    let mut warn = |topic, span, message: String, remedy| {
        let error = config.create_error(span, message);
        findings.add_located(Level::Warning, topic, error, Some(remedy));
    };
    let mut rules: Vec<_> = config.defaults.iter().collect();
    rules.sort_by_key(|rule| get_precedence_level(rule.get_ref()));
    let mut earlier_rules = BTreeMap::<IndexKey, Vec<(JobFilter, usize)>>::new();
    for &rule in &rules {
        let filter = rule.get_ref().filter();
        if let Some((attribute, _)) = filter.0.iter().find(|(_, names)| names.is_empty()) {
            let message = format!("this rule never applies: {} is empty", attribute.key());
            warn(
                "rules",
                rule.span(),
                message,
                "remove the list to match every job",
            );
            continue;
        }
        let keys = filter
            .0
            .iter()
            .map(|(attribute, names)| create_index_key(*attribute, &names[0]));
        let mut candidates = keys
            .chain([None])
            .filter_map(|key| earlier_rules.get(&key))
            .flatten();
        let shadowing = candidates.find(|(earlier, _)| includes(earlier, &filter));
        if let Some(&(_, line)) = shadowing {
            let message = format!("this rule never applies: the rule on line {line} shadows it");
            let remedy =
                "put the narrower rule first, and make it fixed or exempt if the other is fixed";
            warn("rules", rule.span(), message, remedy);
            continue;
        }
        let line = config
            .create_error(rule.span(), "")
            .line()
            .unwrap_or_default();
        for key in list_index_keys(&filter) {
            earlier_rules
                .entry(key)
                .or_default()
                .push((filter.clone(), line));
        }
    }
    let mut rules = rules.iter().map(|rule| rule.get_ref());
    if rules.any(|rule| rule.fixed && rule.filter().is_empty()) {
        for profile in config
            .windows
            .iter()
            .filter_map(|window| window.get_ref().profile.as_ref())
        {
            let message = "this profile never applies: a fixed rule for everyone shadows it";
            warn(
                "windows",
                profile.span(),
                message.to_owned(),
                "give the window a limit instead",
            );
        }
    }
}
