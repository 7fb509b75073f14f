//! The site limits of this node.

use std::io;

use gpupower_base::text::{format_count, suggest_choice};
use gpupower_base::time::get_current_time;
use gpupower_base::{Milliwatts, SettingKind};
use gpupower_control::{ControlError, ConvergeTrigger, JournalEntry};
use jiff::Timestamp;

use super::action::{LimitAction, LimitRequest};
use super::error::LimitError;
use super::report::{GpuLimitReport, LimitReport, add_read_back_failures};
use super::shares::{BoardRange, compute_limit_value};
use crate::error::{GpuError, NodeError};
use crate::node::Node;
use crate::recovery::{converge_all_gpus, converge_gpus, is_unclaimed};
use crate::site::{LimitName, Site, SiteLimit, lock_site_limits};
use crate::status::{LimitState, Snapshot};
use crate::wake::{WakeReason, wake_agent};

/// Every hook reads them all. A year of daily curtailments fits.
const MAX_LIMIT_COUNT: usize = 1000;

/// What an action does to the stack of limits.
enum StackEdit<'a> {
    Replace(SiteLimit),
    Clear {
        name: Option<&'a LimitName>,
        skips_ramp: bool,
    },
}

impl StackEdit<'_> {
    fn is_clearing(&self) -> bool {
        matches!(self, Self::Clear { .. })
    }

    fn describe_result(&self) -> String {
        match self {
            Self::Replace(limit) => {
                let state = LimitState::new(limit, limit.since);
                format!("site limit {} set to {state}", limit.name)
            }
            Self::Clear { name: None, .. } => "all site limits cleared".to_owned(),
            Self::Clear {
                name: Some(name), ..
            } => format!("site limit {name} cleared"),
        }
    }

    fn apply_to(self, site: &mut Site) -> Result<(), LimitError> {
        match self {
            Self::Replace(limit) => {
                // The earlier limit of that name holds until the new one begins.
                let start = limit.start.unwrap_or(site.now);
                site.end_limits(start, |earlier| earlier.name == limit.name);
                if site.limits.len() >= MAX_LIMIT_COUNT {
                    return Err(LimitError::TooManyLimits(site.limits.len()));
                }
                site.limits.push(limit);
            }
            Self::Clear { name, skips_ramp } => {
                let is_selected = |limit: &SiteLimit| name.is_none_or(|name| limit.name == *name);
                site.end_limits(site.now, is_selected);
                (site.limits).retain(|limit| !(skips_ramp && is_selected(limit)));
            }
        }
        Ok(())
    }
}

/// Takes no account of the node's queue.
pub(super) fn perform_action(node: &Node, action: &LimitAction) -> Result<LimitReport, LimitError> {
    let site = Site::load(&node.config, &node.store);
    // Stored limits can be shown and cleared while the driver is down.
    if site.limits.is_empty() && site.error.is_none() {
        require_gpus(node)?;
    }
    let mut warnings = Vec::new();
    match action {
        LimitAction::Set { is_dry_run, .. } if *is_dry_run => {
            let error = node.require_enforcing("limit set").err();
            warnings.extend(error.map(|error| error.to_string()));
        }
        LimitAction::Clear {
            name: Some(name), ..
        } => warnings.extend(describe_unknown_name(&site, name)),
        _ => {}
    }
    let Some(edit) = build_edit(node, action)? else {
        return Ok(read_back(node, action, Vec::new()));
    };
    let mut report = match action.is_dry_run() {
        true => preview_edit(node, action, edit)?,
        false => read_back(node, action, commit_edits(node, vec![edit], Err)?),
    };
    // A scheduled limit may have begun between the writes and the read-back.
    let has_just_begun =
        |limit: &SiteLimit| !limit.has_begun_at(site.now) && limit.has_begun_at(get_current_time());
    if !report.confirmed
        && !action.is_dry_run()
        && node.is_enforcing()
        && (Site::load(&node.config, &node.store).limits.iter()).any(has_just_begun)
    {
        let failures = converge_all_gpus(node, ConvergeTrigger::Edit).failures;
        report = read_back(node, action, failures);
    }
    Ok(LimitReport { warnings, ..report })
}

