//! The publisher's event loop.

use std::io;
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use gpupower_base::process::CommandError;
use gpupower_base::store::Store;
use gpupower_config::Config;
use gpupower_profiles::ConfigPath;
use gpupower_slurm::transport::Transport;
use gpupower_slurm::{Release, Slurm, find_node_name, node_name};

use super::collection::{Action, Origin};
use super::database::Database;
use super::endpoint::{Endpoint, Event, ListenError};
use super::intake::{CollectionKey, Intake};
use super::message::PeerMessage;
use super::pacing::Pacing;
use super::routing::{RoutingTask, build_acknowledgements, build_resend_request};
use super::writer::{WriteOutcome, WriteRequest, write_totals};
use crate::spool::Spool;

/// Release 0.1.0 locks the same key while it publishes.
const LOCK_KEY: &str = "Deliver";
const LOCK_RETRY_DELAY: Duration = Duration::from_secs(1);
/// Without a message, the configuration and the spool are read again at this interval.
const SCAN_INTERVAL: Duration = Duration::from_secs(30);
/// Jobs in one pass. It bounds the time between reading a row and writing it.
const MAX_BATCH_SIZE: usize = 32;
const BACKLOG_POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A collection, the deadline for its write, and whether its total may be partial.
type DueWrite = (CollectionKey, Option<Instant>, bool);

pub struct PublisherOptions {
    /// The path of `gpupower-hook`. The publisher returns once it is uninstalled.
    pub hook_program: PathBuf,
    pub config_path: ConfigPath,
}

#[derive(Debug, thiserror::Error)]
pub enum PublisherError {
    #[error("cannot use state_dir: {0}")]
    Store(#[from] io::Error),
    #[error(transparent)]
    Listen(#[from] ListenError),
}

struct Publisher<'a> {
    options: &'a PublisherOptions,
    config: Config,
    intake: Intake<'a>,
    endpoint: Endpoint,
    pacing: Pacing,
    next_scan_at: Instant,
    /// Both are opened on demand, and again after each `SCAN_INTERVAL`.
    database: Option<Database>,
    transport: Option<Transport>,
}

/// Publishes this node's spool, and collects for the jobs whose first reachable node it is.
pub fn run_publisher(options: &PublisherOptions) -> Result<(), PublisherError> {
    while options.hook_program.exists() {
        let (config, _) = Config::load_or_fall_back(&options.config_path);
        let store = Store::open(&config.state_dir)?;
        let spool = Spool::new(&store);
        match store.lock(LOCK_KEY, Instant::now()) {
            Ok(_lock) => Publisher::new(options, config, spool).run()?,
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error.into()),
            Err(_) => sleep(LOCK_RETRY_DELAY),
        }
    }
    Ok(())
}

impl<'a> Publisher<'a> {
    fn new(options: &'a PublisherOptions, config: Config, spool: Spool<'a>) -> Self {
        let slurm = Slurm::from_daemon(config.slurm_bin_dir.as_deref());
        let local_node = find_node_name(&slurm).unwrap_or_else(|_| node_name());
        Self {
            options,
            config,
            intake: Intake::new(spool, local_node, slurm),
            endpoint: Endpoint::new(),
            pacing: Pacing::new(Instant::now()),
            next_scan_at: Instant::now(),
            database: None,
            transport: None,
        }
    }

    /// Returns when it must exit, or start again with another `state_dir`.
    fn run(mut self) -> Result<(), PublisherError> {
        let state_dir = self.config.state_dir.clone();
        loop {
            let now = Instant::now();
            if now >= self.next_scan_at {
                (self.database, self.transport) = (None, None);
                self.next_scan_at = now + SCAN_INTERVAL;
                self.scan_spool();
                let collections = self.intake.collections.values_mut();
                collections.for_each(|collection| collection.remove_expired_records(now));
            }
            self.update_sockets(now)?;
            self.process_due_collections(now);
            self.intake.remove_empty_collections();
            let is_idle = self.intake.collections.is_empty() && !self.endpoint.has_tasks();
            if self.must_change_state_dir(&state_dir, is_idle)
                || !self.options.hook_program.exists()
            {
                return Ok(());
            }
            let deadline = self.compute_next_deadline();
            let events = self.endpoint.receive_events(deadline);
            self.handle_events(events);
        }
    }

    /// The old spool is emptied first, unless the new one has entries already.
    fn must_change_state_dir(&self, state_dir: &Path, is_idle: bool) -> bool {
        let has_new_entries = || {
            let store = Store::open_read_only(&self.config.state_dir);
            !Spool::new(&store).list_entries().is_empty()
        };
        self.config.state_dir != *state_dir && (is_idle || has_new_entries())
    }

