//! ACPI power meters, Grace's among them. They report watts, so energy is a sum of samples.

use std::path::{Path, PathBuf};

use gpupower_base::{Millijoules, Milliwatts};
use gpupower_config::EnergySource;
use serde::{Deserialize, Serialize};

use crate::sysfs::{list_entries, read_number, read_text};

/// A longer interval between two samples counts as unsampled time.
const MAX_SAMPLE_INTERVAL_MS: u64 = 10_000;
const MAX_UNSAMPLED_PERCENT: u64 = 1;

/// Firmware reports 2^32 - 1 mW for an unknown power.
const MAX_POWER: Milliwatts = Milliwatts(200_000_000);

const MODULE_LABEL: &str = "Module Power Socket ";
/// Also in the labels of Grace's rails, which are parts of a module.
const SOCKET_LABEL: &str = " Power Socket ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PowerIntegral {
    pub source: EnergySource,
    /// Each file has microwatts, and their sum is the node's power.
    paths: Vec<PathBuf>,
    start_ms: u64,
    /// The time of the last sample, or the start before the first.
    last_ms: u64,
    last_power: Option<Milliwatts>,
    microjoules: u64,
    unsampled_ms: u64,
}

/// Each meter's label and its `power1_average`. Reading that can take seconds, so this does not.
fn list_meters(sysfs: &Path) -> Vec<(String, PathBuf)> {
    let find_meter = |hwmon: PathBuf| {
        // The kernel has had the attributes in either directory.
        let find_attribute = |name: &str| {
            let paths = [hwmon.join(name), hwmon.join("device").join(name)];
            paths.into_iter().find(|path| path.exists())
        };
        let read_attribute = |name| read_text(&find_attribute(name)?);
        read_attribute("name").filter(|name| name == "power_meter")?;
        let label = read_attribute("power1_oem_info").unwrap_or_default();
        Some((label, find_attribute("power1_average")?))
    };
    let entries = list_entries(&sysfs.join("class/hwmon"), "hwmon");
    entries.into_iter().filter_map(find_meter).collect()
}

impl PowerIntegral {
    /// `source` is `Grace` or `Acpi`.
    pub fn start(sysfs: &Path, source: EnergySource, now_ms: u64) -> Option<Self> {
        let is_grace = source == EnergySource::Grace;
        let mut meters = list_meters(sysfs);
        meters.retain(|(label, _)| match is_grace {
            true => label.starts_with(MODULE_LABEL),
            false => !label.contains(SOCKET_LABEL),
        });
        // Nothing says whether several unlabelled meters overlap.
        (meters.len() == 1 || is_grace && !meters.is_empty()).then(|| Self {
            source,
            paths: meters.into_iter().map(|(_, path)| path).collect(),
            start_ms: now_ms,
            last_ms: now_ms,
            last_power: None,
            microjoules: 0,
            unsampled_ms: 0,
        })
    }

    /// Can take seconds, where the firmware asks the BMC.
    pub fn read_power(&self) -> Option<Milliwatts> {
        let read_milliwatts = |path: &PathBuf| {
            Some(read_number(path)? / 1000).filter(|power| (1..=MAX_POWER.0).contains(power))
        };
        let sum: Option<u64> = self.paths.iter().map(read_milliwatts).sum();
        sum.map(Milliwatts)
    }

    /// By the trapezoidal rule. The first sample stands for the time before it too.
    pub fn add_sample(&mut self, power: Milliwatts, now_ms: u64) {
        let interval_ms = now_ms.saturating_sub(self.last_ms);
        let mean_mw = power.0.midpoint(self.last_power.unwrap_or(power).0);
        self.microjoules = (self.microjoules).saturating_add(mean_mw.saturating_mul(interval_ms));
        if interval_ms > MAX_SAMPLE_INTERVAL_MS {
            self.unsampled_ms += interval_ms;
        }
        (self.last_ms, self.last_power) = (self.last_ms + interval_ms, Some(power));
    }

    /// The last sample stands for the time since. `None` if too much of the time has no samples.
    pub fn compute_energy(&self, now_ms: u64) -> Option<Millijoules> {
        let mut integral = self.clone();
        integral.add_sample(self.last_power?, now_ms);
        let duration_ms = integral.last_ms - self.start_ms;
        (integral.unsampled_ms * 100 <= duration_ms * MAX_UNSAMPLED_PERCENT)
            .then_some(Millijoules(integral.microjoules / 1000))
    }
}