/// Performs `actions` as one change, so that no GPU rises between a clear and a later set. After a
/// transient error the caller has to repeat them.
pub(super) fn perform_actions(node: &Node, actions: &[LimitAction]) -> Result<(), LimitError> {
    let log_refusal = |error| log::error!("a queued limit is refused: {error}");
    let (mut edits, mut result) = (Vec::new(), Ok(()));
    for action in actions {
        match build_edit(node, action) {
            Ok(edit) => edits.extend(edit),
            Err(error) if error.is_transient() => {
                // An earlier clear waits for this limit, which may be in force already.
                edits.retain(|edit| !edit.is_clearing());
                result = Err(error);
            }
            Err(error) => log_refusal(error),
        }
    }
    if !edits.is_empty() {
        // The limits are stored, so the agent retries any GPU that has failed.
        commit_edits(node, edits, |error| {
            log_refusal(error);
            Ok(())
        })?;
    }
    result
}

/// `None` for `Show`.
fn build_edit<'a>(
    node: &Node,
    action: &'a LimitAction,
) -> Result<Option<StackEdit<'a>>, LimitError> {
    Ok(match action {
        LimitAction::Show => None,
        LimitAction::Set {
            request,
            is_dry_run,
        } => {
            if !is_dry_run {
                node.require_enforcing("limit set")?;
            }
            Some(StackEdit::Replace(build_limit(node, request)?))
        }
        LimitAction::Clear {
            name, skips_ramp, ..
        } => Some(StackEdit::Clear {
            name: name.as_ref(),
            skips_ramp: *skips_ramp,
        }),
    })
}

fn require_gpus(node: &Node) -> Result<(), NodeError> {
    match node.get_session()?.count_devices()? {
        0 => Err(NodeError::NoGpus),
        _ => Ok(()),
    }
}

/// No error, since the limit may have ended by itself or been cleared by an earlier attempt.
fn describe_unknown_name(site: &Site, name: &LimitName) -> Option<String> {
    let mut names = site.limits.iter().map(|limit| limit.name.as_str());
    let hint = suggest_choice(name.as_str(), names.clone());
    (!names.any(|known| known == name.as_str())).then(|| format!("no limit is named {name}{hint}"))
}

/// Stores the edited limits and converges the GPUs. Returns the GPUs' failures. An edit that is
/// refused is skipped, unless `handle_refusal` fails.
fn commit_edits(
    node: &Node,
    edits: Vec<StackEdit>,
    handle_refusal: impl Fn(LimitError) -> Result<(), LimitError>,
) -> Result<Vec<String>, LimitError> {
    let is_clearing = edits.iter().all(StackEdit::is_clearing);
    let _lock = lock_site_limits(node).map_err(NodeError::Io)?;
    let (mut site, mut messages) = (Site::load(&node.config, &node.store), Vec::new());
    for edit in edits {
        let (message, earlier_limits) = (edit.describe_result(), site.limits.clone());
        match edit.apply_to(&mut site) {
            Ok(()) => messages.push(message),
            Err(error) => {
                handle_refusal(error)?;
                site.limits = earlier_limits;
            }
        }
    }
    SiteLimit::save_all(&node.store, site.limits).map_err(NodeError::Io)?;
    messages.iter().for_each(|message| log::info!("{message}"));
    let failures = if is_clearing {
        let entries = JournalEntry::load_all(&node.store).into_iter();
        let gpus = entries.filter(|_| node.is_enforcing());
        let gpus = gpus.map(|entry| entry.gpu).collect();
        let mut failures = converge_gpus(node, ConvergeTrigger::Edit, gpus).failures;
        failures.extend(count_unrestored_gpus(node).map(|unrestored| unrestored.to_string()));
        failures
    } else {
        converge_all_gpus(node, ConvergeTrigger::Edit).failures
    };
    match failures.is_empty() {
        true => wake_agent(node, WakeReason::StateChanged),
        false => wake_agent(node, WakeReason::RepairNeeded),
    }
    Ok(failures)
}

/// Removes the limits that have ended. It fails if the limits are unreadable.
pub fn prune_site_limits(node: &Node) -> io::Result<()> {
    if SiteLimit::load_all(&node.store)?.is_empty() {
        return Ok(());
    }
    let _lock = lock_site_limits(node)?;
    let mut site = Site::load(&node.config, &node.store);
    if site.remove_ended_limits() {
        log::info!("a site limit has ended");
        SiteLimit::save_all(&node.store, site.limits)?;
    }
    SiteLimit::create_missing_backup(&node.store)
}

/// GPUs that a limit changed before the mode was switched, and that the new mode leaves alone.
#[derive(Debug, thiserror::Error)]
#[error("mode \"{mode}\" leaves {} changed; gpupower restore --all restores them", format_count(.count, "GPU"))]
pub struct UnrestoredGpus {
    mode: gpupower_config::Mode,
    count: usize,
}