    fn scan_spool(&mut self) {
        let previous_slurm = self.get_slurm();
        (self.config, _) = Config::load_or_fall_back(&self.options.config_path);
        self.intake.scan_spool(self.config.spool_max_parts.get());
        if self.get_slurm() != previous_slurm {
            (self.database, self.transport) = (None, None);
        }
    }

    fn get_slurm(&self) -> Slurm {
        self.intake
            .slurm
            .with_bin_dir(self.config.slurm_bin_dir.as_deref())
    }

    fn get_transport(&mut self) -> Transport {
        let (slurm, program) = (self.get_slurm(), &self.options.hook_program);
        self.transport
            .get_or_insert_with(|| Transport::new(&slurm, program))
            .clone()
    }

    fn update_sockets(&mut self, now: Instant) -> Result<(), ListenError> {
        let can_collect = self.pacing.can_collect(now);
        if !can_collect {
            for collection in self.intake.collections.values_mut() {
                collection
                    .records
                    .retain(|_, record| record.origin == Origin::Local);
            }
        }
        self.endpoint
            .update_sockets(&self.intake.local_node, can_collect)
    }

    fn handle_events(&mut self, events: Vec<Event>) {
        let now = Instant::now();
        let is_local_request = |event: &Event| {
            use PeerMessage::{Expedite, Flush, Wake};
            matches!(event, Event::Received(Wake | Flush | Expedite { .. }))
        };
        if events.iter().any(is_local_request) {
            self.scan_spool();
            self.pacing.shorten_delay(false, now);
        }
        for event in events {
            match event {
                Event::Received(message) => self.handle_message(message, now),
                Event::Routed {
                    job,
                    node_list,
                    sent,
                    outcome,
                } => {
                    if let Some(collection) =
                        self.intake.collections.get_mut(&(job, Some(node_list)))
                    {
                        collection.apply_routing_outcome(outcome, &sent, now);
                    }
                }
                Event::Notified => {}
            }
        }
    }

    fn handle_message(&mut self, message: PeerMessage, now: Instant) {
        let intake = &mut self.intake;
        match message {
            PeerMessage::Wake => {}
            PeerMessage::Unspooled(entry) => intake.add_local_entry(entry.name(), *entry, false),
            PeerMessage::Submit {
                sender,
                node_list,
                submissions,
            } => {
                for submission in submissions {
                    intake.add_submission(&sender, &node_list, submission);
                }
            }
            PeerMessage::Acknowledge { job, entries } => {
                drop(intake.remove_stored_entries(job, entries))
            }
            PeerMessage::Resend { job } => intake
                .list_job_collections(job)
                .for_each(|c| c.retry_now(now)),
            PeerMessage::Expedite { job } => {
                for collection in intake.list_job_collections(job) {
                    collection.is_expedited = true;
                    collection.due_at = collection.due_at.min(now);
                }
                self.pacing.shorten_delay(true, now);
            }
            PeerMessage::Flush => {
                intake
                    .collections
                    .values_mut()
                    .for_each(|c| c.retry_now(now));
                self.pacing.shorten_delay(true, now);
            }
        }
    }

    /// A collection that is still due waits for the next pass, or for the end of a task.
    fn compute_next_deadline(&self) -> Instant {
        let (now, next_pass_at) = (Instant::now(), self.pacing.next_pass_at);
        let waiting = self.intake.collections.values().filter(|c| !c.is_routing);
        let deadlines = waiting.filter_map(|collection| match collection.select_action(now) {
            _ if collection.due_at > now => Some(collection.due_at),
            _ if self.pacing.is_in_outage() && !collection.is_sender() => None,
            Action::WaitUntil(time) => Some(time),
            Action::Write { .. } => Some(next_pass_at),
            Action::Route | Action::Confirm => self.endpoint.can_start_task().then_some(now),
        });
        let reconnect_at = self.pacing.is_in_outage().then_some(next_pass_at);
        deadlines
            .chain(reconnect_at)
            .fold(self.next_scan_at, Instant::min)
    }

    fn process_due_collections(&mut self, now: Instant) {
        let is_in_outage = self.pacing.is_in_outage();
        let due = self.intake.collections.iter().filter(|(_, c)| {
            c.due_at <= now
                && !c.is_routing
                && !c.records.is_empty()
                && (!is_in_outage || c.is_sender())
        });
        let actions: Vec<_> = due
            .map(|(key, c)| (key.clone(), c.select_action(now)))
            .collect();
        let mut writes = Vec::new();
        for (key, action) in actions {
            match action {
                Action::Write {
                    deadline,
                    may_be_partial,
                } => writes.push((key, deadline, may_be_partial)),
                Action::WaitUntil(time) => drop(
                    self.intake
                        .collections
                        .entry(key)
                        .and_modify(|c| c.due_at = time),
                ),
                _ if self.endpoint.can_start_task() => {
                    self.start_routing(&key, action == Action::Confirm)
                }
                _ => {}
            }
        }
        if now < self.pacing.next_pass_at || writes.is_empty() && !is_in_outage {
            return;
        }
        let result = if is_in_outage {
            self.reconnect()
        } else {
            self.run_pass(writes, now)
        };
        if let Err(error) = result {
            self.database = None;
            let job_count = self.intake.collections.len();
            if self.pacing.record_failure(job_count == 0, Instant::now()) {
                log::warn!("the records of {job_count} jobs wait for slurmdbd: {error}");
            }
        }
    }

