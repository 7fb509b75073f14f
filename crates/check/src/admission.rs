//! Whether Slurm's license, scheduler and job_submit script agree with `[admission]`.

use std::fs;
use std::path::Path;

use gpupower_admission::{AdmissionPlan, PlanError, SCRIPT_NAME, render_script};
use gpupower_base::process::CommandError;
use gpupower_base::text::format_count;
use gpupower_base::{Capabilities, Milliwatts};
use gpupower_config::{Admission, Config, Mode};
use gpupower_node::Node;
use gpupower_slurm::conf::Line;
use gpupower_slurm::{NodeConf, Slurm, count_licenses, query_gpu_nodes};

use crate::finding::Findings;
use crate::gpus::read_local_boards;

const TOPIC: &str = "admission";
const SITE_SCRIPT_NAME: &str = "job_submit.lua";
const INSTALL_REMEDY: &str = "install the script as gpupower admission describes";

/// Without `conf`, Slurm is not asked.
pub(crate) fn check_admission(
    node: &Node,
    config: &Config,
    slurm: &Slurm,
    conf: Option<&NodeConf>,
    findings: &mut Findings,
) {
    let Some(admission) = &config.admission else {
        return;
    };
    let boards = &read_local_boards(node);
    if config.mode != Mode::Enforce && !boards.is_empty() {
        let message = format!("mode is {}, so this node ignores the budget", config.mode);
        findings.add_error(TOPIC, message, "set mode = \"enforce\"");
    }
    let Some(conf) = conf else { return };
    let mut check_cluster = || {
        let nodes = query_gpu_nodes(slurm)?;
        let partitions = nodes.get(&conf.node).map(|node| node.partitions.as_slice());
        check_models(admission, partitions.unwrap_or_default(), boards, findings);
        check_controller_config(slurm, findings)?;
        match AdmissionPlan::compute(config, admission, &nodes, boards) {
            Ok(plan) => {
                check_license_total(&plan, slurm.query_license_total(&plan.license)?, findings);
                let conf_path = slurm.find_conf_path();
                check_script(&plan, conf_path.parent().unwrap_or(Path::new("")), findings);
            }
            Err(error @ PlanError::UnknownBoard(_)) => {
                findings.add_warning(TOPIC, error, "run gpupower check on a GPU node");
            }
            Err(error) => findings.add_error(TOPIC, error, "correct [admission]"),
        }
        check_queued_jobs(slurm, &admission.license, findings)
    };
    if let Err(error) = check_cluster() {
        findings.add_warning(TOPIC, error, "run the check while slurmctld answers");
    }
}

/// The license count is too high if a real minimum limit is above the declared model's.
fn check_models(
    admission: &Admission,
    partitions: &[String],
    boards: &[Capabilities],
    findings: &mut Findings,
) {
    let get_minimum = |board: &Capabilities| board.power_range.map(|range| range.min);
    let declared = partitions
        .iter()
        .filter_map(|name| admission.models.get(name));
    let declared = declared.filter_map(|board| get_minimum(&board.get_capabilities()));
    let actual: Option<Milliwatts> = boards.iter().filter_map(get_minimum).max();
    if let Some((declared, actual)) = declared.max().zip(actual).filter(|pair| pair.0 < pair.1) {
        let message = format!(
            "this node's GPUs have a minimum limit of {actual}, and its model in [admission] has {declared}"
        );
        findings.add_error(TOPIC, message, "correct models in [admission]");
    }
}

fn check_controller_config(slurm: &Slurm, findings: &mut Findings) -> Result<(), CommandError> {
    let text = slurm.run_command("scontrol", &["show", "config"])?;
    let has_item = |key: &str, item: &str| {
        let value = text.lines().find_map(|line| Line::parse(line).get(key));
        let mut items = value.unwrap_or_default().split(',');
        items.any(|listed| {
            listed
                .trim_start_matches("job_submit/")
                .eq_ignore_ascii_case(item)
        })
    };
    if !has_item("JobSubmitPlugins", "lua") {
        let message = "slurmctld runs no job_submit.lua, so jobs get no license and run at the GPUs' minimum limits";
        findings.add_error(TOPIC, message, "add lua to JobSubmitPlugins in slurm.conf");
    }
    if !has_item("SchedulerType", "sched/backfill")
        || !has_item("SchedulerParameters", "bf_licenses")
    {
        let message = "backfill does not plan for licenses, so small jobs can starve a large one";
        let remedy = "set SchedulerType=sched/backfill, and add bf_licenses to SchedulerParameters";
        findings.add_warning(TOPIC, message, remedy);
    }
    if !has_item("AccountingStorageTRES", "gres/gpu") {
        let message = "a job's watts are divided by node, so its nodes with more GPUs run slower";
        findings.add_warning(TOPIC, message, "add gres/gpu to AccountingStorageTRES");
    }
    Ok(())
}

