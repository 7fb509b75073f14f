//! One action on many nodes' BMCs.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpupower_base::parallel::run_parallel;
use gpupower_base::store::Store;
use gpupower_base::time::get_current_time;
use gpupower_config::{BmcSettings, Config, Mode, TrustSource};
use jiff::Timestamp;
use rustls::ClientConfig;

use crate::change::{Gpu, Intent};
use crate::converge::Convergence;
use crate::credentials::read_authorization;
use crate::error::{BmcError, FleetError};
use crate::http::Client;
use crate::limit::{Action, Origin, Selector};
use crate::report::NodeReport;
use crate::state::{NodeState, StateStore};
use crate::tls::build_tls_config;

/// What a BMC asks for when a GPU is busy.
pub const RETRY_DELAY: Duration = Duration::from_secs(60);

/// Frequent attempts with a wrong password would lock the account.
const LOGIN_RETRY_DELAY: Duration = Duration::from_secs(15 * 60);

/// By PEM file, so that a file with every node's certificate is parsed once.
type TlsConfigCache = Mutex<BTreeMap<PathBuf, Arc<ClientConfig>>>;

pub struct BmcFleet {
    settings: BmcSettings,
    mode: Mode,
    store: StateStore,
    is_dry_run: bool,
}

impl BmcFleet {
    pub fn open(config: &Config) -> Result<Self, FleetError> {
        Self::with_store(config, || Store::open(&config.state_dir))
    }

    pub fn with_store(
        config: &Config,
        open_store: impl FnOnce() -> io::Result<Store>,
    ) -> Result<Self, FleetError> {
        let settings = config
            .bmc
            .clone()
            .ok_or_else(|| match config.errors().first() {
                Some(error) => FleetError::InvalidConfig(Box::new(error.clone())),
                None => FleetError::NotConfigured,
            })?;
        Ok(Self {
            settings,
            mode: config.mode,
            store: StateStore::new(open_store()?),
            is_dry_run: false,
        })
    }

    /// In a dry run, actions read the BMCs and change nothing.
    pub fn with_dry_run(self, is_dry_run: bool) -> Self {
        Self { is_dry_run, ..self }
    }

    pub fn list_nodes(&self, selector: &Selector) -> Vec<String> {
        self.store.list_nodes(selector)
    }

    /// The reports, sorted by node. `on_report` is called once for each.
    pub fn perform(
        &self,
        action: &Action,
        nodes: impl IntoIterator<Item = String>,
        on_report: impl Fn() + Sync,
    ) -> Vec<NodeReport> {
        let nodes = BTreeSet::from_iter(nodes);
        let worker_count = self.settings.fanout().get().min(nodes.len());
        let (queue, cache) = (Mutex::new(nodes.into_iter()), TlsConfigCache::default());
        let run_worker = |_| {
            let nodes = std::iter::from_fn(|| queue.lock().ok()?.next());
            let reports = nodes.map(|node| self.build_report(action, node, &cache));
            Vec::from_iter(reports.inspect(|_| on_report()))
        };
        let mut reports = run_parallel(0..worker_count, run_worker).concat();
        reports.sort_by(|a, b| a.node.cmp(&b.node));
        reject_duplicate_bmcs(&mut reports);
        reports
    }

    pub fn perform_on_node(&self, action: &Action, node: &str) -> NodeReport {
        self.build_report(action, node.to_owned(), &TlsConfigCache::default())
    }

    /// Applies the starts, ends and retries that are due. Failures are logged.
    pub fn resume_due_nodes(&self) {
        let now = get_current_time();
        let due = self
            .store
            .list_checks()
            .into_iter()
            .filter(|check| check.0 <= now);
        self.perform(&Action::Resume, due.map(|(_, node)| node), || ());
    }

    fn build_report(&self, action: &Action, node: String, cache: &TlsConfigCache) -> NodeReport {
        let mut report = NodeReport {
            address: self.settings.address.expand(&node),
            node,
            ..NodeReport::default()
        };
        match self.run_action(action, cache, &mut report) {
            Ok(gpus) => {
                report.failures = group_failures(&gpus);
                report.gpus = gpus.into_iter().map(|gpu| gpu.report).collect();
            }
            Err(error) => report.failures.push(error.to_string()),
        }
        report.confirmed = report.failures.is_empty();
        if !self.is_dry_run && !matches!(action, Action::Show) {
            log_report(&report);
        }
        report
    }

