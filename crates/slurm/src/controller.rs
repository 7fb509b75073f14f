//! Queries to slurmctld. A job with whole GPUs on a statically configured node needs none.

use crate::commands::{Slurm, build_output_error};
use crate::conf::Line;
use crate::hostlist;
use crate::job_env::parse_gpu_ids;
use gpupower_base::process::CommandError;

/// What a job has of a node's GPUs.
#[derive(Debug, PartialEq, Eq)]
pub enum GpuAllocation {
    Whole(Vec<u32>),
    /// Through shard or MPS.
    Shared,
}

impl GpuAllocation {
    /// Reads `scontrol -d show job`. A job's name or comment can imitate the node's line there,
    /// but not remove the real one, so anything other than one line is refused.
    pub fn parse(text: &str, node: &str) -> Option<Self> {
        let mut lines = text.lines().map(Line::parse).filter(|line| {
            let is_detail = line.0.first().is_some_and(|pair| pair.0 == "Nodes");
            is_detail && hostlist::contains(line.0[0].1, node)
        });
        let gres = lines
            .next()
            .filter(|_| lines.next().is_none())?
            .get("GRES")?;
        let mut ids = Vec::new();
        for item in gres.split_terminator(')') {
            let (head, inside) = item.rsplit_once('(').unwrap_or((item, ""));
            let name = head
                .rsplit(',')
                .next()?
                .trim_start_matches("gres/")
                .split(':')
                .next()?;
            match name {
                "shard" | "mps" => return Some(Self::Shared),
                "gpu" => ids.extend(parse_gpu_ids(inside.strip_prefix("IDX:")?)),
                _ => {}
            }
        }
        (!ids.is_empty()).then_some(Self::Whole(ids))
    }
}

impl Slurm {
    pub fn query_gpu_allocation(
        &self,
        job: u32,
        node: &str,
    ) -> Result<GpuAllocation, CommandError> {
        let show = |id: &str| self.run_command("scontrol", &["-d", "show", "job", id]);
        let raw = job.to_string();
        let mut text = show(&raw)?;
        // The ID of an array's or heterogeneous job's leader brings up the others too.
        if text.contains("\nJobId=") {
            let ids = self.run_command(
                "squeue",
                &["--noheader", "--all", "--jobs", &raw, "--format=%A %i"],
            )?;
            let own = ids
                .lines()
                .find_map(|line| line.strip_prefix(&raw)?.strip_prefix(' '));
            text = show(own.unwrap_or(&raw))?;
        }
        let allocation = GpuAllocation::parse(&text, node);
        allocation.ok_or_else(|| {
            build_output_error("scontrol", "the job's GPUs are not listed exactly once")
        })
    }

    /// The jobs that still hold the node, completing and suspended ones included.
    pub fn list_jobs_on_node(&self, node: &str) -> Result<Vec<u32>, CommandError> {
        let text = self.run_command(
            "squeue",
            &["--noheader", "--all", "--nodelist", node, "--format=%A"],
        )?;
        text.split_whitespace()
            .map(|id| id.parse().map_err(|_| build_output_error("squeue", id)))
            .collect()
    }

    fn read_node_field(&self, node: &str, format_option: &str) -> Result<String, CommandError> {
        let text = self.run_command(
            "sinfo",
            &["--noheader", "--all", "--nodes", node, format_option],
        )?;
        Ok(text.lines().next().unwrap_or_default().trim().to_owned())
    }

    /// For a node that slurm.conf does not list.
    pub fn query_declared_gres(&self, node: &str) -> Result<String, CommandError> {
        self.read_node_field(node, "--format=%G")
    }

    /// The number of messages that slurmctld has not yet sent to slurmdbd.
    pub fn get_accounting_backlog(&self) -> Result<u64, CommandError> {
        let text = self.run_command("sdiag", &[])?;
        let mut lines = text.lines();
        let count = lines.find_map(|line| line.strip_prefix("DBD Agent queue size:"));
        let count = count.and_then(|count| count.trim().parse().ok());
        count.ok_or_else(|| build_output_error("sdiag", &text))
    }

    /// Keeps the reason of a node that already has the DRAIN flag. A node without that flag can
    /// have a reason too.
    pub fn drain(&self, node: &str, reason: &str) -> Result<(), CommandError> {
        let state = self.read_node_field(node, "--Format=StateComplete:200")?;
        let mut flags = state.split(|c: char| !c.is_ascii_alphabetic());
        if flags.any(|flag| flag.eq_ignore_ascii_case("drain")) {
            return Ok(());
        }
        let reason: String = reason
            .chars()
            .filter(|c| !c.is_control() && *c != '"')
            .take(500)
            .collect();
        let (node, reason) = (format!("NodeName={node}"), format!("Reason={reason}"));
        self.run_command("scontrol", &["update", &node, "State=DRAIN", &reason])
            .map(drop)
    }
}
