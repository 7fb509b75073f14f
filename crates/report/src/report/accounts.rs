//! Rolls sub-accounts up into their ancestors.

use std::collections::HashMap;
use std::iter;

use gpupower_slurm::Slurm;

use super::query::ReportError;

const ROOT_ACCOUNT: &str = "root";

/// By account, the account that its jobs count under.
pub(super) type AccountRollup = HashMap<String, String>;

/// Each account's parent on the local cluster.
fn query_parents(slurm: &Slurm) -> Result<HashMap<String, String>, ReportError> {
    let config = slurm.run_command("scontrol", &["show", "config"])?;
    let mut settings = config.lines().filter_map(|line| line.split_once('='));
    let cluster = settings.find(|(key, _)| key.trim() == "ClusterName");
    let cluster = format!("Clusters={}", cluster.unwrap_or_default().1.trim());
    let arguments = [
        "--noheader",
        "--parsable2",
        "list",
        "associations",
        "format=Account,ParentName",
        &cluster,
    ];
    let output = slurm.run_command("sacctmgr", &arguments)?;
    // A user's association has no parent name.
    let pairs = output.lines().filter_map(|line| line.split_once('|'));
    let pairs = pairs.filter(|(_, parent)| !parent.is_empty());
    Ok(pairs
        .map(|(account, parent)| (account.to_owned(), parent.to_owned()))
        .collect())
}

/// Maps each account to the nearest of `targets` at or above it, and omits those without one.
/// Without `targets`, the top-level accounts are the targets.
fn compute_rollup(parents: &HashMap<String, String>, targets: &[String]) -> AccountRollup {
    let is_target = |account: &&String| match targets {
        [] => parents
            .get(*account)
            .is_some_and(|parent| parent == ROOT_ACCOUNT),
        _ => targets
            .iter()
            .any(|target| target.eq_ignore_ascii_case(account)),
    };
    let to_entry = |account: &String| {
        let ancestors = iter::successors(Some(account), |&child| parents.get(child));
        let target = ancestors.take(parents.len() + 1).find(is_target)?;
        Some((account.clone(), target.clone()))
    };
    parents.keys().filter_map(to_entry).collect()
}

pub(super) fn load_rollup(slurm: &Slurm, targets: &[String]) -> Result<AccountRollup, ReportError> {
    match query_parents(slurm)? {
        parents if parents.is_empty() => Err(ReportError::NoHierarchy),
        parents => Ok(compute_rollup(&parents, targets)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_rollup(targets: &[&str]) -> String {
        let pairs = [
            ("sci", "root"),
            ("phys", "sci"),
            ("hep", "phys"),
            ("art", "root"),
        ];
        let parents = pairs.map(|(account, parent)| (account.to_owned(), parent.to_owned()));
        let targets: Vec<_> = targets.iter().map(|&name| name.to_owned()).collect();
        let rollup = compute_rollup(&parents.into(), &targets);
        let mut lines: Vec<_> = rollup
            .iter()
            .map(|(from, to)| format!("{from}>{to}"))
            .collect();
        lines.sort();
        lines.join(" ")
    }

    #[test]
    fn an_account_counts_under_its_nearest_target() {
        assert_eq!(format_rollup(&[]), "art>art hep>sci phys>sci sci>sci");
        assert_eq!(format_rollup(&["Phys"]), "hep>phys phys>phys");
        assert_eq!(
            format_rollup(&["sci", "phys"]),
            "hep>phys phys>phys sci>sci"
        );
    }
}
