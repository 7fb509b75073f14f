//! What a profile would do, by the planner that `converge` uses.

use gpupower_base::{Capabilities, GpuSettings, SettingKind};
use gpupower_control::{Claim, JournalEntry, Plan, compute_plan, preview_settings};
use gpupower_device::{Device, DeviceError};
use gpupower_profiles::{ProfileSelection, Resolution, resolve_profile};

use super::state::NodeState;
use crate::error::GpuError;
use crate::node::Node;
use crate::site::{Site, resolve_on_device};

#[derive(Debug, PartialEq)]
pub struct ProfilePreview {
    pub board_name: String,
    /// The board supports some of what the profile requests.
    pub is_applicable: bool,
    pub requested: GpuSettings,
    /// With the baseline and the site limit.
    pub result: GpuSettings,
    pub notes: Vec<String>,
}

impl ProfilePreview {
    fn new(board_name: String, resolution: &Resolution, plan: &Plan) -> Self {
        let notes = resolution
            .notes
            .iter()
            .map(ToString::to_string)
            .chain(plan.notes.iter().map(ToString::to_string));
        Self {
            board_name,
            is_applicable: !resolution.is_unsupported,
            requested: resolution.target.settings,
            result: plan.settings,
            notes: notes.collect(),
        }
    }
}

/// For a board that is not here, taken to be at the declared baseline or its default.
pub fn preview_on_model(
    node: &Node,
    selection: &ProfileSelection,
    board: &Capabilities,
) -> ProfilePreview {
    let site = Site::load(&node.config, &node.store);
    let (policy, resolution) = (
        site.compute_model_policy(board),
        resolve_profile(&selection.profile, &selection.user_values, board),
    );
    let entry = JournalEntry {
        claims: vec![Claim {
            target: resolution.target,
            ..Claim::default()
        }],
        ..JournalEntry::default()
    };
    let current = GpuSettings {
        limit: policy
            .declared
            .limit
            .or(board.power_range.map(|range| range.default)),
        ..policy.declared
    };
    ProfilePreview::new(
        board.name.clone(),
        &resolution,
        &compute_plan(&entry, current, &policy, site.now),
    )
}

/// One result for each GPU, in index order. `None` is a partitioned GPU, which profiles leave alone.
pub fn preview_on_node(
    node: &Node,
    selection: &ProfileSelection,
) -> Result<Vec<Result<Option<ProfilePreview>, GpuError>>, DeviceError> {
    let (site, state) = (
        Site::load(&node.config, &node.store),
        NodeState::fetch(node).unwrap_or_default(),
    );
    node.run_on_all_gpus(|device: &dyn Device| {
        let info = device.read_info()?;
        if info.partition_count > 0 {
            return Ok(None);
        }
        let resolution = resolve_on_device(&selection.profile, &selection.user_values, device)?;
        let entry = state.get_record(&device.get_ref().uuid).entry;
        let plan = preview_settings(
            device,
            entry,
            &site.read_policy(device).0,
            site.now,
            resolution.target,
        )?;
        let mut preview = ProfilePreview::new(info.name, &resolution, &plan);
        let requested = GpuSettings::from_iter(device.read_setting(SettingKind::PowerLimit)?).limit;
        let effective =
            GpuSettings::from_iter(device.read_effective_setting(SettingKind::PowerLimit)?).limit;
        if let Some(limit) =
            effective.filter(|_| effective < requested && effective < plan.settings.limit)
        {
            preview
                .notes
                .push(format!("the BMC holds the GPU at {limit}"));
            preview.result.limit = effective;
        }
        Ok(Some(preview))
    })
}
