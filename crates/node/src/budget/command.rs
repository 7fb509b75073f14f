//! `budget set` and `budget clear`: validate, store the settings and wait for the coordinator.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use gpupower_base::time::get_current_time;
use gpupower_budget::{Ledger, Member, NodeReport, NodeState, Schedule, ScheduleEntry};
use gpupower_slurm::{Slurm, hostlist, node_name, query_gpu_nodes};

use super::error::BudgetError;
use super::exchange::{NORMAL_TIMEOUT, URGENT_TIMEOUT, build_report_requests, send_requests};
use super::members::select_members;
use super::process::resume_coordinator;
use super::settings::{LEDGER_FILE, Settings, get_next_epoch};
use super::status::BudgetStatus;
use crate::cluster::{Channel, ClusterError};
use crate::node::Node;

const COORDINATOR_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct SetRequest {
    pub entry: ScheduleEntry,
    /// Empty for those of the present budget.
    pub partitions: Vec<String>,
    /// Accept nodes that are under another host's budget.
    pub takes_over: bool,
}

/// Returns the status after the first rebalancing under the new settings.
pub fn set_budget(node: &Node, request: SetRequest) -> Result<Option<BudgetStatus>, BudgetError> {
    let lock = Settings::lock(node)?;
    let (mut settings, mut ledger) =
        prepare_settings(node, request.partitions, request.takes_over)?;
    let reports = settings
        .survey
        .iter()
        .filter_map(|(name, report)| Some((name.as_str(), report.as_ref()?)));
    let not_enforcing = hostlist::fold(
        reports
            .filter(|(_, report)| !report.is_enforcing)
            .map(|(name, _)| name),
    );
    if !not_enforcing.is_empty() {
        return Err(BudgetError::NotEnforcing(not_enforcing));
    }
    settings.add_survey_to(&mut ledger);
    let (total, minimum) = (request.entry.total, ledger.sum_minimums());
    if total < minimum {
        return Err(BudgetError::BelowMinimum {
            total,
            minimum,
            gpu_count: ledger.count_gpus(),
        });
    }
    settings.schedule.add_entry(request.entry);
    settings.save(&node.store)?;
    drop(lock);
    log::info!("budget set to {total} from {}", request.entry.start);
    wait_for_revision(node, settings.revision)
}

/// Returns the status if some node has not confirmed its release. The coordinator keeps trying.
pub fn clear_budget(
    node: &Node,
    partitions: Vec<String>,
    takes_over: bool,
) -> Result<Option<BudgetStatus>, BudgetError> {
    let lock = Settings::lock(node)?;
    let mut settings = match Settings::load(&node.store) {
        Ok(Some(stored))
            if !takes_over && (partitions.is_empty() || partitions == stored.partitions) =>
        {
            Settings {
                revision: stored.revision + 1,
                ..stored
            }
        }
        _ => prepare_settings(node, partitions, takes_over)?.0,
    };
    settings.schedule = Schedule::default();
    settings.save(&node.store)?;
    drop(lock);
    log::info!("budget cleared");
    wait_for_revision(node, settings.revision)
}

/// The next revision of the settings, with the partitions' nodes and a survey of those that the
/// returned ledger lacks.
fn prepare_settings(
    node: &Node,
    partitions: Vec<String>,
    takes_over: bool,
) -> Result<(Settings, Ledger), BudgetError> {
    let (now, coordinator) = (get_current_time(), node_name());
    let stored = Settings::load(&node.store)
        .or_else(|error| if takes_over { Ok(None) } else { Err(error) })?;
    let present = stored
        .as_ref()
        .filter(|stored| !stored.has_ended(now))
        .map(|stored| stored.partitions.clone());
    let partitions = match present {
        Some(present) if partitions.is_empty() => present,
        Some(present) if present.iter().any(|name| !partitions.contains(name)) => {
            return Err(BudgetError::OtherPartition(present.join(",")));
        }
        None if partitions.is_empty() => return Err(BudgetError::NoPartition),
        _ => partitions,
    };
    let slurm = Slurm::from_shell(node.config.slurm_bin_dir.as_deref());
    let ledger = node
        .store
        .load::<Ledger>(LEDGER_FILE)
        .ok()
        .flatten()
        .filter(|_| stored.is_some() && !takes_over);
    let is_unchanged = stored
        .as_ref()
        .is_some_and(|stored| stored.partitions == partitions && !stored.has_ended(now));
    // A curtailment must not depend on slurmctld.
    let members = if is_unchanged && ledger.is_some() {
        BTreeMap::new()
    } else {
        query_members(&slurm, &partitions)?
    };
    let unknown = members
        .keys()
        .filter(|name| !ledger.as_ref().is_some_and(|ledger| ledger.has_node(name)));
    let survey = survey_nodes(
        &Channel::new(&slurm, &node.hook.program),
        unknown.cloned().collect(),
        ledger.is_none(),
    )?;
    if !takes_over {
        reject_other_coordinator(&survey, &coordinator)?;
    }
    let epochs = survey
        .values()
        .flatten()
        .filter_map(|report| Some(report.version.as_ref()?.epoch));
    let highest_epoch = epochs
        .chain(stored.as_ref().map(|stored| stored.epoch))
        .max()
        .unwrap_or(0);
    let ledger = ledger
        .unwrap_or_else(|| Ledger::new(coordinator.clone(), get_next_epoch(highest_epoch, now)));
    let mut schedule = stored
        .as_ref()
        .map(|stored| stored.schedule.clone())
        .unwrap_or_default();
    schedule.remove_ended(now);
    let settings = Settings {
        revision: get_next_epoch(stored.map_or(0, |stored| stored.revision), now),
        epoch: ledger.get_epoch(),
        coordinator,
        partitions,
        schedule,
        slurm,
        program: std::env::current_exe()?,
        members,
        survey,
    };
    Ok((settings, ledger))
}

