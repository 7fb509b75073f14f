//! Whether the node's GPUs respond, what they support, and whether the profiles suit them.

use gpupower_base::text::format_count;
use gpupower_base::{Capabilities, SettingKind, instinct, wpps};
use gpupower_config::Config;
use gpupower_node::Node;
use gpupower_node::status::{GpuState, Snapshot};
use gpupower_profiles::{Power, Profile, Values, matches_model, resolve_profile};
use gpupower_slurm::{NodeConf, hostlist};

use crate::files::MAX_PLAUSIBLE_LIMIT;
use crate::finding::{Findings, Level};

/// `0-3,6`, or `None` without any index.
fn format_indexes(indexes: impl Iterator<Item = u32>) -> Option<String> {
    let indexes: Vec<String> = indexes.map(|index| index.to_string()).collect();
    let list = hostlist::fold(indexes.iter().map(String::as_str));
    (!indexes.is_empty()).then(|| list.trim_matches(['[', ']']).to_owned())
}

/// For a snapshot without GPUs, which is expected on a login node or in a job that has none.
pub(crate) fn check_absent_gpus(
    snapshot: &Snapshot,
    conf: Option<&NodeConf>,
    findings: &mut Findings,
) {
    let cause = snapshot.error.as_deref().unwrap_or("NVML lists no GPU");
    let declared_count =
        conf.and_then(|conf| Some(conf.gres.gpu_count(conf.declared_gres.as_ref()?)));
    match declared_count {
        _ if !snapshot.hidden_gpus.is_empty() => {
            findings.add_ok(
                "gpus",
                "partial view: this job has no access to the node's GPUs",
            );
        }
        Some(count @ 1..) => findings.add_error(
            "gpus",
            format!("Slurm expects {} here: {cause}", format_count(count, "GPU")),
            "load the NVIDIA driver, or set nvml_library",
        ),
        _ => findings.add_ok("gpus", format!("none, as on a login node ({cause})")),
    }
}

pub(crate) fn check_gpu_states(snapshot: &Snapshot, is_enforcing: bool, findings: &mut Findings) {
    let select = |predicate: fn(&GpuState) -> bool| {
        let gpus = snapshot
            .gpus
            .iter()
            .filter(|gpu| gpu.error.is_none() && predicate(gpu));
        format_indexes(gpus.map(|gpu| gpu.index))
    };
    let driver = snapshot.driver.as_deref().unwrap_or("unknown");
    findings.add_ok(
        "gpus",
        format!(
            "{}, driver {driver}",
            format_count(snapshot.gpus.len(), "GPU")
        ),
    );
    if let Some(hidden) = format_indexes(snapshot.hidden_gpus.iter().map(|gpu| gpu.index)) {
        findings.add_ok(
            "gpus",
            format!("partial view: GPU {hidden} is outside this job, and not checked"),
        );
    }
    for gpu in &snapshot.gpus {
        if let Some(error) = &gpu.error {
            let remedy = "drain the node and see the kernel's log";
            findings.add_error("gpus", format!("GPU {}: {error}", gpu.index), remedy);
        }
        for drift in &gpu.drift {
            findings.add_warning(
                "drift",
                format!("GPU {}: {drift}", gpu.index),
                "run gpupower restore",
            );
        }
    }
    match select(|gpu| gpu.persistence != Some(true)) {
        None if instinct::has_gpus() => {}
        None => findings.add_ok("persistence", "it is on"),
        Some(gpus) => {
            let consequence = if is_enforcing {
                "each job has to turn it on"
            } else {
                "jobs get no energy figure"
            };
            let message = format!("it is off on GPU {gpus}, so {consequence}");
            findings.add_warning("persistence", message, "enable nvidia-persistenced");
        }
    }
    if let Some(gpus) = select(|gpu| gpu.energy_mj.is_none()) {
        let message = format!("GPU {gpus} has no energy counter, so jobs get no figure");
        findings.add_warning(
            "energy",
            message,
            "it takes a Volta or later board, or on AMD a gpu_metrics layout from 1.3 to 1.9",
        );
    }
    if let Some(gpus) = select(|gpu| gpu.enforced_limit_w < gpu.limit_w) {
        let message = format!("GPU {gpus} is held lower out of band");
        findings.add_warning("limit", message, "if that is not intended, see the BMC");
    }
    if let Some(gpus) = select(|gpu| !has_workload_profiles(gpu)) {
        findings.add_ok(
            "wpps",
            format!("GPU {gpus} offers none, so profiles use limits and clocks"),
        );
    }
    let supported = snapshot
        .gpus
        .iter()
        .filter_map(|gpu| Some(gpu.wpps.as_ref()?.supported));
    if let Some((gpus, supported)) =
        select(has_workload_profiles).zip(supported.reduce(|a, b| a | b))
    {
        findings.add_ok(
            "wpps",
            format!("GPU {gpus} offers {}", wpps::format_names(supported)),
        );
    }
}

fn has_workload_profiles(gpu: &GpuState) -> bool {
    gpu.wpps
        .as_ref()
        .is_some_and(|state| !state.supported.is_empty())
}

/// One entry for each model among the node's GPUs that respond, sorted by name.
pub fn read_local_boards(node: &Node) -> Vec<Capabilities> {
    let results =
        node.run_on_all_gpus(|device| Ok(device.read_capabilities(&SettingKind::REQUESTABLE)?));
    let mut boards: Vec<Capabilities> = results.into_iter().flatten().flatten().collect();
    boards.sort_by(|a, b| a.name.cmp(&b.name));
    boards.dedup_by(|a, b| a.name == b.name);
    boards
}

/// A pattern that is part of a word in `board_name`, if no pattern matches the board.
fn find_partial_pattern<'a>(profile: &'a Profile, board_name: &str) -> Option<&'a str> {
    let is_matched = profile
        .model_patterns()
        .any(|pattern| matches_model(pattern, board_name));
    let is_substring = |pattern: &&str| {
        board_name
            .to_lowercase()
            .contains(&pattern.trim().to_lowercase())
    };
    let pattern = profile.model_patterns().find(is_substring);
    pattern.filter(|_| !is_matched && !profile.built_in)
}

/// Reports the profiles, model tables and window limits that have no effect on `board`.
pub(crate) fn check_board(config: &Config, board: &Capabilities, findings: &mut Findings) {
    let board_name = &board.name;
    for profile in config.catalog().profiles() {
        let (name, resolution) = (
            &profile.name,
            resolve_profile(profile, &Values::default(), board),
        );
        if resolution.is_unsupported {
            let message = format!(
                "{name} does nothing on the {board_name}: {}",
                resolution.notes.join("; ")
            );
            findings.add_warning(
                "profiles",
                message,
                "give it a without_wpps table, or one for this model",
            );
        }
        if let Some(pattern) = find_partial_pattern(profile, board_name) {
            let message = format!(
                "{name}: models.{pattern:?} does not match the {board_name}, as only whole words match"
            );
            findings.add_warning(
                "profiles",
                message,
                "give this board a table of its own, even an empty one",
            );
        }
    }
    let Some(range) = board.power_range else {
        return;
    };
    for window in &config.windows {
        if let Some(Power::Absolute(limit)) = window.get_ref().limit
            && limit > range.max
            && limit <= MAX_PLAUSIBLE_LIMIT
        {
            let message = format!(
                "the limit of {limit} for each GPU is above the {} maximum of the {board_name}",
                range.max
            );
            let error = config.create_error(window.span(), message);
            findings.add_located(
                Level::Warning,
                "windows",
                error,
                Some("a percentage suits every board"),
            );
        }
    }
}