    fn run_action(
        &self,
        action: &Action,
        cache: &TlsConfigCache,
        report: &mut NodeReport,
    ) -> Result<Vec<Gpu>, BmcError> {
        let node = report.node.as_str();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-".contains(c);
        if node.is_empty() || node.starts_with('.') || !node.chars().all(is_allowed) {
            return Err(BmcError::InvalidNodeName);
        }
        let (intent, new_limit) = match action {
            Action::Set(_) if self.mode != Mode::Enforce => {
                return Err(BmcError::NotEnforcing(self.mode));
            }
            Action::Set(limit) => (Intent::Apply, Some(limit)),
            Action::Clear(_) | Action::Resume => (Intent::Continue, None),
            Action::Show => (Intent::Inspect, None),
        };
        let is_writing = !self.is_dry_run && intent != Intent::Inspect;
        let lock_deadline = Instant::now() + self.settings.timeout();
        let _lock = is_writing
            .then(|| self.store.lock_node(node, lock_deadline))
            .transpose()?;
        let (mut state, now) = (self.store.load(node)?, get_current_time());
        let save_state = |state: &NodeState| self.store.save(node, state);
        let has_work = match action {
            Action::Resume => state.next_check.is_some_and(|time| time <= now),
            // An admin's command reads the BMC in any case, to report other clients' requests.
            Action::Clear(selector) => {
                selector.origins.contains(&Origin::Command) || !state.is_empty()
            }
            _ => true,
        };
        if !has_work {
            report.limits = state.limits;
            return Ok(Vec::new());
        }
        state.limits.retain(|limit| !limit.has_ended_at(now));
        if let Action::Clear(selector) = action {
            state.limits.retain(|limit| !selector.matches(limit));
            state.next_check = Some(now);
            is_writing.then(|| save_state(&state)).transpose()?;
        }

        let result = self.connect(node, cache).and_then(|client| {
            let convergence = Convergence {
                client: &client,
                state: &mut state,
                save_state: &save_state,
                intent: if self.is_dry_run {
                    Intent::Preview
                } else {
                    intent
                },
                is_exclusive: self.settings.exclusive,
                now,
            };
            convergence.run(new_limit)
        });
        report.retry_delay = find_retry_delay(&result);
        // A limit that was refused, or whose BMC was not reached, is not stored.
        if is_writing && (result.is_ok() || new_limit.is_none()) {
            let retry_time = report.retry_delay.map(|delay| get_current_time() + delay);
            state.next_check = find_next_check(&state, now)
                .into_iter()
                .chain(retry_time)
                .min();
            save_state(&state)?;
            report.retrying = retry_time.is_some() && !state.is_empty();
        }
        report.limits = state.limits;
        result
    }

    fn connect(&self, node: &str, cache: &TlsConfigCache) -> Result<Client, BmcError> {
        let add_path = |path: &Path| {
            let path = path.to_owned();
            move |cause| BmcError::File { path, cause }
        };
        let credentials_path = self.settings.credentials_file.expand(node);
        let authorization =
            read_authorization(&credentials_path).map_err(add_path(&credentials_path))?;
        let (path, is_pinned) = match self.settings.get_trust_source().map_err(io::Error::other)? {
            TrustSource::CaFile(template) => (template.expand(node), false),
            TrustSource::PinnedCertificate(template) => (template.expand(node), true),
        };
        let mut cache = cache.lock().unwrap_or_else(PoisonError::into_inner);
        if !cache.contains_key(&path) {
            let tls_config = build_tls_config(&path, is_pinned).map_err(add_path(&path))?;
            cache.insert(path.clone(), tls_config);
        }
        let (address, timeout) = (self.settings.address.expand(node), self.settings.timeout());
        Ok(Client::new(
            address,
            authorization,
            cache[&path].clone(),
            timeout,
        ))
    }
}

fn find_retry_delay(result: &Result<Vec<Gpu>, BmcError>) -> Option<Duration> {
    let gpu_failures = result.iter().flatten().flat_map(|gpu| &gpu.failures);
    let get_delay = |error: &BmcError| match error {
        BmcError::Unauthorized => Some(LOGIN_RETRY_DELAY),
        error => error.is_retryable().then_some(RETRY_DELAY),
    };
    gpu_failures
        .chain(result.as_ref().err())
        .filter_map(get_delay)
        .max()
}

/// `now` is the time for which the limits were applied.
fn find_next_check(state: &NodeState, now: Timestamp) -> Option<Timestamp> {
    let times = state
        .limits
        .iter()
        .flat_map(|limit| [limit.start, limit.end]);
    let times = times.chain([state.late_write_until]).flatten();
    times.filter(|&time| time > now).min()
}

/// One line for each cause, with the GPUs that it affects.
fn group_failures(gpus: &[Gpu]) -> Vec<String> {
    let mut ids_by_cause = BTreeMap::<String, BTreeSet<&str>>::new();
    for gpu in gpus {
        for failure in &gpu.failures {
            ids_by_cause
                .entry(failure.to_string())
                .or_default()
                .insert(&gpu.report.id);
        }
    }
    let format_line = |(cause, ids): (String, BTreeSet<&str>)| match ids.len() {
        count if count == gpus.len() && count > 1 => format!("every GPU: {cause}"),
        _ => format!("{}: {cause}", Vec::from_iter(ids).join(", ")),
    };
    ids_by_cause.into_iter().map(format_line).collect()
}

/// Two addresses that lead to one BMC would hide a node that was not reached.
fn reject_duplicate_bmcs(reports: &mut [NodeReport]) {
    let get_uuid = |report: &NodeReport| report.gpus.iter().find_map(|gpu| gpu.uuid.clone());
    let mut report_counts = BTreeMap::<String, usize>::new();
    for uuid in reports.iter().filter_map(get_uuid) {
        *report_counts.entry(uuid).or_default() += 1;
    }
    for report in reports {
        if get_uuid(report).is_some_and(|uuid| report_counts[&uuid] > 1) {
            report.failures.push(BmcError::DuplicateBmc.to_string());
            report.confirmed = false;
        }
    }
}

fn log_report(report: &NodeReport) {
    let (node, limits) = (&report.node, report.limits.iter().map(ToString::to_string));
    let limits = Vec::from_iter(limits).join(", ");
    if !report.confirmed {
        log::warn!(
            "{node}: out-of-band limits [{limits}]: {}",
            report.failures.join("; ")
        );
    } else if !report.gpus.is_empty() {
        log::info!("{node}: out-of-band limits [{limits}] are confirmed");
    }
}