pub fn count_unrestored_gpus(node: &Node) -> Option<UnrestoredGpus> {
    let count = JournalEntry::load_all(&node.store)
        .iter()
        .filter(|entry| entry.is_changed() && is_unclaimed(node, entry))
        .count();
    (!node.is_enforcing() && count > 0).then_some(UnrestoredGpus {
        mode: node.config.mode,
        count,
    })
}

fn read_board_ranges(node: &Node) -> Result<Vec<Result<BoardRange, GpuError>>, NodeError> {
    Ok(node.run_on_all_gpus(|device| {
        let capabilities = device.read_capabilities(&[SettingKind::PowerLimit])?;
        Ok(BoardRange {
            gpu: device.get_ref().clone(),
            range: (capabilities.power_range).ok_or(ControlError::PowerLimitUnsupported)?,
        })
    })?)
}

/// A GPU that does not answer cannot reject a value, so the others are still limited.
fn build_limit(node: &Node, request: &LimitRequest) -> Result<SiteLimit, LimitError> {
    let (mut boards, mut first_failure) = (Vec::new(), None);
    for (index, result) in read_board_ranges(node)?.into_iter().enumerate() {
        match result {
            Ok(board) => boards.push(board),
            Err(error) => first_failure = first_failure.or(Some((index, error))),
        }
    }
    let value = match first_failure {
        Some((index, error)) if boards.is_empty() => {
            return Err(LimitError::NoGpuAnswers(index, error));
        }
        Some((index, error)) if request.is_total => {
            return Err(LimitError::TotalNeedsEveryGpu(index, error));
        }
        None if boards.is_empty() => return Err(NodeError::NoGpus.into()),
        _ => compute_limit_value(request.value, request.is_total, &boards)?,
    };
    let since = get_current_time();
    match request.end.map(|end| end.to_timestamp(since)) {
        Some(until) if until <= since => Err(LimitError::AlreadyEnded(until)),
        until => Ok(SiteLimit {
            name: request.name.clone(),
            value,
            since,
            start: request.start.filter(|&start| start > since),
            until,
        }),
    }
}

fn build_report(action: &LimitAction, snapshot: Snapshot, failures: Vec<String>) -> LimitReport {
    let gpus = snapshot.gpus.into_iter().map(|gpu| GpuLimitReport {
        index: gpu.index,
        uuid: gpu.uuid,
        job: gpu.owner.map(|owner| owner.job),
        site_limit_w: gpu.site_limit_w,
        limit_w: gpu.limit_w,
    });
    LimitReport {
        node: snapshot.node,
        action: action.get_name().to_owned(),
        dry_run: action.is_dry_run(),
        confirmed: failures.is_empty(),
        limit: snapshot.site_limit,
        limits: snapshot.site_limits,
        window_limit: snapshot.window_limit,
        windows: snapshot.windows,
        gpus: gpus.collect(),
        failures,
        warnings: Vec::new(),
    }
}

/// What the GPUs report, whatever was requested of them.
fn read_back(node: &Node, action: &LimitAction, mut failures: Vec<String>) -> LimitReport {
    let snapshot = Snapshot::read(node);
    add_read_back_failures(&snapshot, node.is_enforcing(), &mut failures);
    build_report(action, snapshot, failures)
}

/// The report after `edit`. The GPUs' site limits are those at the new limit's start, once any
/// ramp is over.
fn preview_edit(
    node: &Node,
    action: &LimitAction,
    edit: StackEdit,
) -> Result<LimitReport, LimitError> {
    let mut site = Site::load(&node.config, &node.store);
    let start: Option<Timestamp> = match &edit {
        StackEdit::Replace(limit) => limit.start,
        StackEdit::Clear { .. } => None,
    };
    edit.apply_to(&mut site)?;
    let mut snapshot = Snapshot::read(node);
    snapshot.describe_limits(&site);
    site.now = start.unwrap_or(site.now);
    site.limits.retain(|limit| !limit.has_ended_at(site.now));
    let boards = match snapshot.gpus.is_empty() {
        true => Vec::new(),
        false => read_board_ranges(node)?,
    };
    let mut failures = Vec::new();
    for (gpu, board) in snapshot.gpus.iter_mut().zip(boards) {
        let board = board.map_err(|error| failures.push(format!("GPU {}: {error}", gpu.index)));
        let compute_ceiling =
            |board: BoardRange| site.compute_ceiling(&board.gpu.uuid, board.range).limit;
        gpu.site_limit_w = (board.ok().and_then(compute_ceiling)).map(Milliwatts::as_watts_f64);
    }
    Ok(build_report(action, snapshot, failures))
}
