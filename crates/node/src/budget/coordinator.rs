//! The coordinator's process: one rebalancing every 10 s, and at once when the budget changes.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use gpupower_base::Milliwatts;
use gpupower_base::process::CommandError;
use gpupower_base::time::get_current_time;
use gpupower_budget::{
    Cluster, Ledger, NodeReport, REBALANCE_INTERVAL, Request, plan_out_of_band, rebalance,
};
use gpupower_slurm::{hostlist, query_gpu_nodes, query_node_names};

use super::exchange::{NORMAL_TIMEOUT, PendingExchange, URGENT_TIMEOUT, build_report_requests};
use super::members::select_members;
use super::out_of_band::{OutOfBandControl, OutOfBandWorker};
use super::process::LOCK_KEY;
use super::settings::{LEDGER_FILE, Settings};
use super::status::{BudgetStatus, ScheduledBudget};
use crate::cluster::{Channel, NodeFailure, NodeResults};
use crate::node::Node;
use crate::status::hides_other_users_jobs;
use crate::wake::{WakeReason, is_agent_running, wake_agent};

/// How soon a command or a scheduled change is noticed.
const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// How often Slurm is asked for the partitions' nodes.
const MEMBERSHIP_INTERVAL: Duration = Duration::from_secs(60);

/// Stands for the budget while none applies.
const UNLIMITED: Milliwatts = Milliwatts(u64::MAX / 2);

#[derive(Debug, thiserror::Error)]
enum RoundError {
    #[error("the budget has changed")]
    Interrupted,
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// The settings that a rebalancing works under, and its I/O.
struct Session {
    node: Node,
    settings: Settings,
    settings_time: Option<SystemTime>,
    channel: Channel,
    total: Option<Milliwatts>,
    timeout: Duration,
    /// Why each silent node has not answered.
    silence_causes: BTreeMap<String, NodeFailure>,
}

impl Session {
    fn is_outdated(&self) -> bool {
        self.has_new_settings()
            || self
                .settings
                .compute_total(&self.node.config, get_current_time())
                != self.total
    }

    fn has_new_settings(&self) -> bool {
        Settings::read_modification_time(&self.node.store) != self.settings_time
    }

    fn extract_reports(
        &mut self,
        results: NodeResults<NodeReport>,
    ) -> BTreeMap<String, NodeReport> {
        let mut reports = BTreeMap::new();
        for (name, result) in results {
            match result {
                Ok(report) => {
                    self.silence_causes.remove(&name);
                    reports.insert(name, report);
                }
                Err(failure) => drop(self.silence_causes.insert(name, failure)),
            }
        }
        reports
    }

    fn publish_status(&self, ledger: &Ledger) -> io::Result<()> {
        let (settings, updated) = (&self.settings, get_current_time());
        let total = self.total.unwrap_or(UNLIMITED);
        let mut summary = ledger.summarize(total);
        for node in &mut summary.nodes {
            node.failures.extend(
                self.silence_causes
                    .get(&node.node)
                    .map(NodeFailure::to_string),
            );
        }
        let schedule = settings.schedule.list_remaining(updated).into_iter();
        let status = BudgetStatus {
            coordinator: settings.coordinator.clone(),
            partitions: settings.partitions.clone(),
            budget_w: self.total.map(Milliwatts::as_watts_f64),
            in_force: ledger.is_within(total),
            schedule: schedule
                .map(|entry| ScheduledBudget {
                    budget_w: entry.total.as_watts_f64(),
                    start: entry.start,
                    end: entry.end,
                })
                .collect(),
            updated,
            revision: settings.revision,
            summary,
        };
        status.save(
            &self.node.store,
            hides_other_users_jobs(&settings.slurm.find_conf_path()),
        )
    }
}

impl Cluster for Session {
    type Error = RoundError;

    fn exchange(
        &mut self,
        requests: Vec<(String, Request)>,
    ) -> Result<BTreeMap<String, NodeReport>, RoundError> {
        let exchange = PendingExchange::start(&self.channel, requests, self.timeout);
        // A node that is merely slow has its time in the next exchange.
        self.timeout = NORMAL_TIMEOUT;
        loop {
            match exchange.wait_for_replies(POLL_INTERVAL) {
                Some(results) => return Ok(self.extract_reports(results)),
                None if self.is_outdated() => return Err(RoundError::Interrupted),
                None => {}
            }
        }
    }

