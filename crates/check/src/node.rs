//! Runs the checks of one machine in order.

use std::time::Duration;

use gpupower_base::text::format_count;
use gpupower_base::trust;
use gpupower_config::{Config, Mode};
use gpupower_node::Node;
use gpupower_node::status::{PowerTotals, Snapshot};
use gpupower_slurm::{NodeConf, NodeNameError, Slurm, find_node_name, node_name};

use crate::accounting::check_accounting;
use crate::admission::check_admission;
use crate::finding::Findings;
use crate::gpus::{check_absent_gpus, check_board, check_gpu_states, read_local_boards};
use crate::mapping::check_mapping;
use crate::names::check_names;
use crate::node_energy::check_node_energy;
use crate::plugin::check_plugin;
use crate::request::{CheckReport, CheckRequest};
use crate::slurm_conf::check_slurm_conf;

/// For each of Slurm's commands, which by themselves retry for minutes.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(5);

fn read_node_conf(slurm: &Slurm, name: &str, findings: &mut Findings) -> Option<NodeConf> {
    let path = slurm.find_conf_path();
    let result = NodeConf::read(&path, name).inspect_err(|error| {
        if path.exists() {
            findings.add_error("slurm", error, "correct Slurm's configuration");
        } else {
            let message = format!("there is no {}, so Slurm is not checked", path.display());
            findings.add_warning("slurm", message, "if it is elsewhere, set SLURM_CONF");
        }
    });
    result.ok()
}

/// `config` comes from `check_files`.
pub(crate) fn check_node(
    node: &Node,
    config: &Config,
    slurm: &Slurm,
    request: &CheckRequest,
    report: &mut CheckReport,
) {
    let findings = &mut report.findings;
    if let Err(error) = trust::check_path(&config.state_dir) {
        findings.add_error("state", error, "let only root change state_dir");
    }
    let slurm = slurm
        .with_bin_dir(config.slurm_bin_dir.as_deref())
        .with_timeout(COMMAND_TIMEOUT);
    let name = (request.node_name.clone()).map_or_else(|| find_node_name(&slurm), Ok);
    if let Err(error @ NodeNameError::Ambiguous { .. }) = &name {
        findings.add_error("slurm", error, "give the node's name with --node");
    }
    let conf = read_node_conf(&slurm, name.as_ref().unwrap_or(&node_name()), findings);
    if let Some(conf) = &conf {
        check_plugin(&node.hook, &slurm, conf, findings);
        check_slurm_conf(&node.hook, config.mode, conf, findings);
        crate::amd::check_isolation(&slurm.find_conf_path(), conf, findings);
        if !request.skips_shared_services {
            check_names(config, &slurm, findings);
        }
    }
    let mut mappings = None;
    if conf
        .as_ref()
        .is_some_and(|conf| conf.gres.is_other_vendor())
    {
        findings.add_ok(
            "gpus",
            "they are neither NVIDIA's nor AMD Instinct, so gpupower does not change them",
        );
    } else {
        let snapshot = Snapshot::read(node);
        report.totals = snapshot.gpus.iter().map(PowerTotals::from).sum();
        if conf.is_some() && name.is_ok() {
            check_services(&snapshot, config.mode, findings);
        }
        check_snapshot(node, config, &snapshot, conf.as_ref(), findings);
        match (&conf, &name) {
            _ if snapshot.gpus.is_empty() => {}
            (Some(conf), Ok(_)) => mappings = check_mapping(&snapshot, &slurm, conf, findings),
            (Some(_), Err(error @ NodeNameError::NotANode { .. })) => {
                findings.add_warning("mapping", error, "give the node's name with --node");
            }
            _ => {}
        }
    }
    if let Some(conf) = conf.as_ref().filter(|_| name.is_ok()) {
        check_node_energy(config, conf, findings);
    }
    let cluster_conf = conf.as_ref().filter(|_| !request.skips_shared_services);
    check_admission(node, config, &slurm, cluster_conf, findings);
    if let Some(conf) = cluster_conf {
        check_accounting(node, &slurm, conf, name.is_ok(), findings);
    }
    report.mapping = mappings.unwrap_or_default();
}

/// What should be running on a compute node.
fn check_services(snapshot: &Snapshot, mode: Mode, findings: &mut Findings) {
    if snapshot.plugin_loaded == Some(false) {
        let message = "slurmd runs without the plugin, so jobs get no profile and no energy record";
        findings.add_error(
            "plugin",
            message,
            "see slurmd's log, install the plugin for this release, and restart slurmd",
        );
    }
    if snapshot.agent_running {
        findings.add_ok("agent", "it is running");
    } else if mode != Mode::Off && !snapshot.gpus.is_empty() {
        let message = "it is not running, so limits do not expire and records are not published";
        findings.add_warning("agent", message, "restart slurmd, or run gpupower restore");
    }
    if let Some(error) = snapshot
        .state_error
        .as_ref()
        .filter(|_| snapshot.agent_running)
    {
        findings.add_warning("state", error, "run the check as root");
    }
    if snapshot.spool_parts > 0 {
        let message = format!(
            "{} not yet published",
            format_count(snapshot.spool_parts, "record")
        );
        findings.add_warning("spool", message, "run gpupower restore, and see syslog");
    }
}

fn check_snapshot(
    node: &Node,
    config: &Config,
    snapshot: &Snapshot,
    conf: Option<&NodeConf>,
    findings: &mut Findings,
) {
    if let Some(error) = &snapshot.site_limit_error {
        findings.add_error("limit", error, "run gpupower limit set or clear");
    }
    if snapshot.gpus.is_empty() {
        return check_absent_gpus(snapshot, conf, findings);
    }
    check_gpu_states(snapshot, node.is_enforcing(), findings);
    for board in read_local_boards(node) {
        check_board(config, &board, findings);
    }
}
