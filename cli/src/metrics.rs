//! `gpupower metrics`: Prometheus text for node_exporter's textfile collector.

use std::fmt;
use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context as _;
use gpupower_base::wpps;
use gpupower_node::budget::BudgetStatus;
use gpupower_node::status::{GpuState, Snapshot};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType::{Counter, Gauge};
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::admin::{self, print_error};
use crate::budget::metrics::list_samples;
use crate::context::Context;
use crate::output::Format;

/// Print this node's GPU metrics as Prometheus text
#[derive(clap::Args)]
#[command(after_help = "Examples:
  gpupower metrics
  gpupower metrics --output /var/lib/prometheus/node-exporter/gpupower.prom

It changes nothing and needs no privilege. A value that is unknown is left out.
Exit status: 0 the metrics were written, even if they tell of a lost GPU; 1 they were not.")]
pub struct Args {
    /// Replace this file in one step, so that a scrape never sees half of it
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Only the budget that this host coordinates, for a host without GPUs
    #[arg(long)]
    budget_only: bool,
}

type Labels = Vec<(&'static str, String)>;

#[derive(Debug, Serialize)]
struct Metric {
    /// A counter's ends in `_total`.
    name: String,
    help: &'static str,
    samples: Vec<Sample>,
}

#[derive(Debug, Serialize)]
struct Sample {
    #[serde(serialize_with = "serialize_as_map")]
    labels: Labels,
    value: f64,
}

fn serialize_as_map<S: serde::Serializer>(
    labels: &Labels,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(labels.iter().cloned())
}

#[derive(Debug, Default, Serialize)]
struct Metrics {
    metrics: Vec<Metric>,
}

impl Metrics {
    fn add_sample(&mut self, name: &str, help: &'static str, labels: Labels, value: Option<f64>) {
        let (name, Some(value)) = (format!("gpupower_{name}"), value) else {
            return;
        };
        let sample = Sample { labels, value };
        match self.metrics.iter_mut().find(|metric| metric.name == name) {
            Some(metric) => metric.samples.push(sample),
            None => self.metrics.push(Metric {
                name,
                help,
                samples: vec![sample],
            }),
        }
    }

    fn from_snapshot(snapshot: &Snapshot) -> Self {
        let mut all = Self::default();
        let labels = vec![
            ("version", env!("CARGO_PKG_VERSION").to_owned()),
            ("mode", snapshot.mode.clone()),
            ("driver", snapshot.driver.clone().unwrap_or_default()),
        ];
        all.add_sample("info", "The release, mode and driver.", labels, Some(1.0));
        let limit = snapshot.site_limit.as_ref();
        let mut add_sample = |name, help, value| all.add_sample(name, help, Vec::new(), value);
        let (is_up, is_valid) = (snapshot.error.is_none(), snapshot.config_error.is_none());
        add_sample("nvml_up", "Whether NVML answers.", to_gauge_value(is_up));
        add_sample(
            "config_ok",
            "Whether gpupower.toml is valid.",
            to_gauge_value(is_valid),
        );
        add_sample(
            "agent_up",
            "Whether the node's agent is running.",
            to_gauge_value(snapshot.agent_running),
        );
        add_sample(
            "plugin_loaded",
            "Whether slurmd has loaded the plugin.",
            snapshot.plugin_loaded.and_then(to_gauge_value),
        );
        let parts = Some(snapshot.spool_parts as f64).filter(|_| snapshot.state_error.is_none());
        add_sample("spool_parts", "Parts that wait for slurmdbd.", parts);
        let active = to_gauge_value(limit.is_some())
            .filter(|_| limit.is_some() || snapshot.site_limit_error.is_none());
        add_sample("site_limit_active", "Whether a limit is set.", active);
        let end = limit.and_then(|limit| Some(limit.until?.as_second() as f64));
        add_sample("site_limit_end_timestamp_seconds", "When it ends.", end);
        let now = Some(jiff::Timestamp::now().as_second() as f64);
        add_sample("collected_timestamp_seconds", "When this was read.", now);
        if let Some(energy) = &snapshot.node_energy {
            let source = energy.node_energy_source.as_deref().unwrap_or_default();
            for (name, help, source, joules) in [
                (
                    "job_node_energy_joules_total",
                    "The whole node's, since the job's start.",
                    source,
                    energy.node_energy_j,
                ),
                (
                    "job_cpu_energy_joules_total",
                    "The CPU packages' part of the node's.",
                    "rapl",
                    energy.cpu_energy_j,
                ),
                (
                    "job_memory_energy_joules_total",
                    "The memory's part of the node's.",
                    "rapl",
                    energy.memory_energy_j,
                ),
            ] {
                let labels = vec![
                    ("slurm_job", energy.job.to_string()),
                    ("source", source.to_owned()),
                ];
                all.add_sample(name, help, labels, joules.map(|joules| joules as f64));
            }
        }
        snapshot
            .gpus
            .iter()
            .for_each(|gpu| all.add_gpu_samples(gpu));
        all
    }

    fn add_gpu_samples(&mut self, gpu: &GpuState) {
        let index = ("gpu", gpu.index.to_string());
        // A GPU that is lost tells no UUID, and this series must not change when it goes.
        let up = to_gauge_value(gpu.error.is_none());
        self.add_sample(
            "gpu_up",
            "Whether the GPU answers.",
            vec![index.clone()],
            up,
        );
        let Some(uuid) = &gpu.uuid else { return };
        let mut add_sample = |name: &str, help, more: &[(&'static str, &str)], value| {
            let mut labels = vec![index.clone(), ("uuid", uuid.clone())];
            labels.extend(more.iter().map(|&(key, text)| (key, text.to_owned())));
            self.add_sample(&format!("gpu_{name}"), help, labels, value);
        };
        let hertz = |megahertz: Option<u32>| Some(f64::from(megahertz?) * 1e6);
        let lock = gpu.gpu_clock_lock_mhz.map(|range| range.max.0);
        let energy = gpu.energy_mj.map(|energy| energy as f64 / 1000.0);
        let celsius = gpu.temperature_c.map(f64::from);
        for (name, help, value) in [
            ("power_watts", "What the board draws.", gpu.power_w),
            (
                "energy_joules_total",
                "Used since the driver loaded.",
                energy,
            ),
            ("limit_watts", "The enforced limit.", gpu.enforced_limit_w),
            (
                "default_limit_watts",
                "The board's default.",
                gpu.default_limit_w,
            ),
            (
                "baseline_limit_watts",
                "The limit to go back to.",
                gpu.baseline_limit_w,
            ),
            ("site_limit_watts", "The site's ceiling.", gpu.site_limit_w),
            ("clock_hertz", "The GPU clock.", hertz(gpu.clock_mhz)),
            (
                "clock_lock_hertz",
                "The top of the clock lock.",
                hertz(lock),
            ),
            ("temperature_celsius", "The GPU's temperature.", celsius),
            (
                "drift",
                "Whether the GPU has drifted.",
                to_gauge_value(!gpu.drift.is_empty()),
            ),
        ] {
            add_sample(name, help, &[], value);
        }
        let model = [("model", gpu.name.as_deref().unwrap_or_default())];
        add_sample("info", "The board's name.", &model, Some(1.0));
        if let Some(owner) = &gpu.owner {
            // Prometheus keeps the label `job` for itself.
            let job = owner.job.to_string();
            let labels = [("slurm_job", job.as_str()), ("profile", &owner.profile)];
            add_sample("job_info", "The job on the GPU.", &labels, Some(1.0));
        }
        if let Some(tuning) = gpu.tuning {
            let (state, signal) = (tuning.state.to_string(), tuning.estimate.signal.to_string());
            add_sample(
                "tuning_info",
                "The online controller's state.",
                &[("state", &state), ("signal", &signal)],
                Some(1.0),
            );
            let (saved_j, slowdown) = (
                tuning.estimate.saved_j.value,
                tuning.estimate.slowdown_pct.value / 100.0,
            );
            add_sample(
                "tuning_saved_joules",
                "Estimated saving of the present job.",
                &[],
                Some(saved_j),
            );
            add_sample(
                "tuning_slowdown_ratio",
                "Estimated slowdown of the present job.",
                &[],
                Some(slowdown),
            );
        }
        for id in gpu.wpps.iter().flat_map(|masks| masks.enforced.ids()) {
            let labels = [("wpps", &*wpps::get_name(id))];
            add_sample(
                "wpps_info",
                "Enforced workload profiles.",
                &labels,
                Some(1.0),
            );
        }
        for reason in gpu.throttle_reasons.iter().flatten() {
            let help = "Why the clock is held back now.";
            add_sample("throttle_info", help, &[("reason", reason)], Some(1.0));
        }
        for (reason, seconds) in [
            ("power-cap", gpu.throttled_s.power_cap),
            ("thermal", gpu.throttled_s.thermal),
            ("power-brake", gpu.throttled_s.power_brake),
        ] {
            let help = "Time for which the clock was held back.";
            add_sample(
                "throttled_seconds_total",
                help,
                &[("reason", reason)],
                seconds,
            );
        }
    }
}

fn to_gauge_value(on: bool) -> Option<f64> {
    Some(f64::from(u8::from(on)))
}

impl Collector for Metrics {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for Metric {
            name,
            help,
            samples,
        } in &self.metrics
        {
            let counter = name.strip_suffix("_total");
            let kind = counter.map_or(Gauge, |_| Counter);
            let mut family =
                encoder.encode_descriptor(counter.unwrap_or(name), help, None, kind)?;
            for Sample { labels, value } in samples {
                match counter {
                    None if labels.is_empty() => family.encode_gauge(value)?,
                    None => family.encode_family(labels)?.encode_gauge(value)?,
                    Some(_) => (family.encode_family(labels)?)
                        .encode_counter::<NoLabelSet, _, f64>(value, None)?,
                }
            }
        }
        Ok(())
    }
}

fn replace_file(path: &Path, text: &str) -> io::Result<()> {
    // Renaming over /dev/stdout would replace the link itself.
    if path.symlink_metadata().is_ok_and(|meta| !meta.is_file()) {
        return Err(io::Error::other("it is not a plain file"));
    }
    let path = std::path::absolute(path)?;
    let mut temporary = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    temporary.write_all(text.as_bytes())?;
    (temporary.as_file()).set_permissions(Permissions::from_mode(0o644))?;
    temporary.persist(&path)?;
    Ok(())
}

pub fn run(context: &Context, args: Args) -> anyhow::Result<ExitCode> {
    let node = context.open_node_read_only()?;
    let snapshot = (!args.budget_only).then(|| Snapshot::read(&node));
    let budget = BudgetStatus::load(&node.store);
    let warnings = [
        admin::describe_config_error(&node),
        snapshot
            .as_ref()
            .and_then(|snapshot| snapshot.error.clone()),
        budget.as_ref().err().map(ToString::to_string),
    ];
    for warning in warnings.into_iter().flatten() {
        print_error(format_args!("warning: {warning}"));
    }
    let mut metrics = snapshot
        .as_ref()
        .map(Metrics::from_snapshot)
        .unwrap_or_default();
    for (name, help, job, value) in budget.iter().flatten().flat_map(list_samples) {
        let labels = job.map(|job| ("slurm_job", job.to_string()));
        metrics.add_sample(name, help, Vec::from_iter(labels), value);
    }
    let mut text = String::new();
    if context.format == Format::Json {
        text = serde_json::to_string_pretty(&metrics)? + "\n";
    } else {
        let mut registry = Registry::default();
        registry.register_collector(Box::new(metrics));
        prometheus_text::encode(&mut text, &registry)?;
    }
    match args.output {
        Some(path) => {
            replace_file(&path, &text).context(format!("cannot write {}", path.display()))?
        }
        None => io::stdout().write_all(text.as_bytes())?,
    }
    Ok(ExitCode::SUCCESS)
}