    fn lacks_agent(&self, node: &str) -> bool {
        self.silence_causes.get(node) == Some(&NodeFailure::NoAgent)
    }

    fn save_ledger(&mut self, ledger: &Ledger) -> Result<(), RoundError> {
        Ok(self.node.store.save_durably(LEDGER_FILE, ledger)?)
    }
}

struct Coordinator {
    session: Session,
    ledger: Ledger,
    /// The request to the silent nodes, which no rebalancing waits for.
    probe: Option<(Vec<String>, PendingExchange)>,
    out_of_band: OutOfBandWorker,
    next_membership_query: Instant,
    /// As last logged.
    silent_nodes: BTreeSet<String>,
}

impl Coordinator {
    /// `None` if the host has no budget.
    fn open(node: Node, control: Arc<dyn OutOfBandControl>) -> io::Result<Option<Self>> {
        let Some(settings) = Settings::load(&node.store)? else {
            return Ok(None);
        };
        Ok(Some(Self {
            ledger: settings.load_ledger(&node.store, get_current_time()),
            session: Session {
                channel: Channel::new(&settings.slurm, &node.hook.program),
                node,
                settings,
                settings_time: None,
                total: None,
                timeout: NORMAL_TIMEOUT,
                silence_causes: BTreeMap::new(),
            },
            probe: None,
            out_of_band: OutOfBandWorker::new(control),
            next_membership_query: Instant::now(),
            silent_nodes: BTreeSet::new(),
        }))
    }

    /// Takes in what a command has stored. A survey is removed once the saved ledger has it.
    fn load_new_settings(&mut self) -> Result<(), RoundError> {
        let _lock = Settings::lock(&self.session.node)?;
        let (session, now) = (&mut self.session, get_current_time());
        let previous_revision = session.settings.revision;
        session.settings =
            Settings::load(&session.node.store)?.ok_or(io::Error::from(ErrorKind::NotFound))?;
        if self.ledger.get_epoch() < session.settings.epoch {
            self.ledger = session.settings.load_ledger(&session.node.store, now);
        }
        if session.settings.revision != previous_revision {
            self.ledger.readmit_taken_over_nodes();
        }
        if !session.settings.members.is_empty() {
            session.settings.add_survey_to(&mut self.ledger);
            session.save_ledger(&self.ledger)?;
            (session.settings.members, session.settings.survey) = Default::default();
            session.settings.save(&session.node.store)?;
        }
        session.settings_time = Settings::read_modification_time(&session.node.store);
        Ok(())
    }

    /// While slurmctld does not answer, the last known nodes stay the members.
    fn refresh_members(&mut self) {
        self.next_membership_query = Instant::now() + MEMBERSHIP_INTERVAL;
        if let Err(error) = self.update_members() {
            log::warn!("budget: {error}");
        }
    }

    fn update_members(&mut self) -> Result<(), CommandError> {
        let settings = &self.session.settings;
        let slurm = settings.slurm.with_timeout(URGENT_TIMEOUT);
        let members = select_members(&query_gpu_nodes(&slurm)?, &settings.partitions);
        // A budget that has ended takes no new nodes, unless it has lost those that it must release.
        let takes_nodes = self.ledger.needs_members() || !settings.has_ended(get_current_time());
        // A renamed partition must not lift the budget from all of its nodes.
        if takes_nodes && !members.is_empty() {
            self.ledger.set_members(&members);
        }
        if self.ledger.has_removable_nodes() {
            let names = query_node_names(&slurm)?;
            self.ledger
                .remove_deleted_nodes(|name| names.contains(name));
        }
        Ok(())
    }