fn check_license_total(plan: &AdmissionPlan, total: Option<u64>, findings: &mut Findings) {
    let (name, expected) = (&plan.license, plan.license_count);
    let remedy = format!("give license {name} a count of {expected}");
    let Some(total) = total else {
        let message = format!("Slurm has no license {name}, so it rejects GPU jobs");
        return findings.add_error(TOPIC, message, remedy);
    };
    let message = format!(
        "{total} of license {name} and {} W of minimum limits allow {} W, and the budget is {} W",
        plan.minimum_w,
        total + plan.minimum_w,
        plan.budget_w
    );
    match total.cmp(&expected) {
        std::cmp::Ordering::Equal => findings.add_ok(TOPIC, message),
        std::cmp::Ordering::Less => findings.add_warning(TOPIC, message, remedy),
        std::cmp::Ordering::Greater => findings.add_error(TOPIC, message, remedy),
    }
}

/// Only slurmctld's host needs the scripts, so their absence from `directory` is no finding.
fn check_script(plan: &AdmissionPlan, directory: &Path, findings: &mut Findings) {
    let Ok(site_script) = fs::read_to_string(directory.join(SITE_SCRIPT_NAME)) else {
        return;
    };
    let mut code = site_script
        .lines()
        .filter(|line| !line.trim_start().starts_with("--"));
    let is_loaded = code.any(|line| line.contains(SCRIPT_NAME));
    let is_overridden = code.any(|line| line.contains("slurm_job_submit"));
    let (path, script) = match is_loaded {
        true => (
            directory.join(SCRIPT_NAME),
            fs::read_to_string(directory.join(SCRIPT_NAME)).ok(),
        ),
        false => (directory.join(SITE_SCRIPT_NAME), Some(site_script.clone())),
    };
    let path = path.display();
    match script {
        _ if is_overridden => {
            let message =
                format!("{SITE_SCRIPT_NAME} defines slurm_job_submit after it loads {path}");
            findings.add_error(TOPIC, message, "move the dofile line after the functions");
        }
        Some(script) if script.lines().eq(render_script(plan).lines()) => {
            findings.add_ok(TOPIC, format!("{path} is up to date"));
        }
        Some(script) if script.contains("license_count") => {
            let message = format!("{path} differs from the output of gpupower admission --script");
            findings.add_warning(TOPIC, message, INSTALL_REMEDY);
        }
        _ => {
            let message = format!("{path} is not gpupower's script and does not load it");
            findings.add_error(TOPIC, message, INSTALL_REMEDY);
        }
    }
}

/// Shows a script that is missing or failing, from any host.
fn check_queued_jobs(
    slurm: &Slurm,
    license: &str,
    findings: &mut Findings,
) -> Result<(), CommandError> {
    let format = "--Format=tres-alloc: ,Licenses: ";
    let text = slurm.run_command("squeue", &["--noheader", "--all", format])?;
    let jobs = text.lines().filter_map(|line| line.split_once(' '));
    let unlicensed = jobs.filter(|(tres, licenses)| {
        tres.contains("gres/gpu=") && count_licenses(licenses.trim_end(), license) == 0
    });
    if let count @ 1.. = unlicensed.count() {
        let jobs = format_count(count, "GPU job");
        let message =
            format!("{jobs} without license {license} will run at the GPUs' minimum limits");
        findings.add_warning(
            TOPIC,
            message,
            "if they are new, see slurmctld's log for errors in job_submit.lua",
        );
    }
    Ok(())
}
