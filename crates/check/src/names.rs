//! Whether the names in rules and allow lists exist.

use std::collections::{BTreeMap, BTreeSet};

use gpupower_base::process::CommandError;
use gpupower_base::text::{quote_text, suggest_choice};
use gpupower_config::Config;
use gpupower_profiles::Attribute;
use gpupower_slurm::Slurm;
use nix::unistd::{Group, User};

use crate::finding::{Findings, Level};

/// Each suggestion compares a name with all existing ones, so only the first few get one.
const MAX_SUGGESTIONS: usize = 20;

const REMEDY: &str = "correct the name, or remove it";

/// Queries Slurm at most once for each attribute.
struct NameValidator<'a> {
    slurm: &'a Slurm,
    /// In lower case.
    existing_names: BTreeMap<Attribute, Result<BTreeSet<String>, CommandError>>,
    checked_count: usize,
    unknown_count: usize,
}

fn query_names(slurm: &Slurm, attribute: Attribute) -> Result<BTreeSet<String>, CommandError> {
    let names = match attribute {
        Attribute::Partition => slurm.query_partitions()?.into_iter().map(|p| p.0).collect(),
        Attribute::Account => slurm.query_entity_names("account")?,
        _ => slurm.query_entity_names("qos")?,
    };
    Ok(names.iter().map(|name| name.to_ascii_lowercase()).collect())
}

impl NameValidator<'_> {
    /// Returns a message if `name` is known not to exist.
    fn describe_if_unknown(&mut self, attribute: Attribute, name: &str) -> Option<String> {
        let name = name.trim();
        self.checked_count += 1;
        let mut suggestion = String::new();
        let exists = match attribute {
            Attribute::User => User::from_name(name).ok()?.is_some(),
            Attribute::Group => Group::from_name(name).ok()?.is_some(),
            _ => {
                let entry = self.existing_names.entry(attribute);
                let names = entry.or_insert_with(|| query_names(self.slurm, attribute));
                let names = names.as_ref().ok()?;
                let exists = names.contains(&name.to_ascii_lowercase());
                if !exists && self.unknown_count < MAX_SUGGESTIONS {
                    suggestion = suggest_choice(name, names.iter().map(String::as_str));
                }
                exists
            }
        };
        self.unknown_count += usize::from(!exists);
        (!exists).then(|| {
            format!(
                "{attribute} {} does not exist{suggestion}",
                quote_text(name)
            )
        })
    }
}

/// `config` comes from `check_files`.
pub(crate) fn check_names(config: &Config, slurm: &Slurm, findings: &mut Findings) {
    let mut validator = NameValidator {
        slurm,
        existing_names: BTreeMap::new(),
        checked_count: 0,
        unknown_count: 0,
    };
    for rule in &config.defaults {
        for (attribute, names) in rule.get_ref().filter().0 {
            // Jobs escape a fixed rule with a misspelt name. But slurmdbd and slurmctld may
            // hide names from other users under PrivateData, so only root can be sure.
            let is_error = rule.get_ref().fixed && nix::unistd::geteuid().is_root();
            let level = if is_error {
                Level::Error
            } else {
                Level::Warning
            };
            for message in names
                .iter()
                .filter_map(|name| validator.describe_if_unknown(attribute, name))
            {
                let error = config.create_error(rule.span(), message);
                findings.add_located(level, "names", error, Some(REMEDY));
            }
        }
    }
    for profile in config.catalog().profiles() {
        for (attribute, names) in profile.allow_lists().0 {
            for message in names
                .iter()
                .filter_map(|name| validator.describe_if_unknown(attribute, name))
            {
                let message = format!("profile {}: {message}", profile.name);
                findings.add_warning("names", message, REMEDY);
            }
        }
    }
    let mut is_complete = true;
    for (attribute, error) in validator
        .existing_names
        .iter()
        .filter_map(|(a, r)| Some((a, r.as_ref().err()?)))
    {
        let message = format!("{attribute} names are not checked: {error}");
        findings.add_warning("names", message, "run the check again when Slurm answers");
        is_complete = false;
    }
    if is_complete && validator.checked_count > 0 && validator.unknown_count == 0 {
        findings.add_ok("names", "every name in the rules and allow lists exists");
    }
}