    fn run_round(&mut self) -> Result<(), RoundError> {
        self.session.node = Node::open_read_only(self.session.node.hook.clone())?;
        if self.session.has_new_settings() {
            self.load_new_settings()?;
        }
        if self.ledger.needs_members() {
            self.refresh_members();
        }
        let (session, now) = (&mut self.session, get_current_time());
        if session.settings.has_ended(now) && !self.ledger.needs_members() {
            self.ledger.set_members(&BTreeMap::new());
        }
        let previous_total = session.total;
        session.total = session.settings.compute_total(&session.node.config, now);
        let total = session.total.unwrap_or(UNLIMITED);
        if session.total != previous_total {
            log::info!(
                "budget: {}",
                session
                    .total
                    .map_or("none applies".to_owned(), |total| format!(
                        "{total} applies"
                    ))
            );
        }
        session.timeout = if session.total == previous_total {
            NORMAL_TIMEOUT
        } else {
            URGENT_TIMEOUT
        };
        rebalance(&mut self.ledger, total, session)?;
        session.publish_status(&self.ledger)?;
        if self.out_of_band.is_ready(&session.node.config) {
            let actions = plan_out_of_band(&mut self.ledger, total, session)?;
            self.out_of_band.start_batch(&session.node.config, actions);
        }
        self.start_probe();
        if Instant::now() >= self.next_membership_query {
            self.refresh_members();
        }
        Ok(())
    }

    fn start_probe(&mut self) {
        let names = self.ledger.list_silent_nodes();
        let silent_nodes = BTreeSet::from_iter(names.clone());
        if silent_nodes != self.silent_nodes {
            log::warn!(
                "budget: silent nodes: [{}]",
                hostlist::fold(names.iter().map(String::as_str))
            );
            self.silent_nodes = silent_nodes;
        }
        if self.probe.is_none() && !names.is_empty() {
            let requests = build_report_requests(names.clone());
            self.probe = Some((
                names,
                PendingExchange::start(&self.session.channel, requests, NORMAL_TIMEOUT),
            ));
        }
    }

    /// Returns whether a silent node has answered, or has been found without an agent.
    fn collect_probe(&mut self) -> bool {
        let results = self
            .probe
            .as_ref()
            .and_then(|(_, probe)| probe.wait_for_replies(Duration::ZERO));
        let Some((results, (names, _))) =
            results.and_then(|results| Some((results, self.probe.take()?)))
        else {
            return false;
        };
        let mut reports = self.session.extract_reports(results);
        let mut has_news = !reports.is_empty();
        for name in names {
            self.ledger.record_reply(&name, reports.remove(&name));
            has_news |= self.session.lacks_agent(&name) && self.ledger.record_missing_agent(&name);
        }
        has_news
    }

    /// Removes the budget once no node is left, unless a command has just changed it.
    fn remove_if_finished(&self) -> io::Result<bool> {
        let node = &self.session.node;
        if !self.ledger.is_finished() {
            return Ok(false);
        }
        let _lock = Settings::lock(node)?;
        if self.session.has_new_settings() {
            return Ok(false);
        }
        log::info!("budget: every node has been released or taken over");
        Settings::remove(&node.store);
        BudgetStatus::remove(&node.store);
        Ok(true)
    }

    fn wait_for_next_round(&mut self, start: Instant) {
        loop {
            thread::sleep(POLL_INTERVAL);
            let has_news =
                self.collect_probe() | self.out_of_band.collect_results(&mut self.ledger);
            if has_news || start.elapsed() >= REBALANCE_INTERVAL || self.session.is_outdated() {
                return;
            }
        }
    }
}

/// Returns at once if a coordinator is running, and otherwise when the budget has ended or the
/// executable has been replaced or removed.
pub fn run_coordinator(node: Node, control: Arc<dyn OutOfBandControl>) -> io::Result<()> {
    let _lock = match node
        .store
        .lock(LOCK_KEY, Instant::now() + Duration::from_secs(1))
    {
        Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
        result => result?,
    };
    let program = std::env::current_exe()?;
    let read_inode = || program.metadata().map(|metadata| metadata.ino()).ok();
    let (inode, Some(mut coordinator)) = (read_inode(), Coordinator::open(node, control)?) else {
        return Ok(());
    };
    while read_inode() == inode && Settings::exists(&coordinator.session.node.store) {
        let start = Instant::now();
        match coordinator.run_round() {
            Ok(()) if coordinator.remove_if_finished()? => break,
            Ok(()) => {}
            Err(RoundError::Interrupted) => continue,
            // As on a full disk. The last allocation holds.
            Err(error) => {
                log::error!("budget: {error}");
                thread::sleep(REBALANCE_INTERVAL);
            }
        }
        if !is_agent_running(&coordinator.session.node.store) {
            wake_agent(&coordinator.session.node, WakeReason::StateChanged);
        }
        coordinator.wait_for_next_round(start);
    }
    Ok(())
}
