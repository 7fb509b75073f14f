//! RAPL's counters of CPU packages and memory, which wrap within minutes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gpupower_base::Millijoules;
use serde::{Deserialize, Serialize};

use crate::sysfs::{list_entries, read_number, read_text};

/// No package or memory domain draws more. It bounds the time in which a counter wraps only once.
const MAX_ZONE_WATTS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum RaplDomain {
    Package,
    Memory,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RaplCounter {
    pub domain: RaplDomain,
    path: PathBuf,
    range_uj: u64,
    last_ms: u64,
    last_uj: u64,
    /// `None` once a wrap may have been missed.
    total_uj: Option<u64>,
}

impl RaplCounter {
    /// `core` and `uncore` are inside a package, `psys` overlaps every zone and `intel-rapl-mmio`
    /// repeats them, so none of those is listed. AMD's CPUs use the same names.
    pub fn start_all(sysfs: &Path, now_ms: u64) -> Vec<Self> {
        let mut package_names = BTreeSet::new();
        let start_counter = |zone: PathBuf| {
            let domain = match read_text(&zone.join("name"))? {
                name if name == "dram" => RaplDomain::Memory,
                name if name.starts_with("package-") => {
                    package_names.insert(name).then_some(RaplDomain::Package)?
                }
                _ => return None,
            };
            let path = zone.join("energy_uj");
            let (range_uj, last_uj) = (
                read_number(&zone.join("max_energy_range_uj")),
                read_number(&path),
            );
            Some(Self {
                domain,
                path,
                range_uj: range_uj.unwrap_or(0),
                last_ms: now_ms,
                last_uj: last_uj.unwrap_or(0),
                // An unreadable zone makes its domain's sum unknown.
                total_uj: range_uj.and(last_uj).map(|_| 0),
            })
        };
        let zones = list_entries(&sysfs.join("class/powercap"), "intel-rapl:");
        zones.into_iter().filter_map(start_counter).collect()
    }

    /// Returns false, and changes nothing, if the counter cannot be read.
    pub fn take_sample(&mut self, now_ms: u64) -> bool {
        let Some(value_uj) = read_number(&self.path) else {
            return false;
        };
        let max_increase_uj =
            (now_ms.saturating_sub(self.last_ms)).saturating_mul(MAX_ZONE_WATTS * 1000);
        let increase_uj = value_uj
            .checked_sub(self.last_uj)
            .or_else(|| value_uj.checked_add(self.range_uj.checked_sub(self.last_uj)?));
        let increase_uj = increase_uj.filter(|_| max_increase_uj < self.range_uj);
        self.total_uj =
            (self.total_uj.zip(increase_uj)).and_then(|(sum, next)| sum.checked_add(next));
        (self.last_ms, self.last_uj) = (now_ms, value_uj);
        true
    }

    /// `None` also for a counter that has not advanced, as in a virtual machine.
    pub fn read_energy(&self, now_ms: u64) -> Option<Millijoules> {
        let mut counter = self.clone();
        let total_uj = counter.take_sample(now_ms).then_some(counter.total_uj)??;
        (total_uj > 0).then_some(Millijoules(total_uj / 1000))
    }
}
