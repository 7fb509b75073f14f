//! What stands out in a job's records.

use gpupower_accounting::{GpuUsage, NodeRecord};
use jiff::SignedDuration;
use serde::Serialize;

use super::advice::suggest_auto;
use super::summary::JobSummary;
use crate::site::Site;

/// A GPU is compared with its peers only among at least this many busy ones.
const MIN_PEER_COUNT: usize = 3;
const HOT_MARGIN_CELSIUS: u64 = 10;
const LAGGING_BELOW_PERCENT: u64 = 85;
/// A shorter run is mostly start-up, and says little about the work.
pub(super) const MIN_REPRESENTATIVE_TIME: SignedDuration = SignedDuration::from_secs(60);
const MAX_LISTED_GPUS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FindingKind {
    Idle,
    Hot,
    Lagging,
    Brake,
    Suggestion,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub kind: FindingKind,
    pub text: String,
}

/// Descriptions of GPUs, by kind of finding.
#[derive(Default)]
struct Outliers {
    idle: Vec<String>,
    hot: Vec<String>,
    lagging: Vec<String>,
}

pub fn compute_gpu_watts(node: &NodeRecord, gpu: &GpuUsage) -> Option<u64> {
    gpu.energy?.mean_watts(node.duration_ms)
}

/// `duration_ms` as a rounded percentage of the node's run time.
pub fn compute_time_percent(duration_ms: Option<u64>, node: &NodeRecord) -> Option<u64> {
    let scaled = duration_ms?.saturating_mul(100);
    scaled
        .saturating_add(node.duration_ms / 2)
        .checked_div(node.duration_ms)
}

fn compute_peer_median(values: impl Iterator<Item = u64>) -> Option<u64> {
    let mut values: Vec<u64> = values.collect();
    values.sort_unstable();
    (values.len() >= MIN_PEER_COUNT).then(|| values[values.len() / 2])
}

impl Outliers {
    /// `prefix` goes before the name of each GPU.
    fn add_run(&mut self, prefix: &str, nodes: &[NodeRecord]) {
        let format_name =
            |node: &NodeRecord, gpu: &GpuUsage| format!("{prefix}{} GPU {}", node.node, gpu.id);
        let gpus = nodes
            .iter()
            .flat_map(|node| node.gpus.iter().map(move |gpu| (node, gpu)));
        let (idle, mut busy): (Vec<_>, Vec<_>) = gpus.partition(|(_, gpu)| gpu.idle);
        self.idle
            .extend(idle.iter().map(|(node, gpu)| format_name(node, gpu)));
        // Only GPUs under the same limit are peers: the others may be another model.
        busy.sort_by_key(|(_, gpu)| gpu.effective.limit);
        for peers in busy.chunk_by(|a, b| a.1.effective.limit == b.1.effective.limit) {
            let get_celsius = |gpu: &GpuUsage| gpu.celsius.map(u64::from);
            let peer_watts = peers
                .iter()
                .filter_map(|(node, gpu)| compute_gpu_watts(node, gpu));
            let median_watts = compute_peer_median(peer_watts);
            let median_celsius =
                compute_peer_median(peers.iter().filter_map(|(_, gpu)| get_celsius(gpu)));
            for (node, gpu) in peers {
                let name = format_name(node, gpu);
                if let Some(percent @ 1..) = compute_time_percent(gpu.throttled.thermal_ms, node) {
                    self.hot
                        .push(format!("{name} (slowed by heat {percent}% of the time)"));
                } else if let Some((celsius, median)) = get_celsius(gpu).zip(median_celsius)
                    && celsius >= median + HOT_MARGIN_CELSIUS
                {
                    self.hot.push(format!(
                        "{name} ({celsius} C at the end, its peers {median} C)"
                    ));
                }
                if let Some((watts, median)) = compute_gpu_watts(node, gpu).zip(median_watts)
                    && watts.saturating_mul(100) < median.saturating_mul(LAGGING_BELOW_PERCENT)
                {
                    self.lagging
                        .push(format!("{name} ({watts} W, its peers {median} W)"));
                }
            }
        }
    }
}

fn join_truncated(names: &[String]) -> String {
    match names.split_at_checked(MAX_LISTED_GPUS) {
        Some((listed, rest)) if !rest.is_empty() => {
            format!("{} and {} more", listed.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

pub fn list_findings(summary: &JobSummary, site: &Site) -> Vec<Finding> {
    const REPORT_IT: &str = "If it happens again, tell your admins.";
    let mut outliers = Outliers::default();
    for job_run in &summary.runs {
        let prefix = summary
            .single_run()
            .is_none()
            .then(|| format!("{} ", job_run.run.row.id));
        outliers.add_run(&prefix.unwrap_or_default(), &job_run.node_records);
    }
    let total = &summary.total;
    let join_if_any = |names: &[String]| (!names.is_empty()).then(|| join_truncated(names));

    let idle = (total.idle_gpus > 0).then(|| {
        let names = join_if_any(&outliers.idle).map(|names| format!(" ({names})"));
        format!(
            "Idle: {} of {} GPUs{}. Ask for fewer, or check that the program uses them.",
            total.idle_gpus,
            total.gpus,
            names.unwrap_or_default()
        )
    });
    let heat = total
        .heat_pct
        .map(|percent| format!("heat slowed the GPUs {percent}% of the time"));
    let hot = join_if_any(&outliers.hot)
        .or(heat)
        .map(|cause| format!("Hot: {cause}. {REPORT_IT}"));
    let lagging = join_if_any(&outliers.lagging)
        .map(|names| format!("Lagging: {names}. That means less work, or a slow GPU."));
    let brake = (total.brake_pct).map(|percent| {
        format!("The node's power brake was on {percent}% of the time. {REPORT_IT}")
    });
    let is_representative = summary
        .iter_runs()
        .any(|run| run.elapsed >= MIN_REPRESENTATIVE_TIME);
    let suggestion = suggest_auto(total, &site.config).filter(|_| is_representative);

    let findings = [
        (FindingKind::Idle, idle),
        (FindingKind::Hot, hot),
        (FindingKind::Lagging, lagging),
        (FindingKind::Brake, brake),
        (FindingKind::Suggestion, suggestion),
    ];
    let to_finding = |(kind, text): (_, Option<_>)| Some(Finding { kind, text: text? });
    findings.into_iter().filter_map(to_finding).collect()
}

#[cfg(test)]
mod tests {
    use gpupower_base::Millijoules;

    use super::*;

    fn find_outliers(gpus: &[(u64, u32)]) -> Outliers {
        let to_gpu = |(&(watts, celsius), id): (&(u64, u32), u32)| GpuUsage {
            id,
            energy: Some(Millijoules(watts * 1000)),
            celsius: Some(celsius),
            ..GpuUsage::default()
        };
        let node = NodeRecord {
            node: "n1".into(),
            duration_ms: 1000,
            gpus: gpus.iter().zip(0..).map(to_gpu).collect(),
            ..NodeRecord::default()
        };
        let mut outliers = Outliers::default();
        outliers.add_run("", &[node]);
        outliers
    }

    #[test]
    fn an_outlier_needs_enough_peers() {
        let four = find_outliers(&[(600, 60), (590, 75), (400, 58), (610, 61)]);
        assert_eq!(four.hot, ["n1 GPU 1 (75 C at the end, its peers 61 C)"]);
        assert_eq!(four.lagging, ["n1 GPU 2 (400 W, its peers 600 W)"]);
        let two = find_outliers(&[(600, 75), (400, 58)]);
        assert!(two.hot.is_empty() && two.lagging.is_empty());
    }
}
