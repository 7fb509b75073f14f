//! The recommendation as an entry for the site's profiles.toml.

use gpupower_base::wpps;
use gpupower_profiles::Profile;

use super::candidates::{format_value, get_key, get_value};
use super::session::Session;
use crate::format::format_change;
use crate::search::{BASELINE, Comparison, Parameter};

/// The entry holds the effective values, so that later edits of other profiles do not change it.
pub(super) fn format_profile_toml(session: &Session, measured: &Comparison) -> String {
    let space = &session.space;
    let step = (session.list_measurements()).find(|&(index, _)| index == measured.setting_index);
    let effective = step.map(|(_, step)| step.effective).unwrap_or_default();
    let mut lines = vec![
        "[profiles.tuned]".to_owned(),
        format!(
            "description = \"Tuned: energy {}, time {}\"",
            format_change(measured.energy.value),
            format_change(measured.time.value)
        ),
    ];
    let override_value = space.candidates[measured.setting_index].override_value;
    for parameter in Parameter::ALL {
        let value = get_value(parameter, &effective);
        // A value that the GPUs also have under `none` belongs to the node, not to the profile.
        let is_node_default = space.candidates[BASELINE].profile == Profile::NONE
            && value == get_value(parameter, &space.baseline_probe.effective)
            && override_value.is_none_or(|(overridden, _)| overridden != parameter);
        if let Some(value) = value.filter(|_| !is_node_default) {
            let (key, value) = (get_key(parameter), format_value(parameter, value));
            lines.push(format!("{key} = \"{value}\""));
        }
    }
    let clock_range = (space.ranges.iter()).find(|range| range.parameter == Parameter::MaxGpuClock);
    if let Some((lock, range)) = effective.gpu_clock.zip(clock_range)
        && lock.min.0 > range.min
    {
        lines.push(format!("min_gpu_clock = \"{}MHz\"", lock.min.0));
    }
    lines
        .extend((effective.memory_clock).map(|clock| format!("memory_clock = \"{}MHz\"", clock.0)));
    if !effective.wpps.is_empty() {
        let ids: Vec<u8> = effective.wpps.ids().collect();
        lines.push(format!(
            "wpps = {ids:?}  # {}",
            wpps::format_names(effective.wpps)
        ));
    }
    lines.join("\n") + "\n"
}
