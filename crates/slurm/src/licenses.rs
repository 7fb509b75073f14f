//! The licenses that a job holds, and those that the cluster has.

use gpupower_base::process::CommandError;

use crate::commands::{Slurm, build_output_error};
use crate::conf::Line;
use crate::sacct::parse_tres_count;

/// A job that slurmctld lists on a node.
#[derive(Debug, PartialEq, Eq)]
pub struct JobLicenses {
    pub node_count: u32,
    /// `None` unless `gres/gpu` is in `AccountingStorageTRES`.
    pub gpu_count: Option<u64>,
    pub licenses: String,
}

/// How many of `name` a job with the request `list` is certain to hold. The text is the user's, and
/// Slurm truncates a count to 32 bits, so a count that does not fit is 0.
pub fn count_licenses(list: &str, name: &str) -> u32 {
    // Of alternatives, the job may hold any one.
    if list.contains('|') {
        return 0;
    }
    // Parentheses hold the node list of a hierarchical resource.
    let items = list.split(['(', ')']).step_by(2);
    let items = items.flat_map(|part| part.split([',', ';']));
    let mut counts = items
        .map(|item| item.split_once([':', '=']).unwrap_or((item, "1")))
        .filter(|item| item.0 == name);
    let sum = counts.try_fold(0_i32, |sum, (_, count)| {
        sum.checked_add(count.parse().ok().filter(|&count| count >= 0)?)
    });
    sum.map_or(0, i32::unsigned_abs)
}

impl JobLicenses {
    fn parse(fields: &str) -> Option<Self> {
        let (node_count, fields) = fields.split_once(' ')?;
        let (tres, licenses) = fields.split_once(' ')?;
        Some(Self {
            node_count: node_count.parse().ok()?,
            gpu_count: parse_tres_count(tres, "gres/gpu"),
            licenses: licenses.trim_end().to_owned(),
        })
    }
}

impl Slurm {
    /// `None` if slurmctld does not list `job` on `node`.
    pub fn query_job_licenses(
        &self,
        job: u32,
        node: &str,
    ) -> Result<Option<JobLicenses>, CommandError> {
        let (id, format) = (
            job.to_string(),
            "--Format=JobID: ,NumNodes: ,tres-alloc: ,Licenses: ",
        );
        let selection = ["--jobs", &id, "--nodelist", node];
        let options = ["--noheader", "--all", "--noconvert", format];
        let text = self.run_command("squeue", &[options, selection].concat())?;
        // The ID of an array's or heterogeneous job's leader brings up the others too.
        let fields = (text.lines()).find_map(|line| line.strip_prefix(&id)?.strip_prefix(' '));
        let parse =
            |text| JobLicenses::parse(text).ok_or_else(|| build_output_error("squeue", text));
        fields.map(parse).transpose()
    }

    /// The total count of the license `name`, or `None` if the cluster has no such license.
    pub fn query_license_total(&self, name: &str) -> Result<Option<u64>, CommandError> {
        let text = self.run_command("scontrol", &["--oneliner", "show", "licenses"])?;
        let mut lines = text.lines().map(Line::parse);
        let line = lines.find(|line| line.get("LicenseName") == Some(name));
        Ok(line.and_then(|line| line.get("Total")?.parse().ok()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_counts_that_slurm_is_certain_to_hold_are_counted() {
        for (list, expected) in [
            ("watts:500", 500),
            ("matlab,watts=500;watts", 501),
            ("(null)", 0),
            ("Watts:500,watts@db:500,kilowatts:500", 0),
            ("watts:500|matlab", 0),
            ("rack(n1,watts:500,n2):1,watts:7", 7),
            ("watts:4294967796", 0),
            ("watts:2147483647,watts:2147483647,watts:502", 0),
            ("watts:600,watts:-100", 0),
        ] {
            assert_eq!(count_licenses(list, "watts"), expected, "{list}");
        }
    }
}
