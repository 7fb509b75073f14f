//! `--partition` and `--nodes`, for every command that takes them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::anyhow;
use gpupower_base::text::format_count;
use gpupower_config::Config;
use gpupower_node::cluster::{ClusterError, NodeResults, RemoteOptions, list_partition_nodes};
use gpupower_node::status::PowerTotals;
use gpupower_profiles::DurationValue;
use gpupower_slurm::{Slurm, hostlist};
use indicatif::ProgressBar;
use serde::Serialize;
use serde_json::json;

use crate::admin::format_total_watts;
use crate::context::Context;
use crate::output::{self, format_cell};

const SINFO_TIMEOUT: Duration = Duration::from_secs(20);
const SPINNER_INTERVAL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
#[command(next_help_heading = "Across the cluster")]
pub struct ClusterArgs {
    /// Act on every node with GPUs in this partition, busy or not
    #[arg(long, short, global = true, conflicts_with = "nodes")]
    partition: Option<String>,
    /// Act on these nodes, like gpu[01-16]
    #[arg(long, short = 'w', global = true, value_name = "LIST")]
    nodes: Option<String>,
    /// A remote shell, which is given the node's name and then one command line [default: for root, Slurm and then ssh; for others, "ssh -o BatchMode=yes"]
    #[arg(long, global = true, value_name = "COMMAND")]
    via: Option<String>,
    /// How the remote shell starts gpupower, like "sudo gpupower" [default: this program's path]
    #[arg(long, global = true, value_name = "COMMAND")]
    remote_program: Option<String>,
    /// How many remote shells to run at once
    #[arg(long, global = true, value_name = "N", default_value = "64")]
    fanout: NonZeroUsize,
    /// How long to wait for each node
    #[arg(long, global = true, value_name = "DURATION", default_value = "60s")]
    timeout: DurationValue,
}

fn find_slurm(context: &Context) -> Slurm {
    let config = Config::load_or_fall_back(&context.config).0;
    Slurm::from_shell(config.slurm_bin_dir.as_deref()).with_timeout(SINFO_TIMEOUT)
}

impl ClusterArgs {
    pub fn is_remote(&self) -> bool {
        self.partition.is_some() || self.nodes.is_some()
    }

    pub fn list_nodes(&self, context: &Context) -> anyhow::Result<BTreeSet<String>> {
        let nodes = match &self.partition {
            Some(partitions) => list_partition_nodes(&find_slurm(context), partitions)?,
            None => hostlist::expand(self.nodes.as_deref().unwrap_or_default())
                .map_err(|error| anyhow!("--nodes: {error}"))?,
        };
        Ok(nodes.into_iter().collect())
    }

    /// Runs `query` on the selected nodes, with a spinner on a terminal.
    pub fn run_query<T>(
        &self,
        context: &Context,
        query: impl FnOnce(&RemoteOptions, &BTreeSet<String>) -> Result<T, ClusterError>,
    ) -> anyhow::Result<T> {
        let nodes = self.list_nodes(context)?;
        let options = RemoteOptions {
            slurm: find_slurm(context),
            hook: context.hook(),
            remote_shell: self.via.clone(),
            remote_program: self.remote_program.clone(),
            fanout: self.fanout,
            timeout: self.timeout.0,
        };
        let message = format!("waiting for {}", format_count(nodes.len(), "node"));
        let spinner = ProgressBar::new_spinner().with_message(message);
        spinner.enable_steady_tick(SPINNER_INTERVAL);
        let result = query(&options, &nodes);
        spinner.finish_and_clear();
        Ok(result?)
    }
}

/// Groups the values that have equal keys.
pub fn group_by_key<Key: Ord, T>(
    pairs: impl IntoIterator<Item = (Key, T)>,
) -> BTreeMap<Key, Vec<T>> {
    let mut groups = BTreeMap::<Key, Vec<T>>::new();
    for (key, value) in pairs {
        groups.entry(key).or_default().push(value);
    }
    groups
}

pub fn list_answers<Reply>(results: &NodeResults<Reply>) -> impl Iterator<Item = (&str, &Reply)> {
    let results = results.iter();
    results.filter_map(|(node, result)| Some((node.as_str(), result.as_ref().ok()?)))
}

fn list_unanswered<Reply>(results: &NodeResults<Reply>) -> Vec<&str> {
    let failures = results.iter().filter(|(_, result)| result.is_err());
    failures.map(|(node, _)| node.as_str()).collect()
}

/// The last lines of a cluster's view: the watts, and which nodes they lack.
pub fn format_summary<Reply>(results: &NodeResults<Reply>, totals: PowerTotals) -> String {
    let mut lines = Vec::new();
    if totals.gpu_count > 0 {
        let [power, limit, default] = [
            totals.power_w,
            totals.enforced_limit_w,
            totals.default_limit_w,
        ]
        .map(|watts| format_cell(watts.map(format_total_watts)));
        let gpus = format_count(totals.gpu_count, "GPU");
        let mut line = format!("{gpus}: power {power}, limits {limit}, default limits {default}");
        if totals.unread_gpu_count > 0 {
            line += &format!("; {} of them could not be read", totals.unread_gpu_count);
        }
        lines.push(line);
    }
    let unanswered = list_unanswered(results);
    let answered_count = results.len() - unanswered.len();
    let all = format_count(results.len(), "node");
    let mut line = format!("{answered_count} of {all} answered");
    if !unanswered.is_empty() {
        line += &format!("; no answer: {}", hostlist::fold(unanswered));
    }
    lines.push(line);
    lines.join("\n")
}

pub fn print_json_results<Reply: Serialize>(
    results: &NodeResults<Reply>,
    totals: PowerTotals,
) -> std::io::Result<()> {
    let nodes = results.iter().map(|(node, result)| {
        let error = result.as_ref().err().map(ToString::to_string);
        json!({ "node": node, "error": error, "answer": result.as_ref().ok() })
    });
    output::print_json(&json!({
        "answered": list_answers(results).map(|(node, _)| node).collect::<Vec<_>>(),
        "unanswered": list_unanswered(results),
        "totals": totals,
        "nodes": nodes.collect::<Vec<_>>(),
    }))
}
