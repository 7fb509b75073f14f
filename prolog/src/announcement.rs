//! The line that tells a job or a step what is in effect, and why.

use std::collections::BTreeMap;

use gpupower_base::Target;
use gpupower_base::text::format_count;
use gpupower_node::{Job, JobGpu};
use gpupower_slurm::hostlist;

/// Each text once, prefixed with its GPUs' numbers unless it applies to all `gpu_count`.
pub(crate) fn group_by_text(
    items: impl IntoIterator<Item = (u32, impl ToString)>,
    gpu_count: usize,
) -> Vec<String> {
    let mut ids_by_text: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for (id, text) in items {
        ids_by_text
            .entry(text.to_string())
            .or_default()
            .push(id.to_string());
    }
    let format_line = |(text, ids): (String, Vec<String>)| {
        if ids.len() >= gpu_count {
            return text;
        }
        let ids = hostlist::fold(ids.iter().map(String::as_str));
        format!("GPU {}: {text}", ids.trim_matches(['[', ']']))
    };
    ids_by_text.into_iter().map(format_line).collect()
}

pub(crate) struct Announcement<'a> {
    pub node: &'a str,
    pub gpus: &'a [JobGpu],
    /// The profile that is in effect, and the one that was requested.
    pub profile: Option<&'a str>,
    pub requested: Option<&'a str>,
    pub remarks: &'a [String],
    pub failures: &'a [String],
}

fn describe_settings(gpu: &JobGpu) -> String {
    let target = Target {
        settings: gpu.effective,
        ..gpu.target
    };
    if target.is_empty() && target.max_slowdown.is_none() {
        String::new()
    } else {
        target.to_string()
    }
}

impl Announcement<'_> {
    pub fn format_line(&self) -> String {
        let count = self.gpus.len();
        let location = format!("on {} ({})", self.node, format_count(count, "GPU"));
        let settings = self.gpus.iter().map(|gpu| (gpu.id, describe_settings(gpu)));
        let settings =
            group_by_text(settings.filter(|(_, text)| !text.is_empty()), count).join("; ");
        let escape_name = |name: &str| name.escape_debug().to_string();
        let reasons = self.failures.join("; ");
        let mut line = match (
            self.profile.map(escape_name),
            self.requested.map(escape_name),
        ) {
            (Some(profile), _) if reasons.is_empty() => {
                format!("profile {profile} {location}: {settings}")
            }
            (_, None) if settings.is_empty() => format!("no power profile {location}"),
            (_, None) => format!("no power profile {location}: {settings}"),
            (profile, Some(requested)) => {
                let extent = if profile.as_ref() == Some(&requested) {
                    " in full"
                } else {
                    ""
                };
                let mut line =
                    format!("profile {requested} was not applied{extent} {location}: {reasons}");
                if let Some(profile) = profile.filter(|profile| *profile != requested) {
                    line += &format!("; the site's default {profile} is used");
                }
                if !settings.is_empty() {
                    line += &format!("; in force: {settings}");
                }
                line
            }
        };
        if !self.remarks.is_empty() {
            line += &format!(" ({})", self.remarks.join("; "));
        }
        line
    }
}

/// Brings the lines of the job's notice up to date.
pub(crate) fn update_notice(job: &mut Job) {
    let announcement = Announcement {
        node: &job.env.node,
        gpus: &job.gpus,
        profile: job.profile.as_deref(),
        requested: job.requested.as_deref(),
        remarks: &job.remarks,
        failures: &job.failures,
    };
    job.notice.lines = vec![announcement.format_line()];
    job.notice.has_profile =
        job.requested.is_some() || job.license.is_some() && !job.remarks.is_empty();
    job.notice.has_failures = !job.failures.is_empty();
}