fn query_members(
    slurm: &Slurm,
    partitions: &[String],
) -> Result<BTreeMap<String, Member>, BudgetError> {
    let nodes = query_gpu_nodes(slurm)?;
    match partitions
        .iter()
        .find(|&name| select_members(&nodes, std::slice::from_ref(name)).is_empty())
    {
        Some(name) => Err(ClusterError::EmptyPartition(name.clone()).into()),
        None => Ok(select_members(&nodes, partitions)),
    }
}

/// With `needs_answer`, it fails unless some GPU is read, since the minimums would be unknown.
fn survey_nodes(
    channel: &Channel,
    names: Vec<String>,
    needs_answer: bool,
) -> Result<BTreeMap<String, Option<NodeReport>>, BudgetError> {
    let mut failure = None;
    for timeout in [URGENT_TIMEOUT, NORMAL_TIMEOUT] {
        let results = send_requests(channel, build_report_requests(names.clone()), timeout)?;
        if !needs_answer
            || results
                .values()
                .flatten()
                .any(|report| !report.gpus.is_empty())
        {
            return Ok(results
                .into_iter()
                .map(|(name, result)| (name, result.ok()))
                .collect());
        }
        failure = results.into_iter().next();
    }
    let (node, result) = failure.ok_or(ClusterError::NoNodes)?;
    let cause = result.map_or_else(
        |failure| failure.to_string(),
        |report| report.failures.join("; "),
    );
    Err(BudgetError::NoGpuAnswers { node, cause })
}

fn reject_other_coordinator(
    survey: &BTreeMap<String, Option<NodeReport>>,
    host: &str,
) -> Result<(), BudgetError> {
    let get_other = |(name, report): (&String, &Option<NodeReport>)| {
        let report = report.as_ref().filter(|report| report.has_allocation())?;
        let version = report
            .version
            .as_ref()
            .filter(|version| version.coordinator != host)?;
        Some((name.clone(), version.coordinator.clone()))
    };
    let (names, coordinators): (Vec<String>, Vec<String>) =
        survey.iter().filter_map(get_other).unzip();
    match coordinators.into_iter().next() {
        Some(coordinator) => Err(BudgetError::OtherCoordinator {
            coordinator,
            nodes: hostlist::fold(names.iter().map(String::as_str)),
        }),
        None => Ok(()),
    }
}

/// `None` if the coordinator has finished and removed the budget.
fn wait_for_revision(node: &Node, revision: u64) -> Result<Option<BudgetStatus>, BudgetError> {
    resume_coordinator(node)?;
    let (deadline, mut first_result_time) = (Instant::now() + COORDINATOR_TIMEOUT, None);
    while Settings::exists(&node.store) {
        if let Some(status) = BudgetStatus::load(&node.store)
            .ok()
            .flatten()
            .filter(|status| status.revision >= revision)
        {
            let nodes = &status.summary.nodes;
            let is_done = status.in_force && !status.schedule.is_empty();
            // A node that was merely slow answers the coordinator's next request.
            let may_improve =
                nodes.is_empty() || nodes.iter().any(|node| node.state == NodeState::Silent);
            if is_done
                || !may_improve
                || first_result_time.get_or_insert(Instant::now()).elapsed() > NORMAL_TIMEOUT
            {
                return Ok(Some(status));
            }
        }
        if Instant::now() > deadline {
            return Err(BudgetError::CoordinatorTimeout(COORDINATOR_TIMEOUT));
        }
        thread::sleep(POLL_INTERVAL);
    }
    Ok(None)
}
