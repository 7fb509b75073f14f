//! The energy of a node since a start time, from the best of its sensors.

use std::path::Path;
use std::time::Duration;

use gpupower_base::Millijoules;
use gpupower_config::EnergySource;
use serde::{Deserialize, Serialize};

use crate::cray::CrayCounter;
use crate::power::PowerIntegral;
use crate::rapl::{RaplCounter, RaplDomain};

const POWER_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
const COUNTER_SAMPLE_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum NodeSensor {
    Counter(CrayCounter),
    Power(PowerIntegral),
}

/// Plain data, so that one process can start it, a second sample it and a third read it. Times are
/// milliseconds on one monotonic clock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeMeter {
    sensor: Option<NodeSensor>,
    rapl_counters: Vec<RaplCounter>,
}

/// `None` is unknown. `cpu` and `memory` are parts of `node`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MeterReading {
    pub node: Option<Millijoules>,
    pub cpu: Option<Millijoules>,
    pub memory: Option<Millijoules>,
}

impl NodeMeter {
    /// Uses only `sources`. It reads no slow sensor.
    pub fn start(sysfs: &Path, sources: &[EnergySource], now_ms: u64) -> Self {
        let start_sensor = |source| match source {
            EnergySource::Cray => CrayCounter::start(sysfs).map(NodeSensor::Counter),
            EnergySource::Grace | EnergySource::Acpi => {
                PowerIntegral::start(sysfs, source, now_ms).map(NodeSensor::Power)
            }
            EnergySource::Slurm | EnergySource::Rapl => None,
        };
        let by_precedence = EnergySource::list_all().into_iter();
        Self {
            sensor: (by_precedence.filter(|source| sources.contains(source)))
                .find_map(start_sensor),
            rapl_counters: match sources.contains(&EnergySource::Rapl) {
                true => RaplCounter::start_all(sysfs, now_ms),
                false => Vec::new(),
            },
        }
    }

    /// The source of `MeterReading::node`.
    pub fn get_source(&self) -> Option<EnergySource> {
        self.sensor.as_ref().map(|sensor| match sensor {
            NodeSensor::Counter(_) => EnergySource::Cray,
            NodeSensor::Power(integral) => integral.source,
        })
    }

    pub fn has_rapl(&self) -> bool {
        !self.rapl_counters.is_empty()
    }

    /// How often `take_sample` should be called.
    pub fn get_sample_interval(&self) -> Duration {
        match self.sensor {
            Some(NodeSensor::Power(_)) => POWER_SAMPLE_INTERVAL,
            _ => COUNTER_SAMPLE_INTERVAL,
        }
    }

    /// Can take seconds, so `get_time_ms` is called after the slow read.
    pub fn take_sample(&mut self, get_time_ms: impl Fn() -> u64) {
        if let Some(NodeSensor::Power(integral)) = &mut self.sensor
            && let Some(power) = integral.read_power()
        {
            integral.add_sample(power, get_time_ms());
        }
        for counter in &mut self.rapl_counters {
            counter.take_sample(get_time_ms());
        }
    }

    /// The energy since the start. It reads no slow sensor.
    pub fn read_energy(&self, now_ms: u64) -> MeterReading {
        let sum_domain = |domain| {
            let counters = self.rapl_counters.iter();
            let mut counters = counters
                .filter(|counter| counter.domain == domain)
                .peekable();
            counters.peek()?;
            counters.map(|counter| counter.read_energy(now_ms)).sum()
        };
        MeterReading {
            node: self.sensor.as_ref().and_then(|sensor| match sensor {
                NodeSensor::Counter(counter) => counter.read_energy(),
                NodeSensor::Power(integral) => integral.compute_energy(now_ms),
            }),
            cpu: sum_domain(RaplDomain::Package),
            memory: sum_domain(RaplDomain::Memory),
        }
    }
}