    fn start_routing(&mut self, key: &CollectionKey, is_confirmation: bool) {
        let transport = self.get_transport();
        let Some(collection) = self.intake.collections.get_mut(key) else {
            return;
        };
        collection.is_routing = true;
        let records = collection
            .records
            .values()
            .filter(|_| !collection.earlier_nodes.is_empty());
        let task = RoutingTask {
            job: collection.job,
            local_node: self.intake.local_node.clone(),
            node_list: collection.node_list.clone().unwrap_or_default(),
            earlier_nodes: collection.earlier_nodes.clone(),
            submissions: records.map(|record| record.submission.clone()).collect(),
            is_confirmation,
        };
        let sent = task
            .submissions
            .iter()
            .map(|submission| submission.get_id())
            .collect();
        self.endpoint.start_routing(transport, task, sent);
    }

    fn take_database(&mut self) -> Result<Database, CommandError> {
        let database = self.database.take();
        database.map_or_else(
            || Database::open(&self.get_slurm(), &self.intake.local_node),
            Ok,
        )
    }

    fn reconnect(&mut self) -> Result<(), CommandError> {
        self.take_database()?.test_connection()?;
        let (now, collections) = (Instant::now(), &mut self.intake.collections);
        self.pacing.record_reconnection(collections.is_empty(), now);
        collections
            .values_mut()
            .for_each(|collection| collection.restart_after_outage(now));
        Ok(())
    }

    /// These stay due, without a backoff, so that all are written once the backlog has ended.
    fn defer_writes_during_backlog(&self, database: &Database, writes: &mut Vec<DueWrite>) {
        let must_wait = |(key, ..): &DueWrite| self.intake.collections[key].must_wait_for_backlog();
        if database.release >= Release::WITH_SLUID
            && writes.iter().any(must_wait)
            && database.has_controller_backlog()
        {
            writes.retain(|write| !must_wait(write));
        }
    }

    fn run_pass(
        &mut self,
        mut writes: Vec<DueWrite>,
        started_at: Instant,
    ) -> Result<(), CommandError> {
        let database = self.take_database()?;
        self.defer_writes_during_backlog(&database, &mut writes);
        if writes.is_empty() {
            self.database = Some(database);
            self.pacing.next_pass_at = Instant::now() + BACKLOG_POLL_INTERVAL;
            return Ok(());
        }
        let due_count = writes.len();
        writes.dedup_by_key(|(key, ..)| key.0);
        writes.sort_by_key(|(_, deadline, _)| deadline.is_none());
        writes.truncate(MAX_BATCH_SIZE);
        let collections = self.intake.collections.iter_mut();
        let (keys, mut requests): (Vec<_>, Vec<_>) = collections
            .filter_map(|(key, collection)| {
                let &(_, deadline, may_be_partial) = writes.iter().find(|write| write.0 == *key)?;
                Some((
                    key.clone(),
                    WriteRequest {
                        collection,
                        deadline,
                        may_be_partial,
                    },
                ))
            })
            .unzip();
        let outcomes = write_totals(
            &database,
            &self.config,
            &self.intake.local_node,
            &mut requests,
        )?;
        self.database = Some(database);
        let now = Instant::now();
        self.pacing
            .record_pass(started_at, due_count > keys.len(), now);
        let (mut acknowledgements, mut resend_requests) = (Vec::new(), Vec::new());
        for (key, outcome) in keys.into_iter().zip(outcomes) {
            match outcome {
                WriteOutcome::FoundNodeList(node_list) => {
                    self.intake.set_node_list(key.0, node_list)
                }
                WriteOutcome::Stored {
                    entries,
                    missing_nodes,
                } => {
                    let foreign_entries = self.intake.remove_stored_entries(key.0, entries);
                    acknowledgements.extend(build_acknowledgements(key.0, &foreign_entries));
                    resend_requests.extend(build_resend_request(key.0, &missing_nodes));
                }
                WriteOutcome::Retry => {
                    self.intake.discard_expired_entries(&key);
                    self.intake
                        .collections
                        .entry(key)
                        .and_modify(|c| c.schedule_retry(now));
                }
            }
        }
        // A missing node is probably down, which delays every later message of the same helper.
        acknowledgements.append(&mut resend_requests);
        if !acknowledgements.is_empty() {
            let transport = self.get_transport();
            self.endpoint
                .start_notifications(transport, acknowledgements);
        }
        Ok(())
    }
}
