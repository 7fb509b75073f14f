//! Accounts, their hierarchy, partitions and QOS.
//!
//! The hierarchy comes from slurmctld's copy of the associations, which stays available while
//! slurmdbd is down.

use gpupower_base::process::CommandError;

use crate::commands::Slurm;

/// Bounds the walk up the hierarchy, which takes one query for each level.
const MAX_ACCOUNT_DEPTH: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum AssociationError {
    #[error(transparent)]
    Command(#[from] CommandError),
    #[error("squeue does not list job {0}")]
    UnknownJob(u32),
    #[error("scontrol lists no association of account {0:?}")]
    UnknownAccount(String),
}

/// What slurmctld holds for a job. `None` means that the job has no such value.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct JobAssociation {
    pub user: Option<String>,
    pub partition: Option<String>,
    pub account: Option<String>,
    pub qos: Option<String>,
}

/// The words that may name the GPU model of a group of nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuLabels {
    pub gres_types: Vec<String>,
    pub features: Vec<String>,
}

/// Reads `gpu:a100:4(S:0,1),shard:8|ib,a100`. `None` for nodes without a GPU.
fn parse_gpu_labels(line: &str) -> Option<GpuLabels> {
    let (gres, features) = line.split_once('|')?;
    let items = gres.split(',').filter_map(|item| item.strip_prefix("gpu:"));
    items.clone().next()?;
    let types = items.filter_map(|item| Some(item.split('(').next()?.split_once(':')?.0));
    Some(GpuLabels {
        gres_types: types.map(str::to_owned).collect(),
        features: features.split(',').map(str::to_owned).collect(),
    })
}

/// The ID of an array's or a heterogeneous job's leader lists the other members too.
fn parse_job_association(output: &str, job_id: u32) -> Option<JobAssociation> {
    let prefix = format!("{job_id}|");
    let line = output.lines().find_map(|line| line.strip_prefix(&prefix))?;
    let mut fields = line
        .split('|')
        .map(|field| (!matches!(field, "" | "(null)")).then(|| field.to_owned()));
    Some(JobAssociation {
        user: fields.next()?,
        partition: fields.next()?,
        account: fields.next()?,
        qos: fields.next()?,
    })
}

/// The text between `key` and the next `terminator`.
fn find_field<'a>(line: &'a str, key: &str, terminator: &str) -> Option<&'a str> {
    Some(line.split_once(key)?.1.split_once(terminator)?.0)
}

/// Reads `scontrol --oneliner show assoc_mgr`. An account's own association has no user.
fn parse_parent_account(output: &str) -> Option<&str> {
    let line = output.lines().find(|line| line.contains(" UserName= "))?;
    let (_, value) = line.split_once(" ParentAccount=")?;
    if value.starts_with(' ') {
        return Some("");
    }
    Some(value.split_once('(')?.0)
}

impl Slurm {
    fn show_association_manager(&self, flag: &str, filter: &str) -> Result<String, CommandError> {
        let flags = format!("flags={flag}");
        self.run_command(
            "scontrol",
            &["--oneliner", "show", "assoc_mgr", &flags, filter],
        )
    }

    pub fn query_job_association(&self, job_id: u32) -> Result<JobAssociation, AssociationError> {
        let jobs = format!("--jobs={job_id}");
        let format = "--format=%A|%u|%P|%a|%q";
        let output = self.run_command("squeue", &["--noheader", "--all", &jobs, format])?;
        parse_job_association(&output, job_id).ok_or(AssociationError::UnknownJob(job_id))
    }

    /// The ancestors of `account`, nearest first, without `root`.
    pub fn query_parent_accounts(&self, account: &str) -> Result<Vec<String>, AssociationError> {
        let mut parents: Vec<String> = Vec::new();
        while parents.len() < MAX_ACCOUNT_DEPTH {
            let child = parents.last().map_or(account, String::as_str);
            let output = self.show_association_manager("assoc", &format!("accounts={child}"))?;
            match parse_parent_account(&output) {
                None => return Err(AssociationError::UnknownAccount(child.to_owned())),
                Some("" | "root") => break,
                Some(parent) => parents.push(parent.to_owned()),
            }
        }
        Ok(parents)
    }

    pub fn query_default_account(&self, user: &str) -> Result<Option<String>, CommandError> {
        let output = self.show_association_manager("users", &format!("users={user}"))?;
        let account = find_field(&output, " DefAccount=", " DefWckey=");
        let account = account.filter(|name| !matches!(*name, "" | "(null)"));
        Ok(account.map(str::to_owned))
    }

    /// Each partition's name, and whether it is the default one.
    pub fn query_partitions(&self) -> Result<Vec<(String, bool)>, CommandError> {
        let output = self.run_command("sinfo", &["--noheader", "--all", "--format=%P"])?;
        let parse = |line: &str| (line.trim_end_matches('*').to_owned(), line.ends_with('*'));
        Ok(output.lines().map(str::trim).map(parse).collect())
    }

    pub fn query_gpu_labels(&self) -> Result<Vec<GpuLabels>, CommandError> {
        let output = self.run_command("sinfo", &["--noheader", "--format=%G|%f"])?;
        Ok(output.lines().filter_map(parse_gpu_labels).collect())
    }

    /// The names of every `account` or `qos` in slurmdbd.
    pub fn query_entity_names(&self, entity: &str) -> Result<Vec<String>, CommandError> {
        let column = if entity == "qos" { "name" } else { entity };
        let format = format!("format={column}");
        let args = ["--noheader", "--parsable2", "show", entity, &format];
        let output = self.run_command("sacctmgr", &args)?;
        Ok(output.lines().map(str::to_owned).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_leaders_row_is_selected_among_array_tasks() {
        let output = "12|bob|gpu|chem|high\n1|alice|night|(null)|normal\n";
        let expected = JobAssociation {
            user: Some("alice".into()),
            partition: Some("night".into()),
            account: None,
            qos: Some("normal".into()),
        };
        assert_eq!(parse_job_association(output, 1), Some(expected));
        assert_eq!(parse_job_association(output, 2), None);
    }

    #[test]
    fn gres_types_are_read_beside_socket_lists_and_other_resources() {
        let labels = parse_gpu_labels("gpu:a100:4(S:0,1),shard:a100:8,gpu:l4:1|ib,hbm").unwrap();
        assert_eq!(labels.gres_types, ["a100", "l4"]);
        assert_eq!(labels.features, ["ib", "hbm"]);
        let untyped = parse_gpu_labels("gpu:8(S:0-1)|(null)").unwrap();
        assert_eq!(untyped.gres_types, [""; 0]);
        assert_eq!(parse_gpu_labels("(null)|a100"), None);
    }

    #[test]
    fn the_parent_comes_from_the_association_without_a_user() {
        let user = "ClusterName=c Account=hep UserName=alice(2001) ParentAccount= Lft=3(4)\n";
        let account = "ClusterName=c Account=hep UserName= ID=5 ParentAccount=big physics(3) Lft=2";
        let output = format!("{user}{account}");
        assert_eq!(parse_parent_account(&output), Some("big physics"));
        assert_eq!(parse_parent_account(user), None);
        let root = "ClusterName=c Account=root UserName= ParentAccount= GrpJobs=N(0)";
        assert_eq!(parse_parent_account(root), Some(""));
    }
}
